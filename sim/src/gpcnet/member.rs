//! One rank of the job, which works in rounds: it sends to some ranks, and waits for some.

use anyhow::{Result, ensure};
use rsfab::transport::datagram::Time;
use rsfab::transport::frame::RawFrame;

use super::{HOSTS, RANKS_PER_HOST};
use crate::node::Node;
use crate::{Rank, noise};

/// Hosts, with a number of bytes for each. A rank talks only to those with its own index on their hosts.
pub type Transfers = Vec<(usize, usize)>;

/// Bytes since the start.
#[derive(Clone, Copy, Default)]
struct Tally {
    done: usize,
    wanted: usize,
}

pub struct Member {
    /// By host.
    sent: [Tally; HOSTS],
    received: [Tally; HOSTS],
    /// The hosts that are still owed bytes, in the order of sending.
    owed: Vec<usize>,
    pub rounds_done: usize,
    pub round_began: Option<Time>,
}

impl Member {
    pub fn new() -> Self {
        let tallies = [Tally::default(); HOSTS];
        Self { sent: tallies, received: tallies, owed: Vec::new(), rounds_done: 0, round_began: None }
    }

    pub fn begin(&mut self, now: Time, (sends, receives): (Transfers, Transfers)) {
        sends.iter().for_each(|&(host, len)| self.sent[host].wanted += len);
        receives.iter().for_each(|&(host, len)| self.received[host].wanted += len);
        (self.owed, self.round_began) = (sends.into_iter().map(|(host, _)| host).collect(), Some(now));
    }

    /// Sends what there is room for. If that ends the round, returns how long it took.
    pub fn work(&mut self, node: &mut Node) -> Option<Time> {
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

    pub fn receive(&mut self, from: Rank, frame: RawFrame<'_>) -> Result<()> {
        let (done, payload) = (&mut self.received[from / RANKS_PER_HOST].done, frame.payload.to_vec());
        ensure!(payload == noise::slice(from + *done, payload.len()), "wrong bytes from {from} after {done}");
        *done += payload.len();
        Ok(())
    }
}
