//! Two hosts whose bulk data may go by a circuit, as over TCP. The circuit cuts its bytes anywhere, and can be slow, stall
//! or break. Datagrams come joined, as the kernel hands them over, and the receiver has payloads written in place.

use std::collections::VecDeque;

use fastrand::Rng;
use rsfab::api::{Name, Secret};
use rsfab::settings::{Paths, Shortcut};
use rsfab::simulation::datagram::{
    Arrival, Capacity, Carrier, CircuitNews, CircuitWish, DatagramEngine, Event, MICROSECOND, MILLISECOND,
    Sent, Source, SourcePort, Time, Wire,
};
use rsfab::simulation::packet::{self, Header, Packet, Position};
use rsfab::simulation::{Directory, Fill, Origin, Peer, RawFrame, SessionEnd, SessionMerge, Sink, Violation};

use crate::node::{config, id_of};
use crate::{Rank, noise};

const PEER: Peer = 0;
/// Whatever is sent in one step arrives in the next.
const STEP: Time = 100 * MICROSECOND;
const LONGEST_FRAME: usize = 40_000;

/// What the network does in one step.
#[derive(Clone, Copy)]
struct Weather {
    /// The sender's host is the limit, and gets so much into datagrams.
    bytes_by_datagrams: usize,
    bytes_by_circuit: usize,
    /// This share of the bursts is lost.
    loss: f64,
}

const CLEAR: Weather = Weather { bytes_by_datagrams: 130_000, bytes_by_circuit: 200_000, loss: 0.0 };

struct Card {
    usage: Shortcut,
    /// Each is the datagrams of one call.
    bursts: VecDeque<Vec<u8>>,
    /// These are the packets in the circuit, if there is one. The first may have lost the start of its body.
    circuit: Option<VecDeque<(Header, Vec<u8>)>>,
    wishes: Vec<CircuitWish>,
}

impl Wire for Card {
    type Address = Rank;

    fn carrier(_: &Rank) -> Carrier {
        Carrier::Basic
    }

    fn path(_: Carrier) -> Paths {
        Paths::UDP
    }

    fn advice(_: Carrier) -> &'static str {
        "is the network cut?"
    }

    fn send(&mut self, _: Rank, _: SourcePort, packets: &[Packet<'_>]) -> Sent {
        let parts: Vec<&[u8]> = packets.iter().flat_map(|packet| [packet.head(), packet.body]).collect();
        self.bursts.push_back(parts.concat());
        Sent::Taken
    }

    fn mtu(&mut self, _: Rank) -> usize {
        1472
    }

    fn circuit_use(&self) -> Shortcut {
        self.usage
    }

    fn send_by_circuit(&mut self, header: &Header, body: &[u8]) -> bool {
        let Some(circuit) = &mut self.circuit else { return true };
        let has_room = circuit.len() < 3;
        circuit.extend(has_room.then(|| (*header, body.to_vec())));
        has_room
    }

    fn notify(&mut self, event: Event<Rank>) {
        if let Event::Circuit { wish, .. } = event {
            self.wishes.push(wish);
        }
    }
}

/// The part of a packet's body that has come.
struct Arrived<'a> {
    bytes: &'a [u8],
    left: usize,
}

impl Source for Arrived<'_> {
    fn left(&self) -> usize {
        self.left
    }

    fn peek(&mut self) -> &[u8] {
        self.bytes
    }

    fn consume(&mut self, len: usize) {
        self.bytes = &self.bytes[len..];
        self.left -= len;
    }
}

/// Checks every byte, whether it comes in a frame or is written in place.
struct Checker {
    received: usize,
    placed: usize,
    random: Rng,
}

impl Checker {
    fn check(&mut self, bytes: &[u8]) {
        assert!(bytes == noise::slice(self.received, bytes.len()), "wrong bytes at {}", self.received);
        self.received += bytes.len();
    }
}

impl Sink for Checker {
    fn frame(&mut self, _: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        self.check(&frame.payload.to_vec());
        Ok(())
    }

    fn place(&mut self, _: Origin<'_>, _: u16, fill: Fill<'_>) -> Result<Option<usize>, Violation> {
        if self.random.u8(..4) == 0 {
            return Ok(None);
        }
        let mut room = vec![0; self.random.usize(1..LONGEST_FRAME)];
        let len = fill(room[..].as_mut().into());
        self.check(&room[..len]);
        self.placed += len;
        Ok(Some(len))
    }

    fn session_ended(&mut self, _: SessionEnd) {
        unreachable!("the engine reports failures through the directory");
    }

