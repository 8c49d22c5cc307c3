//! What a sender keeps for each of the links that it spreads its stream over. Most sessions have one.

use std::ops::{Index, IndexMut};

use super::congestion::Congestion;
use super::round_trip::RoundTrip;
use super::{MAIN_PORT, SIDE_PORTS, SourcePort, Time};

pub(super) const MOST_LINKS: usize = 4;
/// A link is in doubt once so many rounds in a row were lost whole.
const DOUBTFUL_ROUNDS: u8 = 4;
/// The port changes after so many cuts if nothing is in flight, and after the second number even if that may be overtaken.
const CUTS_WHEN_EMPTY: u8 = 4;
const CUTS_BEFORE_CHANGE: u8 = 16;
/// Side ports are given up once so many have lost all that they sent. A firewall or NAT is then in the way.
const SIDE_FAILURES: u8 = 2;

/// The datagram that was sent last among those known to have arrived.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Newest {
    pub sent_at: Time,
    pub serial: u32,
}

impl Newest {
    #[inline]
    pub(super) fn advance(&mut self, other: Self) {
        if other.sent_at > self.sent_at || other.serial.wrapping_sub(self.serial) as i32 > 0 {
            *self = other;
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Link {
    pub congestion: Congestion,
    pub round_trip: RoundTrip,
    pub newest: Newest,
    pub port_changed_at: Time,
    pub in_flight: u32,
    /// The most that has been in flight since it was last empty.
    pub peak: u32,
    /// A call that sends has lately taken this long, which is part of a round trip but of no queue.
    pub send_time: u32,
    pub port: SourcePort,
    /// So many times its window has been cut on this port.
    cuts: u8,
    side_failures: u8,
    /// Something from this port has arrived.
    is_port_proven: bool,
    lost_rounds: u8,
}

impl Link {
    pub(super) fn is_in_doubt(&self) -> bool {
        self.lost_rounds >= DOUBTFUL_ROUNDS
    }

    pub(super) fn acquit(&mut self) {
        self.lost_rounds = 0;
    }

    /// Takes the news that a datagram has arrived which was sent at this time.
    #[inline]
    pub(super) fn note_arrival(&mut self, sent_at: Time) {
        self.lost_rounds = 0;
        if self.port != MAIN_PORT && sent_at >= self.port_changed_at {
            self.is_port_proven = true;
            self.side_failures = 0;
        }
    }

    /// Takes the first loss of a round trip, which was sent at this time.
    pub(super) fn note_loss(&mut self, now: Time, sent_at: Time) {
        self.lost_rounds = self.lost_rounds.saturating_add(1);
        let is_blocked = !self.is_port_proven || self.lost_rounds > 1;
        if self.port != MAIN_PORT && sent_at >= self.port_changed_at && is_blocked {
            self.side_failures += 1;
            self.change_port(now, MAIN_PORT);
        }
    }

    pub(super) fn note_cut(&mut self) {
        self.cuts = self.cuts.saturating_add(1);
    }

    /// Switches hash the source port to choose among their paths, so another port may lead past a queue.
    #[inline]
    pub(super) fn leave_congested_port(&mut self, now: Time) {
        let is_due = self.cuts >= if self.in_flight == 0 { CUTS_WHEN_EMPTY } else { CUTS_BEFORE_CHANGE };
        if is_due && self.side_failures < SIDE_FAILURES {
            self.change_port(now, (self.port + 1) % (1 + SIDE_PORTS));
        }
    }

    fn change_port(&mut self, now: Time, port: SourcePort) {
        self.port = port;
        self.port_changed_at = now;
        self.is_port_proven = false;
        self.cuts = 0;
    }
}

/// A session's links. The first leads to its own address, and carries all but bulk data.
#[derive(Debug, Default)]
pub(super) struct Links {
    pub first: Link,
    others: Box<[Link]>,
}

impl Links {
    pub(super) fn new(count: usize) -> Self {
        Self { first: Link::default(), others: (1..count).map(|_| Link::default()).collect() }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        1 + self.others.len()
    }

    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = &Link> {
        std::iter::once(&self.first).chain(&self.others)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Link> {
        std::iter::once(&mut self.first).chain(&mut self.others)
    }

    pub(super) fn memory(&self) -> usize {
        size_of_val(&*self.others)
    }
}

impl Index<u8> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, number: u8) -> &Link {
        if number == 0 { &self.first } else { &self.others[usize::from(number) - 1] }
    }
}

impl IndexMut<u8> for Links {
    #[inline(always)]
    fn index_mut(&mut self, number: u8) -> &mut Link {
        if number == 0 { &mut self.first } else { &mut self.others[usize::from(number) - 1] }
    }
}
