//! The supported builds of UCX, and how each loads the plugin.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rsfab_tests::mpi::Mpi;
use rsfab_tests::{Finished, Job, Missing, Stderr, plugin_dir, program, tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ucx {
    Debian,
    Conda,
}

pub(crate) fn plugin() -> Result<PathBuf> {
    let plugin = plugin_dir().join("libuct_rsfab.so.0");
    ensure!(plugin.exists(), "{} is not built: run make", plugin.display());
    Ok(plugin)
}

impl Ucx {
    pub(crate) const ALL: [Self; 2] = [Self::Debian, Self::Conda];

    pub(crate) fn open_mpi(self) -> Mpi {
        if self == Self::Debian { Mpi::Open4OnUcx } else { Mpi::Open5OnUcx }
    }

    pub(crate) fn program(self, name: &str) -> Result<PathBuf, Missing> {
        if self == Self::Debian { program(name) } else { tool(format!("openmpi5/bin/{name}")) }
    }

    /// What a compiler needs to build against it.
    pub(crate) fn compiler_flags(self) -> Result<Vec<String>, Missing> {
        let prefix = if self == Self::Debian { Path::new("/usr").into() } else { tool("openmpi5")? };
        let header = prefix.join("include/uct/api/uct.h");
        if !header.exists() {
            return Err(Missing(header.display().to_string()));
        }
        let prefix = prefix.display();
        Ok(match self {
            Self::Debian => Vec::new(),
            Self::Conda => {
                vec![
                    format!("-isystem{prefix}/include"),
                    format!("-L{prefix}/lib"),
                    format!("-Wl,-rpath,{prefix}/lib"),
                ]
            }
        })
    }

    /// Makes rsfab the job's only transport.
    pub(crate) fn load(self, job: Job) -> Result<Job> {
        let (name, value) = match self {
            Self::Debian => ("LD_PRELOAD", plugin()?),
            Self::Conda => ("UCX_PLUGIN_PATH", plugin().map(|_| plugin_dir())?),
        };
        Ok(job.env(name, value).env("UCX_TLS", "rsfab").env("FI_RSFAB_STATS", "1"))
    }
}

impl fmt::Display for Ucx {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Debian { "ucx_1_13" } else { "ucx_1_22" })
    }
}

/// Fails unless rsfab sent at least so many `messages` on `path`. Returns its warnings.
pub(crate) fn expect_traffic(job: &Finished, path: &str, messages: u64) -> Result<Vec<String>> {
    let stderr = Stderr::parse(&job.stderr)?;
    let sent: u64 = stderr.stats.iter().filter(|line| line.path == path).map(|line| line.sent_messages).sum();
    ensure!(sent >= messages, "rsfab sent {sent} messages over {path}, not {messages}: {job}");
    Ok(stderr.warnings().map(str::to_owned).collect())
}
