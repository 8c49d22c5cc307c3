//! The sending half of a session: cuts the stream into datagrams, and resends what acknowledgements show to be lost.
//!
//! Nothing is resent on a timer. A timeout sends an empty probe, whose acknowledgement says what is missing; so a peer
//! that is merely busy gets no duplicates, and its sender's window does not collapse.

use std::collections::VecDeque;

use arrayvec::ArrayVec;

use super::backlog::Backlog;
use super::congestion::{CongestionWindow, MAX_WINDOW, RoundTrip};
use super::grants::Grant;
use super::packet::{self, Header, PARTIAL, Packet, Position, SAFE_MTU, URGENT};
use super::{MAX_BURST, MAX_BURST_BYTES, MILLISECOND, NEVER, Time};

/// A datagram is lost once one sent this much later has arrived.
const REORDERING: i16 = 3;
/// No more datagrams are unacknowledged at once, which keeps serials unambiguous.
pub(super) const MAX_SEGMENTS: usize = 4096;
/// The backlog always has this much room, which is two of the largest records.
const LEAST_BACKLOG: usize = 40 << 10;
const IDLE_RESTART: Time = 20 * MILLISECOND;
/// So many rounds in which large datagrams were lost and none arrived show a hop with a smaller MTU.
const BLACK_HOLE_ROUNDS: u8 = 10;
/// How long until the full MTU is tried again, which also waits for a pause.
const BLACK_HOLE_TIME: Time = 60_000 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    InFlight,
    Lost,
    Arrived,
}

/// The part of the stream that one datagram has carried.
#[derive(Clone, Copy, Debug)]
struct Segment {
    position: u64,
    sent_at: Time,
    len: u16,
    serial: u16,
    fate: Fate,
}

impl Segment {
    fn end(&self) -> u64 {
        self.position + u64::from(self.len)
    }
}

/// The sending half of a session. The session appends to [`Self::backlog`] as far as [`Self::room`] allows, and passes
/// each arriving header to [`Self::acknowledge`]. It calls [`Self::transmit`] after either, and at [`Self::deadline`].
#[derive(Debug)]
pub(super) struct Sender {
    pub backlog: Backlog,
    /// They reach from the backlog's start to `next`, without gaps.
    segments: VecDeque<Segment>,
    /// The first byte never sent.
    pub next: u64,
    /// Someone waits for the acknowledgement of the bytes up to here.
    pub awaited: u64,
    /// Losses before this position have shrunk the window already.
    recovery: u64,
    window: CongestionWindow,
    pub round_trip: RoundTrip,
    last_sent: Time,
    probe_at: Time,
    /// Datagrams stay small until this time. It is 0 if they are not.
    shrunk_until: Time,
    grant: Grant,
    in_flight: u32,
    /// How many bytes have been sent since an acknowledgement was last asked for.
    unprompted: u32,
    /// How many datagrams have been resent over the whole session.
    pub resent: u32,
    /// How many segments wait to be resent.
    lost: u16,
    /// The route takes datagrams of this length.
    route_mtu: u16,
    /// Datagrams have this length for now, which may be more.
    mtu: u16,
    /// The last serial sent.
    serial: u16,
    /// The highest serial that the peer has received.
    echoed: u16,
    /// How many probes in a row have had no answer.
    unanswered: u8,
    /// It counts towards [`BLACK_HOLE_ROUNDS`].
    large_losses: u8,
    pub checked: bool,
    /// Only whole bursts may leave.
    pub is_corked: bool,
}

/// What a call of [`Sender::transmit`] did.
#[derive(Debug, Default)]
pub(super) struct Output {
    pub packets: usize,
    pub resent: usize,
    /// The wire refused some.
    pub blocked: bool,
}

impl Sender {
    pub(super) fn new(first: u64, mtu: usize, grant: Grant, checked: bool) -> Self {
        Self {
            backlog: Backlog::new(first),
            segments: VecDeque::new(),
            next: first,
            awaited: first,
            recovery: first,
            window: CongestionWindow::default(),
            round_trip: RoundTrip::default(),
            last_sent: 0,
            probe_at: NEVER,
            shrunk_until: 0,
            grant: grant.after_pause(),
            in_flight: 0,
            unprompted: 0,
            resent: 0,
            lost: 0,
            route_mtu: mtu as u16,
            mtu: mtu as u16,
            serial: 0,
            echoed: 0,
            unanswered: 0,
            large_losses: 0,
            checked,
            is_corked: false,
        }
    }

