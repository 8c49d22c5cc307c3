//! Two hosts on two links, with what can come between them: dead links, NAT, firewalls, narrow hops and a third host that
//! copies datagrams. A datagram takes one step of a millisecond.

use std::fmt;
use std::time::Duration;

use rsfab::api::{Name, Secret};
use rsfab::settings::Paths;
use rsfab::simulation::datagram::{
    Arrival, Capacity, Carrier, DatagramEngine, MAIN_PORT, MILLISECOND, Route, Sent, SourcePort, Time, Wire,
};
use rsfab::simulation::packet::{self, Kind, Packet};
use rsfab::simulation::{Directory, Peer, RawFrame};

use crate::node::{Deliver, config, id_of};
use crate::{Rank, SECOND, noise};

const PEER: Peer = 0;
/// No host listens on this link, which stands for the third host.
const ELSEWHERE: u8 = 9;

/// Where the other host seems to be. Its own port is 0, and NAT makes up the others.
#[derive(Clone, Copy, Debug, PartialEq)]
struct At {
    link: u8,
    port: u8,
}

impl fmt::Display for At {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

#[derive(Clone)]
struct Datagram {
    from: Rank,
    /// This is where it is sent to, and then where it seems to have come from.
    at: At,
    source: SourcePort,
    bytes: Vec<u8>,
}

struct Cards {
    rank: Rank,
    megabits: Vec<u32>,
    sent: Vec<Datagram>,
}

impl Wire for Cards {
    type Address = At;

    fn carrier(_: &At) -> Carrier {
        Carrier::Basic
    }

    fn path(_: Carrier) -> Paths {
        Paths::UDP
    }

    fn advice(_: Carrier) -> &'static str {
        "is the network cut?"
    }

    fn send(&mut self, at: At, source: SourcePort, packets: &[Packet<'_>]) -> Sent {
        let bytes = packets.iter().map(|packet| [packet.head(), packet.body].concat());
        self.sent.extend(bytes.map(|bytes| Datagram { from: self.rank, at, source, bytes }));
        Sent::Taken
    }

    fn mtu(&mut self, _: At) -> usize {
        1472
    }

    fn is_translated(&self, _: &Name, at: At) -> bool {
        at.port != 0
    }

    fn routes(&self, _: &Name, _: &[u8]) -> Vec<Route<At>> {
        let route = |(link, &megabits): (u8, &u32)| Route {
            address: At { link, port: 0 },
            rank: self.megabits.iter().filter(|&&other| other > megabits).count() as u8,
            megabits,
            interfaces: Some((link.into(), link.into())),
        };
        (0..).zip(&self.megabits).map(route).collect()
    }
}

struct Host {
    engine: DatagramEngine<Cards>,
    directory: Directory,
    cards: Cards,
    sent: usize,
    received: usize,
}

struct Pair {
    hosts: [Host; 2],
    now: Time,
    /// So many datagrams of data have been sent by each link.
    carried: [usize; 1 + ELSEWHERE as usize],
}

impl Pair {
    /// Rank 0 calls by the first link.
    fn new(megabits: &[u32]) -> Self {
        let name = |rank| {
            let addresses = (0..megabits.len() as u8).map(|link| [10, link, 0, rank as u8].into());
            Name::new(id_of(rank), Paths::UDP).listening(1, addresses)
        };
        let mut hosts = [0, 1].map(|rank| {
            let config = config(rank, Capacity::Bytes(128 << 10));
            let (mut engine, mut directory) =
                (DatagramEngine::new(config, rank as u64), Directory::default());
            engine.add_endpoint(directory.add_endpoint(0, name(rank), Secret::new(b"key")));
            let cards = Cards { rank, megabits: megabits.to_vec(), sent: Vec::new() };
            Host { engine, directory, cards, sent: 0, received: 0 }
        });
        let Host { engine, directory, cards, .. } = &mut hosts[0];
        let peer = directory.add(0, name(1));
        engine.dial(cards, 0, peer, vec![At { link: 0, port: 0 }], directory);
        Self { hosts, now: 0, carried: Default::default() }
    }

