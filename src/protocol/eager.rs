//! Eager messages, whose payload leaves without waiting for a receive.
//!
//! ```text
//! sender                              receiver
//!   Eager                      --->     fills a receive, or keeps a copy
//! or, for more than one frame,
//!   EagerFirst, Continuation.. --->     the same, piece by piece
//! ```

use crate::completion::{Flags, Outcome};
use crate::sys::buffer::Buffer;
use crate::sys::span::Span;
use crate::transport::Transport;
use crate::transport::frame::{MAX_PAYLOAD, Origin, Peer, Violation};
use crate::transport::name::PeerKey;

use super::channel::Channels;
use super::completions::Bindings;
use super::endpoint::{Endpoint, Scope, Sources};
use super::frame::{Frame, Hints};
use super::headers::MessageHeader;
use super::in_flight::ArrivingKind;
use super::limits::LONGEST_EAGER;
use super::matching::message::{Body, Envelope, MatchedReceive};
use super::matching::posted::Posted;
use super::request::{CompletionInfo, Receive, Request, ShortMessage};
use super::writer::{FrameWriter, Halt, RequestProgress, send_frame};
use super::{report, unexpected};

// Sending.

/// The fast path: sends a message as one frame, if nothing is queued before it and there is room. Returns the session,
/// or `None` if nothing was done.
#[inline(always)]
pub(super) fn try_send<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    message: ShortMessage<'_>,
) -> Option<Peer> {
    let ShortMessage { to, completion, tag, data, payload } = message;
    let peer = scope.clear_session(to)?;
    let frame = Frame::Eager(MessageHeader { tag, data, flags: completion.flags, context_index: 0 });
    if !completion.allows_fast_path(payload.len())
        || !send_frame(transport, peer, frame, Hints::of(completion.flags), payload)
    {
        return None;
    }
    if completion.flags.awaits_delivery() {
        await_delivery(scope.channels, transport, peer, completion);
    } else {
        scope.endpoint.completions.transmit_succeeded(completion);
    }
    Some(peer)
}

#[inline(never)]
pub(super) fn await_delivery<T: Transport>(
    channels: &mut Channels,
    transport: &mut T,
    peer: Peer,
    completion: CompletionInfo,
) {
    let sent = Request::message(completion, 0, Buffer::EMPTY);
    channels.schedule(peer).await_delivery_of(sent, transport.sent(peer));
    transport.await_room(peer);
}

/// Sends the rest of a queued message.
#[inline(always)]
pub(super) fn send<T: Transport>(
    writer: &mut FrameWriter<'_, T>,
    request: &Request,
    tag: u64,
    progress: RequestProgress<'_>,
) -> Result<(), Halt> {
    let header = request.message_header(tag);
    let hints = Hints::of(request.flags());
    match request.buffer.whole() {
        Some(payload) if payload.len() <= MAX_PAYLOAD => {
            Ok(writer.send(Frame::Eager(header), hints, payload)?)
        }
        _ => {
            let first = Frame::EagerFirst { header, len: request.buffer.len() as u64 };
            writer.stream_request(first, hints, &request.buffer, progress)
        }
    }
}

// Receiving.

/// The fast path: gives a whole message to the oldest receive, if that is a plain one which it matches and fits.
/// Returns how many receives are known to be left, or `None` if nothing was done.
#[inline(always)]
pub(super) fn try_deliver(
    endpoint: &mut Endpoint,
    source: PeerKey,
    header: MessageHeader,
    payload: Span<'_>,
) -> Option<usize> {
    if endpoint.sources != Sources::Hidden {
        return None;
    }
    let envelope = Envelope::new(source, header, payload.len() as u64);
    let posted = &mut endpoint.matcher.queues(0, envelope.flags).posted;
    try_fill_front(posted, &endpoint.completions.first_context, &envelope, payload)
}

/// Does that for the queue of any context.
#[inline(always)]
pub(super) fn try_fill_front(
    posted: &mut Posted<Receive>,
    bindings: &Bindings,
    envelope: &Envelope,
    payload: Span<'_>,
) -> Option<usize> {
    let receive = posted.front_for(envelope.label)?;
    if receive.flags.intersects(Flags::MULTI_RECEIVE | Flags::REDIRECTED)
        || !receive.buffer.write_if_plain(payload)
    {
        return None;
    }
    if receive.flags.contains(Flags::REPORT) {
        bindings.push_received(envelope.completion(receive));
    }
    bindings.count(Flags::RECEIVE, Outcome::Success);
    // A plain buffer owns nothing, which the compiler cannot know here.
    std::mem::forget(posted.pop_front());
    Some(posted.recent_count())
}

#[inline(always)]
pub(super) fn on_eager(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    header: MessageHeader,
    payload: Span<'_>,
) -> Result<(), Violation> {
    let envelope = Envelope::new(from.key, header, payload.len() as u64);
    let Some(receive) = unexpected::take_receive(scope, &envelope) else {
        return unexpected::keep(scope, from.peer, envelope, Body::copy_of(payload));
    };
    deliver(scope, receive, &envelope, payload);
    // An empty message never uses up a multi-receive buffer.
    if payload.is_empty() { report::charge_completion(scope, from, envelope.context_index) } else { Ok(()) }
}

/// Copies a whole payload into its receive, and reports that.
#[inline(always)]
pub(super) fn deliver(scope: &mut Scope<'_>, mut receive: Receive, envelope: &Envelope, payload: Span<'_>) {
    receive.buffer.write(0, payload);
    report::receive_filled(scope.endpoint, scope.resources, receive, envelope);
}

/// Finds a place for the payload of a message that comes in several frames.
pub(super) fn on_first(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    header: MessageHeader,
    len: u64,
) -> Result<ArrivingKind, Violation> {
    if len > LONGEST_EAGER as u64 {
        return Err(Violation(&"a message that is too long to be eager"));
    }
    let envelope = Envelope::new(from.key, header, len);
    Ok(match unexpected::take_receive(scope, &envelope) {
        Some(receive) => {
            let operations = &mut scope.channels.in_flight(from.peer).operations;
            ArrivingKind::Matched(operations.insert_incoming(MatchedReceive { receive, envelope }))
        }
        None => ArrivingKind::Unexpected { envelope, bytes: Vec::with_capacity(len as usize) },
    })
}

/// Handles the end of a message that had no receive when it began.
pub(super) fn on_unexpected_complete(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    envelope: Envelope,
    bytes: Vec<u8>,
) -> Result<(), Violation> {
    let Some(receive) = unexpected::take_receive(scope, &envelope) else {
        return unexpected::keep(scope, from.peer, envelope, Body::Heap(bytes));
    };
    deliver(scope, receive, &envelope, bytes[..].into());
    Ok(())
}
