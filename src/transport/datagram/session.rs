//! An open session with one peer: both halves of the stream, and what is known of the peer's health.

use std::sync::Arc;

use crate::sys::span::Span;
use crate::sys::verbs::Arena;
use crate::transport::directory::EndpointNumber;
use crate::transport::frame::AWAITED;
use crate::transport::name::EndpointId;

use super::grants::Grant;
use super::packet::{Header, Kind, PARTIAL, Packet, Position};
use super::receiver::Receiver;
use super::records::{self, Delivery, PREFIX_LEN};
use super::refusal::Refusal;
use super::sender::Sender;
use super::{Counts, MILLISECOND, NEVER, Time, Wire};

/// Goodbyes end with an answer, or after this many, which take two seconds at most.
const GOODBYES: u8 = 16;
const MAX_GOODBYE_INTERVAL: Time = 250 * MILLISECOND;

/// How far the goodbyes of a session have come.
#[derive(Clone, Copy, Debug)]
pub(super) struct Goodbye {
    pub sent: u8,
    pub next_at: Time,
}

/// The datagram engine's state for one open session. `A` is the wire's kind of address.
///
/// Frames enter by [`Self::push`] and leave in [`Self::transmit`], which also sends acknowledgements and probes, and
/// says when it is next due. Arriving packets go straight to the two halves.
#[derive(Debug)]
pub(super) struct Session<A> {
    pub own_id: EndpointId,
    pub their_id: EndpointId,
    /// It is narrowed to keep a session small.
    pub endpoint_number: u32,
    pub address: A,
    pub sender: Sender,
    pub receiver: Receiver,
    /// Where each stream began. These tell this session from another between the same ids.
    pub own_first: Position,
    pub their_first: Position,
    /// How long we have waited for an answer, as the ticks count it.
    pub silent_milliseconds: u64,
    /// How long ago the peer was last heard, as the ticks count it.
    pub idle_milliseconds: u32,
    pub expects_answer: bool,
    /// ICMP has said that nothing listens at this address, and the peer has not been heard since.
    pub refused: Option<Box<(A, Refusal)>>,
    /// The poll in which `sends` were made.
    pub poll: u32,
    pub sends: u8,
    /// The last period in which the peer counted towards the grants.
    pub counted_period: u32,
    /// Whether it is in the engine's list of sessions with work or timers.
    pub is_scheduled: bool,
    pub goodbye: Option<Goodbye>,
}

impl<A: Copy> Session<A> {
    #[inline(always)]
    pub(super) fn endpoint_number(&self) -> EndpointNumber {
        self.endpoint_number as usize
    }

    #[inline]
    pub(super) fn note_heard(&mut self) {
        self.silent_milliseconds = 0;
        self.idle_milliseconds = 0;
        self.expects_answer = false;
        self.refused = None;
    }

    /// Appends a record, if there is room.
    #[inline]
    pub(super) fn push(
        &mut self,
        kind: u16,
        words: &[u64],
        payload: Span<'_>,
        delivery: Delivery,
        arena: Option<&Arc<Arena>>,
    ) -> bool {
        let len = PREFIX_LEN + 8 * words.len() + payload.len();
        if len > self.sender.room() {
            return false;
        }
        let backlog = &mut self.sender.backlog;
        backlog.reserve(len, arena);
        backlog.append(records::prefix(kind, words.len(), payload.len(), delivery)[..].into());
        for word in words {
            backlog.append(word.to_le_bytes()[..].into());
        }
        backlog.append(payload);
        if kind & AWAITED != 0 {
            self.sender.awaited = self.sender.backlog.end;
        }
        true
    }

    /// Returns how many bytes have never been sent.
    pub(super) fn unsent(&self) -> usize {
        (self.sender.backlog.end - self.sender.next) as usize
    }

    /// Returns the payload with which one more record would complete a burst, or else the burst after it.
    pub(super) fn rest_of_burst(&self) -> usize {
        let burst = self.sender.burst_len();
        burst - (self.unsent() + PREFIX_LEN) % burst
    }

    pub(super) fn is_acknowledged(&self) -> bool {
        self.sender.backlog.start == self.sender.backlog.end
    }

    /// Returns a header with the state of both streams. `grant` is how much the peer may have in flight.
    fn header(&self, kind: Kind, grant: Grant) -> Header {
        self.receiver.report(grant.stated_in(Header {
            position: Position::of(self.sender.next),
            ..Header::new(kind, self.own_id, self.their_id)
        }))
    }

    fn send_ack<W: Wire<Address = A>>(&self, wire: &mut W, mut header: Header) -> bool {
        let ranges = self.receiver.ranges(self.sender.segment_len());
        header.flags = Kind::Ack as u8 | if ranges.is_partial { PARTIAL } else { 0 };
        wire.send(self.address, &[Packet::new(header, &ranges.body, self.sender.checked)])
    }

    /// Sends what is queued or due, and returns when to come again.
    pub(super) fn transmit<W: Wire<Address = A>>(
        &mut self,
        wire: &mut W,
        now: Time,
        grant: Grant,
        counts: &mut Counts,
    ) -> Time {
        let address = self.address;
        let header = self.header(Kind::Data, grant);
        self.sender.choose_mtu(|bytes| wire.long_mtu(address, bytes));
        let output = self.sender.transmit(now, header, &mut |packets| wire.send(address, packets));
        counts.resent_packets += output.resent as u64;
        self.expects_answer |= output.packets > 0;
        // Data packets acknowledge too, but only an `Ack` can answer a probe or show a gap.
        let is_due = now >= self.receiver.acknowledge_at;
        let has_acknowledged = if is_due { self.send_ack(wire, header) } else { output.packets > 0 };
        if has_acknowledged {
            self.receiver.acknowledge_at = NEVER;
        }
        if output.blocked { now } else { self.sender.deadline().min(self.receiver.acknowledge_at) }
    }

    /// Sends a goodbye if one is due. Returns false once the last has gone unanswered.
    pub(super) fn repeat_goodbye<W: Wire<Address = A>>(
        &mut self,
        wire: &mut W,
        now: Time,
        grant: Grant,
    ) -> bool {
        let Some(Goodbye { sent, .. }) = self.goodbye.filter(|goodbye| now >= goodbye.next_at) else {
            return true;
        };
        if sent == GOODBYES {
            return false;
        }
        wire.send(self.address, &[Packet::new(self.header(Kind::Goodbye, grant), &[], self.sender.checked)]);
        let interval = self.sender.round_trip.probe_interval(sent, now).min(MAX_GOODBYE_INTERVAL);
        self.goodbye = Some(Goodbye { sent: sent + 1, next_at: now + interval });
        true
    }
}
