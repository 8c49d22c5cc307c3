//! Closing: first let go of the application's memory, then deliver what it was told is as good as sent.

use crate::completion::Flags;
use crate::sys::buffer::Buffer;
use crate::transport::frame::Peer;
use crate::transport::{CloseMode, CloseRequest, Transport};

use super::channel::Channel;
use super::completions::{Completions, NO_CONTEXT_INDEX, Side};
use super::endpoint::Scope;
use super::frame::Refusal;
use super::in_flight::{Arriving, ArrivingKind, Control, Expected, InFlight};
use super::matching::message::MatchedReceive;
use super::matching::multi_receive::MultiReceives;
use super::operations::{Operation, OperationId, Outgoing, Stage};
use super::request::{Request, RequestKind};

/// How far the closing of an endpoint has come.
#[derive(Clone, Copy, Debug)]
pub struct CloseProgress {
    /// Nothing depends on the endpoint any more.
    pub is_done: bool,
    /// This changes whenever a peer takes something.
    pub delivered: u32,
}

/// What is being closed.
#[derive(Clone, Copy)]
enum Closed<'a> {
    Endpoint,
    Context {
        index: u8,
        side: Side,
    },
    /// Only the requests with these contexts are, which are sorted.
    Requests(&'a [u64]),
}

impl Closed<'_> {
    fn owns_request(self, request: &Request, completions: &Completions) -> bool {
        match self {
            Self::Endpoint => true,
            Self::Context { index, side } => {
                side == Side::Transmit && completions.is_from_context(request.completion, index)
            }
            Self::Requests(contexts) => {
                is_awaited(request) && contexts.binary_search(&request.completion.context).is_ok()
            }
        }
    }

    fn owns_receives_of(self, context_index: u8) -> bool {
        match self {
            Self::Endpoint => true,
            Self::Context { index, side } => side == Side::Receive && index == context_index,
            Self::Requests(_) => false,
        }
    }

    fn owns(self, operation: &Operation, completions: &Completions) -> bool {
        match operation {
            Operation::Outgoing(outgoing) => self.owns_request(&outgoing.request, completions),
            Operation::Incoming(matched) => self.owns_receives_of(matched.envelope.context_index),
            Operation::WithdrawnRts => false,
        }
    }
}

/// After this the endpoint touches no application memory and reports nothing.
pub(super) fn begin<T: Transport>(scope: &mut Scope<'_>, transport: &mut T) {
    scope.endpoint.is_closing = true;
    scope.endpoint.completions = Completions::default();
    scope.endpoint.shared_receives = None;
    scope.endpoint.groups = Default::default();
    withdraw(scope, transport, Closed::Endpoint);
    transport.begin_close(scope.endpoint.index());
}

/// Does the same for one context of a scalable endpoint.
pub(super) fn close_context<T: Transport>(scope: &mut Scope<'_>, transport: &T, index: u8, side: Side) {
    scope.endpoint.completions.bindings_mut(index).unbind(side);
    withdraw(scope, transport, Closed::Context { index, side });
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
    let Scope { endpoint, resources, .. } = scope;
    withdraw_from_channel(
        channel,
        &mut endpoint.completions,
        &mut resources.multi_receives,
        Closed::Requests(&contexts),
    );
    scope.channels.schedule(peer);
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
            let completions = &mut scope.endpoint.completions;
            withdraw_from_channel(channel, completions, &mut scope.resources.multi_receives, closed);
            scope.channels.schedule(peer);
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
            Some(Operation::Outgoing(outgoing)) if closed.owns_request(&outgoing.request, completions) => {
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
