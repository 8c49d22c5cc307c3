//! The shared-memory path: a ring each way for every pair that talks, made on first use.

mod contact;
mod courier;
mod crowding;
mod distance;
pub(crate) mod doorbell;
mod greeting;
mod habits;
mod long;
mod obstacle;
mod pace;
pub(crate) mod poll_set;
mod pool;
mod reminder;
pub(crate) mod ring;
mod ring_pair;
mod snapshot;
mod trials;

use std::time::{Duration, Instant};

use hashbrown::HashMap;

use crate::error::{Doing, Error, Fault, Result};
use crate::progress::HelperHandle;
use crate::sys::local_socket::{Datagram, LocalSocket};
use crate::sys::process::random_word;
use crate::sys::span::{CAN_PASS_CACHE, Span};

use super::directory::Directory;
use super::frame::{EndpointIndex, MAX_PAYLOAD, Origin, Payload, Peer, SequenceNumber, Sink};
use super::name::Name;
use super::stats::{Carried, SingleCopied};
use crate::settings::{Paths, Shortcut};
pub(crate) use contact::Abandoned;
use contact::Contact;
use courier::Courier;
use crowding::Crowding;
use distance::{LEAST_UNCACHED, Uncached};
use doorbell::Interest;
use greeting::Greeting;
use habits::Habits;
pub(crate) use habits::PollNumber;
use long::TimedReceive;
pub(crate) use obstacle::Obstacle;
use pace::Pace;
use poll_set::{PollSet, Rings};
use pool::{LaneAccess, LaneHolder, Pool};
use ring::{Area, Producer};
pub(crate) use ring_pair::Ending;
use ring_pair::RingPair;

/// A stream crosses a lane in pieces of this size, so that both cores copy at once.
const CHUNK: usize = 32 << 10;
/// In an exchange each core has its own copying to do, and longer pieces cost less.
const EXCHANGE_CHUNK: usize = 64 << 10;
/// When no lane is free, it trickles through the ring's own area in pieces of this size.
const TRICKLE: usize = MAX_PAYLOAD / 2;
/// A run of longer payloads to one peer takes a lane, whose lines have left the peer's cache when they come round again:
/// writing lines that it still holds adds a third to the latency. Scattered ones keep to the small areas, which
/// many ranks can keep in a shared cache.
const RUN_PAYLOAD: usize = 2 << 10;

/// The open sessions, by their indices.
type Pairs = Vec<Option<Box<RingPair>>>;

/// What one endpoint has carried in shared memory.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub with_itself: Carried,
    pub with_others: Carried,
    pub single_copied: SingleCopied,
}

impl Totals {
    fn add(&mut self, pair: &RingPair) {
        let (carried, single_copied) = pair.totals();
        self.single_copied += single_copied;
        if pair.is_own() {
            self.with_itself += carried;
        } else {
            self.with_others += carried;
        }
    }
}

/// The shared-memory path of a transport. Its endpoints share one Unix socket for first contacts and wake-ups, one pool
/// of lanes, one doorbell and one poll set. Each session has its own [`RingPair`].
///
/// [`Self::dial`] begins a first contact, and [`Self::service`] takes it on, as it does those that peers begin. A contact
/// that cannot succeed appears in [`Self::abandoned`], which the owner must empty after each of those calls. The calls
/// that take a session return `None` if it is not open here, and those that send do so too if there is no room yet.
/// [`Self::poll`] makes no system call, and [`Self::tick`] is what notices that a peer has closed or died.
pub(crate) struct Shm {
    pairs: Pairs,
    poll_set: PollSet,
    pool: Pool,
    /// This session got the last payload over [`RUN_PAYLOAD`].
    last_in_run: Option<Peer>,
    single_copy: Shortcut,
    habits: Habits,
    crowding: Crowding,
    timed_receive: Option<TimedReceive>,
    /// Peers' lanes are usually mapped read-only, so that a stray write cannot reach a third party's data.
    peers_lanes: LaneAccess,
    /// A payload that is packed on its way past the cache is staged here.
    scratch: Box<[u8]>,
    socket: Option<LocalSocket>,
    /// The transport's name, which lacks an id.
    name: Name,
    /// A user id that the namespace has been found to map, which spares each greeting a read of `/proc`.
    mapped_uid: Option<u32>,
    random: fastrand::Rng,
    contacts: HashMap<Peer, Contact>,
    /// The peers of these open sessions have ended them and said hello again, which they do only once.
    early_hellos: HashMap<Peer, (Greeting, Datagram)>,
    courier: Courier,
    pace: Pace,
    /// Polls read the socket, so that it need not wake the helper thread.
    is_socket_polled: bool,
    /// Unlike the doorbell's bit, which the first bell clears, this lasts until [`Self::disarm`].
    is_armed: bool,
    /// These contacts are for the network to take over.
    pub abandoned: Vec<Abandoned>,
    /// These sessions have ended while the peer may still read from their lanes. There are no more of them than lanes.
    ended_with_lanes: Vec<RingPair>,
    /// What each endpoint has carried in sessions that have ended.
    ended_totals: HashMap<EndpointIndex, Totals>,
}

