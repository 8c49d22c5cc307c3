//! The MPIs on `PATH`.

use std::collections::HashSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use serde::Serialize;

use crate::{plugins, probe};

/// Debian's launchers have a suffix, so that several MPIs can be installed together.
const LAUNCHERS: [&str; 3] = ["mpiexec", "mpiexec.openmpi", "mpiexec.mpich"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    /// Open MPI 4
    Openmpi4,
    /// Open MPI 5 or later
    Openmpi5,
    /// Intel MPI
    #[value(alias = "intel", alias = "intelmpi")]
    Impi,
    /// MPICH
    Mpich,
    /// MVAPICH
    Mvapich,
}

impl Kind {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Openmpi4 | Self::Openmpi5 => "Open MPI",
            Self::Impi => "Intel MPI",
            Self::Mpich => "MPICH",
            Self::Mvapich => "MVAPICH",
        }
    }

    pub(crate) fn is_open_mpi(self) -> bool {
        matches!(self, Self::Openmpi4 | Self::Openmpi5)
    }
}

/// An installed MPI, known by its launcher.
pub(crate) struct Mpi {
    pub kind: Kind,
    pub version: String,
    pub launcher: PathBuf,
}

/// Returns every launcher on `PATH`, in that order, and each file only once.
pub(crate) fn launchers() -> Vec<PathBuf> {
    let mut seen = HashSet::new();
    let files =
        plugins::folders_in("PATH").into_iter().flat_map(|folder| LAUNCHERS.map(|name| folder.join(name)));
    files.filter(|file| file.canonicalize().is_ok_and(|real| seen.insert(real))).collect()
}

/// Finds the first MPI on `PATH` that is of a wanted kind.
pub(crate) fn find(is_wanted: impl Fn(Kind) -> bool) -> Option<Mpi> {
    launchers().iter().filter_map(|file| Mpi::behind(file).ok()).find(|mpi| is_wanted(mpi.kind))
}

/// Reads the kind and the version of an MPI from what its launcher prints for `--version`.
fn identify(banner: &str) -> Option<(Kind, String)> {
    let after = |mark| Some(banner.split_once(mark)?.1.split_whitespace().next()?.to_owned());
    if let Some(version) = after("(OpenRTE)") {
        return Some((Kind::Openmpi4, version));
    } else if let Some(version) = after("(Open MPI)") {
        return Some((if numbers(&version) < vec![5] { Kind::Openmpi4 } else { Kind::Openmpi5 }, version));
    }
    let marks = [
        (Kind::Impi, "Intel(R) MPI"),
        (Kind::Mvapich, "MVAPICH"),
        (Kind::Mpich, "MPICH Version"),
        (Kind::Mpich, "HYDRA"),
    ];
    let (kind, _) = marks.into_iter().find(|(_, mark)| banner.contains(mark))?;
    Some((kind, after("Version:").or_else(|| after("Version"))?))
}

fn numbers(version: &str) -> Vec<u32> {
    version.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse().ok()).collect()
}

impl Mpi {
    /// Asks a launcher which MPI it belongs to.
    pub(crate) fn behind(launcher: &Path) -> Result<Self> {
        let mut banner = probe::output_of(Command::new(launcher).arg("--version"))?;
        let program = launcher.with_file_name("mpichversion");
        // MVAPICH's launcher is MPICH's, and gives MPICH's version.
        if banner.contains("HYDRA") && program.exists() {
            banner = probe::output_of(&mut Command::new(program))?;
        }
        let Some((kind, version)) = identify(&banner) else {
            bail!("it belongs to no MPI that rsfab knows{}", probe::explanation(&banner));
        };
        Ok(Self { kind, version, launcher: launcher.into() })
    }

    /// Finds the MPI that `mpiexec` would run.
    pub(crate) fn detect() -> Result<Self> {
        let launcher = launchers().into_iter().next().context("there is no mpiexec on PATH")?;
        Self::behind(&launcher).with_context(|| launcher.display().to_string())
    }

    /// Returns the launcher's command, to which the caller adds a program. Even inside an allocation it starts nothing
    /// on another host.
    pub(crate) fn launcher_on_this_host(&self, ranks: i32) -> Command {
        const SCHEDULERS: [&str; 7] = ["PBS_", "LSB_", "LSF_", "PE_HOSTFILE", "LOADL_", "COBALT_", "FLUX_"];
        let mut command = Command::new(&self.launcher);
        if self.kind.is_open_mpi() {
            command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-H", "localhost"]);
        } else {
            command.args(["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]);
        }
        if self.kind == Kind::Openmpi4 {
            // Open MPI 4 would otherwise insist on finding ssh.
            command.args(["--mca", "plm", "isolated"]);
        }
        for (name, _) in env::vars_os() {
            if SCHEDULERS.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())) {
                command.env_remove(name);
            }
        }
        command.args(["-n", &ranks.to_string()]);
        command
    }

    /// Finds a library that was installed with this MPI.
    pub(crate) fn library(&self, name: &str) -> Option<PathBuf> {
        const INTEL_FOLDERS: [&str; 3] = ["lib/release", "opt/mpi/libfabric/lib", "libfabric/lib"];
        let launcher = self.launcher.canonicalize().ok()?;
        let prefix = launcher.parent()?.parent()?;
        let folders =
            plugins::library_folders(prefix).into_iter().chain(INTEL_FOLDERS.map(|name| prefix.join(name)));
        folders.map(|folder| folder.join(name)).find(|file| file.exists())
    }

    pub(crate) fn own_library(&self) -> Option<PathBuf> {
        let names: &[_] = if self.kind.is_open_mpi() {
            &["libmpi.so.40"]
        } else {
            &["libmpi.so.12", "libmpich.so.12", "libmpi.so.0"]
        };
        names.iter().find_map(|name| self.library(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn banners_are_told_apart() {
        let banners = [
            ("mpiexec (OpenRTE) 4.1.4\n", Kind::Openmpi4, "4.1.4"),
            ("mpirun (Open MPI) 4.1.6\n", Kind::Openmpi4, "4.1.6"),
            ("mpiexec (Open MPI) 5.0.11\n", Kind::Openmpi5, "5.0.11"),
            ("Intel(R) MPI Library for Linux* OS, Version 2021.18.1 Build 1", Kind::Impi, "2021.18.1"),
            ("HYDRA build details:\n    Version:    5.0.2\n", Kind::Mpich, "5.0.2"),
            ("MVAPICH Version:        4.1\n", Kind::Mvapich, "4.1"),
        ];
        for (banner, kind, version) in banners {
            assert_eq!(identify(banner), Some((kind, version.to_owned())));
        }
        assert_eq!(identify("mpiexec version 1.2"), None);
    }
}
