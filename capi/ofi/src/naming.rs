//! Names as the application sees them: rsfab's own, or plain socket addresses.

use std::ffi::c_void;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use rsfab::api::Name;
use rsfab::error::{Error, Result};
use rustix::net::SocketAddrAny;

use crate::abi::*;

pub(crate) const SOCKET_FORMATS: [u32; 3] = [FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6];

pub(crate) fn format_of(address: SocketAddr) -> u32 {
    if address.is_ipv4() { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 }
}

/// Returns the address that stands for any interface, in IPv6 if `format` asks for that and otherwise in IPv4.
pub(crate) fn wildcard(format: u32, port: u16) -> SocketAddr {
    if format == FI_SOCKADDR_IN6 {
        (Ipv6Addr::UNSPECIFIED, port).into()
    } else {
        (Ipv4Addr::UNSPECIFIED, port).into()
    }
}

/// Returns the size of the C structure for the addresses of `format`, taking `FI_SOCKADDR` for IPv4.
fn socket_len(format: u32) -> usize {
    if format == FI_SOCKADDR_IN6 { size_of::<libc::sockaddr_in6>() } else { size_of::<libc::sockaddr_in>() }
}

/// Reads the socket address at `start`, if it is an IP address that fits `room`.
///
/// # Safety
/// `start` is null, or holds `room` bytes or a whole socket address.
pub(crate) unsafe fn read_socket(start: *const c_void, room: usize) -> Option<SocketAddr> {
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
        SocketAddrAny::read(start.cast(), len as u32).try_into().ok()
    }
}

pub(crate) fn socket_bytes(address: SocketAddr) -> Vec<u8> {
    let address = SocketAddrAny::from(address);
    // SAFETY: the address has that many initialised bytes.
    unsafe { items(address.as_ptr().cast(), address.addr_len() as usize) }.to_vec()
}

/// Returns a name as the application is given it.
pub(crate) fn bytes_of(name: &Name) -> Vec<u8> {
    name.socket().map_or_else(|| name.bytes().to_vec(), socket_bytes)
}

/// One entry of an array of names.
pub(crate) struct NameEntry {
    pub(crate) name: Result<Name>,
    /// The next entry is this many bytes on, even if this one is not valid.
    pub(crate) len: usize,
}

/// Reads the name at `start`.
///
/// # Safety
/// `start` holds a name in `format`.
pub(crate) unsafe fn read_name(start: *const c_void, format: u32) -> NameEntry {
    if !SOCKET_FORMATS.contains(&format) {
        // SAFETY: passed on from the caller.
        let name = Name::parse(unsafe { items(start.cast(), Name::LEN) });
        return NameEntry { name, len: Name::LEN };
    }
    // Under `FI_SOCKADDR` each entry may be of either family, and is as long as its family says.
    let room = if format == FI_SOCKADDR { usize::MAX } else { socket_len(format) };
    // SAFETY: passed on from the caller.
    match unsafe { read_socket(start, room) } {
        Some(address) => NameEntry { name: name_of_socket(address), len: socket_len(format_of(address)) },
        None => NameEntry {
            name: Err(Error::Invalid("it is not a socket address of the domain's format".to_owned())),
            len: socket_len(format),
        },
    }
}

pub(crate) fn name_of_socket(address: SocketAddr) -> Result<Name> {
    if address.ip().is_unspecified() || address.port() == 0 {
        return Err(Error::Invalid(format!("{address} names no one host and port")));
    }
    Ok(Name::of_socket(address))
}

/// Whether a host may be given by a name, which can take a query to DNS.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lookup {
    Names,
    NumbersOnly,
}

/// Looks a host and a port number up, preferring IPv4 where `format` leaves the choice. No host means any. `node` may
/// hold both, in the form that `fi_av_straddr` prints.
pub(crate) fn resolve(
    node: Option<&str>,
    service: Option<&str>,
    format: u32,
) -> std::result::Result<SocketAddr, String> {
    resolve_by(Lookup::Names, node, service, format)
}

/// As [`resolve`], with a say in how the host may be given.
pub(crate) fn resolve_by(
    lookup: Lookup,
    node: Option<&str>,
    service: Option<&str>,
    format: u32,
) -> std::result::Result<SocketAddr, String> {
    let node = node.map(str::trim);
    let Some((whole, (scheme, rest))) = node.zip(node.and_then(|node| node.split_once("://"))) else {
        return find_socket(lookup, node, service, format);
    };
    let format = match (scheme, format) {
        _ if service.is_some() => {
            return Err(format!("{whole:?} is a whole address, which takes no service"));
        }
        ("fi_sockaddr" | "fi_sockaddr_ip", _) => format,
        ("fi_sockaddr_in", FI_SOCKADDR_IN6) | ("fi_sockaddr_in6", FI_SOCKADDR_IN) => {
            return Err(format!("{whole:?} is not of the format asked for"));
        }
        ("fi_sockaddr_in", _) => FI_SOCKADDR_IN,
        ("fi_sockaddr_in6", _) => FI_SOCKADDR_IN6,
        _ => {
            return Err(format!(
                "{whole:?} is not a socket address, such as fi_sockaddr_in://192.0.2.1:7471"
            ));
        }
    };
    // Further fields and options are for other providers.
    let place = rest.split(['/', '?']).next().unwrap_or(rest);
    let (host, port) = match place.strip_prefix('[').and_then(|place| place.split_once(']')) {
        Some((host, after)) => (host, after.strip_prefix(':').unwrap_or(after)),
        None => place.split_once(':').unwrap_or((place, "")),
    };
    let [host, port] = [host, port].map(|part| Some(part).filter(|part| !part.is_empty()));
    find_socket(lookup, host, port, format)
}

fn find_socket(
    lookup: Lookup,
    node: Option<&str>,
    service: Option<&str>,
    format: u32,
) -> std::result::Result<SocketAddr, String> {
    let port = service
        .map_or(Ok(0), |port| port.trim().parse().map_err(|_| format!("{port:?} is not a port number")))?;
    let Some(node) = node else { return Ok(wildcard(format, port)) };
    let is_numeric = match node.split_once('%') {
        Some((address, _interface)) => address.parse::<Ipv6Addr>().is_ok(),
        None => node.parse::<IpAddr>().is_ok(),
    };
    if lookup == Lookup::NumbersOnly && !is_numeric {
        return Err(format!("{node:?} is not a numeric address, as FI_NUMERICHOST says it is"));
    }
    let found =
        (node, port).to_socket_addrs().map_err(|error| format!("cannot resolve {node:?}: {error}"))?;
    let fitting = found.filter(|&address| {
        !matches!(format, FI_SOCKADDR_IN | FI_SOCKADDR_IN6) || format_of(address) == format
    });
    fitting
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| format!("{node:?} has no address of the format asked for"))
}
