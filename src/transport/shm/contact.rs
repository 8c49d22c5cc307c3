//! First contact on one host.
//!
//! The caller says hello. Whoever has heard from a peer sends it segments, once: a ring of its own, the pool and the
//! liveness page. Both sides follow the same rule, so simultaneous hellos merge by themselves.
//!
//! A session is open when each side has mapped the other's ring and accepted it. Acceptance is a word in the ring, so
//! it cannot be lost, and the owner can withdraw its ring until then. Hence no frame is ever sent in a session that the
//! other side gives up, and a pair that meets an [`Obstacle`] starts afresh on the network.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use rustix::io::Errno;
use zerocopy::{IntoBytes, TryFromBytes};

use crate::error::Fault;
use crate::progress::HelperHandle;
use crate::sys::local_socket::{Datagram, LocalSocket, is_transient};
use crate::sys::process::host_name;
use crate::sys::segment::Mapping;
use crate::sys::users::is_mapped;
use crate::transport::directory::{Directory, Process};
use crate::transport::frame::{EndpointIndex, Peer};
use crate::transport::name::Name;

use super::courier::Courier;
use super::greeting::{Greeting, Kind, socket_name};
use super::obstacle::Obstacle;
use super::ring::Ring;
use super::ring_pair::{Ending, PeerSegments, RingPair, wake};
use super::{Shm, pair_of};

/// This bounds the time that a flood of datagrams can take from one service.
const GREETINGS_PER_ROUND: usize = 256;

/// A round ends once so many peers' queues were full. They hold about ten greetings, so on a full host most are.
const FULL_QUEUES_PER_ROUND: usize = 8;

/// How long a contact waits for the kernel to have room for a greeting, unless it is the peer's queue that is full.
const SHORTAGE_LIMIT: Duration = Duration::from_secs(10);

/// How often a contact that makes no progress asks whether its peer still exists.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// In a rush a contact's clock runs so many times slower. Most wait for their turn and not for a silent peer, and their
/// probes would fill the queues.
const RUSH_PATIENCE: u32 = 4;

/// A first contact that is under way.
pub(super) struct Contact {
    own_name: Name,
    their_name: Name,
    /// It names the socket that the peer shares with its siblings.
    their_socket: u128,
    nonce: u64,
    /// It is set once the peer has spoken.
    their_nonce: Option<u64>,
    said_hello: bool,
    /// It is set once our segments have left.
    outbound: Option<Mapping<Ring>>,
    /// It is set once we have accepted the peer's segments.
    theirs: Option<PeerSegments>,
    obstacle: Option<Obstacle>,
    answered_at: Option<SocketAddr>,
    since_probe: Duration,
}

/// What has come of trying to take a contact further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// A greeting has left, or the contact has ended.
    Taken,
    /// The peer's queue is full.
    Blocked,
    /// The kernel is short of something, such as room for descriptors in flight, which a user's processes share.
    Short,
    /// It is the peer's turn.
    Waiting,
}

/// What has come of trying to take all the contacts further.
pub(super) struct Round {
    has_advanced: bool,
    /// There is more to do, which no datagram will announce.
    pub is_unfinished: bool,
}

/// A contact that has been given up. Nothing was sent on it.
pub(crate) struct Abandoned {
    pub peer: Peer,
    pub obstacle: Obstacle,
    /// Where the peer has been heard on the network.
    pub answered_at: Option<SocketAddr>,
}

impl Shm {
    /// Begins first contact. `answered_at` is kept for the network, should it come to that.
    pub(crate) fn dial(
        &mut self,
        peer: Peer,
        answered_at: Option<SocketAddr>,
        directory: &mut Directory,
        helper: &HelperHandle,
    ) {
        if directory[peer].name.id() != directory.endpoint_of(peer).name.id() {
            self.begin(peer, directory).answered_at = answered_at;
            let step = self.advance(peer, directory, helper);
            self.choose_socket_reader(helper);
            if step != Step::Taken {
                self.retry_soon(helper);
            }
            return;
        }
        // An endpoint that sends to itself needs no greeting, and one private ring serves both ways.
        directory[peer].process =
            Some(Process { pid: std::process::id(), host: host_name().into(), witness_port: 0 });
        match Mapping::<Ring>::private() {
            Ok(ring) => {
                let theirs = PeerSegments::own(ring.clone(), self.pool.view.clone(), peer);
                self.add_pair(peer, RingPair::new(&directory[peer], ring, theirs), directory);
            }
            Err(error) => directory.fail(peer, Fault::Unreachable, Obstacle::Ours(error)),
        }
    }

