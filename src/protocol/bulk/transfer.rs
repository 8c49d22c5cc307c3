//! One transfer, as its mover sees it.

use crate::bulk::{BOUNCE_LEN, Bulk, Direction, Part, Registration, Usage};
use crate::completion::Flags;
use crate::protocol::in_flight::{Control, InFlight};
use crate::protocol::operations::{OperationId, Operations, Stage};

use super::frame::BulkFrame;

/// An operation goes in frames once so many connections in a row have ended without moving any of it.
pub(super) const MOST_RESTARTS: u8 = 3;
/// Memory that cannot be registered goes through bounce buffers for this long, before the next try.
const BOUNCED_LEN: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Message,
    /// The target lends chunks for it.
    Rma,
    /// It uses a region's key, so the target knows nothing of it.
    RmaByKey,
}

/// The state of our own buffer at the next byte to post.
pub(super) enum Local {
    Unknown,
    /// It is not registered, and may be.
    Missing,
    /// It is ready up to `end`, through bounce buffers if there is no registration.
    Ready {
        end: usize,
        registration: Option<Registration>,
    },
}

/// Its offsets rise in this order: `moved`, `posted`, `granted`, `len`.
pub(super) struct Transfer {
    pub operation: OperationId,
    pub kind: Kind,
    pub direction: Direction,
    pub len: usize,
    pub moved: usize,
    pub posted: usize,
    /// Keys have come for so many bytes.
    pub granted: usize,
    /// So many of its chunks have yet to be posted.
    pub chunks: usize,
    pub local: Local,
    /// It has sent a bulk CTS on this connection.
    pub has_asked: bool,
    /// It is given up once its work has finished.
    pub is_abandoned: bool,
    pub restarts: u8,
}

impl Transfer {
    pub(super) fn new(operation: OperationId, kind: Kind, direction: Direction, len: usize) -> Self {
        Self {
            operation,
            kind,
            direction,
            len,
            moved: 0,
            posted: 0,
            granted: 0,
            chunks: 0,
            local: Local::Unknown,
            has_asked: false,
            is_abandoned: false,
            restarts: 0,
        }
    }

    pub(super) fn has_work_posted(&self) -> bool {
        self.posted > self.moved
    }

    /// Whether it can post nothing more until the lender sends a chunk.
    pub(super) fn awaits_key(&self) -> bool {
        self.posted == self.granted && self.granted < self.len && !self.is_abandoned
    }

    fn next_part<'a>(&self, operations: &'a mut Operations) -> Part<'a> {
        let buffer = operations.buffer(self.operation);
        Part { buffer, offset: self.posted, end: self.len, usage: Usage::Local(self.direction) }
    }

    fn next_run_len(&self, part: Part<'_>) -> usize {
        part.buffer.place_at(self.posted).len().min(self.len - self.posted)
    }

    fn set_registration(&mut self, registration: Registration) {
        self.local = Local::Ready { end: self.posted + registration.len, registration: Some(registration) };
    }

    /// Looks for a registration of the next bytes to post, unless that has been done.
    #[inline]
    pub(super) fn find_local(&mut self, bulk: &dyn Bulk, operations: &mut Operations) {
        if !matches!(self.local, Local::Unknown) {
            return;
        }
        let part = self.next_part(operations);
        match self.next_run_len(part) {
            len @ ..=BOUNCE_LEN if !part.buffer.is_on_device() => {
                self.local = Local::Ready { end: self.posted + len, registration: None }
            }
            _ => match bulk.find(part) {
                Some(registration) => self.set_registration(registration),
                None => self.local = Local::Missing,
            },
        }
    }

    /// Makes the next bytes ready to post, which may be slow. They stay missing if they are device memory that
    /// cannot be registered.
    pub(super) fn register_local(&mut self, bulk: &dyn Bulk, single_use: usize, operations: &mut Operations) {
        self.find_local(bulk, operations);
        if !matches!(self.local, Local::Missing) {
            return;
        }
        let part = self.next_part(operations);
        match bulk.register(part, self.len >= single_use) {
            Some(registration) => self.set_registration(registration),
            None if part.buffer.is_on_device() => {}
            None => {
                let end = self.posted + self.next_run_len(part).min(BOUNCED_LEN);
                self.local = Local::Ready { end, registration: None };
            }
        }
    }

    /// Forgets all that belonged to a connection that has ended.
    pub(super) fn rewind(&mut self) {
        self.posted = self.moved;
        self.granted = self.moved;
        self.chunks = 0;
        self.local = Local::Unknown;
        self.has_asked = false;
        self.restarts += 1;
    }

    /// Puts the operation back to where it was before the bulk layer took it. No work may be posted for it.
    pub(super) fn give_up(self, number: u64, in_flight: &mut InFlight) {
        if self.kind == Kind::Message {
            return in_flight
                .control
                .push_back(Control::CtsInFrames { receive: self.operation, rts_id: number });
        }
        if self.kind == Kind::Rma {
            in_flight.push_bulk(BulkFrame::GiveUp { transfer: number });
        }
        let outgoing = in_flight.operations.outgoing(self.operation);
        outgoing.restarts = if self.kind == Kind::Rma { MOST_RESTARTS } else { outgoing.restarts + 1 };
        // It has passed its own fence already, and goes ahead of any that was posted after it.
        outgoing.request.completion.flags -= Flags::FENCE;
        outgoing.stage = Stage::Queued;
        let behind_started_request = usize::from(in_flight.requests.progress.is_some());
        in_flight.requests.items.insert(behind_started_request, self.operation);
    }
}