    /// Runs for a `time` in which `sender` streams. The `network` turns each datagram into those that arrive. Returns the
    /// longest time in which nothing of the stream did.
    fn run(
        &mut self,
        time: Time,
        sender: Option<Rank>,
        mut network: impl FnMut(Datagram) -> Vec<Datagram>,
    ) -> Time {
        let (mut last_arrival, mut longest) = (self.now, 0);
        self.carried.fill(0);
        for _ in 0..time / MILLISECOND {
            self.now += MILLISECOND;
            for rank in 0..2 {
                for datagram in self.hosts[rank].step(self.now, sender == Some(rank)) {
                    let packet = packet::decode(&datagram.bytes).unwrap();
                    self.carried[usize::from(datagram.at.link)] +=
                        usize::from(packet.kind == Kind::Data && !packet.body.is_empty());
                    for arriving in network(datagram) {
                        if self.hosts[1 - rank].receive(self.now, arriving) {
                            last_arrival = self.now;
                        }
                    }
                }
            }
            longest = longest.max(self.now - last_arrival);
        }
        assert!(self.hosts.iter().all(|host| !host.directory.has_failed_sessions()));
        longest
    }
}

impl Host {
    fn step(&mut self, now: Time, streams: bool) -> Vec<Datagram> {
        let Self { engine, directory, cards, sent, .. } = self;
        // This is just over one burst, which keeps the runs short.
        for _ in 0..if streams { 8 } else { 0 } {
            *sent += engine.push_part(PEER, 0, &[], noise::slice(*sent, 10_000).into()).unwrap_or(0);
        }
        engine.flush(cards, now, PEER);
        if now.is_multiple_of(100 * MILLISECOND) {
            engine.tick(cards, now, Duration::from_millis(100), directory);
        }
        engine.advance(cards, now, directory);
        std::mem::take(&mut cards.sent)
    }

    /// Returns true if the stream has gone on.
    fn receive(&mut self, now: Time, datagram: Datagram) -> bool {
        let before = self.received;
        let deliver = |_: Rank, frame: RawFrame<'_>| {
            assert_eq!(frame.payload.to_vec(), noise::slice(self.received, frame.payload.len()));
            self.received += frame.payload.len();
        };
        let (cards, directory) = (&mut self.cards, &mut self.directory);
        self.engine.receive(
            cards,
            now,
            datagram.at,
            Arrival::UNKNOWN,
            &datagram.bytes,
            directory,
            &mut Deliver { deliver },
        );
        self.received > before
    }
}

fn passing(is_passed: impl Fn(&Datagram) -> bool) -> impl FnMut(Datagram) -> Vec<Datagram> {
    move |datagram| Vec::from_iter(Some(datagram).filter(&is_passed))
}

/// Rank 0 is behind NAT, which knows its main port by `port` once it has sent from there.
fn nat(port: u8) -> impl FnMut(Datagram) -> Vec<Datagram> {
    let mut is_known = false;
    move |datagram| {
        is_known |= datagram.from == 0 && datagram.source == MAIN_PORT;
        let passes =
            datagram.from == 0 || is_known && datagram.at.port == port && datagram.source == MAIN_PORT;
        let at = At { link: 0, port: if datagram.from == 0 { port + datagram.source } else { 0 } };
        Vec::from_iter(passes.then_some(Datagram { at, ..datagram }))
    }
}

#[test]
fn the_faster_link_is_taken_alone() {
    let mut pair = Pair::new(&[1000, 10_000]);
    pair.run(SECOND / 2, Some(0), passing(|_| true));
    pair.run(SECOND / 2, Some(0), passing(|_| true));
    assert!(pair.carried[0] == 0 && pair.carried[1] > 0, "{:?}", pair.carried);
}

