//! Reliable, ordered frames over unreliable datagrams. `docs/protocol.md` describes the protocol.
//!
//! [`Engine`] does no I/O and reads no clock: datagrams and the time come in as arguments, and datagrams leave through
//! a [`Wire`]. Its owner calls [`Engine::receive`] for each arrival, [`Engine::advance`] on every poll and at
//! [`Engine::deadline`], and [`Engine::tick`] about ten times a second.
#![forbid(unsafe_code)]

mod backlog;
mod config;
mod congestion;
mod grants;
mod handshake;
mod incoming;
pub mod packet;
mod receiver;
mod records;
mod sender;
mod session;
mod snapshot;
mod wire;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::error::Fault;
use crate::sys::span::Span;

use super::directory::Directory;
use super::frame::{FOLLOWED, Peer, SequenceNumber};
use super::name::EndpointId;
use super::stats::Carried;
pub use config::Config;
use grants::Grants;
use handshake::Opening;
pub use incoming::vanished_from;
use packet::{Header, Kind, Packet};
use session::Session;
pub use wire::{ByCarrier, Carrier, MAX_BURST, MAX_BURST_BYTES, News, Wire};

/// Nanoseconds since some start.
pub type Time = u64;
pub const MICROSECOND: Time = 1000;
pub const MILLISECOND: Time = 1000 * MICROSECOND;
pub const NEVER: Time = Time::MAX;

/// How long an acknowledgement waits for a data packet to carry it.
const ACK_DELAY: Time = 50 * MICROSECOND;
/// Sends to one peer between two polls that leave at once. Later ones share datagrams.
const PROMPT_SENDS: u8 = 2;
/// Goodbyes end with an answer, or after this many, which take two seconds at most.
const GOODBYES: u8 = 16;
const MAX_GOODBYE_INTERVAL: Time = 250 * MILLISECOND;

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub carried: Carried,
    pub resent_packets: u64,
    /// Stray, stale, malformed or corrupt.
    pub dropped_packets: u64,
    pub corrupt_packets: u64,
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { carried, resent_packets: resent, dropped_packets: dropped, corrupt_packets: corrupt } =
            self;
        write!(f, "{carried} resent_packets={resent} dropped_packets={dropped} corrupt_packets={corrupt}")
    }
}

pub struct Engine<W: Wire> {
    sessions: Vec<Option<Box<Session<W::Address>>>>,
    open_sessions: ByCarrier<usize>,
    /// Ordered, so that a seed replays exactly.
    openings: BTreeMap<Peer, Opening<W::Address>>,
    /// The sessions with something to send or a timer running.
    listed: Vec<Peer>,
    deadline: Time,
    polls: u32,
    grants: Grants,
    /// Some peer sends by another carrier than it is sent to by.
    has_crossed_carriers: bool,
    closing: bool,
    warned_of_mismatch: bool,
    warned_of_mtu: bool,
    random: fastrand::Rng,
    pub config: Config,
    pub counts: ByCarrier<Counts>,
}

static_assertions::const_assert!(size_of::<Session<std::net::SocketAddr>>() <= 384);

impl<W: Wire> Engine<W> {
    pub fn new(config: Config, seed: u64) -> Self {
        Self {
            sessions: Vec::new(),
            open_sessions: ByCarrier::default(),
            openings: BTreeMap::new(),
            listed: Vec::new(),
            deadline: NEVER,
            polls: 0,
            grants: Grants::default(),
            has_crossed_carriers: false,
            closing: false,
            warned_of_mismatch: false,
            warned_of_mtu: false,
            random: fastrand::Rng::with_seed(seed),
            config,
            counts: ByCarrier::default(),
        }
    }

    /// For the token of a query.
    pub fn draw(&mut self) -> u64 {
        self.random.u64(..)
    }

    fn id(&self) -> EndpointId {
        self.config.introduction.name.id()
    }

    fn templates(&self) -> ByCarrier<Header> {
        let header = Header::new(Kind::Data, self.id(), 0);
        ByCarrier(
            self.config
                .receive_capacity
                .0
                .map(|capacity| Header { window: self.grants.window(capacity).into(), ..header }),
        )
    }

    fn session(&self, peer: Peer) -> Option<&Session<W::Address>> {
        self.sessions.get(peer)?.as_deref()
    }

    fn session_mut(&mut self, peer: Peer) -> Option<&mut Session<W::Address>> {
        self.sessions.get_mut(peer)?.as_deref_mut()
    }

    #[inline(always)]
    pub fn has_peers(&self) -> bool {
        self.has_open_sessions() || !self.openings.is_empty()
    }

