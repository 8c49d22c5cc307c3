//! Reads, writes and atomics for an endpoint that carries active messages, and the flushes and fences that order them.
//!
//! As with its messages, the caller is refused while anything waits in the channel's queue.

use crate::arithmetic::Arithmetic;
use crate::bulk::Direction;
use crate::completion::Flags;
use crate::sys::buffer::Buffer;
use crate::sys::span::Span;
use crate::transport::Transport;
use crate::transport::frame::{Payload, Peer};

use super::active::{self, Destination};
use super::channel::Channel;
use super::endpoint::Scope;
use super::frame::Frame;
use super::headers::{AtomicHeader, RemoteAddress, RmaHeader};
use super::in_flight::Expected;
use super::operations::Stage;
use super::request::{Atomic, AtomicInputs, CompletionInfo, Request, RequestKind};
use super::writer::send_frame;
use super::{atomic, transmit};

/// An atomic on one element.
#[derive(Debug)]
pub struct Update<'a> {
    pub remote: RemoteAddress,
    pub arithmetic: Arithmetic,
    /// It holds the operand, and then the value to compare if the operation takes one.
    pub inputs: Span<'a>,
    /// It takes the old value, unless it is empty.
    pub result: Buffer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    Done,
    Begun,
    /// The caller must try again once the peer is clear.
    Refused,
}

// Each of these three is for a session that is clear.

/// Starts a read or a write of lent memory.
pub(super) fn transfer<T: Transport>(scope: &mut Scope<'_>, transport: &mut T, peer: Peer, request: Request) {
    let is_read = matches!(request.kind, RequestKind::Rma { direction: Direction::Read, .. });
    transmit::queue(scope, transport, peer, request);
    // Frames are handled in order, and the bulk layer passes none. But a read is served later, and frames can pass the
    // bulk layer.
    let channel = scope.channels.get(peer);
    let may_be_overtaken =
        is_read || channel.is_backlogged || channel.bulk.as_ref().is_some_and(|bulk| !bulk.mover.is_empty());
    if may_be_overtaken {
        active::state(scope.endpoint).unfenced.insert(peer);
    }
}

/// Writes a payload that fits a frame, and that the caller gets back at once. Returns its length.
#[inline(always)]
pub(super) fn write_copy<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    peer: Peer,
    completion: CompletionInfo,
    remote: RemoteAddress,
    payload: &mut impl Payload,
) -> usize {
    let bytes = payload.staged(&mut active::state(scope.endpoint).scratch);
    let len = bytes.len();
    let frame = Frame::Write(RmaHeader { remote, len: len as u64, data: None, context_index: 0 });
    if T::HAS_FAST_PATH
        && let Some(in_flight) = scope.channels.get(peer).admit_update(remote, len, 0)
        && send_frame(transport, peer, frame, active::hints(len), bytes)
    {
        let request = Request::rma(completion, Direction::Write, remote, Buffer::EMPTY);
        let id = in_flight.operations.insert_outgoing(request, Stage::AwaitingResponse);
        in_flight.await_response(id, Expected::ACK);
    } else {
        let request = Request::rma(completion, Direction::Write, remote, Buffer::owned(bytes.to_vec()));
        transmit::queue(scope, transport, peer, request);
    }
    len
}

#[inline(always)]
pub(super) fn update<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    peer: Peer,
    mut completion: CompletionInfo,
    Update { remote, arithmetic, inputs, mut result }: Update<'_>,
) {
    let (len, fetches) = (arithmetic.datatype.size(), !result.is_empty());
    completion.flags.set(Flags::READ, fetches);
    let rma = RmaHeader { remote, len: len as u64, data: None, context_index: 0 };
    let header = AtomicHeader { rma, arithmetic, fetches };
    let take_result = || std::mem::replace(&mut result, Buffer::EMPTY);
    if T::HAS_FAST_PATH
        && atomic::try_send_to(
            scope.channels.get(peer),
            transport,
            peer,
            completion,
            header,
            inputs,
            take_result,
        )
    {
        return;
    }
    let [operands, compared] =
        [inputs.take(len), inputs.skip(len)].map(|input| Buffer::owned(input.to_vec()));
    let (buffer, inputs) = if fetches {
        (result, Some(Box::new(AtomicInputs { operands, compared })))
    } else {
        (operands, None)
    };
    transmit::queue(
        scope,
        transport,
        peer,
        Request::atomic(completion, Atomic { remote, arithmetic, inputs }, buffer),
    );
}

