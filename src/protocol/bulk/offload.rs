//! Deciding which operations go by the bulk layer, as the scheduler comes to them.

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use crate::bulk::{Direction, Part, Registration, Usage};
use crate::completion::Flags;
use crate::protocol::frame::{Frame, Hints};
use crate::protocol::headers::RemoteAddress;
use crate::protocol::in_flight::InFlight;
use crate::protocol::limits::{INJECT_LIMIT, LONGEST_BULK_RMA};
use crate::protocol::operations::{OperationId, Stage};
use crate::protocol::request::RequestKind;
use crate::protocol::rma;
use crate::protocol::writer::{Blocked, FrameWriter};
use crate::sys::buffer::Buffer;
use crate::transport::{BulkThresholds, LongTransfer, Means, Transport};

use super::limits::MOST_CHUNKS;
use super::offers::Chunk;
use super::state::BulkState;
use super::transfer::MOST_RESTARTS;
use super::writes::RemoteRange;

/// What becomes of the first request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    InFrames,
    /// It is a message that may be eager though it is over the path's limit.
    InFramesAtOnce,
    /// It stays in the queue until some bulk transfer has ended.
    Waits,
    /// It is a read or a write, which the bulk layer has taken.
    Taken,
    /// It is a message, whose RTS has left with an offer.
    Offered,
}

/// One channel's view of the bulk layer, during a turn of the scheduler.
pub(crate) struct Offload<'a, 'b, T> {
    pub writer: &'a mut FrameWriter<'b, T>,
    pub bulk: &'a mut Option<Box<BulkState>>,
    pub in_flight: &'a mut InFlight,
    /// The endpoint's fences do not wait for what has left in frames, so nothing may pass that by a region's key.
    pub keeps_behind_frames: bool,
    /// All later requests wait for a read or a write that the bulk layer takes, so that pays only for a long one. None may
    /// pass earlier frames by a region's key.
    pub keeps_order: bool,
}

impl<T: Transport> Offload<'_, '_, T> {
    /// Returns true if it has begun to read the message, in place of sending a CTS.
    pub(crate) fn take_cts(self, receive: OperationId, rts_id: u64) -> bool {
        let Some(state) = self.bulk else { return false };
        let Some(chunks) = state.offers.take(rts_id) else { return false };
        let matched = self.in_flight.operations.incoming(receive);
        let (len, buffer) = (matched.wanted(), &matched.receive.buffer);
        let limits = self.writer.transport.limits(self.writer.peer);
        // The sender may see a path with a bulk layer where we see none, and then it decides.
        let is_senders_choice = limits.device_bulk.is_none() && !buffer.is_on_device();
        let can_move = is_senders_choice || limits.bulk_for(buffer).is_some();
        let is_taken = can_move && len > 0 && !state.mover.contains(rts_id);
        if is_taken {
            state.mover.start_receive(rts_id, receive, len, chunks);
        }
        is_taken
    }

    /// Looks at the first request, which has not been started.
    pub(crate) fn take_request(self, id: OperationId) -> Result<Verdict, Blocked> {
        let request = &self.in_flight.operations.outgoing(id).request;
        let len = request.buffer.len() as u64;
        Ok(match request.kind {
            RequestKind::Message { tag } => self.offer(id, tag)?,
            RequestKind::Rma { direction, remote } => self.take_rma(id, direction, remote),
            RequestKind::Atomic(ref atomic) => {
                let range = RemoteRange { start: atomic.remote, len };
                let waits = self.bulk.as_ref().is_some_and(|state| state.mover.writes.holds_back(range));
                if waits { Verdict::Waits } else { Verdict::InFrames }
            }
            RequestKind::Collective(_)
            | RequestKind::Active { .. }
            | RequestKind::Flush
            | RequestKind::Shutdown(_) => Verdict::InFrames,
        })
    }

    /// Returns the path's thresholds for an operation's buffer, unless there can be no connection for now.
    fn thresholds(&mut self, id: OperationId) -> Option<BulkThresholds> {
        let is_resting = self.bulk.as_ref().is_some_and(|state| state.connection.is_resting());
        let buffer = self.in_flight.operations.buffer(id);
        self.writer.transport.limits(self.writer.peer).bulk_for(buffer).filter(|_| !is_resting)
    }

