//! The socket, as the protocol engine sees it.

use std::io::{self, IoSlice};
use std::net::SocketAddr;

use arrayvec::ArrayVec;

use crate::path::datagram::packet::{Packet, SAFE_MTU};
use crate::path::datagram::{MAX_BURST, MAX_BURST_BYTES, Wire};
use crate::sys::udp::{self, UdpSocket};

/// A send that fails for an earlier datagram's ICMP error has sent nothing, and clears that error.
const TRIES: usize = 4;

#[derive(Debug)]
pub struct UdpWire {
    pub socket: UdpSocket,
    can_segment: bool,
    /// The error queue needs reading.
    pub has_errors: bool,
}

impl UdpWire {
    pub fn new(socket: UdpSocket) -> Self {
        Self { can_segment: socket.can_segment(), socket, has_errors: false }
    }

    #[inline]
    fn send_parts(
        &mut self,
        to: SocketAddr,
        parts: &[IoSlice<'_>],
        segment: Option<usize>,
    ) -> io::Result<()> {
        let mut result = Ok(());
        for _ in 0..TRIES {
            result = self.socket.send(to, parts, segment);
            match &result {
                Err(error) if !is_full(error) => self.has_errors = true,
                _ => break,
            }
        }
        result
    }
}

fn is_full(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

impl Wire for UdpWire {
    type Address = SocketAddr;

    fn send(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> bool {
        fn parts<'a>(packet: &'a Packet<'_>) -> [IoSlice<'a>; 2] {
            [IoSlice::new(packet.head()), IoSlice::new(packet.body)]
        }
        if let [first, _, ..] = packets
            && self.can_segment
        {
            let all: ArrayVec<IoSlice<'_>, { 2 * MAX_BURST }> = packets.iter().flat_map(parts).collect();
            match self.send_parts(to, &all, Some(first.head().len() + first.body.len())) {
                // The device has no checksum offload, or the route goes through IPsec.
                Err(error) if error.raw_os_error() == Some(libc::EIO) => self.can_segment = false,
                result => return !result.is_err_and(|error| is_full(&error)),
            }
        }
        // Once one has left, the rest count as sent, and are found lost if need be.
        let mut refused = packets
            .iter()
            .map(|packet| self.send_parts(to, &parts(packet), None).is_err_and(|error| is_full(&error)));
        refused.position(|is_refused| is_refused) != Some(0)
    }

    fn mtu(&mut self, to: SocketAddr) -> usize {
        // Loopback's 64 KiB would make windows of two datagrams.
        udp::route(to).map_or(SAFE_MTU, |(_, mtu)| mtu.min(MAX_BURST_BYTES / 4))
    }
}