    /// Forgets what was learnt of the old route, and asks what has arrived by it.
    pub(super) fn change_route(&mut self, now: Time, mtu: usize) {
        self.route_mtu = mtu as u16;
        self.mtu = self.route_mtu;
        self.window = CongestionWindow::default();
        self.recovery = self.next;
        self.shrunk_until = 0;
        self.large_losses = 0;
        self.unanswered = 0;
        self.probe_at = now;
    }

    /// Sets the length of the next datagrams. `long_mtu` is asked only if there is more to send than fills one.
    #[inline]
    pub(super) fn choose_mtu(&mut self, long_mtu: impl FnOnce(&[u8]) -> usize) {
        self.mtu = self.route_mtu;
        if self.lost > 0 || (self.backlog.end - self.next) as usize > self.segment_len() {
            self.mtu = self.mtu.max(long_mtu(self.backlog.run(self.backlog.start, 1)) as u16);
        }
    }

    /// Returns how many bytes of the stream go in a full datagram.
    pub(super) fn segment_len(&self) -> usize {
        let mtu = if self.is_shrunk() { SAFE_MTU.min(self.mtu.into()) } else { self.mtu.into() };
        mtu - packet::overhead(self.checked)
    }

    /// Returns how many bytes of the stream one call of the wire can take.
    pub(super) fn burst_len(&self) -> usize {
        let full = self.segment_len();
        full * MAX_BURST.min(MAX_BURST_BYTES / (full + packet::overhead(self.checked)))
    }

    pub(super) fn is_shrunk(&self) -> bool {
        self.shrunk_until != 0
    }

    fn allowance(&self) -> usize {
        self.window.bytes().min(self.grant.bytes()).max(2 * self.segment_len())
    }

    /// Returns how much the backlog can take now.
    pub(super) fn room(&self) -> usize {
        (2 * self.allowance()).clamp(LEAST_BACKLOG, MAX_WINDOW).saturating_sub(self.backlog.len())
    }

    /// Returns when [`Self::transmit`] is next due, if nothing arrives.
    pub(super) fn deadline(&self) -> Time {
        self.probe_at
    }

    /// Asks for a sign of life at `due`, unless a probe is waiting already.
    pub(super) fn probe(&mut self, due: Time) {
        if self.probe_at == NEVER {
            self.probe_at = due;
        }
    }

    /// Takes in a packet's view of our stream. `ranges` is given for an `Ack`, the only kind that reports gaps. Returns
    /// false if the packet cannot belong to this session.
    pub(super) fn acknowledge(&mut self, now: Time, header: &Header, ranges: Option<&[u8]>) -> bool {
        let acknowledged = header.acknowledged.near(self.next);
        let echo = header.echo.get();
        if acknowledged > self.next || self.next - acknowledged > u64::from(u32::MAX) {
            return false;
        }
        if acknowledged < self.backlog.start || (self.serial.wrapping_sub(echo) as i16) < 0 {
            return true;
        }
        self.grant = Grant::of(header);
        let is_news = std::mem::replace(&mut self.echoed, echo) != echo;
        let was_limited = 2 * self.in_flight as usize >= self.window.bytes();
        let progress = (acknowledged - std::mem::replace(&mut self.backlog.start, acknowledged)) as usize;
        while self.segments.front().is_some_and(|first| first.end() <= acknowledged) {
            self.arrive(0, now);
            self.segments.pop_front();
        }
        if let Some(first) = self.segments.front_mut().filter(|first| first.position < acknowledged) {
            // A larger, earlier copy has arrived after all.
            let cut = (acknowledged - first.position) as u16;
            first.position = acknowledged;
            first.len -= cut;
            self.in_flight -= if first.fate == Fate::InFlight { cut.into() } else { 0 };
        }
        if was_limited && acknowledged > self.recovery {
            self.window.grow(progress, self.segment_len());
        }
        if progress > 0 && self.grant.counts_slots() && self.next < self.backlog.end {
            // Waiting for a slow receiver is no pause, or each of its grants would be cut to the idle window.
            self.last_sent = now;
        }
        if let Some(ranges) = ranges {
            self.find_losses(now, header, ranges);
        }
        if progress > 0 || (is_news && ranges.is_some()) {
            self.unanswered = 0;
            self.probe_at =
                if self.segments.is_empty() { NEVER } else { now + self.round_trip.probe_interval(0, 0) };
        }
        true
    }

    fn arrive(&mut self, index: usize, now: Time) {
        let segment = self.segments[index];
        match std::mem::replace(&mut self.segments[index].fate, Fate::Arrived) {
            Fate::InFlight => self.in_flight -= u32::from(segment.len),
            Fate::Lost => self.lost -= 1,
            Fate::Arrived => return,
        }
        if segment.serial == self.echoed {
            self.round_trip.sample(now.saturating_sub(segment.sent_at));
        }
        if self.is_large(&segment) {
            self.large_losses = 0;
        }
    }

