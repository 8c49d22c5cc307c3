//! Closing: first let go of the application's memory, then deliver what it was told is as good as sent.

use crate::transport::frame::Peer;
use crate::transport::{CloseMode, CloseRequest, Transport};

use super::completions::{Completions, Side};
use super::endpoint::Scope;
use super::limits::ContextIndex;
use super::operations::{Operation, Outgoing};
use super::withdrawal::{Closed, is_awaited, withdraw, withdraw_from_peer};

/// How far the closing of an endpoint has come.
#[derive(Clone, Copy, Debug)]
pub struct CloseProgress {
    /// Nothing depends on the endpoint any more.
    pub is_done: bool,
    /// This changes whenever a peer takes something.
    pub delivered: u32,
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