    fn session_merged(&mut self, _: SessionMerge) {
        unreachable!("no host is known by a socket address");
    }
}

struct Host {
    engine: DatagramEngine<Card>,
    directory: Directory,
    card: Card,
    checker: Checker,
}

impl Host {
    fn new(rank: Rank, usage: Shortcut, seed: u64) -> Self {
        let config = config(rank, Capacity::Bytes(1 << 20));
        let (mut engine, mut directory) = (DatagramEngine::new(config, seed), Directory::default());
        engine.add_endpoint(directory.add_endpoint(0, Name::new(id_of(rank), Paths::UDP), Secret::default()));
        let card = Card { usage, bursts: VecDeque::new(), circuit: None, wishes: Vec::new() };
        Self {
            engine,
            directory,
            card,
            checker: Checker { received: 0, placed: 0, random: Rng::with_seed(seed) },
        }
    }

    fn receive_burst(&mut self, now: Time, from: Rank, mut bytes: &[u8]) {
        let Self { engine, directory, card, checker } = self;
        while !bytes.is_empty() {
            let (first, rest) = packet::split_first(bytes);
            engine.receive(card, now, from, Arrival::UNKNOWN, first, directory, checker);
            bytes = engine.receive_successors(card, now, Arrival::UNKNOWN, first, rest, directory, checker);
        }
    }
}

/// Rank 0 streams to rank 1.
struct Pair {
    sender: Host,
    receiver: Host,
    sent: usize,
    now: Time,
    random: Rng,
}

/// What a stretch of time has brought.
#[derive(Debug)]
struct Outcome {
    received: usize,
    /// This share of it has come by the circuit.
    by_circuit: f64,
    longest_gap: Time,
}

impl Pair {
    fn new(usage: Shortcut, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let [mut sender, receiver] = [0, 1].map(|rank| Host::new(rank, usage, random.u64(..)));
        let peer = sender.directory.add(0, Name::new(id_of(1), Paths::UDP));
        sender.engine.dial(&mut sender.card, 0, peer, vec![1], &sender.directory);
        Self { sender, receiver, sent: 0, now: 0, random }
    }

    fn run(&mut self, time: Time, weather: Weather) -> Outcome {
        let by_circuit =
            |host: &Host| host.engine.counts(0, &host.directory)[Carrier::Basic].by_circuit.received_bytes;
        let (first, by_circuit_before) = (self.receiver.checker.received, by_circuit(&self.receiver));
        let (mut last_arrival, mut longest_gap) = (self.now, 0);
        for _ in 0..time / STEP {
            let before = self.receiver.checker.received;
            self.now += STEP;
            self.send();
            self.carry_circuit(weather.bytes_by_circuit);
            self.carry_datagrams(weather);
            if self.receiver.checker.received > before {
                last_arrival = self.now;
            }
            longest_gap = longest_gap.max(self.now - last_arrival);
        }
        assert!(
            !self.sender.directory.has_failed_sessions() && !self.receiver.directory.has_failed_sessions()
        );
        let received = self.receiver.checker.received - first;
        let by_circuit = (by_circuit(&self.receiver) - by_circuit_before) as f64 / received as f64;
        Outcome { received, by_circuit, longest_gap }
    }

    fn send(&mut self) {
        let Host { engine, directory, card, .. } = &mut self.sender;
        for wish in card.wishes.drain(..) {
            if wish == CircuitWish::Open {
                card.circuit.get_or_insert_default();
                engine.note_circuit(PEER, CircuitNews::Ready);
            } else {
                card.circuit = None;
            }
        }
        loop {
            let is_whole = self.random.bool();
            let payload =
                noise::slice(self.sent, self.random.usize(1..if is_whole { 3000 } else { LONGEST_FRAME }));
            let words: &[u64] = if is_whole { &[7] } else { &[] };
            let Some(len) = engine.push_part(PEER, 0, words, payload.into()) else { break };
            self.sent += len;
        }
        engine.flush(card, self.now, PEER);
        engine.advance(card, self.now, directory);
    }

    fn carry_circuit(&mut self, mut budget: usize) {
        let Host { engine, directory, card, checker } = &mut self.receiver;
        let Some(circuit) = &mut self.sender.card.circuit else { return };
        while let Some((header, body)) = circuit.front_mut().filter(|_| budget > 0) {
            let most = if self.random.bool() { 50 } else { budget };
            let len = self.random.usize(..=most).min(budget).min(body.len());
            let source = &mut Arrived { bytes: &body[..len], left: body.len() };
            assert!(engine.receive_by_circuit(card, self.now, PEER, header, source, directory, checker));
            assert!(source.bytes.is_empty());
            header.position = Position::of(header.position.first() + len as u64);
            body.drain(..len);
            budget -= len;
            circuit.pop_front_if(|(_, body)| body.is_empty());
        }
    }

