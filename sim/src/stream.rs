//! Ranks that stream to rank 0 for a time, over a network of a given shape.

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use rsfab::simulation::RawFrame;
use rsfab::simulation::datagram::{NEVER, Time};

use crate::node::{EndedSession, Node};
use crate::world::{Conditions, Job, World};
use crate::{Rank, noise};

/// What the second half of a run has seen.
#[derive(Debug)]
pub(crate) struct Outcome {
    /// Each sender has had so many MB/s.
    pub goodputs: Vec<f64>,
    /// These are shares of all the datagrams.
    pub resent: f64,
    pub dropped: f64,
}

impl Outcome {
    pub(crate) fn goodput(&self) -> f64 {
        self.goodputs.iter().sum()
    }

    pub(crate) fn least(&self) -> f64 {
        self.goodputs.iter().copied().fold(f64::MAX, f64::min)
    }
}

/// The counts are of bytes, by sender.
struct Streams {
    sent: Vec<usize>,
    received: Vec<usize>,
}

pub(crate) fn run(conditions: Conditions, time: Time) -> Outcome {
    let none = vec![0; conditions.topology.ranks()];
    let mut streams = Streams { sent: none.clone(), received: none };
    let mut world = World::new(conditions, &mut Rng::with_seed(1));
    let half = world.run_until(time / 2, &mut streams).unwrap();
    let before = streams.received.clone();
    let whole = world.run_until(time, &mut streams).unwrap();
    let rate =
        |(before, after): (usize, usize)| (after - before) as f64 * 1e3 / (whole.time - half.time) as f64;
    let share = |count: u64| count as f64 / (whole.datagrams - half.datagrams) as f64;
    Outcome {
        goodputs: before.into_iter().zip(streams.received).skip(1).map(rate).collect(),
        resent: share(whole.resent - half.resent),
        dropped: share(whole.queue_overflows - half.queue_overflows),
    }
}

impl Job for Streams {
    fn frame(&mut self, _: Time, from: Rank, _: Rank, frame: RawFrame<'_>) -> Result<()> {
        let payload = frame.payload.to_vec();
        ensure!(payload == noise::slice(self.received[from], payload.len()), "wrong bytes from {from}");
        self.received[from] += payload.len();
        Ok(())
    }

    fn act(&mut self, node: &mut Node) -> Result<Time> {
        let sent = &mut self.sent[node.rank];
        while node.rank > 0
            && let len @ 1.. = node.stream(0, 0, noise::slice(*sent, noise::PERIOD))
        {
            *sent += len;
        }
        Ok(NEVER)
    }

    fn session_ended(&mut self, at: Rank, ended: EndedSession) -> Result<()> {
        bail!("rank {at} lost a session: {ended:?}")
    }

    fn check_progress(&mut self, _: Time) -> Result<()> {
        Ok(())
    }

    fn is_done(&self) -> bool {
        false
    }
}
