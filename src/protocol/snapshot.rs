//! What an endpoint waits for, as `rsfab stat` shows it.

use crate::completion::Flags;
use crate::stat::{self, Kind, Listing, Party, Path, Wait};
use crate::transport::directory::Directory;
use crate::transport::frame::Peer;
use crate::transport::name::PeerKey;

use super::channel::Channel;
use super::endpoint::Scope;
use super::events::Event;
use super::limits::{ContextIndex, Throttle};
use super::matching::message::Envelope;
use super::matching::pattern::ANY_SOURCE;
use super::matching::posted::Posted;
use super::operations::{Operation, Outgoing, Stage};
use super::peers::EndedSession;
use super::request::{Receive, RequestKind};

type OperationList = Listing<stat::Operation>;

/// Adds the protocol's part to what the transport knows of an endpoint, with at most `limit` operations in each list.
pub(super) fn fill(
    scope: &mut Scope<'_>,
    directory: &Directory,
    limit: usize,
    snapshot: &mut stat::Endpoint,
) {
    let index = scope.endpoint.index();
    let mut receives = Vec::new();
    let mut sends = Vec::new();
    for peer in directory.peers(index) {
        if let Some(channel) = scope.channels.find(peer) {
            let listed = list_channel(channel, directory, peer, limit);
            receives.push(listed.receives);
            sends.push(listed.sends);
        }
    }
    let posted: Vec<(ContextIndex, OperationList)> = scope
        .all_posted()
        .map(|(context_index, posted)| (context_index, list_posted(posted, limit)))
        .collect();
    for (context_index, mut list) in posted {
        // The receives of a connection name no source, but have only one.
        if let Some(peer) =
            scope.endpoint.connections.get(context_index).and_then(|connection| connection.peer)
        {
            list.oldest.iter_mut().for_each(|receive| receive.peer = party(directory[peer].key));
        }
        receives.push(list);
    }
    let rounds = scope.endpoint.groups.awaited().map(|address| stat::Operation {
        peer: scope.key_at(address).ok().and_then(party),
        ..stat::Operation::new(Kind::Collective, Wait::Message)
    });
    receives.push(Listing::of(rounds, limit));

    snapshot.matches_tags = scope.endpoint.active.is_none();
    snapshot.receives = Listing::merge(receives, limit);
    snapshot.unexpected = list_unexpected(scope, limit);
    snapshot.sends = Listing::merge(sends, limit);
    let gone = scope.endpoint.peers.ended.iter().filter(|(key, _)| directory.find(index, **key).is_none());
    snapshot.peers.extend(gone.map(|(&key, session)| ended_peer(key, session)));

    let lists = [&mut snapshot.receives, &mut snapshot.unexpected, &mut snapshot.sends];
    let named = lists.into_iter().flat_map(|list| &mut list.oldest).filter_map(|entry| entry.peer.as_mut());
    for party in named.chain(snapshot.peers.iter_mut().map(|peer| &mut peer.party)) {
        party.address = scope.address_of(party.key);
    }
}

pub(super) fn ended_peer(key: PeerKey, session: &EndedSession) -> stat::Peer {
    let ending = Some(session.failure.to_string());
    stat::Peer { party: Party::new(key), path: Path::Ended, ending, ..Default::default() }
}

struct ChannelListing {
    receives: OperationList,
    sends: OperationList,
}

fn list_channel(channel: &Channel, directory: &Directory, peer: Peer, limit: usize) -> ChannelListing {
    let mut listed = ChannelListing { receives: Listing::default(), sends: Listing::default() };
    let record = &directory[peer];
    let add_send = |sends: &mut OperationList, operation: stat::Operation| {
        sends.push_with(limit, || stat::Operation { peer: party(record.key), ..operation });
    };
    if let Some(in_flight) = &channel.in_flight {
        let when_queued = if record.path.is_empty() { Wait::Contact } else { Wait::Room };
        for id in in_flight.operations.ids_oldest_first() {
            match in_flight.operations.get(id) {
                Some(Operation::Outgoing(outgoing)) => {
                    add_send(&mut listed.sends, describe_outgoing(outgoing, when_queued))
                }
                Some(Operation::Incoming(matched)) => {
                    listed.receives.push_with(limit, || describe_message(&matched.envelope, Wait::Payload));
                }
                Some(Operation::WithdrawnRts) | None => {}
            }
        }
    }
    // The caller keeps the active messages that a stop holds up, so the stop stands for them.
    if channel.active_key == record.key && channel.throttle == Throttle::Stop {
        add_send(&mut listed.sends, stat::Operation::new(Kind::Active, Wait::Poll));
    }
    listed
}

