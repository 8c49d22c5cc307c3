//! The socket, as the protocol engine sees it.

use std::io;
use std::net::SocketAddr;

use crate::path::datagram::MAX_BURST_BYTES;
use crate::path::datagram::packet::{Packet, SAFE_MTU};
use crate::sys::udp::{self, UdpSocket};

/// A send that fails for an earlier datagram's ICMP error has sent nothing, and clears that error.
const TRIES: usize = 4;

#[derive(Debug)]
pub struct UdpWire {
    pub socket: UdpSocket,
    can_segment: bool,
    joined: Vec<u8>,
    /// The error queue needs reading.
    pub has_errors: bool,
}

impl UdpWire {
    pub fn new(socket: UdpSocket) -> Self {
        Self { can_segment: socket.can_segment(), socket, joined: Vec::new(), has_errors: false }
    }

    #[inline]
    fn retrying(&mut self, send: impl Fn(&UdpSocket) -> io::Result<()>) -> io::Result<()> {
        let mut result = Ok(());
        for _ in 0..TRIES {
            result = send(&self.socket);
            match &result {
                Err(error) if !is_full(error) => self.has_errors = true,
                _ => break,
            }
        }
        result
    }

    /// Packets that are equally long but for the last. They are joined first: that copy is 4% of a sender's time,
    /// and saves the kernel a list of 88 short parts.
    fn send_joined(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> io::Result<()> {
        let mut joined = std::mem::take(&mut self.joined);
        joined.clear();
        packets
            .iter()
            .flat_map(|packet| [packet.head(), packet.body])
            .for_each(|part| joined.extend_from_slice(part));
        let result = self.retrying(|socket| match packets {
            [first, _, ..] => socket.send_segmented(to, &joined, first.head().len() + first.body.len()),
            _ => socket.send_whole(to, &joined),
        });
        self.joined = joined;
        result
    }

    /// As [`Wire::send`](crate::path::datagram::Wire::send).
    pub fn send(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> bool {
        if self.can_segment {
            match self.send_joined(to, packets) {
                // The device has no checksum offload, or the route goes through IPsec.
                Err(error) if error.raw_os_error() == Some(libc::EIO) => self.can_segment = false,
                result => return !result.is_err_and(|error| is_full(&error)),
            }
        }
        // Once one has left, the rest count as sent, and are found lost if need be.
        let mut refused =
            packets.chunks(1).map(|packet| self.send_joined(to, packet).is_err_and(|error| is_full(&error)));
        refused.position(|is_refused| is_refused) != Some(0)
    }

    pub fn mtu(to: SocketAddr) -> usize {
        // Loopback's 64 KiB would make windows of two datagrams.
        udp::route(to).map_or(SAFE_MTU, |(_, mtu)| mtu.min(MAX_BURST_BYTES / 4))
    }
}

fn is_full(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}
