//! An endpoint's options, and cancelling.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::api::{ATOMIC_LIMIT, INJECT_LIMIT, PRIVATE_DATA_LIMIT};

use super::Endpoint;
use crate::abi::*;
use crate::info::supported::{MAX_MESSAGE_SIZE, NOMINAL_LIMIT};
use crate::object::*;
use crate::status::*;

/// This is `FI_OPT_MAX_MSG_SIZE`, which headers before API 1.21 lack. The options of [`LIMITS`] count on from it.
const FIRST_LIMIT: usize = 12;
/// These are the longest message, tagged message, RMA and atomic, and then the longest inject of each.
const LIMITS: [usize; 8] = [
    MAX_MESSAGE_SIZE,
    MAX_MESSAGE_SIZE,
    MAX_MESSAGE_SIZE,
    ATOMIC_LIMIT,
    INJECT_LIMIT,
    INJECT_LIMIT,
    INJECT_LIMIT,
    ATOMIC_LIMIT,
];
/// The [`LIMITS`] as the application has lowered them. They are its promise, which rsfab has no use for and does not check.
pub(super) type SizeLimits = [AtomicUsize; LIMITS.len()];
/// These are `FI_OPT_FI_HMEM_P2P` and `FI_OPT_CUDA_API_PERMITTED`, of which headers before API 1.18 lack the second.
const HMEM_P2P: c_int = 8;
const CUDA_API_PERMITTED: c_int = 10;

pub(super) unsafe extern "C" fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
    guard_transfer(|| {
        // SAFETY: the handle is open.
        let endpoint = unsafe { body::<Endpoint>(ep.cast()) };
        let context = context as u64;
        match &endpoint.shared_receives {
            None => Ok(endpoint.backing_endpoint()?.cancel(context)?),
            Some(shared) => Ok(shared.cancel(context)?),
        }
    })
}

/// Answers `fi_tx_size_left` and `fi_rx_size_left`. The queues grow as needed, so the answer never falls.
pub(super) extern "C" fn room_left(_: *mut fid_ep) -> isize {
    NOMINAL_LIMIT as isize
}

/// An option whose value is a `size_t`.
#[derive(Clone, Copy)]
enum SizeOption {
    MinMultiReceive,
    PrivateData,
    /// It is the one with this index among the [`LIMITS`].
    Limit(usize),
}

impl SizeOption {
    fn named(endpoint: &Endpoint, level: c_int, name: c_int, len: usize) -> Status<Self> {
        let index = (name as usize).wrapping_sub(FIRST_LIMIT);
        let option = match (level as u32, name as u32) {
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => Self::MinMultiReceive,
            (FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE) if endpoint.is_connected_type() => Self::PrivateData,
            (FI_OPT_ENDPOINT, _) if index < LIMITS.len() => Self::Limit(index),
            _ => return Err(Errno(FI_ENOPROTOOPT)),
        };
        if len < size_of::<usize>() { Err(TOO_SMALL) } else { Ok(option) }
    }
}

/// Short transfers are always staged, and only `FI_HMEM_DISABLE_P2P` reaches a domain's regions.
fn check_peer_to_peer(mode: u32, allows_direct: bool) -> Status {
    match mode {
        FI_HMEM_P2P_ENABLED | FI_HMEM_P2P_PREFERRED => Ok(()),
        FI_HMEM_P2P_DISABLED if !allows_direct => Ok(()),
        _ => Err(Errno(FI_EOPNOTSUPP)),
    }
}

impl Endpoint {
    fn size_limits(&self) -> &SizeLimits {
        self.owner().size_limits.get_or_init(|| LIMITS.map(AtomicUsize::new).into())
    }

    /// Has no limit read higher than the `max_msg_size` that the endpoint was opened with.
    pub(super) fn limit_transfers(&self, max_msg_size: usize) {
        for limit in self.size_limits() {
            limit.fetch_min(max_msg_size, Relaxed);
        }
    }

    fn min_multi_receive(&self) -> Status<usize> {
        match &self.shared_receives {
            None => Ok(self.backing_endpoint()?.min_multi_receive()?),
            Some(shared) => Ok(shared.min_multi_receive()?),
        }
    }

    fn set_min_multi_receive(&self, room: usize) -> Status {
        match &self.shared_receives {
            None => Ok(self.backing_endpoint()?.set_min_multi_receive(room)?),
            Some(shared) => Ok(shared.set_min_multi_receive(room)?),
        }
    }
}

pub(super) unsafe extern "C" fn get(
    ep: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the handle is open, and `value` has room for `*len` bytes.
    guard(|| unsafe {
        let endpoint = body::<Endpoint>(ep.cast());
        *value.cast() = match SizeOption::named(endpoint, level, name, *len)? {
            SizeOption::MinMultiReceive => endpoint.min_multi_receive()?,
            SizeOption::PrivateData => PRIVATE_DATA_LIMIT,
            SizeOption::Limit(index) => {
                endpoint.owner().size_limits.get().map_or(LIMITS[index], |limits| limits[index].load(Relaxed))
            }
        };
        *len = size_of::<usize>();
        Ok(())
    })
}

pub(super) unsafe extern "C" fn set(
    ep: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the handle is open, and `value` holds `len` bytes.
    guard(|| unsafe {
        let endpoint = body::<Endpoint>(ep.cast());
        let device_memory = &endpoint.domain.device_memory;
        match (level as u32, name) {
            (FI_OPT_ENDPOINT, CUDA_API_PERMITTED) if len == size_of::<bool>() => {
                return device_memory.permit_driver_calls(*value.cast::<u8>() != 0);
            }
            (FI_OPT_ENDPOINT, HMEM_P2P) if len == size_of::<c_int>() && device_memory.is_carried() => {
                return check_peer_to_peer(*value.cast(), device_memory.allows_direct);
            }
            _ => {}
        }
        match (SizeOption::named(endpoint, level, name, len)?, *value.cast::<usize>()) {
            (SizeOption::MinMultiReceive, room) => endpoint.set_min_multi_receive(room),
            (SizeOption::PrivateData, _) => Err(Errno(FI_ENOPROTOOPT)),
            (SizeOption::Limit(index), asked) if asked <= LIMITS[index] => {
                endpoint.size_limits()[index].store(asked, Relaxed);
                Ok(())
            }
            (SizeOption::Limit(index), asked) => {
                let limit = LIMITS[index];
                Err(INVALID.because(format_args!("option {name} can be {limit} at most, not {asked}")))
            }
        }
    })
}
