//! What an engine is set up with, and the packets that it can send without a session.

use std::mem::offset_of;

use zerocopy::IntoBytes;

use crate::transport::directory::{LocalEndpoint, Process};
use crate::transport::name::Name;
use crate::transport::secret::{Claim, Medium};

use super::packet::{Header, Introduction, Kind, Packet, Reason};
use super::{ByCarrier, Wire};

/// What holds for all the endpoints of an engine.
pub struct Config {
    /// Peers are told of it, for their messages.
    pub process: Process,
    /// How many bytes of payload each carrier's receive buffers hold.
    pub receive_capacity: ByCarrier<usize>,
    /// Whether every datagram carries a checksum.
    pub checked: bool,
    /// It picks where a stream starts, of which 48 bits count.
    pub first_position: fn(&mut fastrand::Rng) -> u64,
}

impl Config {
    /// Sends `header` with an introduction of the endpoint `from`. Returns false if there was no room.
    pub fn introduce<W: Wire>(
        &self,
        wire: &mut W,
        to: W::Address,
        from: &LocalEndpoint,
        header: Header,
    ) -> bool {
        let proof = from.secret.prove(claim(&from.name, &header));
        let introduction = Introduction::new(from.name, proof, &self.process, wire.mtu(to));
        self.send(wire, to, header, introduction.as_bytes())
    }

    pub fn reset<W: Wire>(&self, wire: &mut W, to: W::Address, offender: &Header, reason: Reason) {
        self.send(wire, to, offender.reply(Kind::Reset), reason.as_bytes());
    }

    /// Sends a packet that is no part of a stream, and so is repeated by whoever needs it to arrive. Returns false if
    /// there was no room.
    pub fn send<W: Wire>(&self, wire: &mut W, to: W::Address, header: Header, body: &[u8]) -> bool {
        wire.send(to, &[Packet::new(header, body, self.checked)])
    }
}

/// Whether the sender of a datagram has the `auth_key` of `local`.
pub(crate) fn has_key_of(local: &LocalEndpoint, header: &Header, theirs: &Introduction) -> bool {
    local.secret.accepts(claim(&theirs.name, header), &theirs.proof)
}

/// The fresh values are the header's two positions: the sender's random first one, and in an answer the caller's.
fn claim<'a>(from: &'a Name, header: &'a Header) -> Claim<'a> {
    let fresh = &header.as_bytes()[offset_of!(Header, position)..offset_of!(Header, serial)];
    Claim { medium: Medium::Datagram, kind: header.kind_bits(), from, to: header.to.get(), fresh }
}