    fn begin(&mut self, peer: Peer, directory: &Directory) -> &mut Contact {
        let contact = Contact {
            own_name: directory.endpoint_of(peer).name,
            their_name: directory[peer].name,
            their_socket: directory[peer].name.transport_digest(),
            nonce: self.random.u64(..),
            their_nonce: None,
            said_hello: false,
            outbound: None,
            theirs: None,
            obstacle: None,
            answered_at: None,
            since_probe: Duration::ZERO,
        };
        self.pace.note_contact();
        self.contacts.entry(peer).insert(contact).into_mut()
    }

    /// Gives up a contact whose peer has said hello on the network, which it does only once it has given up here.
    pub(crate) fn give_way(
        &mut self,
        peer: Peer,
        answered_at: Option<SocketAddr>,
        directory: &mut Directory,
        helper: &HelperHandle,
    ) {
        if let Some(contact) = self.contacts.get_mut(&peer) {
            contact.obstacle.get_or_insert(Obstacle::Withdrawn);
            contact.answered_at = answered_at.or(contact.answered_at);
            self.advance(peer, directory, helper);
        }
    }

    /// Reads the socket, and sends greetings that are owed.
    pub(super) fn service_contacts(&mut self, directory: &mut Directory, helper: &HelperHandle) -> Round {
        for (hello, datagram) in std::mem::take(&mut self.early_hellos).into_values() {
            self.handle_greeting(&hello, datagram, directory);
        }
        let read = self.read_greetings(directory);
        let mut has_advanced = false;
        let mut is_owed = false;
        let mut is_short = false;
        // Thousands of contacts can wait for one socket. Trying each in every round would take quadratic time.
        let mut full_sockets = HashSet::new();
        let mut peers: Vec<Peer> = self.contacts.keys().copied().collect();
        // Stopped peers must not take every round.
        self.random.shuffle(&mut peers);
        for peer in peers {
            let contact = &self.contacts[&peer];
            let (socket, owes) = (contact.their_socket, contact.owed_greeting().is_some());
            let must_wait = contact.obstacle.is_none()
                && if owes {
                    is_short || full_sockets.len() >= FULL_QUEUES_PER_ROUND || full_sockets.contains(&socket)
                } else {
                    !contact.is_complete()
                };
            let step = if must_wait { Step::Waiting } else { self.advance(peer, directory, helper) };
            if step == Step::Blocked {
                full_sockets.insert(socket);
            }
            is_short |= step == Step::Short;
            has_advanced |= step == Step::Taken;
            is_owed |= owes && step != Step::Taken;
        }
        if !is_owed {
            self.courier = Courier::default();
        }
        if has_advanced {
            self.pace.note_advance();
        }
        let is_unfinished = read == GREETINGS_PER_ROUND || is_owed || !self.early_hellos.is_empty();
        Round { has_advanced, is_unfinished }
    }

    pub(crate) fn is_in_rush(&self) -> bool {
        self.pace.is_rush()
    }

    /// Whether polls should call [`Self::poll_contacts`].
    #[inline]
    pub(crate) fn has_lively_contacts(&self) -> bool {
        self.is_socket_polled || self.pace.is_rush() || !self.contacts.is_empty() && self.pace.is_lively()
    }

    /// Returns true if a contact has advanced. A session that has opened is not armed yet.
    pub(crate) fn poll_contacts(
        &mut self,
        now: Instant,
        directory: &mut Directory,
        helper: &HelperHandle,
    ) -> bool {
        self.choose_socket_reader(helper);
        if !(self.has_lively_contacts() && self.pace.is_due(now)) {
            return false;
        }
        let round = self.service_contacts(directory, helper);
        self.pace.note_round(now, round.has_advanced, self.contacts.len());
        if round.is_unfinished {
            self.retry_soon(helper);
        }
        round.has_advanced
    }

