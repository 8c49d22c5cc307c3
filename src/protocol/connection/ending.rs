//! Shutting a connection down, and closing it.
//!
//! Each side sends one Shutdown, behind the last of its requests. What was reported complete is therefore delivered
//! first. A context is reused only once the peer's Shutdown has come and the application has closed it.

use crate::completion::Flags;
use crate::error::{Failure, Fault};
use crate::protocol::completions::{Bindings, Resolved};
use crate::protocol::endpoint::Scope;
use crate::protocol::in_flight::InFlight;
use crate::protocol::limits::ContextIndex;
use crate::protocol::matching::message::MatchedReceive;
use crate::protocol::operations::{Operation, Outgoing};
use crate::protocol::request::{CompletionInfo, Receive, Request, RequestKind};
use crate::protocol::withdrawal::{Closed, Departure, withdraw_from_peer};
use crate::protocol::{report, unexpected};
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
        (Phase::ShuttingDown | Phase::Ended, peer) => {
            // A peer that has shut down first may still be answering, and a receive may have been posted since.
            if let Some(peer) = peer.or(connection.last_peer) {
                cancel_receives(scope, context_index, &failure);
                fail_operations(scope, peer, context_index, Departure::Own, &failure);
            }
        }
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
    let has_queued_requests = fail_operations(scope, peer, context_index, departure, failure);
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
    withdraw_silently(scope, peer, context_index);
    shut_down(scope, context_index);
    scope.endpoint.connections.at(context_index).is_closed = true;
    remove_if_done(scope, context_index);
}

fn remove_if_done(scope: &mut Scope<'_>, context_index: ContextIndex) {
    let connection = scope.endpoint.connections.at(context_index);
    if connection.is_closed && connection.phase == Phase::Ended {
        for message in scope.endpoint.matcher.clear_context(context_index) {
            unexpected::discard(scope, message);
        }
        scope.endpoint.connections.remove(context_index);
    }
}

/// Lets go of the memory of a connection's operations, which are all with `peer`, and reports none of them.
fn withdraw_silently(scope: &mut Scope<'_>, peer: Option<Peer>, index: ContextIndex) {
    *scope.endpoint.completions.bindings_mut(index) = Bindings::default();
    for class in [Flags::MESSAGE, Flags::TAGGED] {
        for (_, receive) in scope.endpoint.matcher.queues(index, class).posted.extract(|_| true) {
            scope.endpoint.completions.release(receive.completion_info());
            scope.resources.multi_receives.release(&receive);
        }
    }
    if let Some(peer) = peer {
        withdraw_from_peer(scope, peer, Closed::Connection { index, departure: Departure::Close });
    }
}

/// Lets go of the memory of a connection's operations, and then fails them. Returns whether some request for the
/// connection is still queued.
fn fail_operations(
    scope: &mut Scope<'_>,
    peer: Peer,
    index: ContextIndex,
    departure: Departure,
    failure: &Failure,
) -> bool {
    let closed = Closed::Connection { index, departure };
    let completions = &scope.endpoint.completions;
    let operations = &scope.channels.in_flight(peer).operations;
    let (mut transmits, mut receives) = (Vec::new(), Vec::new());
    for id in operations.ids_oldest_first() {
        match operations.get(id).filter(|operation| closed.owns(operation, completions)) {
            Some(Operation::Outgoing(Outgoing { request, .. })) => {
                transmits.push((request.flags(), completions.resolve(request.completion)));
            }
            Some(Operation::Incoming(MatchedReceive { receive, envelope })) => {
                // This copy keeps a multi-receive buffer in use, so that its completion can be the one to release that.
                scope.resources.multi_receives.share(receive);
                receives.push((Receive { buffer: Buffer::EMPTY, ..*receive }, *envelope));
            }
            _ => {}
        }
    }
    withdraw_from_peer(scope, peer, closed);
    for (flags, Resolved { context, redirect }) in transmits {
        scope.endpoint.completions.report_failure(CompletionInfo { context, flags }, &redirect, failure);
    }
    for (receive, envelope) in receives {
        report::matched_receive_failed(scope, receive, &envelope, failure.clone());
    }
    let remote = scope.endpoint.connections.at(index).remote.context_index();
    let InFlight { requests, operations, .. } = scope.channels.in_flight(peer);
    requests.items.iter().any(|&id| operations.outgoing(id).request.context_index == remote)
}
