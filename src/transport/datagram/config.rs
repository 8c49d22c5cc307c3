//! Who an engine is, and the packets that it can send without a session.

use std::mem::offset_of;

use zerocopy::IntoBytes;

use crate::transport::name::Name;
use crate::transport::secret::{Claim, Medium, Secret};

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
        let proof = self.secret.prove(claim(&self.introduction.name, &header));
        let introduction = Introduction { proof, mtu: (wire.mtu(to) as u16).into(), ..self.introduction };
        self.send(wire, to, header, introduction.as_bytes())
    }

    /// Whether the sender of a datagram has our `auth_key`.
    pub fn accepts(&self, header: &Header, theirs: &Introduction) -> bool {
        self.secret.accepts(claim(&theirs.name, header), &theirs.proof)
    }

    pub fn reset<W: Wire>(&self, wire: &mut W, to: W::Address, offender: &Header, reason: Reason) {
        self.send(wire, to, offender.reply(Kind::Reset), &[reason as u8]);
    }

    /// For packets that are repeated if lost. False if there was no room.
    pub fn send<W: Wire>(&self, wire: &mut W, to: W::Address, header: Header, body: &[u8]) -> bool {
        wire.send(to, &[Packet::new(header, body, self.checked)])
    }
}

/// The fresh values are the header's two positions: the sender's random first one, and in an answer the caller's.
fn claim<'a>(from: &'a Name, header: &'a Header) -> Claim<'a> {
    let fresh = &header.as_bytes()[offset_of!(Header, position)..offset_of!(Header, serial)];
    Claim { medium: Medium::Datagram, kind: header.kind_bits(), from, to: header.to.get(), fresh }
}
