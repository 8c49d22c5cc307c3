//! An open session with one peer: both halves of the stream, and what is known of the peer's health.

use std::time::Duration;

use crate::sys::span::Span;
use crate::transport::frame::AWAITED;
use crate::transport::name::EndpointId;

use super::packet::{Header, Kind, Packet, Position};
use super::receiver::Receiver;
use super::records::{self, PREFIX_LEN};
use super::sender::Sender;
use super::{Counts, NEVER, Time, Wire};

#[derive(Debug)]
pub struct Session<A> {
    pub id: EndpointId,
    pub address: A,
    pub sender: Sender,
    pub receiver: Receiver,
    /// Where each stream began, ours and then theirs. They tell this session from another between the same ids.
    pub firsts: [Position; 2],
    /// Time spent waiting for an answer, as the ticks count it.
    pub silence: Duration,
    /// Time since the peer was last heard, likewise.
    pub idle_milliseconds: u32,
    pub expects_answer: bool,
    /// The poll in which `sends` were made.
    pub poll: u32,
    pub sends: u8,
    /// The last period in which the peer sent bulk.
    pub bulk_period: u32,
    /// In the engine's list of sessions with work or timers.
    pub listed: bool,
    /// Goodbyes sent, and when the next is due.
    pub parting: Option<(u8, Time)>,
}

impl<A: Copy> Session<A> {
    /// Appends a record, if there is room.
    #[inline]
    pub fn push(&mut self, kind: u16, words: &[u64], payload: Span<'_>, divisible: bool) -> bool {
        let len = PREFIX_LEN + 8 * words.len() + payload.len();
        if len > self.sender.room() {
            return false;
        }
        let backlog = &mut self.sender.backlog;
        backlog.reserve(len);
        backlog.append(records::prefix(kind, words.len(), payload.len(), divisible)[..].into());
        words.iter().for_each(|word| backlog.append(word.to_le_bytes()[..].into()));
        backlog.append(payload);
        if kind & AWAITED != 0 {
            self.sender.awaited = self.sender.backlog.end;
        }
        true
    }

    /// Bytes that have never been sent.
    pub fn unsent(&self) -> usize {
        (self.sender.backlog.end - self.sender.next) as usize
    }

    /// The payload with which one more record would complete a burst, or else the burst after it.
    pub fn rest_of_burst(&self) -> usize {
        let burst = self.sender.burst_len();
        burst - (self.unsent() + PREFIX_LEN) % burst
    }

    pub fn is_flushed(&self) -> bool {
        self.sender.backlog.start == self.sender.backlog.end
    }

    /// `template` has the kind, our id and the window.
    pub fn header(&self, template: Header) -> Header {
        self.receiver.report(Header {
            to: self.id.into(),
            position: Position::of(self.sender.next),
            ..template
        })
    }

    fn send_ack<W: Wire<Address = A>>(&self, wire: &mut W, header: Header, checked: bool) -> bool {
        let (flags, ranges) = self.receiver.ranges(self.sender.segment_len());
        wire.send(
            self.address,
            &[Packet::new(Header { flags: Kind::Ack as u8 | flags, ..header }, &ranges, checked)],
        )
    }

    /// Sends what is queued or due, and returns when to come again.
    pub fn transmit<W: Wire<Address = A>>(
        &mut self,
        wire: &mut W,
        now: Time,
        template: (Header, bool),
        counts: &mut Counts,
    ) -> Time {
        let ((template, checked), address) = (template, self.address);
        let header = self.header(template);
        let output = self.sender.transmit(now, header, &mut |packets| wire.send(address, packets));
        counts.resent_packets += output.resent as u64;
        self.expects_answer |= output.packets > 0;
        // Data packets acknowledge too, but only an `Ack` can answer a probe or show a gap.
        let is_due = now >= self.receiver.acknowledge_at;
        let is_acknowledged = if is_due { self.send_ack(wire, header, checked) } else { output.packets > 0 };
        if is_acknowledged {
            self.receiver.acknowledge_at = NEVER;
        }
        if output.blocked { now } else { self.sender.deadline().min(self.receiver.acknowledge_at) }
    }
}
