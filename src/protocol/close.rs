//! Closing: first let go of the application's memory, then deliver what it was told is as good as sent.

use crate::completion::Flags;
use crate::error::Failure;
use crate::sys::buffer::Buffer;
use crate::transport::frame::Peer;
use crate::transport::{CloseMode, CloseRequest, Transport};

use super::channel::Channel;
use super::completions::{Bindings, Completions, NO_CONTEXT_INDEX, Resolved, Side};
use super::endpoint::Scope;
use super::frame::Refusal;
use super::in_flight::{Arriving, ArrivingKind, Control, Expected, InFlight, Response};
use super::limits::ContextIndex;
use super::matching::message::MatchedReceive;
use super::matching::multi_receive::MultiReceives;
use super::operations::{Operation, OperationId, Outgoing, Stage};
use super::report;
use super::request::{CompletionInfo, Receive, Request, RequestKind};

/// How far the closing of an endpoint has come.
#[derive(Clone, Copy, Debug)]
pub struct CloseProgress {
    /// Nothing depends on the endpoint any more.
    pub is_done: bool,
    /// This changes whenever a peer takes something.
    pub delivered: u32,
}

/// Whose doing it is that a connection ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Departure {
    /// The application closes it, and so hears of nothing any more.
    Close,
    /// The application shuts it down.
    Own,
    Peers,
}

/// What is being closed.
#[derive(Clone, Copy)]
enum Closed<'a> {
    Endpoint,
    Context {
        index: ContextIndex,
        side: Side,
    },
    /// A connection whose peer has shut down keeps what that peer will still answer or send.
    Connection {
        index: ContextIndex,
        departure: Departure,
    },
    /// Only the requests with these contexts are, which are sorted.
    Requests(&'a [u64]),
}

impl Closed<'_> {
    fn owns_request(self, outgoing: &Outgoing, completions: &Completions) -> bool {
        let request = &outgoing.request;
        match self {
            Self::Endpoint => true,
            Self::Connection { index, departure } => {
                let has_left = matches!(outgoing.stage, Stage::AwaitingResponse | Stage::Finishing);
                let goes_on = match departure {
                    Departure::Close => false,
                    Departure::Own => outlasts_shutdown(request),
                    Departure::Peers => has_left || outgoing.stage == Stage::SendingData,
                };
                !goes_on && completions.is_from_context(request.completion, index)
            }
            Self::Context { index, side } => {
                side == Side::Transmit && completions.is_from_context(request.completion, index)
            }
            Self::Requests(contexts) => {
                is_awaited(request) && contexts.binary_search(&request.completion.context).is_ok()
            }
        }
    }

    fn owns_receives_of(self, context_index: ContextIndex) -> bool {
        match self {
            Self::Endpoint => true,
            Self::Context { index, side } => side == Side::Receive && index == context_index,
            Self::Connection { index, departure } => index == context_index && departure != Departure::Peers,
            Self::Requests(_) => false,
        }
    }

    fn owns(self, operation: &Operation, completions: &Completions) -> bool {
        match operation {
            Operation::Outgoing(outgoing) => self.owns_request(outgoing, completions),
            Operation::Incoming(matched) => self.owns_receives_of(matched.envelope.context_index),
            Operation::WithdrawnRts => false,
        }
    }
}

/// After this the endpoint touches no application memory and reports nothing.
pub(super) fn begin<T: Transport>(scope: &mut Scope<'_>, transport: &mut T) {
    scope.endpoint.is_closing = true;
    scope.endpoint.completions = Completions::default();
    scope.endpoint.receiving.shared = None;
    scope.endpoint.connections.listener = None;
    for connection in scope.endpoint.connections.iter_mut() {
        connection.receiving.shared = None;
        connection.on_event = None;
    }
    scope.endpoint.groups = Default::default();
    withdraw(scope, transport, Closed::Endpoint);
    transport.begin_close(scope.endpoint.index());
}

/// Does the same for one context of a scalable endpoint.
pub(super) fn close_context<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &T,
    index: ContextIndex,
    side: Side,
) {
    scope.endpoint.completions.bindings_mut(index).unbind(side);
    withdraw(scope, transport, Closed::Context { index, side });
}

