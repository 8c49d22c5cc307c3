//! The sending half of a session: cuts the stream into datagrams, and resends what acknowledgements show to be lost.
//!
//! No datagram is resent on a timer. A timeout sends an empty probe, whose acknowledgement says what is missing; so a peer
//! that is merely busy gets no duplicates, and its sender's window does not collapse.

mod acknowledge;
mod by_circuit;
mod transmit;

use std::collections::VecDeque;
use std::num::NonZeroU32;

use crate::settings::Shortcut;

use super::backlog::Backlog;
use super::circuit::Circuit;
use super::grants::Grant;
use super::link::{Links, Newest};
use super::packet;
use super::path_mtu::PathMtu;
use super::reordering::Reordering;
use super::{MAX_BURST, MAX_BURST_BYTES, MICROSECOND, MILLISECOND, NEVER, Time};
pub(super) use acknowledge::Surroundings;
pub(super) use transmit::{Outlet, Way};

/// No more of the stream is unacknowledged at once. This fills 3 Gbit/s at a round trip of 20 ms.
pub(super) const MAX_WINDOW: usize = 8 << 20;
/// On a short link the limit is this, which fills 100 Gbit/s at 80 µs and stays in the processor's cache.
const NEAR_WINDOW: usize = 1 << 20;
/// No more datagrams are unacknowledged at once, which keeps serials unambiguous.
pub(super) const MAX_SEGMENTS: usize = 8192;
/// A receive buffer need hold only what arrives in this time. On a longer link the rest of a window is on its way.
const BUFFERED_TIME: Time = 500 * MICROSECOND;
/// The backlog always has this much room, which is two records of the second length.
const LEAST_BACKLOG: usize = 40 << 10;
pub(super) const ASSURED_PART: usize = 16 << 10;
const IDLE_RESTART: Time = 20 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    InFlight,
    /// It is in flight again, so its arrival may be that of an earlier copy.
    Resent,
    /// A circuit has taken it, so it is in no link's window.
    InCircuit,
    Lost,
    /// Its circuit has ended, though that may yet deliver it.
    LostWithCircuit,
    Arrived,
}

/// The part of the stream that one datagram has carried.
#[derive(Clone, Copy, Debug)]
struct Segment {
    position: u64,
    sent_at: Time,
    serial: u32,
    len: u16,
    fate: Fate,
    link: u8,
}

impl Segment {
    fn end(&self) -> u64 {
        self.position + u64::from(self.len)
    }

    fn is_lost(&self) -> bool {
        matches!(self.fate, Fate::Lost | Fate::LostWithCircuit)
    }

    fn is_in_flight(&self) -> bool {
        matches!(self.fate, Fate::InFlight | Fate::Resent)
    }
}

/// The sending half of a session. The session appends to [`Self::backlog`] as far as [`Self::room`] allows, and passes
/// each arriving header to [`Self::acknowledge`]. It calls [`Self::transmit`] after either, and when that says so.
#[derive(Debug)]
pub(super) struct Sender {
    pub backlog: Backlog,
    /// They reach from the backlog's start to `next`, without gaps.
    segments: VecDeque<Segment>,
    /// The first byte never sent.
    pub next: u64,
    /// Someone waits for the acknowledgement of the bytes up to here.
    pub awaited: u64,
    pub links: Links,
    pub mtu: PathMtu,
    reordering: Reordering,
    /// It is there once the session has had bulk data that a circuit might take.
    pub circuit: Option<Box<Circuit>>,
    last_sent: Time,
    probe_at: Time,
    /// This is the first of the probes that have had no answer.
    probe: Option<Newest>,
    /// Datagrams leave the host at this speed. It is `None` if their delay is not to be heeded.
    pub megabits: Option<NonZeroU32>,
    /// The peer is taken to hold an acknowledgement back for this long.
    pub ack_delay: u32,
    grant: Grant,
    /// How many bytes have been sent since an acknowledgement was last asked for.
    unprompted: u32,
    /// How many datagrams have been resent over the whole session.
    pub resent: u32,
    /// The last serial sent. Its low half goes on the wire.
    serial: u32,
    /// How many segments wait to be resent.
    lost: u16,
    /// The peer's counts, as it has last reported them.
    marks: u8,
    duplicates: u8,
    /// How many probes in a row have had no answer.
    unanswered: u8,
    pub checked: bool,
    /// Only whole bursts may leave.
    pub is_corked: bool,
    /// No datagram leaves by a side port.
    pub keeps_to_main_port: bool,
    pub circuit_use: Shortcut,
}

