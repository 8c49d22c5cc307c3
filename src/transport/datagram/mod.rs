//! Reliable, ordered frames over unreliable datagrams. `docs/protocol.md` describes the protocol.
#![forbid(unsafe_code)]

mod ack_delay;
mod backlog;
mod bulk;
mod circuit;
mod config;
mod congestion;
mod delay_target;
mod grants;
mod handshake;
mod incoming;
mod keepalive;
mod link;
mod moving;
pub(crate) mod packet;
mod path_mtu;
mod receiver;
mod records;
mod refusal;
mod reordering;
mod round_trip;
mod routes;
mod sender;
mod session;
mod snapshot;
mod source;
pub(crate) mod survey_pace;
mod wire;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::error::Fault;
use crate::sys::span::Span;

use super::directory::{Directory, EndpointNumber, EndpointState};
use super::frame::{EndpointIndex, FOLLOWED, Peer, SequenceNumber};
use super::name::EndpointId;
use super::stats::Carried;
use ack_delay::AckDelay;
pub use circuit::{CircuitNews, CircuitWish};
pub use config::Config;
pub(crate) use config::has_key_of;
use delay_target::DelayTarget;
pub use grants::Capacity;
use grants::{Grant, Grants};
use handshake::Opening;
pub(crate) use handshake::PreferredOpening;
pub(crate) use incoming::Sessionless;
pub(crate) use moving::Health;
use records::Delivery;
use refusal::LastRefused;
pub(crate) use refusal::Refusal;
use session::{Goodbye, Session};
pub use source::Source;
pub use wire::{Arrival, ByCarrier, Carrier, Event, MAIN_PORT, Route, Sent, SourcePort, Wire};
pub(crate) use wire::{MAX_BURST, MAX_BURST_BYTES, SIDE_PORTS};

/// Nanoseconds since some start.
pub type Time = u64;
pub const MICROSECOND: Time = 1000;
pub const MILLISECOND: Time = 1000 * MICROSECOND;
pub const NEVER: Time = Time::MAX;

/// So many sends to one peer between two polls leave at once. Later ones share datagrams.
const PROMPT_SENDS: u8 = 2;
/// A record that is handed over whole is copied once more if datagrams cut it, so a streamed one is kept this short.
const WHOLE_PART: usize = 1024;

/// Which sessions of a closing endpoint get their goodbye now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goodbyes {
    /// Only the sessions whose peers have acknowledged everything get one.
    OnceAcknowledged,
    ToAll,
}

/// What one carrier has done for one endpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub carried: Carried,
    pub resent_packets: u64,
    /// These were stray, stale, malformed or corrupt.
    pub dropped_packets: u64,
    pub corrupt_packets: u64,
    pub by_circuit: CircuitBytes,
}

/// How much of the streams has gone by circuits.
#[derive(Clone, Copy, Debug, Default)]
pub struct CircuitBytes {
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl fmt::Display for CircuitBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tcp_sent_bytes={} tcp_received_bytes={}", self.sent_bytes, self.received_bytes)
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            carried, resent_packets: resent, dropped_packets: dropped, corrupt_packets: corrupt, ..
        } = self;
        write!(f, "{carried} resent_packets={resent} dropped_packets={dropped} corrupt_packets={corrupt}")
    }
}

