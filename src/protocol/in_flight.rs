//! What is under way with one peer: the table of operations, and the queues that put them in order.

use std::collections::VecDeque;

use arrayvec::ArrayVec;

use crate::bulk::Bulk;
use crate::sys::buffer::{Buffer, WIDEST_ELEMENT};
use crate::sys::span::Span;
use crate::sys::staging::Reader;
use crate::transport::frame::SequenceNumber;

use super::bulk::frame::BulkFrame;
use super::collective::message::CollectiveMessage;
use super::connection::frame::ConnectionFrame;
use super::frame::Refusal;
use super::headers::RmaHeader;
use super::limits::{ContextIndex, MESSAGE_OVERHEAD, Throttle, fits_response_window};
use super::matching::message::Envelope;
use super::operations::{Operation, OperationId, Operations, Outgoing, Stage};
use super::request::{Request, RequestKind};

/// A queue whose first item can be partly done.
#[derive(Debug)]
pub(crate) struct Stream<T> {
    pub items: VecDeque<T>,
    /// So many bytes of the first item are done. It is `None` before that item's first frame.
    pub progress: Option<usize>,
}

impl<T> Default for Stream<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), progress: None }
    }
}

impl<T> Stream<T> {
    #[inline(always)]
    pub(crate) fn finish_first(&mut self) -> Option<T> {
        self.progress = None;
        self.items.pop_front()
    }
}

/// A frame that must not wait behind requests or responses.
#[derive(Debug)]
pub(crate) enum Control {
    Cts {
        receive: OperationId,
        rts_id: u64,
    },
    /// A CTS that must not go to the bulk layer, which has given the transfer up.
    CtsInFrames {
        receive: OperationId,
        rts_id: u64,
    },
    Throttle(Throttle),
    Abort(Refusal),
    Connection {
        frame: ConnectionFrame,
        payload: Box<[u8]>,
    },
    Bulk(BulkFrame),
    Notice(Box<[u8]>),
    Connect {
        number: u64,
        parameters: Box<[u8]>,
    },
    /// The frame that ends a bulk write, which completes once that has been delivered.
    WriteDone {
        transfer: u64,
        operation: OperationId,
        len: u64,
    },
}

/// What this endpoint owes for a peer's request.
#[derive(Debug)]
pub(crate) enum Response {
    /// The first `len` bytes of a send whose CTS has come.
    Payload {
        send: OperationId,
        len: usize,
    },
    Read(RmaHeader),
    Fetched(Fetched),
    Ack {
        count: u64,
    },
    Nak(Refusal),
}

/// The old values that an atomic has fetched, which are mostly one number.
#[derive(Debug)]
pub(crate) enum Fetched {
    Inline(ArrayVec<u8, WIDEST_ELEMENT>),
    Heap(Vec<u8>),
}

impl Fetched {
    #[inline(always)]
    pub(crate) fn with_capacity(len: usize) -> Self {
        if len <= WIDEST_ELEMENT {
            Self::Inline(ArrayVec::new())
        } else {
            Self::Heap(Vec::with_capacity(len))
        }
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, element: &[u8]) {
        match self {
            Self::Inline(bytes) => {
                bytes.try_extend_from_slice(element).expect("it was made with room for all")
            }
            Self::Heap(bytes) => bytes.extend_from_slice(element),
        }
    }

    pub(crate) fn span(&self) -> Span<'_> {
        match self {
            Self::Inline(bytes) => bytes[..].into(),
            Self::Heap(bytes) => bytes[..].into(),
        }
    }
}

/// The response that one of our operations waits for: an `Ack`, or `Data` of some length. It is one word and no enum,
/// so that an [`AwaitedResponse`] is passed in registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Expected(usize);

impl Expected {
    /// No buffer is this long.
    pub(crate) const ACK: Self = Self(usize::MAX);

    pub(crate) fn data(len: usize) -> Self {
        Self(len)
    }