    /// Has the helper thread try again outside a rush, since the application may stop polling at any time.
    pub(super) fn retry_soon(&mut self, helper: &HelperHandle) {
        if !self.is_socket_polled && self.pace.take_quick_retry() {
            helper.wake_soon();
        }
    }

    /// Leaves the socket to the polls during a rush, unless it may have to wake a sleeper.
    pub(super) fn choose_socket_reader(&mut self, helper: &HelperHandle) {
        let is_polled = self.pace.is_rush() && !self.is_armed;
        if std::mem::replace(&mut self.is_socket_polled, is_polled) != is_polled
            && let Some(socket) = &self.socket
        {
            helper.set_ignored(socket, is_polled);
        }
    }

    /// Returns how many datagrams there were.
    fn read_greetings(&mut self, directory: &mut Directory) -> usize {
        let mut bytes = [0; size_of::<Greeting>()];
        for count in 0..GREETINGS_PER_ROUND {
            let Some(Ok(datagram)) = self.socket.as_ref().map(|socket| socket.receive(&mut bytes)) else {
                return count;
            };
            // An empty datagram is a wake-up, and fails here too.
            if let Ok(greeting) = Greeting::try_read_from_bytes(&bytes[..datagram.len])
                && greeting.to != greeting.from.id()
                && Name::parse(greeting.from.bytes()).is_ok()
            {
                self.handle_greeting(&greeting, datagram, directory);
            }
        }
        GREETINGS_PER_ROUND
    }

    fn handle_greeting(&mut self, greeting: &Greeting, datagram: Datagram, directory: &mut Directory) {
        let endpoint = directory.endpoint_with_id(greeting.to.get()).map(|local| local.index);
        let obstacle = match (greeting.kind, endpoint) {
            (Kind::Refusal, Some(endpoint)) => return self.handle_refusal(endpoint, greeting, directory),
            (Kind::Refusal, None) | (Kind::Probe, Some(_)) => return,
            (_, None) => Obstacle::Absent,
            (Kind::Hello | Kind::Segments, Some(endpoint)) => {
                let Err(obstacle) = self.admit(endpoint, greeting, datagram, directory) else { return };
                obstacle
            }
        };
        let own_name = self.name.with_id(greeting.to.get());
        self.refuse(&own_name, &greeting.from, greeting.nonce.get(), &obstacle);
    }

    /// A refusal counts only for a contact under way, and only from whoever got our greeting.
    fn handle_refusal(&mut self, endpoint: EndpointIndex, refusal: &Greeting, directory: &Directory) {
        if let Some(peer) = directory.find_id(endpoint, refusal.from.id())
            && let Some(contact) = self.contacts.get_mut(&peer)
            && refusal.nonce == contact.nonce
        {
            contact.obstacle.get_or_insert(Obstacle::from_code(refusal.detail.get()));
        }
    }

    /// Takes a hello, or a peer's segments. After an error nothing has changed.
    fn admit(
        &mut self,
        endpoint: EndpointIndex,
        greeting: &Greeting,
        datagram: Datagram,
        directory: &mut Directory,
    ) -> Result<(), Obstacle> {
        if !directory.endpoint(endpoint).secret.accepts(greeting.claim(), &greeting.proof) {
            return Err(Obstacle::OtherKey);
        }
        let is_own_user = datagram.uid.is_some_and(|uid| self.is_own_user(uid));
        // Another user may do no more here than the network would let it.
        if !is_own_user && self.name.network_paths_to(&greeting.from).is_empty() {
            return Err(Obstacle::OtherUser);
        }
        let peer = match directory.find_id(endpoint, greeting.from.id()) {
            Some(peer) if self.is_open(peer) => {
                self.keep_if_early(peer, greeting, datagram, directory);
                return Ok(());
            }
            Some(peer) => peer,
            None if greeting.kind == Kind::Hello => {
                let peer = directory.add(endpoint, greeting.from);
                self.begin(peer, directory);
                peer
            }
            None => return Err(Obstacle::Withdrawn),
        };
        let contact = self.contacts.get_mut(&peer).ok_or(Obstacle::Withdrawn)?;
        contact.their_nonce = Some(greeting.nonce.get());
        if !is_own_user {
            contact.obstacle.get_or_insert(Obstacle::OtherUser);
            return Ok(());
        }
        directory[peer].process =
            Some(Process { pid: greeting.pid.get(), host: host_name().into(), witness_port: 0 });
        if greeting.kind == Kind::Segments && contact.obstacle.is_none() && contact.theirs.is_none() {
            let our_index = greeting.detail.get() as Peer;
            match PeerSegments::accept(&datagram, our_index, self.peers_lanes) {
                Ok(theirs) => contact.theirs = Some(theirs),
                Err(obstacle) => contact.obstacle = Some(obstacle),
            }
            // Otherwise our own segments will make the peer look, and a needless wake-up takes a place in its short
            // queue.
            if contact.outbound.as_deref().is_some_and(Ring::is_accepted)
                && !contact.theirs.as_ref().is_some_and(PeerSegments::is_watching)
            {
                wake(&socket_name(contact.their_socket), self.socket.as_ref());
            }
        }
        Ok(())
    }