impl Shm {
    /// Opens the path for the transport with this name. Where the host refuses something that sharing needs, the name
    /// stops offering shared memory, and each endpoint can still send to itself.
    pub(crate) fn open(name: &mut Name, single_copy: Shortcut, helper: &HelperHandle) -> Result<Self> {
        // The socket is wanted in any case, since it also wakes an endpoint that has sent to itself.
        let (socket, socket_error) = match LocalSocket::named(&greeting::socket_name(name.transport_digest()))
        {
            Ok(socket) => (Some(socket), None),
            Err(error) => (None, Some(error)),
        };
        if let Some(socket) = &socket {
            helper.add_descriptor(socket);
        }
        let mut pool = None;
        if name.paths().contains(Paths::SHM) {
            let shared = match socket_error {
                Some(error) => Err(error).doing("open a Unix socket"),
                None => shared_pool(helper),
            };
            pool = shared.inspect_err(warn_of_no_sharing).ok();
        }
        let pool = match pool {
            Some(pool) => pool,
            None => {
                *name = name.without(Paths::SHM);
                Pool::private().doing("map memory")?
            }
        };
        Ok(Self {
            pairs: Vec::new(),
            poll_set: PollSet::default(),
            pool,
            last_in_run: None,
            single_copy,
            habits: Habits::default(),
            crowding: Crowding::default(),
            timed_receive: None,
            peers_lanes: LaneAccess::ReadOnly,
            scratch: vec![0; MAX_PAYLOAD].into(),
            socket,
            name: *name,
            mapped_uid: None,
            random: fastrand::Rng::with_seed(random_word().doing("draw a random number")?),
            contacts: HashMap::new(),
            early_hellos: HashMap::new(),
            courier: Courier::default(),
            pace: Pace::default(),
            is_socket_polled: false,
            is_armed: false,
            abandoned: Vec::new(),
            ended_with_lanes: Vec::new(),
            ended_totals: HashMap::new(),
        })
    }

    /// Maps the lanes of later peers so that the frames in them can be written to.
    pub(crate) fn make_frames_writable(&mut self) {
        self.peers_lanes = LaneAccess::Writable;
    }

    fn is_open(&self, peer: Peer) -> bool {
        matches!(self.pairs.get(peer), Some(Some(_)))
    }

