//! A non-blocking UDP socket with segmentation offload both ways, and with ICMP errors.

use std::ffi::{c_int, c_void};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::zeroed;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrAny, SocketFlags, SocketType};

use super::icmp;
pub(crate) use super::icmp::IcmpError;
use super::interfaces::canonical;

/// Each socket asks for buffers of this size, which the kernel cuts down to `net.core.rmem_max` or `wmem_max`.
const BUFFER_WANTED: c_int = 4 << 20;
/// This is the usual `net.core.rmem_default`, which is assumed if the kernel will not say.
const BUFFER_BY_DEFAULT: usize = 208 << 10;

/// A bound socket that sends to and receives from any peer. No call blocks. Where a sandbox refuses the cheapest system
/// call for a job, the socket tries another.
#[derive(Debug)]
pub(crate) struct UdpSocket {
    socket: OwnedFd,
    is_v6: bool,
}

/// The `UDP_SEGMENT` control message. It is built here, on the stack, because rustix has no such message and nix's
/// `sendmsg` allocates a buffer for it on every call.
#[repr(C)]
struct SegmentSize {
    header: libc::cmsghdr,
    size: u16,
    padding: [u8; 6],
}

fn open_socket(address: SocketAddr, flags: SocketFlags) -> io::Result<OwnedFd> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    Ok(net::socket_with(family, SocketType::DGRAM, flags | SocketFlags::CLOEXEC, None)?)
}

fn local_address(socket: &OwnedFd) -> io::Result<SocketAddr> {
    Ok(net::getsockname(socket)?.try_into()?)
}

