//! Two engines in conversation, with a script that damages their datagrams. The property test and the fuzz target
//! both run it.

use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use rsfab::simulation::datagram::{Arrival, MICROSECOND};
use rsfab::simulation::packet::{self, HEADER_LEN};

use crate::network::Datagram;
use crate::node::{Node, Setup, id_of};
use crate::trial::SESSION_MEMORY_LIMIT;

#[derive(Arbitrary, Debug)]
enum Step {
    Send {
        /// The lowest bit picks the sender.
        from: u8,
        len: u16,
    },
    /// Delivers up to this many of the oldest datagrams as they are.
    Pass(u8),
    Lose(u8),
    Wait {
        microseconds: u16,
    },
    Tick,
    /// Delivers a damaged copy of one of the datagrams under way.
    Damage {
        index: u8,
        damage: Damage,
    },
}

#[derive(Arbitrary, Debug)]
enum Damage {
    Cut(u16),
    Flip {
        index: u16,
        mask: u8,
    },
    FlipInHeader {
        index: u8,
        mask: u8,
    },
    /// Keeps the header, but for the kind.
    Body {
        kind: u8,
        body: Vec<u8>,
    },
    Replace(Vec<u8>),
}

impl Damage {
    fn apply(self, original: &[u8]) -> Vec<u8> {
        let mut bytes = original.to_vec();
        match self {
            Self::Cut(len) => bytes.truncate(usize::from(len) % original.len()),
            Self::Flip { index, mask } => bytes[usize::from(index) % original.len()] ^= mask,
            Self::FlipInHeader { index, mask } => bytes[usize::from(index) % HEADER_LEN] ^= mask,
            Self::Body { kind, body } => {
                bytes.splice(HEADER_LEN.., body);
                bytes[1] = kind % 16;
            }
            Self::Replace(other) => bytes = other,
        }
        bytes
    }
}

struct Conversation {
    nodes: [Node; 2],
    under_way: Vec<Datagram>,
    checked: bool,
}

/// Panics if an engine does, if it hoards memory, or if it takes a datagram that it must drop and count.
pub fn run(script: &[u8]) {
    let mut script = Unstructured::new(script);
    let (checked, wraps, is_open) = script.arbitrary().unwrap_or_default();
    let setup = Setup { buffer: 4 << 20, checked, wraps, ..Setup::USUAL };
    let nodes = [0, 1].map(|rank| Node::new(rank, setup, rank as u64));
    let mut conversation = Conversation { nodes, under_way: Vec::new(), checked };
    conversation.take(Step::Send { from: 0, len: 1 });
    if is_open {
        let opening = [Step::Pass(1), Step::Pass(1), Step::Send { from: 0, len: 9000 }, Step::Pass(2)];
        for step in opening {
            conversation.take(step);
        }
        assert!(conversation.nodes.iter().all(|node| node.engine.has_open_sessions()));
    }
    while !script.is_empty()
        && let Ok(step) = script.arbitrary()
    {
        conversation.take(step);
    }
}

impl Conversation {
    fn take(&mut self, step: Step) {
        let count = self.under_way.len();
        match step {
            Step::Send { from, len } => {
                let from = usize::from(from & 1);
                let to = 1 - from;
                let node = &mut self.nodes[from];
                node.send(to, 1, &[len.into()], &[0xa5; 255][..usize::from(len) % 256]);
                node.stream(to, 2, &vec![0x5a; len.into()]);
            }
            Step::Pass(most) => {
                for Datagram { from, to, bytes, .. } in self.under_way.drain(..count.min(most.into())) {
                    let arrival = Arrival { at: Some(self.nodes[to].now), is_marked: most % 8 == 0 };
                    self.nodes[to].receive(from, arrival, &bytes, |_, _| {});
                }
            }
            Step::Lose(index) if count > 0 => _ = self.under_way.remove(usize::from(index) % count),
            Step::Damage { index, damage } if count > 0 => self.damage(usize::from(index) % count, damage),
            Step::Lose(_) | Step::Damage { .. } => {}
            Step::Wait { microseconds } => {
                for node in &mut self.nodes {
                    node.now += u64::from(microseconds) * MICROSECOND;
                }
            }
            Step::Tick => {
                for node in &mut self.nodes {
                    node.tick(Duration::from_secs(1));
                }
            }
        }
        for node in &mut self.nodes {
            node.advance();
            while node.take_ended().is_some() {}
            assert!(node.engine.memory() <= node.directory.iter().count() * SESSION_MEMORY_LIMIT);
            node.socket.room = isize::MAX;
            self.under_way.append(&mut node.socket.sent);
        }
    }

    fn damage(&mut self, index: usize, damage: Damage) {
        let Datagram { from, to, bytes: original, .. } = &self.under_way[index];
        // A fuzzer can forge a checksum when it writes the whole datagram.
        let is_detectable = self.checked && !matches!(damage, Damage::Replace(_));
        let bytes = damage.apply(original);
        let must_drop = (is_detectable && bytes != *original)
            || packet::decode(&bytes).is_err()
            || packet::addressee(&bytes) != Some(id_of(*to));
        let node = &mut self.nodes[*to];
        let dropped = node.counts().dropped_packets;
        let arrival = Arrival { at: Some(node.now), is_marked: false };
        node.receive(*from, arrival, &bytes, |_, _| assert!(!must_drop, "a bad datagram was delivered"));
        if must_drop {
            assert_eq!(node.counts().dropped_packets, dropped + 1, "a bad datagram was not counted");
            assert!(!node.directory.has_failed_sessions(), "a bad datagram failed a peer");
        }
    }
}
