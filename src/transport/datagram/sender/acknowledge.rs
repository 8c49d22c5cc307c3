//! What a sender learns from its peer's headers: what has arrived, what is lost, and how full the queues are.

use super::super::congestion::{Bounds, Feedback, TRIFLE};
use super::super::delay_target::DelayTarget;
use super::super::grants::Grant;
use super::super::link::{MOST_LINKS, Newest};
use super::super::packet::{self, Header, PARTIAL};
use super::super::{Arrival, MILLISECOND, NEVER, Time};
use super::{Fate, Segment, Sender};

/// While the network keeps the order, a datagram is lost once one sent so many later has arrived.
const OVERTAKEN_BY: i32 = 3;
/// Queues differ between links and between ports. One that is not heard from may have grown by this much.
const QUEUE_SURPRISE: Time = MILLISECOND;
/// So much of a sender's own data may stand in a queue. It takes two bursts to keep a link busy.
const OWN_QUEUE: u32 = 128 << 10;

/// What a sender is told with each header.
pub(in crate::transport::datagram) struct Surroundings<'a> {
    pub now: Time,
    pub arrival: Arrival,
    pub target: &'a mut DelayTarget,
}

/// What one header has shown so far.
#[derive(Default)]
struct News {
    /// The datagram that the header echoes, if its arrival is news.
    echoed: Option<Segment>,
    /// These are the bytes that count towards each link's window.
    arrived: [u32; MOST_LINKS],
    /// The last first copy that has arrived was sent then.
    last_sent_at: Option<Time>,
    false_losses: u16,
    has_any: bool,
}

impl Sender {
    /// Takes in a packet's view of our stream. `ranges` is given for an `Ack`, the only kind that reports gaps. Returns
    /// false if the packet cannot belong to this session.
    #[inline]
    pub(in crate::transport::datagram) fn acknowledge(
        &mut self,
        header: &Header,
        ranges: Option<&[u8]>,
        surroundings: Surroundings<'_>,
    ) -> bool {
        let acknowledged = header.acknowledged.near(self.next);
        if acknowledged > self.next || self.next - acknowledged > u64::from(u32::MAX) {
            return false;
        }
        if acknowledged >= self.backlog.start {
            self.grant = Grant::of(header);
            if acknowledged > self.backlog.start || ranges.is_some() {
                self.take_news(acknowledged, header, ranges, surroundings);
            }
        }
        true
    }

    fn take_news(
        &mut self,
        acknowledged: u64,
        header: &Header,
        ranges: Option<&[u8]>,
        mut around: Surroundings<'_>,
    ) {
        let now = around.now;
        let echo = self.serial.wrapping_sub((self.serial as u16).wrapping_sub(header.echo.get()).into());
        let mut in_use = [0; MOST_LINKS];
        for (link, in_use) in self.links.iter().zip(&mut in_use) {
            *in_use = link.in_flight;
        }
        let mut news = News::default();
        let progress = acknowledged - std::mem::replace(&mut self.backlog.start, acknowledged);
        let has_advanced = progress > 0;
        if has_advanced {
            self.time_circuit(now, progress);
        }
        while self.segments.front().is_some_and(|first| first.end() <= acknowledged) {
            self.arrive(0, echo, &mut news);
            self.segments.pop_front();
        }
        if let Some(first) = self.segments.front_mut().filter(|first| first.position < acknowledged) {
            // A larger, earlier copy has arrived after all.
            let cut = (acknowledged - first.position) as u16;
            first.position = acknowledged;
            first.len -= cut;
            self.links[first.link].in_flight -= if first.is_in_flight() { cut.into() } else { 0 };
        }
        if has_advanced && self.grant.counts_slots() && self.next < self.backlog.end {
            // Waiting for a slow receiver is no pause, or each of its grants would be cut to the idle window.
            self.last_sent = now;
        }
        let described_until = ranges.map(|ranges| self.take_ranges(header, ranges, echo, &mut news));
        let answered =
            self.probe.take_if(|probe| ranges.is_some() && echo.wrapping_sub(probe.serial) as i32 >= 0);
        if let Some(probe) = answered.filter(|_| news.echoed.is_none()) {
            self.links.first.newest.advance(probe);
        }
        // Where probes always come before the answer, the timer would otherwise never learn that it is too short.
        if let Some(sent_at) = news.last_sent_at.filter(|_| news.echoed.is_none()) {
            self.links.first.round_trip.sample(now.saturating_sub(sent_at), None);
        }
        self.weigh(header, &news, in_use, &mut around);
        if has_advanced || news.has_any || answered.is_some() {
            self.unanswered = 0;
            self.probe_at = if self.segments.is_empty() { NEVER } else { now + self.probe_interval(0) };
        }
        if let Some(until) = described_until {
            self.find_losses(now, until, around.target);
        }
    }

