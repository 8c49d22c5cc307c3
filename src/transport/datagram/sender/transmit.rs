//! Putting a sender's datagrams on the wire: first what is lost, then what is new, and a probe if one is due.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::super::congestion::TRIFLE;
use super::super::link::Newest;
use super::super::packet::{ASIDE, Header, Packet, Position, URGENT};
use super::super::{MAIN_PORT, MAX_BURST, MICROSECOND, NEVER, Sent, SourcePort, Time};
use super::{Fate, IDLE_RESTART, MAX_SEGMENTS, Segment, Sender};

/// Less than this is not spread over several links, since one would deliver it as soon.
const LEAST_STRIPED: usize = 32 << 10;
/// A call that takes longer has been interrupted.
const LONGEST_SEND: Time = 200 * MICROSECOND;
/// So many probes in a row follow the data. Later ones leave by the main port, where the answer "no such session" comes.
const PROBES_BY_DATA_PORT: u8 = 2;

/// Which link a datagram takes, and from which port.
#[derive(Clone, Copy, Debug)]
pub(in crate::transport::datagram) struct Way {
    pub link: u8,
    pub port: SourcePort,
}

impl Way {
    fn stated_in(self, header: Header) -> Header {
        Header { flags: header.flags | if self.port == MAIN_PORT { 0 } else { ASIDE }, ..header }
    }
}

