//! The committed extension header is what cbindgen makes of the code.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_up_to_date() -> Result<(), Box<dyn Error>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let header = root.join("include/rdma/fi_ext_rsfab.h");
    let mut generated = Vec::new();
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(root.join("cbindgen.toml"))?)
        .with_src(root.join("src/endpoint/extension/layout.rs"))
        .generate()?
        .write(&mut generated);
    if env::var_os("RSFAB_RENEW_HEADER").is_some() {
        fs::write(&header, &generated)?;
    }
    assert!(
        fs::read(&header)? == generated,
        "{} is out of date: run RSFAB_RENEW_HEADER=1 cargo test -p rsfab-ofi --test header",
        header.display()
    );
    Ok(())
}