impl Sender {
    pub(super) fn new(first: u64, mtu: usize, grant: Grant, checked: bool) -> Self {
        Self {
            backlog: Backlog::new(first),
            segments: VecDeque::new(),
            next: first,
            awaited: first,
            links: Links::default(),
            mtu: PathMtu::new(mtu),
            reordering: Reordering::default(),
            circuit: None,
            last_sent: 0,
            probe_at: NEVER,
            probe: None,
            megabits: None,
            ack_delay: 0,
            grant: grant.after_pause(),
            unprompted: 0,
            resent: 0,
            serial: 0,
            lost: 0,
            marks: 0,
            duplicates: 0,
            unanswered: 0,
            checked,
            is_corked: false,
            keeps_to_main_port: false,
            circuit_use: Shortcut::Off,
        }
    }

    /// Forgets what was learnt of the old route, and asks what has arrived by it.
    pub(super) fn change_route(&mut self, now: Time, mtu: usize, links: usize) {
        self.give_circuit_up();
        self.mtu = PathMtu::new(mtu);
        self.links = Links::new(links);
        self.links.first.port_changed_at = now;
        for segment in &mut self.segments {
            segment.link = 0;
            self.links.first.in_flight += if segment.is_in_flight() { segment.len.into() } else { 0 };
        }
        self.unanswered = 0;
        self.probe_at = now;
    }

    /// Sets the length of the next datagrams. `long_mtu` is asked only if there is more to send than fills one.
    #[inline]
    pub(super) fn choose_mtu(&mut self, long_mtu: impl FnOnce(&[u8]) -> usize) {
        self.mtu.of_wire = self.mtu.of_route;
        if self.lost > 0 || (self.backlog.end - self.next) as usize > self.segment_len() {
            self.mtu.of_wire = self.mtu.of_wire.max(long_mtu(self.backlog.run(self.backlog.start, 1)) as u16);
        }
    }

    /// Returns how many bytes of the stream go in a full datagram.
    #[inline]
    pub(super) fn segment_len(&self) -> usize {
        self.mtu.get() - packet::overhead(self.checked)
    }

    /// Returns how many bytes of the stream one call of the wire can take.
    pub(super) fn burst_len(&self) -> usize {
        self.segment_len() * MAX_BURST.min(MAX_BURST_BYTES / self.mtu.get())
    }

    /// Returns by how much a long link multiplies the limits that suit a short one.
    #[inline]
    fn stretch(&self) -> usize {
        (self.links.first.round_trip.base() / BUFFERED_TIME).max(1) as usize
    }

    #[inline]
    fn window_limit(&self) -> usize {
        (NEAR_WINDOW * self.stretch() * self.links.len()).min(MAX_WINDOW)
    }

    /// Returns how much a link may have in flight.
    #[inline]
    fn allowance(&self, link: u8) -> usize {
        let granted = self.grant.bytes().saturating_mul(self.stretch());
        let share = if self.links.len() == 1 { granted } else { granted / self.links.len() };
        self.links[link].congestion.window().min(share).max(2 * self.segment_len())
    }

    /// Returns how much the backlog can take now.
    #[inline]
    pub(super) fn room(&self) -> usize {
        if self.uses_circuit() {
            return NEAR_WINDOW.saturating_sub(self.backlog.len());
        }
        let allowed: usize = (0..self.links.len() as u8).map(|link| self.allowance(link)).sum();
        (2 * allowed).clamp(LEAST_BACKLOG, self.window_limit()).saturating_sub(self.backlog.len())
    }

    /// Whether there is a datagram that waits only for the wire or for an acknowledgement.
    pub(super) fn has_waiting(&self) -> bool {
        self.lost > 0 || self.next < self.backlog.end
    }

    /// Asks for a sign of life at `due`, unless a probe is waiting already.
    pub(super) fn probe(&mut self, due: Time) {
        if self.probe_at == NEVER {
            self.probe_at = due;
        }
    }

    /// Whether a datagram with this position may still be on its way. There are too few of those to guess one.
    pub(super) fn is_outstanding(&self, position: packet::Position) -> bool {
        (self.backlog.start..=self.next).contains(&position.near(self.next))
    }

    /// Gives memory back, if the session has been idle.
    pub(super) fn trim(&mut self, now: Time) {
        if now.saturating_sub(self.last_sent) >= 10 * IDLE_RESTART {
            self.backlog.trim();
            self.segments.shrink_to_fit();
        }
    }

    pub(super) fn memory(&self) -> usize {
        self.backlog.memory()
            + self.segments.capacity() * size_of::<Segment>()
            + self.links.memory()
            + self.circuit.as_deref().map_or(0, size_of_val)
    }
}
