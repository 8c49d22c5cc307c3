//! What the engine does with each datagram, and with each ICMP error.

use crate::error::Fault;
use crate::transport::directory::Directory;
use crate::transport::frame::{Peer, RawFrame, Sink};
use crate::transport::name::{EndpointId, speaks_other_version};
use crate::transport::{CLOSED, GAVE_UP};

use super::packet::{self, Defect, Kind, Reason, Received};
use super::{Engine, Time, Wire};

impl<W: Wire> Engine<W> {
    /// Takes one datagram. Call [`Self::advance`] after a batch. Queries and identities are returned to the caller.
    #[inline]
    pub fn receive<'a>(
        &mut self,
        wire: &mut W,
        now: Time,
        (from, bytes): (W::Address, &'a [u8]),
        directory: &mut Directory,
        sink: &mut impl Sink,
    ) -> Option<Received<'a>> {
        let packet = match packet::decode(bytes) {
            // Damage can clear the very flag that announces the checksum, so it is not optional among those who check.
            Ok(packet) if self.config.checked && !packet.checked => Err(self.unchecked(from, packet)),
            decoded => decoded,
        };
        let is_accepted = match packet {
            Ok(packet) if matches!(packet.kind, Kind::Query | Kind::Identity) => return Some(packet),
            Ok(packet) if packet.header.to != self.id() => {
                // Tells a peer that its partner has been replaced by another process on the same port.
                if packet.kind != Kind::Reset {
                    self.config.reset(wire, from, packet.header, Reason::OtherEndpoint);
                }
                false
            }
            Ok(packet) if matches!(packet.kind, Kind::Hello | Kind::Welcome) => {
                self.greeted(wire, now, from, packet, directory)
            }
            Ok(packet) => self.in_session(wire, now, from, packet, directory, sink),
            Err(Defect::Version(_)) if packet::decode_other_version(bytes).is_some() => {
                return packet::decode_other_version(bytes);
            }
            Err(defect) => self.defective(from, bytes, defect),
        };
        self.counts[W::carrier(&from)].dropped_packets += u64::from(!is_accepted);
        None
    }

    #[cold]
    fn unchecked(&mut self, from: W::Address, packet: Received<'_>) -> Defect {
        if matches!(packet.kind, Kind::Hello | Kind::Query | Kind::Identity)
            && packet::Introduction::parse(packet.body).is_some()
            && !std::mem::replace(&mut self.warned_of_mismatch, true)
        {
            log::warn!(
                "the endpoint at {from} is refused because it has no FI_RSFAB_VERIFY=1; set that on all hosts or none"
            );
        }
        Defect::Malformed
    }

    #[cold]
    fn defective(&mut self, from: W::Address, bytes: &[u8], defect: Defect) -> bool {
        let is_for_us = packet::addressee(bytes) == Some(self.id());
        match defect {
            Defect::Checksum if is_for_us => {
                let count = &mut self.counts[W::carrier(&from)].corrupt_packets;
                *count += 1;
                if *count == 1 {
                    log::warn!(
                        "a datagram from {from} failed its checksum: the network damages data. It will be resent"
                    );
                }
            }
            Defect::Version(version)
                if is_for_us
                    && !self.config.checked
                    && !std::mem::replace(&mut self.warned_of_mismatch, true) =>
            {
                log::warn!("the endpoint at {from} {}", speaks_other_version(version));
            }
            _ => {}
        }
        false
    }

    /// False if the packet is stray.
    #[inline]
    fn in_session(
        &mut self,
        wire: &mut W,
        now: Time,
        from: W::Address,
        Received { kind, header, body, .. }: Received<'_>,
        directory: &mut Directory,
        sink: &mut impl Sink,
    ) -> bool {
        let Some(peer) = directory.find_id(header.from.get()).filter(|&peer| !directory.is_falling(peer))
        else {
            if kind != Kind::Reset {
                self.config.reset(wire, from, header, Reason::NoSession);
            }
            return false;
        };
        if kind == Kind::Reset {
            return Reason::parse(body).is_some_and(|reason| self.was_reset(peer, header, reason, directory));
        }
        if !self.openings.is_empty() {
            self.confirm(wire, now, peer, from, header, directory);
        }
        let Some(session) = self.sessions.get_mut(peer).and_then(Option::as_deref_mut) else { return false };
        let len = if kind == Kind::Data { body.len() } else { 0 };
        let was_shrunk = session.sender.is_shrunk();
        if !session.receiver.expects(header.position, len)
            || !session.sender.acknowledge(now, header, (kind == Kind::Ack).then_some(body))
        {
            return false;
        }
        self.has_crossed_carriers |= W::carrier(&from) != W::carrier(&session.address);
        (session.silence, session.idle_milliseconds, session.expects_answer) = Default::default();
        if session.sender.is_shrunk() && !was_shrunk && !std::mem::replace(&mut self.warned_of_mtu, true) {
            log::warn!(
                "large datagrams to {} at {} vanish while small ones arrive, so they now stay under {} bytes. Check the \
                 MTU of each link and switch on the way",
                directory[peer],
                session.address,
                packet::SAFE_MTU
            );
        }
        match kind {
            Kind::Data => {
                let is_bulk = len >= session.sender.segment_len().min(packet::SAFE_MTU) / 2;
                self.grants.note(now, &mut session.bulk_period, is_bulk);
                let (origin, received) =
                    (directory.origin(peer), &mut self.counts[W::carrier(&from)].carried.received);
                let handled = session.receiver.receive(now, header, body, &mut |frame: RawFrame<'_>| {
                    received.count(frame.kind, frame.payload.len());
                    sink.frame(origin, frame)
                });
                if let Err(violation) = handled {
                    directory.fail(peer, Fault::Corrupt, violation);
                }
            }
            Kind::Goodbye => {
                self.config.reset(wire, from, header, Reason::NoSession);
                directory.fail(peer, Fault::PeerClosed, CLOSED);
            }
            _ => {}
        }
        // Only what cannot wait has the session looked at now; a reply will most likely carry the acknowledgement.
        let due =
            if session.unsent() > 0 || kind == Kind::Ack { now } else { session.receiver.acknowledge_at };
        self.enlist(peer, due);
        true
    }

    fn was_reset(
        &mut self,
        peer: Peer,
        header: &packet::Header,
        reason: Reason,
        directory: &mut Directory,
    ) -> bool {
        let Some(session) = self.session(peer) else {
            return self.opening_reset(peer, header, reason, directory);
        };
        // It must quote a position that is still unacknowledged, or the next, which are too few for a stranger to guess.
        // One about a hello is late, and may come from another of the addresses tried.
        let quoted = header.acknowledged.near(session.sender.next);
        let is_ours = (session.sender.backlog.start..=session.sender.next).contains(&quoted);
        if !is_ours || header.echo == Kind::Hello as u16 {
            return false;
        }
        match reason {
            _ if session.parting.is_some() => directory.fail(peer, Fault::PeerClosed, "has had our goodbye"),
            Reason::OtherEndpoint => {
                directory.fail(
                    peer,
                    Fault::PeerDied,
                    format_args!("died: another endpoint now has {}", session.address),
                );
            }
            _ => directory.fail(peer, Fault::PeerDied, GAVE_UP),
        }
        true
    }

    /// Nothing listens at `address`, where a datagram for `id` was sent.
    pub fn refused(&mut self, id: EndpointId, address: W::Address, directory: &mut Directory) {
        let Some(peer) = directory.find_id(id) else { return };
        match self.session(peer) {
            Some(session) if session.address == address => {
                directory.fail(peer, Fault::PeerDied, vanished_from(address))
            }
            Some(_) => {}
            None => self.hello_refused(peer, address, Reason::OtherEndpoint, directory),
        }
    }
}

pub fn vanished_from(address: impl std::fmt::Display) -> String {
    format!("died, or exited without closing its endpoint: nothing listens at {address}")
}
