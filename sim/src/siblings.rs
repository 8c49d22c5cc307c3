//! Several endpoints on each of two engines, over a wire that loses, repeats and reorders their datagrams.

use std::collections::HashMap;

use fastrand::Rng;
use rsfab::api::{Name, Secret};
use rsfab::error::Fault;
use rsfab::settings::Paths;
use rsfab::simulation::datagram::Arrival;
use rsfab::simulation::datagram::{Goodbyes, MICROSECOND, Time};
use rsfab::simulation::{
    EndpointId, EndpointIndex, Origin, RawFrame, SessionEnd, SessionMerge, Sink, Violation,
};

use crate::network::Datagram;
use crate::node::{Node, Setup};
use crate::{Rank, SECOND, noise};

const SIBLINGS: [EndpointIndex; 3] = [1, 5, 9];
/// This endpoint of rank 0 closes as soon as its own traffic is through.
const CLOSING: EndpointIndex = 5;
const STEP: Time = 200 * MICROSECOND;

fn name_of(rank: Rank, endpoint: EndpointIndex) -> Name {
    Name::new((1000 * rank + endpoint) as EndpointId, Paths::UDP)
}

/// Returns the bytes that one endpoint sends to another. Those of the closing endpoint are few.
fn stream(from: EndpointId, to: EndpointId) -> &'static [u8] {
    let is_short = [from, to].contains(&name_of(0, CLOSING).id());
    noise::slice((7919 * from + to) as usize, if is_short { 5000 } else { 200_000 })
}

/// Checks what arrives at one rank, and counts it by sender and receiver.
struct Arrivals {
    rank: Rank,
    received: HashMap<(EndpointId, EndpointId), usize>,
}

impl Sink for Arrivals {
    fn frame(&mut self, from: Origin<'_>, frame: RawFrame<'_>) -> Result<(), Violation> {
        let to = name_of(self.rank, from.endpoint).id();
        let received = self.received.entry((from.key, to)).or_default();
        assert!(
            stream(from.key, to)[*received..].starts_with(&frame.payload.to_vec()),
            "wrong bytes at {to}"
        );
        *received += frame.payload.len();
        Ok(())
    }

    fn session_ended(&mut self, _: SessionEnd) {
        unreachable!("the engine reports failures through the directory");
    }

    fn session_merged(&mut self, _: SessionMerge) {
        unreachable!("no endpoint is known by a socket address");
    }
}

/// A node whose siblings each stream to all those of the other.
struct Family {
    node: Node,
    arrivals: Arrivals,
    /// What each session has still to send, by its index.
    unsent: Vec<&'static [u8]>,
    goodbyes_heard: usize,
}

impl Family {
    fn new(rank: Rank, seed: u64) -> Self {
        let mut node = Node::new(rank, Setup::USUAL, seed);
        let mut unsent = Vec::new();
        for endpoint in SIBLINGS {
            let own = name_of(rank, endpoint);
            node.engine.add_endpoint(node.directory.add_endpoint(endpoint, own, Secret::default()));
            for theirs in SIBLINGS.map(|other| name_of(1 - rank, other)) {
                let peer = node.directory.add(endpoint, theirs);
                node.engine.dial(&mut node.socket, 0, peer, vec![1 - rank], &node.directory);
                unsent.push(stream(own.id(), theirs.id()));
            }
        }
        Self { node, arrivals: Arrivals { rank, received: HashMap::new() }, unsent, goodbyes_heard: 0 }
    }

    fn has_received_all(&self, endpoint: EndpointIndex) -> bool {
        let to = name_of(self.node.rank, endpoint).id();
        let senders = SIBLINGS.map(|other| name_of(1 - self.node.rank, other).id());
        senders.iter().all(|&from| self.arrivals.received.get(&(from, to)) == Some(&stream(from, to).len()))
    }

    /// Sends what there is room for, and takes the closing endpoint one step further.
    fn progress(&mut self) {
        let is_closing = self.node.rank == 0 && self.has_received_all(CLOSING);
        let Node { rank, engine, directory, socket, now, .. } = &mut self.node;
        for (peer, unsent) in self.unsent.iter_mut().enumerate() {
            while !unsent.is_empty()
                && let Some(len) = engine.push_part(peer, 0, &[], (*unsent).into())
            {
                *unsent = &unsent[len..];
            }
            engine.flush(socket, *now, peer);
        }
        if is_closing && directory.endpoint_with_id(name_of(0, CLOSING).id()).is_some() {
            engine.say_goodbye(*now, CLOSING, Goodbyes::OnceAcknowledged, directory);
            if directory.peers(CLOSING).next().is_none() {
                directory.remove_endpoint(CLOSING);
            }
        }
        engine.advance(socket, *now, directory);
        while let Some(failed) = directory.take_failed() {
            let closed = if *rank == 0 { name_of(0, failed.record.endpoint) } else { failed.record.name };
            assert_eq!((closed, failed.failure.fault), (name_of(0, CLOSING), Fault::PeerClosed));
            engine.remove(failed.peer);
            self.goodbyes_heard += 1;
        }
    }

    fn is_done(&self) -> bool {
        self.goodbyes_heard >= SIBLINGS.len()
            && SIBLINGS.iter().all(|&endpoint| self.has_received_all(endpoint))
    }
}

#[test]
fn siblings_keep_their_streams_apart_while_one_closes() {
    for seed in 0..30 {
        let mut random = Rng::with_seed(seed);
        let mut families = [0, 1].map(|rank| Family::new(rank, random.u64(..)));
        while !families.iter().all(Family::is_done) {
            let mut under_way = Vec::new();
            for family in &mut families {
                family.node.now += STEP;
                assert!(family.node.now < 20 * SECOND, "seed {seed} has stalled");
                family.node.socket.room = isize::MAX;
                family.progress();
                under_way.append(&mut family.node.socket.sent);
            }
            random.shuffle(&mut under_way);
            for Datagram { from, to, bytes, .. } in under_way {
                let Family { node, arrivals, .. } = &mut families[to];
                let copies = [0, 1, 1, 1, 1, 1, 1, 1, 1, 2][random.usize(..10)];
                for _ in 0..copies {
                    node.engine.receive(
                        &mut node.socket,
                        node.now,
                        from,
                        Arrival::UNKNOWN,
                        &bytes,
                        &mut node.directory,
                        arrivals,
                    );
                }
            }
        }
    }
}
