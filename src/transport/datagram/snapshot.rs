//! What the protocol has measured of a peer.

use crate::stat;
use crate::transport::frame::Peer;

use super::{Engine, Wire};

impl<W: Wire> Engine<W> {
    /// Bytes are how far each stream has come, which costs a session no count of its own.
    pub fn snapshot(&self, peer: Peer) -> Option<stat::Peer> {
        let Some(session) = self.session(peer) else {
            let silence_ms = self.openings.get(&peer)?.waited.as_millis() as u64;
            return Some(stat::Peer { silence_ms, ..Default::default() });
        };
        let [ours, theirs] = session.firsts.map(|position| position.first());
        Some(stat::Peer {
            sent_bytes: session.sender.next - ours,
            received_bytes: session.receiver.next - theirs,
            resent_packets: session.sender.resent.into(),
            round_trip_ns: Some(session.sender.round_trip.smoothed),
            silence_ms: session.silence.as_millis() as u64,
            ..Default::default()
        })
    }
}
