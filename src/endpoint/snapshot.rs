//! What an endpoint waits for.

use crate::completion::{Address, Flags};
use crate::error::Result;
use crate::stat::{self, Counters, Kind, Listing, Party, Path, Wait};
use crate::transport::name::PeerKey;

use super::inbox::{Envelope, Receive};
use super::matching::{ANY_SOURCE, Posted};
use super::routes::Departure;
use super::session::{Answer, Arriving, Awaiting, Notice, Offer, Operation, Session, Target, Traffic};
use super::{Endpoint, Resources, addresses};

type Operations = Listing<stat::Operation>;

impl Endpoint {
    /// With at most `limit` operations in each list.
    pub fn snapshot(&self, resources: &Resources, limit: usize) -> stat::Endpoint {
        let mut survey = stat::Endpoint {
            matches_tags: true,
            receives: self.survey_receives(resources, limit),
            unexpected: self.survey_unexpected(limit),
            sends: self.survey_sends(limit),
            ..self.transport.snapshot(0)
        };
        let departed =
            self.ledger.routes.departed.iter().filter(|(key, _)| self.transport.find(**key).is_none());
        survey.peers.extend(departed.map(|(&key, departure)| ended(key, departure)));

        let addresses = self.ledger.address_vector.and_then(|index| resources.address_vectors.get(index));
        let lists = [&mut survey.receives, &mut survey.unexpected, &mut survey.sends];
        let named =
            lists.into_iter().flat_map(|list| &mut list.oldest).filter_map(|entry| entry.peer.as_mut());
        for party in named.chain(survey.peers.iter_mut().map(|peer| &mut peer.party)) {
            party.address =
                addresses.and_then(|addresses| self.ledger.routes.address_of(party.key, addresses));
        }
        survey
    }

    /// It makes no contact.
    pub fn peer_snapshot(&self, resources: &Resources, address: Address) -> Result<stat::Peer> {
        let routes = &self.ledger.routes;
        let key = routes
            .canonical(self.name_at(resources, address).ok_or_else(|| addresses::unknown(address))?.key());
        let live = self.transport.find(key).map(|peer| self.transport.peer_snapshot(peer));
        let peer = live.or_else(|| Some(ended(key, routes.departed.get(&key)?))).unwrap_or_default();
        Ok(stat::Peer { party: Party { address: Some(address), ..Party::new(key) }, ..peer })
    }

    pub fn totals(&self) -> [(Path, Counters); 4] {
        self.transport.totals(0)
    }

    fn survey_receives(&self, resources: &Resources, limit: usize) -> Operations {
        let shared = self.ledger.sharing.and_then(|sharing| resources.shared_receives.get(sharing.index));
        let own = self.ledger.inbox.all_queues().map(|queues| &queues.posted);
        let unmatched =
            own.chain(shared.into_iter().flat_map(|shared| &shared.posted)).map(|queue| posted(queue, limit));
        let matched =
            self.ledger.sessions.iter().map(|(_, session)| Listing::of(matched_receives(session), limit));
        let rounds = self.ledger.collectives.awaited().map(|address| stat::Operation {
            peer: self
                .name_at(resources, address)
                .and_then(|name| party(self.ledger.routes.canonical(name.key()))),
            ..stat::Operation::new(Kind::Collective, Wait::Message)
        });
        Listing::merge(matched.chain(unmatched).chain([Listing::of(rounds, limit)]), limit)
    }

    fn survey_unexpected(&self, limit: usize) -> Operations {
        let inbox = &self.ledger.inbox;
        let queues = inbox.all_queues().map(|queues| Listing {
            total: queues.unexpected.count(),
            oldest: queues
                .unexpected
                .oldest_first()
                .take(limit)
                .map(|held| message(&held.envelope, Wait::Receive))
                .collect(),
        });
        let claimed = inbox.claimed.values().map(|held| message(&held.envelope, Wait::Receive));
        Listing::merge(queues.chain([Listing::of(claimed, limit)]), limit)
    }

    fn survey_sends(&self, limit: usize) -> Operations {
        let queues = self.ledger.sessions.iter().filter_map(|(peer, session)| {
            let traffic = session.traffic.as_deref().filter(|traffic| !traffic.is_idle());
            let by_rdma = session.direct.iter().flat_map(|direct| direct.under_way().0);
            let by_rdma = by_rdma.map(|operation| request(operation, Wait::Payload));
            let is_connecting = traffic.is_some() && self.transport.is_connecting(peer);
            let in_frames = traffic.into_iter().flat_map(|traffic| blocked_sends(traffic, is_connecting));
            let mut sends = Listing::of(by_rdma.chain(in_frames), limit);
            sends.oldest.iter_mut().for_each(|send| send.peer = Some(self.transport.party(peer)));
            (sends.total > 0).then_some(sends)
        });
        Listing::merge(queues, limit)
    }
}

