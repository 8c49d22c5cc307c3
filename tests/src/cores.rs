//! The builds of libfabric that one plugin binary must load into.

use std::fmt;
use std::path::PathBuf;

use crate::{Missing, tool};

/// A build of the libfabric core. A program picks one through `LD_LIBRARY_PATH`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Core {
    /// The system's, 1.17 on Debian 12.
    Debian,
    /// conda-forge's 2.6.
    Conda,
    /// The one that comes with Intel MPI.
    Intel,
}

impl Core {
    pub const ALL: [Self; 3] = [Self::Debian, Self::Conda, Self::Intel];

    /// The folder to put in `LD_LIBRARY_PATH`; the system's core needs none.
    pub fn library_dir(self) -> Result<Option<PathBuf>, Missing> {
        let dir = match self {
            Self::Debian => return Ok(None),
            Self::Conda => "libfabric/lib",
            Self::Intel => "impi/lib",
        };
        Ok(tool(format!("{dir}/libfabric.so.1"))?.parent().map(PathBuf::from))
    }
}

impl fmt::Display for Core {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Debian => "debian",
            Self::Conda => "conda",
            Self::Intel => "intel",
        })
    }
}
