//! The speeds by which UCP chooses among devices, and between its eager and rendezvous protocols.
//!
//! A transport cannot name the length at which rendezvous begins. UCP derives it from these figures, so they are set to
//! give the lengths that measure best. `UCX_PROTO_INFO=y` shows the outcome. It has a table for each kind of send: the
//! one marked "multi" is that of Open MPI 5's `MPI_Isend`, for which UCP counts no latency and takes rendezvous soonest.

use std::ffi::c_uint;

use rsfab::api::{Description, LONGEST_ACTIVE};

use crate::abi::*;
use crate::device::Device;

/// Active messages reach about this share of the bandwidth, since their receiver copies them once more.
const MESSAGE_SHARE: f64 = 0.7;
/// With this share, UCP packs a long payload into a buffer only if it has no other way.
const BUFFERED_SHARE: f64 = 0.2;
/// A short message takes 70 ns less than a gathered one. With this, UCP sends all that fits a frame as short.
const GATHERING_OVERHEAD: f64 = 1.2e-6;

/// The speed of one device. Times are in seconds, and the bandwidth in bytes a second.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub overhead: f64,
    pub latency: f64,
    pub bandwidth: f64,
    /// The messages of a rendezvous are buffered ones, so this is added to each of them.
    buffered_overhead: f64,
    /// It stands for all that a rendezvous costs beyond its messages.
    get_overhead: f64,
    /// Before [`since::PROTOCOLS_V2`], only a lower limit on gets and gathered messages can keep a message eager.
    pub least_zero_copy: usize,
}

/// The cost of one operation.
pub(crate) struct Cost {
    pub overhead: f64,
    pub bandwidth: f64,
}

impl Estimate {
    /// With this, UCP takes any other device if it can.
    pub(crate) const LAST_RESORT: Self = Self {
        overhead: 1e-3,
        latency: 1e-3,
        bandwidth: 1e6,
        buffered_overhead: 0.,
        get_overhead: 0.,
        least_zero_copy: 0,
    };

    /// Shared memory and UDP are as `make bench` finds them, where a message costs two overheads and the latency.
    /// Verbs has not been timed: it gets a usual latency for UD, and the port's rate.
    pub(crate) fn of(device: &Device, description: &Description) -> Self {
        match (device, description.verbs_gigabits) {
            (Device::Memory, _) => Self {
                overhead: 10e-9,
                latency: 75e-9,
                bandwidth: 16e9,
                buffered_overhead: 0.7e-6,
                get_overhead: 5e-6,
                least_zero_copy: LONGEST_ACTIVE,
            },
            (_, None) => Self {
                overhead: 1.5e-6,
                latency: 3e-6,
                // At a quarter of the memory device's or more, UCP would spread a neighbour's messages over a card too.
                bandwidth: 3.5e9,
                buffered_overhead: 19e-6,
                get_overhead: 10e-6,
                least_zero_copy: 0,
            },
            (_, Some(gigabits)) => Self {
                overhead: 150e-9,
                latency: 1e-6,
                bandwidth: f64::from(gigabits.max(1)) * 1e9 / 8.,
                buffered_overhead: 0.7e-6,
                get_overhead: 1e-6,
                least_zero_copy: (16 << 10) + 1,
            },
        }
    }

    /// `operation` is a `uct_ep_operation_t`.
    pub(crate) fn cost_of(&self, operation: c_uint) -> Cost {
        let (extra, share) = match operation {
            EP_OP_AM_SHORT => (0., MESSAGE_SHARE),
            EP_OP_AM_ZCOPY => (GATHERING_OVERHEAD, MESSAGE_SHARE),
            EP_OP_AM_BCOPY => (self.buffered_overhead, BUFFERED_SHARE),
            EP_OP_GET_ZCOPY => (self.get_overhead, 1.),
            // A rendezvous by a get has a message fewer, and on verbs it lets no peer write.
            EP_OP_PUT_ZCOPY => (1.5 * self.get_overhead, 1.),
            EP_OP_GET_BCOPY | EP_OP_PUT_BCOPY => (2. * self.get_overhead, BUFFERED_SHARE),
            _ => (0., 1.),
        };
        Cost { overhead: self.overhead + extra, bandwidth: self.bandwidth * share }
    }
}