/// The datagram protocol, for all the endpoints of a transport. It does no I/O and reads no clock: datagrams and the
/// time come in as arguments, and datagrams leave through a [`Wire`]. It reports a session's end to the [`Directory`].
///
/// Its owner calls:
///
/// - [`Self::add_endpoint`] for each local endpoint, and [`Self::dial`] for each session that one starts;
/// - [`Self::push`] or [`Self::push_part`] to queue frames, and then [`Self::flush`] if [`Self::end_batch`] says so;
/// - [`Self::receive`] for each arrival, and [`Self::port_unreachable`] for each such ICMP error;
/// - [`Self::advance`] on every poll and at [`Self::deadline`], which looks only at sessions with work or a timer;
/// - [`Self::tick`] about ten times a second;
/// - [`Self::say_goodbye`] while an endpoint closes, and [`Self::remove`] for each session that is over.
pub struct DatagramEngine<W: Wire> {
    sessions: Vec<Option<Box<Session<W::Address>>>>,
    open_sessions: ByCarrier<usize>,
    /// The map is ordered, so that a seed replays exactly.
    openings: BTreeMap<Peer, Opening<W::Address>>,
    /// These sessions have something to send or a timer running.
    scheduled: Vec<Peer>,
    deadline: Time,
    polls: u32,
    grants: ByCarrier<Grants>,
    delay_target: DelayTarget,
    ack_delay: AckDelay,
    /// Some peer has sent by another carrier than it is sent to by, so both are read for so many more ticks.
    crossed_ticks: u8,
    last_refused: LastRefused<W::Address>,
    warned_of_mismatch: bool,
    warned_of_mtu: bool,
    random: fastrand::Rng,
    pub config: Config,
    /// Each endpoint's counts lie at its number.
    counts: Vec<ByCarrier<Counts>>,
    /// These count the datagrams that name no endpoint here.
    shared_counts: ByCarrier<Counts>,
}

const _: () = assert!(size_of::<Session<std::net::SocketAddr>>() <= 600);

impl<W: Wire> DatagramEngine<W> {
    pub fn new(config: Config, seed: u64) -> Self {
        Self {
            sessions: Vec::new(),
            open_sessions: ByCarrier::default(),
            openings: BTreeMap::new(),
            scheduled: Vec::new(),
            deadline: NEVER,
            polls: 0,
            grants: ByCarrier::default(),
            delay_target: DelayTarget::default(),
            ack_delay: AckDelay::default(),
            crossed_ticks: 0,
            last_refused: LastRefused::NONE,
            warned_of_mismatch: false,
            warned_of_mtu: false,
            random: fastrand::Rng::with_seed(seed),
            config,
            counts: Vec::new(),
            shared_counts: ByCarrier::default(),
        }
    }

    /// Starts the counts of an endpoint that has just been added to the directory.
    pub fn add_endpoint(&mut self, number: EndpointNumber) {
        if self.counts.len() <= number {
            self.counts.resize(number + 1, ByCarrier::default());
        }
        self.counts[number] = ByCarrier::default();
    }

    /// Returns an endpoint's counts. The lead endpoint's include the datagrams that named no endpoint.
    pub fn counts(&self, endpoint: EndpointIndex, directory: &Directory) -> ByCarrier<Counts> {
        let own = &self.counts[directory.endpoint(endpoint).number];
        let is_lead = directory.is_lead(endpoint);
        ByCarrier::from_fn(|carrier| {
            let shared = if is_lead { self.shared_counts[carrier].dropped_packets } else { 0 };
            Counts { dropped_packets: own[carrier].dropped_packets + shared, ..own[carrier] }
        })
    }

    /// Call it when the lead endpoint is removed, so that the next does not report its counts again.
    pub fn restart_shared_counts(&mut self) {
        self.shared_counts = ByCarrier::default();
    }

    /// Says how far the wall clock is ahead of the times that the engine is given.
    pub fn set_wall_clock_lead(&mut self, lead: Time) {
        self.delay_target.wall_clock_lead = lead;
    }

    /// Returns a random number, for the token of a query.
    pub fn draw(&mut self) -> u64 {
        self.random.u64(..)
    }

    /// Returns how much a peer on `carrier` may have in flight.
    #[inline]
    fn grant(&self, carrier: Carrier) -> Grant {
        let sessions = self.open_sessions[carrier] + self.openings.len();
        self.grants[carrier].grant(self.config.receive_capacity[carrier], sessions)
    }

    fn session(&self, peer: Peer) -> Option<&Session<W::Address>> {
        self.sessions.get(peer)?.as_deref()
    }

    fn session_mut(&mut self, peer: Peer) -> Option<&mut Session<W::Address>> {
        self.sessions.get_mut(peer)?.as_deref_mut()
    }

