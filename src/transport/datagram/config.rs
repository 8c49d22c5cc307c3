//! What an engine is set up with, and the packets that it can send without a session.

use std::mem::offset_of;
use std::sync::Arc;

use zerocopy::IntoBytes;

use crate::sys::verbs::Arena;
use crate::transport::directory::{LocalEndpoint, Process};
use crate::transport::name::Name;
use crate::transport::secret::{Claim, Medium};

use super::packet::{Header, Introduction, Kind, Packet, Reason, SAFE_MTU, overhead};
use super::{ByCarrier, Capacity, MAIN_PORT, Sent, Wire};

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
        let mtu = wire.mtu(to);
        let room = mtu.min(SAFE_MTU).saturating_sub(overhead(self.checked) + size_of::<Introduction>());
        let wires_part = match header.kind() {
            Some(Kind::Hello | Kind::Welcome | Kind::Move | Kind::Moved) => wire.introduction(room),
            Some(Kind::Response) => wire.listing(to, room),
            // Whoever asks at a socket address gets no more than it needs to say hello.
            _ => Vec::new(),
        };
        let proof = from.secret.prove(claim(&from.name, &header, &wires_part));
        let introduction = Introduction::new(from.name, proof, &self.process, mtu);
        self.send(wire, to, header, &[introduction.as_bytes(), &wires_part].concat())
    }

    pub fn reset<W: Wire>(&self, wire: &mut W, to: W::Address, offender: &Header, reason: Reason) {
        self.send(wire, to, offender.reply(Kind::Reset), reason.as_bytes());
    }

    /// Sends a packet that is no part of a stream, and so is repeated by whoever needs it to arrive. Returns false if
    /// there was no room.
    pub fn send<W: Wire>(&self, wire: &mut W, to: W::Address, header: Header, body: &[u8]) -> bool {
        wire.send(to, MAIN_PORT, &[Packet::new(header, body, self.checked)]) != Sent::NoRoom
    }
}

/// Whether the sender of a datagram has the `auth_key` of `local`. The `wires_part` follows its introduction.
pub(crate) fn has_key_of(
    local: &LocalEndpoint,
    header: &Header,
    theirs: &Introduction,
    wires_part: &[u8],
) -> bool {
    local.secret.accepts(claim(&theirs.name, header, wires_part), &theirs.proof)
}

/// The fresh values are the header's positions, which are random, and its serials, which say what is asked or answered.
fn claim<'a>(from: &'a Name, header: &'a Header, detail: &'a [u8]) -> Claim<'a> {
    let fresh = &header.as_bytes()[offset_of!(Header, position)..offset_of!(Header, window)];
    Claim { medium: Medium::Datagram, kind: header.kind_bits(), from, to: header.to.get(), fresh, detail }
}
