//! The MPIs under test. `scripts/mpi` compiles for them and launches them.

use std::fmt;
use std::path::PathBuf;

use crate::{Job, Missing, program, repo, tool};
use anyhow::Result;

use super::layout::Layout;
use super::recipes::Recipe;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    Open4,
    Open5,
    Intel,
    Mpich,
    Mvapich,
    /// These two reach rsfab through UCX.
    Open4OnUcx,
    Open5OnUcx,
}

impl Mpi {
    /// Those that use libfabric.
    pub const ALL: [Self; 5] = [Self::Open4, Self::Open5, Self::Intel, Self::Mpich, Self::Mvapich];

    /// Programs built for one of these run on the others.
    pub fn has_mpich_abi(self) -> bool {
        matches!(self, Self::Intel | Self::Mpich | Self::Mvapich)
    }

    /// A file of an MPI that is installed in the tools folder.
    pub fn file(self, relative: &str) -> Result<PathBuf, Missing> {
        tool(format!("{self}/{relative}"))
    }

    /// The C compiler, awaiting its arguments.
    pub fn compiler(self) -> Result<Job, Missing> {
        self.installed()?;
        Ok(Job::new(repo().join("scripts/mpi")).arg("cc").arg(self.to_string()))
    }

    /// The launcher, set to give rsfab all traffic and awaiting a program.
    pub fn launcher(self, layout: Layout) -> Result<Job> {
        self.launcher_by(Recipe::AllTraffic, layout)
    }

    pub fn launcher_by(self, recipe: Recipe, layout: Layout) -> Result<Job> {
        self.installed()?;
        let transport = match recipe {
            Recipe::Default => "default",
            Recipe::Libfabric => "libfabric",
            Recipe::AllTraffic if matches!(self, Self::Open4OnUcx | Self::Open5OnUcx) => "ucx",
            Recipe::AllTraffic => "rsfab",
        };
        layout.launcher(&self.to_string())?.env("MPI_TRANSPORT", transport).over_rsfab()
    }

    fn installed(self) -> Result<PathBuf, Missing> {
        match self {
            Self::Open4 | Self::Open4OnUcx => program("mpicc.openmpi"),
            _ => self.file("bin/mpicc"),
        }
    }
}

/// The name that `scripts/mpi` and the tools folder use.
impl fmt::Display for Mpi {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Open4 | Self::Open4OnUcx => "openmpi4",
            Self::Open5 | Self::Open5OnUcx => "openmpi5",
            Self::Intel => "impi",
            Self::Mpich => "mpich",
            Self::Mvapich => "mvapich",
        })
    }
}
