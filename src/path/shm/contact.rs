//! First contact on one host.
//!
//! The caller says hello. Whoever has heard from a peer offers it a ring, once, and a link is up when an offer has
//! gone each way. Both sides follow the same rule, so simultaneous hellos merge by themselves.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::error::Fault;
use crate::helper::Watch;
use crate::path::OTHER_KEY;
use crate::path::directory::Directory;
use crate::path::frame::Peer;
use crate::path::name::Name;
use crate::sys::local_socket::LocalSocket;
use crate::sys::process::host_name;
use crate::sys::segment::{self, Mapping};

use super::Shm;
use super::greeting::{Greeting, HELLO, OFFER, REFUSAL, socket_name};
use super::link::{Link, Offered};
use super::ring::Ring;

/// Bounds the time that a flood of datagrams can take from one poll.
const GREETINGS_PER_ROUND: usize = 256;

/// After these a blocked greeting waits for the tick, or hundreds of callers would starve the one they call.
const QUICK_RETRIES: u32 = 4;

#[derive(Default)]
pub struct Contact {
    said_hello: bool,
    heard: bool,
    /// Set once our offer has left.
    outbound: Option<Mapping<Ring>>,
    theirs: Option<Offered>,
    /// The peer's socket is gone. An offer that it sent before may still be unread.
    vanished: bool,
    pub waited: Duration,
    retries: u32,
}

impl Shm {
    pub fn dial(&mut self, peer: Peer, directory: &mut Directory, watch: &Watch) {
        if directory[peer].name.id() != self.name.id() {
            self.contacts.insert(peer, Contact::default());
            return self.advance(peer, directory, watch);
        }
        directory[peer].process = Some((std::process::id(), host_name().into()));
        let looped = create_ring().and_then(|(segment, outbound)| {
            let theirs = Offered::map(
                [segment.as_fd(), self.pool.segment(), watch.life().ok_or(Errno::NOSYS)?],
                peer,
                self.has_writable_frames,
            )?;
            Ok(Link::new(&self.name, outbound, theirs))
        });
        match looped {
            Ok(link) => self.add_link(peer, link, directory),
            Err(error) => fail(peer, directory, &error),
        }
    }

    /// Reads the socket, and sends whatever is owed.
    pub fn greet(&mut self, directory: &mut Directory, watch: &Watch) {
        let vanished: Vec<Peer> =
            self.contacts.iter().filter(|(_, c)| c.vanished).map(|(peer, _)| *peer).collect();
        if self.read_greetings(directory) {
            for peer in
                vanished.into_iter().filter(|peer| self.contacts.get(peer).is_some_and(|c| !c.is_complete()))
            {
                let cause = "is not on this host any more: it has closed its endpoint or died";
                directory.fail(peer, Fault::Unreachable, cause);
            }
        } else {
            watch.hurry();
        }
        for peer in self.contacts.keys().copied().collect::<Vec<Peer>>() {
            self.advance(peer, directory, watch);
        }
    }

    /// True if the socket is now empty.
    fn read_greetings(&mut self, directory: &mut Directory) -> bool {
        let mut bytes = [0; size_of::<Greeting>()];
        for _ in 0..GREETINGS_PER_ROUND {
            let Ok(datagram) = self.socket.receive(&mut bytes) else { return true };
            // An empty datagram is a wake-up.
            let Ok(greeting) = Greeting::read_from_bytes(&bytes[..datagram.len]) else { continue };
            if greeting.to != self.name.id() || Name::parse(greeting.from.bytes()).is_err() {
                continue;
            }
            if greeting.kind == REFUSAL {
                self.hear(&greeting, &[], directory);
            } else if !self.secret.accepts(greeting.from.id(), greeting.proof.get()) {
                self.refuse(&greeting.from, Errno::KEYREJECTED.into());
            } else if datagram.uid != rustix::process::getuid().as_raw() {
                // Real ids, since those are what the kernel reports.
                self.refuse(&greeting.from, Errno::ACCESS.into());
            } else {
                self.hear(&greeting, &datagram.descriptors, directory);
            }
        }
        false
    }

    fn hear(&mut self, greeting: &Greeting, descriptors: &[OwnedFd], directory: &mut Directory) {
        let peer = match directory.find_id(greeting.from.id()) {
            Some(peer) => peer,
            None if greeting.kind == HELLO => {
                let peer = directory.add(greeting.from);
                self.contacts.insert(peer, Contact::default());
                peer
            }
            None if greeting.kind == OFFER => return self.refuse(&greeting.from, Errno::CONNABORTED.into()),
            None => return,
        };
        let Some(contact) = self.contacts.get_mut(&peer) else {
            // The link is up on this side alone if the peer could not take our offer.
            return if greeting.kind == REFUSAL {
                refused(peer, greeting, directory)
            };
        };
        directory[peer].process = Some((greeting.pid.get(), host_name().into()));
        match greeting.kind {
            REFUSAL => return refused(peer, greeting, directory),
            OFFER => {
                let theirs = match descriptors {
                    [ring, pool, life] => Offered::map(
                        [ring, pool, life].map(AsFd::as_fd),
                        greeting.detail.get() as Peer,
                        self.has_writable_frames,
                    ),
                    _ => Err(Errno::MFILE.into()),
                };
                match theirs {
                    Ok(theirs) => contact.theirs = Some(theirs),
                    Err(error) => {
                        fail(peer, directory, &error);
                        return self.refuse(&greeting.from, error);
                    }
                }
            }
            _ => {}
        }
        contact.heard = true;
    }

