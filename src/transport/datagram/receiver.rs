//! The receiving half of a session: puts datagrams in order, and knows when to acknowledge them.

use std::collections::VecDeque;
use std::ops::Range;

use crate::transport::frame::{Sink, Violation};

use super::packet::{self, Header, MAX_RANGES, Position, URGENT};
use super::records::{Recipient, Splitter};
use super::sender::{MAX_SEGMENTS, MAX_WINDOW};
use super::source::Source;
use super::{Arrival, NEVER, Time};

const MAX_EARLY: usize = 2 * MAX_SEGMENTS;

/// Bytes that have arrived beyond a gap.
#[derive(Debug)]
struct Early {
    position: u64,
    bytes: Box<[u8]>,
}

impl Early {
    fn range(&self) -> Range<u64> {
        self.position..self.position + self.bytes.len() as u64
    }
}

/// What an `Ack` says of the bytes beyond a gap.
pub(super) struct AckRanges {
    pub body: Vec<u8>,
    /// Some ranges did not fit.
    pub is_partial: bool,
}

/// When a packet has come, and how long its acknowledgement may wait.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub now: Time,
    pub arrival: Arrival,
    pub ack_delay: Time,
}

/// The receiving half of a session. Each data packet that passes [`Self::expects`] goes to [`Self::receive`], and the
/// session sends an acknowledgement by [`Self::acknowledge_at`].
#[derive(Debug)]
pub(super) struct Receiver {
    /// Everything before this has been handed over.
    pub next: u64,
    /// These are in order, without overlap, and within [`MAX_WINDOW`] of `next`.
    early: VecDeque<Early>,
    splitter: Splitter,
    pub acknowledge_at: Time,
    /// When the latest data packet reached the host. It is [`NEVER`] if that is not known.
    latest_at: Time,
    latest_serial: u16,
    marks: u8,
    duplicates: u8,
}

impl Receiver {
    pub(super) fn new(first: u64) -> Self {
        Self {
            next: first,
            early: VecDeque::new(),
            splitter: Splitter::default(),
            acknowledge_at: NEVER,
            latest_at: NEVER,
            latest_serial: 0,
            marks: 0,
            duplicates: 0,
        }
    }

    /// Whether a peer that follows the protocol could have sent this position and length.
    pub(super) fn expects(&self, position: Position, len: usize) -> bool {
        let start = position.near(self.next);
        start + len as u64 <= self.next + MAX_WINDOW as u64 && start + u64::from(u32::MAX) > self.next
    }

    /// Takes a data packet that it [`Self::expects`].
    #[inline]
    pub(super) fn receive(
        &mut self,
        timing: Timing,
        header: &Header,
        body: &[u8],
        to: &mut Recipient<'_, impl Sink>,
    ) -> Result<(), Violation> {
        let position = header.position.near(self.next);
        self.marks = self.marks.wrapping_add(timing.arrival.is_marked.into());
        self.note(timing, header, header.flags & URGENT != 0 || !self.is_in_order(position));
        self.take(position, body, to)
    }

    /// Does the same for a body that `source` has, or has the first part of.
    pub(super) fn receive_from(
        &mut self,
        timing: Timing,
        header: &Header,
        source: &mut impl Source,
        to: &mut Recipient<'_, impl Sink>,
    ) -> Result<(), Violation> {
        let start = header.position.near(self.next);
        let end = start + source.left() as u64;
        let is_in_order = self.is_in_order(start);
        if is_in_order {
            self.splitter.feed_from(source, to)?;
            self.next = end - source.left() as u64;
        } else {
            while let (left, bytes @ [_, ..]) = (source.left(), source.peek()) {
                let len = bytes.len();
                self.take(end - left as u64, bytes, to)?;
                source.consume(len);
            }
        }
        self.note(timing, header, header.flags & URGENT != 0 && source.left() == 0 || !is_in_order);
        Ok(())
    }

