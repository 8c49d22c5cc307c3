//! Keeping a quiet session open through NAT and stateful firewalls, which forget a flow after as little as 30 s.
//!
//! The ranks of a large job must not all keep writing to each other. So a keepalive is answered from a side port. If
//! that answer arrives, nothing on the way asks for a known flow, and the session needs no further keepalive.

use super::packet::{ASIDE, Header, Kind, Packet, URGENT};
use super::session::Session;
use super::{Carrier, DatagramEngine, Grant, MAIN_PORT, Wire};
use crate::transport::frame::Peer;

/// The first keepalive leaves after so many milliseconds of quiet, and up to a second more, which spreads them out.
const FIRST_AFTER: u32 = 5000;
const INTERVAL: u32 = 2000;

impl<A: Copy + PartialEq> Session<A> {
    /// Whether a keepalive has fallen due in the last so many `milliseconds`.
    fn needs_keepalive(&self, peer: Peer, milliseconds: u32) -> bool {
        let due_by =
            |idle: u32| idle.checked_sub(FIRST_AFTER + peer as u32 % 1000).map(|since| since / INTERVAL);
        !self.hears_side_ports
            && due_by(self.idle_milliseconds) != due_by(self.idle_milliseconds.saturating_sub(milliseconds))
    }

    fn send_keepalive<W: Wire<Address = A>>(&self, wire: &mut W, grant: Grant, flags: u8) {
        let mut header = self.header(Kind::Keepalive, grant, None);
        header.flags |= flags;
        let port = if flags & ASIDE == 0 { MAIN_PORT } else { MAIN_PORT + 1 };
        wire.send(self.address, port, &[Packet::new(header, &[], self.sender.checked)]);
    }

    /// One that comes from the main port is answered by a question, so that both sides learn from it.
    pub(super) fn answer_keepalive<W: Wire<Address = A>>(&self, wire: &mut W, grant: Grant, theirs: &Header) {
        // Some NATs let any port in, but still forget.
        if theirs.flags & URGENT != 0 && !self.is_translated {
            self.send_keepalive(wire, grant, if theirs.flags & ASIDE == 0 { ASIDE | URGENT } else { ASIDE });
        }
    }
}

impl<W: Wire> DatagramEngine<W> {
    fn basic_sessions(&self) -> impl Iterator<Item = (Peer, &Session<W::Address>)> {
        let sessions =
            self.sessions.iter().enumerate().filter_map(|(peer, slot)| Some((peer, slot.as_deref()?)));
        sessions.filter(|(_, session)| W::carrier(&session.address) == Carrier::Basic)
    }

    pub(super) fn tick_keepalives(&self, wire: &mut W, milliseconds: u32) {
        for (peer, session) in self.basic_sessions() {
            if session.needs_keepalive(peer, milliseconds) {
                session.send_keepalive(wire, self.grant(Carrier::Basic), URGENT);
            }
        }
    }

    /// Shows every peer where this host now sends from. Call it when one of its addresses has gone.
    pub fn announce(&self, wire: &mut W) {
        for (_, session) in self.basic_sessions() {
            session.send_keepalive(wire, self.grant(Carrier::Basic), 0);
        }
    }
}
