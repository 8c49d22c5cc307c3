//! `fi_open_ops`: an endpoint's counters, and the path to each peer.

mod layout;

use std::ffi::{CStr, c_char, c_int, c_void};

use rsfab::stat::{Counters, Path};

use super::Endpoint;
use crate::abi::*;
use crate::object::*;
use crate::status::*;
use layout::*;

/// This is `FI_RSFAB_EP_OPS`, which `cbindgen.toml` puts in the header.
const NAME: &CStr = c"rsfab_ep_ops_1";
static OPS: fi_rsfab_ops_ep =
    fi_rsfab_ops_ep { size: size_of::<fi_rsfab_ops_ep>(), version: FI_RSFAB_EXT_VERSION, counters, peer };

/// Answers `fi_open_ops`. Every class of object has this one function, by which [`AnyHandle`] knows them for ours.
pub(crate) unsafe extern "C" fn open_ops(
    fid: *mut fid,
    name: *const c_char,
    flags: u64,
    ops: *mut *mut c_void,
    _context: *mut c_void,
) -> c_int {
    guard(|| {
        // SAFETY: the handle is open, and a name that is given is a string.
        if unsafe { name.is_null() || CStr::from_ptr(name) != NAME || endpoint(fid.cast()).is_none() } {
            return Err(UNSUPPORTED);
        } else if flags != 0 {
            return Err(BAD_FLAGS);
        }
        // SAFETY: `ops` is null or writable.
        *unsafe { ops.as_mut() }.ok_or(INVALID)? = table_pointer(&OPS).cast();
        Ok(())
    })
}

/// Returns the endpoint behind `ep` if it is rsfab's. A program with several providers can easily pass another's.
///
/// # Safety
/// `ep` is null or an open object.
unsafe fn endpoint(ep: *mut fid_ep) -> Option<Handle<Endpoint>> {
    // SAFETY: passed on from the caller.
    unsafe { AnyHandle::new(ep.cast()) }.get::<Endpoint>().filter(|endpoint| !endpoint.is_shared_receive())
}

#[cold]
fn not_an_endpoint() -> Errno {
    INVALID.because("the argument ep is not an rsfab endpoint")
}

unsafe extern "C" fn counters(ep: *mut fid_ep, path: u32, out: *mut fi_rsfab_counters) -> c_int {
    guard(|| {
        // SAFETY: the handle is null or open.
        let totals = unsafe { endpoint(ep) }.ok_or_else(not_an_endpoint)?.backing_endpoint()?.totals()?;
        let found = totals.into_iter().find(|(counted, _)| code_of(*counted) == path);
        let (_, counters) =
            found.ok_or_else(|| INVALID.because(format_args!("path {path} has no counters")))?;
        // SAFETY: `out` is null, or has the size that it states.
        unsafe { fill(out, counters.into()) }
    })
}

unsafe extern "C" fn peer(ep: *mut fid_ep, address: fi_addr_t, out: *mut fi_rsfab_peer) -> c_int {
    guard(|| {
        // SAFETY: the handle is null or open.
        let endpoint = unsafe { endpoint(ep) }.ok_or_else(not_an_endpoint)?;
        if let Some(addresses) = endpoint.owner().addresses.get() {
            addresses.refresh()?;
        }
        let peer = endpoint.backing_endpoint()?.peer_snapshot(address)?;
        // SAFETY: `out` is null, or has the size that it states.
        unsafe { fill(out, peer.into()) }
    })
}

/// Writes as much of `value` as the caller's version of the structure holds.
///
/// # Safety
/// `T` starts with its size, and `out` is null or writable for the size that it states.
unsafe fn fill<T>(out: *mut T, value: T) -> Status {
    // SAFETY: passed on from the caller.
    let size = size_of::<T>().min(*unsafe { required(out.cast::<usize>(), "out") }?);
    if size <= size_of::<usize>() {
        return Err(TOO_SMALL.because(format_args!("out->size is {size}: set it to the structure's size")));
    }
    // SAFETY: both have `size` bytes, and start with a size.
    unsafe {
        out.cast::<u8>().copy_from_nonoverlapping((&raw const value).cast(), size);
        out.cast::<usize>().write(size);
    }
    Ok(())
}

fn code_of(path: Path) -> u32 {
    match path {
        Path::None => FI_RSFAB_PATH_NONE,
        Path::Connecting => FI_RSFAB_PATH_CONNECTING,
        Path::Own => FI_RSFAB_PATH_SELF,
        Path::Shm => FI_RSFAB_PATH_SHM,
        Path::Udp => FI_RSFAB_PATH_UDP,
        Path::Verbs => FI_RSFAB_PATH_VERBS,
        Path::Ended => FI_RSFAB_PATH_ENDED,
    }
}

impl From<Counters> for fi_rsfab_counters {
    fn from(counters: Counters) -> Self {
        Self {
            size: size_of::<Self>(),
            sent_messages: counters.sent_messages,
            sent_bytes: counters.sent_bytes,
            received_messages: counters.received_messages,
            received_bytes: counters.received_bytes,
            resent_packets: counters.resent_packets,
            dropped_packets: counters.dropped_packets,
            corrupt_packets: counters.corrupt_packets,
        }
    }
}

impl From<rsfab::stat::Peer> for fi_rsfab_peer {
    fn from(peer: rsfab::stat::Peer) -> Self {
        let (pid, name) = peer.process.unwrap_or_default();
        let mut host = [0; 72];
        let [room @ .., _nul] = &mut host;
        for (place, byte) in room.iter_mut().zip(name.bytes()) {
            *place = if byte.is_ascii_graphic() { byte } else { b'?' } as c_char;
        }
        Self {
            size: size_of::<Self>(),
            path: code_of(peer.path),
            pid,
            sent_bytes: peer.sent_bytes,
            received_bytes: peer.received_bytes,
            resent_packets: peer.resent_packets,
            round_trip_ns: peer.round_trip_ns.unwrap_or(0),
            silence_ms: peer.silence_ms,
            host,
        }
    }
}
