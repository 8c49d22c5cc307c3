//! Finds the peers that something waits for, so that nothing waits for ever for one that is gone or silent.
//!
//! It runs about once a second and looks at everything, so that posting an operation need not keep count.

use hashbrown::HashSet;

use crate::transport::directory::Directory;
use crate::transport::frame::Peer;
use crate::transport::name::PeerKey;
use crate::transport::{Awaited, Purpose, Transport};

use super::channel::Channel;
use super::endpoint::{Endpoint, Scope};
use super::matching::pattern::ANY_SOURCE;
use super::{active, sessions};

/// Adds the sessions that this endpoint waits on to the others, for the transport to judge.
pub(super) fn collect_awaited<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    Awaited { peers: awaited, copying }: &mut Awaited,
) {
    let peers: Vec<Peer> = transport.directory().peers(scope.endpoint.index()).collect();
    for peer in peers {
        if scope.channels.get(peer).bulk.as_mut().is_some_and(|bulk| bulk.count_second()) {
            scope.channels.schedule(peer);
        }
        let channel = scope.channels.get(peer);
        if channel.is_revoking(transport, peer)
            || channel.bulk.as_ref().is_some_and(|bulk| bulk.is_peer_copying())
        {
            copying.insert(peer);
        }
        if copying.contains(&peer)
            || is_busy(channel)
            || scope.endpoint.active.is_some() && active::is_awaited(channel, transport, peer)
        {
            awaited.insert(peer);
        }
    }
    let endpoint = &*scope.endpoint;
    awaited.extend(endpoint.groups.awaited().filter_map(|address| endpoint.peers.session(address)));
    collect_awaited_senders(scope, transport, awaited);
    forget_sender_names(scope.endpoint, transport.directory());
}

/// Also frees the queues of a channel that is not busy.
fn is_busy(channel: &mut Channel) -> bool {
    let is_busy = channel.bulk.as_ref().is_some_and(|bulk| bulk.has_transfers())
        || channel.in_flight.as_ref().is_some_and(|in_flight| !in_flight.is_idle());
    // The id of a withdrawn RTS must be remembered, though nothing waits for its CTS.
    let is_needed = is_busy || channel.is_listed();
    channel.in_flight.take_if(|in_flight| !is_needed && in_flight.operations.is_empty());
    is_busy
}

/// Deals with the peers that posted receives name.
fn collect_awaited_senders<T: Transport>(
    scope: &mut Scope<'_>,
    transport: &mut T,
    awaited: &mut HashSet<Peer>,
) {
    let mut sources: Vec<PeerKey> = Vec::new();
    for (pattern, _) in scope.all_posted().flat_map(|(_, posted)| posted.iter()) {
        // Long queues are mostly runs with one source.
        if pattern.source != ANY_SOURCE && sources.last() != Some(&pattern.source) {
            sources.push(pattern.source);
        }
    }
    sources.sort_unstable();
    sources.dedup();

    let endpoint = scope.endpoint.index();
    let awaited_before = std::mem::take(&mut scope.endpoint.awaited_without_session);
    for key in sources {
        if let Some(peer) = transport.directory().find(endpoint, key) {
            awaited.insert(peer);
        } else if let Some(mut ended) = scope.endpoint.peers.ended.remove(&key) {
            sessions::fail_receives_from(scope, key, &mut ended);
            scope.endpoint.peers.ended.insert(key, ended);
        } else if !awaited_before.contains(&key) {
            scope.endpoint.awaited_without_session.insert(key);
        } else if let Some(name) = scope.address_of(key).and_then(|address| scope.addresses().get(address)) {
            // Only a session can tell that a peer has died, so one that is slow to send gets one.
            transport.connect(endpoint, name, Purpose::Monitor);
        }
    }
}

/// A sender's name is needed for as long as a message from it may yet complete.
fn forget_sender_names(endpoint: &mut Endpoint, directory: &Directory) {
    let index = endpoint.index();
    let has_session = |key: &PeerKey| directory.find(index, *key).is_some();
    if !endpoint.peers.sender_names.keys().all(has_session) {
        let messages = endpoint.matcher.all_unexpected();
        let with_messages: HashSet<PeerKey> = messages.map(|message| message.envelope.label.source).collect();
        endpoint.peers.sender_names.retain(|key, _| with_messages.contains(key) || has_session(key));
    }
}
