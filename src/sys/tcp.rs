//! A TCP port that carries nothing, and the knock that finds out whether one is open.
#![deny(unsafe_code)]

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, SocketFlags, SocketType, sockopt};

use super::udp::{local_address, open_socket, set_option};

/// Any number of peers may knock at once. A knock leaves the queue when it is withdrawn.
const BACKLOG: i32 = 1024;
/// The kernel queues a connection only once it has sent data or has waited for so many seconds. A knock does neither.
const DEFERRAL: i32 = 30;

/// A listening socket that never reads or writes.
#[derive(Debug)]
pub(crate) struct TcpPort(OwnedFd);

impl TcpPort {
    /// The IPv6 wildcard takes IPv4 too.
    pub(crate) fn listen(address: SocketAddr) -> io::Result<Self> {
        let socket = open_socket(address, SocketType::STREAM, SocketFlags::NONBLOCK)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        set_option(&socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, DEFERRAL)?;
        sockopt::set_socket_recv_buffer_size(&socket, 0)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, BACKLOG)?;
        Ok(Self(socket))
    }

    /// Closes the connections that are queued, which would leave no room for knocks.
    pub(crate) fn turn_away(&self) {
        _ = (0..BACKLOG).try_for_each(|_| net::accept_with(&self.0, SocketFlags::CLOEXEC).map(drop));
    }

    pub(crate) fn number(&self) -> io::Result<u16> {
        Ok(local_address(&self.0)?.port())
    }
}

/// An attempt to connect. Dropping it resets the connection, which leaves no state on either host.
#[derive(Debug)]
pub(crate) struct Knock(OwnedFd);

impl Knock {
    pub(crate) fn begin(from: Option<SocketAddr>, to: SocketAddr) -> io::Result<Self> {
        let socket = open_socket(to, SocketType::STREAM, SocketFlags::NONBLOCK)?;
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        from.map_or(Ok(()), |from| net::bind(&socket, &from))?;
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(Self(socket)),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns whether the port is open, once its host has said so.
    pub(crate) fn is_open(&self) -> Option<bool> {
        match sockopt::socket_error(&self.0) {
            Ok(Err(Errno::CONNREFUSED)) => Some(false),
            _ => net::getpeername(&self.0).is_ok().then_some(true),
        }
    }
}
