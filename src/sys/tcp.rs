//! A TCP port, and connections to such ports. No call blocks.

use std::io::{self, IoSlice};
use std::mem::zeroed;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType, sockopt};

use super::span::SpanMut;
use super::udp::{Dscp, local_address, open_socket, set_option, set_traffic_class};

/// Any number of peers may knock at once. A knock leaves the queue when it is withdrawn.
const BACKLOG: i32 = 1024;
/// The kernel queues a connection only once it has sent data or has waited for so many seconds. A knock does neither.
const DEFERRAL: i32 = 30;
/// The slow-start threshold of a connection that has lost nothing.
const NO_THRESHOLD: u32 = 0x7fff_ffff;

/// A listening socket.
#[derive(Debug)]
pub(crate) struct TcpPort(OwnedFd);

impl TcpPort {
    /// The IPv6 wildcard takes IPv4 too.
    pub(crate) fn listen(address: SocketAddr, dscp: Option<Dscp>) -> io::Result<Self> {
        let socket = open_stream(address, dscp)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        set_option(&socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, DEFERRAL)?;
        // The connections that it accepts inherit this.
        reset_on_close(&socket)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, BACKLOG)?;
        Ok(Self(socket))
    }

    /// Lists the connections that are queued.
    pub(crate) fn accept(&self) -> impl Iterator<Item = Connection> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        (0..BACKLOG).map_while(move |_| net::accept_with(&self.0, flags).ok().map(Connection))
    }

    pub(crate) fn number(&self) -> io::Result<u16> {
        Ok(local_address(&self.0)?.port())
    }
}

/// TCP sets the ECN bits itself. The connections that a port accepts inherit its code point.
fn open_stream(address: SocketAddr, dscp: Option<Dscp>) -> io::Result<OwnedFd> {
    let socket = open_socket(address, SocketType::STREAM, SocketFlags::NONBLOCK)?;
    dscp.map_or(Ok(()), |dscp| set_traffic_class(&socket, address.is_ipv6(), dscp.with_ecn_of(0)))?;
    Ok(socket)
}

fn reset_on_close(socket: &OwnedFd) -> io::Result<()> {
    Ok(sockopt::set_socket_linger(socket, Some(Duration::ZERO))?)
}

/// What TCP has seen of the network.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conditions {
    /// So many packets have been resent. It is 0 while every resend has proved needless.
    pub resent: u32,
    /// The round trip has lately been this much longer than at its shortest.
    pub queueing: Duration,
}

/// A connection, or an attempt at one. Dropping it resets it, which leaves no state on either host, unless a forked child
/// has it too.
#[derive(Debug)]
pub(crate) struct Connection(OwnedFd);

impl Connection {
    /// It leaves by the `interface` with this index, if that is given.
    pub(crate) fn begin(
        from: Option<SocketAddr>,
        interface: Option<u32>,
        to: SocketAddr,
        dscp: Option<Dscp>,
    ) -> io::Result<Self> {
        let socket = open_stream(to, dscp)?;
        if let Some(index) = interface {
            set_option(&socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, index as i32)?;
        }
        reset_on_close(&socket)?;
        // The host's default may pace, as BBR does, which halves the rate of a clear link. Anyone may choose Reno.
        _ = sockopt::set_tcp_congestion(&socket, "reno");
        sockopt::set_tcp_nodelay(&socket, true)?;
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

    /// Returns how much of the parts has been taken, which is 0 while there is no room or no connection yet.
    pub(crate) fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match net::sendmsg(&self.0, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN) => Ok(0),
            sent => Ok(sent?),
        }
    }

    /// Fills the parts in turn, and returns how much has come. The connection's end is an error.
    pub(crate) fn receive(&self, parts: [SpanMut<'_>; 2]) -> io::Result<usize> {
        let mut parts = parts
            .map(SpanMut::into_span)
            .map(|part| libc::iovec { iov_base: part.start().cast_mut().cast(), iov_len: part.len() });
        // SAFETY: the header is plain data, and the parts are writable for their lengths.
        let len = unsafe {
            let mut message: libc::msghdr = zeroed();
            message.msg_iov = parts.as_mut_ptr();
            message.msg_iovlen = parts.len() as _;
            // The C library's wrapper would make it a point of cancellation.
            libc::syscall(libc::SYS_recvmsg, self.0.as_raw_fd(), &raw mut message, 0)
        };
        match usize::try_from(len).map_err(|_| io::Error::last_os_error()) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            received => received,
        }
    }

    pub(crate) fn conditions(&self) -> io::Result<Conditions> {
        use linux_raw_sys::net::tcp_info;
        // SAFETY: the structure is plain data, and the kernel fills no more than its length.
        let info = unsafe {
            let mut info: tcp_info = zeroed();
            let mut len = size_of::<tcp_info>() as libc::socklen_t;
            let (socket, value) = (self.0.as_raw_fd(), (&raw mut info).cast());
            if libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut len) != 0 {
                return Err(io::Error::last_os_error());
            }
            info
        };
        Ok(Conditions {
            resent: if info.tcpi_snd_ssthresh == NO_THRESHOLD { 0 } else { info.tcpi_total_retrans },
            queueing: Duration::from_micros(info.tcpi_rtt.saturating_sub(info.tcpi_min_rtt).into()),
        })
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