fn has_operations(channel: &Channel) -> bool {
    channel.in_flight.as_ref().is_some_and(|in_flight| in_flight.operations.outgoing_count() > 0)
}

/// Queues a request that sends nothing, and that holds up the queue until all before it have completed.
fn queue_barrier<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    peer: Peer,
    mut completion: CompletionInfo,
) {
    completion.flags |= Flags::FENCE;
    transmit::queue(scope, transport, peer, Request::new(completion, RequestKind::Flush, Buffer::EMPTY));
}

/// Lets nothing that is sent from now on take effect before what has been. Without a destination, that goes for all.
pub(super) fn fence<T: Transport>(scope: &mut Scope<'_>, transport: &mut T, to: Option<&Destination>) {
    let only = to.map(|to| transport.directory().find(scope.endpoint.index(), to.key()));
    let unfenced = &mut active::state(scope.endpoint).unfenced;
    let peers: Vec<Peer> = match only {
        Some(peer) => peer.and_then(|peer| unfenced.take(&peer)).into_iter().collect(),
        None => std::mem::take(unfenced).into_iter().collect(),
    };
    for peer in peers {
        if has_operations(scope.channels.get(peer)) {
            queue_barrier(scope, transport, peer, CompletionInfo::SILENT);
        }
    }
}

/// Asks whether all that was sent to a peer would outlive this process, and all the operations on its memory have ended.
/// With a context, [`Flush::Begun`] is followed by a completion.
pub(super) fn flush<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    to: &Destination,
    context: Option<u64>,
) -> Flush {
    if active::state(scope.endpoint).unseen_downs > 0 {
        return Flush::Refused;
    }
    // The caller has yet to hear of what has just ended, and that may have failed. So the flush must complete behind it.
    let has_untaken = scope.endpoint.completions.has_untaken_transmits();
    let Some(peer) = transport.directory().find(scope.endpoint.index(), to.key()) else {
        return if has_untaken { Flush::Refused } else { Flush::Done };
    };
    let channel = scope.channels.get(peer);
    let in_flight = channel.in_flight.as_deref();
    if in_flight.is_some_and(|in_flight| !in_flight.requests.items.is_empty()) {
        return Flush::Refused;
    }
    // Those that only await delivery complete in order, so a flush need not hold up the queue for them.
    let is_under_way = in_flight
        .is_some_and(|in_flight| in_flight.operations.outgoing_count() > in_flight.awaiting_delivery.len());
    let awaits_delivery = transport.is_resending_to(peer) || !is_under_way && has_operations(channel);
    if !is_under_way && !awaits_delivery && !has_untaken {
        return Flush::Done;
    }
    transport.flush(peer);
    let Some(context) = context else { return Flush::Begun };
    let mut completion = CompletionInfo { context, flags: Flags::REPORT };
    completion.flags.set(Flags::TRANSMIT_COMPLETE, awaits_delivery);
    if is_under_way || !awaits_delivery {
        queue_barrier(scope, transport, peer, completion);
    } else {
        let request = Request::new(completion, RequestKind::Flush, Buffer::EMPTY);
        scope.channels.schedule(peer).await_delivery_of(request, transport.sent(peer));
        transport.await_room(peer);
    }
    Flush::Begun
}

/// Asks the same for all peers.
pub(super) fn is_flushed<T: Transport>(scope: &mut Scope<'_>, transport: &mut T) -> bool {
    let peers: Vec<Peer> = transport.directory().peers(scope.endpoint.index()).collect();
    peers
        .into_iter()
        .all(|peer| !has_operations(scope.channels.get(peer)) && !transport.is_resending_to(peer))
}
