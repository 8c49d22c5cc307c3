//! The shared-memory path: a ring each way for every pair that talks, made on first use.

mod contact;
mod distance;
pub(crate) mod doorbell;
mod greeting;
mod link;
mod obstacle;
pub(crate) mod poll_set;
mod pool;
pub(crate) mod ring;
mod snapshot;

use std::time::Duration;

use hashbrown::HashMap;

use crate::error::{Doing, Error, Fault, Result};
use crate::progress::HelperHandle;
use crate::sys::local_socket::LocalSocket;
use crate::sys::process::random_word;
use crate::sys::span::{CAN_PASS_CACHE, Span};

use super::directory::Directory;
use super::frame::{MAX_PAYLOAD, Origin, Payload, Peer, SequenceNumber, Sink};
use super::name::Name;
use super::secret::Secret;
use super::stats::Carried;
use crate::settings::Paths;
pub use contact::Abandoned;
use contact::Contact;
use distance::{LEAST_UNCACHED, Uncached};
use doorbell::Interest;
use link::{Ending, Link};
pub use obstacle::Obstacle;
use poll_set::{PollSet, Rings};
use pool::{Borrower, Pool};
use ring::{Area, Producer};

/// The pieces in which a stream crosses a lane, while both cores copy.
const CHUNK: usize = 32 << 10;
/// The pieces in which it trickles through the pair's own area when no lane is free.
const TRICKLE: usize = MAX_PAYLOAD / 2;
/// A run of longer payloads to one peer takes a lane, whose lines have left the peer's cache when they come round again:
/// writing lines that it still holds adds a third to the latency. Scattered ones keep to the small areas, which
/// many ranks can keep in a shared cache.
const RUN_PAYLOAD: usize = 2 << 10;

type Links = Vec<Option<Box<Link>>>;

pub struct Shm {
    links: Links,
    poll_set: PollSet,
    pool: Pool,
    /// Who got the last payload over [`RUN_PAYLOAD`].
    last_in_run: Option<Peer>,
    /// Peers' lanes are otherwise mapped read-only, so that a stray write cannot reach a third party's data.
    pub has_writable_frames: bool,
    /// For a payload that is packed on its way past the cache.
    scratch: Box<[u8]>,
    socket: Option<LocalSocket>,
    /// The network adds its addresses, before the first contact.
    pub name: Name,
    secret: Secret,
    /// A user id that the namespace has been found to map, which spares each greeting a read of `/proc`.
    mapped_uid: Option<u32>,
    random: fastrand::Rng,
    contacts: HashMap<Peer, Contact>,
    /// Contacts for the network to take over.
    pub abandoned: Vec<Abandoned>,
    /// Links that have ended while the peer may still read from its lane. There are no more of them than lanes.
    former_links: Vec<Link>,
    /// By links that have ended: to oneself, and to others.
    carried: [Carried; 2],
}

impl Shm {
    /// Where the host refuses something that sharing needs, the name stops offering it, and the endpoint can still send
    /// to itself.
    pub fn open(name: Name, secret: Secret, watch: &HelperHandle) -> Result<Self> {
        let open_socket = || {
            let socket = LocalSocket::named(&greeting::socket_name(name.id())).doing("open a Unix socket")?;
            watch.observe(&socket);
            Result::Ok(socket)
        };
        // The socket also wakes an endpoint that has sent to itself.
        let (socket, pool) = match open_socket() {
            Ok(socket) => (Some(socket), name.paths().contains(Paths::SHM).then(|| shared_pool(watch))),
            Err(error) => (None, name.paths().contains(Paths::SHM).then_some(Err(error))),
        };
        let (name, pool) = match pool.and_then(|pool| pool.inspect_err(warn_of_no_sharing).ok()) {
            Some(pool) => (name, pool),
            None => (name.without(Paths::SHM), Pool::private().doing("map memory")?),
        };
        Ok(Self {
            links: Vec::new(),
            poll_set: PollSet::default(),
            pool,
            last_in_run: None,
            has_writable_frames: false,
            scratch: vec![0; MAX_PAYLOAD].into(),
            socket,
            name,
            secret,
            mapped_uid: None,
            random: fastrand::Rng::with_seed(random_word().doing("draw a random number")?),
            contacts: HashMap::new(),
            abandoned: Vec::new(),
            former_links: Vec::new(),
            carried: Default::default(),
        })
    }

    fn has_link(&self, peer: Peer) -> bool {
        matches!(self.links.get(peer), Some(Some(_)))
    }