fn describe_outgoing(outgoing: &Outgoing, when_queued: Wait) -> stat::Operation {
    let request = &outgoing.request;
    let waits_for = match outgoing.stage {
        Stage::Queued if when_queued == Wait::Room && request.flags().contains(Flags::FENCE) => Wait::Fence,
        Stage::Queued => when_queued,
        Stage::AwaitingCts => Wait::Receive,
        Stage::SendingData => Wait::Room,
        Stage::Bulk => Wait::Payload,
        Stage::AwaitingResponse | Stage::Finishing => Wait::Response,
    };
    let kind = match request.kind {
        RequestKind::Collective(_) => Kind::Collective,
        RequestKind::Active { .. } => Kind::Active,
        RequestKind::Flush | RequestKind::Shutdown(_) => Kind::Flush,
        RequestKind::Message { .. } | RequestKind::Rma { .. } | RequestKind::Atomic(_) => {
            kind_of(request.flags())
        }
    };
    // The fast paths keep neither the tag nor the length of what has left.
    let has_left = waits_for == Wait::Response && !request.flags().contains(Flags::READ);
    let tag = match request.kind {
        RequestKind::Message { tag } if kind == Kind::Tagged && !has_left => Some(tag),
        _ => None,
    };
    let bytes = (!has_left).then(|| request.buffer.len() as u64);
    stat::Operation { tag, bytes, ..stat::Operation::new(kind, waits_for) }
}

fn list_posted(queue: &Posted<Receive>, limit: usize) -> OperationList {
    let oldest = queue.oldest(limit).map(|(pattern, receive)| stat::Operation {
        peer: party(pattern.source),
        tag: receive.flags.contains(Flags::TAGGED).then_some(pattern.tag),
        ignore: pattern.ignore,
        bytes: Some(receive.buffer.len() as u64),
        ..stat::Operation::new(kind_of(receive.flags), Wait::Message)
    });
    Listing { total: queue.count(), oldest: oldest.collect() }
}

fn list_unexpected(scope: &Scope<'_>, limit: usize) -> OperationList {
    let matcher = &scope.endpoint.matcher;
    let queued = matcher.all_queues().map(|queues| {
        let oldest = queues.unexpected.oldest_first().take(limit);
        let oldest = oldest.map(|message| describe_message(&message.envelope, Wait::Receive));
        Listing { total: queues.unexpected.count(), oldest: oldest.collect() }
    });
    let claimed = matcher.claimed.values().map(|message| describe_message(&message.envelope, Wait::Receive));
    let events = scope.endpoint.active.iter().flat_map(|active| &active.events);
    let active = events.filter_map(|queued| match &queued.event {
        Event::Message { bytes, .. } => Some(stat::Operation {
            bytes: Some(bytes.len() as u64),
            ..stat::Operation::new(Kind::Active, Wait::Poll)
        }),
        Event::Down { .. } => None,
    });
    Listing::merge(queued.chain([Listing::of(claimed, limit), Listing::of(active, limit)]), limit)
}

fn describe_message(envelope: &Envelope, waits_for: Wait) -> stat::Operation {
    stat::Operation {
        peer: party(envelope.label.source),
        tag: envelope.flags.contains(Flags::TAGGED).then_some(envelope.label.tag),
        data: envelope.flags.contains(Flags::DATA).then_some(envelope.data),
        bytes: Some(envelope.len),
        ..stat::Operation::new(kind_of(envelope.flags), waits_for)
    }
}

fn party(key: PeerKey) -> Option<Party> {
    (key != ANY_SOURCE).then(|| Party::new(key))
}

fn kind_of(flags: Flags) -> Kind {
    let kinds = [
        (Flags::ATOMIC, Kind::Atomic),
        (Flags::READ, Kind::Read),
        (Flags::WRITE, Kind::Write),
        (Flags::TAGGED, Kind::Tagged),
    ];
    kinds.into_iter().find(|(flag, _)| flags.contains(*flag)).map_or(Kind::Message, |(_, kind)| kind)
}
