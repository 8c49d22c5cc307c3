//! The sockets, as the protocol engine sees them.

use std::io;
use std::net::{IpAddr, SocketAddr};

use hashbrown::HashMap;
use ipnet::IpNet;

use crate::sys::interfaces::scope_of;
use crate::sys::udp::{self, Datagram, Detail, Dscp, Exit, IcmpError, UdpSocket, is_refusal};
use crate::transport::datagram::packet::{Packet, SAFE_MTU};
use crate::transport::datagram::{MAIN_PORT, MAX_BURST_BYTES, Sent, SourcePort};

/// A send that fails for an earlier datagram's ICMP error has sent nothing, and clears that error.
const TRIES: usize = 4;
/// Unauthorised senders are answered too, so the memory of routes must be bounded.
const MOST_SOURCES: usize = 1 << 16;
/// A side port is closed after so many ticks without use.
const SIDE_TICKS: u8 = 20;
/// Segmentation offload is tried again after so many ticks, for a host that it has failed for.
const UNSEGMENTED_TICKS: u8 = 10;

/// A socket that is bound to one of the transport's addresses.
#[derive(Debug)]
pub(super) struct Listener {
    socket: UdpSocket,
    address: SocketAddr,
    network: IpNet,
    /// Another interface is in its subnet too, which the routes may prefer. This is then the index of its own.
    contested_interface: Option<u32>,
    /// It has sent or received. Polls pass over the others, which are left to the helper.
    is_in_use: bool,
}

/// A socket that only sends, at a listener's address but from another port.
#[derive(Debug)]
struct Side {
    listener: usize,
    port: SourcePort,
    socket: UdpSocket,
    ticks_left: u8,
}

/// The UDP sockets of a transport. Those that listen all have one port. A send picks the socket by its destination, and a
/// receive takes them in turn.
#[derive(Debug)]
pub(crate) struct UdpWire {
    /// The best comes first, and there is at least one.
    listeners: Vec<Listener>,
    sides: Vec<Side>,
    /// Where there are several listeners, this says which sends to each host, by its address and scope.
    sources: HashMap<(IpAddr, u32), usize>,
    last_read: usize,
    can_segment: bool,
    /// The routes to these hosts take no segmentation offload, for so many more ticks.
    unsegmented: HashMap<IpAddr, u8>,
    joined: Vec<u8>,
    dscp: Option<Dscp>,
    /// The error queues need reading.
    pub has_errors: bool,
    pub has_stamps: bool,
}

impl UdpWire {
    pub(super) fn new(mut listeners: Vec<Listener>) -> Self {
        if let [only] = &mut listeners[..] {
            only.is_in_use = true;
        }
        Self {
            can_segment: listeners.iter().all(|listener| listener.socket.can_segment()),
            listeners,
            sides: Vec::new(),
            sources: HashMap::new(),
            last_read: 0,
            unsegmented: HashMap::new(),
            joined: Vec::new(),
            dscp: None,
            has_errors: false,
            has_stamps: false,
        }
    }

    /// Has every packet carry `dscp`. Call it before the first send.
    pub(crate) fn set_dscp(&mut self, dscp: Dscp) -> io::Result<()> {
        self.dscp = Some(dscp);
        self.sockets().try_for_each(|socket| socket.set_dscp(dscp))
    }

    pub(crate) fn dscp(&self) -> Option<Dscp> {
        self.dscp
    }

    pub(crate) fn sockets(&self) -> impl Iterator<Item = &UdpSocket> {
        self.listeners.iter().map(|listener| &listener.socket)
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.listeners.iter().map(|listener| listener.address)
    }

    pub(crate) fn unused_sockets(&self) -> impl Iterator<Item = &UdpSocket> {
        self.listeners.iter().filter(|listener| !listener.is_in_use).map(|listener| &listener.socket)
    }

    /// Has polls read each socket at which something has arrived.
    pub(crate) fn check_unused_sockets(&mut self) {
        for listener in self.listeners.iter_mut().filter(|listener| !listener.is_in_use) {
            listener.is_in_use = listener.socket.may_have_datagram();
        }
    }

    #[cold]
    pub(crate) fn turn_stamps_on(&mut self) {
        self.has_stamps = true;
        self.sockets().for_each(UdpSocket::turn_stamps_on);
    }

