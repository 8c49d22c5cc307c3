//! What one build of Open MPI has: its components, and a UCX that takes rsfab's transport or does not.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::shell::Shell;
use crate::mpi::Mpi;
use crate::plugins;
use crate::probe::{self, Probe};

pub struct Build {
    /// The output of `ompi_info`.
    facts: String,
    library: Option<PathBuf>,
}

impl Build {
    /// `None` if no `ompi_info` of this version answers. A site's launcher may be a script, far from the rest.
    pub fn of(mpi: &Mpi, shell: &Shell) -> Option<Self> {
        let beside = mpi.launcher.canonicalize().ok().map(|file| file.with_file_name("ompi_info"));
        let on_path = plugins::folders_in("PATH").into_iter().map(|folder| folder.join("ompi_info"));
        beside.into_iter().chain(on_path).find_map(|teller| {
            let mut command = Command::new(teller);
            command.args(["--parsable", "--all", "--internal"]);
            for (name, own) in shell.undoing() {
                match own {
                    Some(value) => command.env(name, value),
                    None => command.env_remove(name),
                };
            }
            let build = Self { facts: probe::output_of(&mut command).ok()?, library: mpi.own_library() };
            (build.fact("ompi:version:full") == Some(&mpi.version)).then_some(build)
        })
    }

    fn fact(&self, key: &str) -> Option<&str> {
        let value = self.facts.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
        Some(value.trim_matches('"')).filter(|value| !value.is_empty())
    }

    /// `component` is written as `btl:ofi`.
    pub fn has(&self, component: &str) -> bool {
        self.fact(&format!("mca:{component}:version")).is_some()
    }

    /// What Open MPI's files and defaults give for the variable `name`, which starts with `OMPI_MCA_mca_base_`.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.fact(&format!("mca:mca:base:param:{}:value", name.strip_prefix("OMPI_MCA_")?))
    }

    /// A file that brings the very UCX that this build is linked with.
    pub fn ucx(&self) -> Result<PathBuf> {
        ensure!(self.has("pml:ucx"), "this Open MPI was built without UCX");
        let places = [("path:pkglibdir", "mca_pml_ucx.so"), ("path:libdir", "libmpi.so.40")];
        let mut files =
            places.into_iter().filter_map(|(key, name)| Some(Path::new(self.fact(key)?).join(name)));
        let file = files.find(|file| file.exists()).or_else(|| self.library.clone());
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