    /// Keeps a hello until the session that its sender has ended is over here too, and ends that if nothing is left to read.
    fn keep_if_early(
        &mut self,
        peer: Peer,
        greeting: &Greeting,
        datagram: Datagram,
        directory: &mut Directory,
    ) {
        let ended = pair_of(&mut self.pairs, peer).filter(|pair| pair.has_peer_ended());
        let Some(pair) = ended.filter(|_| greeting.kind == Kind::Hello) else { return };
        if let Some((fault, cause)) = pair.tick(Duration::ZERO) {
            directory.fail(peer, fault, cause);
        }
        self.early_hellos.insert(peer, (*greeting, datagram));
    }

    fn is_own_user(&mut self, uid: u32) -> bool {
        // The kernel reports real ids, so ours is the real one too.
        let is_own =
            uid == rustix::process::getuid().as_raw() && (self.mapped_uid == Some(uid) || is_mapped(uid));
        self.mapped_uid = is_own.then_some(uid);
        is_own
    }

    /// Sends the greeting that a contact owes, and then opens the session or gives the contact up if it can.
    fn advance(&mut self, peer: Peer, directory: &mut Directory, helper: &HelperHandle) -> Step {
        // The contact of a session that has failed is left for `remove`.
        if directory.has_failed(peer) {
            return Step::Waiting;
        }
        let Some(mut contact) = self.contacts.remove(&peer) else { return Step::Waiting };
        let mut step = Step::Waiting;
        if let Some(kind) = contact.owed_greeting().filter(|_| contact.obstacle.is_none()) {
            match self.send_greeting(kind, peer, &mut contact, directory, helper) {
                Ok(()) => step = Step::Taken,
                Err(error) => {
                    step =
                        if error.kind() == io::ErrorKind::WouldBlock { Step::Blocked } else { Step::Short };
                    contact.note_failure(error, directory[peer].contact_time);
                }
            }
        }
        let is_accepted = contact.outbound.as_ref().is_some_and(|ring| match contact.obstacle {
            Some(_) => !ring.withdraw(),
            None => ring.is_accepted(),
        });
        match contact {
            Contact { outbound: Some(outbound), theirs: Some(theirs), .. } if is_accepted => {
                self.add_pair(peer, RingPair::new(&directory[peer], outbound, theirs), directory);
            }
            Contact { obstacle: Some(obstacle), own_name, their_name, their_nonce, answered_at, .. } => {
                // A peer that is absent has nobody to tell.
                if let Some(nonce) = their_nonce
                    && !matches!(obstacle, Obstacle::Absent)
                {
                    self.refuse(&own_name, &their_name, nonce, &obstacle);
                }
                self.abandoned.push(Abandoned { peer, obstacle, answered_at });
            }
            contact => {
                self.contacts.insert(peer, contact);
                return step;
            }
        }
        if self.contacts.is_empty() {
            self.courier = Courier::default();
        }
        Step::Taken
    }