    fn is_large(&self, segment: &Segment) -> bool {
        usize::from(segment.len) + packet::overhead(self.checked) > SAFE_MTU
    }

    fn find_losses(&mut self, now: Time, header: &Header, ranges: &[u8]) {
        let is_complete = header.flags & PARTIAL == 0;
        let mut ranges = packet::decode_ranges(self.backlog.start, ranges).peekable();
        let overdue = now.saturating_sub(self.round_trip.smoothed * 5 / 4);
        let mut any_new = false;
        let mut any_large = false;
        for index in 0..self.segments.len() {
            let segment = self.segments[index];
            while ranges.next_if(|range| range.end < segment.end()).is_some() {}
            let overtaken_by = self.echoed.wrapping_sub(segment.serial) as i16;
            match ranges.peek() {
                Some(range) if range.start <= segment.position => self.arrive(index, now),
                None if !is_complete => break,
                // An old segment is lost whatever its serial says, which may have wrapped during a long silence.
                _ if segment.fate == Fate::InFlight
                    && (overtaken_by >= REORDERING
                        || segment.sent_at <= overdue
                            && (overtaken_by > 0 || self.echoed == self.serial)) =>
                {
                    self.segments[index].fate = Fate::Lost;
                    self.in_flight -= u32::from(segment.len);
                    self.lost += 1;
                    any_new |= segment.position >= self.recovery;
                    // Only the first counts, so that one burst of loss is one round.
                    any_large |= index == 0 && self.is_large(&segment);
                }
                _ => {}
            }
        }
        if any_new {
            self.recovery = self.next;
            self.window.shrink(self.segment_len());
        }
        self.large_losses += u8::from(any_large);
        if self.large_losses >= BLACK_HOLE_ROUNDS {
            self.large_losses = 0;
            self.shrunk_until = now + BLACK_HOLE_TIME;
        }
    }

