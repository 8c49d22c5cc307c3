//! What the protocol has measured of a peer.

use crate::stat;
use crate::transport::frame::Peer;

use super::{DatagramEngine, Wire};

impl<W: Wire> DatagramEngine<W> {
    /// The bytes are how far each stream has come, which costs a session no count of its own.
    pub fn snapshot(&self, peer: Peer) -> Option<stat::Peer> {
        let session = self.session(peer)?;
        Some(stat::Peer {
            sent_bytes: session.sender.next - session.own_first.first(),
            received_bytes: session.receiver.next - session.their_first.first(),
            resent_packets: session.sender.resent.into(),
            round_trip_ns: Some(session.sender.links.first.round_trip.smoothed()),
            silence_ms: session.silent_milliseconds,
            ..Default::default()
        })
    }
}
