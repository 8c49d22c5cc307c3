//! What the engine does with data that comes in long stretches: joined datagrams, and the packets of a circuit.

use crate::error::Fault;
use crate::transport::directory::Directory;
use crate::transport::frame::{Peer, Sink};

use super::packet::{Header, Kind};
use super::receiver::Timing;
use super::records::Recipient;
use super::sender::Surroundings;
use super::source::{Source, Successors};
use super::{Arrival, Carrier, CircuitNews, DatagramEngine, Time, Wire};

impl<W: Wire> DatagramEngine<W> {
    /// Call it after [`Self::receive`] has had the datagram `first`, with those that the kernel has joined to that. It
    /// takes the ones that only go on with its data, and returns the others.
    #[expect(clippy::too_many_arguments, reason = "the engine is handed its I/O with each call")]
    pub fn receive_successors<'a>(
        &mut self,
        wire: &mut W,
        now: Time,
        arrival: Arrival,
        first: &[u8],
        rest: &'a [u8],
        directory: &mut Directory,
        sink: &mut impl Sink,
    ) -> &'a [u8] {
        // Marks are counted datagram by datagram.
        if arrival.is_marked {
            return rest;
        }
        let Some((mut successors, others)) = Successors::of(first, rest) else { return rest };
        let header = successors.header;
        let local = directory.endpoint_with_id(header.to.get());
        let peer = local.and_then(|local| directory.find_id(local.index, header.from.get()));
        let is_taken = peer.is_some_and(|peer| {
            self.receive_from(wire, now, arrival, peer, &header, &mut successors, directory, sink)
        });
        if is_taken { others } else { rest }
    }

    /// Takes as much of a packet's body as has come by the circuit from `peer`. For the rest, call it again with the
    /// header's position moved on. Returns false if the packet does not belong to the session, or has ended it.
    #[expect(clippy::too_many_arguments, reason = "the engine is handed its I/O with each call")]
    pub fn receive_by_circuit(
        &mut self,
        wire: &mut W,
        now: Time,
        peer: Peer,
        header: &Header,
        body: &mut impl Source,
        directory: &mut Directory,
        sink: &mut impl Sink,
    ) -> bool {
        let before = body.left();
        let is_taken = self.ids(peer) == Some((header.to.get(), header.from.get()))
            && self.receive_from(wire, now, Arrival::UNKNOWN, peer, header, body, directory, sink);
        if let Some(number) = self.session(peer).map(|session| session.endpoint_number()) {
            self.counts[number][Carrier::Basic].by_circuit.received_bytes += (before - body.left()) as u64;
        }
        is_taken && !directory.has_failed(peer)
    }

    /// Returns false if the data is stray, and has then taken none.
    #[expect(clippy::too_many_arguments, reason = "the engine is handed its I/O with each call")]
    fn receive_from(
        &mut self,
        wire: &mut W,
        now: Time,
        arrival: Arrival,
        peer: Peer,
        header: &Header,
        body: &mut impl Source,
        directory: &mut Directory,
        sink: &mut impl Sink,
    ) -> bool {
        let Some(session) = self.sessions.get_mut(peer).and_then(Option::as_deref_mut) else { return false };
        let surroundings = Surroundings { now, arrival, target: &mut self.delay_target };
        // A checksum covers one whole datagram.
        if self.config.checked
            || !header.is_plain_data()
            || directory.has_failed(peer)
            || !session.receiver.expects(header.position, body.left())
            || !session.sender.acknowledge(header, None, surroundings)
        {
            return false;
        }
        session.note_heard();
        // A peer with a circuit may go back to datagrams at any moment.
        self.grants[Carrier::Basic].note(now, &mut session.counted_period, true);
        let received = &mut self.counts[session.endpoint_number()][Carrier::Basic].carried.received;
        let to = &mut Recipient { sink, origin: directory.origin(peer), received };
        let timing = Timing { now, arrival, ack_delay: self.ack_delay.get() };
        if let Err(violation) = session.receiver.receive_from(timing, header, body, to) {
            directory.fail(peer, Fault::Corrupt, violation);
        }
        self.follow_up(wire, now, peer, Kind::Data);
        true
    }

    /// Takes the owner's word on the circuit to `peer`.
    pub fn note_circuit(&mut self, peer: Peer, news: CircuitNews) {
        if let Some(session) = self.session_mut(peer) {
            session.sender.note_circuit(news);
            self.schedule(peer, 0);
        }
    }
}
