//! Who an engine is, and the packets that it can send without a session.

use zerocopy::IntoBytes;

use crate::path::secret::Secret;

use super::packet::{Header, Introduction, Kind, Packet, Reason};
use super::{ByCarrier, Wire};

pub struct Config {
    pub introduction: Introduction,
    pub secret: Secret,
    /// The payload that the receive buffer holds.
    pub receive_capacity: ByCarrier<usize>,
    /// Every datagram carries a checksum.
    pub checked: bool,
    /// Picks where a stream starts, of which 48 bits count.
    pub first_position: fn(&mut fastrand::Rng) -> u64,
}

impl Config {
    pub fn introduce<W: Wire>(&self, wire: &mut W, to: W::Address, header: Header) -> bool {
        let introduction = Introduction { mtu: (wire.mtu(to) as u16).into(), ..self.introduction };
        self.send(wire, to, header, introduction.as_bytes())
    }

    pub fn reset<W: Wire>(&self, wire: &mut W, to: W::Address, offender: &Header, reason: Reason) {
        self.send(wire, to, offender.reply(Kind::Reset), &[reason as u8]);
    }

    /// For packets that are repeated if lost. False if there was no room.
    pub fn send<W: Wire>(&self, wire: &mut W, to: W::Address, header: Header, body: &[u8]) -> bool {
        wire.send(to, &[Packet::new(header, body, self.checked)])
    }
}
