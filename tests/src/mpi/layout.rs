//! Where a job's ranks run.

use std::time::Duration;

use crate::{Hosts, Job, Link, Missing, repo};

#[derive(Clone, Copy)]
pub enum Layout {
    OneHost {
        ranks: usize,
    },
    TwoHosts {
        ranks_on_each: usize,
        loss_percent: u8,
    },
    /// A rank at each end of its first link.
    RdmaGuest,
}

impl Layout {
    pub fn ranks(self) -> usize {
        match self {
            Self::OneHost { ranks } => ranks,
            Self::TwoHosts { ranks_on_each, .. } => 2 * ranks_on_each,
            Self::RdmaGuest => 2,
        }
    }

    /// The paths that join a rank to the others, as the stats lines name them.
    pub fn paths(self) -> &'static [&'static str] {
        match self {
            Self::OneHost { .. } => &["shm"],
            Self::TwoHosts { ranks_on_each: 1, .. } => &["udp"],
            Self::TwoHosts { .. } => &["shm", "udp"],
            Self::RdmaGuest => &["verbs"],
        }
    }

    pub fn link(self) -> Link {
        if matches!(self, Self::TwoHosts { loss_percent: 1.., .. }) { Link::Lossy } else { Link::Lossless }
    }

    /// The launcher of the MPI that `scripts/mpi` knows as `mpi`, awaiting a program.
    pub fn launcher(self, mpi: &str) -> Result<Job, Missing> {
        let recipes = repo().join("scripts/mpi");
        Ok(match self {
            Self::OneHost { ranks } => Job::new(recipes).args(["run", mpi, &ranks.to_string()]),
            Self::RdmaGuest => Job::new(recipes)
                .args(["run", mpi, "2"])
                .env("FI_RSFAB_PATHS", "verbs")
                .env("FI_RSFAB_DEVICE", "rxe0,rxe1")
                .timeout(Duration::from_secs(400))
                .in_guest(),
            Self::TwoHosts { ranks_on_each, loss_percent } => {
                let launcher = Job::new(recipes).args(["span", mpi, &ranks_on_each.to_string()]);
                Hosts::pair().losing(loss_percent).around(launcher)?
            }
        })
    }
}
