//! Keeps a write that is repeated from undoing a later one.
//!
//! When a connection ends, a write that has not completed is repeated, though its data may have landed. So a later
//! write or atomic to any of its bytes waits until it has completed. Only writes by a region's key may follow each
//! other: they complete in the order of posting, and are repeated in that order, each waiting for the one before.

use std::collections::VecDeque;

use crate::protocol::headers::RemoteAddress;
use crate::protocol::in_flight::InFlight;
use crate::protocol::operations::Operation;

/// Some bytes of a peer's region.
#[derive(Clone, Copy)]
pub(crate) struct RemoteRange {
    pub start: RemoteAddress,
    pub len: u64,
}

impl RemoteRange {
    fn overlaps(self, other: Self) -> bool {
        let ahead = other.start.address.wrapping_sub(self.start.address);
        self.start.key == other.start.key && (ahead < self.len || ahead.wrapping_neg() < other.len)
    }
}

struct Write {
    transfer: u64,
    range: RemoteRange,
    /// It goes by a region's key, and for the first time.
    may_be_followed: bool,
}

/// Our writes to one peer that the bulk layer has taken, and that have yet to complete.
#[derive(Default)]
pub(crate) struct Writes {
    moving: VecDeque<Write>,
    /// So many of those may not be followed.
    exclusive: usize,
    /// A write may be on its way again in frames.
    has_repeats_in_frames: bool,
}

impl Writes {
    pub(crate) fn insert(&mut self, transfer: u64, range: RemoteRange, may_be_followed: bool) {
        self.exclusive += usize::from(!may_be_followed);
        self.moving.push_back(Write { transfer, range, may_be_followed });
    }

    pub(crate) fn remove(&mut self, transfer: u64) {
        let position = self.moving.iter().position(|write| write.transfer == transfer);
        if let Some(write) = position.and_then(|position| self.moving.remove(position)) {
            self.exclusive -= usize::from(!write.may_be_followed);
        }
    }

    /// Whether a write or an atomic must wait, unless it goes by a region's key.
    pub(crate) fn holds_back(&self, range: RemoteRange) -> bool {
        self.moving.iter().any(|write| write.range.overlaps(range))
    }

    pub(crate) fn holds_back_by_key(&self, range: RemoteRange) -> bool {
        self.exclusive > 0
            && self.moving.iter().any(|write| !write.may_be_followed && write.range.overlaps(range))
    }

    pub(crate) fn note_repeat_in_frames(&mut self) {
        self.has_repeats_in_frames = true;
    }

    /// Whether the bulk layer could overtake a repeat. Other frames stay behind it by themselves.
    pub(crate) fn awaits_repeat_in_frames(&mut self, in_flight: &InFlight) -> bool {
        let is_repeat = |id| matches!(in_flight.operations.get(id), Some(Operation::Outgoing(outgoing)) if outgoing.restarts > 0);
        self.has_repeats_in_frames = self.has_repeats_in_frames
            && in_flight.awaiting_response.items.iter().any(|awaited| is_repeat(awaited.operation));
        self.has_repeats_in_frames
    }
}
