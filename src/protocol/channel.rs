//! The protocol's state for each session: its queues, its throttles and its bulk connection.

use crate::transport::Transport;
use crate::transport::frame::{EndpointIndex, Peer};
use crate::transport::name::PeerKey;

use super::bulk::state::BulkState;
use super::connection::frame::ConnectionFrame;
use super::headers::RemoteAddress;
use super::in_flight::{Control, InFlight, Revocation};
use super::limits::Throttle;
use super::matching::message::MatchedReceive;
use super::request::Request;

/// One sender's part of its receiver's budget.
#[derive(Debug, Default)]
pub(crate) struct Account {
    pub held_bytes: usize,
    /// So many bytes have come since the sender was told to stop.
    pub overrun: usize,
    /// The sender has been asked for this.
    pub throttle: Throttle,
}

impl Account {
    pub(crate) fn is_stopped(&self) -> bool {
        self.throttle == Throttle::Stop
    }
}

/// All that an endpoint has under way with one peer. Messages, RMA, collectives and active messages share it, and so
/// share its order and its flow control.
#[derive(Debug, Default)]
pub(crate) struct Channel {
    /// Caches [`InFlight::is_backlogged`] for the fast path. Whoever queues a request sets it, and the scheduler
    /// clears it.
    pub is_backlogged: bool,
    /// The peer has asked this endpoint for this.
    pub throttle: Throttle,
    is_listed: bool,
    /// Something has been started since [`Self::is_owed_answer`] was last found false, which takes longer to ask.
    pub may_be_owed_answer: bool,
    /// An active message has come from the peer.
    pub has_heard_active: bool,
    /// The peer's key, once an active message has been sent to it. It tells whether a cached index is still that peer's.
    pub active_key: PeerKey,
    pub account: Account,
    pub in_flight: Option<Box<InFlight>>,
    pub bulk: Option<Box<BulkState>>,
}

impl Channel {
    /// Whether a request may skip the queue. Every fast path asks this.
    #[inline(always)]
    pub(crate) fn is_clear(&self) -> bool {
        !self.is_backlogged & (self.throttle < Throttle::All)
    }

    /// Returns the queues, which are made when they are first needed.
    #[inline(always)]
    fn in_flight(&mut self) -> &mut InFlight {
        match self.in_flight {
            Some(ref mut in_flight) => in_flight,
            None => self.make_queues(),
        }
    }

    #[cold]
    #[inline(never)]
    fn make_queues(&mut self) -> &mut InFlight {
        self.in_flight.insert(Box::default())
    }

    /// Whether the next poll will work on it.
    pub(crate) fn is_listed(&self) -> bool {
        self.is_listed
    }

    /// Returns the queues for an atomic or a short write that is to skip them. It may not while too many responses are
    /// due, or while a bulk write to its bytes may yet be repeated.
    #[inline(always)]
    pub(crate) fn admit_update(
        &mut self,
        start: RemoteAddress,
        len: usize,
        fetched: usize,
    ) -> Option<&mut InFlight> {
        self.may_be_owed_answer = true;
        if self.bulk.as_ref().is_some_and(|bulk| bulk.holds_back(start, len, self.in_flight.as_deref())) {
            return None;
        }
        Some(self.in_flight()).filter(|in_flight| in_flight.may_request_response(fetched))
    }

    /// Whether the peer may still be copying memory that has been withdrawn from it. It stops, and waits for its copies,
    /// before it consumes our Disconnect.
    pub(crate) fn is_revoking<T: Transport>(&mut self, transport: &mut T, peer: Peer) -> bool {
        let Some(in_flight) = &mut self.in_flight else { return false };
        if in_flight.revocation == Some(Revocation::Queued) && in_flight.control.is_empty() {
            in_flight.revocation = Some(Revocation::Sent(transport.sent(peer)));
        }
        in_flight.revocation.take_if(
            |state| matches!(*state, Revocation::Sent(mark) if transport.consumed(peer).has_reached(mark)),
        );
        in_flight.revocation.is_some()
    }

    /// Whether something waits for the peer to take a step that may need nothing of its application.
    fn is_owed_answer(&self) -> bool {
        self.in_flight.as_ref().is_some_and(|in_flight| {
            !(in_flight.awaiting_response.items.is_empty() && in_flight.awaiting_delivery.is_empty())
                || in_flight.is_first_request_rma()
                || self
                    .bulk
                    .as_ref()
                    .is_some_and(|bulk| bulk.mover.awaits_lender() || !bulk.lender.is_empty())
                || in_flight.revocation.is_some()
        })
    }

    /// Whether polls must work on it though no frame comes.
    #[inline]
    fn needs_polling(&self) -> bool {
        self.in_flight.as_ref().is_some_and(|in_flight| in_flight.awaits_room())
            || self.bulk.as_ref().is_some_and(|bulk| bulk.needs_polling())
    }
}

/// The channels of one transport, by [`Peer`] index, and the lists of what the next poll must work on. A channel or an
/// endpoint that is on no list costs a poll nothing.
#[derive(Debug, Default)]
pub(crate) struct Channels {
    all: Vec<Channel>,
    listed_peers: Vec<Peer>,
    listed_endpoints: Vec<EndpointIndex>,
}

