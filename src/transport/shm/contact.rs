//! First contact on one host.
//!
//! The caller says hello. Whoever has heard from a peer offers it a ring, once. Both sides follow the same rule, so
//! simultaneous hellos merge by themselves.
//!
//! A link is up when each side has mapped the other's ring and accepted it. Acceptance is a word in the ring, so it
//! cannot be lost, and the owner can withdraw its ring until then. Hence no frame is ever sent on a link that the other
//! side gives up, and a pair that meets an [`Obstacle`] starts afresh on the network.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::error::Fault;
use crate::progress::HelperHandle;
use crate::sys::local_socket::{Datagram, LocalSocket, is_transient};
use crate::sys::process::host_name;
use crate::sys::segment::{self, Mapping};
use crate::sys::users::is_mapped;
use crate::transport::directory::Directory;
use crate::transport::frame::Peer;
use crate::transport::name::Name;
use crate::transport::secret::Proof;

use super::Shm;
use super::greeting::{Greeting, HELLO, OFFER, REFUSAL, socket_name};
use super::link::{Ending, Link, Offered, wake};
use super::obstacle::Obstacle;
use super::ring::Ring;

/// Bounds the time that a flood of datagrams can take from one poll.
const GREETINGS_PER_ROUND: usize = 256;

/// After these a blocked greeting waits for the tick, or hundreds of callers would starve the one they call.
const QUICK_RETRIES: u32 = 4;

/// How long a contact waits for the kernel to have room for a greeting, unless it is the peer's queue that is full.
const SHORTAGE_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Contact {
    nonce: u64,
    /// Set once the peer has spoken.
    their_nonce: Option<u64>,
    said_hello: bool,
    /// Set once our offer has left.
    outbound: Option<Mapping<Ring>>,
    /// Set once we have accepted the peer's.
    theirs: Option<Offered>,
    obstacle: Option<Obstacle>,
    answered_at: Option<SocketAddr>,
    pub waited: Duration,
    retries: u32,
}

/// A contact that has been given up. Nothing was sent on it.
pub struct Abandoned {
    pub peer: Peer,
    pub obstacle: Obstacle,
    /// Where the peer has been heard on the network.
    pub answered_at: Option<SocketAddr>,
}

impl Shm {
    /// `answered_at` is kept for the network, should it come to that.
    pub fn dial(
        &mut self,
        peer: Peer,
        answered_at: Option<SocketAddr>,
        directory: &mut Directory,
        watch: &HelperHandle,
    ) {
        if directory[peer].name.id() != self.name.id() {
            self.begin(peer).answered_at = answered_at;
            return self.advance(peer, directory, watch);
        }
        directory[peer].process = Some((std::process::id(), host_name().into()));
        match Mapping::<Ring>::private() {
            Ok(ring) => {
                let theirs = Offered::own(ring.clone(), self.pool.view.clone(), peer);
                self.add_link(peer, Link::new(&self.name, ring, theirs), directory);
            }
            Err(error) => directory.fail(peer, Fault::Unreachable, Obstacle::Ours(error)),
        }
    }

    fn begin(&mut self, peer: Peer) -> &mut Contact {
        let contact = Contact { nonce: self.random.u64(..), ..Contact::default() };
        self.contacts.entry(peer).insert(contact).into_mut()
    }

    /// The peer has said hello on the network, which it does only once it has given up here.
    pub fn give_way(
        &mut self,
        peer: Peer,
        answered_at: Option<SocketAddr>,
        directory: &mut Directory,
        watch: &HelperHandle,
    ) {
        if let Some(contact) = self.contacts.get_mut(&peer) {
            contact.obstacle.get_or_insert(Obstacle::Withdrawn);
            contact.answered_at = answered_at.or(contact.answered_at);
            self.advance(peer, directory, watch);
        }
    }

    /// Reads the socket, and sends whatever is owed.
    pub fn greet(&mut self, directory: &mut Directory, watch: &HelperHandle) {
        if !self.read_greetings(directory) {
            watch.wake_soon();
        }
        for peer in self.contacts.keys().copied().collect::<Vec<Peer>>() {
            self.advance(peer, directory, watch);
        }
    }

