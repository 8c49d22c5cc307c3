//! What the engine does with each datagram, and with each ICMP error.

use std::time::Duration;

use zerocopy::IntoBytes;

use crate::error::Fault;
use crate::transport::directory::Directory;
use crate::transport::frame::{EndpointIndex, Peer, Sink};
use crate::transport::name::{Name, speaks_other_version};
use crate::transport::{CLOSED, GAVE_UP, HAD_GOODBYE};

use super::packet::{self, ASIDE, Defect, Header, Introduction, Kind, Position, Reason, Received};
use super::receiver::Timing;
use super::records::Recipient;
use super::refusal::CONFIRMATION_TIME;
use super::sender::Surroundings;
use super::{Arrival, Capacity, Carrier, Counts, DatagramEngine, Event, Time, Wire};

/// As a rule carriers cross only while the datagrams from before a move arrive.
const CROSSED_TICKS: u8 = 10;

/// A query, a search or an answer to one. Those belong to no session, so the engine leaves them to its owner.
#[derive(Clone, Copy, Debug)]
pub struct Sessionless {
    pub header: Header,
    /// It is `None` if the body is empty, is malformed or is of another wire version.
    pub introduction: Option<Introduction>,
}

impl<W: Wire> DatagramEngine<W> {
    /// Takes one datagram. Call [`Self::advance`] after a batch.
    #[inline]
    #[expect(clippy::too_many_arguments, reason = "the engine is handed its I/O with each call")]
    pub fn receive(
        &mut self,
        wire: &mut W,
        now: Time,
        from: W::Address,
        arrival: Arrival,
        bytes: &[u8],
        directory: &mut Directory,
        sink: &mut impl Sink,
    ) -> Option<Sessionless> {
        let packet = match packet::decode(bytes) {
            // Damage can clear the very flag that announces the checksum, so it is not optional among those who check.
            Ok(packet) if self.config.checked && !packet.checked => Err(self.unchecked(from, packet)),
            decoded => decoded,
        };
        let packet = match packet {
            Ok(packet) => packet,
            Err(defect) => return self.handle_defect(from, bytes, defect, directory),
        };
        if matches!(packet.kind, Kind::Query | Kind::Identity | Kind::Search | Kind::Sighting) {
            return Some(Sessionless {
                header: *packet.header,
                introduction: Introduction::parse(packet.body),
            });
        }
        let is_accepted = match directory.endpoint_with_id(packet.header.to.get()).map(|local| local.index) {
            None => {
                // This tells the peer that its partner has closed, or that another process has taken the port.
                if packet.kind != Kind::Reset {
                    let own = directory.lead_endpoint().filter(|_| W::carrier(&from) == Carrier::Preferred);
                    let mark = own.map(|own| transport_mark(&own.name));
                    let body = [Reason::OtherEndpoint.as_bytes(), mark.as_slice().as_flattened()].concat();
                    self.config.send(wire, from, packet.header.reply(Kind::Reset), &body);
                }
                false
            }
            Some(endpoint)
                if matches!(
                    packet.kind,
                    Kind::Hello | Kind::Welcome | Kind::Move | Kind::Moved | Kind::Challenge | Kind::Response
                ) =>
            {
                self.handle_handshake(wire, now, from, endpoint, packet, directory)
            }
            Some(endpoint) => {
                self.handle_in_session(wire, now, from, arrival, endpoint, packet, directory, sink)
            }
        };
        if !is_accepted {
            self.count_dropped(from, bytes, directory);
        }
        None
    }

    /// Counts a datagram that is dropped, for the endpoint that it names if there is one.
    #[cold]
    pub fn count_dropped(&mut self, from: W::Address, bytes: &[u8], directory: &Directory) -> &mut Counts {
        let counts = match packet::addressee(bytes).and_then(|id| directory.endpoint_with_id(id)) {
            Some(local) => &mut self.counts[local.number],
            None => &mut self.shared_counts,
        };
        let counts = &mut counts[W::carrier(&from)];
        counts.dropped_packets += 1;
        counts
    }

    #[cold]
    fn unchecked(&mut self, from: W::Address, packet: Received<'_>) -> Defect {
        if matches!(packet.kind, Kind::Hello | Kind::Query | Kind::Identity)
            && Introduction::parse(packet.body).is_some()
            && !std::mem::replace(&mut self.warned_of_mismatch, true)
        {
            log::warn!(
                "the endpoint at {from} is refused because it has no FI_RSFAB_VERIFY=1; set that on all hosts or none"
            );
        }
        Defect::Malformed
    }

