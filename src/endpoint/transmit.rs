//! Posting sends, writes and reads.

use crate::completion::{Address, Flags};
use crate::error::{Error, Result};
use crate::path::frame::{MAX_PAYLOAD, Peer};
use crate::sys::buffer::Buffer;

use super::budget::{BYTES_BETWEEN_POLLS, FREE_PAYLOAD, INJECT_BACKLOG, INJECT_OVERHEAD};
use super::departures::AWAITS_DELIVERY;
use super::session::{Operation, Target};
use super::{Endpoint, INJECT_LIMIT, Resources, wire};

impl Endpoint {
    /// Only an inject can be told to try again; anything else queues.
    #[inline(always)]
    pub fn transmit(&mut self, resources: &mut Resources, to: Address, operation: Operation) -> Result<()> {
        let Operation { ticket, data, target, ref buffer } = operation;
        if let (Target::Tag(tag), Some(payload), Some(peer)) = (target, buffer.whole(), self.routes.get(to))
            && payload.len() <= if ticket.flags.contains(Flags::INJECT) { INJECT_LIMIT } else { MAX_PAYLOAD }
            && !ticket.flags.intersects(Flags::FENCE | Flags::MATCH_COMPLETE)
            && let session = self.sessions.get(peer)
            && !(session.backlogged | session.throttled)
            && self.transport.send(peer, wire::kind(wire::SHORT, ticket.flags), &[tag, data], payload)
        {
            if ticket.flags.intersects(AWAITS_DELIVERY) {
                self.sessions.activate(peer).unconfirmed.push_back((self.transport.sent(peer), ticket));
            } else {
                self.reports.transmitted(ticket);
            }
            if payload.len() > FREE_PAYLOAD {
                self.listen_for_throttle(resources, payload.len());
            }
            return Ok(());
        }
        self.queue(resources, to, operation)
    }

    #[inline]
    fn listen_for_throttle(&mut self, resources: &mut Resources, sent: usize) {
        self.bytes_unheard += sent;
        if self.bytes_unheard > BYTES_BETWEEN_POLLS {
            self.poll_while_posting(resources);
        }
    }

    #[inline(never)]
    fn poll_while_posting(&mut self, resources: &mut Resources) {
        self.bytes_unheard = 0;
        self.progress(resources);
    }

    #[inline(never)]
    fn queue(&mut self, resources: &mut Resources, to: Address, mut operation: Operation) -> Result<()> {
        let (is_inject, len) = (operation.ticket.flags.contains(Flags::INJECT), operation.buffer.len());
        if is_inject && len > INJECT_LIMIT {
            return Err(Error::Invalid(format!(
                "an inject of {len} bytes is over the limit of {INJECT_LIMIT}"
            )));
        }
        let Some(peer) = self.route(resources, to, &operation)? else { return Ok(()) };
        if is_inject {
            if !self.admits_inject(peer, len) {
                self.poll_while_posting(resources);
                return Err(Error::Again);
            }
            operation.buffer = Buffer::owned(operation.buffer.to_vec());
            self.sessions.traffic(peer).injects_queued += len + INJECT_OVERHEAD;
        }
        self.sessions.activate(peer).requests.items.push_back(operation);
        self.sessions.get(peer).backlogged = true;
        self.advance_peer(resources, peer);
        if is_inject && self.sessions.get(peer).backlogged {
            // The application owes an inject no poll.
            self.transport.watch().hurry();
        }
        self.listen_for_throttle(resources, len.min(super::LONG_LIMIT));
        Ok(())
    }

    fn admits_inject(&mut self, peer: Peer, len: usize) -> bool {
        let is_paced = self.sessions.get(peer).throttled && len > FREE_PAYLOAD;
        self.sessions.traffic(peer).injects_queued < INJECT_BACKLOG && (!is_paced || self.pacer.admits())
    }

    /// The session for an operation. `None` if that has ended, and the operation has been failed.
    fn route(&mut self, resources: &Resources, to: Address, operation: &Operation) -> Result<Option<Peer>> {
        if let Some(peer) = self.routes.get(to) {
            return Ok(Some(peer));
        }
        let name = self.addresses(resources)?.get(to)?;
        if let Some(departure) = self.routes.departed.get_mut(&name.id()) {
            self.reports.transmit_failed(operation.ticket, departure.blame());
            return Ok(None);
        }
        let peer = self.transport.connect(name);
        self.routes.set(to, peer);
        Ok(Some(peer))
    }
}
