//! Shutting a connection down, and closing it.
//!
//! Each side sends one Shutdown, behind the last of its requests. What was reported complete is therefore delivered
//! first. A context is reused only once the peer's Shutdown has come and the application has closed it.

use crate::completion::Flags;
use crate::error::{Failure, Fault};
use crate::protocol::close::{self, Departure};
use crate::protocol::endpoint::Scope;
use crate::protocol::limits::ContextIndex;
use crate::protocol::request::{CompletionInfo, Request, RequestKind};
use crate::protocol::{receive, report};
use crate::sys::buffer::Buffer;
use crate::transport::frame::{Origin, Peer};

use super::frame::{Step, Ticket};
use super::table::{ConnectionEvent, Phase};

/// Cancels the connection's operations, and tells the peer.
pub(crate) fn shut_down(scope: &mut Scope<'_>, context_index: ContextIndex) {
    let failure = Failure::new(Fault::Canceled, "cancelled, since the connection has been shut down");
    let connection = scope.endpoint.connections.at(context_index);
    match (connection.phase, connection.peer) {
        (Phase::Open | Phase::Joining, Some(peer)) => {
            if connection.phase == Phase::Joining {
                // It was never connected, so it ends without an event, as it would have at any earlier step.
                connection.on_event = None;
            }
            connection.phase = Phase::ShuttingDown;
            connection.handshake = None;
            connection.ending = Some(failure.clone().into());
            cancel_receives(scope, context_index, &failure);
            say_last_word(scope, peer, context_index, Departure::Own, &failure);
        }
        (Phase::ShuttingDown | Phase::Ended, _) => {}
        // A peer that knows of it gets a Reject for its next frame.
        _ => end(scope, context_index, failure, None),
    }
}

pub(crate) fn on_shutdown(scope: &mut Scope<'_>, from: Origin<'_>, ticket: Ticket) {
    let connection = scope.endpoint.connections.find(ticket);
    let Some(connection) = connection.filter(|connection| connection.hears(from.peer)) else { return };
    let text = format!("{from} has shut the connection down");
    if connection.phase == Phase::Open {
        let failure = Failure::new(Fault::PeerClosed, text.clone());
        say_last_word(scope, from.peer, ticket.context_index(), Departure::Peers, &failure);
    }
    end(scope, ticket.context_index(), Failure::new(Fault::Canceled, text), Some(ConnectionEvent::Shutdown));
}

/// Fails the operations that the connection has under way, and queues its Shutdown behind those that go on.
fn say_last_word(
    scope: &mut Scope<'_>,
    peer: Peer,
    context_index: ContextIndex,
    departure: Departure,
    failure: &Failure,
) {
    let has_queued_requests = close::fail_connection(scope, peer, context_index, departure, failure);
    let frame = scope.endpoint.connections.at(context_index).frame(Step::Shutdown);
    if has_queued_requests {
        let request = Request::new(CompletionInfo::SILENT, RequestKind::Shutdown(frame), Buffer::EMPTY);
        scope.channels.push_request(peer, request);
        scope.channels.in_flight(peer).queued_shutdowns += 1;
    } else {
        scope.channels.push_connection_frame(peer, frame, &[]);
    }
}

fn cancel_receives(scope: &mut Scope<'_>, context_index: ContextIndex, failure: &Failure) {
    for class in [Flags::MESSAGE, Flags::TAGGED] {
        for (_, receive) in scope.endpoint.matcher.queues(context_index, class).posted.extract(|_| true) {
            report::posted_receive_failed(scope, receive, context_index, failure.clone());
        }
    }
}

/// Notes that no frame will come for a connection any more. Its unexpected messages can still be received.
pub(crate) fn end(
    scope: &mut Scope<'_>,
    context_index: ContextIndex,
    failure: Failure,
    event: Option<ConnectionEvent>,
) {
    cancel_receives(scope, context_index, &failure);
    let connection = scope.endpoint.connections.at(context_index);
    connection.phase = Phase::Ended;
    connection.handshake = None;
    connection.ending.get_or_insert(failure.into());
    connection.last_peer = connection.peer.take();
    // The completions come first, since the application may close the endpoint as soon as it has the event.
    if let Some(event) = event {
        connection.report(event);
    }
    connection.on_event = None;
    remove_if_done(scope, context_index);
}

/// After this the connection touches no application memory and reports nothing.
pub(crate) fn close(scope: &mut Scope<'_>, context_index: ContextIndex) {
    let connection = scope.endpoint.connections.at(context_index);
    connection.on_event = None;
    connection.receiving.shared = None;
    let peer = connection.peer.or(connection.last_peer);
    close::close_connection(scope, peer, context_index);
    shut_down(scope, context_index);
    scope.endpoint.connections.at(context_index).is_closed = true;
    remove_if_done(scope, context_index);
}

fn remove_if_done(scope: &mut Scope<'_>, context_index: ContextIndex) {
    let connection = scope.endpoint.connections.at(context_index);
    if connection.is_closed && connection.phase == Phase::Ended {
        for message in scope.endpoint.matcher.clear_context(context_index) {
            receive::discard(scope, message);
        }
        scope.endpoint.connections.remove(context_index);
    }
}
