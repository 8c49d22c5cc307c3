//! The speeds by which UCP chooses among devices, and between its eager and rendezvous protocols.

use std::ffi::c_uint;

use rsfab::api::Description;

use crate::abi::*;
use crate::device::Device;

/// Times are in seconds, and the bandwidth in bytes a second.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub overhead: f64,
    pub latency: f64,
    pub bandwidth: f64,
    /// A get costs this much more than a message.
    pub get_overhead: f64,
}

fn tune(name: &str, default: f64) -> f64 {
    std::env::var(name).ok().and_then(|v| v.parse().ok()).unwrap_or(default)
}

impl Estimate {
    /// With this, UCP takes any other device if it can.
    pub(crate) const LAST_RESORT: Self =
        Self { overhead: 1e-3, latency: 1e-3, bandwidth: 1e6, get_overhead: 0. };

    /// Shared memory and UDP are as `make bench` finds them, where a message costs two overheads and the latency.
    /// Verbs has not been timed: it gets a usual latency for UD, and the port's rate.
    pub(crate) fn of(device: &Device, description: &Description) -> Self {
        match (device, description.verbs_gigabits) {
            (Device::Memory, _) => {
                Self { overhead: 10e-9, latency: 75e-9, bandwidth: 16e9, get_overhead: tune("TG", 0.) }
            }
            (_, None) => Self {
                overhead: tune("TO", 1.5e-6),
                latency: 3e-6,
                bandwidth: 2e9,
                get_overhead: tune("TN", 0.),
            },
            (_, Some(gigabits)) => Self {
                overhead: 150e-9,
                latency: 1e-6,
                bandwidth: f64::from(gigabits.max(1)) * 1e9 / 8.,
                get_overhead: 0.,
            },
        }
    }

    /// Returns what it costs to start one of UCT's operations.
    pub(crate) fn overhead_of(&self, operation: c_uint) -> f64 {
        match operation {
            EP_OP_GET_ZCOPY | EP_OP_GET_BCOPY => self.overhead + self.get_overhead,
            EP_OP_PUT_ZCOPY | EP_OP_PUT_BCOPY => self.overhead + self.get_overhead * tune("TP", 1.5),
            EP_OP_AM_ZCOPY => self.overhead + tune("TZ", 100e-9),
            _ => self.overhead,
        }
    }
}
