//! Active messages: a payload with the number of its handler, for a caller that does its own matching.
//!
//! One of up to [`MAX_PAYLOAD`] is a single frame, and so is a longer one that finds room in shared memory. The handler
//! reads such a frame where it lies. Other long ones come in parts, which are joined first.
//!
//! They share the channel's queue, throttle and delivery marks with everything else. At most one waits in that queue:
//! the caller is refused until it has left. Only the application's own poll runs a handler, so what the helper thread
//! takes in meanwhile waits as an [`Event`], within the budget.

use std::cell::Cell;

use crate::error::Failure;
use crate::sys::buffer::Buffer;
use crate::sys::span::Span;
use crate::transport::frame::{MAX_PAYLOAD, Origin, Payload, Peer, Violation};
use crate::transport::name::{Name, PeerKey};
use crate::transport::{Purpose, Transport};

use super::budget::Charge;
use super::channel::{Channel, Channels};
use super::endpoint::{Endpoint, Scope};
use super::events::{ActiveState, Event, Taker};
use super::frame::{Frame, Hints};
use super::in_flight::ArrivingKind;
use super::limits::{LONGEST_ACTIVE, MESSAGE_OVERHEAD, Throttle};
use super::request::{CompletionInfo, Request, RequestKind};
use super::writer::{FrameWriter, Halt, RequestProgress, send_frame};

/// A payload that is this close to its limit is most likely a piece of a longer message, so the network may wait for the
/// next.
const SLACK: usize = 128;

const TOO_LONG: Violation = Violation(&"a message over the longest");

/// A peer, and where its session was last found.
#[derive(Debug)]
pub struct Destination {
    name: Name,
    key: PeerKey,
    peer: Cell<Peer>,
}

impl Destination {
    pub fn new(name: Name) -> Self {
        Self { name, key: name.key(), peer: Cell::new(Peer::MAX) }
    }

    pub fn key(&self) -> PeerKey {
        self.key
    }

    /// Returns the session, if it is where it was last found and a message may skip the queue.
    #[inline(always)]
    pub(crate) fn clear_session(&self, channels: &Channels) -> Option<Peer> {
        let peer = self.peer.get();
        let channel = channels.find(peer)?;
        (channel.active_key == self.key && channel.is_clear()).then_some(peer)
    }
}

pub(super) fn state(endpoint: &mut Endpoint) -> &mut ActiveState {
    endpoint.active.as_mut().expect("the endpoint was opened for active messages")
}

pub(super) fn hints(len: usize) -> Hints {
    if len > MAX_PAYLOAD - SLACK { Hints::FOLLOWED } else { Hints::NONE }
}

// Sending.

/// The fast path: has the payload written straight into the path's memory, and returns its length.
#[inline(always)]
pub(super) fn try_send<T: Transport>(
    transport: &mut T,
    peer: Peer,
    handler: u8,
    payload: &mut impl Payload,
) -> Option<usize> {
    Frame::Active { handler }.encode(
        Hints::NONE,
        #[inline(always)]
        |kind, words| transport.send_in_place(peer, kind, words, payload),
    )
}

/// Whether a message to this peer would be taken. None is while the application has yet to hear of a session's end,
/// since it might start a new session with the same peer.
pub(super) fn is_clear<T: Transport>(scope: &mut Scope<'_>, transport: &T, to: &Destination) -> bool {
    let peer = transport.directory().find(scope.endpoint.index(), to.key);
    state(scope.endpoint).unseen_downs == 0
        && peer.and_then(|peer| scope.channels.find(peer)).is_none_or(Channel::is_clear)
}

/// Returns the session with a peer, started now if there is none, unless something holds it up.
pub(super) fn clear_session<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    to: &Destination,
) -> Option<Peer> {
    if let Some(peer) = to.clear_session(scope.channels) {
        return Some(peer);
    }
    if !is_clear(scope, transport, to) {
        return None;
    }
    let peer = transport.connect(scope.endpoint.index(), &to.name, Purpose::Send);
    scope.channels.get(peer).active_key = to.key;
    to.peer.set(peer);
    Some(peer)
}

/// Takes a message for a session that is clear, whether or not the path has room, and returns its length. That spares
/// the caller asking before it packs the payload.
pub(super) fn post<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    peer: Peer,
    handler: u8,
    payload: &mut impl Payload,
) -> usize {
    if T::HAS_FAST_PATH
        && let Some(len) = try_send(transport, peer, handler, payload)
    {
        return len;
    }
    let scratch = &mut state(scope.endpoint).scratch;
    let len = payload.write((&mut scratch[..]).into());
    let bytes = &scratch[..len];
    if !(T::HAS_FAST_PATH && send_frame(transport, peer, Frame::Active { handler }, hints(len), bytes.into()))
    {
        let copy = Buffer::owned(bytes.to_vec());
        scope
            .channels
            .push_request(peer, Request::new(CompletionInfo::SILENT, RequestKind::Active { handler }, copy));
        transport.await_room(peer);
        // The application owes no poll to a message that was taken.
        transport.wake_helper_soon();
    }
    len
}

