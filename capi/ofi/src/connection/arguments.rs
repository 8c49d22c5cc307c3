//! The arguments that the calls of `fi_cm` have in common, on passive and active endpoints.

use std::ffi::c_void;
use std::net::SocketAddr;

use rsfab::api::PRIVATE_DATA_LIMIT;

use crate::abi::{copy_out, items};
use crate::naming;
use crate::status::*;

/// Cuts private data to what a frame holds, as `fi_cm(3)` demands.
///
/// # Safety
/// There are `len` bytes, for `'a`.
pub(crate) unsafe fn private_data<'a>(data: *const c_void, len: usize) -> &'a [u8] {
    if len > PRIVATE_DATA_LIMIT {
        rsfab::warn_once!(
            "{len} bytes of private data are cut to {PRIVATE_DATA_LIMIT}, the FI_OPT_CM_DATA_SIZE"
        );
    }
    // SAFETY: passed on from the caller.
    unsafe { items(data.cast(), len.min(PRIVATE_DATA_LIMIT)) }
}

/// Copies a name or an option out, and says how long it is.
///
/// # Safety
/// `out` has room for `*len` bytes.
pub(crate) unsafe fn copy_whole_out(name: &[u8], out: *mut c_void, len: *mut usize) -> Status {
    // SAFETY: passed on from the caller.
    let copied = unsafe { copy_out(name, out, len.replace(name.len())) };
    if copied == name.len() { Ok(()) } else { Err(TOO_SMALL) }
}

/// Reads the argument of `fi_setname`.
///
/// # Safety
/// The name has `len` bytes.
pub(crate) unsafe fn new_address(name: *const c_void, len: usize) -> Status<SocketAddr> {
    // SAFETY: passed on from the caller.
    unsafe { naming::read_socket(name, len) }
        .ok_or_else(|| INVALID.because("fi_setname takes an IPv4 or IPv6 socket address"))
}

/// Has `bind` move an endpoint that is bound to `old`. It keeps its port if `new` has none.
pub(crate) fn change_address(
    old: SocketAddr,
    mut new: SocketAddr,
    mut bind: impl FnMut(SocketAddr) -> Status,
) -> Status {
    if new.port() == 0 {
        new.set_port(old.port());
    }
    if new == old {
        Ok(())
    } else if new.port() == old.port() && old.port() != 0 {
        // The endpoint's own socket would be in the way.
        bind(with_port(old, 0))?;
        bind(new).inspect_err(|_| _ = bind(old))
    } else {
        bind(new)
    }
}

pub(crate) fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}