    pub fn is_open(&self, peer: Peer) -> bool {
        self.session(peer).is_some()
    }

    /// Whether a session is open, or its handshake under way.
    pub fn knows(&self, peer: Peer) -> bool {
        self.is_open(peer) || self.openings.contains_key(&peer)
    }

    #[inline(always)]
    pub fn has_open_sessions(&self) -> bool {
        self.open_sessions[Carrier::Basic] | self.open_sessions[Carrier::Preferred] != 0
    }

    #[inline(always)]
    pub fn has_peers(&self) -> bool {
        self.has_open_sessions() || !self.openings.is_empty()
    }

    /// Whether a datagram is to be expected by `carrier`, other than a first hello.
    #[inline(always)]
    pub fn uses(&self, carrier: Carrier) -> bool {
        self.open_sessions[carrier] > 0 || self.crossed_ticks > 0 || !self.openings.is_empty()
    }

    #[inline]
    pub fn address(&self, peer: Peer) -> Option<W::Address> {
        self.session(peer).map(|session| session.address)
    }

    /// Returns the id of a session's local end, and that of its peer.
    pub fn ids(&self, peer: Peer) -> Option<(EndpointId, EndpointId)> {
        self.session(peer).map(|session| (session.own_id, session.their_id))
    }

    /// Returns when [`Self::advance`] is next due.
    pub fn deadline(&self) -> Time {
        self.deadline
    }

    /// Returns how long an acknowledgement may wait for a reply to carry it.
    #[inline]
    pub fn ack_delay(&self) -> Time {
        self.ack_delay.get()
    }

    /// Returns how many peers [`Self::advance`] may send to when their timers run out.
    pub fn timed_peers(&self) -> usize {
        self.openings.len() + self.scheduled.len()
    }

    /// Has [`Self::advance`] look at the session by `due`.
    fn schedule(&mut self, peer: Peer, due: Time) {
        if let Some(session) = self.session_mut(peer)
            && !session.is_scheduled
        {
            session.is_scheduled = true;
            self.scheduled.push(peer);
        }
        self.deadline = self.deadline.min(due);
    }