impl Channels {
    /// Returns the channel if it has been used.
    #[inline(always)]
    pub(crate) fn find(&self, peer: Peer) -> Option<&Channel> {
        self.all.get(peer)
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, peer: Peer) -> &mut Channel {
        if self.all.len() <= peer {
            self.grow(peer);
        }
        &mut self.all[peer]
    }

    #[cold]
    fn grow(&mut self, peer: Peer) {
        self.all.resize_with(peer + 1, Channel::default);
    }

    /// Whether this side has told `peer` to stop sending.
    pub(crate) fn is_stopped(&self, peer: Peer) -> bool {
        self.find(peer).is_some_and(|channel| channel.account.is_stopped())
    }

    #[inline(always)]
    pub(crate) fn in_flight(&mut self, peer: Peer) -> &mut InFlight {
        self.get(peer).in_flight()
    }

    /// Returns the same as [`Self::in_flight`], for adding something that a poll must send or watch.
    #[inline(always)]
    pub(crate) fn schedule(&mut self, peer: Peer) -> &mut InFlight {
        if !std::mem::replace(&mut self.get(peer).is_listed, true) {
            self.listed_peers.push(peer);
        }
        self.in_flight(peer)
    }

    /// Queues a request, which no fast path may overtake from now on.
    #[inline(always)]
    pub(crate) fn push_request(&mut self, peer: Peer, request: Request) {
        self.schedule(peer).push_request(request);
        self.all[peer].is_backlogged = true;
    }

    /// Answers an RTS that a receive has matched.
    pub(crate) fn queue_cts(&mut self, sender: Peer, matched: MatchedReceive, rts_id: u64) {
        let in_flight = self.schedule(sender);
        let receive = in_flight.operations.insert_incoming(matched);
        in_flight.control.push_back(Control::Cts { receive, rts_id });
    }

    /// Queues a connection's frame, which no message of that connection may overtake.
    pub(crate) fn push_connection_frame(&mut self, peer: Peer, frame: ConnectionFrame, payload: &[u8]) {
        self.schedule(peer).control.push_back(Control::Connection { frame, payload: payload.into() });
        self.all[peer].is_backlogged = true;
    }

    pub(crate) fn peers_that_owe_answers(&mut self) -> impl Iterator<Item = Peer> {
        let candidates = self.all.iter_mut().enumerate().filter(|(_, channel)| channel.may_be_owed_answer);
        candidates.filter_map(|(peer, channel)| {
            channel.may_be_owed_answer = channel.is_owed_answer();
            channel.may_be_owed_answer.then_some(peer)
        })
    }

    pub(crate) fn peers_with_bulk(&self) -> Vec<Peer> {
        (0..self.all.len()).filter(|&peer| self.all[peer].bulk.is_some()).collect()
    }

    /// Does what [`Self::schedule`] does, and returns the bulk state too.
    pub(crate) fn schedule_bulk(&mut self, peer: Peer) -> (&mut BulkState, &mut InFlight) {
        self.schedule(peer);
        let Channel { bulk, in_flight, .. } = &mut self.all[peer];
        (bulk.get_or_insert_default(), in_flight.get_or_insert_default())
    }

    /// Has the next poll do an endpoint's work that belongs to no one peer.
    pub(crate) fn schedule_endpoint(&mut self, endpoint: EndpointIndex) {
        if !self.listed_endpoints.contains(&endpoint) {
            self.listed_endpoints.push(endpoint);
        }
    }

    pub(crate) fn unschedule_endpoint(&mut self, endpoint: EndpointIndex) {
        self.listed_endpoints.retain(|&listed| listed != endpoint);
    }

    pub(crate) fn next_scheduled_endpoint(&mut self) -> Option<EndpointIndex> {
        self.listed_endpoints.pop()
    }

    #[inline(always)]
    pub(crate) fn has_scheduled_work(&self) -> bool {
        self.listed_peers.len() | self.listed_endpoints.len() != 0
    }

    /// Calls `work` for each scheduled channel, and keeps those on the list that need another poll.
    #[inline(always)]
    pub(crate) fn run_scheduled(&mut self, mut work: impl FnMut(Peer, &mut Channel)) {
        let mut kept = 0;
        // `Vec::retain` would do, but its closure is not inlined.
        for position in 0..self.listed_peers.len() {
            let peer = self.listed_peers[position];
            let channel = &mut self.all[peer];
            work(peer, channel);
            channel.is_listed = channel.needs_polling();
            self.listed_peers[kept] = peer;
            kept += usize::from(channel.is_listed);
        }
        self.listed_peers.truncate(kept);
    }

    pub(crate) fn scheduled(&self) -> impl Iterator<Item = &Channel> {
        self.listed_peers.iter().map(|&peer| &self.all[peer])
    }

    /// Takes the channel of a session that has ended, and leaves a fresh one for the next with its index.
    pub(crate) fn remove(&mut self, peer: Peer) -> Channel {
        let channel = std::mem::take(self.get(peer));
        if channel.is_listed {
            self.listed_peers.retain(|&listed| listed != peer);
        }
        channel
    }
}