    #[cold]
    fn handle_defect(
        &mut self,
        from: W::Address,
        bytes: &[u8],
        defect: Defect,
        directory: &Directory,
    ) -> Option<Sessionless> {
        if let Some(header) = packet::decode_other_version(bytes) {
            return Some(Sessionless { header, introduction: None });
        }
        let is_for_us = packet::addressee(bytes).is_some_and(|id| directory.endpoint_with_id(id).is_some());
        let counts = self.count_dropped(from, bytes, directory);
        match defect {
            Defect::Checksum if is_for_us => {
                counts.corrupt_packets += 1;
                if counts.corrupt_packets == 1 {
                    log::warn!(
                        "a datagram from {from} failed its checksum: the network damages data. It will be resent"
                    );
                }
            }
            Defect::Version(version) if is_for_us && !self.config.checked && !self.warned_of_mismatch => {
                self.warned_of_mismatch = true;
                log::warn!("the endpoint at {from} {}", speaks_other_version(version));
            }
            _ => {}
        }
        None
    }

    /// Takes a packet that only a session of `endpoint` can have a use for. Returns false if it is stray.
    #[inline]
    #[expect(clippy::too_many_arguments, reason = "the engine is handed its I/O with each call")]
    fn handle_in_session(
        &mut self,
        wire: &mut W,
        now: Time,
        from: W::Address,
        arrival: Arrival,
        endpoint: EndpointIndex,
        packet: Received<'_>,
        directory: &mut Directory,
        sink: &mut impl Sink,
    ) -> bool {
        let Received { kind, header, body, .. } = packet;
        let peer = directory.find_id(endpoint, header.from.get());
        let Some(peer) = peer.filter(|&peer| !directory.has_failed(peer)) else {
            if kind != Kind::Reset {
                self.config.reset(wire, from, header, Reason::NoSession);
            }
            return false;
        };
        if kind == Kind::Reset {
            // Queue pairs change their numbers when an adapter is reset, and two fabrics can have the same addresses. So
            // a stranger there does not show the peer to be gone.
            let is_from_stranger = body.len() > 1 && body[1..] != transport_mark(&directory[peer].name);
            return Reason::parse(body)
                .filter(|_| !is_from_stranger)
                .is_some_and(|reason| self.handle_reset(peer, header, reason, directory));
        }
        if kind == Kind::Note {
            wire.notify(Event::Note { peer, address: from, body: body.into() });
            return true;
        }
        let is_aside = header.flags & ASIDE != 0;
        if !self.openings.is_empty() && !is_aside {
            self.confirm_opening(wire, now, peer, from, header, directory);
        }
        let Some(session) = self.sessions.get_mut(peer).and_then(Option::as_deref_mut) else { return false };
        let len = if kind == Kind::Data { body.len() } else { 0 };
        let surroundings = Surroundings { now, arrival, target: &mut self.delay_target };
        if !session.receiver.expects(header.position, len)
            || !session.sender.acknowledge(header, (kind == Kind::Ack).then_some(body), surroundings)
        {
            return false;
        }
        session.hears_side_ports |= is_aside;
        if from != session.address {
            if W::carrier(&from) != W::carrier(&session.address) {
                self.crossed_ticks = CROSSED_TICKS;
            } else if W::carrier(&from) == Carrier::Basic && !is_aside {
                session.note_source(from);
            }
        }
        session.note_heard();
        if std::mem::take(&mut session.sender.mtu.has_found_black_hole)
            && !std::mem::replace(&mut self.warned_of_mtu, true)
        {
            log::warn!(
                "large datagrams to {} at {} vanish while small ones arrive, so they now stay under {} bytes. Check the \
                 MTU of each link and switch on the way",
                directory[peer],
                session.address,
                session.sender.mtu.get()
            );
        }
        match kind {
            Kind::Data => {
                let carrier = W::carrier(&from);
                let least_counted = match self.config.receive_capacity[carrier] {
                    Capacity::Bytes(_) => session.sender.segment_len().min(packet::SAFE_MTU) / 2,
                    Capacity::Slots(_) => 1,
                };
                self.grants[carrier].note(now, &mut session.counted_period, len >= least_counted);
                // Bulk data waits behind itself, and has its acknowledgements asked for.
                if let Some(at) = arrival.at.filter(|_| (1..least_counted).contains(&len)) {
                    self.ack_delay.note_read(now.saturating_sub(at));
                }
                let received = &mut self.counts[session.endpoint_number()][carrier].carried.received;
                let to = &mut Recipient { sink, origin: directory.origin(peer), received };
                let timing = Timing { now, arrival, ack_delay: self.ack_delay.get() };
                let handled = session.receiver.receive(timing, header, body, to);
                if let Err(violation) = handled {
                    directory.fail(peer, Fault::Corrupt, violation);
                }
            }
            Kind::Goodbye => {
                self.config.reset(wire, from, header, Reason::NoSession);
                directory.fail(peer, Fault::PeerClosed, CLOSED);
            }
            Kind::Keepalive => {
                self.session(peer)
                    .inspect(|session| session.answer_keepalive(wire, self.grant(Carrier::Basic), header));
                return true;
            }
            _ => {}
        }
        self.follow_up(wire, now, peer, kind);
        true
    }

