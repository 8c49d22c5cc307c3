//! The limits of this host that bear on rsfab.

use std::fs;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use crate::output;

/// The limits, in bytes. `None` means unlimited for locked memory, and unknown for the others.
#[derive(Serialize)]
pub(crate) struct Limits {
    pub locked_memory: Option<u64>,
    pub rmem_max: Option<u64>,
    pub wmem_max: Option<u64>,
}

impl Limits {
    pub(crate) fn read() -> Self {
        let sysctl =
            |name| fs::read_to_string(format!("/proc/sys/net/core/{name}")).ok()?.trim().parse().ok();
        Self {
            locked_memory: getrlimit(Resource::Memlock).current,
            rmem_max: sysctl("rmem_max"),
            wmem_max: sysctl("wmem_max"),
        }
    }

    pub(crate) fn described(&self) -> [(&'static str, String); 3] {
        [
            ("locked memory", self.locked_memory.map_or("unlimited".into(), output::bytes)),
            ("net.core.rmem_max", self.rmem_max.map_or("unknown".into(), output::bytes)),
            ("net.core.wmem_max", self.wmem_max.map_or("unknown".into(), output::bytes)),
        ]
    }
}
