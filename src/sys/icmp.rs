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
    pub is_port_closed: bool,
}

/// Takes the oldest error from the socket's queue, and copies the start of the failed datagram into `quoted`.
pub(super) fn receive(socket: impl AsFd, quoted: &mut [u8]) -> io::Result<IcmpError> {
    let mut control = nix::cmsg_space!(libc::sock_extended_err, libc::sockaddr_in6);
    let mut parts = [IoSliceMut::new(quoted)];
    let socket = socket.as_fd().as_raw_fd();
    let error = recvmsg::<SockaddrStorage>(socket, &mut parts, Some(&mut control), MsgFlags::MSG_ERRQUEUE)?;
    let is_port_closed = error.cmsgs()?.any(|message| match message {
        Ipv4RecvErr(cause, _) | Ipv6RecvErr(cause, _) => cause.ee_errno == libc::ECONNREFUSED as u32,
        _ => false,
    });
    Ok(IcmpError { to: canonical(error.address.and_then(socket_address)), len: error.bytes, is_port_closed })
}
