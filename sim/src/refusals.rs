//! ICMP errors for a session that is idle, so that no other traffic can show them to be false.

use std::time::Duration;

use rsfab::simulation::datagram::{Arrival, MILLISECOND};

use crate::network::Datagram;
use crate::node::{Node, Setup};

/// Runs both nodes for four seconds. One that has exited answers with ICMP errors.
fn run(nodes: &mut [Node; 2]) {
    for _ in 0..40 {
        for rank in 0..2 {
            let node = &mut nodes[rank];
            node.now += 100 * MILLISECOND;
            node.tick(Duration::from_millis(100));
            node.advance();
            for Datagram { from, to, bytes, .. } in std::mem::take(&mut node.socket.sent) {
                if nodes[to].has_exited {
                    nodes[from].port_unreachable(to);
                } else if !nodes[from].has_exited {
                    nodes[to].receive(from, Arrival::UNKNOWN, &bytes, |_, _| {});
                }
            }
        }
    }
}

fn idle_pair() -> [Node; 2] {
    let mut nodes = [0, 1].map(|rank| Node::new(rank, Setup::USUAL, rank as u64));
    for can_send in [false, true] {
        assert_eq!(nodes[0].send(1, 1, &[], b"hello"), can_send);
        run(&mut nodes);
    }
    nodes
}

#[test]
fn a_live_peer_disproves_each_error() {
    let mut nodes = idle_pair();
    for _ in 0..3 {
        nodes[0].port_unreachable(1);
        run(&mut nodes);
        assert!(nodes[0].take_ended().is_none());
    }
}

#[test]
fn a_dead_peer_is_asked_for_a_second_error() {
    let mut nodes = idle_pair();
    nodes[1].has_exited = true;
    nodes[0].port_unreachable(1);
    run(&mut nodes);
    assert!(nodes[0].take_ended().is_some());
}

#[test]
fn a_host_full_of_deaths_is_noticed_by_its_witness_ports() {
    const DEAD: usize = 32;
    let mut survivor = Node::new(0, Setup::USUAL, 0);
    for rank in 1..=DEAD {
        let mut other = Node::new(rank, Setup::USUAL, rank as u64);
        for _ in 0..3 {
            survivor.send(rank, 1, &[], b"hello");
            for Datagram { bytes, .. } in survivor.socket.sent.drain(..) {
                other.receive(0, Arrival::UNKNOWN, &bytes, |_, _| {});
            }
            for Datagram { bytes, .. } in other.socket.sent.drain(..) {
                survivor.receive(rank, Arrival::UNKNOWN, &bytes, |_, _| {});
            }
        }
    }
    // The first peer is only stopped, so its port takes each knock. ICMP's one error a second is for the second.
    let mut ended = Vec::new();
    for tick in 0..100 {
        survivor.now += 100 * MILLISECOND;
        survivor.tick(Duration::from_millis(100));
        survivor.advance();
        if tick % 10 == 0 {
            survivor.port_unreachable(2);
        }
        for peer in (0..DEAD).filter(|_| tick >= 10 && tick % 5 == 0) {
            survivor.engine.note_witness(peer, peer + 1, peer == 0);
        }
        ended.extend(std::iter::from_fn(|| survivor.take_ended()).map(|session| session.peer));
    }
    ended.sort_unstable();
    assert_eq!(ended, Vec::from_iter(2..=DEAD));
}
