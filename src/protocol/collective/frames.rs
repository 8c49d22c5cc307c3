//! Sending and receiving the messages between the members of a group.

use crate::protocol::budget::Charge;
use crate::protocol::endpoint::Scope;
use crate::protocol::frame::{Frame, Hints};
use crate::protocol::headers::CollectiveHeader;
use crate::protocol::limits::MESSAGE_OVERHEAD;
use crate::protocol::request::Request;
use crate::protocol::writer::{FrameWriter, Halt, RequestProgress};
use crate::sys::span::Span;
use crate::transport::Transport;
use crate::transport::frame::{Origin, Peer, Violation};

use super::groups::MessageKey;
use super::message::CollectiveMessage;

/// Sends the rest of a queued message.
pub(crate) fn send<T: Transport>(
    writer: &mut FrameWriter<'_, T>,
    request: &Request,
    header: CollectiveHeader,
    progress: RequestProgress<'_>,
) -> Result<(), Halt> {
    let first = Frame::Collective { header, len: request.buffer.len() as u64 };
    writer.stream_request(first, Hints::NONE, &request.buffer, progress)
}

/// Handles a message that comes in one frame. Charging that is quicker than finding out whether a round expects it.
#[inline(always)]
pub(crate) fn on_whole(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    header: CollectiveHeader,
    payload: Span<'_>,
) -> Result<(), Violation> {
    let mut message = CollectiveMessage::new(from.peer, header, payload.len() as u64);
    payload.append_to(&mut message.bytes);
    let charged = charge(scope, from, &mut message, payload.len());
    on_complete(scope, from, message);
    charged
}

/// Adds the next part to a longer message.
pub(crate) fn on_part(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    message: &mut CollectiveMessage,
    payload: Span<'_>,
) -> Result<(), Violation> {
    payload.append_to(&mut message.bytes);
    if scope.endpoint.groups.expects(message, from.key) {
        Ok(())
    } else {
        charge(scope, from, message, payload.len())
    }
}

#[inline(always)]
fn charge(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    message: &mut CollectiveMessage,
    len: usize,
) -> Result<(), Violation> {
    // A hash table's entry costs up to twice its size.
    let cost = len + if message.charged == 0 { 2 * MESSAGE_OVERHEAD } else { 0 };
    message.charged += cost;
    scope.endpoint.budget.hold(Charge::bytes(cost), from.peer, scope.channels)
}

/// Keeps a whole message for its round.
#[inline(always)]
pub(crate) fn on_complete(scope: &mut Scope<'_>, from: Origin<'_>, message: CollectiveMessage) {
    let groups = &mut scope.endpoint.groups;
    let key = MessageKey::of(&message, from.key);
    let useless = if groups.is_too_late(key) { Some(message) } else { groups.arrived.insert(key, message) };
    if let Some(message) = useless {
        release(scope, message);
    }
    note_news(scope);
}

/// Has the next poll make progress on the rounds.
#[inline(always)]
fn note_news(scope: &mut Scope<'_>) {
    scope.endpoint.groups.has_news = true;
    scope.channels.schedule_endpoint(scope.endpoint.index());
}

/// Every message must end here, or the budget would stay charged. Returns the payload.
#[inline(always)]
pub(crate) fn release(scope: &mut Scope<'_>, message: CollectiveMessage) -> Vec<u8> {
    scope.endpoint.budget.release(Charge::bytes(message.charged), message.sender, scope.channels);
    message.bytes
}

/// Drops the messages that have come and that no round will take.
pub(crate) fn discard(scope: &mut Scope<'_>, is_useless: impl Fn(&MessageKey) -> bool) {
    let useless: Vec<_> = scope.endpoint.groups.arrived.extract_if(|key, _| is_useless(key)).collect();
    for (_, message) in useless {
        release(scope, message);
    }
}

/// No group that the peer was in can be joined any more, but a round under way may still need its last message.
pub(crate) fn on_session_ended(scope: &mut Scope<'_>, peer: Peer) {
    let groups = &mut scope.endpoint.groups;
    let mut keys = Vec::new();
    for (key, message) in groups.arrived.iter_mut().filter(|(_, message)| message.sender == Some(peer)) {
        message.sender = None;
        keys.push(*key);
    }
    keys.retain(|key| !groups.is_joined(key.group));
    for key in keys {
        if let Some(message) = scope.endpoint.groups.arrived.remove(&key) {
            release(scope, message);
        }
    }
    note_news(scope);
}