    pub(crate) fn tick(&mut self) {
        let count_down = |ticks: &mut u8| {
            *ticks -= 1;
            *ticks > 0
        };
        self.sides.retain_mut(|side| count_down(&mut side.ticks_left));
        self.unsegmented.retain(|_, ticks| count_down(ticks));
    }

    pub(crate) fn can_reach(&self, address: SocketAddr) -> bool {
        self.listeners.iter().any(|listener| listener.can_reach(address))
    }

    /// Receives as [`UdpSocket::receive`] does.
    #[inline]
    pub(crate) fn receive(&mut self, bytes: &mut [u8], detail: Detail) -> io::Result<Datagram> {
        match &self.listeners[..] {
            [only] => only.socket.receive(bytes, detail),
            _ => self.receive_in_turn(bytes, detail),
        }
    }

    fn receive_in_turn(&mut self, bytes: &mut [u8], detail: Detail) -> io::Result<Datagram> {
        for _ in 0..self.listeners.len() {
            self.last_read = (self.last_read + 1) % self.listeners.len();
            let Listener { socket, is_in_use: true, .. } = &self.listeners[self.last_read] else { continue };
            match socket.receive(bytes, detail) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                received => return received,
            }
        }
        Err(io::ErrorKind::WouldBlock.into())
    }

    pub(crate) fn receive_error(&self, quoted: &mut [u8]) -> Option<IcmpError> {
        self.sockets().find_map(|socket| socket.receive_error(quoted).ok())
    }

    /// Returns the index of the listener that sends to `to`.
    #[inline]
    fn source(&mut self, to: SocketAddr) -> usize {
        if self.listeners.len() == 1 { 0 } else { self.choose_source(to) }
    }

    /// The answer will come to the address that we send from, so it is the one that the routes pick, if that is ours.
    fn choose_source(&mut self, to: SocketAddr) -> usize {
        if self.sources.len() == MOST_SOURCES {
            self.sources.clear();
        }
        *self.sources.entry((to.ip(), scope_of(to))).or_insert_with(|| {
            let routed = udp::route(None, to).ok().map(|(source, _)| source);
            let fit = |listener: &Listener| {
                (
                    !listener.can_reach(to),
                    Some(listener.network.addr()) != routed,
                    !listener.network.contains(&to.ip()),
                )
            };
            let best =
                (0..self.listeners.len()).min_by_key(|&index| fit(&self.listeners[index])).unwrap_or(0);
            self.listeners[best].is_in_use = true;
            best
        })
    }

    /// Returns the address that datagrams to `to` leave from, without a port, unless the kernel chooses it.
    pub(crate) fn bound_source(&mut self, to: SocketAddr) -> Option<SocketAddr> {
        let source = self.source(to);
        Some(self.listeners[source].at_any_port()).filter(|address| !address.ip().is_unspecified())
    }

    /// Returns the index of the interface that datagrams to `to` are made to leave by, if the routes might choose another.
    pub(crate) fn contested_interface(&mut self, to: SocketAddr) -> Option<u32> {
        let source = self.source(to);
        self.listeners[source].exit_to(to).map(|exit| exit.index)
    }

    /// Returns the index of a side socket, which it opens if need be.
    fn side(&mut self, listener: usize, port: SourcePort) -> io::Result<usize> {
        if let Some(index) = self.sides.iter().position(|side| (side.listener, side.port) == (listener, port))
        {
            self.sides[index].ticks_left = SIDE_TICKS;
            return Ok(index);
        }
        let socket = UdpSocket::bind_to_send(self.listeners[listener].at_any_port())?;
        self.dscp.map_or(Ok(()), |dscp| socket.set_dscp(dscp))?;
        self.sides.push(Side { listener, port, socket, ticks_left: SIDE_TICKS });
        Ok(self.sides.len() - 1)
    }

    /// Sends packets that are equally long but for the last. They are joined first: that copy is 4% of a sender's
    /// time, and saves the kernel a list of 88 short parts.
    fn send_joined(&mut self, to: SocketAddr, port: SourcePort, packets: &[Packet<'_>]) -> io::Result<()> {
        let source = self.source(to);
        let side = if port == MAIN_PORT { None } else { Some(self.side(source, port)?) };
        let socket = side.map_or(&self.listeners[source].socket, |index| &self.sides[index].socket);
        self.joined.clear();
        for packet in packets {
            self.joined.extend_from_slice(packet.head());
            self.joined.extend_from_slice(packet.body);
        }
        let segment = (packets.len() > 1).then(|| packets[0].head().len() + packets[0].body.len());
        let exit = self.listeners[source].exit_to(to);
        let mut result = Ok(());
        for _ in 0..TRIES {
            result = socket.send(to, exit, &self.joined, segment);
            if result.is_ok() || outcome(&result) != Sent::Taken {
                break;
            }
            self.has_errors = true;
        }
        result
    }

    /// Sends as [`Wire::send`](crate::transport::datagram::Wire::send) does.
    pub(crate) fn send(&mut self, to: SocketAddr, port: SourcePort, packets: &[Packet<'_>]) -> Sent {
        let is_segmented =
            self.can_segment && (self.unsegmented.is_empty() || !self.unsegmented.contains_key(&to.ip()));
        if is_segmented || packets.len() == 1 {
            match self.send_joined(to, port, packets) {
                Err(error) if packets.len() > 1 && may_blame_offload(&error) => {}
                result => return outcome(&result),
            }
        }
        // Once one has left, the rest count as sent, and are found lost if need be.
        for (index, packet) in packets.chunks(1).enumerate() {
            let result = self.send_joined(to, port, packet);
            match outcome(&result) {
                Sent::Taken if index == 0 && is_segmented && result.is_ok() => {
                    self.unsegmented.insert(to.ip(), UNSEGMENTED_TICKS);
                }
                Sent::Taken => {}
                refusal => return if index == 0 { refusal } else { Sent::Taken },
            }
        }
        Sent::Taken
    }

    /// Sends to all the hosts of a subnet. At no other time can a peer's name make a socket do that.
    pub(crate) fn broadcast(&mut self, to: SocketAddr, packet: Packet<'_>) {
        let source = self.source(to);
        self.listeners[source].socket.allow_broadcast(true);
        self.send(to, MAIN_PORT, &[packet]);
        self.listeners[source].socket.allow_broadcast(false);
    }

    pub(crate) fn mtu(&mut self, to: SocketAddr) -> usize {
        // Loopback's 64 KiB would make windows of two datagrams.
        udp::route(self.bound_source(to), to).map_or(SAFE_MTU, |(_, mtu)| mtu.min(MAX_BURST_BYTES / 4))
    }
}

impl Listener {
    /// Binds a socket to `address`, which lies in `network`. Its port may be 0.
    pub(super) fn bind(
        mut address: SocketAddr,
        network: IpNet,
        contested_interface: Option<u32>,
    ) -> io::Result<Self> {
        let socket = UdpSocket::bind(address)?;
        if address.port() == 0 {
            address.set_port(socket.port()?);
        }
        Ok(Self { socket, address, network, contested_interface, is_in_use: false })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    #[inline]
    fn exit_to(&self, to: SocketAddr) -> Option<Exit> {
        let index = self.contested_interface.filter(|_| self.network.contains(&to.ip()))?;
        Some(Exit { index, address: self.address.ip() })
    }

    fn at_any_port(&self) -> SocketAddr {
        let mut address = self.address;
        address.set_port(0);
        address
    }

    /// The IPv6 wildcard takes IPv4 too.
    fn can_reach(&self, address: SocketAddr) -> bool {
        let own = self.address.ip();
        own.to_canonical().is_ipv4() == address.is_ipv4() && scope_of(self.address) == scope_of(address)
            || own.is_ipv6() && own.is_unspecified()
    }
}

/// A device without checksum offload or a route through IPsec gives `EIO`, or `EINVAL` on some kernels.
fn may_blame_offload(error: &io::Error) -> bool {
    is_refusal(error) || matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL))
}

fn outcome(result: &io::Result<()>) -> Sent {
    match result.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EAGAIN)) => Sent::NoRoom,
        Err(Some(libc::ENOBUFS)) => Sent::Overflowed,
        _ => Sent::Taken,
    }
}
