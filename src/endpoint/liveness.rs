//! Makes sure that nothing waits for ever for a peer that is gone or silent.

use hashbrown::HashSet;

use crate::error::Failure;
use crate::transport::Purpose;
use crate::transport::Transport as _;
use crate::transport::frame::{Peer, SequenceNumber};
use crate::transport::name::PeerKey;

use super::arrivals::Arrivals;
use super::inbox::Receive;
use super::matching::{ANY_SOURCE, Pattern, Posted};
use super::outlet::Outlet;
use super::routes::Departure;
use super::session::{Answer, Arriving, Awaiting, Notice, Traffic};
use super::{Endpoint, Ledger, Resources};

impl Arrivals<'_> {
    /// Fails all that needed the peer.
    pub fn end_session(&mut self, peer: Peer, key: PeerKey, consumed: SequenceNumber, failure: Failure) {
        log::info!("{failure}");
        self.outlet.routes.forget_peer(peer);
        self.inbox.forget_sender(peer, &failure);
        self.collectives.forget_sender(peer, &mut self.inbox.budget, self.outlet.sessions);
        let mut departure = Departure::new(failure, self.closing);
        let (mut unfinished, mut awaiting) =
            self.outlet.sessions.get(peer).direct.take().map(|direct| direct.end()).unwrap_or_default();
        let Traffic { notices, requests, answers, unconfirmed, offers, expected, arriving, .. } =
            self.outlet.sessions.end(peer);
        let (delivered, undelivered): (Vec<_>, Vec<_>) =
            unconfirmed.into_iter().partition(|(mark, _)| consumed.has_reached(*mark));
        delivered.into_iter().for_each(|(_, ticket)| self.outlet.reports.transmitted(ticket));

        awaiting.extend(expected.items.into_iter().map(|expected| expected.awaiting));
        for notice in notices {
            match notice {
                Notice::Pull { filling, .. } => awaiting.push(Awaiting::Message(filling)),
                Notice::Direct { completes, .. } => unfinished.extend(completes),
                Notice::Throttle(_) | Notice::Abandon => {}
            }
        }
        match arriving {
            Some((Arriving::Matched(filling), _)) => awaiting.push(Awaiting::Message(filling)),
            Some((Arriving::Collective(mut message), _)) => {
                message.forget_sender();
                message.release(&mut self.inbox.budget, self.outlet.sessions);
            }
            _ => {}
        }
        awaiting.into_iter().for_each(|awaiting| self.fail(awaiting, departure.blame()));

        let pulled = answers.items.into_iter().filter_map(|answer| match answer {
            Answer::Payload { offer, .. } => Some(offer),
            _ => None,
        });
        let offered =
            pulled.chain(offers.into_iter().filter_map(|(_, offer)| offer)).map(|offer| offer.ticket);
        let unsent = requests.items.into_iter().map(|operation| operation.ticket);
        for ticket in
            undelivered.into_iter().map(|(_, ticket)| ticket).chain(unfinished).chain(offered).chain(unsent)
        {
            self.outlet.reports.transmit_failed(ticket, departure.blame());
        }
        self.fail_receives_from(key, &mut departure);
        self.collectives.has_news = true;
        self.outlet.sessions.want_attention();
        if self.outlet.address_of(key).is_some() {
            self.outlet.routes.departed.insert(key, departure);
        }
    }

    /// Moves what waited for a socket address to the endpoint that was found there.
    pub fn merge(&mut self, (peer, alias): (Peer, PeerKey), (into, key): (Peer, PeerKey)) {
        self.outlet.routes.departed.remove(&key);
        if peer != into {
            self.outlet.routes.forget_peer(peer);
            let waiting = self.outlet.sessions.end(peer);
            let traffic = self.outlet.sessions.activate(into);
            traffic.requests.items.extend(waiting.requests.items);
            traffic.injects_queued += waiting.injects_queued;
            self.outlet.sessions.get(into).backlogged = true;
        }
        if alias != key && self.outlet.addresses.find(alias).is_some() {
            self.outlet.routes.aliases.insert(alias, key);
            // All are posted again, to keep their order.
            let rename = |pattern: Pattern| Pattern {
                source: if pattern.source == alias { key } else { pattern.source },
                ..pattern
            };
            let all: Vec<_> = self
                .inbox
                .all_posted()
                .map(|(context_index, posted)| (context_index, posted.extract(|_| true)))
                .collect();
            for (context_index, receives) in all {
                receives.into_iter().for_each(|(pattern, receive)| {
                    self.inbox.post(context_index, rename(pattern), receive, &mut self.outlet)
                });
            }
            for posted in self.shared.iter_mut().flat_map(|shared| &mut shared.posted) {
                posted
                    .extract(|_| true)
                    .into_iter()
                    .for_each(|(pattern, receive)| posted.push(rename(pattern), receive));
            }
        }
    }

    fn fail_receives_from(&mut self, key: PeerKey, departure: &mut Departure) {
        if departure.is_failure() {
            let (posted, outlet) = self.all_posted();
            for (context_index, posted) in posted {
                for (_, receive) in posted.extract(|wanted| wanted.source == key) {
                    outlet.fail_unmatched(receive, context_index, departure.blame().clone());
                }
            }
        }
    }

    /// The shared receives too.
    pub(super) fn all_posted(&mut self) -> (impl Iterator<Item = (u8, &mut Posted<Receive>)>, &Outlet<'_>) {
        let shared = self
            .shared
            .as_deref_mut()
            .into_iter()
            .flat_map(|shared| &mut shared.posted)
            .map(|posted| (0, posted));
        (self.inbox.all_posted().chain(shared), &self.outlet)
    }
}

