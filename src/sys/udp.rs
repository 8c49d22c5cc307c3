//! A non-blocking UDP socket with segmentation offload both ways, ECN, times of arrival and ICMP errors.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrAny, SocketFlags, SocketType};

use super::icmp;
pub(crate) use super::icmp::{Cause as IcmpCause, IcmpError};
use super::interfaces::canonical;

/// Each socket asks for buffers of this size, which the kernel cuts down to `net.core.rmem_max` or `wmem_max`.
const BUFFER_WANTED: c_int = 4 << 20;
/// This is the usual `net.core.rmem_default`, which is assumed if the kernel will not say.
const BUFFER_BY_DEFAULT: usize = 208 << 10;

/// These are ECN's two bits in a datagram that may be marked, and in one that has been.
const ECN_CAPABLE: c_int = 0b10;
const ECN_MARKED: u8 = 0b11;

/// A differentiated services code point, which is the upper six bits of an IP packet's traffic class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dscp(u8);

impl Dscp {
    /// Returns `None` for a value of more than six bits.
    pub fn new(value: u8) -> Option<Self> {
        (value < 64).then_some(Self(value))
    }

    /// Returns the traffic class with this code point and the ECN bits of `class`.
    pub(crate) fn with_ecn_of(self, class: u8) -> u8 {
        self.0 << 2 | class & ECN_MARKED
    }
}

/// A datagram that has been read, or several that the kernel has joined.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Datagram {
    pub from: SocketAddr,
    pub len: usize,
    /// The kernel took it from the device then, in nanoseconds on the wall clock.
    pub stamp: Option<u64>,
    pub is_marked: bool,
}

/// Whether a read asks for a datagram's stamp and mark, which adds a twentieth to a short message's latency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    Bare,
    Full,
}

/// A bound socket that sends to and receives from any peer. No call blocks. Where a sandbox refuses the cheapest system
/// call for a job, the socket tries another.
#[derive(Debug)]
pub(crate) struct UdpSocket {
    socket: OwnedFd,
    is_v6: bool,
}

/// An interface that a datagram must leave by, and our address on it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Exit {
    pub index: u32,
    pub address: IpAddr,
}

/// Control messages to send. They are built here, on the stack, because rustix has none of these and nix's `sendmsg`
/// allocates a buffer for them on every call.
#[derive(Default)]
struct Control {
    words: [u64; 8],
    len: usize,
}

impl Control {
    #[inline]
    fn push<T: Copy>(&mut self, level: c_int, kind: c_int, value: T) {
        // SAFETY: the header is plain data. The assertion keeps both writes within the words, and each message starts
        // at a multiple of their size.
        unsafe {
            let space = libc::CMSG_SPACE(size_of::<T>() as _) as usize;
            assert!(self.len + space <= size_of_val(&self.words));
            let header = self.words.as_mut_ptr().byte_add(self.len).cast::<libc::cmsghdr>();
            (*header).cmsg_level = level;
            (*header).cmsg_type = kind;
            (*header).cmsg_len = libc::CMSG_LEN(size_of::<T>() as _) as _;
            libc::CMSG_DATA(header).cast::<T>().write_unaligned(value);
            self.len += space;
        }
    }

    fn push_exit(&mut self, Exit { index, address }: Exit) {
        match address {
            IpAddr::V4(address) => {
                let address = libc::in_addr { s_addr: address.to_bits().to_be() };
                let info =
                    libc::in_pktinfo { ipi_ifindex: index as _, ipi_spec_dst: address, ipi_addr: address };
                self.push(libc::IPPROTO_IP, libc::IP_PKTINFO, info);
            }
            IpAddr::V6(address) => {
                let info = libc::in6_pktinfo {
                    ipi6_addr: libc::in6_addr { s6_addr: address.octets() },
                    ipi6_ifindex: index,
                };
                self.push(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, info);
            }
        }
    }
}

pub(super) fn open_socket(address: SocketAddr, kind: SocketType, flags: SocketFlags) -> io::Result<OwnedFd> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    Ok(net::socket_with(family, kind, flags | SocketFlags::CLOEXEC, None)?)
}

pub(super) fn local_address(socket: &OwnedFd) -> io::Result<SocketAddr> {
    Ok(net::getsockname(socket)?.try_into()?)
}

