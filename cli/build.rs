//! Generates the libfabric types that `rsfab compare` needs from the installed headers. It links no library.

use std::path::PathBuf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bindings = bindgen::builder()
        .header_contents(
            "fabric.h",
            "#include <rdma/fi_cm.h>\n#include <rdma/fi_errno.h>\n#include <rdma/fi_tagged.h>",
        )
        .allowlist_type("fid?_.*")
        .allowlist_var("FI_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()?;
    Ok(bindings.write_to_file(PathBuf::from(std::env::var("OUT_DIR")?).join("libfabric.rs"))?)
}