    #[inline(always)]
    fn is_in_order(&self, position: u64) -> bool {
        position == self.next && self.early.is_empty()
    }

    /// Notes what the next acknowledgement is to echo, and when it is due.
    #[inline(always)]
    fn note(&mut self, Timing { now, arrival, ack_delay }: Timing, header: &Header, is_urgent: bool) {
        self.latest_serial = header.serial.get();
        self.latest_at = arrival.at.unwrap_or(NEVER);
        self.acknowledge_at = self.acknowledge_at.min(if is_urgent { now } else { now + ack_delay });
    }

    #[inline(always)]
    fn take(
        &mut self,
        position: u64,
        body: &[u8],
        to: &mut Recipient<'_, impl Sink>,
    ) -> Result<(), Violation> {
        if position > self.next || position + body.len() as u64 <= self.next {
            let is_new = position > self.next && self.keep(position, body);
            self.duplicates = self.duplicates.wrapping_add(u8::from(!is_new && !body.is_empty()));
            return Ok(());
        }
        self.hand_over(position, body, to)?;
        while let Some(Early { position, bytes }) =
            self.early.pop_front_if(|early| early.position <= self.next)
        {
            self.hand_over(position, &bytes, to)?;
        }
        Ok(())
    }

    #[inline]
    fn hand_over(
        &mut self,
        position: u64,
        bytes: &[u8],
        to: &mut Recipient<'_, impl Sink>,
    ) -> Result<(), Violation> {
        let fresh = bytes.get((self.next - position) as usize..).unwrap_or_default();
        self.next += fresh.len() as u64;
        self.splitter.feed(fresh, to)
    }

    /// Keeps the parts of `bytes` that are not held yet, and returns whether there were any. Resends may be cut
    /// differently from the first copy.
    fn keep(&mut self, start: u64, bytes: &[u8]) -> bool {
        let held_before = self.early.len();
        let end = start + bytes.len() as u64;
        let mut position = start;
        let mut index = self.early.partition_point(|early| early.range().end <= position);
        while position < end && self.early.len() < MAX_EARLY {
            match self.early.get(index).map(Early::range) {
                Some(held) if held.start <= position => position = held.end,
                following => {
                    let until = following.map_or(end, |held| held.start.min(end));
                    let bytes = bytes[(position - start) as usize..(until - start) as usize].into();
                    self.early.insert(index, Early { position, bytes });
                    position = until;
                }
            }
            index += 1;
        }
        self.early.len() > held_before
    }

    /// Adds our view of the peer's stream to a header, which leaves `now` if that is known.
    #[inline]
    pub(super) fn report(&self, header: Header, now: Option<Time>) -> Header {
        Header {
            acknowledged: Position::of(self.next),
            echo: self.latest_serial.into(),
            marks: self.marks,
            duplicates: self.duplicates,
            ..header.after_holding(now.and_then(|now| now.checked_sub(self.latest_at)))
        }
    }

    /// Returns the ranges for an `Ack` that has `room` bytes for them.
    pub(super) fn ranges(&self, room: usize) -> AckRanges {
        let mut pieces = self.early.iter().map(Early::range).peekable();
        let mut joined = std::iter::from_fn(|| {
            let mut range = pieces.next()?;
            while let Some(adjacent) = pieces.next_if(|piece| piece.start == range.end) {
                range.end = adjacent.end;
            }
            Some(range)
        });
        let body = packet::encode_ranges(self.next, joined.by_ref().take(MAX_RANGES.min(room / 8)));
        AckRanges { body, is_partial: joined.next().is_some() }
    }

    pub(super) fn trim(&mut self) {
        self.splitter.trim();
        self.early.shrink_to_fit();
    }

    pub(super) fn memory(&self) -> usize {
        self.splitter.memory()
            + self.early.iter().map(|early| early.bytes.len() + size_of::<Early>()).sum::<usize>()
    }
}
