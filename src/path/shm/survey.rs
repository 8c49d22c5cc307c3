//! What shared memory has measured of a peer.

use crate::path::frame::Peer;
use crate::survey;

use super::Shm;

impl Shm {
    pub fn survey(&self, peer: Peer) -> Option<survey::Peer> {
        if let Some(contact) = self.contacts.get(&peer) {
            return Some(survey::Peer {
                silence_ms: contact.waited.as_millis() as u64,
                ..Default::default()
            });
        }
        let link = self.links.get(peer)?.as_ref()?;
        Some(survey::Peer {
            sent_bytes: link.carried.sent.bytes,
            received_bytes: link.carried.received.bytes,
            silence_ms: link.silence.as_millis() as u64,
            ..Default::default()
        })
    }
}