fn party(key: PeerKey) -> Option<Party> {
    (key != ANY_SOURCE).then(|| Party::new(key))
}

fn ended(key: PeerKey, departure: &Departure) -> stat::Peer {
    let (party, ending) = (Party::new(key), Some(departure.failure.to_string()));
    stat::Peer { party, path: Path::Ended, ending, ..Default::default() }
}

fn describe(flags: Flags, tag: Option<u64>, len: Option<usize>, wait: Wait) -> stat::Operation {
    let kinds = [
        (Flags::COLLECTIVE, Kind::Collective),
        (Flags::ATOMIC, Kind::Atomic),
        (Flags::READ, Kind::Read),
        (Flags::WRITE, Kind::Write),
        (Flags::TAGGED, Kind::Tagged),
    ];
    let kind =
        kinds.into_iter().find(|(flag, _)| flags.contains(*flag)).map_or(Kind::Message, |(_, kind)| kind);
    let (tag, bytes) = (tag.filter(|_| kind == Kind::Tagged), len.map(|len| len as u64));
    stat::Operation { tag, bytes, ..stat::Operation::new(kind, wait) }
}

fn posted(queue: &Posted<Receive>, limit: usize) -> Operations {
    let oldest = queue.oldest(limit).map(|(pattern, receive)| stat::Operation {
        peer: party(pattern.source),
        ignore: pattern.ignore,
        ..describe(receive.flags, Some(pattern.tag), Some(receive.buffer.len()), Wait::Message)
    });
    Listing { total: queue.count(), oldest: oldest.collect() }
}

fn message(envelope: &Envelope, wait: Wait) -> stat::Operation {
    stat::Operation {
        peer: party(envelope.label.source),
        data: envelope.flags.contains(Flags::DATA).then_some(envelope.data),
        ..describe(envelope.flags, Some(envelope.label.tag), Some(envelope.len as usize), wait)
    }
}

fn request(operation: &Operation, wait: Wait) -> stat::Operation {
    let tag = if let Target::Tag(tag) = operation.target { Some(tag) } else { None };
    describe(operation.ticket.flags, tag, Some(operation.buffer.len()), wait)
}

fn matched_receives(session: &Session) -> impl Iterator<Item = stat::Operation> {
    let in_frames = session.traffic.iter().flat_map(|traffic| {
        let arriving = traffic.arriving.iter().filter_map(|(arriving, _)| match arriving {
            Arriving::Matched(filling) => Some(filling),
            _ => None,
        });
        let pulled = traffic.expected.items.iter().filter_map(|expected| match &expected.awaiting {
            Awaiting::Message(filling) => Some(filling),
            _ => None,
        });
        let to_pull = traffic.notices.iter().filter_map(|notice| match notice {
            Notice::Pull { filling, .. } => Some(filling),
            _ => None,
        });
        arriving.chain(pulled).chain(to_pull)
    });
    let by_rdma = session.direct.iter().flat_map(|direct| direct.under_way().1);
    by_rdma.chain(in_frames).map(|filling| message(&filling.envelope, Wait::Payload))
}

/// Those that have come furthest first.
fn blocked_sends(traffic: &Traffic, is_connecting: bool) -> impl Iterator<Item = stat::Operation> {
    let offer =
        |offer: &Offer, wait| describe(offer.ticket.flags, Some(offer.tag), Some(offer.buffer.len()), wait);
    let mut offers: Vec<&Offer> = traffic.offers.iter().filter_map(|(_, offer)| offer.as_ref()).collect();
    offers.sort_unstable_by_key(|offer| offer.serial);
    let offered = offers.into_iter().map(move |offered| offer(offered, Wait::Receive));
    let pulled = traffic.answers.items.iter().filter_map(move |answer| match answer {
        Answer::Payload { offer: pulled, .. } => Some(offer(pulled, Wait::Room)),
        _ => None,
    });
    let unconfirmed =
        traffic.unconfirmed.iter().map(|(_, ticket)| describe(ticket.flags, None, None, Wait::Answer));
    let unanswered = traffic.expected.items.iter().filter_map(|expected| match &expected.awaiting {
        Awaiting::Read(ticket, buffer) => {
            Some(describe(ticket.flags, None, Some(buffer.len()), Wait::Answer))
        }
        Awaiting::Write(ticket) => Some(describe(ticket.flags, None, None, Wait::Answer)),
        Awaiting::Message(_) => None,
    });
    let queued = traffic.requests.items.iter().map(move |operation| match operation.ticket.flags {
        _ if is_connecting => request(operation, Wait::Contact),
        flags if flags.contains(Flags::FENCE) => request(operation, Wait::Fence),
        _ => request(operation, Wait::Room),
    });
    offered.chain(pulled).chain(unconfirmed).chain(unanswered).chain(queued)
}
