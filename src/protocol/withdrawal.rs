//! Letting go of the application's memory in operations that are under way, whatever they have come to.

use crate::completion::Flags;
use crate::sys::buffer::Buffer;
use crate::transport::Transport;
use crate::transport::frame::Peer;

use super::channel::Channel;
use super::completions::{Completions, NO_CONTEXT_INDEX, Side};
use super::endpoint::Scope;
use super::frame::Refusal;
use super::in_flight::{Arriving, ArrivingKind, Control, Expected, InFlight, Response};
use super::limits::ContextIndex;
use super::matching::message::MatchedReceive;
use super::matching::multi_receive::MultiReceives;
use super::operations::{Operation, OperationId, Outgoing, Stage};
use super::request::{Request, RequestKind};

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
pub(super) enum Closed<'a> {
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
                    Departure::Peers => has_left || outlasts_shutdown(request),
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

    pub(super) fn owns(self, operation: &Operation, completions: &Completions) -> bool {
        match operation {
            Operation::Outgoing(outgoing) => self.owns_request(outgoing, completions),
            Operation::Incoming(matched) => self.owns_receives_of(matched.envelope.context_index),
            Operation::WithdrawnRts => false,
        }
    }
}

/// An inject holds no application memory and counts as complete, so it goes on unless it waits for a match.
fn outlasts_shutdown(request: &Request) -> bool {
    request.flags().contains(Flags::INJECT) && !request.flags().contains(Flags::MATCH_COMPLETE)
}

pub(super) fn withdraw_from_peer(scope: &mut Scope<'_>, peer: Peer, closed: Closed<'_>) {
    let Scope { endpoint, channels, resources } = scope;
    withdraw_from_channel(
        channels.get(peer),
        &mut endpoint.completions,
        &mut resources.multi_receives,
        closed,
    );
    channels.schedule(peer);
}

pub(super) fn is_awaited(request: &Request) -> bool {
    request.flags().contains(Flags::REPORT) && !request.flags().contains(Flags::SILENT)
}

pub(super) fn withdraw<T: Transport>(scope: &mut Scope<'_>, transport: &T, closed: Closed<'_>) {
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
