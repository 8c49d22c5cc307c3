//! The MPIs under test. Their compile and launch recipes are in `scripts/mpi`.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use rsfab_tests::{Job, Missing, program, repo, tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mpi {
    Open4,
    Open5,
    Intel,
    Mpich,
    Mvapich,
}

impl Mpi {
    pub(crate) const ALL: [Self; 5] = [Self::Open4, Self::Open5, Self::Intel, Self::Mpich, Self::Mvapich];

    /// Programs built for one of these run on the others.
    pub(crate) fn has_mpich_abi(self) -> bool {
        matches!(self, Self::Intel | Self::Mpich | Self::Mvapich)
    }

    /// A file of an MPI that is installed in the tools folder.
    pub(crate) fn file(self, relative: &str) -> Result<PathBuf, Missing> {
        tool(format!("{self}/{relative}"))
    }

    /// The C compiler, awaiting its arguments.
    pub(crate) fn compiler(self) -> Result<Job, Missing> {
        self.recipe("cc")
    }

    /// The launcher, awaiting a program.
    pub(crate) fn launcher(self, ranks: usize) -> Result<Job> {
        self.recipe("run")?.arg(ranks.to_string()).over_rsfab()
    }

    fn recipe(self, action: &str) -> Result<Job, Missing> {
        match self {
            Self::Open4 => program("mpicc.openmpi")?,
            _ => self.file("bin/mpicc")?,
        };
        Ok(Job::new(repo().join("scripts/mpi")).arg(action).arg(self.to_string()))
    }
}

/// The name that `scripts/mpi` and the tools folder use.
impl fmt::Display for Mpi {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Open4 => "openmpi4",
            Self::Open5 => "openmpi5",
            Self::Intel => "impi",
            Self::Mpich => "mpich",
            Self::Mvapich => "mvapich",
        })
    }
}
