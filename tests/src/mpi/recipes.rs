//! The recipes of `rsfab env`, and what may be expected of each.

use super::layout::Layout;
use super::mpis::Mpi;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recipe {
    Default,
    /// What Open MPI gets if its UCX cannot load rsfab.
    Libfabric,
    AllTraffic,
}

impl Recipe {
    /// The checker's sections that the MPI itself fails. docs/mpi.md describes each.
    pub fn known_faults(self, mpi: Mpi) -> &'static [&'static str] {
        match (self, mpi) {
            (Self::Default, Mpi::Intel) => &["long_truncation"],
            (Self::Default, _) => &[],
            (Self::Libfabric, _) => &["truncation", "long_truncation"],
            (Self::AllTraffic, Mpi::Open4) => {
                &["typed_sends", "alltoallw", "typed_matched_receives", "shared_window"]
            }
            (Self::AllTraffic, Mpi::Open5) => &["typed_matched_receives", "shared_window"],
            (Self::AllTraffic, Mpi::Open4OnUcx | Mpi::Open5OnUcx) => &["shared_window"],
            (Self::AllTraffic, Mpi::Mpich | Mpi::Mvapich) => &["split_type", "shared_window"],
            (Self::AllTraffic, Mpi::Intel) => &[],
        }
    }

    /// Those of the layout's paths that must carry traffic.
    pub fn paths(self, mpi: Mpi, layout: Layout) -> Vec<&'static str> {
        let keeps_own_memory = self == Self::Libfabric || self == Self::Default && mpi.has_mpich_abi();
        layout.paths().iter().copied().filter(|&path| path != "shm" || !keeps_own_memory).collect()
    }
}
