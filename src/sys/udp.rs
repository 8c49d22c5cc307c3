//! A non-blocking UDP socket with segmentation offload both ways, and with ICMP errors.

use std::ffi::{c_int, c_void};
use std::io::{self, IoSlice};
use std::mem::{MaybeUninit, zeroed};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use socket2::{Domain, MaybeUninitSlice, MsgHdr, MsgHdrMut, SockAddr, SockAddrStorage, Socket, Type};

/// The kernel cuts it down to `net.core.rmem_max` or `wmem_max`.
const BUFFER_WANTED: usize = 4 << 20;

#[derive(Debug)]
pub struct UdpSocket {
    socket: Socket,
    is_v6: bool,
}

/// One datagram, or several of `segment` bytes each but for the last.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    pub from: SocketAddr,
    pub len: usize,
    pub segment: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct IcmpError {
    /// Where the datagram was sent.
    pub to: SocketAddr,
    /// How much of it is quoted.
    pub len: usize,
    pub is_port_closed: bool,
}

#[repr(C, align(8))]
struct Control<const LEN: usize>([u8; LEN]);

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

impl UdpSocket {
    /// An IPv6 socket takes IPv4 too.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        // Don't fragment, and leave the path's MTU to the protocol, which also copes with hops that send no ICMP.
        set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
        set_option(&socket, libc::IPPROTO_IP, libc::IP_RECVERR, 1)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
            set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
            set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_RECVERR, 1)?;
        }
        // Linux before 5.0 lacks it, and hands over one datagram at a time.
        _ = set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1);
        socket.set_recv_buffer_size(BUFFER_WANTED)?;
        socket.set_send_buffer_size(BUFFER_WANTED)?;
        socket.bind(&address.into())?;
        Ok(Self { socket, is_v6: address.is_ipv6() })
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.socket.local_addr()?.as_socket().map_or(0, |address| address.port()))
    }

    pub fn receive_buffer(&self) -> io::Result<usize> {
        self.socket.recv_buffer_size()
    }

    pub fn can_reach(&self, address: SocketAddr) -> bool {
        self.is_v6 || address.is_ipv4()
    }

    /// Whether the kernel can cut a send into datagrams, as it can from 4.18 on.
    pub fn can_segment(&self) -> bool {
        set_option(&self.socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
    }

    /// Sends `parts` as one datagram, or cut into datagrams of `segment` bytes.
    #[inline]
    pub fn send(&self, to: SocketAddr, parts: &[IoSlice<'_>], segment: Option<usize>) -> io::Result<()> {
        // Linux takes an IPv4 address on an IPv6 socket as it is.
        let to = SockAddr::from(to);
        let message = MsgHdr::new().with_addr(&to).with_buffers(parts);
        let Some(segment) = segment else { return self.socket.sendmsg(&message, 0).map(drop) };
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

    #[inline]
    pub fn receive(&self, bytes: &mut [u8]) -> io::Result<Batch> {
        let mut control = Control([0; 24]);
        let (from, len, control) = self.receive_with(bytes, &mut control, 0)?;
        let segment = first_control(control).map_or(0, |data| data as usize);
        Ok(Batch { from, len, segment: if segment == 0 { len.max(1) } else { segment } })
    }

    /// An error also makes one send or receive fail, whichever peer that is for.
    pub fn receive_error(&self, quoted: &mut [u8]) -> io::Result<IcmpError> {
        let mut control = Control([0; 128]);
        let (to, len, control) = self.receive_with(quoted, &mut control, libc::MSG_ERRQUEUE)?;
        // A `sock_extended_err` starts with its `errno`.
        Ok(IcmpError { to, len, is_port_closed: first_control(control) == Some(libc::ECONNREFUSED) })
    }

    #[inline(always)]
    fn receive_with<'a, const LEN: usize>(
        &self,
        bytes: &mut [u8],
        control: &'a mut Control<LEN>,
        flags: c_int,
    ) -> io::Result<(SocketAddr, usize, &'a [u8])> {
        // SAFETY: the kernel writes only initialised bytes, and zeros are a valid address of any length.
        let (mut parts, room, mut from) = unsafe {
            let uninit = |bytes: &mut [u8]| &mut *(std::ptr::from_mut(bytes) as *mut [MaybeUninit<u8>]);
            let storage = SockAddrStorage::zeroed();
            let len = storage.size_of();
            ([MaybeUninitSlice::new(uninit(bytes))], uninit(&mut control.0), SockAddr::new(storage, len))
        };
        let mut message = MsgHdrMut::new().with_addr(&mut from).with_buffers(&mut parts).with_control(room);
        let len = self.socket.recvmsg(&mut message, flags)?;
        let control_len = message.control_len();
        let from = from
            .as_socket()
            .map_or(([0; 4], 0).into(), |from| SocketAddr::new(from.ip().to_canonical(), from.port()));
        Ok((from, len, &control.0[..control_len]))
    }
}

/// The `int` that the first control message starts with. Only one kind is ever asked for.
fn first_control(control: &[u8]) -> Option<c_int> {
    Some(c_int::from_ne_bytes(*control.get(size_of::<libc::cmsghdr>()..)?.first_chunk()?))
}

/// The local address and the largest UDP payload of the route to `to`. Sends nothing.
pub fn route(to: SocketAddr) -> io::Result<(IpAddr, usize)> {
    let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None)?;
    socket.connect(&to.into())?;
    let local = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?.ip();
    let payload = match to {
        SocketAddr::V4(_) => rustix::net::sockopt::ip_mtu(&socket)?.saturating_sub(28),
        SocketAddr::V6(_) => rustix::net::sockopt::ipv6_mtu(&socket)?.saturating_sub(48),
    };
    Ok((local, payload as usize))
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