/// Sends the rest of the message that was queued.
pub(super) fn send<T: Transport>(
    writer: &mut FrameWriter<'_, T>,
    request: &Request,
    handler: u8,
    progress: RequestProgress<'_>,
) -> Result<(), Halt> {
    let len = request.buffer.len();
    if len <= MAX_PAYLOAD {
        return Ok(writer.send(Frame::Active { handler }, hints(len), request.buffer.run_at(0))?);
    }
    let hints = if len > LONGEST_ACTIVE - SLACK { Hints::FOLLOWED } else { Hints::NONE };
    writer.stream_request(Frame::ActiveFirst { handler, len: len as u64 }, hints, &request.buffer, progress)
}

/// Call this when a backlog has left or a throttle has changed, since a sleeper may be waiting to send.
#[inline]
pub(super) fn on_channel_changed(endpoint: &Endpoint) {
    if let Some(active) = &endpoint.active {
        active.signal.notify();
    }
}

/// Whether the peer's death would hold something up. Until a peer's first message, UCP sends it no keepalives that
/// would show its death.
pub(super) fn is_awaited<T: Transport>(channel: &Channel, transport: &mut T, peer: Peer) -> bool {
    !channel.has_heard_active
        || channel.throttle == Throttle::Stop
        || transport.consumed(peer) != transport.sent(peer)
}

// Receiving.

/// Call this for every message, before a handler or the queue of events gets it.
#[inline(always)]
pub(super) fn accept(channels: &mut Channels, from: Origin<'_>, payload: Span<'_>) -> Result<(), Violation> {
    // Handlers copy into buffers of the size that was advertised.
    if payload.len() > LONGEST_ACTIVE {
        return Err(TOO_LONG);
    }
    let channel = channels.get(from.peer);
    // A store would wait behind the ring's, so only the first message makes one.
    if !channel.has_heard_active {
        channel.has_heard_active = true;
    }
    Ok(())
}

/// Keeps a message for the application's next poll.
pub(super) fn on_message(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    handler: u8,
    payload: Span<'_>,
) -> Result<(), Violation> {
    accept(scope.channels, from, payload)?;
    let endpoint = &mut *scope.endpoint;
    let Some(active) = &mut endpoint.active else {
        return Err(Violation(&"an active message for an endpoint that matches"));
    };
    if endpoint.is_closing {
        return Ok(());
    }
    active.push(Event::Message { handler, bytes: payload.to_vec() }, Some(from.peer));
    endpoint.budget.hold(Charge::bytes(MESSAGE_OVERHEAD + payload.len()), from.peer, scope.channels)
}

/// Finds room for a message that comes in parts.
pub(super) fn on_first(endpoint: &mut Endpoint, handler: u8, len: u64) -> Result<ArrivingKind, Violation> {
    if len > LONGEST_ACTIVE as u64 {
        return Err(TOO_LONG);
    }
    let mut bytes = std::mem::take(&mut state(endpoint).joined);
    bytes.resize(len as usize, 0);
    Ok(ArrivingKind::Active { handler, bytes })
}

pub(super) fn on_joined(
    scope: &mut Scope<'_>,
    from: Origin<'_>,
    handler: u8,
    bytes: Vec<u8>,
) -> Result<(), Violation> {
    if state(scope.endpoint).taker == Taker::Queue {
        on_message(scope, from, handler, bytes[..].into())?;
    } else {
        accept(scope.channels, from, bytes[..].into())?;
        state(scope.endpoint).taker = Taker::Handler(handler);
    }
    state(scope.endpoint).joined = bytes;
    Ok(())
}

pub(super) fn next_event(scope: &mut Scope<'_>) -> Option<Event> {
    let active = state(scope.endpoint);
    let queued = active.pop()?;
    if let Event::Message { bytes, .. } = &queued.event {
        scope.endpoint.budget.release(
            Charge::bytes(MESSAGE_OVERHEAD + bytes.len()),
            queued.sender,
            scope.channels,
        );
    }
    Some(queued.event)
}

/// Call this when a session has ended, after its operations have failed.
pub(super) fn on_session_ended(
    endpoint: &mut Endpoint,
    peer: Peer,
    key: PeerKey,
    channel: &Channel,
    failure: &Failure,
) {
    let Some(active) = &mut endpoint.active else { return };
    for queued in active.events.iter_mut().filter(|queued| queued.sender == Some(peer)) {
        queued.sender = None;
    }
    active.unfenced.remove(&peer);
    active.push(Event::Down { key, failure: failure.clone(), has_spoken: channel.has_heard_active }, None);
}
