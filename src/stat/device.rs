//! How many bytes of device memory the process has moved, and by what means.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

static TOTALS: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];
static REPORTED: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];

/// How device memory gets to or from a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeviceMeans {
    Ipc,
    Staging,
    Rdma,
}

impl DeviceMeans {
    pub(crate) fn count(self, bytes: usize) {
        TOTALS[self as usize].fetch_add(bytes as u64, Relaxed);
    }
}

/// The bytes that have entered or left a process's device memory. They are counted for the whole process, since regions
/// and staging buffers belong to no one endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceBytes {
    pub ipc_bytes: u64,
    pub staged_bytes: u64,
    pub rdma_bytes: u64,
}

impl DeviceBytes {
    fn of(count: impl Fn(usize) -> u64) -> Option<Self> {
        let [ipc_bytes, staged_bytes, rdma_bytes] = std::array::from_fn(count);
        Some(Self { ipc_bytes, staged_bytes, rdma_bytes }).filter(|bytes| *bytes != Self::default())
    }

    /// Returns all that has been moved, if anything has.
    pub fn total() -> Option<Self> {
        Self::of(|means| TOTALS[means].load(Relaxed))
    }

    /// Returns what has been moved since the last call, so that the stats lines of a process add up.
    pub(crate) fn take_unreported() -> Option<Self> {
        Self::of(|means| {
            let total = TOTALS[means].load(Relaxed);
            total.saturating_sub(REPORTED[means].fetch_max(total, Relaxed))
        })
    }
}

impl fmt::Display for DeviceBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ipc_bytes, staged_bytes, rdma_bytes } = self;
        write!(f, "ipc_bytes={ipc_bytes} staged_bytes={staged_bytes} rdma_bytes={rdma_bytes}")
    }
}