    fn carry_datagrams(&mut self, Weather { bytes_by_datagrams, loss, .. }: Weather) {
        let mut carried = 0;
        while let Some(burst) = self.sender.card.bursts.pop_front_if(|_| carried < bytes_by_datagrams) {
            carried += burst.len();
            if self.random.f64() >= loss {
                self.receiver.receive_burst(self.now, 0, &burst);
            }
        }
        let Host { engine, directory, card, .. } = &mut self.receiver;
        engine.advance(card, self.now, directory);
        for burst in card.bursts.drain(..) {
            self.sender.receive_burst(self.now + STEP, 1, &burst);
        }
    }

    fn break_circuit(&mut self) {
        self.sender.card.circuit = None;
        self.sender.engine.note_circuit(PEER, CircuitNews::Ended);
    }
}

const WHILE: Time = 20 * MILLISECOND;

fn pair_on_a_circuit() -> Pair {
    let mut pair = Pair::new(Shortcut::WhereFaster, 1);
    pair.run(WHILE, CLEAR);
    let outcome = pair.run(WHILE / 4, CLEAR);
    assert!(outcome.by_circuit > 0.99 && pair.receiver.checker.placed > outcome.received, "{outcome:?}");
    pair
}

#[test]
fn no_circuit_is_taken_where_the_network_is_the_limit_or_the_user_forbids_it() {
    let slow = Weather { bytes_by_datagrams: 1, ..CLEAR };
    let lossy = Weather { loss: 0.1, ..CLEAR };
    for (usage, weather) in [(Shortcut::WhereFaster, lossy), (Shortcut::Off, CLEAR)] {
        let outcome = Pair::new(usage, 1).run(3 * WHILE, weather);
        assert!(outcome.by_circuit == 0.0 && outcome.received > 10 << 20, "{outcome:?}");
    }
    // One burst arrives in every other step.
    let (mut pair, mut received) = (Pair::new(Shortcut::WhereFaster, 1), 0);
    for _ in 0..500 {
        received += pair.run(STEP, slow).received;
        pair.run(STEP, Weather { bytes_by_datagrams: 0, ..slow });
    }
    assert!(pair.sender.card.circuit.is_none() && received > 10 << 20, "{received}");
}

#[test]
fn a_circuit_that_is_slower_than_datagrams_is_left() {
    let outcome = pair_on_a_circuit().run(5 * WHILE, Weather { bytes_by_circuit: 50_000, ..CLEAR });
    assert!(outcome.by_circuit < 0.25, "{outcome:?}");
}

#[test]
fn a_congested_circuit_is_left_without_a_resend_and_taken_again() {
    let mut pair = pair_on_a_circuit();
    pair.sender.engine.note_circuit(PEER, CircuitNews::Congested);
    pair.run(WHILE / 10, CLEAR);
    assert_eq!(pair.run(WHILE / 4, CLEAR).by_circuit, 0.0);
    pair.run(WHILE, CLEAR);
    assert!(pair.run(WHILE / 4, CLEAR).by_circuit > 0.99);
    assert_eq!(pair.sender.engine.counts(0, &pair.sender.directory)[Carrier::Basic].resent_packets, 0);
}

#[test]
fn a_circuit_that_stalls_costs_only_milliseconds() {
    let outcome = pair_on_a_circuit().run(3 * WHILE / 2, Weather { bytes_by_circuit: 0, ..CLEAR });
    assert!(outcome.longest_gap < WHILE && outcome.received > 5 << 20, "{outcome:?}");
}

#[test]
fn nothing_is_lost_however_circuits_end() {
    for seed in 0..12 {
        let mut pair = Pair::new(Shortcut::Always, seed);
        assert!(pair.run(WHILE / 10, CLEAR).by_circuit > 0.0);
        for _ in 0..8 {
            let bytes_by_circuit = pair.random.choice([0, 20_000, 400_000]).unwrap();
            let weather =
                Weather { bytes_by_circuit, loss: pair.random.choice([0.0, 0.2]).unwrap(), ..CLEAR };
            pair.run(WHILE / 4, weather);
            if pair.random.u8(..3) == 0 {
                pair.break_circuit();
            }
        }
        let sent = pair.sent;
        pair.run(WHILE, CLEAR);
        assert!(pair.receiver.checker.received > sent, "seed {seed}");
    }
}
