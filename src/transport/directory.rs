//! The endpoints of a transport and their sessions, whatever the path.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;

use super::fingerprint::Fingerprint;
use super::frame::{EndpointIndex, Origin, Peer};
use super::name::{EndpointId, Name, PeerKey};
use super::secret::Secret;
use crate::error::{Failure, Fault};
use crate::settings::Paths;

pub(crate) const FIRST_CONTACT_LIMIT: Duration = Duration::from_secs(30);

/// A local endpoint's place among those of one transport. Unlike an [`EndpointIndex`] it is dense, so a path can keep
/// a vector by it. It never leaves the process, and is reused once the endpoint has been removed.
pub(crate) type EndpointNumber = usize;

/// How far a local endpoint has come in closing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndpointState {
    Open,
    /// It still delivers what it has sent, but the application hears of no failure any more.
    Closing,
    /// It has begun its goodbyes, and refuses new sessions on the network.
    SayingGoodbye,
}

/// One of the endpoints that share a transport.
#[derive(Debug)]
pub struct LocalEndpoint {
    pub index: EndpointIndex,
    pub number: EndpointNumber,
    pub name: Name,
    pub secret: Secret,
    pub state: EndpointState,
    /// The set is ordered, so that a simulation replays exactly.
    sessions: BTreeSet<Peer>,
}

/// The process at the other end of a session, as it describes itself.
#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    pub host: Box<str>,
    /// It listens at this TCP port for as long as it lives, unless that is 0.
    pub witness_port: u16,
}

/// What is known of a session on every path. It displays as the peer, for the start of a message.
#[derive(Debug)]
pub struct Record {
    /// The local end of the session.
    pub endpoint: EndpointIndex,
    /// The remote end.
    pub name: Name,
    pub key: PeerKey,
    /// It is `None` until the peer has spoken.
    pub process: Option<Process>,
    /// It is empty until first contact has succeeded.
    pub path: Paths,
    /// How long first contact has taken so far, on all the paths tried.
    pub contact_time: Duration,
    /// How long first contact may take.
    pub contact_limit: Duration,
    /// Why shared memory was given up, while first contact goes on by the network.
    pub shm_obstacle: Option<Box<str>>,
    pub warned_of_silence: bool,
    has_failed: bool,
}

impl Record {
    /// Returns the number of the peer's TCP port, if it has said that it has one.
    pub(crate) fn witness_port(&self) -> Option<u16> {
        self.process.as_ref().map(|process| process.witness_port).filter(|&port| port != 0)
    }

    pub fn is_connecting(&self) -> bool {
        self.path.is_empty()
    }

    pub fn is_on_network(&self) -> bool {
        self.path.intersects(Paths::NETWORK)
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.bare_socket() {
            Some(address) => write!(f, "the peer at {address}")?,
            None => write!(f, "peer {}", Fingerprint::of(self.name.id()))?,
        }
        if let Some(Process { pid, host, .. }) = &self.process {
            write!(f, " (pid {pid} on {})", host.escape_debug())?;
        }
        Ok(())
    }
}

/// A session that [`Directory::take_failed`] has removed.
#[derive(Debug)]
pub struct FailedSession {
    pub peer: Peer,
    pub record: Record,
    pub failure: Failure,
}

/// The table of a transport's local endpoints and of their sessions. It gives each session its [`Peer`] index, by which
/// the paths and the protocol keep their own state, and indexing it with that gives the session's [`Record`].
///
/// A session goes through these calls:
///
/// 1. [`Self::add`] starts it, when the local endpoint first needs the peer or the peer says hello.
/// 2. [`Self::establish`] notes the path on which first contact has succeeded.
/// 3. [`Self::fail`] marks it as over, for whatever reason, a goodbye included. A path may call that at any time,
///    because the index stays valid.
/// 4. [`Self::take_failed`] removes it. The transport calls that at the end of a poll, and then tells the paths and
///    the protocol.
#[derive(Debug, Default)]
pub struct Directory {
    endpoints: Slab<LocalEndpoint>,
    numbers_by_index: HashMap<EndpointIndex, EndpointNumber>,
    numbers_by_id: HashMap<EndpointId, EndpointNumber>,
    /// This is the number of [`Self::lead_endpoint`].
    lead: EndpointNumber,
    records: Slab<Record>,
    peers_by_id: HashMap<(EndpointIndex, EndpointId), Peer>,
    /// It holds only the keys that are not ids.
    peers_by_socket: HashMap<(EndpointIndex, PeerKey), Peer>,
    /// The protocol has not heard of these yet.
    failures: Vec<(Peer, Failure)>,
    /// These sessions are to end once their peers have consumed everything. Removing a session takes it out.
    pub(super) released: BTreeSet<Peer>,
}