    /// Notes the segments that an `Ack` lists. Returns the position up to which it leaves none out.
    fn take_ranges(&mut self, header: &Header, ranges: &[u8], echo: u32, news: &mut News) -> u64 {
        let mut index = 0;
        let mut end = self.backlog.start;
        for range in packet::decode_ranges(self.backlog.start, ranges) {
            index = index.max(self.segments.partition_point(|segment| segment.position < range.start));
            while self.segments.get(index).is_some_and(|segment| segment.end() <= range.end) {
                self.arrive(index, echo, news);
                index += 1;
            }
            end = range.end;
        }
        if header.flags & PARTIAL == 0 { self.next } else { end }
    }

    #[inline]
    fn arrive(&mut self, index: usize, echo: u32, news: &mut News) {
        let segment = self.segments[index];
        self.segments[index].fate = Fate::Arrived;
        let link = &mut self.links[segment.link];
        match segment.fate {
            Fate::InFlight | Fate::Resent => link.in_flight -= u32::from(segment.len),
            Fate::Lost => {
                self.lost -= 1;
                news.false_losses += 1;
            }
            Fate::LostWithCircuit => {
                self.lost -= 1;
                news.has_any = true;
                return;
            }
            Fate::InCircuit => {
                (news.has_any, news.last_sent_at) = (true, Some(segment.sent_at));
                return;
            }
            Fate::Arrived => return,
        }
        news.has_any = true;
        if segment.fate == Fate::InFlight {
            news.last_sent_at = Some(segment.sent_at);
        }
        if segment.serial == echo {
            news.echoed = Some(segment);
        }
        if segment.serial == echo || segment.fate == Fate::InFlight {
            link.newest.advance(Newest { sent_at: segment.sent_at, serial: segment.serial });
        }
        if link.congestion.heeds(segment.sent_at) {
            news.arrived[usize::from(segment.link)] += u32::from(segment.len);
        }
        link.note_arrival(segment.sent_at);
        self.mtu.note_arrival(usize::from(segment.len) + packet::overhead(self.checked));
    }

    /// Moves each link's window by what has arrived.
    fn weigh(
        &mut self,
        header: &Header,
        news: &News,
        in_use: [u32; MOST_LINKS],
        around: &mut Surroundings<'_>,
    ) {
        let (segment, most) = (self.segment_len(), self.window_limit());
        // The counts only rise. A header with a lower one and no news has been overtaken.
        let take_rise = |known: &mut u8, stated: u8| {
            let rise = Some(stated.wrapping_sub(*known)).filter(|&rise| news.has_any || rise as i8 > 0);
            rise.inspect(|_| *known = stated).unwrap_or(0)
        };
        let is_marked = take_rise(&mut self.marks, header.marks) > 0;
        let duplicates = take_rise(&mut self.duplicates, header.duplicates);
        let false_losses = news.false_losses + u16::from(duplicates);
        if false_losses > 0
            && self.reordering.note_false_losses(false_losses, self.links.first.round_trip.smoothed())
        {
            self.links.iter_mut().for_each(|link| link.congestion.undo_loss());
        }
        // Where others queue too, a sender that was excused its bursts would crowd them out. Switches still store each
        // datagram whole.
        let excused = if around.target.is_alert(around.now) { 2 * segment as u32 } else { OWN_QUEUE };
        for (number, link) in self.links.iter_mut().enumerate() {
            let echoed = news.echoed.filter(|segment| usize::from(segment.link) == number);
            let mut delay = None;
            if let Some(Segment { sent_at, .. }) = echoed {
                let times = around.arrival.at.zip(header.held_for());
                let in_network = times.and_then(|(arrived_at, held)| arrived_at.checked_sub(sent_at + held));
                link.round_trip.sample(around.now.saturating_sub(sent_at), in_network);
                if (in_use[number] as usize) < TRIFLE && around.target.knows_noise() {
                    continue;
                }
                delay = in_network.zip(self.megabits).map(|(time, megabits)| {
                    let own = link.peak.min(in_use[number].max(link.congestion.window() as u32));
                    let on_link = Time::from(own.min(excused)) * 8000 / Time::from(megabits.get());
                    time.saturating_sub(on_link.max(link.send_time.into()))
                });
            }
            let feedback = Feedback {
                arrived: news.arrived[number] as usize,
                in_use: in_use[number] as usize,
                delay,
                is_marked: is_marked && (echoed.is_some() || news.echoed.is_none()),
            };
            let assured = self.megabits.map_or(0, |megabits| {
                around.target.assured_window(megabits, link.round_trip.base(), self.grant.senders.into())
            });
            let bounds = Bounds { segment, assured, most };
            if link.congestion.on_ack(around.now, feedback, &link.round_trip, bounds, around.target) {
                link.note_cut();
                self.circuit.iter_mut().for_each(|circuit| circuit.note_congestion(self.circuit_use));
            }
        }
    }

