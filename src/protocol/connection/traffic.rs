//! The fast paths of a connection. They differ from an endpoint's only in how they find the session and the queues.

use crate::completion::Flags;
use crate::protocol::eager;
use crate::protocol::endpoint::{Endpoint, Scope};
use crate::protocol::frame::{Frame, Hints};
use crate::protocol::headers::MessageHeader;
use crate::protocol::limits::{ContextIndex, FIRST_CONNECTION};
use crate::protocol::matching::message::Envelope;
use crate::protocol::matching::pattern::{ANY_SOURCE, Pattern};
use crate::protocol::request::{Filter, Receive, ShortMessage};
use crate::protocol::writer::send_frame;
use crate::sys::span::Span;
use crate::transport::Transport;
use crate::transport::frame::Peer;
use crate::transport::name::PeerKey;

use super::table::Phase;

/// Sends a message as one frame, if nothing is queued before it and there is room. Returns the session, or `None` if
/// nothing was done.
#[inline(always)]
pub(crate) fn try_send<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    context_index: ContextIndex,
    message: ShortMessage<'_>,
) -> Option<Peer> {
    let ShortMessage { completion, tag, data, payload, .. } = message;
    let connection = scope.endpoint.connections.get(context_index)?;
    let peer = connection.peer.filter(|_| connection.phase == Phase::Open && !connection.is_paused)?;
    // With this bound the compiler knows how the frame is encoded.
    let remote = connection.remote.context_index().max(FIRST_CONNECTION);
    let frame = Frame::Eager(MessageHeader { tag, data, flags: completion.flags, context_index: remote });
    if !scope.channels.find(peer)?.is_clear()
        || !completion.allows_fast_path(payload.len())
        || !send_frame(transport, peer, frame, Hints::of(completion.flags), payload)
    {
        return None;
    }
    if completion.flags.awaits_delivery() {
        let completion = scope.endpoint.completions.redirect_to(completion, context_index);
        eager::await_delivery(scope.channels, transport, peer, completion);
    } else {
        scope.endpoint.completions.bindings(context_index).transmitted(completion);
    }
    Some(peer)
}

/// Posts a plain receive, if no message waits and no allocation is needed. Returns false if nothing was done.
#[inline(always)]
pub(crate) fn try_post(
    endpoint: &mut Endpoint,
    filter: Filter,
    flags: Flags,
    receive: impl FnOnce() -> Receive,
) -> bool {
    let Filter { tag, ignore, context_index, .. } = filter;
    let is_open = endpoint.connections.get(context_index).is_some_and(|known| known.phase == Phase::Open);
    let queues = endpoint.matcher.further_queues(context_index, flags).filter(|_| is_open);
    queues.is_some_and(
        #[inline(always)]
        |queues| queues.try_post(Pattern { source: ANY_SOURCE, tag, ignore }, flags, receive),
    )
}

/// Gives a whole message to the oldest receive, as [`eager::try_deliver`] does.
#[inline(always)]
pub(crate) fn try_deliver(
    endpoint: &mut Endpoint,
    (peer, source): (Peer, PeerKey),
    header: MessageHeader,
    payload: Span<'_>,
) -> Option<usize> {
    endpoint.connections.get(header.context_index).filter(|connection| connection.hears(peer))?;
    let envelope = Envelope::new(source, header, payload.len() as u64);
    let posted = &mut endpoint.matcher.further_queues(header.context_index, header.flags)?.posted;
    eager::try_fill_front(posted, endpoint.completions.bindings(header.context_index), &envelope, payload)
}
