//! Posting sends, writes and reads.

use crate::completion::{Address, Flags};
use crate::error::{Error, Failure, Result};
use crate::sys::buffer::Buffer;
use crate::sys::span::Span;
use crate::transport::frame::{MAX_PAYLOAD, Peer};
use crate::transport::{Host as _, Transport as _};

use super::addresses::unknown;
use super::limits::{
    BYTES_BETWEEN_POLLS, INJECT_BACKLOG, LEAST_COUNTED, LONG_LIMIT, MESSAGE_OVERHEAD, Throttle,
};
use super::pressure::Presence;
use super::reports::{Route, Ticket};
use super::session::{Operation, Target};
use super::wire::AWAITS_DELIVERY;
use super::{Endpoint, INJECT_LIMIT, Ledger, Resources, wire};
use crate::transport::Purpose;

impl Ticket {
    /// Whether a send of `len` bytes can skip the queue.
    #[inline(always)]
    pub fn leaves_at_once(self, len: usize) -> bool {
        let limit = if self.flags.contains(Flags::INJECT) { INJECT_LIMIT } else { MAX_PAYLOAD };
        len <= limit && !self.flags.intersects(Flags::FENCE | Flags::MATCH_COMPLETE | Flags::ROUTED)
    }
}

impl Endpoint {
    /// The usual case of [`Self::transmit_by`]: a message that leaves as one frame. False if it is not that, and nothing
    /// was done. Everything here fits in registers, because a store to the stack waits behind the ring's.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        resources: &mut Resources,
        to: Address,
        ticket: Ticket,
        words: [u64; 2],
        payload: Span<'_>,
    ) -> bool {
        let Ledger { routes, sessions, reports, .. } = &mut self.ledger;
        let Some(peer) = routes.get(to).filter(|&peer| sessions.is_clear(peer)) else { return false };
        if !ticket.leaves_at_once(payload.len())
            || !self.transport.send(peer, wire::kind(wire::SHORT, ticket.flags), &words, payload)
        {
            return false;
        }
        if ticket.flags.intersects(AWAITS_DELIVERY) {
            sessions.activate(peer).unconfirmed.push_back((self.transport.sent(peer), ticket));
            self.transport.await_room(peer);
        } else {
            reports.transmitted(ticket);
        }
        self.listen_for_throttle(resources, peer, payload.len());
        true
    }

    /// Only an inject can be told to try again; anything else queues.
    pub fn transmit_by(
        &mut self,
        resources: &mut Resources,
        to: Address,
        mut operation: Operation,
        route: Route,
    ) -> Result<()> {
        if let (Target::Tag(tag), Some(payload), true) =
            (operation.target, operation.buffer.whole(), route.is_default())
            && self.send_at_once(resources, to, operation.ticket, [tag, operation.data], payload)
        {
            return Ok(());
        }
        let (to, context_index) = self.split_address(resources, to);
        if !route.is_default() {
            operation.ticket = self.ledger.reports.enrol(operation.ticket, route);
        }
        let ticket = operation.ticket;
        self.queue(resources, to, Operation { context_index, ..operation })
            .inspect_err(|_| _ = self.ledger.reports.resolve(ticket, true))
    }

    /// The address in the address vector, and the receive context that its high bits name.
    pub(super) fn split_address(&self, resources: &Resources, address: Address) -> (Address, u8) {
        let bits =
            self.ledger.address_vector.map_or(0, |index| resources.address_vectors[index].context_bits);
        match address.checked_shr(64 - bits).filter(|&context_index| context_index < wire::CONTEXTS as u64) {
            Some(context_index) => (address & u64::MAX >> bits, context_index as u8),
            None => (address, 0),
        }
    }

    pub fn check_address(&self, resources: &Resources, to: Address) -> Result<()> {
        self.name_at(resources, self.split_address(resources, to).0).map(drop).ok_or_else(|| unknown(to))
    }

    #[inline]
    pub(super) fn listen_for_throttle(&mut self, resources: &mut Resources, peer: Peer, sent: usize) {
        self.bytes_unheard += sent.max(LEAST_COUNTED);
        if self.bytes_unheard > BYTES_BETWEEN_POLLS {
            self.interrupt_run(resources, peer);
        }
    }

    #[inline(never)]
    fn interrupt_run(&mut self, resources: &mut Resources, peer: Peer) {
        self.transport.suspend_run(peer);
        self.poll_while_posting(resources);
        self.transport.resume_run(peer);
    }

    fn poll_while_posting(&mut self, resources: &mut Resources) {
        self.bytes_unheard = 0;
        self.progress(resources);
    }

    pub(super) fn queue(
        &mut self,
        resources: &mut Resources,
        to: Address,
        mut operation: Operation,
    ) -> Result<()> {
        let (is_inject, len) = (operation.ticket.flags.contains(Flags::INJECT), operation.buffer.len());
        if is_inject && len > INJECT_LIMIT {
            return Err(Error::Invalid(format!(
                "an inject of {len} bytes is over the limit of {INJECT_LIMIT}"
            )));
        }
        let peer = match self.session_for(resources, to)? {
            Ok(peer) => peer,
            Err(failure) => {
                self.ledger.reports.transmit_failed(operation.ticket, &failure);
                return Ok(());
            }
        };
        if is_inject {
            if self.ledger.sessions.traffic(peer).injects_queued >= INJECT_BACKLOG {
                // Two applications that flood each other may do nothing but try again.
                self.note_presence(resources, Presence::Poll);
                self.poll_while_posting(resources);
                return Err(Error::Again);
            }
            operation.buffer = Buffer::owned(operation.buffer.to_vec());
            if !self.ledger.reports.is_observed(operation.ticket) {
                // Nothing would keep the application from piling up copies that wait for a match.
                operation.ticket.flags -= Flags::MATCH_COMPLETE;
            }
        }
        let is_owned = operation.buffer.is_owned();
        let needs_poll = !operation.ticket.flags.intersects(Flags::SILENT | Flags::READ);
        if is_owned {
            self.ledger.sessions.traffic(peer).injects_queued += len + MESSAGE_OVERHEAD;
        }
        self.ledger.sessions.activate(peer).requests.items.push_back(operation);
        self.ledger.sessions.get(peer).backlogged = true;
        self.advance_peer(resources, peer);
        if is_owned && self.ledger.sessions.get(peer).backlogged {
            // The application owes an inject no poll.
            self.transport.wake_helper_soon();
        }
        if needs_poll {
            // An offer leaves no payload with the receiver, but a run of them should be answered soon.
            let eager_limit = Throttle::Off.eager_limit(self.transport.is_on_udp(peer));
            self.listen_for_throttle(resources, peer, if len > eager_limit { LONG_LIMIT } else { len });
        }
        Ok(())
    }

    /// The session with a peer, or why it has ended.
    pub(super) fn session_for(
        &mut self,
        resources: &Resources,
        to: Address,
    ) -> Result<std::result::Result<Peer, Failure>> {
        if let Some(peer) = self.ledger.routes.get(to) {
            return Ok(Ok(peer));
        }
        let name = self.name_at(resources, to).ok_or_else(|| unknown(to))?;
        let key = self.ledger.routes.canonical(name.key());
        let known = self.transport.find(key);
        let peer = match (known, self.ledger.routes.departed.get_mut(&key)) {
            (Some(peer), _) if name.socket().is_some() => peer,
            (_, None) => self.transport.connect(0, name, Purpose::Send),
            (_, Some(_)) if name.socket().is_some() => self.transport.connect(0, name, Purpose::SendAgain),
            (_, Some(departure)) => return Ok(Err(departure.blame().clone())),
        };
        self.ledger.routes.set(to, peer);
        Ok(Ok(peer))
    }
}
