//! Makes sure that nothing waits for ever for a peer that is gone or silent.

use hashbrown::HashSet;

use crate::error::Failure;
use crate::path::frame::{Mark, Peer};
use crate::path::name::EndpointId;

use super::arrivals::Arrivals;
use super::inbox::Body;
use super::matching::ANY_SOURCE;
use super::routes::Departure;
use super::session::{Answer, Arriving, Awaiting, Notice, Traffic};
use super::{Endpoint, Resources};

impl Arrivals<'_> {
    /// Fails all that needed the peer.
    pub fn end_session(&mut self, peer: Peer, id: EndpointId, consumed: Mark, failure: Failure) {
        log::info!("{failure}");
        self.routes.forget_peer(peer);
        for held in self.inbox.held_mut() {
            if matches!(held.body, Body::Offered { peer: sender, .. } if sender == peer) {
                held.body = Body::Lost(failure.clone().into());
            }
        }
        let mut departure = Departure::new(failure);
        let Traffic { notices, requests, answers, unconfirmed, offers, expected, arriving, .. } =
            self.outlet.sessions.end(peer);
        let (delivered, undelivered): (Vec<_>, Vec<_>) =
            unconfirmed.into_iter().partition(|(mark, _)| consumed.has_reached(*mark));
        delivered.into_iter().for_each(|(_, ticket)| self.outlet.reports.transmitted(ticket));

        let mut awaiting: Vec<Awaiting> =
            expected.items.into_iter().map(|expected| expected.awaiting).collect();
        awaiting.extend(notices.into_iter().filter_map(|notice| match notice {
            Notice::Pull { filling, .. } => Some(Awaiting::Message(filling)),
            _ => None,
        }));
        if let Some((Arriving::Matched(filling), _)) = arriving {
            awaiting.push(Awaiting::Message(filling));
        }
        awaiting.into_iter().for_each(|awaiting| self.fail(awaiting, departure.blame()));

        let pulled = answers.items.into_iter().filter_map(|answer| match answer {
            Answer::Payload { offer, .. } => Some(offer),
            _ => None,
        });
        let offered =
            pulled.chain(offers.into_iter().filter_map(|(_, offer)| offer)).map(|offer| offer.ticket);
        let unsent = requests.items.into_iter().map(|operation| operation.ticket);
        for ticket in undelivered.into_iter().map(|(_, ticket)| ticket).chain(offered).chain(unsent) {
            self.outlet.reports.transmit_failed(ticket, departure.blame());
        }
        self.fail_receives_from(id, &mut departure);
        if self.outlet.addresses.find(id).is_some() {
            self.routes.departed.entry(id).or_insert(departure);
        }
    }

    fn fail_receives_from(&mut self, id: EndpointId, departure: &mut Departure) {
        if departure.is_failure() {
            let doomed = self
                .inbox
                .queues
                .each_mut()
                .map(|queues| queues.posted.extract(|wanted| wanted.source == id));
            for receive in doomed.into_iter().flatten() {
                self.inbox.fail(receive, None, departure.blame().clone(), &self.outlet);
            }
        }
    }
}

impl Endpoint {
    /// Checks on every peer that something waits for. Due about once a second, so that posting need not keep count.
    pub(crate) fn review(&mut self, resources: &mut Resources) {
        let mut awaited = HashSet::new();
        for (peer, session) in self.ledger.sessions.iter_mut() {
            session.traffic.take_if(|traffic| traffic.is_idle());
            awaited.extend(session.traffic.is_some().then_some(peer));
        }
        let patterns = self.ledger.inbox.queues.iter().flat_map(|queues| queues.posted.patterns());
        let mut previous = ANY_SOURCE;
        let sources =
            patterns.map(|pattern| pattern.source).filter(|&id| std::mem::replace(&mut previous, id) != id);
        let sources: HashSet<EndpointId> = sources.filter(|&id| id != ANY_SOURCE).collect();

        let strangers = std::mem::take(&mut self.awaited_strangers);
        for id in sources {
            let (transport, mut arrivals) = self.split(resources);
            let addresses = arrivals.outlet.addresses;
            if let Some(mut departure) = arrivals.routes.departed.remove(&id) {
                arrivals.fail_receives_from(id, &mut departure);
                arrivals.routes.departed.insert(id, departure);
            } else if let Some(peer) = transport.find(id) {
                awaited.insert(peer);
            } else if !strangers.contains(&id) {
                self.awaited_strangers.insert(id);
            } else if let Some(name) = addresses.find(id).and_then(|address| addresses.get(address)) {
                // Only a session can tell that a peer has died, so one that is slow to send gets one.
                transport.connect(name);
            }
        }
        awaited.into_iter().for_each(|peer| self.transport.await_peer(peer));
    }
}