    pub(crate) fn data_len(self) -> Option<usize> {
        (self != Self::ACK).then_some(self.0)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AwaitedResponse {
    pub operation: OperationId,
    pub expected: Expected,
}

/// An operation that completes once the peer has consumed the frames up to its mark.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeliveryMark {
    pub operation: OperationId,
    pub mark: SequenceNumber,
}

/// A peer's request whose payload has begun to come, and has not ended.
#[derive(Debug)]
pub(crate) struct Arriving {
    pub kind: ArrivingKind,
    pub len: u64,
    pub received: u64,
}

#[derive(Debug)]
pub(crate) enum ArrivingKind {
    Matched(OperationId),
    /// It is matched again once it is whole. Nothing from the same peer can overtake it meanwhile.
    Unexpected {
        envelope: Envelope,
        bytes: Vec<u8>,
    },
    /// After a refusal, the rest of the payload is dropped.
    Write {
        header: RmaHeader,
        refusal: Option<Refusal>,
    },
    Collective(CollectiveMessage),
    /// The vector is as long as the whole message.
    Active {
        handler: u8,
        bytes: Vec<u8>,
    },
}

impl ArrivingKind {
    /// Returns the context that the rest of the request will be looked up in.
    pub(crate) fn context_index(&self) -> Option<ContextIndex> {
        match self {
            Self::Unexpected { envelope, .. } => Some(envelope.context_index),
            Self::Write { header, .. } => Some(header.context_index),
            Self::Matched(_) | Self::Collective(_) | Self::Active { .. } => None,
        }
    }
}

/// How far we have come in ending a peer's access to our memory, where only the peer can do that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Revocation {
    /// The Disconnect is among the control frames, or has just left.
    Queued,
    /// The access has ended once the peer has consumed this much.
    Sent(SequenceNumber),
}

/// A read or a write that does not take effect as its frame arrives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Barrier {
    operation: OperationId,
    /// It tells the operation from a later one with the same id.
    serial: u64,
    /// It is a read in frames, and further reads are served behind it.
    pub admits_reads: bool,
}

/// The part of a channel that is allocated only for a peer that has had more than short messages lately.
///
/// Every id in a queue is in the table. Whoever removes an operation that is still queued must call
/// [`Self::purge_queues`].
#[derive(Debug, Default)]
pub(crate) struct InFlight {
    pub operations: Operations,

    pub control: VecDeque<Control>,
    pub requests: Stream<OperationId>,
    pub responses: Stream<Response>,
    /// Requests and responses take turns at a full path.
    pub responses_go_first: bool,
    /// The memory that the private copies among the requests take, which are mostly injects.
    pub copied_bytes: usize,
    /// So many of the requests are Shutdowns.
    pub queued_shutdowns: usize,
    /// On an endpoint that keeps order, later requests could take effect before this one has.
    pub barrier: Option<Barrier>,
    /// These stage the first request and the first response, if those come from device memory.
    pub request_reader: Option<Box<Reader>>,
    pub response_reader: Option<Box<Reader>>,
    pub revocation: Option<Revocation>,
    /// A CTS or a Done has come, of which the transport has yet to hear.
    pub was_send_answered: bool,
    /// The same for so many bytes of keys and parameters, which its statistics are to leave out.
    pub steering_bytes: usize,

    pub awaiting_delivery: VecDeque<DeliveryMark>,
    pub awaiting_response: Stream<AwaitedResponse>,
    pub arriving: Option<Arriving>,
}

/// Returns what a request adds to [`InFlight::copied_bytes`].
#[inline(always)]
fn copied_bytes(request: &Request) -> usize {
    if request.buffer.is_owned() { request.buffer.len() + MESSAGE_OVERHEAD } else { 0 }
}

impl InFlight {
    #[inline]
    pub(crate) fn push_request(&mut self, request: Request) {
        self.copied_bytes += copied_bytes(&request);
        let id = self.operations.insert_outgoing(request, Stage::Queued);
        self.requests.items.push_back(id);
    }

