//! What an engine is set up with, and the packets that it can send without a session.

use std::mem::offset_of;
use std::sync::Arc;

use zerocopy::IntoBytes;

use crate::sys::verbs::Arena;
use crate::transport::directory::{LocalEndpoint, Process};
use crate::transport::name::Name;
use crate::transport::secret::{Claim, Medium};

use super::packet::{Header, Introduction, Kind, Packet, Reason, overhead};
use super::{ByCarrier, Capacity, Wire};

/// What holds for all the endpoints of an engine.
pub struct Config {
    /// Peers are told of it, for their messages.
    pub process: Process,
    pub receive_capacity: ByCarrier<Capacity>,
    /// Sessions on the preferred carrier keep their resend copies here, as far as there is room.
    pub arena: Option<Arc<Arena>>,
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
        let mtu = wire.mtu(to);
        let introduction = Introduction::new(from.name, proof, &self.process, mtu);
        // Whoever asks at a socket address gets no more than it needs to say hello.
        let is_of_session = header.to != 0 && header.kind_bits() != Kind::Identity as u8;
        let room = mtu.saturating_sub(overhead(self.checked) + size_of::<Introduction>());
        let wires_part = if is_of_session { wire.introduction(room) } else { Vec::new() };
        self.send(wire, to, header, &[introduction.as_bytes(), &wires_part].concat())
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