    fn add_link(&mut self, peer: Peer, link: Link, directory: &mut Directory) {
        directory.establish(peer, Paths::SHM);
        if self.links.len() <= peer {
            self.links.resize_with(peer + 1, || None);
        }
        self.links[peer] = Some(Box::new(link));
        self.poll_set.admit(peer);
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        peer: Peer,
        kind: u16,
        words: &[u64],
        payload: &mut impl Payload,
    ) -> Option<usize> {
        let link = link_of(&mut self.links, peer)?;
        if !link.producer.has_slot(&link.outbound) {
            return None;
        }
        if !Producer::fits_slot(words.len(), payload.most()) {
            return self.send_in_area(peer, kind, words, payload);
        }
        let len = link.producer.push_in_slot(&link.outbound, kind, words, payload);
        link.carried.sent.count(kind, len);
        link.tell(Interest::Frames, &self.socket);
        Some(len)
    }

    #[inline(never)]
    fn send_in_area(
        &mut self,
        peer: Peer,
        kind: u16,
        words: &[u64],
        payload: &mut impl Payload,
    ) -> Option<usize> {
        let may_be_long = payload.most() > RUN_PAYLOAD;
        let is_in_run = may_be_long && self.last_in_run == Some(peer);
        let len = [is_in_run, !is_in_run].into_iter().find_map(|by_lane| {
            let area = if by_lane { Area::Lane(self.lane(peer)?) } else { Area::Own };
            self.push(peer, area, kind, words, payload)
        })?;
        if may_be_long {
            self.last_in_run = (len > RUN_PAYLOAD).then_some(peer);
        }
        Some(len)
    }

    pub fn stream(&mut self, peer: Peer, kind: u16, words: &[u64], mut payload: Span<'_>) -> Option<usize> {
        if payload.len() <= TRICKLE {
            return self.send(peer, kind, words, &mut payload);
        }
        let link = link_of(&mut self.links, peer)?;
        if !link.producer.has_slot(&link.outbound) {
            return None;
        }
        let (area, limit) = self.lane(peer).map_or((Area::Own, TRICKLE), |lane| (Area::Lane(lane), CHUNK));
        self.push(peer, area, kind, words, &mut payload.take(limit))
    }

    #[inline(always)]
    fn push(
        &mut self,
        peer: Peer,
        area: Area,
        kind: u16,
        words: &[u64],
        payload: &mut impl Payload,
    ) -> Option<usize> {
        let link = link_of(&mut self.links, peer)?;
        let is_far =
            CAN_PASS_CACHE && payload.most() >= LEAST_UNCACHED && link.distance.is_far(&link.outbound);
        let memory = (&*link.outbound, &*self.pool.view.lanes);
        let len = if is_far {
            let payload = &mut Uncached { payload, scratch: &mut self.scratch };
            link.producer.push_in_area(memory, area, kind, words, payload)
        } else {
            link.producer.push_in_area(memory, area, kind, words, payload)
        }?;
        link.carried.sent.count(kind, len);
        link.tell(Interest::Frames, &self.socket);
        if !is_far && matches!(area, Area::Own) {
            link.producer.prepare_own_area(&link.outbound, len);
        }
        Some(len)
    }

    fn lane(&mut self, peer: Peer) -> Option<usize> {
        if let Some(lane) = link_of(&mut self.links, peer)?.lane {
            return Some(lane);
        }
        let lane = self.pool.lend(peer, |holder| {
            let idle =
                link_of(&mut self.links, holder).filter(|link| link.producer.is_lane_empty(&link.outbound));
            idle.is_some_and(|link| link.lane.take().is_some())
        });
        link_of(&mut self.links, peer)?.lane = lane;
        lane
    }

    #[inline(always)]
    pub fn sent(&mut self, peer: Peer) -> Option<SequenceNumber> {
        link_of(&mut self.links, peer).map(|link| link.producer.sent())
    }

    #[inline(always)]
    pub fn consumed(&mut self, peer: Peer) -> Option<SequenceNumber> {
        link_of(&mut self.links, peer).map(Link::consumed)
    }

    pub fn silence(&mut self, peer: Peer) -> Option<Duration> {
        let waited = self.contacts.get(&peer).map(|contact| contact.waited);
        waited.or(link_of(&mut self.links, peer).map(|link| link.silence))
    }

    #[inline(always)]
    pub fn poll(&mut self, directory: &mut Directory, sink: &mut impl Sink) -> bool {
        let mut rings = Reader { links: &mut self.links, socket: &self.socket, directory, sink };
        self.poll_set.poll(&self.pool.view.doorbell, &mut rings)
    }

    /// The work that needs a system call, and the rereading of all rings that makes up for a lost bell.
    pub fn service(&mut self, directory: &mut Directory, watch: &HelperHandle, sink: &mut impl Sink) {
        self.greet(directory, watch);
        self.poll_set.admit_all_ready(&mut Reader {
            links: &mut self.links,
            socket: &self.socket,
            directory,
            sink,
        });
    }

