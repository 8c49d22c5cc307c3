//! An endpoint's name and options, and cancelling.

use std::ffi::{c_int, c_void};

use rsfab::api::{ATOMIC_LIMIT, INJECT_LIMIT};

use super::{Backing, Endpoint};
use crate::abi::*;
use crate::info::supported::{MAX_MESSAGE_SIZE, NOMINAL_LIMIT};
use crate::naming;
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
/// These are `FI_OPT_FI_HMEM_P2P` and `FI_OPT_CUDA_API_PERMITTED`, of which headers before API 1.18 lack the second.
const HMEM_P2P: c_int = 8;
const CUDA_API_PERMITTED: c_int = 10;

pub(super) unsafe extern "C" fn get_name(ep: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the handle is open, and `out` has room for `*len` bytes.
    guard(|| unsafe {
        let name = naming::bytes_of(&body::<Endpoint>(ep.cast()).backing_endpoint()?.name()?);
        let copied = copy_out(&name, out, len.replace(name.len()));
        if copied == name.len() { Ok(()) } else { Err(TOO_SMALL) }
    })
}

pub(super) unsafe extern "C" fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
    guard_transfer(|| {
        // SAFETY: the handle is open.
        let endpoint = unsafe { body::<Endpoint>(ep.cast()) };
        let context = context as u64;
        match &endpoint.backing {
            Backing::Endpoint(endpoint) => Ok(endpoint.cancel(context)?),
            Backing::SharedReceives(shared) => Ok(shared.cancel(context)?),
        }
    })
}

/// Answers `fi_tx_size_left` and `fi_rx_size_left`. The queues grow as needed, so the answer never falls.
pub(super) extern "C" fn room_left(_: *mut fid_ep) -> isize {
    NOMINAL_LIMIT as isize
}

/// Returns the fixed limit that an option names, or `None` for `FI_OPT_MIN_MULTI_RECV`, which can be set.
fn limit(level: c_int, name: c_int, len: usize) -> Status<Option<usize>> {
    let limit = (name as usize).checked_sub(FIRST_LIMIT).and_then(|index| LIMITS.get(index));
    if level as u32 != FI_OPT_ENDPOINT || limit.is_none() && name as u32 != FI_OPT_MIN_MULTI_RECV {
        return Err(Errno(FI_ENOPROTOOPT));
    }
    if len < size_of::<usize>() { Err(TOO_SMALL) } else { Ok(limit.copied()) }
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
    fn min_multi_receive(&self) -> Status<usize> {
        match &self.backing {
            Backing::Endpoint(endpoint) => Ok(endpoint.min_multi_receive()?),
            Backing::SharedReceives(shared) => Ok(shared.min_multi_receive()?),
        }
    }

    fn set_min_multi_receive(&self, room: usize) -> Status {
        match &self.backing {
            Backing::Endpoint(endpoint) => Ok(endpoint.set_min_multi_receive(room)?),
            Backing::SharedReceives(shared) => Ok(shared.set_min_multi_receive(room)?),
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
        *value.cast() = match limit(level, name, *len)? {
            Some(limit) => limit,
            None => body::<Endpoint>(ep.cast()).min_multi_receive()?,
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
        let device_memory = &body::<Endpoint>(ep.cast()).domain.device_memory;
        match (level as u32, name) {
            (FI_OPT_ENDPOINT, CUDA_API_PERMITTED) if len == size_of::<bool>() => {
                return device_memory.permit_driver_calls(*value.cast::<u8>() != 0);
            }
            (FI_OPT_ENDPOINT, HMEM_P2P) if len == size_of::<c_int>() && device_memory.is_carried() => {
                return check_peer_to_peer(*value.cast(), device_memory.allows_direct);
            }
            _ => {}
        }
        match (limit(level, name, len)?, *value.cast::<usize>()) {
            (None, room) => body::<Endpoint>(ep.cast()).set_min_multi_receive(room),
            (Some(limit), asked) if asked <= limit => Ok(()),
            (Some(limit), asked) => {
                Err(INVALID.because(format_args!("option {name} can be {limit} at most, not {asked}")))
            }
        }
    })
}
