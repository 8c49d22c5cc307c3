//! Where the repository, the plugin and the installed tools are.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::Missing;

/// The root of the repository.
pub fn repo() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the tests live in a folder of the repository")
}

/// The folder for `FI_PROVIDER_PATH`: `RSFAB_PLUGIN_DIR`, or else `target/release`.
pub fn plugin_dir() -> PathBuf {
    env::var_os("RSFAB_PLUGIN_DIR").map_or_else(|| repo().join("target/release"), PathBuf::from)
}

/// The plugin under test. Its absence is a failure, never a skip.
pub fn plugin() -> Result<PathBuf> {
    let plugin = plugin_dir().join("librsfab_fi.so");
    ensure!(plugin.exists(), "{} is not built: run make", plugin.display());
    Ok(plugin)
}

/// The folder that holds the MPIs and libfabric builds which Debian lacks.
pub fn tools_dir() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("RSFAB_TOOLS").unwrap_or_else(|| {
        variable("XDG_CACHE_HOME")
            .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"))
            .join("rsfab")
    })
}

/// A file or folder inside [`tools_dir`].
pub fn tool(relative: impl AsRef<Path>) -> Result<PathBuf, Missing> {
    let path = tools_dir().join(relative);
    if path.exists() { Ok(path) } else { Err(Missing(path.display().to_string())) }
}