    fn add_pair(&mut self, peer: Peer, pair: RingPair, directory: &mut Directory) {
        directory.establish(peer, Paths::SHM);
        pair.rule_out_single_copy(self.single_copy != Shortcut::Off);
        if self.pairs.len() <= peer {
            self.pairs.resize_with(peer + 1, || None);
        }
        self.pairs[peer] = Some(Box::new(pair));
        self.poll_set.admit(peer);
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        peer: Peer,
        kind: u16,
        words: &[u64],
        payload: &mut impl Payload,
    ) -> Option<usize> {
        let pair = pair_of(&mut self.pairs, peer)?;
        if !pair.producer.has_slot(&pair.outbound) {
            return None;
        }
        if !Producer::fits_slot(words.len(), payload.most()) {
            return self.send_in_area(peer, kind, words, payload);
        }
        let len = pair.producer.push_in_slot(&pair.outbound, kind, words, payload);
        pair.note_short_send();
        pair.carried.sent.count(kind, len);
        pair.notify(Interest::Frames, &self.socket);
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

    #[inline(always)]
    pub(crate) fn stream(
        &mut self,
        peer: Peer,
        kind: u16,
        words: &[u64],
        mut payload: Span<'_>,
    ) -> Option<usize> {
        if payload.len() <= TRICKLE {
            return self.send(peer, kind, words, &mut payload);
        }
        self.stream_long(peer, kind, words, payload)
    }

    #[inline(never)]
    fn stream_long(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> Option<usize> {
        let pair = pair_of(&mut self.pairs, peer)?;
        if !pair.producer.has_slot(&pair.outbound) {
            return None;
        }
        let timed = pair.long.as_ref().and_then(|long| long.timed_send).filter(|_| payload.len() >= CHUNK);
        let chunk = if self.habits.exchanges() { EXCHANGE_CHUNK } else { CHUNK };
        let (area, limit) = self.lane(peer).map_or((Area::Own, TRICKLE), |lane| (Area::Lane(lane), chunk));
        let start = timed.map(|class| (class, Instant::now()));
        let len = self.push(peer, area, kind, words, &mut payload.take(limit))?;
        if let Some((class, start)) = start.filter(|_| len >= CHUNK)
            && let Some(long) = pair_of(&mut self.pairs, peer).and_then(|pair| pair.long.as_mut())
        {
            long.trials.into_lane.note(class, start.elapsed(), len);
            long.timed_send = None;
        }
        Some(len)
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
        let pair = pair_of(&mut self.pairs, peer)?;
        let is_far =
            CAN_PASS_CACHE && payload.most() >= LEAST_UNCACHED && pair.distance.is_far(&pair.outbound);
        let lanes = &*self.pool.view.lanes;
        let len = if is_far {
            let payload = &mut Uncached { payload, scratch: &mut self.scratch };
            pair.producer.push_in_area(&pair.outbound, lanes, area, kind, words, payload)
        } else {
            pair.producer.push_in_area(&pair.outbound, lanes, area, kind, words, payload)
        }?;
        pair.carried.sent.count(kind, len);
        pair.notify(Interest::Frames, &self.socket);
        if !is_far && matches!(area, Area::Own) {
            pair.producer.prepare_own_area(&pair.outbound, len);
        }
        Some(len)
    }

    /// Returns the lane that `peer` holds, and tries to get it one if it has none.
    fn lane(&mut self, peer: Peer) -> Option<usize> {
        if let Some(lane) = pair_of(&mut self.pairs, peer)?.lane {
            return Some(lane);
        }
        let lane = self.pool.assign_lane(peer, |holder| {
            let idle =
                pair_of(&mut self.pairs, holder).filter(|pair| pair.producer.is_lane_empty(&pair.outbound));
            idle.is_some_and(|pair| pair.lane.take().is_some())
        });
        pair_of(&mut self.pairs, peer)?.lane = lane;
        lane
    }

    #[inline(always)]
    pub(crate) fn sent(&mut self, peer: Peer) -> Option<SequenceNumber> {
        pair_of(&mut self.pairs, peer).map(|pair| pair.producer.sent())
    }

    #[inline(always)]
    pub(crate) fn consumed(&mut self, peer: Peer) -> Option<SequenceNumber> {
        pair_of(&mut self.pairs, peer).map(RingPair::consumed)
    }

    pub(crate) fn discount(&mut self, peer: Peer, sent: usize, received: usize) {
        if let Some(pair) = pair_of(&mut self.pairs, peer) {
            pair.carried.sent.bytes -= sent as u64;
            pair.carried.received.bytes -= received as u64;
        }
    }

    pub(crate) fn silence(&mut self, peer: Peer) -> Option<Duration> {
        pair_of(&mut self.pairs, peer).map(|pair| pair.silence)
    }

    #[inline(always)]
    pub(crate) fn poll(&mut self, directory: &mut Directory, sink: &mut impl Sink) -> bool {
        self.poll_set.poll(
            &self.pool.view.doorbell,
            &mut self.pairs,
            #[inline(always)]
            |pairs, peer| {
                let Some(pair) = pair_of(pairs, peer).filter(|pair| pair.has_frame()) else { return false };
                let from = Origin { endpoint: pair.endpoint, peer, key: pair.key, directory };
                let drained = pair.drain(
                    #[inline(always)]
                    |frame| sink.frame(from, frame).map(|()| !sink.should_pause()),
                );
                if let Err(violation) = drained {
                    directory.fail(peer, Fault::Corrupt, violation);
                }
                pair.expect_reply();
                pair.notify(Interest::FramesAndRoom, &self.socket);
                true
            },
        )
    }

    /// Does the work that needs a system call, and rereads all rings, which makes up for a lost bell.
    pub(crate) fn service(&mut self, directory: &mut Directory, helper: &HelperHandle) {
        if self.service_contacts(directory, helper).is_unfinished {
            self.retry_soon(helper);
        }
        self.poll_set.admit_all_ready(&mut self.pairs);
    }

    pub(crate) fn tick(&mut self, elapsed: Duration, directory: &mut Directory) {
        self.tick_contacts(elapsed, directory);
        self.take_lanes_back();
        for (peer, pair) in self.pairs.iter_mut().enumerate() {
            if let Some((fault, cause)) = pair.as_mut().and_then(|pair| pair.tick(elapsed)) {
                directory.fail(peer, fault, cause);
            }
        }
    }

    /// Has peers wake the helper thread from now on. Returns true if one might miss that, so that the rings need
    /// rereading soon.
    pub(crate) fn arm(&mut self, helper: &HelperHandle) -> bool {
        self.is_armed = true;
        self.choose_socket_reader(helper);
        let mut asked = self.poll_set.ask_for_bells(&mut self.pairs);
        for pair in self.pairs.iter_mut().flatten() {
            asked |= pair.ask_for_room();
        }
        self.pool.view.doorbell.arm();
        asked
    }

    /// Asks to be woken when `peer` consumes frames. Returns true if the path is armed, so that the session needs
    /// another look soon.
    #[inline(always)]
    pub(crate) fn await_room_if_armed(&mut self, peer: Peer) -> bool {
        self.pool.view.doorbell.is_armed()
            && pair_of(&mut self.pairs, peer).map(RingPair::ask_for_room).is_some()
    }

    pub(crate) fn disarm(&mut self) {
        self.is_armed = false;
        self.pool.view.doorbell.disarm();
    }

    /// Ends a session and tells its peer how. Returns how far the peer had consumed. The frames in the ring and the
    /// lane stay readable, so there is nothing to wait for.
    pub(crate) fn remove(&mut self, peer: Peer, ending: Ending) -> Option<SequenceNumber> {
        self.remove_contact(peer, ending);
        let mut pair = self.pairs.get_mut(peer)?.take()?;
        self.poll_set.remove(peer);
        pair.end(ending, &self.socket);
        self.ended_totals.entry(pair.endpoint).or_default().add(&pair);
        let consumed = pair.consumed();
        if let Some(lane) = pair.lane {
            self.pool.holders[lane] = LaneHolder::EndedSession;
            self.ended_with_lanes.push(*pair);
            self.take_lanes_back();
        }
        Some(consumed)
    }

    /// Forgets an endpoint whose sessions have been removed.
    pub(crate) fn remove_endpoint(&mut self, endpoint: EndpointIndex) {
        self.ended_totals.remove(&endpoint);
    }

    fn take_lanes_back(&mut self) {
        let done = self.ended_with_lanes.extract_if(.., |pair| !pair.may_read_lane());
        for lane in done.filter_map(|pair| pair.lane) {
            self.pool.holders[lane] = LaneHolder::Nobody;
        }
    }

    pub(crate) fn totals(&self, endpoint: EndpointIndex, directory: &Directory) -> Totals {
        let mut totals = self.ended_totals.get(&endpoint).copied().unwrap_or_default();
        for pair in directory.peers(endpoint).filter_map(|peer| self.pairs.get(peer)?.as_deref()) {
            totals.add(pair);
        }
        totals
    }
}

fn warn_of_no_sharing(error: &Error) {
    let hint = if let Error::System { source, .. } = error { obstacle::hint(source) } else { "" };
    crate::warn_once!(
        "process {} cannot use shared memory, which leaves only the slower network: {error}{hint}",
        std::process::id()
    );
}

fn shared_pool(helper: &HelperHandle) -> Result<Pool> {
    let pool = Pool::create().doing("create a segment")?;
    helper.liveness_page().ok_or(Error::BadState("peers could not be shown whether it lives"))?;
    Ok(pool)
}

#[inline(always)]
fn pair_of(pairs: &mut Pairs, peer: Peer) -> Option<&mut RingPair> {
    pairs.get_mut(peer)?.as_deref_mut()
}

impl Rings for Pairs {
    fn bound(&self) -> usize {
        self.len()
    }

    fn has_frame(&self, peer: Peer) -> bool {
        matches!(self.get(peer), Some(Some(pair)) if pair.has_frame())
    }

    fn declare(&mut self, peer: Peer, interest: Interest) {
        if let Some(pair) = pair_of(self, peer) {
            pair.declare(interest);
        }
    }
}