/// Sets an integer option. rustix has no call for most of those that UDP needs.
fn set_option(socket: &OwnedFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    // SAFETY: the option is an `int`.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast::<c_void>(), 4) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Returns whether a call failed because a sandbox, a security module or the kernel does not allow it at all.
pub(crate) fn is_refusal(error: &io::Error) -> bool {
    use libc::{EACCES, EAFNOSUPPORT, ENOPROTOOPT, ENOSYS, EOPNOTSUPP, EPERM, EPROTONOSUPPORT};
    matches!(
        error.raw_os_error(),
        Some(EPERM | EACCES | ENOSYS | EOPNOTSUPP | ENOPROTOOPT | EAFNOSUPPORT | EPROTONOSUPPORT)
    )
}

impl UdpSocket {
    /// Binds a socket. The IPv6 wildcard takes IPv4 too. Any option may be refused, since each only makes things
    /// faster.
    pub(crate) fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = open_socket(address, SocketFlags::NONBLOCK)?;
        // Don't fragment, and leave the path's MTU to the protocol, which also copes with hops that send no ICMP.
        _ = set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE);
        if address.is_ipv6() {
            _ = set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY, 0);
            _ = set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE);
        }
        // Linux before 5.0 lacks receive offload, and hands over one datagram at a time.
        _ = set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1);
        _ = set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUF, BUFFER_WANTED);
        _ = set_option(&socket, libc::SOL_SOCKET, libc::SO_SNDBUF, BUFFER_WANTED);
        net::bind(&socket, &address)?;
        let bound = Self { socket, is_v6: address.is_ipv6() };
        bound.set_recverr(1);
        Ok(bound)
    }

    /// Turns the queueing of ICMP errors on with 1, or off with 0, which also empties the queue.
    fn set_recverr(&self, value: c_int) {
        _ = set_option(&self.socket, libc::IPPROTO_IP, libc::IP_RECVERR, value);
        if self.is_v6 {
            _ = set_option(&self.socket, libc::IPPROTO_IPV6, libc::IPV6_RECVERR, value);
        }
    }

    pub(crate) fn port(&self) -> io::Result<u16> {
        Ok(local_address(&self.socket)?.port())
    }

    pub(crate) fn receive_buffer(&self) -> usize {
        net::sockopt::socket_recv_buffer_size(self).unwrap_or(BUFFER_BY_DEFAULT)
    }

    /// Returns false only if the socket is known to be empty.
    pub(crate) fn may_have_datagram(&self) -> bool {
        net::recv(self, &mut [0u8; 0], RecvFlags::PEEK).err() != Some(rustix::io::Errno::AGAIN)
    }

    /// Returns whether the kernel can cut a send into datagrams, as it can from 4.18 on.
    pub(crate) fn can_segment(&self) -> bool {
        set_option(&self.socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
    }

    /// Sends `bytes` cut into datagrams of `segment` bytes.
    #[inline]
    pub(crate) fn send_segmented(&self, to: SocketAddr, bytes: &[u8], segment: usize) -> io::Result<()> {
        // Linux takes an IPv4 address on an IPv6 socket as it is.
        let mut to = SocketAddrAny::from(to);
        let mut part = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: both headers are plain data. The message points only at values that outlive the call, with their
        // true lengths, and the kernel only reads them.
        let sent = unsafe {
            let mut control = SegmentSize { header: zeroed(), size: segment as u16, padding: [0; 6] };
            control.header.cmsg_level = libc::SOL_UDP;
            control.header.cmsg_type = libc::UDP_SEGMENT;
            control.header.cmsg_len = libc::CMSG_LEN(size_of::<u16>() as _) as _;
            let mut message: libc::msghdr = zeroed();
            message.msg_namelen = to.addr_len();
            message.msg_name = to.as_mut_ptr().cast();
            message.msg_iov = &raw mut part;
            message.msg_iovlen = 1;
            message.msg_control = (&raw mut control).cast();
            message.msg_controllen = size_of::<SegmentSize>() as _;
            libc::sendmsg(self.socket.as_raw_fd(), &message, 0)
        };
        if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Sends one datagram, by the cheapest call there is.
    #[inline]
    pub(crate) fn send_whole(&self, to: SocketAddr, bytes: &[u8]) -> io::Result<()> {
        match net::sendto(self, bytes, SendFlags::empty(), &to) {
            Ok(_) => Ok(()),
            Err(error) => self.send_by_sendmsg(to, bytes, error.into()),
        }
    }

    #[cold]
    fn send_by_sendmsg(&self, to: SocketAddr, bytes: &[u8], error: io::Error) -> io::Result<()> {
        if !is_refusal(&error) {
            return Err(error);
        }
        net::sendmsg_addr(self, &to, &[IoSlice::new(bytes)], &mut Default::default(), SendFlags::empty())?;
        Ok(())
    }

    /// Receives a datagram, or several that the kernel has joined, and returns the sender and the length.
    #[inline]
    pub(crate) fn receive(&self, bytes: &mut [u8]) -> io::Result<(SocketAddr, usize)> {
        match net::recvfrom(self, &mut *bytes, RecvFlags::empty()) {
            Ok((len, _, from)) => Ok((canonical(from.and_then(|from| from.try_into().ok())), len)),
            Err(error @ rustix::io::Errno::AGAIN) => Err(error.into()),
            Err(error) => self.receive_by_recvmsg(bytes, error.into()),
        }
    }

    #[cold]
    fn receive_by_recvmsg(&self, bytes: &mut [u8], error: io::Error) -> io::Result<(SocketAddr, usize)> {
        if !is_refusal(&error) {
            return Err(error);
        }
        let parts = &mut [IoSliceMut::new(bytes)];
        let received = net::recvmsg(self, parts, &mut Default::default(), RecvFlags::empty())?;
        Ok((canonical(received.address.and_then(|from| from.try_into().ok())), received.bytes))
    }

    /// Takes the next queued ICMP error. Each such error also makes one send or receive fail, whichever peer that is
    /// for.
    pub(crate) fn receive_error(&self, quoted: &mut [u8]) -> io::Result<IcmpError> {
        let outcome = icmp::receive(self, quoted);
        // Errors that cannot be read would fill the receive buffer, and keep waking the helper thread.
        if outcome.as_ref().is_err_and(is_refusal) {
            self.set_recverr(0);
        }
        outcome
    }
}

/// Returns the local address and the largest UDP payload of the route to `to`. It sends nothing.
pub(crate) fn route(to: SocketAddr) -> io::Result<(IpAddr, usize)> {
    let socket = open_socket(to, SocketFlags::empty())?;
    net::connect(&socket, &to)?;
    let local = local_address(&socket)?.ip();
    let payload = match to {
        SocketAddr::V4(_) => net::sockopt::ip_mtu(&socket)?.saturating_sub(28),
        SocketAddr::V6(_) => net::sockopt::ipv6_mtu(&socket)?.saturating_sub(48),
    };
    Ok((local, payload as usize))
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