    /// Queues a whole frame, for [`Self::flush`] or the next poll to send. Returns false if there is no room yet.
    pub fn push(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> bool {
        self.push_record(peer, kind, words, payload, Delivery::Whole)
    }

    /// Queues part of `payload`, and returns how much. A frame without words may arrive in several pieces.
    pub fn push_part(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> Option<usize> {
        let delivery =
            if words.is_empty() && !payload.is_empty() { Delivery::InPieces } else { Delivery::Whole };
        let part = payload.take(match delivery {
            Delivery::InPieces => self.session(peer)?.next_part_len(),
            Delivery::Whole => WHOLE_PART,
        });
        self.push_record(peer, kind, words, part, delivery).then_some(part.len())
    }

    #[inline]
    fn push_record(
        &mut self,
        peer: Peer,
        kind: u16,
        words: &[u64],
        payload: Span<'_>,
        delivery: Delivery,
    ) -> bool {
        let Some(session) = self.sessions.get_mut(peer).and_then(Option::as_deref_mut) else { return false };
        let carrier = W::carrier(&session.address);
        let arena = self.config.arena.as_ref().filter(|_| carrier == Carrier::Preferred);
        let pushed = session.push(kind, words, payload, delivery, arena);
        if pushed {
            let counts = &mut self.counts[session.endpoint_number()][carrier];
            counts.carried.sent.count(kind, payload.len());
        }
        pushed
    }

    /// Notes that an operation of this `kind` has been pushed, and returns whether to [`Self::flush`] now. If not, it
    /// leaves in a whole burst or at the next poll.
    pub fn end_batch(&mut self, peer: Peer, kind: u16) -> bool {
        let polls = self.polls;
        let Some(session) = self.session_mut(peer).filter(|session| session.unsent() > 0) else {
            return false;
        };
        if std::mem::replace(&mut session.poll, polls) != polls {
            session.sends = 0;
        }
        let leaves = session.sends < PROMPT_SENDS && kind & FOLLOWED == 0;
        session.sends += u8::from(leaves);
        if !leaves {
            self.schedule(peer, 0);
        }
        leaves
    }

    /// Notes that the application has paused between sends, so that the next may be its last for a while.
    pub fn note_pause(&mut self) {
        self.polls = self.polls.wrapping_add(1);
    }

    pub fn has_unsent(&self, peer: Peer) -> bool {
        self.session(peer).is_some_and(|session| session.unsent() > 0)
    }

    /// Whether `peer` has enough queued for a full burst.
    pub fn has_burst(&self, peer: Peer) -> bool {
        self.session(peer).is_some_and(|session| session.unsent() >= session.sender.batch_len())
    }

    /// Flushes while more is being pushed. What is left over after whole bursts waits for that.
    pub fn flush_bursts(&mut self, wire: &mut W, now: Time, peer: Peer) -> Time {
        let Some(session) = self.session_mut(peer) else { return now };
        let was_corked = session.sender.is_corked;
        session.sender.is_corked = true;
        let now = self.flush(wire, now, peer);
        if let Some(session) = self.session_mut(peer) {
            session.sender.is_corked = was_corked;
        }
        now
    }

    /// Until [`Self::resume_run`], polls are not the end of a run of sends to `peer`.
    pub fn suspend_run(&mut self, peer: Peer) {
        if let Some(session) = self.session_mut(peer) {
            session.sender.is_corked = true;
        }
    }

    pub fn resume_run(&mut self, peer: Peer) {
        let polls = self.polls;
        if let Some(session) = self.session_mut(peer) {
            session.sender.is_corked = false;
            session.poll = polls;
            self.schedule(peer, 0);
        }
    }

    /// Sends what is queued for `peer`, as far as the windows allow. Returns the time afterwards.
    pub fn flush(&mut self, wire: &mut W, mut now: Time, peer: Peer) -> Time {
        let Some(carrier) = self.address(peer).as_ref().map(W::carrier) else { return now };
        let grant = self.grant(carrier);
        if let Some(session) = self.sessions[peer].as_deref_mut() {
            let due = session.transmit(
                wire,
                &mut now,
                grant,
                self.ack_delay,
                &mut self.counts[session.endpoint_number()][carrier],
            );
            self.schedule(peer, due);
        }
        now
    }

    /// Sends whatever is waiting or due.
    #[inline]
    pub fn advance(&mut self, wire: &mut W, now: Time, directory: &mut Directory) {
        self.polls = self.polls.wrapping_add(1);
        if now >= self.deadline {
            self.advance_due(wire, now, directory);
        }
    }

    fn advance_due(&mut self, wire: &mut W, mut now: Time, directory: &mut Directory) {
        let hellos = self.openings.iter().filter(|(_, opening)| now >= opening.hello_at);
        for peer in hellos.map(|(peer, _)| *peer).collect::<Vec<Peer>>() {
            self.say_hello(wire, now, peer, directory);
            now = wire.time_after_send(now);
        }
        self.deadline = self.openings.values().map(|opening| opening.hello_at).min().unwrap_or(NEVER);
        let grants = ByCarrier::from_fn(|carrier| self.grant(carrier));
        self.scheduled.retain(|&peer| {
            let Some(session) = self.sessions[peer].as_deref_mut() else { return false };
            let carrier = W::carrier(&session.address);
            let counts = &mut self.counts[session.endpoint_number()][carrier];
            let mut due = session.transmit(wire, &mut now, grants[carrier], self.ack_delay, counts);
            if !session.repeat_goodbye(wire, now, grants[carrier]) {
                directory.fail(peer, Fault::PeerClosed, "did not answer our goodbye");
            }
            if let Some(goodbye) = session.goodbye {
                due = due.min(goodbye.next_at);
            }
            self.deadline = self.deadline.min(due);
            session.is_scheduled = due != NEVER;
            session.is_scheduled
        });
        self.delay_target.busy_sessions = self.scheduled.len();
    }

    pub fn sent(&self, peer: Peer) -> Option<SequenceNumber> {
        self.session(peer).map(|session| SequenceNumber(session.sender.backlog.end as u32))
    }

    pub fn consumed(&self, peer: Peer) -> Option<SequenceNumber> {
        self.session(peer).map(|session| SequenceNumber(session.sender.backlog.start as u32))
    }

    /// Whether `peer` has yet to acknowledge something that was queued for it.
    pub fn has_unacknowledged(&self, peer: Peer) -> bool {
        self.session(peer).is_some_and(|session| !session.is_acknowledged())
    }

    /// Lists the peers that have yet to acknowledge something.
    pub fn unacknowledged(&self) -> impl Iterator<Item = Peer> {
        self.scheduled.iter().copied().filter(|&peer| self.has_unacknowledged(peer))
    }

    /// Asks `peer` for a sign of life if none has come for `patience`, and returns how long it has owed one.
    pub fn probe(&mut self, now: Time, peer: Peer, patience: Duration) -> Option<Duration> {
        let session = self.session_mut(peer)?;
        let silence = Duration::from_millis(session.silent_milliseconds);
        if u128::from(session.idle_milliseconds) >= patience.as_millis() {
            session.sender.probe(now);
            self.schedule(peer, now);
        }
        Some(silence)
    }

    /// Runs the slow timers, and gives idle sessions' memory back. `elapsed` leaves out time in which this process did
    /// not run, and so could not have heard an answer.
    pub fn tick(&mut self, wire: &mut W, now: Time, elapsed: Duration, directory: &mut Directory) {
        self.tick_openings(elapsed, directory);
        self.tick_refusals(now, elapsed, directory);
        self.crossed_ticks = self.crossed_ticks.saturating_sub(1);
        // Rounding to the nearest keeps the error from adding up.
        let milliseconds = (elapsed + Duration::from_micros(500)).as_millis() as u32;
        self.sessions.iter_mut().flatten().for_each(|session| session.tick(now, milliseconds));
        self.ack_delay.tick();
        self.tick_keepalives(wire, milliseconds);
        self.tick_routes(wire, now, directory);
    }

    /// Starts the goodbyes of a closing endpoint, which takes no new session from now on. A session ends once its
    /// goodbye is answered. The goodbye is repeated until then because it carries our last acknowledgement.
    pub fn say_goodbye(
        &mut self,
        now: Time,
        endpoint: EndpointIndex,
        to_whom: Goodbyes,
        directory: &mut Directory,
    ) {
        directory.endpoint_mut(endpoint).state = EndpointState::SayingGoodbye;
        for peer in directory.peers(endpoint) {
            if to_whom == Goodbyes::ToAll || !self.has_unacknowledged(peer) {
                self.say_goodbye_to(now, peer);
            }
        }
    }

    /// Starts the goodbyes of one session, unless they have begun.
    pub fn say_goodbye_to(&mut self, now: Time, peer: Peer) {
        if let Some(session) = self.session_mut(peer).filter(|session| session.goodbye.is_none()) {
            session.goodbye = Some(Goodbye { sent: 0, next_at: now });
            self.schedule(peer, now);
        }
    }

    /// Forgets a session, and returns how far its peer had consumed.
    pub fn remove(&mut self, peer: Peer) -> Option<SequenceNumber> {
        self.openings.remove(&peer);
        let consumed = self.consumed(peer)?;
        self.open_sessions[W::carrier(&self.sessions[peer].take()?.address)] -= 1;
        self.scheduled.retain(|&scheduled| scheduled != peer);
        Some(consumed)
    }

    /// Returns how many bytes the sessions hold on the heap.
    pub fn memory(&self) -> usize {
        let sessions = self.sessions.iter().flatten();
        sessions
            .map(|session| size_of_val(&**session) + session.sender.memory() + session.receiver.memory())
            .sum()
    }
}
