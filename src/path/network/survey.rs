//! What the network has measured of a peer.

use crate::path::frame::Peer;
use crate::survey;

use super::Network;

impl Network {
    pub fn survey(&self, peer: Peer) -> Option<survey::Peer> {
        let asked = self.queries.get(&peer).map(|query| query.waited.as_millis() as u64);
        asked
            .map(|silence_ms| survey::Peer { silence_ms, ..Default::default() })
            .or_else(|| self.engine.survey(peer))
    }
}
