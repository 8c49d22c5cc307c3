//! The sockets, as the protocol engine sees them.

use std::io;
use std::net::{IpAddr, SocketAddr};

use hashbrown::HashMap;
use ipnet::IpNet;

use crate::sys::udp::{self, IcmpError, UdpSocket, is_refusal};
use crate::transport::datagram::MAX_BURST_BYTES;
use crate::transport::datagram::packet::{Packet, SAFE_MTU};

/// A send that fails for an earlier datagram's ICMP error has sent nothing, and clears that error.
const TRIES: usize = 4;
/// Unauthorised senders are answered too, so the memory of routes must be bounded.
const MOST_SOURCES: usize = 1 << 16;

#[derive(Debug)]
struct Listener {
    socket: UdpSocket,
    /// Its address and subnet.
    network: IpNet,
    /// It has sent or received. Polls pass over the others, which are left to the helper.
    is_in_use: bool,
}

/// The UDP sockets of a transport, which all have one port. A send picks the socket by its destination, and a receive
/// takes them in turn.
#[derive(Debug)]
pub(crate) struct UdpWire {
    /// The best comes first, and there is at least one.
    listeners: Vec<Listener>,
    /// Where there are several listeners, this says which sends to each host.
    sources: HashMap<IpAddr, usize>,
    last_read: usize,
    can_segment: bool,
    joined: Vec<u8>,
    /// The error queues need reading.
    pub has_errors: bool,
}

impl UdpWire {
    pub(crate) fn new(sockets: Vec<(UdpSocket, IpNet)>) -> Self {
        let is_in_use = sockets.len() == 1;
        Self {
            can_segment: sockets.iter().all(|(socket, _)| socket.can_segment()),
            listeners: sockets
                .into_iter()
                .map(|(socket, network)| Listener { socket, network, is_in_use })
                .collect(),
            sources: HashMap::new(),
            last_read: 0,
            joined: Vec::new(),
            has_errors: false,
        }
    }

    pub(crate) fn sockets(&self) -> impl Iterator<Item = &UdpSocket> {
        self.listeners.iter().map(|listener| &listener.socket)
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

    pub(crate) fn can_reach(&self, address: SocketAddr) -> bool {
        self.listeners.iter().any(|listener| listener.can_reach(address))
    }

    /// Receives as [`UdpSocket::receive`] does.
    #[inline]
    pub(crate) fn receive(&mut self, bytes: &mut [u8]) -> io::Result<(SocketAddr, usize)> {
        match &self.listeners[..] {
            [only] => only.socket.receive(bytes),
            _ => self.receive_in_turn(bytes),
        }
    }

    fn receive_in_turn(&mut self, bytes: &mut [u8]) -> io::Result<(SocketAddr, usize)> {
        for _ in 0..self.listeners.len() {
            self.last_read = (self.last_read + 1) % self.listeners.len();
            let Listener { socket, is_in_use: true, .. } = &self.listeners[self.last_read] else { continue };
            match socket.receive(bytes) {
                Err(error) if would_block(&error) => {}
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
        *self.sources.entry(to.ip()).or_insert_with(|| {
            let routed = udp::route(to).ok().map(|(source, _)| source);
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

    #[inline]
    fn retrying(&mut self, source: usize, send: impl Fn(&UdpSocket) -> io::Result<()>) -> io::Result<()> {
        let mut result = Ok(());
        for _ in 0..TRIES {
            result = send(&self.listeners[source].socket);
            match &result {
                Err(error) if !would_block(error) => self.has_errors = true,
                _ => break,
            }
        }
        result
    }

    /// Sends packets that are equally long but for the last. They are joined first: that copy is 4% of a sender's
    /// time, and saves the kernel a list of 88 short parts.
    fn send_joined(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> io::Result<()> {
        let source = self.source(to);
        let mut joined = std::mem::take(&mut self.joined);
        joined.clear();
        for packet in packets {
            joined.extend_from_slice(packet.head());
            joined.extend_from_slice(packet.body);
        }
        let result = self.retrying(source, |socket| match packets {
            [first, _, ..] => socket.send_segmented(to, &joined, first.head().len() + first.body.len()),
            _ => socket.send_whole(to, &joined),
        });
        self.joined = joined;
        result
    }

    /// Sends as [`Wire::send`](crate::transport::datagram::Wire::send) does.
    pub(crate) fn send(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> bool {
        if self.can_segment {
            match self.send_joined(to, packets) {
                Err(error) if packets.len() > 1 && may_blame_offload(&error) => {}
                result => return !result.is_err_and(|error| would_block(&error)),
            }
        }
        // Once one has left, the rest count as sent, and are found lost if need be.
        for (index, packet) in packets.chunks(1).enumerate() {
            match self.send_joined(to, packet) {
                Ok(()) if index == 0 => self.can_segment = false,
                Err(error) if would_block(&error) => return index > 0,
                _ => {}
            }
        }
        true
    }

    pub(crate) fn mtu(to: SocketAddr) -> usize {
        // Loopback's 64 KiB would make windows of two datagrams.
        udp::route(to).map_or(SAFE_MTU, |(_, mtu)| mtu.min(MAX_BURST_BYTES / 4))
    }
}

impl Listener {
    /// The IPv6 wildcard takes IPv4 too.
    fn can_reach(&self, address: SocketAddr) -> bool {
        let own = self.network.addr();
        own.to_canonical().is_ipv4() == address.is_ipv4() || own.is_ipv6() && own.is_unspecified()
    }
}

/// A device without checksum offload or a route through IPsec gives `EIO`, or `EINVAL` on some kernels.
fn may_blame_offload(error: &io::Error) -> bool {
    is_refusal(error) || matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL))
}

fn would_block(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}
