//! One rank of the job, which works in rounds: it sends to some ranks, and waits for some.

use anyhow::{Result, ensure};
use rsfab::simulation::RawFrame;
use rsfab::simulation::datagram::Time;

use super::{HOSTS, RANKS_PER_HOST};
use crate::node::Node;
use crate::{Rank, noise};

/// So many bytes go to or come from a host. A rank talks only to those with its own index on their hosts.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub host: usize,
    pub len: usize,
}

/// What a rank sends in one round, and what it waits for.
pub(super) struct Round {
    pub sends: Vec<Transfer>,
    pub receives: Vec<Transfer>,
}

/// It counts bytes since the start.
#[derive(Clone, Copy, Default)]
struct Tally {
    done: usize,
    wanted: usize,
}

pub(super) struct Member {
    /// The tallies are indexed by host.
    sent: [Tally; HOSTS],
    received: [Tally; HOSTS],
    /// The hosts that are still owed bytes, in the order of sending.
    owed: Vec<usize>,
    pub rounds_done: usize,
    pub round_began: Option<Time>,
}

impl Member {
    pub(super) fn new() -> Self {
        let tallies = [Tally::default(); HOSTS];
        Self { sent: tallies, received: tallies, owed: Vec::new(), rounds_done: 0, round_began: None }
    }

    pub(super) fn begin(&mut self, now: Time, round: Round) {
        for send in &round.sends {
            self.sent[send.host].wanted += send.len;
        }
        for receive in &round.receives {
            self.received[receive.host].wanted += receive.len;
        }
        self.owed = round.sends.iter().map(|send| send.host).collect();
        self.round_began = Some(now);
    }

    /// Sends what there is room for. If that ends the round, returns how long it took.
    pub(super) fn work(&mut self, node: &mut Node) -> Option<Time> {
        self.owed.retain(|&host| {
            let Tally { done, wanted } = &mut self.sent[host];
            let to = host * RANKS_PER_HOST + node.rank % RANKS_PER_HOST;
            *done += node.stream(to, 0, noise::slice(node.rank + *done, *wanted - *done));
            done < wanted
        });
        if !self.owed.is_empty() || self.received.iter().any(|tally| tally.done < tally.wanted) {
            return None;
        }
        self.rounds_done += 1;
        self.round_began.take().map(|began| node.now - began)
    }

    pub(super) fn receive(&mut self, from: Rank, frame: RawFrame<'_>) -> Result<()> {
        let done = &mut self.received[from / RANKS_PER_HOST].done;
        let payload = frame.payload.to_vec();
        ensure!(payload == noise::slice(from + *done, payload.len()), "wrong bytes from {from} after {done}");
        *done += payload.len();
        Ok(())
    }
}