    /// Sees to what a session has to do after a packet of this kind.
    #[inline(always)]
    pub(super) fn follow_up(&mut self, wire: &mut W, now: Time, peer: Peer, kind: Kind) {
        let Some(session) = self.session_mut(peer) else { return };
        session.pass_on_circuit_wish(wire, peer);
        // Only what cannot wait has the session looked at now; a reply will most likely carry the acknowledgement.
        let due = if session.sender.has_waiting() || kind == Kind::Ack {
            now
        } else {
            session.receiver.acknowledge_at
        };
        self.schedule(peer, due);
    }

    fn handle_reset(
        &mut self,
        peer: Peer,
        header: &Header,
        reason: Reason,
        directory: &mut Directory,
    ) -> bool {
        let Some(session) = self.session(peer) else {
            return self.handle_reset_of_opening(peer, header, reason, directory);
        };
        // It must quote a position that is still unacknowledged, or the next, which are too few to guess.
        // One about a hello or a move is late, or comes from another address than the session's.
        let is_ours = session.sender.is_outstanding(header.acknowledged);
        if !is_ours || [Kind::Hello, Kind::Move].map(|kind| kind as u16).contains(&header.echo.get()) {
            return false;
        }
        match reason {
            _ if session.goodbye.is_some() => directory.fail(peer, Fault::PeerClosed, HAD_GOODBYE),
            Reason::OtherEndpoint => {
                directory.fail(
                    peer,
                    Fault::PeerDied,
                    format_args!("died or closed: another endpoint now has {}", session.address),
                );
            }
            _ => directory.fail(peer, Fault::PeerDied, GAVE_UP),
        }
        true
    }

    /// Takes ICMP's word that nothing listens at `address`, where a datagram for `peer` was sent.
    pub fn port_unreachable(&mut self, peer: Peer, address: W::Address) {
        match self.session(peer) {
            Some(session) if session.address == address => self.session_refused(peer, address),
            Some(_) => {}
            None => self.hello_refused(peer, address),
        }
    }

    /// The same for an open session, at any address whose closing would mean the peer's end.
    pub fn session_refused(&mut self, peer: Peer, address: W::Address) {
        let follows_another_port = self.last_refused.replace(address);
        if let Some(session) = self.session_mut(peer) {
            session.note_refusal(address, follows_another_port);
        }
    }

    /// Takes the word of the peer's host, at `address`, on whether its process lives. Unlike ICMP's that is not rationed.
    pub fn note_witness(&mut self, peer: Peer, address: W::Address, is_alive: bool) {
        match self.session_mut(peer) {
            Some(session) if is_alive => session.refused = None,
            Some(session) => session.note_refusal(address, false),
            None => {}
        }
    }

    /// Takes ICMP's word that a hop takes no more than `mtu` bytes, about a datagram for `peer` with this position.
    pub fn too_long(&mut self, now: Time, peer: Peer, position: Position, mtu: usize) {
        if let Some(session) =
            self.session_mut(peer).filter(|session| session.sender.is_outstanding(position))
        {
            session.sender.mtu.lower(now, mtu);
        }
    }

    /// Ends the sessions whose refusals have become certain, and gives the other peers a chance to disprove theirs.
    pub(super) fn tick_refusals(&mut self, now: Time, elapsed: Duration, directory: &mut Directory) {
        self.last_refused.tick(elapsed);
        for peer in 0..self.sessions.len() {
            let Some(session) = self.session_mut(peer) else { continue };
            let Some((address, refusal)) = session.refused.as_deref_mut() else { continue };
            refusal.tick(elapsed);
            if refusal.is_certain() {
                let cause = format_args!(
                    "died, or exited without closing its endpoint: nothing listens at {address}"
                );
                directory.fail(peer, Fault::PeerDied, cause);
            } else {
                // More probes would use up the few errors that other dead peers' hosts may send.
                let due = now + CONFIRMATION_TIME.as_nanos() as Time;
                session.sender.probe(due);
                self.schedule(peer, due);
            }
        }
    }
}

/// Returns what tells the transport of an endpoint from any other, in a reset.
fn transport_mark(name: &Name) -> [u8; 8] {
    (name.transport_digest() as u64).to_le_bytes()
}