    pub fn tick(&mut self, elapsed: Duration, directory: &mut Directory) {
        self.check_contacts(elapsed, directory);
        self.take_lanes_back();
        for (peer, link) in self.links.iter_mut().enumerate() {
            if let Some((fault, cause)) = link.as_mut().and_then(|link| link.check(elapsed)) {
                directory.fail(peer, fault, cause);
            }
        }
    }

    /// Has peers wake the helper from now on. True if one might miss that, so that the rings need rereading soon.
    pub fn arm(&mut self, directory: &mut Directory, sink: &mut impl Sink) -> bool {
        let mut rings = Reader { links: &mut self.links, socket: &self.socket, directory, sink };
        let mut asked = self.poll_set.ask_for_bells(&mut rings);
        for link in self.links.iter_mut().flatten() {
            asked |= link.ask_for_room();
        }
        self.pool.view.doorbell.set_asleep(true);
        asked
    }

    /// True if this endpoint dozes, so that the link needs another look soon.
    #[inline(always)]
    pub fn await_room_if_dozing(&mut self, peer: Peer) -> bool {
        self.pool.view.doorbell.is_asleep()
            && link_of(&mut self.links, peer).map(Link::ask_for_room).is_some()
    }

    pub fn disarm(&self) {
        self.pool.view.doorbell.set_asleep(false);
    }

    /// Forgets a peer, and returns how far it had consumed.
    pub fn remove(&mut self, peer: Peer) -> Option<SequenceNumber> {
        if let Some(contact) = self.contacts.remove(&peer) {
            contact.end(Ending::GaveUp);
        }
        let mut link = self.links.get_mut(peer)?.take()?;
        self.poll_set.remove(peer);
        link.end(Ending::GaveUp, &self.socket);
        self.carried[usize::from(link.id != self.name.id())] += link.carried;
        let consumed = link.consumed();
        if let Some(lane) = link.lane {
            self.pool.borrowers[lane] = Borrower::Former;
            self.former_links.push(*link);
            self.take_lanes_back();
        }
        Some(consumed)
    }

    fn take_lanes_back(&mut self) {
        let done = self.former_links.extract_if(.., |link| !link.may_read_lane());
        for lane in done.filter_map(|link| link.lane) {
            self.pool.borrowers[lane] = Borrower::Nobody;
        }
    }

    /// To oneself, and to others.
    pub fn carried(&self) -> [Carried; 2] {
        let mut carried = self.carried;
        for link in self.links.iter().flatten() {
            carried[usize::from(link.id != self.name.id())] += link.carried;
        }
        carried
    }
}

impl Drop for Shm {
    /// Frames already in a ring outlive their sender, so there is nothing to wait for.
    fn drop(&mut self) {
        self.links.iter().flatten().for_each(|link| link.end(Ending::Goodbye, &self.socket));
        self.contacts.values().for_each(|contact| contact.end(Ending::Goodbye));
    }
}

fn warn_of_no_sharing(error: &Error) {
    let hint = if let Error::System { source, .. } = error { obstacle::hint(source) } else { "" };
    crate::warn_once!(
        "process {} cannot use shared memory, which leaves only the slower network: {error}{hint}",
        std::process::id()
    );
}

fn shared_pool(watch: &HelperHandle) -> Result<Pool> {
    let pool = Pool::create().doing("create a segment")?;
    watch.life().ok_or(Error::BadState("peers could not be shown whether it lives"))?;
    Ok(pool)
}

#[inline(always)]
fn link_of(links: &mut Links, peer: Peer) -> Option<&mut Link> {
    links.get_mut(peer)?.as_deref_mut()
}

struct Reader<'a, S> {
    links: &'a mut Links,
    socket: &'a Option<LocalSocket>,
    directory: &'a mut Directory,
    sink: &'a mut S,
}

impl<S: Sink> Rings for Reader<'_, S> {
    fn bound(&self) -> usize {
        self.links.len()
    }

    fn has_frame(&self, peer: Peer) -> bool {
        matches!(self.links.get(peer), Some(Some(link)) if link.has_frame())
    }

    #[inline(always)]
    fn drain(&mut self, peer: Peer) -> bool {
        let Some(link) = link_of(self.links, peer).filter(|link| link.has_frame()) else { return false };
        let from =
            Origin { endpoint: self.directory.endpoint, peer, key: link.key, directory: self.directory };
        let drained = link.drain(
            #[inline(always)]
            |frame| self.sink.frame(from, frame).map(|()| !self.sink.should_pause()),
        );
        if let Err(violation) = drained {
            self.directory.fail(peer, Fault::Corrupt, violation);
        }
        link.tell(Interest::FramesAndRoom, self.socket);
        true
    }

    fn declare(&mut self, peer: Peer, interest: Interest) {
        if let Some(link) = link_of(self.links, peer) {
            link.declare(interest);
        }
    }
}