    fn send_greeting(
        &mut self,
        kind: Kind,
        peer: Peer,
        contact: &mut Contact,
        directory: &Directory,
        helper: &HelperHandle,
    ) -> io::Result<()> {
        let (to, greeting) = (socket_name(contact.their_socket), contact.greeting(kind, peer, directory));
        if kind == Kind::Segments {
            let segments = self.pool.segment().zip(helper.liveness_page()).ok_or(Errno::OPNOTSUPP)?;
            contact.outbound = Some(self.courier.send_ring(
                &to,
                greeting.as_bytes(),
                segments.into(),
                self.is_socket_polled,
            )?);
        } else {
            self.courier.send(&to, greeting.as_bytes(), &[])?;
            contact.said_hello = true;
        }
        Ok(())
    }

    /// A peer that misses the refusal hears our hello on the network instead, or probes, or else times out.
    fn refuse(&self, from: &Name, to: &Name, their_nonce: u64, obstacle: &Obstacle) {
        if let Some(socket) = &self.socket {
            let mut refusal = Greeting::new(Kind::Refusal, from, to, their_nonce);
            refusal.detail = obstacle.code().into();
            _ = socket.send(&socket_name(to.transport_digest()), refusal.as_bytes(), &[]);
        }
    }

    /// Notes that `elapsed` has passed for the contacts under way, and finds out whose peers have gone.
    pub(super) fn tick_contacts(&mut self, elapsed: Duration, directory: &mut Directory) {
        self.pace.tick(self.contacts.len());
        let elapsed = if self.pace.is_rush() { elapsed / RUSH_PATIENCE } else { elapsed };
        // Siblings share a socket, so each is probed once.
        let mut is_gone = HashMap::new();
        for (&peer, contact) in &mut self.contacts {
            contact.since_probe += elapsed;
            // A greeting that is owed does a probe's work, and must not lose its place in the queue to one.
            if contact.since_probe >= PROBE_INTERVAL && contact.owed_greeting().is_none() {
                contact.since_probe = Duration::ZERO;
                let to = socket_name(contact.their_socket);
                let probe = || LocalSocket::probe(&to) == Err(Errno::CONNREFUSED);
                if *is_gone.entry(contact.their_socket).or_insert_with(probe) {
                    contact.obstacle.get_or_insert(Obstacle::Absent);
                    continue;
                }
                _ = self.courier.send(&to, contact.greeting(Kind::Probe, peer, directory).as_bytes(), &[]);
            }
            directory.time_first_contact(peer, elapsed, || {
                " on this host; is it stopped, or has it died and left a forked child?".to_owned()
            });
        }
    }

    /// Ends the contact with `peer`, if one is under way.
    pub(super) fn remove_contact(&mut self, peer: Peer, ending: Ending) {
        let Some(contact) = self.contacts.remove(&peer) else { return };
        self.courier = Courier::default();
        // The session may be open on the peer's side, which must then hear that it is over.
        if let Some(ring) = &contact.outbound
            && !ring.withdraw()
        {
            ending.write_to(ring);
        }
        if ending == Ending::Goodbye
            && let Some(nonce) = contact.their_nonce
        {
            self.refuse(&contact.own_name, &contact.their_name, nonce, &Obstacle::Absent);
        }
    }
}

impl Contact {
    fn owed_greeting(&self) -> Option<Kind> {
        match self.their_nonce {
            Some(_) if self.outbound.is_none() => Some(Kind::Segments),
            None if !self.said_hello => Some(Kind::Hello),
            _ => None,
        }
    }

    fn is_complete(&self) -> bool {
        self.theirs.is_some() && self.outbound.as_deref().is_some_and(Ring::is_accepted)
    }

    fn greeting(&self, kind: Kind, peer: Peer, directory: &Directory) -> Greeting {
        let mut greeting = Greeting::new(kind, &self.own_name, &self.their_name, self.nonce);
        greeting.detail = (peer as u32).into();
        greeting.proof = directory.endpoint_of(peer).secret.prove(greeting.claim());
        greeting
    }

    fn note_failure(&mut self, error: io::Error, waited: Duration) {
        self.obstacle = match Errno::from_io_error(&error) {
            // The peer's queue is full, as that of a stopped one may stay.
            Some(Errno::AGAIN) => None,
            Some(Errno::CONNREFUSED) => Some(Obstacle::Absent),
            Some(errno) if is_transient(errno) && waited < SHORTAGE_LIMIT => None,
            _ => Some(Obstacle::Ours(error)),
        };
    }
}