/// Does the same for a connection. Its operations are all with `peer`.
pub(super) fn close_connection(scope: &mut Scope<'_>, peer: Option<Peer>, index: ContextIndex) {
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
pub(super) fn fail_connection(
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

/// An inject holds no application memory and counts as complete, so it goes on unless it waits for a match.
fn outlasts_shutdown(request: &Request) -> bool {
    request.flags().contains(Flags::INJECT) && !request.flags().contains(Flags::MATCH_COMPLETE)
}

fn withdraw_from_peer(scope: &mut Scope<'_>, peer: Peer, closed: Closed<'_>) {
    let Scope { endpoint, channels, resources } = scope;
    withdraw_from_channel(
        channels.get(peer),
        &mut endpoint.completions,
        &mut resources.multi_receives,
        closed,
    );
    channels.schedule(peer);
}

fn is_awaited(request: &Request) -> bool {
    request.flags().contains(Flags::REPORT) && !request.flags().contains(Flags::SILENT)
}

/// Does the same for those requests to one peer that would be reported, and whose contexts are chosen. Returns the
/// contexts.
pub(super) fn cancel(scope: &mut Scope<'_>, peer: Peer, is_chosen: impl Fn(u64) -> bool) -> Vec<u64> {
    let channel = scope.channels.get(peer);
    let operations = channel.in_flight.iter().flat_map(|in_flight| in_flight.operations.iter());
    let awaited = operations.filter_map(|(_, operation)| match operation {
        Operation::Outgoing(Outgoing { request, .. }) if is_awaited(request) => {
            Some(request.completion.context)
        }
        _ => None,
    });
    let mut contexts: Vec<u64> = awaited.filter(|&context| is_chosen(context)).collect();
    contexts.sort_unstable();
    withdraw_from_peer(scope, peer, Closed::Requests(&contexts));
    contexts
}

fn withdraw<T: Transport>(scope: &mut Scope<'_>, transport: &T, closed: Closed<'_>) {
    for (context_index, posted) in scope.endpoint.matcher.all_posted() {
        if closed.owns_receives_of(context_index) {
            for (_, receive) in posted.extract(|_| true) {
                scope.resources.multi_receives.release(&receive);
            }
        }
    }
    for peer in transport.directory().peers(scope.endpoint.index()) {
        let channel = scope.channels.get(peer);
        if matches!(closed, Closed::Endpoint)
            && let Some(bulk) = channel.bulk.take()
        {
            bulk.close(channel.in_flight.get_or_insert_default());
        }
        if let Some(in_flight) = &channel.in_flight {
            if let Some(Arriving { kind: ArrivingKind::Write { header, .. }, .. }) = &in_flight.arriving {
                scope.resources.regions.settle(header.remote.key);
            }
            withdraw_from_peer(scope, peer, closed);
        }
    }
}

fn withdraw_from_channel(
    channel: &mut Channel,
    completions: &mut Completions,
    multi_receives: &mut MultiReceives,
    closed: Closed<'_>,
) {
    let Some(in_flight) = channel.in_flight.as_deref_mut() else { return };
    if let Some(bulk) = &mut channel.bulk {
        bulk.withdraw(|operation| closed.owns(operation, completions), in_flight);
    }
    for id in in_flight.operations.ids_oldest_first() {
        match in_flight.operations.get_mut(id) {
            Some(Operation::Outgoing(outgoing)) if closed.owns_request(outgoing, completions) => {
                // A context that is opened with the same index must not hear of it either.
                completions.silence(&mut outgoing.request.completion);
                withdraw_request(in_flight, id);
            }
            Some(Operation::Incoming(matched)) if closed.owns_receives_of(matched.envelope.context_index) => {
                detach(matched, multi_receives);
            }
            _ => {}
        }
    }
    in_flight.purge_queues();
    if let Closed::Connection { index, departure: Departure::Close } = closed {
        // The next connection with this context must neither serve nor count the reads that are left.
        for response in &mut in_flight.responses.items {
            if let Response::Read(header) = response
                && header.context_index == index
            {
                header.context_index = NO_CONTEXT_INDEX;
            }
        }
    }
    if matches!(closed, Closed::Endpoint) {
        drop_unsent_cts(in_flight);
    }
    channel.is_backlogged = in_flight.is_backlogged();
}

/// Lets go of a request's memory, whatever it has come to.
fn withdraw_request(in_flight: &mut InFlight, id: OperationId) {
    let is_started = in_flight.requests.progress.is_some() && in_flight.requests.items.front() == Some(&id);
    let outgoing = in_flight.operations.outgoing(id);
    let request = &mut outgoing.request;
    let is_message = matches!(request.kind, RequestKind::Message { .. });
    match outgoing.stage {
        // An inject has its own copy and counts as complete, so it goes on. It must not wait for a match any more.
        Stage::Queued | Stage::SendingData if request.buffer.is_owned() => {
            request.completion.flags -= Flags::MATCH_COMPLETE;
        }
        Stage::Queued if is_started => {
            request.buffer = Buffer::EMPTY;
            in_flight.pop_request(Stage::AwaitingResponse);
            in_flight.control.push_front(Control::Abort(Refusal::Closing));
            if is_message {
                in_flight.operations.remove(id);
            } else {
                // A write that is cut short still gets its response.
                in_flight.await_response(id, Expected::ACK);
            }
        }
        Stage::AwaitingCts => in_flight.operations.withdraw_rts(id),
        Stage::Bulk => unreachable!("the bulk layer has put it back into the queue"),
        Stage::Queued | Stage::SendingData => _ = in_flight.operations.remove(id),
        Stage::AwaitingResponse | Stage::Finishing => request.buffer = Buffer::EMPTY,
    }
}

/// Has the rest of a matched message dropped, and nobody told.
fn detach(matched: &mut MatchedReceive, multi_receives: &mut MultiReceives) {
    // Other endpoints may share a multi-receive buffer, and their last message must be able to release it.
    multi_receives.release(&matched.receive);
    matched.receive.flags -= Flags::MULTI_RECEIVE;
    matched.receive.buffer = Buffer::EMPTY;
    matched.envelope.context_index = NO_CONTEXT_INDEX;
}

/// A send must not complete as if its message had been received. It fails with the goodbye instead.
fn drop_unsent_cts(in_flight: &mut InFlight) {
    in_flight.control.retain(|control| match *control {
        Control::Cts { receive, .. } | Control::CtsInFrames { receive, .. } => {
            in_flight.operations.remove(receive);
            false
        }
        _ => true,
    });
}

/// Takes one step of waiting until nothing depends on the endpoint. The caller makes progress between the steps.
pub(super) fn step<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    request: CloseRequest,
) -> CloseProgress {
    let endpoint = scope.endpoint.index();
    let peers: Vec<Peer> = transport.directory().peers(endpoint).collect();
    // Unless the process is ending, its memory may be reused. So no patience runs out for a peer that can still copy it.
    if request.mode == CloseMode::Goodbye
        && peers.iter().any(|&peer| scope.channels.get(peer).is_revoking(transport, peer))
    {
        return CloseProgress { is_done: false, delivered: 0 };
    }
    let mut has_sent_all = true;
    let mut delivered = 0u32;
    for peer in peers {
        delivered = delivered.wrapping_add(transport.consumed(peer).0);
        let Some(in_flight) = &scope.channels.get(peer).in_flight else { continue };
        has_sent_all &= !in_flight.has_frames_to_send();
        let injects = in_flight.requests.items.len();
        if request.is_overdue && injects > 0 {
            let peer = &transport.directory()[peer];
            log::warn!("closing an endpoint drops {injects} injected messages that {peer} has not taken");
        }
    }
    let is_done = (has_sent_all || request.is_overdue) && transport.continue_close(endpoint, request);
    CloseProgress { is_done, delivered }
}

/// Drops the channels of an endpoint that is being removed.
pub(super) fn remove<T: Transport>(scope: &mut Scope<'_>, transport: &mut T) {
    let endpoint = scope.endpoint.index();
    for peer in transport.directory().peers(endpoint) {
        scope.channels.remove(peer);
    }
    scope.channels.unschedule_endpoint(endpoint);
    transport.remove_endpoint(endpoint);
}