    /// True if the socket is now empty.
    fn read_greetings(&mut self, directory: &mut Directory) -> bool {
        let mut bytes = [0; size_of::<Greeting>()];
        for _ in 0..GREETINGS_PER_ROUND {
            let Some(Ok(datagram)) = self.socket.as_ref().map(|socket| socket.receive(&mut bytes)) else {
                return true;
            };
            // An empty datagram is a wake-up.
            let Ok(greeting) = Greeting::read_from_bytes(&bytes[..datagram.len]) else { continue };
            let is_for_us = greeting.to == self.name.id() && greeting.from.id() != self.name.id();
            if !is_for_us || Name::parse(greeting.from.bytes()).is_err() {
                continue;
            }
            if greeting.kind == REFUSAL {
                self.hear_refusal(&greeting, directory);
            } else if let Err(obstacle) = self.hear(&greeting, datagram, directory) {
                self.refuse(&greeting.from, greeting.nonce.get(), &obstacle);
            }
        }
        false
    }

    /// It counts only for a contact under way, and only from whoever got our greeting.
    fn hear_refusal(&mut self, refusal: &Greeting, directory: &Directory) {
        let contact = directory.find_id(refusal.from.id()).and_then(|peer| self.contacts.get_mut(&peer));
        if let Some(contact) = contact.filter(|contact| refusal.nonce == contact.nonce) {
            contact.obstacle.get_or_insert(Obstacle::from_code(refusal.detail.get()));
        }
    }