impl Endpoint {
    /// Checks on every peer that something waits for. Due about once a second, so that posting need not keep count.
    pub(crate) fn review(&mut self, resources: &mut Resources) {
        let mut awaited = HashSet::new();
        for (peer, session) in self.ledger.sessions.iter_mut() {
            session.direct.iter_mut().for_each(|direct| direct.review());
            let is_direct_busy = session.direct.as_ref().is_some_and(|direct| direct.is_busy());
            let is_idle = !is_direct_busy && session.traffic.as_ref().is_none_or(|traffic| traffic.is_idle());
            // The number of a withdrawn offer must be remembered, but nothing waits for its pull.
            session.traffic.take_if(|traffic| is_idle && traffic.offers.is_empty());
            awaited.extend((!is_idle && session.traffic.is_some()).then_some(peer));
        }
        awaited
            .extend(self.ledger.collectives.awaited().filter_map(|address| self.ledger.routes.get(address)));
        self.forget_strangers();
        self.review_budget(resources);
        let (_, mut arrivals) = self.split(resources);
        let patterns = arrivals.all_posted().0.flat_map(|(_, posted)| posted.patterns());
        let mut previous = ANY_SOURCE;
        let sources = patterns
            .map(|pattern| pattern.source)
            .filter(|&key| std::mem::replace(&mut previous, key) != key);
        let sources: HashSet<PeerKey> = sources.filter(|&key| key != ANY_SOURCE).collect();

        let strangers = std::mem::take(&mut self.awaited_strangers);
        for key in sources {
            let (transport, mut arrivals) = self.split(resources);
            let address = arrivals.outlet.address_of(key);
            if let Some(peer) = transport.find(key) {
                awaited.insert(peer);
            } else if let Some(mut departure) = arrivals.outlet.routes.departed.remove(&key) {
                arrivals.fail_receives_from(key, &mut departure);
                arrivals.outlet.routes.departed.insert(key, departure);
            } else if !strangers.contains(&key) {
                self.awaited_strangers.insert(key);
            } else if let Some(name) = address.and_then(|address| arrivals.outlet.addresses.get(address)) {
                // Only a session can tell that a peer has died, so one that is slow to send gets one.
                transport.connect(0, name, Purpose::Monitor);
            }
        }
        self.transport.review(awaited);
    }

    /// A name is needed for as long as a message from it may yet complete.
    fn forget_strangers(&mut self) {
        let Self { transport, ledger: Ledger { routes, inbox, .. }, .. } = self;
        if routes.strangers.keys().any(|&key| transport.find(key).is_none()) {
            let waiting: HashSet<PeerKey> = inbox.held_mut().map(|held| held.envelope.label.source).collect();
            routes.strangers.retain(|key, _| waiting.contains(key) || transport.find(*key).is_some());
        }
    }
}