    fn advance(&mut self, peer: Peer, directory: &mut Directory, watch: &Watch) {
        let Some(mut contact) = self.contacts.remove(&peer) else { return };
        let name = directory[peer].name;
        if let Err(error) = self.speak(peer, &name, &mut contact, watch) {
            match Errno::from_io_error(&error) {
                // The peer's queue is full, or this user has too many descriptors in flight.
                Some(Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS | Errno::INTR) => {}
                Some(Errno::CONNREFUSED) => contact.vanished = true,
                _ => {
                    fail(peer, directory, &error);
                    self.refuse(&name, error);
                }
            }
            contact.retries += 1;
            if contact.retries <= QUICK_RETRIES {
                watch.hurry();
            }
        }
        match contact {
            Contact { outbound: Some(outbound), theirs: Some(theirs), .. } => {
                self.add_link(peer, Link::new(&name, outbound, theirs), directory);
            }
            contact => _ = self.contacts.insert(peer, contact),
        }
    }

    fn speak(&self, peer: Peer, name: &Name, contact: &mut Contact, watch: &Watch) -> io::Result<()> {
        // From a socket of its own, because an unread datagram counts against its sender, and stopped peers must not
        // be able to use up ours.
        let send = |kind, descriptors: &[_]| {
            let greeting = self.greeting(kind, name, peer as u32);
            LocalSocket::unnamed()?.send(&socket_name(name.id()), greeting.as_bytes(), descriptors)
        };
        if contact.heard && contact.outbound.is_none() {
            let (segment, ring) = create_ring()?;
            send(OFFER, &[segment.as_fd(), self.pool.segment(), watch.life().ok_or(Errno::NOSYS)?])?;
            contact.outbound = Some(ring);
        } else if !contact.heard && !contact.said_hello {
            send(HELLO, &[])?;
            contact.said_hello = true;
        }
        Ok(())
    }

    fn refuse(&self, name: &Name, error: io::Error) {
        let greeting = self.greeting(REFUSAL, name, error.raw_os_error().unwrap_or(libc::EPROTO) as u32);
        // A peer that misses this times out instead.
        _ = self.socket.send(&socket_name(name.id()), greeting.as_bytes(), &[]);
    }

    fn greeting(&self, kind: u8, to: &Name, detail: u32) -> Greeting {
        Greeting {
            from: self.name,
            to: to.id().into(),
            proof: self.secret.proof(self.name.id()).into(),
            pid: std::process::id().into(),
            detail: detail.into(),
            kind,
        }
    }

    /// Notes that `elapsed` has passed for the contacts under way.
    pub fn check_contacts(&mut self, elapsed: Duration, directory: &mut Directory) {
        for (&peer, contact) in &mut self.contacts {
            let socket = socket_name(directory[peer].name.id());
            contact.waited += elapsed;
            contact.vanished |= LocalSocket::probe(&socket) == Err(Errno::CONNREFUSED);
            if contact.waited >= directory[peer].contact_limit {
                let cause = format!(
                    "did not answer a first contact for {} s at @{socket} on this host; is it stopped, or has it died and left a forked child?",
                    contact.waited.as_secs()
                );
                directory.fail(peer, Fault::Unreachable, cause);
            }
        }
    }
}

impl Contact {
    fn is_complete(&self) -> bool {
        self.outbound.is_some() && self.theirs.is_some()
    }
}

fn create_ring() -> io::Result<(OwnedFd, Mapping<Ring>)> {
    let segment = segment::create("rsfab-ring", size_of::<Ring>())?;
    let ring = Mapping::writable(&segment, 0)?;
    Ok((segment, ring))
}

fn fail(peer: Peer, directory: &mut Directory, error: &io::Error) {
    directory.fail(
        peer,
        Fault::Unreachable,
        format_args!("cannot be given shared memory: {error}{}", hint(error)),
    );
}

fn refused(peer: Peer, refusal: &Greeting, directory: &mut Directory) {
    if refusal.detail == libc::EKEYREJECTED as u32 {
        return directory.fail(peer, Fault::AccessDenied, OTHER_KEY);
    }
    let error = io::Error::from_raw_os_error(refusal.detail.get() as i32);
    directory.fail(peer, Fault::Unreachable, format_args!("refused shared memory: {error}{}", hint(&error)));
}

fn hint(error: &io::Error) -> &'static str {
    match Errno::from_io_error(error) {
        Some(Errno::ACCESS) => "; it runs as another user, so set FI_RSFAB_PATHS=udp",
        Some(Errno::MFILE) => "; raise ulimit -n",
        Some(Errno::NOMEM) => "; raise ulimit -v or vm.max_map_count",
        _ => "",
    }
}
