//! One seed's trial: a few ranks exchange checked messages over a bad network, and close.

mod flow;
mod plan;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rsfab::error::Fault;
use rsfab::simulation::RawFrame;
use rsfab::simulation::datagram::{NEVER, Time};

use crate::Rank;
use crate::node::{EndedSession, Node};
pub use crate::world::Totals;
use crate::world::{Job, World};
use flow::Flow;
pub use plan::MARATHON_PERIOD;
use plan::Plan;

/// A session holds a resend copy, a reordering buffer and their bookkeeping. They take up to 8 MiB each on a long link,
/// and 1 MiB on a short one.
pub const SESSION_MEMORY_LIMIT: usize = 17 << 20;
const NEAR_SESSION_MEMORY_LIMIT: usize = 5 << 19;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Working,
    Closing(Time),
    Exited,
}

struct Trial {
    /// They are indexed by sender, and then by receiver.
    flows: Vec<Vec<Flow>>,
    stages: Vec<Stage>,
    /// Which rank has seen its session with which end.
    ended: Vec<(Rank, Rank)>,
    whole_at: Time,
    stall_limit: Time,
    memory_limit: usize,
}

pub fn run(seed: u64) -> Result<Totals> {
    let random = &mut Rng::with_seed(seed);
    let plan = Plan::new(seed, random);
    let flows = plan.volumes.iter().map(|row| row.iter().map(|&volume| Flow::new(volume, random)).collect());
    let mut trial = Trial {
        flows: flows.collect(),
        stages: vec![Stage::Working; plan.volumes.len()],
        ended: Vec::new(),
        whole_at: plan.whole_at(),
        stall_limit: plan.stall_limit(),
        memory_limit: if plan.may_seem_long() { SESSION_MEMORY_LIMIT } else { NEAR_SESSION_MEMORY_LIMIT },
    };
    World::new(plan.conditions.clone(), random).run(&mut trial).with_context(|| format!("{plan:?}"))
}

impl Job for Trial {
    fn frame(&mut self, now: Time, from: Rank, to: Rank, frame: RawFrame<'_>) -> Result<()> {
        self.flows[from][to].receive(now, frame).with_context(|| format!("from {from} to {to} at {now} ns"))
    }

    fn act(&mut self, node: &mut Node) -> Result<Time> {
        let Node { rank, now, .. } = *node;
        let memory = node.engine.memory();
        let limit = node.directory.iter().count() * self.memory_limit;
        ensure!(memory <= limit, "rank {rank} holds {memory} bytes");
        let flows = self.flows[rank].iter_mut().enumerate();
        let due = flows.map(|(to, flow)| flow.send(node, to)).min().unwrap_or(NEVER);
        if !self.flows[rank].iter().all(Flow::is_sent)
            || !self.flows.iter().all(|row| row[rank].is_received())
        {
            return Ok(due);
        }
        // Goodbyes are given up in time, so a peer that is cut off from them all is right to report a death.
        if now < self.whole_at {
            return Ok(self.whole_at);
        }
        if self.stages[rank] == Stage::Working {
            self.stages[rank] = Stage::Closing(now);
        }
        node.say_goodbye();
        if !node.engine.has_open_sessions() {
            self.stages[rank] = Stage::Exited;
            node.has_exited = true;
        }
        Ok(NEVER)
    }

    fn session_ended(&mut self, at: Rank, ended: EndedSession) -> Result<()> {
        let EndedSession { peer, failure, was_acknowledged } = ended;
        // A closing endpoint reports nothing, and nothing waits on a session that a late hello began.
        if self.stages[at] == Stage::Working && !self.ended.contains(&(at, peer)) {
            let has_closed = self.stages[peer] != Stage::Working && failure.fault == Fault::PeerClosed;
            ensure!(has_closed, "rank {at} wrongly failed rank {peer}: {failure}");
            ensure!(
                was_acknowledged,
                "rank {at} never had the last acknowledgement of rank {peer}: {failure}"
            );
        }
        self.ended.push((at, peer));
        Ok(())
    }

    fn check_progress(&mut self, now: Time) -> Result<()> {
        let is_stalled = |since: Time| now.saturating_sub(since.max(self.whole_at)) > self.stall_limit;
        for (from, row) in self.flows.iter().enumerate() {
            for (to, since) in row.iter().map(Flow::waits_since).enumerate() {
                ensure!(
                    !is_stalled(since),
                    "at {now} ns nothing has come from {from} to {to} since {since} ns"
                );
            }
            if let Stage::Closing(since) = self.stages[from] {
                let since = row.iter().map(Flow::last_arrival).fold(since, Time::max);
                ensure!(!is_stalled(since), "at {now} ns rank {from} has been closing since {since} ns");
            }
        }
        Ok(())
    }

    /// A rank exits only once it has received everything.
    fn is_done(&self) -> bool {
        self.stages.iter().all(|&stage| stage == Stage::Exited)
    }
}