    /// Takes a hello or an offer. On an error nothing has changed.
    fn hear(
        &mut self,
        greeting: &Greeting,
        Datagram { uid, descriptors, .. }: Datagram,
        directory: &mut Directory,
    ) -> Result<(), Obstacle> {
        if !self.secret.accepts(greeting.claim(), &greeting.proof) {
            return Err(Obstacle::OtherKey);
        }
        let is_own_user = uid.is_some_and(|uid| self.is_own_user(uid));
        // Another user may do no more here than the network would let it.
        if !is_own_user && self.name.network_paths_to(&greeting.from).is_empty() {
            return Err(Obstacle::OtherUser);
        }
        let peer = match directory.find_id(greeting.from.id()) {
            Some(peer) if self.has_link(peer) => return Ok(()),
            Some(peer) => peer,
            None if greeting.kind == HELLO => {
                let peer = directory.add(greeting.from);
                self.begin(peer);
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
        directory[peer].process = Some((greeting.pid.get(), host_name().into()));
        if greeting.kind == OFFER && contact.obstacle.is_none() && contact.theirs.is_none() {
            match Offered::accept(&descriptors, greeting.detail.get() as Peer, self.has_writable_frames) {
                Ok(theirs) => contact.theirs = Some(theirs),
                Err(obstacle) => contact.obstacle = Some(obstacle),
            }
            // Otherwise our own offer will make the peer look, and a needless wake-up takes a place in its short queue.
            if contact.outbound.as_deref().is_some_and(Ring::is_accepted) {
                wake(greeting.from.id(), self.socket.as_ref());
            }
        }
        Ok(())
    }

    fn is_own_user(&mut self, uid: u32) -> bool {
        // Real ids, since those are what the kernel reports.
        let is_own =
            uid == rustix::process::getuid().as_raw() && (self.mapped_uid == Some(uid) || is_mapped(uid));
        self.mapped_uid = is_own.then_some(uid);
        is_own
    }

    fn advance(&mut self, peer: Peer, directory: &mut Directory, watch: &HelperHandle) {
        // One that has failed is left for `remove`.
        if directory.is_falling(peer) {
            return;
        }
        let Some(mut contact) = self.contacts.remove(&peer) else { return };
        let name = directory[peer].name;
        if contact.obstacle.is_none()
            && let Err(error) = self.speak(peer, &name, &mut contact, watch)
        {
            contact.note_failure(error);
            contact.retries += 1;
            if contact.retries <= QUICK_RETRIES {
                watch.wake_soon();
            }
        }
        let is_accepted = contact.outbound.as_ref().is_some_and(|ring| match contact.obstacle {
            Some(_) => !ring.withdraw(),
            None => ring.is_accepted(),
        });
        match contact {
            Contact { outbound: Some(outbound), theirs: Some(theirs), .. } if is_accepted => {
                self.add_link(peer, Link::new(&name, outbound, theirs), directory);
            }
            Contact { obstacle: Some(obstacle), their_nonce, answered_at, .. } => {
                if let Some(nonce) = their_nonce {
                    self.refuse(&name, nonce, &obstacle);
                }
                self.abandoned.push(Abandoned { peer, obstacle, answered_at });
            }
            contact => _ = self.contacts.insert(peer, contact),
        }
    }

    fn speak(&self, peer: Peer, name: &Name, contact: &mut Contact, watch: &HelperHandle) -> io::Result<()> {
        // From a socket of its own, because an unread datagram counts against its sender, and stopped peers must not
        // be able to use up ours.
        let send = |kind, descriptors: &[_]| {
            let mut greeting = self.greeting(kind, name, contact.nonce, peer as u32);
            greeting.proof = self.secret.prove(greeting.claim());
            LocalSocket::unnamed()?.send(&socket_name(name.id()), greeting.as_bytes(), descriptors)
        };
        let has_heard = contact.their_nonce.is_some();
        if has_heard && contact.outbound.is_none() {
            let (pool, life) = self.pool.segment().zip(watch.life()).ok_or(Errno::OPNOTSUPP)?;
            let segment = segment::create("rsfab-ring", size_of::<Ring>())?;
            let ring = Mapping::writable(&segment, 0)?;
            send(OFFER, &[segment.as_fd(), pool, life])?;
            contact.outbound = Some(ring);
        } else if !has_heard && !contact.said_hello {
            send(HELLO, &[])?;
            contact.said_hello = true;
        }
        Ok(())
    }

    /// A peer that misses this hears our hello on the network instead, or else times out.
    fn refuse(&self, name: &Name, their_nonce: u64, obstacle: &Obstacle) {
        if let Some(socket) = &self.socket {
            let refusal = self.greeting(REFUSAL, name, their_nonce, obstacle.code());
            _ = socket.send(&socket_name(name.id()), refusal.as_bytes(), &[]);
        }
    }

    /// Without a proof.
    fn greeting(&self, kind: u8, to: &Name, nonce: u64, detail: u32) -> Greeting {
        Greeting {
            from: self.name,
            to: to.id().into(),
            nonce: nonce.into(),
            pid: std::process::id().into(),
            detail: detail.into(),
            kind,
            proof: Proof::default(),
        }
    }

    /// Notes that `elapsed` has passed for the contacts under way.
    pub fn check_contacts(&mut self, elapsed: Duration, directory: &mut Directory) {
        for (&peer, contact) in &mut self.contacts {
            contact.waited += elapsed;
            if LocalSocket::probe(&socket_name(directory[peer].name.id())) == Err(Errno::CONNREFUSED) {
                contact.obstacle.get_or_insert(Obstacle::Absent);
            } else if contact.waited >= directory[peer].contact_limit {
                let cause = format!(
                    "did not answer a first contact for {} s on this host; is it stopped, or has it died and left a \
                     forked child?",
                    contact.waited.as_secs()
                );
                directory.fail(peer, Fault::Unreachable, cause);
            }
        }
    }
}

impl Contact {
    fn note_failure(&mut self, error: io::Error) {
        self.obstacle = match Errno::from_io_error(&error) {
            // The peer's queue is full, as that of a stopped one may stay.
            Some(Errno::AGAIN) => None,
            Some(Errno::CONNREFUSED) => Some(Obstacle::Absent),
            Some(errno) if is_transient(errno) && self.waited < SHORTAGE_LIMIT => None,
            _ => Some(Obstacle::Ours(error)),
        };
    }

    /// The link may be up on the peer's side, which must then hear that it is over.
    pub fn end(&self, ending: Ending) {
        if let Some(ring) = self.outbound.as_ref().filter(|ring| !ring.withdraw()) {
            ending.write_to(ring);
        }
    }
}