impl Directory {
    pub fn add_endpoint(&mut self, index: EndpointIndex, name: Name, secret: Secret) -> EndpointNumber {
        let number = self.endpoints.vacant_key();
        if self.endpoints.is_empty() {
            self.lead = number;
        }
        let sessions = BTreeSet::new();
        self.endpoints.insert(LocalEndpoint {
            index,
            number,
            name,
            secret,
            state: EndpointState::Open,
            sessions,
        });
        self.numbers_by_index.insert(index, number);
        self.numbers_by_id.insert(name.id(), number);
        number
    }

    /// Removes an endpoint with all its sessions, failed or not.
    pub fn remove_endpoint(&mut self, index: EndpointIndex) {
        self.failures.retain(|(peer, _)| self.records[*peer].endpoint != index);
        for peer in self.peers(index).collect::<Vec<Peer>>() {
            self.remove(peer);
        }
        let removed = self.endpoints.remove(self.numbers_by_index[&index]);
        self.numbers_by_index.remove(&index);
        self.numbers_by_id.remove(&removed.name.id());
        if self.lead == removed.number
            && let Some((number, _)) = self.endpoints.iter().next()
        {
            self.lead = number;
        }
    }

    pub fn endpoint(&self, index: EndpointIndex) -> &LocalEndpoint {
        &self.endpoints[self.numbers_by_index[&index]]
    }

    pub fn endpoint_mut(&mut self, index: EndpointIndex) -> &mut LocalEndpoint {
        &mut self.endpoints[self.numbers_by_index[&index]]
    }

