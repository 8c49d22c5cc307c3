//! The peers that an endpoint has a session with, whatever the path.

use std::fmt;
use std::ops::{Index, IndexMut};

use hashbrown::HashMap;
use slab::Slab;

use super::frame::Peer;
use super::name::{EndpointId, Name};
use crate::error::{Failure, Fault};

#[derive(Debug)]
pub struct Record {
    pub name: Name,
    /// The peer's own word for its process and host, once it has spoken.
    pub process: Option<(u32, Box<str>)>,
    pub warned_of_silence: bool,
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {:016x}", self.name.id())?;
        self.process
            .as_ref()
            .map_or(Ok(()), |(pid, host)| write!(f, " (pid {pid} on {})", host.escape_debug()))
    }
}

#[derive(Debug, Default)]
pub struct Directory {
    records: Slab<Record>,
    by_id: HashMap<EndpointId, Peer>,
    /// Sessions that have ended, of which the layer above has not heard yet.
    fallen: Vec<(Peer, Failure)>,
}

impl Directory {
    pub fn find(&self, id: EndpointId) -> Option<Peer> {
        self.by_id.get(&id).copied()
    }

    pub fn add(&mut self, name: Name) -> Peer {
        let peer = self.records.insert(Record { name, process: None, warned_of_silence: false });
        self.by_id.insert(name.id(), peer);
        peer
    }

    /// Ends a session. `cause` continues a sentence that starts with the peer. The first cause given stands.
    #[cold]
    pub fn fail(&mut self, peer: Peer, fault: Fault, cause: impl fmt::Display) {
        if self.fallen.iter().all(|(fallen, _)| *fallen != peer) {
            self.fallen.push((peer, Failure::new(fault, format!("{} {cause}", self.records[peer]))));
        }
    }

    #[inline(always)]
    pub fn has_fallen(&self) -> bool {
        !self.fallen.is_empty()
    }

    pub fn remove_fallen(&mut self) -> Option<(Peer, Record, Failure)> {
        let (peer, failure) = self.fallen.pop()?;
        let record = self.records.remove(peer);
        self.by_id.remove(&record.name.id());
        Some((peer, record, failure))
    }
}

impl Index<Peer> for Directory {
    type Output = Record;

    fn index(&self, peer: Peer) -> &Record {
        &self.records[peer]
    }
}

impl IndexMut<Peer> for Directory {
    fn index_mut(&mut self, peer: Peer) -> &mut Record {
        &mut self.records[peer]
    }
}