    /// Marks as lost what has been overtaken by too much, up to the position `until`.
    fn find_losses(&mut self, now: Time, until: u64, target: &mut DelayTarget) {
        let Some(newest) =
            self.links.iter().map(|link| link.newest).max_by_key(|newest| (newest.sent_at, newest.serial))
        else {
            return;
        };
        self.check_circuit(newest.sent_at);
        let segment_len = self.segment_len();
        let mut found = 0;
        for index in 0..self.segments.len() {
            let segment = self.segments[index];
            let is_overtaken = newest.serial.wrapping_sub(segment.serial) as i32 > 0;
            // What lies behind a first copy was sent later still.
            if segment.end() > until || !is_overtaken && segment.fate == Fate::InFlight {
                break;
            }
            if !is_overtaken || !segment.is_in_flight() {
                continue;
            }
            if let Err(due) = self.prove_loss(&segment, newest) {
                // The answer to a probe that leaves then will decide.
                if self.last_sent < due {
                    self.probe_at =
                        self.probe_at.min(due.max(now + self.links.first.round_trip.smoothed() / 4));
                }
                continue;
            }
            self.segments[index].fate = Fate::Lost;
            let link = &mut self.links[segment.link];
            link.in_flight -= u32::from(segment.len);
            if link.congestion.heeds(segment.sent_at) {
                link.congestion.on_loss(now, segment_len, target);
                link.note_loss(now, segment.sent_at);
                self.reordering.begin_round();
                self.circuit.iter_mut().for_each(|circuit| circuit.note_congestion(self.circuit_use));
            }
            // Only the first counts, so that one burst of loss is one round.
            if index == 0 {
                self.mtu.note_loss(now, usize::from(segment.len) + packet::overhead(self.checked));
            }
            found += 1;
        }
        self.lost += found;
        self.reordering.note_losses(found);
    }

    /// Succeeds if a segment that `newest` has overtaken counts as lost. Otherwise it returns when a datagram must have
    /// been sent, for its arrival to show that.
    fn prove_loss(&self, segment: &Segment, newest: Newest) -> Result<(), Time> {
        let link = &self.links[segment.link];
        let allowance = self.reordering.allowance();
        let round_trip = link.round_trip.smoothed();
        let by_other_way = segment.sent_at + allowance + 2 * round_trip + QUEUE_SURPRISE;
        let by_same_way = segment.sent_at + allowance.max(round_trip / 4);
        let overtaken_by = link.newest.serial.wrapping_sub(segment.serial) as i32;
        let has_same_way = overtaken_by > 0 && segment.sent_at >= link.port_changed_at;
        let is_lost = newest.sent_at >= by_other_way
            || has_same_way
                && (link.newest.sent_at >= by_same_way || allowance == 0 && overtaken_by >= OVERTAKEN_BY);
        match (is_lost, has_same_way && segment.link == 0) {
            (true, _) => Ok(()),
            (false, true) => Err(by_same_way),
            (false, false) => Err(by_other_way),
        }
    }
}