    #[inline]
    pub fn endpoint_with_id(&self, id: EndpointId) -> Option<&LocalEndpoint> {
        self.numbers_by_id.get(&id).map(|&number| &self.endpoints[number])
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &LocalEndpoint> {
        self.endpoints.iter().map(|(_, local)| local)
    }

    /// Returns the local end of a session.
    pub fn endpoint_of(&self, peer: Peer) -> &LocalEndpoint {
        self.endpoint(self.records[peer].endpoint)
    }

    /// Returns the endpoint that stands for the transport where no one endpoint is meant. That is the first, and after
    /// its removal one of the others.
    pub fn lead_endpoint(&self) -> Option<&LocalEndpoint> {
        self.endpoints.get(self.lead)
    }

    pub fn is_lead(&self, endpoint: EndpointIndex) -> bool {
        self.lead_endpoint().is_some_and(|lead| lead.index == endpoint)
    }

    /// Finds the session of `endpoint` with the peer that the application knows by `key`.
    pub fn find(&self, endpoint: EndpointIndex, key: PeerKey) -> Option<Peer> {
        self.peers_by_socket.get(&(endpoint, key)).copied().or_else(|| self.find_id(endpoint, key))
    }

    #[inline]
    pub fn find_id(&self, endpoint: EndpointIndex, id: EndpointId) -> Option<Peer> {
        self.peers_by_id.get(&(endpoint, id)).copied()
    }

    /// Lists the sessions of one local endpoint.
    pub fn peers(&self, endpoint: EndpointIndex) -> impl Iterator<Item = Peer> {
        self.endpoint(endpoint).sessions.iter().copied()
    }

    /// Lists the sessions of all endpoints.
    pub fn iter(&self) -> impl Iterator<Item = (Peer, &Record)> {
        self.records.iter()
    }

    /// Starts a session between `endpoint` and the peer with this name.
    pub fn add(&mut self, endpoint: EndpointIndex, name: Name) -> Peer {
        let peer = self.records.insert(Record {
            endpoint,
            name,
            key: name.key(),
            process: None,
            path: Paths::empty(),
            contact_time: Duration::ZERO,
            contact_limit: FIRST_CONTACT_LIMIT,
            shm_obstacle: None,
            warned_of_silence: false,
            has_failed: false,
        });
        self.endpoint_mut(endpoint).sessions.insert(peer);
        self.insert_keys(peer);
        peer
    }

    fn insert_keys(&mut self, peer: Peer) {
        let Record { endpoint, name, key, .. } = self.records[peer];
        if name.id() != 0 {
            self.peers_by_id.insert((endpoint, name.id()), peer);
        }
        if key != name.id() {
            self.peers_by_socket.entry((endpoint, key)).or_insert(peer);
        }
    }

    fn remove_keys(&mut self, peer: Peer) {
        let Record { endpoint, name, key, .. } = self.records[peer];
        self.peers_by_id.remove(&(endpoint, name.id()));
        if self.peers_by_socket.get(&(endpoint, key)) == Some(&peer) {
            self.peers_by_socket.remove(&(endpoint, key));
        }
    }

    /// Gives a bare socket address the name of the endpoint that was found there. First contact starts afresh, since
    /// the time so far may have gone in waiting for a server to start.
    pub fn identify(&mut self, peer: Peer, name: Name) {
        self.remove_keys(peer);
        let record = &mut self.records[peer];
        record.name = name;
        record.key = name.key();
        record.contact_time = Duration::ZERO;
        self.insert_keys(peer);
    }

    /// Notes that `elapsed` has passed in a first contact, and fails the session once it has taken too long. `advice`
    /// gives the rest of the message, which depends on the path.
    pub fn time_first_contact(&mut self, peer: Peer, elapsed: Duration, advice: impl FnOnce() -> String) {
        let record = &mut self.records[peer];
        record.contact_time += elapsed;
        if record.contact_time >= record.contact_limit {
            let seconds = record.contact_time.as_secs();
            let cause = format!("did not answer a first contact for {seconds} s{}", advice());
            self.fail(peer, Fault::Unreachable, cause);
        }
    }

    /// Notes that first contact has made its round trip, which shows that the peer now owns its socket address.
    pub fn establish(&mut self, peer: Peer, path: Paths) {
        let record = &mut self.records[peer];
        record.path = path;
        record.shm_obstacle = None;
        if record.key == record.name.id() {
            return;
        }
        // A former owner on shared memory is left alone. That path sees an end by itself, and may have frames to read.
        if let Some(former) = self.peers_by_socket.insert((record.endpoint, record.key), peer)
            && former != peer
            && self.records[former].is_on_network()
        {
            self.fail(former, Fault::PeerDied, "died: another endpoint now has its address");
        }
    }

    #[inline(always)]
    pub fn origin(&self, peer: Peer) -> Origin<'_> {
        let record = &self.records[peer];
        Origin { endpoint: record.endpoint, peer, key: record.key, directory: self }
    }

    /// Ends a session. `cause` continues a sentence that starts with the peer. The first cause given stands.
    #[cold]
    pub fn fail(&mut self, peer: Peer, fault: Fault, cause: impl fmt::Display) {
        let record = &mut self.records[peer];
        if record.has_failed {
            return;
        }
        record.has_failed = true;
        let text = match &record.shm_obstacle {
            Some(obstacle) => format!("{record} {obstacle}. On the network it {cause}"),
            None => format!("{record} {cause}"),
        };
        self.failures.push((peer, Failure::new(fault, text)));
    }

    #[inline(always)]
    pub fn has_failed(&self, peer: Peer) -> bool {
        self.records[peer].has_failed
    }

    #[inline(always)]
    pub fn has_failed_sessions(&self) -> bool {
        !self.failures.is_empty()
    }

    /// Removes one of the sessions that have failed.
    pub fn take_failed(&mut self) -> Option<FailedSession> {
        let (peer, failure) = self.failures.pop()?;
        Some(FailedSession { peer, record: self.remove(peer), failure })
    }

    /// Removes a session that has not failed. One that has is left for [`Self::take_failed`].
    pub fn remove(&mut self, peer: Peer) -> Record {
        self.remove_keys(peer);
        self.released.remove(&peer);
        let record = self.records.remove(peer);
        self.endpoint_mut(record.endpoint).sessions.remove(&peer);
        record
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
