//! What one build of Open MPI has: its components, and a UCX that takes rsfab's transport or does not.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::forwarding;
use crate::mpi::Mpi;
use crate::probe::{self, Probe};

pub struct Build {
    /// The output of `ompi_info`.
    facts: String,
    library: Option<PathBuf>,
}

impl Build {
    pub fn of(mpi: &Mpi) -> Result<Self> {
        let teller = mpi.launcher.canonicalize()?.with_file_name("ompi_info");
        let mut command = Command::new(&teller);
        command.args(["--parsable", "--all"]).env_remove(forwarding::LISTED);
        let facts = probe::output_of(&mut command).with_context(|| teller.display().to_string())?;
        Ok(Self { facts, library: mpi.own_library() })
    }

    fn fact(&self, key: &str) -> Option<&str> {
        let value = self.facts.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
        Some(value.trim_matches('"')).filter(|value| !value.is_empty())
    }

    /// `component` is written as `btl:ofi`.
    pub fn has(&self, component: &str) -> bool {
        self.fact(&format!("mca:{component}:version")).is_some()
    }

    pub fn site_list(&self) -> Option<&str> {
        self.fact("mca:mca:base:param:mca_base_env_list:value")
    }

    /// A file that brings the very UCX that this build is linked with.
    pub fn ucx(&self) -> Result<PathBuf> {
        ensure!(self.has("pml:ucx"), "this Open MPI was built without UCX");
        let component = self.fact("path:pkglibdir").map(|folder| Path::new(folder).join("mca_pml_ucx.so"));
        let file = component.filter(|file| file.exists()).or_else(|| self.library.clone());
        file.context("Open MPI's library is not in the launcher's prefix")
    }
}

/// The variable, and the item in it, that make the UCX of `file` load `plugin`. That depends on its version, so each
/// is tried.
pub fn way_into_ucx<'a>(file: &Path, plugin: &'a Path) -> Result<probe::Way<'a>> {
    let probe = || {
        let unloaded = ["LD_PRELOAD", "UCX_PLUGIN_PATH"].map(|name| (name, None::<&str>));
        Probe::new("ucx", Some(file)).changed(unloaded)
    };
    let loading = probe::try_loading(probe, &probe::ucx_ways(plugin)).context("cannot load UCX")?;
    let (name, item) = loading.way.filter(|_| loading.library.offers_rsfab).with_context(|| {
        format!(
            "UCX {} does not take the plugin{}",
            loading.library.version,
            probe::last_words(&loading.output)
        )
    })?;
    let is_split = name == "LD_PRELOAD" && item.to_string_lossy().contains(' ');
    ensure!(!is_split, "LD_PRELOAD cannot hold a path with a space: {}", item.display());
    Ok((name, item))
}