/// Sets an integer option. rustix has no call for most of those that UDP needs.
pub(super) fn set_option(socket: &OwnedFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    // SAFETY: the option is an `int`.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast::<c_void>(), 4) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Sets the traffic class of all that a socket sends. An IPv6 socket has one for each family.
pub(super) fn set_traffic_class(socket: &OwnedFd, is_v6: bool, class: u8) -> io::Result<()> {
    set_option(socket, libc::IPPROTO_IP, libc::IP_TOS, class.into())?;
    if is_v6 { set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_TCLASS, class.into()) } else { Ok(()) }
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
        let bound = Self::bind_to_send(address)?;
        // Linux before 5.0 lacks receive offload, and hands over one datagram at a time.
        bound.set(libc::SOL_UDP, libc::UDP_GRO, 1);
        bound.set(libc::SOL_SOCKET, libc::SO_RCVBUF, BUFFER_WANTED);
        bound.set_for_both(libc::IP_RECVTOS, libc::IPV6_RECVTCLASS, 1);
        Ok(bound)
    }

    /// Binds a socket that is never read.
    pub(crate) fn bind_to_send(address: SocketAddr) -> io::Result<Self> {
        let socket = open_socket(address, SocketType::DGRAM, SocketFlags::NONBLOCK)?;
        let socket = Self { socket, is_v6: address.is_ipv6() };
        if socket.is_v6 {
            socket.set(libc::IPPROTO_IPV6, libc::IPV6_V6ONLY, 0);
        }
        // Don't fragment, and leave the path's MTU to the protocol, which also copes with hops that send no ICMP.
        const _: () = assert!(libc::IP_PMTUDISC_PROBE == libc::IPV6_PMTUDISC_PROBE);
        socket.set_for_both(libc::IP_MTU_DISCOVER, libc::IPV6_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE);
        socket.set_for_both(libc::IP_TOS, libc::IPV6_TCLASS, ECN_CAPABLE);
        socket.set(libc::SOL_SOCKET, libc::SO_SNDBUF, BUFFER_WANTED);
        net::bind(&socket, &address)?;
        socket.set_recverr(1);
        Ok(socket)
    }

    fn set(&self, level: c_int, name: c_int, value: c_int) {
        _ = set_option(&self.socket, level, name, value);
    }

    /// Sets an option that has one name for IPv4 and another for IPv6.
    fn set_for_both(&self, v4: c_int, v6: c_int, value: c_int) {
        self.set(libc::IPPROTO_IP, v4, value);
        if self.is_v6 {
            self.set(libc::IPPROTO_IPV6, v6, value);
        }
    }

    pub(crate) fn set_dscp(&self, dscp: Dscp) -> io::Result<()> {
        set_traffic_class(&self.socket, self.is_v6, dscp.with_ecn_of(ECN_CAPABLE as u8))
    }

    /// Has the kernel note when each datagram arrives. It begins a moment later. Until then `SO_TIMESTAMPNS` would pass
    /// off the time of the read as that.
    pub(crate) fn turn_stamps_on(&self) {
        let wanted = libc::SOF_TIMESTAMPING_RX_SOFTWARE | libc::SOF_TIMESTAMPING_SOFTWARE;
        self.set(libc::SOL_SOCKET, libc::SO_TIMESTAMPING, wanted as c_int);
    }

    pub(crate) fn allow_broadcast(&self, is_allowed: bool) {
        self.set(libc::SOL_SOCKET, libc::SO_BROADCAST, is_allowed.into());
    }

    /// Turns the queueing of ICMP errors on with 1, or off with 0, which also empties the queue.
    fn set_recverr(&self, value: c_int) {
        self.set_for_both(libc::IP_RECVERR, libc::IPV6_RECVERR, value);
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

    /// Sends `bytes`, cut into datagrams of `segment` bytes if that is given. A plain datagram goes by the cheapest call
    /// there is.
    #[inline]
    pub(crate) fn send(
        &self,
        to: SocketAddr,
        exit: Option<Exit>,
        bytes: &[u8],
        segment: Option<usize>,
    ) -> io::Result<()> {
        if segment.is_none() && exit.is_none() {
            match net::sendto(self, bytes, SendFlags::empty(), &to).map_err(io::Error::from) {
                Err(error) if is_refusal(&error) => {}
                result => return result.map(drop),
            }
        }
        let mut control = Control::default();
        segment.inspect(|&len| control.push(libc::SOL_UDP, libc::UDP_SEGMENT, len as u16));
        exit.inspect(|&exit| control.push_exit(exit));
        // Linux takes an IPv4 address on an IPv6 socket as it is.
        let mut to = SocketAddrAny::from(to);
        let mut part = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: the header is plain data. It points only at values that outlive the call, with their true lengths, and
        // the kernel only reads them.
        let sent = unsafe {
            let mut message: libc::msghdr = zeroed();
            message.msg_namelen = to.addr_len();
            message.msg_name = to.as_mut_ptr().cast();
            message.msg_iov = &raw mut part;
            message.msg_iovlen = 1;
            message.msg_control = control.words.as_mut_ptr().cast();
            message.msg_controllen = control.len as _;
            libc::sendmsg(self.socket.as_raw_fd(), &message, 0)
        };
        if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Reads a datagram, by the other call if the one for this `detail` is refused.
    #[inline]
    pub(crate) fn receive(&self, bytes: &mut [u8], detail: Detail) -> io::Result<Datagram> {
        let mut read =
            |is_full| if is_full { self.receive_by_recvmsg(bytes) } else { self.receive_by_recvfrom(bytes) };
        match read(detail == Detail::Full) {
            Err(error) if is_refusal(&error) => read(detail != Detail::Full),
            result => result,
        }
    }

    fn receive_by_recvmsg(&self, bytes: &mut [u8]) -> io::Result<Datagram> {
        let mut part = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let mut control = MaybeUninit::<[u64; 20]>::uninit();
        let mut from = MaybeUninit::<libc::sockaddr_in6>::uninit();
        // SAFETY: the header is plain data, and points only at values that outlive the call, with their true lengths. No
        // more of the address and the control messages is read than the kernel says that it has written.
        unsafe {
            let mut message: libc::msghdr = zeroed();
            message.msg_name = from.as_mut_ptr().cast();
            message.msg_namelen = size_of_val(&from) as _;
            message.msg_iov = &raw mut part;
            message.msg_iovlen = 1;
            message.msg_control = control.as_mut_ptr().cast();
            message.msg_controllen = size_of_val(&control) as _;
            // The C library's wrapper would make it a point of cancellation, at some cost.
            let len = libc::syscall(libc::SYS_recvmsg, self.socket.as_raw_fd(), &raw mut message, 0);
            let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
            let has_address = (2..=size_of_val(&from)).contains(&(message.msg_namelen as usize));
            let from = has_address.then(|| SocketAddrAny::read(from.as_ptr().cast(), message.msg_namelen));
            let from = canonical(from.and_then(|from| from.try_into().ok()));
            let mut datagram = Datagram { from, len, stamp: None, is_marked: false };
            let mut next = libc::CMSG_FIRSTHDR(&message);
            while let Some(header) = next.as_ref() {
                let data = libc::CMSG_DATA(next);
                match (header.cmsg_level, header.cmsg_type) {
                    // The first of its three times is the software's.
                    (libc::SOL_SOCKET, libc::SCM_TIMESTAMPING) => {
                        let time = data.cast::<libc::timespec>().read_unaligned();
                        datagram.stamp = Some(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64);
                    }
                    (libc::IPPROTO_IP, libc::IP_TOS) => datagram.is_marked = *data & ECN_MARKED == ECN_MARKED,
                    (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => {
                        datagram.is_marked =
                            data.cast::<c_int>().read_unaligned() as u8 & ECN_MARKED == ECN_MARKED;
                    }
                    _ => {}
                }
                next = libc::CMSG_NXTHDR(&message, next);
            }
            Ok(datagram)
        }
    }

    #[inline]
    fn receive_by_recvfrom(&self, bytes: &mut [u8]) -> io::Result<Datagram> {
        let (len, _, from) = net::recvfrom(self, bytes, RecvFlags::empty())?;
        let from = canonical(from.and_then(|from| from.try_into().ok()));
        Ok(Datagram { from, len, stamp: None, is_marked: false })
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

/// Returns the local address and the largest UDP payload of the route to `to`, which may depend on where it is `from`. It
/// sends nothing.
pub(crate) fn route(from: Option<SocketAddr>, to: SocketAddr) -> io::Result<(IpAddr, usize)> {
    let socket = open_socket(to, SocketType::DGRAM, SocketFlags::empty())?;
    from.map_or(Ok(()), |from| net::bind(&socket, &from))?;
    net::connect(&socket, &to)?;
    let local = local_address(&socket)?.ip();
    let mtu = if to.is_ipv4() { net::sockopt::ip_mtu(&socket)? } else { net::sockopt::ipv6_mtu(&socket)? };
    Ok((local, icmp::payload_within(mtu, to)))
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