    fn offer(mut self, id: OperationId, tag: u64) -> Result<Verdict, Blocked> {
        let thresholds = self.thresholds(id);
        let request = &self.in_flight.operations.outgoing(id).request;
        let len = request.buffer.len();
        let is_long = |thresholds: &BulkThresholds| thresholds.admits_message(len);
        let Some(thresholds) = thresholds.filter(is_long).filter(|_| !request.buffer.is_owned()) else {
            return Ok(Verdict::InFrames);
        };
        if !request.buffer.is_on_device() {
            match self.writer.transport.choose_means(self.writer.peer, LongTransfer::Message(len)) {
                Means::Bulk => {}
                Means::Frames => return Ok(Verdict::InFrames),
                Means::FramesAtOnce => return Ok(Verdict::InFramesAtOnce),
            }
        }
        let mut listed = ArrayVec::new();
        if let Some(state) = self.bulk {
            list_chunks(state, &request.buffer, &mut listed);
        }
        if listed.is_empty()
            && len < thresholds.single_use
            && !self.writer.transport.may_keep_registered(&request.buffer)
        {
            return Ok(Verdict::InFrames);
        }
        let rts = Frame::Rts {
            header: request.message_header(tag),
            len: len as u64,
            id: id.to_wire(),
            is_offer: true,
        };
        let state = self.bulk.get_or_insert_default();
        if state.connection.is_absent() {
            state.connection.open(self.writer.transport.open_bulk(self.writer.peer), self.in_flight);
            if state.connection.is_resting() {
                return Ok(Verdict::InFrames);
            }
        }
        let chunks = listed.iter().map(|chunk| Chunk { len: chunk.len as u64, memory: chunk.remote });
        let mut list = ArrayVec::<_, MOST_CHUNKS>::new();
        list.extend(chunks.map(Chunk::encode));
        self.writer.send(rts, Hints::FOLLOWED, list[..].as_bytes().into())?;
        self.writer.transport.discount(self.writer.peer, list[..].as_bytes().len(), 0);
        state.connection.ready().inspect(|bulk| bulk.count_frame());
        state.lender.lend_send(id, len, listed.drain(..));
        self.in_flight.pop_request(Stage::AwaitingCts);
        Ok(Verdict::Offered)
    }

    fn take_rma(mut self, id: OperationId, direction: Direction, remote: RemoteAddress) -> Verdict {
        let thresholds = self.thresholds(id);
        let outgoing = self.in_flight.operations.outgoing(id);
        let request = &outgoing.request;
        let is_repeat = outgoing.restarts > 0;
        let header = rma::header(request, direction, remote);
        let len = header.len as usize;
        // An inject must outlast a close, which the bulk layer does not.
        let is_allowed = outgoing.restarts < MOST_RESTARTS
            && header.len <= LONGEST_BULK_RMA
            && !request.buffer.is_owned()
            && !request.flags().contains(Flags::INJECT);
        let state = self.bulk.as_deref();
        let is_behind_frames = self.keeps_order
            || self.keeps_behind_frames && !self.in_flight.awaiting_response.items.is_empty();
        // What goes by a region's key must be able to bounce, which device memory cannot.
        let memory = state
            .filter(|_| is_allowed && !is_behind_frames && !request.buffer.is_on_device())
            .and_then(|state| state.region_keys.find(&header, direction));
        let is_worthwhile = |thresholds: BulkThresholds| {
            len >= thresholds.single_use
                || len >= thresholds.kept
                    && !self.keeps_order
                    && state.is_none_or(|state| !state.was_rma_declined)
                    && self.writer.transport.may_keep_registered(&request.buffer)
        };
        let is_possible =
            memory.is_some() || is_allowed && len > INJECT_LIMIT && thresholds.is_some_and(is_worthwhile);
        let is_taken = is_possible
            && (request.buffer.is_on_device()
                || self.writer.transport.choose_means(self.writer.peer, LongTransfer::Rma(len))
                    == Means::Bulk);
        let memory = memory.filter(|_| is_taken);

        if let Some(state) = self.bulk.as_deref_mut().filter(|_| direction == Direction::Write) {
            let writes = &mut state.mover.writes;
            let range = RemoteRange { start: remote, len: header.len };
            let overlaps =
                if memory.is_some() { writes.holds_back_by_key(range) } else { writes.holds_back(range) };
            if overlaps || is_taken && writes.awaits_repeat_in_frames(self.in_flight) {
                return Verdict::Waits;
            }
            if is_repeat && !is_taken {
                writes.note_repeat_in_frames();
            }
        }
        if !is_taken {
            return Verdict::InFrames;
        }
        let mover = &mut self.bulk.get_or_insert_default().mover;
        // A read in frames may hold the barrier. This one would take that over, and could end first.
        if !mover.has_room_for_rma() || self.in_flight.barrier.is_some() {
            return Verdict::Waits;
        }
        self.in_flight.pop_request(Stage::Bulk);
        mover.start_rma(id, direction, header, memory, self.in_flight);
        Verdict::Taken
    }
}

/// Finds the chunks at the start of a send's buffer that are registered already.
fn list_chunks(state: &BulkState, buffer: &Buffer, listed: &mut ArrayVec<Registration, MOST_CHUNKS>) {
    let Some(bulk) = state.connection.ready() else { return };
    let mut part = Part { buffer, offset: 0, end: buffer.len(), usage: Usage::Send };
    while part.offset < part.end
        && !listed.is_full()
        && let Some(registration) = bulk.find(part)
    {
        part.offset += registration.len;
        listed.push(registration);
    }
}
