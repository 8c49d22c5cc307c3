//! Names as the application sees them: rsfab's own, or plain socket addresses.

use std::ffi::c_void;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use rsfab::api::Name;
use rsfab::error::{Error, Result};
use rustix::net::SocketAddrAny;

use crate::abi::*;

pub(crate) const SOCKET_FORMATS: [u32; 3] = [FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6];

pub(crate) fn format_of(address: SocketAddr) -> u32 {
    if address.is_ipv4() { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 }
}

pub(crate) fn wildcard(is_v6: bool, port: u16) -> SocketAddr {
    if is_v6 { (Ipv6Addr::UNSPECIFIED, port).into() } else { (Ipv4Addr::UNSPECIFIED, port).into() }
}

/// The socket address at `start` and its length, if it is one of IP that fits `room`.
///
/// # Safety
/// `start` is null, or holds `room` bytes or a whole socket address.
pub(crate) unsafe fn read_socket(start: *const c_void, room: usize) -> Option<(SocketAddr, usize)> {
    // SAFETY: the family is read only if there is room for it, and says how much follows.
    unsafe {
        let family =
            items(start.cast::<u8>(), room.min(2)).first_chunk().map(|bytes| u16::from_ne_bytes(*bytes))?;
        let len = match i32::from(family) {
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
            _ => return None,
        };
        if len > room {
            return None;
        }
        Some((SocketAddrAny::read(start.cast(), len as u32).try_into().ok()?, len))
    }
}

pub(crate) fn socket_bytes(address: SocketAddr) -> Vec<u8> {
    let address = SocketAddrAny::from(address);
    // SAFETY: the address has that many initialised bytes.
    unsafe { items(address.as_ptr().cast(), address.addr_len() as usize) }.to_vec()
}

pub(crate) fn bytes_of(name: &Name) -> Vec<u8> {
    name.socket().map_or_else(|| name.bytes().to_vec(), socket_bytes)
}

/// The name at `start`, and how far on the next one is.
///
/// # Safety
/// `start` holds a name in `format`.
pub(crate) unsafe fn read_name(start: *const c_void, format: u32) -> (Result<Name>, usize) {
    if !SOCKET_FORMATS.contains(&format) {
        // SAFETY: passed on from the caller.
        return (Name::parse(unsafe { items(start.cast(), Name::LEN) }), Name::LEN);
    }
    let usual = if format == FI_SOCKADDR_IN6 {
        size_of::<libc::sockaddr_in6>()
    } else {
        size_of::<libc::sockaddr_in>()
    };
    // SAFETY: passed on from the caller.
    match unsafe { read_socket(start, if format == FI_SOCKADDR { usize::MAX } else { usual }) } {
        Some((address, len)) => (name_of_socket(address), len),
        None => (Err(Error::Invalid("it is not a socket address of the domain's format".to_owned())), usual),
    }
}

pub(crate) fn name_of_socket(address: SocketAddr) -> Result<Name> {
    if address.ip().is_unspecified() || address.port() == 0 {
        return Err(Error::Invalid(format!("{address} names no one host and port")));
    }
    Ok(Name::of_socket(address))
}

/// Looks a host and a port number up, preferring IPv4 where `format` leaves the choice. No host means any.
pub(crate) fn resolve(
    node: Option<&str>,
    service: Option<&str>,
    format: u32,
) -> std::result::Result<SocketAddr, String> {
    let port = service
        .map_or(Ok(0), |port| port.trim().parse().map_err(|_| format!("{port:?} is not a port number")))?;
    let Some(node) = node else { return Ok(wildcard(format == FI_SOCKADDR_IN6, port)) };
    let found =
        (node.trim(), port).to_socket_addrs().map_err(|error| format!("cannot resolve {node:?}: {error}"))?;
    let fitting = found.filter(|&address| {
        !matches!(format, FI_SOCKADDR_IN | FI_SOCKADDR_IN6) || format_of(address) == format
    });
    fitting
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| format!("{node:?} has no address of the format asked for"))
}