/// Where a sender's datagrams go.
pub(in crate::transport::datagram) trait Outlet {
    /// Sends packets that are equally long but for the last.
    fn send(&mut self, way: Way, packets: &[Packet<'_>]) -> Sent;
    /// Returns false if there is no room.
    fn send_by_circuit(&mut self, header: &Header, body: &[u8]) -> bool;
    /// Returns the time, which sending moves on.
    fn now(&self) -> Time;
}

/// What a call of [`Sender::transmit`] did.
#[derive(Debug)]
pub(in crate::transport::datagram) struct Output {
    pub packets: usize,
    pub resent: usize,
    pub bytes_by_circuit: usize,
    /// It is due again then, if nothing arrives.
    pub due: Time,
}

impl Sender {
    pub(super) fn probe_interval(&self, jitter: u64) -> Time {
        // What has been asked for at once is not held back.
        let held = if self.unprompted > 0 && self.unanswered == 0 { self.ack_delay.into() } else { 0 };
        self.links.first.round_trip.probe_interval(self.unanswered, held, jitter)
    }

    /// Sends as far as the windows and the pace allow.
    #[inline]
    pub(in crate::transport::datagram) fn transmit(
        &mut self,
        header: Header,
        outlet: &mut impl Outlet,
    ) -> Output {
        let mut output = Output { packets: 0, resent: 0, bytes_by_circuit: 0, due: NEVER };
        let began = outlet.now();
        if self.has_waiting() {
            // On a long link, waiting for an answer is no pause.
            let pause = IDLE_RESTART + 8 * self.links.first.round_trip.base();
            if self.segments.is_empty() && began.saturating_sub(self.last_sent) >= pause {
                self.restart(began);
            }
            let mut index = 0;
            while self.lost > 0 && self.resend(&mut index, header, outlet, &mut output) {}
            self.resent = self.resent.saturating_add(output.resent as u32);
            while self.lost == 0
                && self.next < self.backlog.end
                && if self.takes_circuit() {
                    self.send_by_circuit(header, outlet, &mut output)
                } else {
                    self.send_burst(header, outlet, &mut output)
                }
            {}
        }
        let now = outlet.now();
        if output.packets > 0 {
            // A running timer stands, so that steady sending cannot put it off.
            self.probe_at = self.probe_at.min(now + self.probe_interval(now));
        }
        if began >= self.probe_at {
            self.send_probe(header, outlet, &mut output);
        }
        output.due = output.due.min(self.probe_at);
        output
    }

    #[cold]
    fn restart(&mut self, now: Time) {
        self.mtu.restart(now);
        let segment = self.segment_len();
        self.links.iter_mut().for_each(|link| link.congestion.restart(segment));
        self.grant = self.grant.after_pause();
    }

    fn send_probe(&mut self, header: Header, outlet: &mut impl Outlet, output: &mut Output) {
        let now = outlet.now();
        let follows_data = self.unanswered < PROBES_BY_DATA_PORT && !self.segments.is_empty();
        let way = Way { link: 0, port: if follows_data { self.links.first.port } else { MAIN_PORT } };
        self.serial = self.serial.wrapping_add(1);
        if self.unanswered == 0 {
            self.probe = Some(Newest { sent_at: now, serial: self.serial });
        }
        let mut header = Header {
            position: Position::of(self.next),
            serial: (self.serial as u16).into(),
            ..way.stated_in(header)
        };
        header.flags |= URGENT;
        output.packets +=
            usize::from(outlet.send(way, &[Packet::new(header, &[], self.checked)]) != Sent::NoRoom);
        // Each takes a slot from the data of others while the receiver is away, so there they back off twice as fast.
        let is_costly = self.grant.counts_slots() && self.unanswered > 0;
        self.unanswered = self.unanswered.saturating_add(1 + u8::from(is_costly));
        // With nothing to deliver, whoever asked for the probe asks again.
        let interval = self.probe_interval(now ^ header.from.get());
        self.probe_at = if self.segments.is_empty() { NEVER } else { now + interval };
    }

    /// Returns the link that has the most room for `len` more bytes.
    #[inline]
    fn choose_link(&self, now: Time, len: usize) -> u8 {
        if self.links.len() == 1 {
            return 0;
        }
        let is_striped = self.backlog.len() >= LEAST_STRIPED;
        let rank = |&number: &u8| {
            let link = &self.links[number];
            let must_wait =
                link.in_flight as usize + len > self.allowance(number) || now < link.congestion.paced_until();
            (link.is_in_doubt(), is_striped.then_some((must_wait, link.in_flight)))
        };
        (0..self.links.len() as u8).min_by_key(rank).unwrap_or(0)
    }

    /// Returns the way for `len` bytes on a link, unless they must wait for its pace.
    #[inline]
    fn way_by(&mut self, now: Time, number: u8, len: usize, output: &mut Output) -> Option<Way> {
        let link = &mut self.links[number];
        if link.in_flight as usize + len >= TRIFLE && link.congestion.holds_back(now) {
            output.due = link.congestion.paced_until();
            return None;
        }
        if !self.keeps_to_main_port {
            link.leave_congested_port(now);
        }
        Some(Way { link: number, port: link.port })
    }

    /// Takes what has come of sending `len` bytes during `call`. Returns true if they count as in flight.
    #[inline]
    fn account(&mut self, call: Range<Time>, way: Way, len: usize, sent: Sent, output: &mut Output) -> bool {
        let now = call.start;
        let segment = self.segment_len();
        let link = &mut self.links[way.link];
        let in_flight = link.in_flight as usize + len;
        match sent {
            Sent::NoRoom => output.due = now,
            // What does not fit an empty queue is left to be found lost, as on any link that drops all.
            Sent::Overflowed if in_flight > 2 * segment => {
                link.congestion.on_overflow(now, in_flight, &link.round_trip, segment);
                output.due = link.congestion.paced_until();
            }
            Sent::Overflowed | Sent::Taken => {
                link.peak = if link.in_flight == 0 { 0 } else { link.peak }.max(in_flight as u32);
                link.in_flight = in_flight as u32;
                link.send_time =
                    ((call.end - now).min(LONGEST_SEND) as u32).max(link.send_time - link.send_time / 8);
                if in_flight >= TRIFLE {
                    link.congestion.on_send(now, len, &link.round_trip, segment);
                }
                self.last_sent = now;
                return true;
            }
        }
        false
    }

    /// Resends the first lost segment from `index` on. Returns false if it must wait.
    fn resend(
        &mut self,
        index: &mut usize,
        header: Header,
        outlet: &mut impl Outlet,
        output: &mut Output,
    ) -> bool {
        let now = outlet.now();
        *index += self.segments.range(*index..).take_while(|segment| !segment.is_lost()).count();
        let segment = self.segments[*index];
        let len = self.backlog.run(segment.position, self.segment_len().min(segment.len.into())).len();
        let link = self.choose_link(now, len);
        // The first goes whatever is in flight: everything behind it waits for it.
        if output.resent > 0 && self.links[link].in_flight as usize >= self.allowance(link) {
            return false;
        }
        let Some(way) = self.way_by(now, link, len, output) else { return false };
        let serial = self.serial.wrapping_add(1);
        let mut header = Header {
            position: Position::of(segment.position),
            serial: (serial as u16).into(),
            ..way.stated_in(header)
        };
        header.flags |= URGENT;
        let sent =
            outlet.send(way, &[Packet::new(header, self.backlog.run(segment.position, len), self.checked)]);
        if !self.account(now..outlet.now(), way, len, sent, output) {
            return false;
        }
        let len = len as u16;
        self.segments[*index] = Segment { len, serial, sent_at: now, fate: Fate::Resent, link, ..segment };
        if len < segment.len {
            let rest =
                Segment { position: segment.position + u64::from(len), len: segment.len - len, ..segment };
            self.segments.insert(*index + 1, rest);
        } else {
            self.lost -= 1;
        }
        self.serial = serial;
        output.packets += 1;
        output.resent += 1;
        true
    }

    /// Returns false if nothing could be sent.
    #[inline]
    fn send_burst(&mut self, header: Header, outlet: &mut impl Outlet, output: &mut Output) -> bool {
        let now = outlet.now();
        let full = self.segment_len();
        let waiting = (self.backlog.end - self.next) as usize;
        let number = self.choose_link(now, waiting.min(full));
        let link = &self.links[number];
        let allowance = self.allowance(number);
        let before = link.in_flight as usize;
        let room = allowance.saturating_sub(before);
        let most_segments = self.grant.datagrams().min(MAX_SEGMENTS);
        let most = self.burst_len().min(full * most_segments.saturating_sub(self.segments.len()));
        // Only whole datagrams go, unless the rest fits: a window is not worth filling with scraps.
        let len = if waiting <= room { waiting } else { room / full * full };
        let len = len.min(most).min(link.congestion.burst(&link.round_trip, full));
        if len == 0 || self.is_corked && waiting < most {
            return false;
        }
        let Some(way) = self.way_by(now, number, len, output) else { return false };
        let bytes = self.backlog.run(self.next, len);
        let (len, count) = (bytes.len(), bytes.len().div_ceil(full));
        let end = self.next + len as u64;
        let in_flight = before + len;
        // After a last burst a reply is likely, which acknowledges for free. A first may have only a tail to follow.
        let is_in_stream = before > 0 && (self.is_corked || end < self.backlog.end);
        let period = allowance / if is_in_stream { 4 } else { 2 };
        let reaches = |limit: usize| self.segments.len() < limit && limit <= self.segments.len() + count;
        let is_urgent = (self.next < self.awaited && self.awaited <= end)
            || in_flight + full > allowance
            || (self.unprompted as usize + len).min(in_flight) >= period && allowance > 2 * full
            || reaches(most_segments / 2)
            || reaches(most_segments);
        let (first, serial) = (self.next, self.serial.wrapping_add(1));
        let header = way.stated_in(header);
        let mut packets = ArrayVec::<Packet<'_>, MAX_BURST>::new();
        packets.extend(bytes.chunks(full).map(|body| Packet::draft(header, body, self.checked)));
        for (index, packet) in packets.iter_mut().enumerate() {
            packet.seal(|header| {
                header.position = Position::of(first + (index * full) as u64);
                header.serial = (serial.wrapping_add(index as u32) as u16).into();
                header.flags |= if is_urgent && index + 1 == count { URGENT } else { 0 };
            });
        }
        let sent = outlet.send(way, &packets);
        drop(packets);
        if !self.account(now..outlet.now(), way, len, sent, output) {
            return false;
        }
        self.segments.extend((0..count).map(|index| Segment {
            position: first + (index * full) as u64,
            sent_at: now,
            serial: serial.wrapping_add(index as u32),
            len: full.min(len - index * full) as u16,
            fate: Fate::InFlight,
            link: number,
        }));
        self.next = end;
        self.serial = self.serial.wrapping_add(count as u32);
        self.unprompted = if is_urgent { 0 } else { self.unprompted.saturating_add(len as u32) };
        output.packets += count;
        true
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::super::super::Arrival;
    use super::super::super::grants::Grant;
    use super::super::super::packet::Kind;
    use super::super::Surroundings;
    use super::*;

    impl Outlet for Time {
        fn send(&mut self, _: Way, _: &[Packet<'_>]) -> Sent {
            Sent::Taken
        }

        fn send_by_circuit(&mut self, _: &Header, _: &[u8]) -> bool {
            true
        }

        fn now(&self) -> Time {
            *self
        }
    }

    #[test]
    fn a_slow_receivers_grant_is_used_whole() {
        let granting = Header { window: 8.into(), idle_window: 1, ..Header::new(Kind::Data, 1, 2) };
        let mut sender = Sender::new(0, 1024, Grant::of(&granting), false);
        sender.backlog.reserve(20_000, None);
        sender.backlog.append(vec![0; 20_000][..].into());
        assert_eq!(sender.transmit(granting, &mut 0).packets, 1);
        let answer = Header { acknowledged: Position::of(sender.next), echo: 1.into(), ..granting };
        let mut now = 2 * IDLE_RESTART;
        let target = &mut Default::default();
        assert!(sender.acknowledge(&answer, None, Surroundings { now, arrival: Arrival::UNKNOWN, target }));
        assert_eq!(sender.transmit(granting, &mut now).packets, 8);
    }
}
