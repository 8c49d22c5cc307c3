//! The ICMP errors that Linux queues on a UDP socket with `IP_RECVERR`. Only nix can read their control messages.
#![deny(unsafe_code)]

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::socket::ControlMessageOwned::{Ipv4RecvErr, Ipv6RecvErr};
use nix::sys::socket::{MsgFlags, SockaddrStorage, recvmsg};

use super::interfaces::{canonical, socket_address};

/// The network's report that a datagram could not be delivered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IcmpError {
    /// The address that the datagram was sent to.
    pub to: SocketAddr,
    /// How many of the datagram's bytes the error quotes.
    pub len: usize,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    PortClosed,
    /// A hop takes no more than so many bytes of UDP payload.
    TooLong(usize),
    Other,
}

/// Takes the oldest error from the socket's queue, and copies the start of the failed datagram into `quoted`.
pub(super) fn receive(socket: impl AsFd, quoted: &mut [u8]) -> io::Result<IcmpError> {
    // An error comes with three times and the traffic class too.
    let mut control =
        nix::cmsg_space!(libc::sock_extended_err, libc::sockaddr_in6, [libc::timespec; 3], libc::c_int);
    let mut parts = [IoSliceMut::new(quoted)];
    let socket = socket.as_fd().as_raw_fd();
    let error = recvmsg::<SockaddrStorage>(socket, &mut parts, Some(&mut control), MsgFlags::MSG_ERRQUEUE)?;
    let to = canonical(error.address.and_then(socket_address));
    let reported = error.cmsgs()?.find_map(|message| match message {
        Ipv4RecvErr(cause, _) | Ipv6RecvErr(cause, _) => Some((cause.ee_errno as i32, cause.ee_info)),
        _ => None,
    });
    let cause = match reported {
        Some((libc::ECONNREFUSED, _)) => Cause::PortClosed,
        Some((libc::EMSGSIZE, mtu @ 1..)) => Cause::TooLong(payload_within(mtu, to)),
        _ => Cause::Other,
    };
    Ok(IcmpError { to, len: error.bytes, cause })
}

/// Returns how much UDP payload fits in a packet of `mtu` bytes to this address.
pub(super) fn payload_within(mtu: u32, to: SocketAddr) -> usize {
    mtu.saturating_sub(if to.is_ipv4() { 28 } else { 48 }) as usize
}
