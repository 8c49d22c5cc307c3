//! What shared memory has measured of a peer.

use crate::stat;
use crate::transport::frame::Peer;

use super::Shm;

impl Shm {
    pub fn snapshot(&self, peer: Peer) -> Option<stat::Peer> {
        if let Some(contact) = self.contacts.get(&peer) {
            return Some(stat::Peer { silence_ms: contact.waited.as_millis() as u64, ..Default::default() });
        }
        let link = self.links.get(peer)?.as_ref()?;
        Some(stat::Peer {
            sent_bytes: link.carried.sent.bytes,
            received_bytes: link.carried.received.bytes,
            silence_ms: link.silence.as_millis() as u64,
            ..Default::default()
        })
    }
}