    /// Gives the active message that has just been queued a copy of its payload, unless it has left. Returns true if it
    /// has not.
    pub(crate) fn copy_active_message(&mut self) -> bool {
        // The bulk layer may have put older requests back meanwhile, on either side of it.
        let is_active = |id: &&OperationId| {
            matches!(self.operations.outgoing(**id).request.kind, RequestKind::Active { .. })
        };
        let Some(&id) = self.requests.items.iter().find(is_active) else { return false };
        let request = &mut self.operations.outgoing(id).request;
        request.buffer = Buffer::owned(request.buffer.to_vec());
        self.copied_bytes += copied_bytes(request);
        true
    }

    /// Takes the first request out of its queue, and moves it on to `stage`.
    #[inline(always)]
    pub(crate) fn pop_request(&mut self, stage: Stage) {
        if let Some(id) = self.requests.finish_first() {
            let outgoing = self.operations.outgoing(id);
            outgoing.stage = stage;
            self.copied_bytes -= copied_bytes(&outgoing.request);
        }
    }

    pub(crate) fn push_bulk(&mut self, frame: BulkFrame) {
        self.control.push_back(Control::Bulk(frame));
    }

    /// Queues what a connection has to tell the other end, ahead of any key that depends on it.
    #[inline]
    pub(crate) fn push_notices(&mut self, bulk: &dyn Bulk) {
        while let Some(notice) = bulk.take_notice() {
            self.control.push_back(Control::Notice(notice.into()));
        }
    }

    /// Adjacent acknowledgements share a frame.
    #[inline(always)]
    pub(crate) fn push_response(&mut self, response: Response) {
        match (self.responses.items.back_mut(), response) {
            (Some(Response::Ack { count }), Response::Ack { count: more }) => *count += more,
            (_, response) => self.responses.items.push_back(response),
        }
    }

    /// Call this just as the frame that asks for the response leaves, since responses come in that order.
    #[inline(always)]
    pub(crate) fn await_response(&mut self, operation: OperationId, expected: Expected) {
        self.awaiting_response.items.push_back(AwaitedResponse { operation, expected });
    }

    /// Whether a request that makes its target keep `fetched` bytes may leave.
    #[inline(always)]
    pub(crate) fn may_request_response(&self, fetched: usize) -> bool {
        fits_response_window(self.awaiting_response.items.len(), fetched)
    }

    /// Has an operation whose last frame has left complete once the peer has consumed up to `mark`.
    #[inline]
    pub(crate) fn await_delivery(&mut self, operation: OperationId, mark: SequenceNumber) {
        self.operations.outgoing(operation).stage = Stage::Finishing;
        self.awaiting_delivery.push_back(DeliveryMark { operation, mark });
    }

    /// Does the same for one that was never queued.
    #[inline]
    pub(crate) fn await_delivery_of(&mut self, request: Request, mark: SequenceNumber) {
        let operation = self.operations.insert_outgoing(request, Stage::Finishing);
        self.awaiting_delivery.push_back(DeliveryMark { operation, mark });
    }

    /// Takes the next operation that the peer has consumed.
    #[inline]
    pub(crate) fn pop_delivered(&mut self, consumed: SequenceNumber) -> Option<Request> {
        let delivered = self.awaiting_delivery.pop_front_if(|awaited| consumed.has_reached(awaited.mark))?;
        Some(self.operations.remove_outgoing(delivered.operation))
    }

    /// Takes the operations that were withdrawn out of the queues. The peer is refused the payload of such a send.
    pub(crate) fn purge_queues(&mut self) {
        self.requests.items.retain(|&id| self.operations.contains(id));
        for response in &mut self.responses.items {
            if matches!(*response, Response::Payload { send, .. } if !self.operations.contains(send)) {
                *response = Response::Nak(Refusal::Closing);
            }
        }
    }

