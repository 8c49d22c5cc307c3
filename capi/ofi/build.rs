//! Generates the libfabric types from the installed headers, with an assertion for every size and offset.

use std::path::PathBuf;

use bindgen::callbacks::{IntKind, ParseCallbacks};

/// Gives each macro the type of the place where it is used.
#[derive(Debug)]
struct MacroTypes;

impl ParseCallbacks for MacroTypes {
    fn int_macro(&self, name: &str, value: i64) -> Option<IntKind> {
        let is_errno = name.starts_with("FI_E") && (0..1024).contains(&value);
        Some(if is_errno || name.starts_with("FI_MR_") && value < 1 << 16 {
            IntKind::Int
        } else {
            IntKind::U64
        })
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bindings = bindgen::builder()
        .header("wrapper.h")
        .allowlist_type("fid?_.*")
        .allowlist_var("(FI|RSFAB)_.*")
        // Only some releases have these, so `abi.rs` defines them.
        .blocklist_item("FI_(TAGGED_DIRECTED_RECV|TAGGED_MULTI_RECV|EXACT_DIRECTED_RECV|AV_USER_ID)")
        .prepend_enum_name(false)
        .derive_default(true)
        .parse_callbacks(Box::new(MacroTypes))
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()?;
    bindings.write_to_file(PathBuf::from(std::env::var("OUT_DIR")?).join("libfabric.rs"))?;
    // libfabric unloads its providers at exit, while the helper thread still runs our code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    Ok(())
}