#[test]
fn a_dead_link_is_left_within_two_seconds_and_taken_again() {
    // It dies both ways, or only for what one rank sends.
    for (dead, mute) in [0, 1].into_iter().flat_map(|link| [None, Some(0), Some(1)].map(|rank| (link, rank)))
    {
        let mut pair = Pair::new(&[1000, 1000]);
        pair.run(SECOND / 2, Some(0), passing(|_| true));
        let is_lost =
            |datagram: &Datagram| datagram.at.link == dead && mute.is_none_or(|rank| rank == datagram.from);
        let gap = pair.run(5 * SECOND / 2, Some(0), passing(|datagram| !is_lost(datagram)));
        assert!(gap < 2 * SECOND, "{dead} {mute:?}: {gap}");
        pair.run(3 * SECOND, Some(0), passing(|_| true));
        pair.run(SECOND / 10, Some(0), passing(|_| true));
        assert!(pair.carried[0] > 0 && pair.carried[1] > 0, "{dead} {mute:?}: {:?}", pair.carried);
    }
}

#[test]
fn nat_may_forget_a_flow_at_any_time() {
    for (sender, is_quiet) in [(0, false), (1, false), (0, true), (1, true)] {
        let mut pair = Pair::new(&[1000]);
        let mut first = nat(10);
        pair.run(SECOND / 10, Some(sender), &mut first);
        pair.run(if is_quiet { 35 * SECOND } else { 0 }, None, &mut first);
        // The inside must speak first, and if it only acknowledges it has nothing to say until its keepalive.
        let limit = if sender == 0 { 2 } else { 7 } * SECOND;
        let gap = pair.run(limit + SECOND / 10, Some(sender), nat(20));
        assert!(gap < limit, "{sender} {is_quiet}: {gap}");
    }
}

#[test]
fn keepalives_go_on_only_where_something_filters() {
    for filters in [false, true] {
        let mut pair = Pair::new(&[1000]);
        let is_passed = |datagram: &Datagram| !filters || datagram.from == 0 || datagram.source == MAIN_PORT;
        pair.run(8 * SECOND, None, passing(is_passed));
        let mut from_inside = 0;
        pair.run(20 * SECOND, None, |datagram| {
            from_inside += usize::from(datagram.from == 0);
            passing(is_passed)(datagram)
        });
        assert_eq!(from_inside, if filters { 10 } else { 0 });
    }
}

#[test]
fn copies_from_elsewhere_draw_no_data() {
    let mut pair = Pair::new(&[1000]);
    pair.run(SECOND / 10, Some(0), passing(|_| true));
    // Rank 0 then hears its peer only through the copies, and what it sends there goes no further.
    pair.run(3 * SECOND, Some(0), |datagram| match (datagram.from, datagram.at.link) {
        (0, ELSEWHERE) => Vec::new(),
        (0, _) if packet::decode(&datagram.bytes).unwrap().kind == Kind::Challenge => Vec::new(),
        (0, _) => vec![datagram],
        _ => vec![Datagram { at: At { link: ELSEWHERE, port: 0 }, ..datagram }],
    });
    assert!(pair.carried[0] > 0 && pair.carried[usize::from(ELSEWHERE)] == 0, "{:?}", pair.carried);
}

#[test]
fn a_hop_that_passes_no_data_shows_as_a_stall() {
    let mut pair = Pair::new(&[1000]);
    pair.run(SECOND / 10, Some(0), passing(|_| true));
    pair.run(3 * SECOND, Some(0), passing(|datagram| datagram.bytes.len() < 300));
    let health = pair.hosts[0].engine.health(PEER).unwrap();
    assert!(health.stall > Duration::from_secs(2) && health.silence < Duration::from_secs(1), "{health:?}");
}

#[test]
fn a_hop_that_says_its_mtu_costs_one_round() {
    const MTU: usize = 1172;
    let mut pair = Pair::new(&[1000]);
    pair.run(SECOND / 10, Some(0), passing(|_| true));
    let mut refused = None;
    pair.run(MILLISECOND, Some(0), |datagram| {
        if datagram.bytes.len() <= MTU {
            return vec![datagram];
        }
        refused = Some(packet::decode(&datagram.bytes).unwrap().header.position);
        Vec::new()
    });
    pair.hosts[0].engine.too_long(pair.now, PEER, refused.unwrap(), MTU);
    let gap = pair.run(SECOND / 10, Some(0), |datagram| {
        assert!(datagram.bytes.len() <= MTU);
        vec![datagram]
    });
    assert!(gap < 20 * MILLISECOND, "{gap}");
}