    /// Has later requests wait for an operation that has just left the queue.
    pub(crate) fn raise_barrier(&mut self, operation: OperationId, admits_reads: bool) {
        self.barrier = Some(Barrier { operation, serial: self.operations.serial(operation), admits_reads });
    }

    /// Drops the barrier if its operation has ended, or is back in the queue.
    pub(crate) fn check_barrier(&mut self) {
        self.barrier.take_if(|barrier| {
            let operation = self.operations.get(barrier.operation);
            !(matches!(operation, Some(Operation::Outgoing(outgoing)) if outgoing.stage != Stage::Queued)
                && self.operations.serial(barrier.operation) == barrier.serial)
        });
    }

    /// Whether something is queued that a new request must not overtake.
    #[inline(always)]
    pub(crate) fn is_backlogged(&self) -> bool {
        !(self.control.is_empty() && self.requests.items.is_empty() && self.barrier.is_none())
    }

    #[inline(always)]
    pub(crate) fn has_frames_to_send(&self) -> bool {
        self.is_backlogged() || !self.responses.items.is_empty()
    }

    /// Whether something waits for the peer to consume frames.
    #[inline(always)]
    pub(crate) fn awaits_room(&self) -> bool {
        self.has_frames_to_send() || !self.awaiting_delivery.is_empty()
    }

    /// A long write can fill the path before any response is awaited.
    pub(crate) fn is_first_request_rma(&self) -> bool {
        let first = self.requests.items.front().and_then(|&id| self.operations.get(id));
        matches!(first, Some(Operation::Outgoing(outgoing)) if matches!(outgoing.request.kind, RequestKind::Rma { .. }))
    }

    /// Whether an operation that has left the queue of requests has yet to complete, which holds up `FI_FENCE`.
    pub(crate) fn holds_fence(&self) -> bool {
        self.operations.outgoing_count() > self.requests.items.len()
    }

    /// Does the same for the connection whose requests go to this context of the peer. The others' may wait for a match
    /// for as long as their applications like.
    #[inline(never)]
    pub(crate) fn holds_fence_of(&self, context_index: ContextIndex) -> bool {
        // A send that has left by the fast path keeps no context, and ends without its receiver's application.
        self.operations.iter().any(|(_, operation)| {
            matches!(operation, Operation::Outgoing(Outgoing { request, stage, .. })
                if *stage != Stage::Queued && [0, context_index].contains(&request.context_index))
        })
    }

    /// Whether nothing waits for the peer.
    pub(crate) fn is_idle(&self) -> bool {
        !self.has_frames_to_send()
            && !self.operations.has_live()
            && self.arriving.is_none()
            && self.revocation.is_none()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::AtomicU8;
    use std::sync::atomic::Ordering::Relaxed;

    use crate::bulk::Direction;
    use crate::protocol::headers::RemoteAddress;
    use crate::protocol::request::CompletionInfo;

    use super::*;

    #[test]
    fn an_active_message_gives_up_its_lent_buffer_wherever_it_is_in_the_queue() {
        static LENT: [AtomicU8; 1] = [AtomicU8::new(0)];
        let lend = || Buffer::of_cells([&LENT[..]].into_iter());
        for place in 0..3 {
            let mut in_flight = InFlight::default();
            let put = || RequestKind::Rma {
                direction: Direction::Write,
                remote: RemoteAddress { key: 1, address: 0 },
            };
            for index in 0..3 {
                let kind = if index == place { RequestKind::Active { handler: 0 } } else { put() };
                in_flight.push_request(Request::new(CompletionInfo::SILENT, kind, lend()));
            }
            LENT[0].store(1, Relaxed);
            assert!(in_flight.copy_active_message());
            LENT[0].store(2, Relaxed);
            let message = &in_flight.operations.outgoing(in_flight.requests.items[place]).request;
            assert_eq!(message.buffer.to_vec(), [1], "at place {place}");
        }
    }
}
