//! What one build of Open MPI has: its components, and a UCX that takes rsfab's transport or does not.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::shell::Shell;
use crate::mpi::Mpi;
use crate::plugins;
use crate::probe::{self, LoadMethod, Probe};

/// One build of Open MPI, as its `ompi_info` describes it.
pub(super) struct Build {
    /// This is the whole output of `ompi_info --parsable`.
    info: String,
    library: Option<PathBuf>,
}

impl Build {
    /// Runs the MPI's `ompi_info`, and returns `None` if none of the same version is found. `PATH` is searched too,
    /// because a site's launcher may be a script that lies far from the rest.
    pub(super) fn of(mpi: &Mpi, shell: &Shell) -> Option<Self> {
        let beside = mpi.launcher.canonicalize().ok().map(|file| file.with_file_name("ompi_info"));
        let on_path = plugins::folders_in("PATH").into_iter().map(|folder| folder.join("ompi_info"));
        beside.into_iter().chain(on_path).find_map(|program| {
            let mut command = Command::new(program);
            command.args(["--parsable", "--all", "--internal"]);
            for (name, own) in shell.undoing() {
                match own {
                    Some(value) => command.env(name, value),
                    None => command.env_remove(name),
                };
            }
            let build = Self { info: probe::output_of(&mut command).ok()?, library: mpi.own_library() };
            (build.value("ompi:version:full") == Some(&mpi.version)).then_some(build)
        })
    }

    fn value(&self, key: &str) -> Option<&str> {
        let value = self.info.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
        Some(value.trim_matches('"')).filter(|value| !value.is_empty())
    }

    /// Returns whether the build has a component, which is written as `btl:ofi`.
    pub(super) fn has(&self, component: &str) -> bool {
        self.value(&format!("mca:{component}:version")).is_some()
    }

    pub(super) fn is_cuda_aware(&self) -> bool {
        self.value("mca:opal:base:param:opal_cuda_support:value") == Some("true")
    }

    /// Returns the value that Open MPI's files and defaults give the variable `name`, which starts with
    /// `OMPI_MCA_mca_base_`.
    pub(super) fn parameter(&self, name: &str) -> Option<&str> {
        self.value(&format!("mca:mca:base:param:{}:value", name.strip_prefix("OMPI_MCA_")?))
    }

    /// Returns a library which, when loaded, brings in the very UCX that this build is linked with.
    pub(super) fn ucx(&self) -> Result<PathBuf> {
        ensure!(self.has("pml:ucx"), "this Open MPI was built without UCX");
        let places = [("path:pkglibdir", "mca_pml_ucx.so"), ("path:libdir", "libmpi.so.40")];
        let mut files =
            places.into_iter().filter_map(|(key, name)| Some(Path::new(self.value(key)?).join(name)));
        let file = files.find(|file| file.exists()).or_else(|| self.library.clone());
        file.context("Open MPI's library is not in the launcher's prefix")
    }
}

/// How a UCX takes the plugin, and what else it has.
pub(super) struct Ucx<'a> {
    pub method: LoadMethod<'a>,
    pub has_cuda: bool,
}

/// Finds how to make the UCX of `file` load `plugin`. That depends on its version, so each method is tried.
pub(super) fn examine_ucx<'a>(file: &Path, plugin: &'a Path) -> Result<Ucx<'a>> {
    let probe = || {
        let unloaded = ["LD_PRELOAD", "UCX_PLUGIN_PATH"].map(|name| (name, None::<&str>));
        Probe::new("ucx", Some(file)).changed(unloaded)
    };
    let loading = probe::try_loading(probe, &probe::ucx_methods(plugin)).context("cannot load UCX")?;
    let method = loading.method.filter(|_| loading.library.lists_rsfab).with_context(|| {
        format!(
            "UCX {} does not take the plugin{}",
            loading.library.version,
            probe::explanation(&loading.output)
        )
    })?;
    let is_split = method.variable == "LD_PRELOAD" && method.path.to_string_lossy().contains(' ');
    ensure!(!is_split, "LD_PRELOAD cannot hold a path with a space: {}", method.path.display());
    Ok(Ucx { method, has_cuda: loading.library.lists_cuda })
}
