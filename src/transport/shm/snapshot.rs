//! What shared memory has measured of a peer.

use crate::stat;
use crate::transport::frame::Peer;

use super::Shm;

impl Shm {
    pub(crate) fn snapshot(&self, peer: Peer) -> Option<stat::Peer> {
        let pair = self.pairs.get(peer)?.as_ref()?;
        let (carried, _) = pair.totals();
        Some(stat::Peer {
            sent_bytes: carried.sent.bytes,
            received_bytes: carried.received.bytes,
            silence_ms: pair.silence.as_millis() as u64,
            ..Default::default()
        })
    }
}
