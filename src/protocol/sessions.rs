//! What an endpoint does when a session ends, or turns out to be another.

use crate::error::Fault;
use crate::transport::frame::{SessionEnd, SessionMerge};
use crate::transport::name::PeerKey;

use super::connection::handshake;
use super::endpoint::{Endpoint, Scope};
use super::in_flight::ArrivingKind;
use super::matching::pattern::Pattern;
use super::operations::Operation;
use super::peers::EndedSession;
use super::{active, collective, receive, report};

/// Fails all that needed the peer.
pub(super) fn on_ended(scope: &mut Scope<'_>, end: SessionEnd) {
    let SessionEnd { peer, key, consumed, failure, .. } = end;
    log::info!("{failure}");
    scope.endpoint.peers.forget_session(peer);
    scope.endpoint.budget.forget_sender(peer);
    for message in scope.endpoint.matcher.all_unexpected().filter(|message| message.sender() == Some(peer)) {
        message.forget_sender(&failure);
    }
    collective::frames::on_session_ended(scope, peer);

    let mut ended =
        EndedSession { needs_warning: is_worth_a_warning(scope.endpoint, failure.fault), failure };
    let mut channel = scope.channels.remove(peer);
    // The bulk layer must let go of the buffers before the application gets them back.
    channel.bulk = None;
    if let Some(mut in_flight) = channel.in_flight.take() {
        while let Some(request) = in_flight.pop_delivered(consumed) {
            report::request_succeeded(scope.endpoint, request);
        }
        match in_flight.arriving.take().map(|arriving| arriving.kind) {
            Some(ArrivingKind::Collective(mut message)) => {
                message.sender = None;
                collective::frames::release(scope, message);
            }
            Some(ArrivingKind::Write { header, .. }) => scope.resources.regions.settle(header.remote.key),
            _ => {}
        }
        for id in in_flight.operations.ids_oldest_first() {
            match in_flight.operations.remove(id) {
                Operation::WithdrawnRts => {}
                operation => report::operation_failed(scope, operation, ended.blame()),
            }
        }
    }
    if scope.endpoint.connections.is_hub {
        return handshake::on_session_ended(scope, peer, &ended.failure);
    }
    fail_receives_from(scope, key, &mut ended);
    active::on_session_ended(scope.endpoint, peer, key, &channel, &ended.failure);
    if scope.address_of(key).is_some() {
        scope.endpoint.peers.ended.insert(key, ended);
    }
}

/// Whether the operations that a session's end fails would otherwise go unnoticed.
fn is_worth_a_warning(endpoint: &Endpoint, fault: Fault) -> bool {
    if endpoint.active.is_some() || endpoint.connections.is_hub {
        // The caller gets an event, unless it is closing. Then only a silent peer still wants the data.
        return endpoint.is_closing && fault == Fault::PeerSilent;
    }
    // Nobody waits for the operations of two endpoints that both close.
    !(endpoint.is_closing && fault == Fault::PeerClosed)
}

/// Fails the posted receives that name a peer, unless that has only said goodbye.
pub(super) fn fail_receives_from(scope: &mut Scope<'_>, key: PeerKey, ended: &mut EndedSession) {
    if !ended.has_failed() {
        return;
    }
    let mut failed = Vec::new();
    for (context_index, posted) in scope.all_posted() {
        let receives = posted.extract(|pattern| pattern.source == key);
        failed.extend(receives.into_iter().map(|(_, receive)| (context_index, receive)));
    }
    for (context_index, receive) in failed {
        report::posted_receive_failed(scope, receive, context_index, ended.blame().clone());
    }
}

/// Moves what waited for a socket address to the endpoint that was found there.
pub(super) fn on_merged(scope: &mut Scope<'_>, merge: SessionMerge) {
    let SessionMerge { from, alias, into, key, .. } = merge;
    scope.endpoint.peers.ended.remove(&key);
    if from != into {
        scope.endpoint.peers.forget_session(from);
        // Nothing was sent, so all its operations are still queued.
        let mut waiting = scope.channels.remove(from).in_flight.unwrap_or_default();
        for id in waiting.requests.items {
            scope.channels.push_request(into, waiting.operations.remove_outgoing(id));
        }
        handshake::on_session_merged(scope, from, into);
    }
    if alias != key && scope.addresses().find(alias).is_some() {
        scope.endpoint.peers.aliases.insert(alias, key);
        rename_source(scope, alias, key);
    }
}

/// Has the receives that name `alias` take the messages of `key`. All are posted again, to keep their order.
fn rename_source(scope: &mut Scope<'_>, alias: PeerKey, key: PeerKey) {
    let renamed = |pattern: Pattern| Pattern {
        source: if pattern.source == alias { key } else { pattern.source },
        ..pattern
    };
    let own = scope.endpoint.matcher.all_posted();
    let own: Vec<_> = own.map(|(context_index, posted)| (context_index, posted.extract(|_| true))).collect();
    for (context_index, receives) in own {
        for (pattern, receive) in receives {
            receive::match_or_post(scope, context_index, renamed(pattern), receive);
        }
    }
    for posted in scope.shared_queues(0).into_iter().flat_map(|shared| &mut shared.classes) {
        for (pattern, receive) in posted.extract(|_| true) {
            posted.push(renamed(pattern), receive);
        }
    }
}
