//! What a port waits for. The posted receives and the tags are its caller's.

use crate::stat::{self, Kind, Listing, Operation, Wait};

use super::Event;
use super::state::State;

impl State {
    pub fn snapshot(&self, limit: usize) -> stat::Endpoint {
        let Self { transport, books, .. } = self;
        let kept = books.events.iter().filter_map(|event| match event {
            Event::Message { bytes, .. } => Some(Operation {
                bytes: Some(bytes.len() as u64),
                ..Operation::new(Kind::Active, Wait::Poll)
            }),
            _ => None,
        });
        let to =
            |peer, kind, wait| Operation { peer: Some(transport.party(peer)), ..Operation::new(kind, wait) };
        let held = books.held.iter().map(|(&peer, (_, bytes))| {
            let wait = if transport.is_connecting(peer) { Wait::Contact } else { Wait::Room };
            Operation { bytes: Some(bytes.len() as u64), ..to(peer, Kind::Active, wait) }
        });
        let paused = books.paused_by.iter().map(|&peer| to(peer, Kind::Active, Wait::Poll));
        let flushes = books.flushes.iter().map(|&(peer, ..)| to(peer, Kind::Flush, Wait::Answer));
        stat::Endpoint {
            unexpected: Listing::of(kept, limit),
            sends: Listing::of(flushes.chain(held).chain(paused), limit),
            ..transport.snapshot(0)
        }
    }
}
