//! Where the two plugins are.

use std::env;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

const PROVIDER_NAMES: [&str; 2] = ["librsfab-fi.so", "librsfab_fi.so"];
const UCX_NAME: &str = "libuct_rsfab.so.0";
pub(crate) const CURE: &str =
    "install rsfab's package, run `make install`, or name the plugins' folder in FI_PROVIDER_PATH";

pub(crate) fn folders_in(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter_map(|folder| path::absolute(folder).ok()).collect()
}

/// Returns the folders in which the various distributions keep a prefix's libraries.
pub(crate) fn library_folders(prefix: &Path) -> [PathBuf; 3] {
    [format!("lib/{}-linux-gnu", env::consts::ARCH).as_str(), "lib64", "lib"].map(|name| prefix.join(name))
}

/// Finds a plugin. The folders in the user's `variables` come first, then the build tree, and then the prefix that the
/// command is installed in.
fn find(variables: &[&str], installed_in: &str, names: &[&str]) -> Result<PathBuf> {
    let command = env::current_exe()?;
    let beside = command.parent().context("the command has no folder")?;
    let mut folders: Vec<_> = variables.iter().flat_map(|variable| folders_in(variable)).collect();
    folders.push(beside.into());
    folders.extend(beside.parent().into_iter().flat_map(library_folders).map(|lib| lib.join(installed_in)));
    let mut files = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    files.find(|file| file.is_file()).with_context(|| {
        let folders: Vec<_> = folders.iter().map(|folder| folder.to_string_lossy()).collect();
        format!("{} is in none of {}", names[0], folders.join(", "))
    })
}

pub(crate) fn provider() -> Result<PathBuf> {
    find(&["FI_PROVIDER_PATH"], "libfabric", &PROVIDER_NAMES)
}

pub(crate) fn ucx_transport() -> Result<PathBuf> {
    find(&["UCX_PLUGIN_PATH", "FI_PROVIDER_PATH"], "ucx", &[UCX_NAME])
}

pub(crate) fn folder_of(plugin: &Path) -> &Path {
    plugin.parent().expect("a plugin is found in a folder")
}
