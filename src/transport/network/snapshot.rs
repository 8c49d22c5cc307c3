//! What the network has measured of a peer.

use crate::stat;
use crate::transport::frame::Peer;

use super::Network;

impl Network {
    pub fn snapshot(&self, peer: Peer) -> Option<stat::Peer> {
        let asked = self.queries.get(&peer).map(|query| query.waited.as_millis() as u64);
        asked
            .map(|silence_ms| stat::Peer { silence_ms, ..Default::default() })
            .or_else(|| self.engine.snapshot(peer))
    }
}