    /// Sends what is lost, what is new and a probe if one is due, as far as the windows allow. `emit` takes
    /// packets that are equally long but for the last, and returns false if it has no room for them.
    pub(super) fn transmit(
        &mut self,
        now: Time,
        header: Header,
        emit: &mut impl FnMut(&[Packet<'_>]) -> bool,
    ) -> Output {
        let mut output = Output::default();
        if self.segments.is_empty() && now.saturating_sub(self.last_sent) >= IDLE_RESTART {
            self.window.restart();
            self.grant = self.grant.after_pause();
            if now >= self.shrunk_until {
                self.shrunk_until = 0;
            }
        }
        if self.lost > 0 {
            self.resend(now, header, emit, &mut output);
            self.resent = self.resent.saturating_add(output.resent as u32);
        }
        while !output.blocked && self.send_burst(now, header, emit, &mut output) {}
        if output.packets > 0 {
            self.last_sent = now;
            // A running timer stands, so that steady sending cannot put it off.
            self.probe_at = self.probe_at.min(now + self.round_trip.probe_interval(self.unanswered, now));
        }
        if now >= self.probe_at {
            self.serial = self.serial.wrapping_add(1);
            let mut header =
                Header { position: Position::of(self.next), serial: self.serial.into(), ..header };
            header.flags |= URGENT;
            output.packets += usize::from(emit(&[Packet::new(header, &[], self.checked)]));
            // Each takes a slot from the data of others while the receiver is away, so there they back off twice as fast.
            let is_costly = self.grant.counts_slots() && self.unanswered > 0;
            self.unanswered = self.unanswered.saturating_add(1 + u8::from(is_costly));
            // With nothing to deliver, whoever asked for the probe asks again.
            let interval = self.round_trip.probe_interval(self.unanswered, now ^ header.from.get());
            self.probe_at = if self.segments.is_empty() { NEVER } else { now + interval };
        }
        output
    }

    fn resend(
        &mut self,
        now: Time,
        mut header: Header,
        emit: &mut impl FnMut(&[Packet<'_>]) -> bool,
        output: &mut Output,
    ) {
        header.flags |= URGENT;
        let mut index = 0;
        // The first goes whatever is in flight: everything behind it waits for it.
        while self.lost > 0 && (output.resent == 0 || (self.in_flight as usize) < self.allowance()) {
            index += self.segments.range(index..).take_while(|segment| segment.fate != Fate::Lost).count();
            let segment = self.segments[index];
            let serial = self.serial.wrapping_add(1);
            let body = self.backlog.run(segment.position, self.segment_len().min(segment.len.into()));
            let header = Header { position: Position::of(segment.position), serial: serial.into(), ..header };
            if !emit(&[Packet::new(header, body, self.checked)]) {
                output.blocked = true;
                return;
            }
            let len = body.len() as u16;
            self.segments[index] = Segment { len, serial, sent_at: now, fate: Fate::InFlight, ..segment };
            if len < segment.len {
                let rest = Segment {
                    position: segment.position + u64::from(len),
                    len: segment.len - len,
                    ..segment
                };
                self.segments.insert(index + 1, rest);
            } else {
                self.lost -= 1;
            }
            self.serial = serial;
            self.in_flight += u32::from(len);
            output.packets += 1;
            output.resent += 1;
        }
    }

    /// Returns false if there was nothing to send.
    fn send_burst(
        &mut self,
        now: Time,
        header: Header,
        emit: &mut impl FnMut(&[Packet<'_>]) -> bool,
        output: &mut Output,
    ) -> bool {
        let full = self.segment_len();
        let allowance = self.allowance();
        let waiting = (self.backlog.end - self.next) as usize;
        let room = allowance.saturating_sub(self.in_flight as usize);
        let most_segments = self.grant.datagrams().min(MAX_SEGMENTS);
        let most = self.burst_len().min(full * most_segments.saturating_sub(self.segments.len()));
        // Only whole datagrams go, unless the rest fits: a window is not worth filling with scraps.
        let len = if waiting <= room { waiting } else { room / full * full }.min(most);
        if len == 0 || self.is_corked && waiting < most {
            return false;
        }
        let bytes = self.backlog.run(self.next, len);
        let end = self.next + bytes.len() as u64;
        let in_flight = self.in_flight as usize + bytes.len();
        // After a last burst a reply is likely, which acknowledges for free. A first may have only a tail to follow.
        let is_in_stream = self.in_flight > 0 && (self.is_corked || end < self.backlog.end);
        let period = allowance / if is_in_stream { 4 } else { 2 };
        let mut packets = ArrayVec::<Packet<'_>, MAX_BURST>::new();
        packets.extend(bytes.chunks(full).map(|body| Packet::draft(header, body, self.checked)));
        let reaches =
            |count: usize| self.segments.len() < count && count <= self.segments.len() + packets.len();
        let is_urgent = (self.next < self.awaited && self.awaited <= end)
            || in_flight + full > allowance
            || (self.unprompted as usize + bytes.len()).min(in_flight) >= period
            || reaches(most_segments / 2)
            || reaches(most_segments);
        let last = packets.len() - 1;
        for (index, packet) in packets.iter_mut().enumerate() {
            packet.seal(|header| {
                header.position = Position::of(self.next + (index * full) as u64);
                header.serial = self.serial.wrapping_add(1 + index as u16).into();
                header.flags |= if is_urgent && index == last { URGENT } else { 0 };
            });
        }
        if !emit(&packets) {
            output.blocked = true;
            return false;
        }
        let first = self.next;
        let serial = self.serial;
        self.segments.extend(packets.iter().enumerate().map(|(index, packet)| Segment {
            position: first + (index * full) as u64,
            sent_at: now,
            len: packet.body.len() as u16,
            serial: serial.wrapping_add(1 + index as u16),
            fate: Fate::InFlight,
        }));
        self.next = end;
        self.serial = serial.wrapping_add(packets.len() as u16);
        self.unprompted = if is_urgent { 0 } else { self.unprompted.saturating_add(bytes.len() as u32) };
        self.in_flight = in_flight as u32;
        output.packets += packets.len();
        true
    }

    /// Gives memory back, if the session has been idle.
    pub(super) fn trim(&mut self, now: Time) {
        if now.saturating_sub(self.last_sent) >= 10 * IDLE_RESTART {
            self.backlog.trim();
            self.segments.shrink_to_fit();
        }
    }

    pub(super) fn memory(&self) -> usize {
        self.backlog.memory() + self.segments.capacity() * size_of::<Segment>()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::super::packet::Kind;
    use super::*;

    #[test]
    fn a_slow_receivers_grant_is_used_whole() {
        let granting = Header { window: 8.into(), idle_window: 1, ..Header::new(Kind::Data, 1, 2) };
        let mut sender = Sender::new(0, 1024, Grant::of(&granting), false);
        sender.backlog.reserve(20_000, None);
        sender.backlog.append(vec![0; 20_000][..].into());
        assert_eq!(sender.transmit(0, granting, &mut |_| true).packets, 1);
        let answer = Header { acknowledged: Position::of(sender.next), echo: 1.into(), ..granting };
        assert!(sender.acknowledge(2 * IDLE_RESTART, &answer, None));
        assert_eq!(sender.transmit(2 * IDLE_RESTART, granting, &mut |_| true).packets, 8);
    }
}