    /// Whether a datagram is to be expected by `carrier`, other than a first hello.
    #[inline(always)]
    pub fn uses(&self, carrier: Carrier) -> bool {
        self.open_sessions[carrier] > 0 || self.has_crossed_carriers || !self.openings.is_empty()
    }

    #[inline]
    pub fn address(&self, peer: Peer) -> Option<W::Address> {
        self.session(peer).map(|session| session.address)
    }

    /// When [`Self::advance`] is next due.
    pub fn deadline(&self) -> Time {
        self.deadline
    }

    fn enlist(&mut self, peer: Peer, due: Time) {
        if self.session_mut(peer).is_some_and(|session| !std::mem::replace(&mut session.listed, true)) {
            self.listed.push(peer);
        }
        self.deadline = self.deadline.min(due);
    }

    /// Queues a whole frame, for [`Self::settle`] or the next poll to send. False if there is no room yet.
    pub fn push(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> bool {
        self.push_record(peer, kind, words, payload, false)
    }

    /// Queues part of `payload`, and returns how much. A frame without words may arrive in several pieces.
    pub fn push_part(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> Option<usize> {
        let divisible = words.is_empty() && !payload.is_empty();
        // An undivided record is copied once more if datagrams cut it, so it is kept short.
        let most = if divisible { self.session(peer)?.rest_of_burst().min(records::MAX_LEN) } else { 1024 };
        let part = payload.take(most);
        self.push_record(peer, kind, words, part, divisible).then_some(part.len())
    }

    #[inline]
    fn push_record(
        &mut self,
        peer: Peer,
        kind: u16,
        words: &[u64],
        payload: Span<'_>,
        divisible: bool,
    ) -> bool {
        let Some(session) = self.sessions.get_mut(peer).and_then(Option::as_deref_mut) else { return false };
        let pushed = session.push(kind, words, payload, divisible);
        if pushed {
            self.counts[W::carrier(&session.address)].carried.sent.count(kind, payload.len());
        }
        pushed
    }

    /// After pushing an operation of this `kind`: whether to [`Self::flush`] now. If not, it leaves in a whole
    /// burst or at the next poll.
    pub fn settle(&mut self, peer: Peer, kind: u16) -> bool {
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
            self.enlist(peer, 0);
        }
        leaves
    }

    /// The application has paused between sends, so the next may be its last for a while.
    pub fn note_pause(&mut self) {
        self.polls = self.polls.wrapping_add(1);
    }

    pub fn has_unsent(&self, peer: Peer) -> bool {
        self.session(peer).is_some_and(|session| session.unsent() > 0)
    }

    /// Whether `peer` has enough queued for a full burst.
    pub fn has_burst(&self, peer: Peer) -> bool {
        self.session(peer).is_some_and(|session| session.unsent() >= session.sender.burst_len())
    }

    /// As [`Self::flush`] while more is being pushed: what is left over after whole bursts waits for that.
    pub fn flush_bursts(&mut self, wire: &mut W, now: Time, peer: Peer) {
        let was_corked = self.set_corked(peer, true);
        self.flush(wire, now, peer);
        self.set_corked(peer, was_corked);
    }

    /// Until [`Self::resume_run`], polls are not the end of a run of sends to `peer`.
    pub fn suspend_run(&mut self, peer: Peer) {
        self.set_corked(peer, true);
    }

    pub fn resume_run(&mut self, peer: Peer) {
        let polls = self.polls;
        if let Some(session) = self.session_mut(peer) {
            (session.sender.is_corked, session.poll) = (false, polls);
            self.enlist(peer, 0);
        }
    }

    fn set_corked(&mut self, peer: Peer, is_corked: bool) -> bool {
        self.session_mut(peer)
            .is_some_and(|session| std::mem::replace(&mut session.sender.is_corked, is_corked))
    }

    /// Sends what is queued for `peer`, as far as the windows allow.
    pub fn flush(&mut self, wire: &mut W, now: Time, peer: Peer) {
        let (templates, checked) = (self.templates(), self.config.checked);
        if let Some(session) = self.sessions.get_mut(peer).and_then(Option::as_deref_mut) {
            let carrier = W::carrier(&session.address);
            let due = session.transmit(wire, now, (templates[carrier], checked), &mut self.counts[carrier]);
            self.enlist(peer, due);
        }
    }

    /// Sends whatever is waiting or due.
    #[inline]
    pub fn advance(&mut self, wire: &mut W, now: Time, directory: &mut Directory) {
        self.polls = self.polls.wrapping_add(1);
        if now >= self.deadline {
            self.advance_due(wire, now, directory);
        }
    }

    fn advance_due(&mut self, wire: &mut W, now: Time, directory: &mut Directory) {
        let hellos =
            self.openings.iter().filter(|(_, opening)| now >= opening.hello_at).map(|(peer, _)| *peer);
        hellos.collect::<Vec<Peer>>().into_iter().for_each(|peer| self.say_hello(wire, now, peer, directory));
        self.deadline = self.openings.values().map(|opening| opening.hello_at).min().unwrap_or(NEVER);
        let (templates, checked) = (self.templates(), self.config.checked);
        self.listed.retain(|&peer| {
            let Some(session) = self.sessions[peer].as_deref_mut() else { return false };
            let carrier = W::carrier(&session.address);
            let template = templates[carrier];
            let mut due = session.transmit(wire, now, (template, checked), &mut self.counts[carrier]);
            if let Some((sent, at)) = session.parting {
                if now >= at && sent == GOODBYES {
                    directory.fail(peer, Fault::PeerClosed, "did not answer our goodbye");
                } else if now >= at {
                    wire.send(
                        session.address,
                        &[Packet::new(session.header(template.with_kind(Kind::Goodbye)), &[], checked)],
                    );
                    let interval =
                        session.sender.round_trip.probe_interval(sent, now).min(MAX_GOODBYE_INTERVAL);
                    session.parting = Some((sent + 1, now + interval));
                }
                due = due.min(session.parting.map_or(NEVER, |(_, at)| at));
            }
            self.deadline = self.deadline.min(due);
            session.listed = due != NEVER;
            session.listed
        });
    }

    pub fn sent(&self, peer: Peer) -> Option<SequenceNumber> {
        self.session(peer).map(|session| SequenceNumber(session.sender.backlog.end as u32))
    }

    pub fn consumed(&self, peer: Peer) -> Option<SequenceNumber> {
        self.session(peer).map(|session| SequenceNumber(session.sender.backlog.start as u32))
    }

    /// The peers that have not acknowledged all that was queued for them.
    pub fn unflushed(&self) -> impl Iterator<Item = Peer> {
        self.listed
            .iter()
            .copied()
            .filter(|&peer| self.session(peer).is_some_and(|session| !session.is_flushed()))
    }

    /// Asks `peer` for a sign of life if none has come for `patience`, and returns how long it has owed one.
    pub fn probe(&mut self, now: Time, peer: Peer, patience: Duration) -> Option<Duration> {
        if let Some(opening) = self.openings.get(&peer) {
            return Some(opening.waited);
        }
        let session = self.session_mut(peer)?;
        let silence = session.silence;
        if u128::from(session.idle_milliseconds) >= patience.as_millis() {
            session.sender.probe(now);
            self.enlist(peer, now);
        }
        Some(silence)
    }

    /// `elapsed` leaves out time in which this process did not run, and so could not have heard an answer.
    pub fn tick(&mut self, now: Time, elapsed: Duration, directory: &mut Directory) {
        self.check_openings(elapsed, directory);
        for session in self.sessions.iter_mut().flatten() {
            if session.idle_milliseconds > 0 {
                session.receiver.trim();
            }
            session.idle_milliseconds = session.idle_milliseconds.saturating_add(elapsed.as_millis() as u32);
            session.silence += if session.expects_answer { elapsed } else { Duration::ZERO };
            session.sender.trim(now);
        }
    }

    /// Says goodbye to each peer that has acknowledged everything, or to all. A session falls once that is answered;
    /// the goodbye is repeated because it carries our last acknowledgement.
    pub fn part(&mut self, now: Time, all: bool) {
        self.closing = true;
        for peer in 0..self.sessions.len() {
            if let Some(session) = self
                .session_mut(peer)
                .filter(|session| session.parting.is_none() && (all || session.is_flushed()))
            {
                session.parting = Some((0, now));
                self.enlist(peer, now);
            }
        }
    }

    #[inline(always)]
    pub fn has_open_sessions(&self) -> bool {
        self.open_sessions.0 != [0; 2]
    }

    /// Forgets a peer, and returns how far it had consumed.
    pub fn remove(&mut self, peer: Peer) -> Option<SequenceNumber> {
        self.openings.remove(&peer);
        let consumed = self.consumed(peer)?;
        self.open_sessions[W::carrier(&self.sessions[peer].take()?.address)] -= 1;
        self.listed.retain(|&listed| listed != peer);
        Some(consumed)
    }

    /// What the sessions hold on the heap.
    pub fn memory(&self) -> usize {
        let sessions = self.sessions.iter().flatten();
        sessions
            .map(|session| size_of_val(&**session) + session.sender.memory() + session.receiver.memory())
            .sum()
    }
}
