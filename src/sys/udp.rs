//! A non-blocking UDP socket with segmentation offload both ways, and with ICMP errors.

use std::ffi::{c_int, c_void};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::zeroed;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::net::{self, RecvFlags, SendFlags};
use socket2::{Domain, MsgHdr, SockAddr, Socket, Type};

/// The kernel cuts it down to `net.core.rmem_max` or `wmem_max`.
const BUFFER_WANTED: usize = 4 << 20;
/// What `net.core.rmem_default` usually is.
const BUFFER_BY_DEFAULT: usize = 208 << 10;

#[derive(Debug)]
pub struct UdpSocket {
    socket: Socket,
    is_v6: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct IcmpError {
    /// Where the datagram was sent.
    pub to: SocketAddr,
    /// How much of it is quoted.
    pub len: usize,
    pub is_port_closed: bool,
}

#[repr(C)]
struct SegmentSize {
    header: libc::cmsghdr,
    size: u16,
    padding: [u8; 6],
}

fn set_option(socket: &Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    // SAFETY: the option is an `int`.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast::<c_void>(), 4) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Whether a call has failed because a sandbox, a security module or the kernel does not allow it at all.
pub fn is_refusal(error: &io::Error) -> bool {
    use libc::{EACCES, EAFNOSUPPORT, ENOPROTOOPT, ENOSYS, EOPNOTSUPP, EPERM, EPROTONOSUPPORT};
    matches!(
        error.raw_os_error(),
        Some(EPERM | EACCES | ENOSYS | EOPNOTSUPP | ENOPROTOOPT | EAFNOSUPPORT | EPROTONOSUPPORT)
    )
}

impl UdpSocket {
    /// The IPv6 wildcard takes IPv4 too. Every option may be refused: it only makes things faster.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        // Don't fragment, and leave the path's MTU to the protocol, which also copes with hops that send no ICMP.
        _ = set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE);
        if address.is_ipv6() {
            _ = socket.set_only_v6(false);
            _ = set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE);
        }
        // Linux before 5.0 lacks it, and hands over one datagram at a time.
        _ = set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1);
        _ = socket.set_recv_buffer_size(BUFFER_WANTED);
        _ = socket.set_send_buffer_size(BUFFER_WANTED);
        socket.bind(&address.into())?;
        let bound = Self { socket, is_v6: address.is_ipv6() };
        bound.queue_errors(true);
        Ok(bound)
    }

    /// Turning it off empties the queue.
    fn queue_errors(&self, is_on: bool) {
        _ = set_option(&self.socket, libc::IPPROTO_IP, libc::IP_RECVERR, is_on.into());
        if self.is_v6 {
            _ = set_option(&self.socket, libc::IPPROTO_IPV6, libc::IPV6_RECVERR, is_on.into());
        }
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.socket.local_addr()?.as_socket().map_or(0, |address| address.port()))
    }

    pub fn receive_buffer(&self) -> usize {
        self.socket.recv_buffer_size().unwrap_or(BUFFER_BY_DEFAULT)
    }

    /// False only if the socket is known to be empty.
    pub fn may_have_datagram(&self) -> bool {
        net::recv(self, &mut [0u8; 0], RecvFlags::PEEK).err() != Some(rustix::io::Errno::AGAIN)
    }

    /// Whether the kernel can cut a send into datagrams, as it can from 4.18 on.
    pub fn can_segment(&self) -> bool {
        set_option(&self.socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
    }

    /// Sends `bytes` cut into datagrams of `segment` bytes.
    #[inline]
    pub fn send_segmented(&self, to: SocketAddr, bytes: &[u8], segment: usize) -> io::Result<()> {
        // Linux takes an IPv4 address on an IPv6 socket as it is.
        let (to, parts) = (SockAddr::from(to), [IoSlice::new(bytes)]);
        let message = MsgHdr::new().with_addr(&to).with_buffers(&parts);
        // SAFETY: the header is plain data, and the structure has no padding but its own.
        unsafe {
            let mut control = SegmentSize { header: zeroed(), size: segment as u16, padding: [0; 6] };
            (control.header.cmsg_level, control.header.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
            control.header.cmsg_len = libc::CMSG_LEN(2) as _;
            let bytes =
                std::slice::from_raw_parts((&raw const control).cast::<u8>(), size_of::<SegmentSize>());
            self.socket.sendmsg(&message.with_control(bytes), 0).map(drop)
        }
    }

    /// Sends one datagram, by the cheapest call there is.
    #[inline]
    pub fn send_whole(&self, to: SocketAddr, bytes: &[u8]) -> io::Result<()> {
        match net::sendto(self, bytes, SendFlags::empty(), &to) {
            Ok(_) => Ok(()),
            Err(error) => self.send_otherwise(to, bytes, error.into()),
        }
    }

    #[cold]
    fn send_otherwise(&self, to: SocketAddr, bytes: &[u8], error: io::Error) -> io::Result<()> {
        if !is_refusal(&error) {
            return Err(error);
        }
        self.socket.send_to_vectored(&[IoSlice::new(bytes)], &to.into()).map(drop)
    }

    /// The sender and length of a datagram, or of several that the kernel has joined.
    #[inline]
    pub fn receive(&self, bytes: &mut [u8]) -> io::Result<(SocketAddr, usize)> {
        match net::recvfrom(self, &mut *bytes, RecvFlags::empty()) {
            Ok((len, _, from)) => Ok((canonical(from.and_then(|from| from.try_into().ok())), len)),
            Err(error @ rustix::io::Errno::AGAIN) => Err(error.into()),
            Err(error) => self.receive_otherwise(bytes, error.into()),
        }
    }

    #[cold]
    fn receive_otherwise(&self, bytes: &mut [u8], error: io::Error) -> io::Result<(SocketAddr, usize)> {
        if !is_refusal(&error) {
            return Err(error);
        }
        let parts = &mut [IoSliceMut::new(bytes)];
        let received = net::recvmsg(self, parts, &mut Default::default(), RecvFlags::empty())?;
        Ok((canonical(received.address.and_then(|from| from.try_into().ok())), received.bytes))
    }

    /// An error also makes one send or receive fail, whichever peer that is for.
    pub fn receive_error(&self, quoted: &mut [u8]) -> io::Result<IcmpError> {
        use nix::sys::socket::ControlMessageOwned::{Ipv4RecvErr, Ipv6RecvErr};
        use nix::sys::socket::{MsgFlags, SockaddrStorage, recvmsg};

        let mut control = nix::cmsg_space!(libc::sock_extended_err, libc::sockaddr_in6);
        let mut parts = [IoSliceMut::new(quoted)];
        let error = recvmsg::<SockaddrStorage>(
            self.socket.as_raw_fd(),
            &mut parts,
            Some(&mut control),
            MsgFlags::MSG_ERRQUEUE,
        );
        // Errors that cannot be read would fill the receive buffer, and keep waking the helper.
        let error = error.map_err(io::Error::from).inspect_err(|error| {
            if is_refusal(error) {
                self.queue_errors(false);
            }
        })?;
        let is_port_closed = error.cmsgs()?.any(|message| {
            matches!(message, Ipv4RecvErr(cause, _) | Ipv6RecvErr(cause, _) if cause.ee_errno == libc::ECONNREFUSED as u32)
        });
        Ok(IcmpError {
            to: canonical(error.address.and_then(socket_address)),
            len: error.bytes,
            is_port_closed,
        })
    }
}

pub fn socket_address(address: nix::sys::socket::SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|address| SocketAddr::from(*address));
    v4.or(address.as_sockaddr_in6().map(|address| SocketAddr::from(*address)))
}

/// With an IPv4 address as such, even from an IPv6 socket.
#[inline]
fn canonical(address: Option<SocketAddr>) -> SocketAddr {
    address.map_or(([0; 4], 0).into(), |address| (address.ip().to_canonical(), address.port()).into())
}

/// The local address and the largest UDP payload of the route to `to`. Sends nothing.
pub fn route(to: SocketAddr) -> io::Result<(IpAddr, usize)> {
    let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None)?;
    socket.connect(&to.into())?;
    let local = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?.ip();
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
