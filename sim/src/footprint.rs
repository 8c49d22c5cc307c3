//! Memory per rank in a large job: each rank exchanges a message with six neighbours, and rank 0 with everyone.

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use rsfab::simulation::RawFrame;
use rsfab::simulation::datagram::{MICROSECOND, NEVER, Time};

use crate::node::{EndedSession, Node};
use crate::world::{Conditions, Job, World};
use crate::{Rank, SECOND, noise};

const HUB: Rank = 0;
const RANKS_PER_HOST: usize = 20;
/// How many hosts away the neighbours are, each way.
const DISTANCES: [usize; 3] = [1, 4, 16];
const LEN: usize = 4 << 10;
/// Adding up the hub's sessions in each of its polls would take quadratic time.
const SAMPLE_PERIOD: Time = 100 * MICROSECOND;
const QUIET_TIME: Time = 2 * SECOND;
const TIME_LIMIT: Time = 30 * SECOND;

/// One rank's memory, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub peers: usize,
    /// The most that its sessions were seen to hold.
    pub busy: usize,
    /// The whole heap of its engine and directory, once the job is quiet.
    pub idle: usize,
}

pub struct Outcome {
    pub hub: Footprint,
    /// The largest of each figure among the other ranks.
    pub others: Footprint,
}

struct Member {
    /// The peers that are still to be sent to, last first.
    owed: Vec<Rank>,
    sample_at: Time,
    footprint: Footprint,
}

struct Exchange {
    members: Vec<Member>,
    undelivered: usize,
    last_delivery: Time,
    is_quiet: bool,
}

/// `allocated` tells how many bytes this process has on the heap.
pub fn run(ranks: usize, allocated: impl Fn() -> usize) -> Result<Outcome> {
    let conditions = Conditions::of_cluster(ranks / RANKS_PER_HOST, RANKS_PER_HOST);
    let ranks = conditions.topology.ranks();
    let members: Vec<_> = (0..ranks).map(|rank| Member::new(rank, ranks)).collect();
    let undelivered = members.iter().map(|member| member.owed.len()).sum();
    let mut job = Exchange { members, undelivered, last_delivery: 0, is_quiet: false };
    let mut world = World::new(conditions, &mut Rng::with_seed(1));
    world.run(&mut job)?;

    let mut footprints = world.into_nodes().into_iter().zip(job.members).map(|(node, member)| {
        let before = allocated();
        drop((node.engine, node.directory));
        Footprint { idle: before - allocated(), ..member.footprint }
    });
    let hub = footprints.next().unwrap_or_default();
    let others = footprints.fold(Footprint::default(), |most, next| Footprint {
        peers: most.peers.max(next.peers),
        busy: most.busy.max(next.busy),
        idle: most.idle.max(next.idle),
    });
    Ok(Outcome { hub, others })
}

impl Member {
    fn new(rank: Rank, ranks: usize) -> Self {
        let steps = DISTANCES.into_iter().map(|hosts| hosts * RANKS_PER_HOST % ranks);
        let neighbours = steps.flat_map(|step| [(rank + step) % ranks, (rank + ranks - step) % ranks]);
        let mut owed: Vec<_> =
            if rank == HUB { (0..ranks).collect() } else { neighbours.chain([HUB]).collect() };
        owed.retain(|&peer| peer != rank);
        owed.sort_unstable();
        owed.dedup();
        Self { footprint: Footprint { peers: owed.len(), ..Footprint::default() }, owed, sample_at: 0 }
    }
}

impl Job for Exchange {
    fn frame(&mut self, now: Time, from: Rank, to: Rank, frame: RawFrame<'_>) -> Result<()> {
        ensure!(frame.payload.to_vec() == noise::slice(from, LEN), "wrong bytes from {from} at {to}");
        self.undelivered -= 1;
        self.last_delivery = now;
        Ok(())
    }

    fn act(&mut self, node: &mut Node) -> Result<Time> {
        let member = &mut self.members[node.rank];
        member.owed.retain(|&peer| !node.send(peer, 0, &[], noise::slice(node.rank, LEN)));
        if node.rank != HUB || node.now >= member.sample_at {
            member.sample_at = node.now + SAMPLE_PERIOD;
            member.footprint.busy = member.footprint.busy.max(node.engine.memory());
        }
        Ok(NEVER)
    }

    fn session_ended(&mut self, at: Rank, ended: EndedSession) -> Result<()> {
        bail!("rank {at} wrongly failed rank {}: {}", ended.peer, ended.failure)
    }

    fn check_progress(&mut self, now: Time) -> Result<()> {
        ensure!(now < TIME_LIMIT, "{} messages never arrived", self.undelivered);
        self.is_quiet = self.undelivered == 0 && now - self.last_delivery >= QUIET_TIME;
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.is_quiet
    }
}
