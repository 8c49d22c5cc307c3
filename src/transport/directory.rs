//! The peers that an endpoint has a session with, whatever the path.

use std::fmt;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;

use super::fingerprint::Fingerprint;
use super::frame::{EndpointIndex, Origin, Peer};
use super::name::{EndpointId, Name, PeerKey};
use crate::error::{Failure, Fault};
use crate::settings::Paths;

pub const FIRST_CONTACT_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Record {
    /// The local end of the session.
    pub endpoint: EndpointIndex,
    pub name: Name,
    pub key: PeerKey,
    /// The peer's own word for its process and host, once it has spoken.
    pub process: Option<(u32, Box<str>)>,
    /// Empty until first contact has succeeded.
    pub path: Paths,
    /// How long first contact may take.
    pub contact_limit: Duration,
    /// Why shared memory was given up, while first contact goes on by the network.
    pub first_refusal: Option<Box<str>>,
    pub warned_of_silence: bool,
    is_falling: bool,
}

impl Record {
    pub fn is_on_network(&self) -> bool {
        self.path.intersects(Paths::NETWORK)
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.socket().filter(|_| self.name.id() == 0) {
            Some(address) => write!(f, "the peer at {address}")?,
            None => write!(f, "peer {}", Fingerprint::of(self.name.id()))?,
        }
        self.process
            .as_ref()
            .map_or(Ok(()), |(pid, host)| write!(f, " (pid {pid} on {})", host.escape_debug()))
    }
}

#[derive(Debug, Default)]
pub struct Directory {
    pub(super) endpoint: EndpointIndex,
    records: Slab<Record>,
    by_id: HashMap<EndpointId, Peer>,
    /// Only for keys that are not ids.
    by_socket: HashMap<PeerKey, Peer>,
    /// Sessions that have ended, of which the layer above has not heard yet.
    fallen: Vec<(Peer, Failure)>,
}

impl Directory {
    pub fn find(&self, _endpoint: EndpointIndex, key: PeerKey) -> Option<Peer> {
        self.by_socket.get(&key).copied().or_else(|| self.find_id(key))
    }

    /// Lists the sessions of one local endpoint.
    pub fn peers(&self, _endpoint: EndpointIndex) -> impl Iterator<Item = Peer> {
        self.records.iter().map(|(peer, _)| peer)
    }

    #[inline]
    pub fn find_id(&self, id: EndpointId) -> Option<Peer> {
        self.by_id.get(&id).copied()
    }

    pub fn add(&mut self, name: Name) -> Peer {
        let (process, path, contact_limit) = (None, Paths::empty(), FIRST_CONTACT_LIMIT);
        let peer = self.records.insert(Record {
            endpoint: self.endpoint,
            name,
            key: name.key(),
            process,
            path,
            contact_limit,
            first_refusal: None,
            warned_of_silence: false,
            is_falling: false,
        });
        self.enter(peer);
        peer
    }

    fn enter(&mut self, peer: Peer) {
        let Record { name, key, .. } = self.records[peer];
        if name.id() != 0 {
            self.by_id.insert(name.id(), peer);
        }
        if key != name.id() {
            self.by_socket.entry(key).or_insert(peer);
        }
    }

    fn strike(&mut self, peer: Peer) {
        let Record { name, key, .. } = self.records[peer];
        self.by_id.remove(&name.id());
        if self.by_socket.get(&key) == Some(&peer) {
            self.by_socket.remove(&key);
        }
    }

    /// Gives a bare socket address the name of the endpoint that was found there.
    pub fn identify(&mut self, peer: Peer, name: Name) {
        self.strike(peer);
        (self.records[peer].name, self.records[peer].key) = (name, name.key());
        self.enter(peer);
    }

    /// First contact has made its round trip, so the peer now owns its socket address.
    pub fn establish(&mut self, peer: Peer, path: Paths) {
        self.records[peer].path = path;
        self.records[peer].first_refusal = None;
        let Record { name, key, .. } = self.records[peer];
        let former = (key != name.id()).then(|| self.by_socket.insert(key, peer)).flatten();
        // Shared memory sees an end by itself, and may have frames left to read.
        if let Some(former) = former.filter(|&former| former != peer && self.records[former].is_on_network())
        {
            self.fail(former, Fault::PeerDied, "died: another endpoint now has its address");
        }
    }

    #[inline(always)]
    pub fn origin(&self, peer: Peer) -> Origin<'_> {
        let record = &self.records[peer];
        Origin { endpoint: record.endpoint, peer, key: record.key, directory: self }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Peer, &Record)> {
        self.records.iter()
    }

    /// Ends a session. `cause` continues a sentence that starts with the peer. The first cause given stands.
    #[cold]
    pub fn fail(&mut self, peer: Peer, fault: Fault, cause: impl fmt::Display) {
        let record = &mut self.records[peer];
        if !std::mem::replace(&mut record.is_falling, true) {
            let text = match &record.first_refusal {
                Some(refusal) => format!("{record} {refusal}. On the network it {cause}"),
                None => format!("{record} {cause}"),
            };
            self.fallen.push((peer, Failure::new(fault, text)));
        }
    }

    #[inline(always)]
    pub fn is_falling(&self, peer: Peer) -> bool {
        self.records[peer].is_falling
    }

    #[inline(always)]
    pub fn has_fallen(&self) -> bool {
        !self.fallen.is_empty()
    }

    pub fn remove_fallen(&mut self) -> Option<(Peer, Record, Failure)> {
        let (peer, failure) = self.fallen.pop()?;
        Some((peer, self.remove(peer), failure))
    }

    /// For a peer that is not falling, or has just been taken from the fallen.
    pub fn remove(&mut self, peer: Peer) -> Record {
        self.strike(peer);
        self.records.remove(peer)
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
