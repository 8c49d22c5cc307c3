//! First contact between two engines that each have two carriers, as hosts with UDP and verbs do.

use std::fmt;

use fastrand::Rng;
use rsfab::api::{Name, Secret};
use rsfab::settings::Paths;
use rsfab::simulation::datagram::{
    Arrival, Capacity, Carrier, DatagramEngine, MILLISECOND, Sent, SourcePort, Time, Wire,
};
use rsfab::simulation::packet::Packet;
use rsfab::simulation::{Directory, RawFrame};

use crate::node::{Deliver, config, id_of};
use crate::{Rank, SECOND};

/// There is only one peer, so its address is just the carrier.
#[derive(Clone, Copy, Debug, PartialEq)]
struct By(Carrier);

impl fmt::Display for By {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

#[derive(Default)]
struct Outbox(Vec<(By, Vec<u8>)>);

impl Wire for Outbox {
    type Address = By;

    fn carrier(address: &By) -> Carrier {
        address.0
    }

    fn path(carrier: Carrier) -> Paths {
        if carrier == Carrier::Preferred { Paths::VERBS } else { Paths::UDP }
    }

    fn advice(_: Carrier) -> &'static str {
        "is the network cut?"
    }

    fn send(&mut self, to: By, _: SourcePort, packets: &[Packet<'_>]) -> Sent {
        self.0.extend(packets.iter().map(|packet| (to, [packet.head(), packet.body].concat())));
        Sent::Taken
    }

    fn mtu(&mut self, _: By) -> usize {
        1024
    }
}

struct Side {
    engine: DatagramEngine<Outbox>,
    directory: Directory,
    outbox: Outbox,
}

fn ignore(_: Rank, _: RawFrame<'_>) {}

fn name_of(rank: Rank) -> Name {
    Name::new(id_of(rank), Paths::UDP)
}

fn side(rank: Rank, seed: u64) -> Side {
    let config = config(rank, Capacity::Bytes(1 << 20));
    let mut engine = DatagramEngine::new(config, seed + rank as u64);
    let mut directory = Directory::default();
    engine.add_endpoint(directory.add_endpoint(0, name_of(rank), Secret::default()));
    Side { engine, directory, outbox: Outbox::default() }
}

/// Has rank 0 call rank 1, and returns the carrier that each settles on. `delay` is given the time at which a datagram
/// leaves, and returns `None` to lose it.
fn settle(seed: u64, mut delay: impl FnMut(Carrier, Time) -> Option<Time>) -> [Option<By>; 2] {
    let mut sides = [0, 1].map(|rank| side(rank, seed));
    let Side { engine, directory, outbox } = &mut sides[0];
    let peer = directory.add(0, name_of(1));
    engine.dial(outbox, 0, peer, vec![By(Carrier::Preferred), By(Carrier::Basic)], directory);
    let mut under_way = Vec::<(Time, Rank, By, Vec<u8>)>::new();
    for now in (0..4 * SECOND).step_by(MILLISECOND as usize) {
        for (rank, Side { engine, directory, outbox }) in sides.iter_mut().enumerate() {
            for (_, _, by, bytes) in under_way.extract_if(.., |(due, to, ..)| *due <= now && *to == rank) {
                engine.receive(
                    outbox,
                    now,
                    by,
                    Arrival::UNKNOWN,
                    &bytes,
                    directory,
                    &mut Deliver { deliver: ignore },
                );
            }
            engine.advance(outbox, now, directory);
            for (by, bytes) in outbox.0.drain(..) {
                under_way.extend(delay(by.0, now).map(|delay| (now + delay, 1 - rank, by, bytes)));
            }
        }
    }
    sides.map(|side| side.engine.address(peer))
}

/// The called side then first hears of the caller by the basic carrier, as it does when the caller must open a spare.
#[test]
fn both_sides_take_a_preferred_carrier_that_works_late() {
    for seed in 0..200 {
        let mut random = Rng::with_seed(seed);
        let works_from = random.u64(..600 * MILLISECOND);
        let settled = settle(seed, |carrier, now| match carrier {
            Carrier::Basic => Some(random.u64(..5 * MILLISECOND)),
            Carrier::Preferred => (now >= works_from).then(|| random.u64(..50 * MILLISECOND)),
        });
        assert_eq!(settled, [Some(By(Carrier::Preferred)); 2], "seed {seed}");
    }
}

#[test]
fn both_sides_take_the_basic_carrier_if_the_preferred_takes_only_one_hello() {
    let mut is_first = true;
    let settled = settle(1, |carrier, _| {
        (carrier == Carrier::Basic || std::mem::take(&mut is_first)).then_some(MILLISECOND)
    });
    assert_eq!(settled, [Some(By(Carrier::Basic)); 2]);
}
