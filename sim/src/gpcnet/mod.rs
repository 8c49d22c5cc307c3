//! A job shaped like the GPCNeT benchmark: some hosts time exchanges on random rings while the others congest.

mod member;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use rsfab::simulation::RawFrame;
use rsfab::simulation::datagram::{MILLISECOND, NEVER, Time};

use crate::node::{EndedSession, Node};
use crate::world::{Conditions, Job, World};
use crate::{Rank, SECOND};
use member::{Member, Round, Transfer};

const HOSTS: usize = 47;
const RANKS_PER_HOST: usize = 32;
const MEASURING_HOSTS: usize = 10;
const INCAST_HOSTS: usize = 18;
const ALL_TO_ALL_LEN: usize = 4 << 10;
const INCAST_LEN: usize = 32 << 10;
/// Switches that mark do so above this many bytes, which is about what a link holds.
const MARKS_ABOVE: usize = 32 << 10;
/// The congestors first exchange a few bytes with their neighbours so many times, as a job's first barriers do.
const GREETING_ROUNDS: usize = 40;
/// This is their head start.
const WARM_UP: Time = 20 * MILLISECOND;
/// They all begin at once, each session with a whole first window. Their goodput is counted from this time on.
const SETTLED: Time = 10 * MILLISECOND;
/// A round that takes longer has stalled.
const ROUND_LIMIT: Time = 2 * SECOND;

/// On each ring, every measuring rank exchanges `len` bytes with both neighbours, `rounds` times. The first round,
/// which may open sessions, is not timed.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    pub name: &'static str,
    len: usize,
    rings: usize,
    rounds: usize,
}

pub const MEASUREMENTS: [Measurement; 2] = [
    Measurement { name: "8 B latency", len: 8, rings: 10, rounds: 100 },
    Measurement { name: "128 KiB bandwidth", len: 128 << 10, rings: 2, rounds: 8 },
];

/// What the hosts that do not measure are doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    Quiet,
    Congested,
}

/// What tells senders of congestion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signals {
    /// This is `FI_RSFAB_CONGESTION=loss`.
    Loss,
    Delay,
    /// The switches also mark.
    DelayAndEcn,
}

/// How long the timed rounds took, and what the congestors have moved meanwhile.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub mean: Time,
    pub percentile_99: Time,
    pub gigabits: f64,
    /// The switches have dropped these shares of the datagrams, before and after [`SETTLED`].
    pub dropped_at_start: f64,
    pub dropped_later: f64,
}

struct Benchmark {
    measurement: Measurement,
    /// The measuring hosts, in each ring's order.
    rings: Vec<Vec<usize>>,
    /// The first is the target.
    incast: Vec<usize>,
    all_to_all: Vec<usize>,
    members: Vec<Member>,
    load: Load,
    measuring: usize,
    samples: Vec<Time>,
    /// So many bytes have reached the congestors.
    congesting_bytes: usize,
}

/// The same seed gives the same placement and routes, with congestion or without.
pub fn run(seed: u64, measurement: Measurement, load: Load, signals: Signals) -> Result<Outcome> {
    let random = &mut Rng::with_seed(seed);
    let mut hosts: Vec<usize> = (0..HOSTS).collect();
    random.shuffle(&mut hosts);
    let (measuring, congesting) = hosts.split_at(MEASURING_HOSTS);
    let (incast, all_to_all) = congesting.split_at(INCAST_HOSTS);
    let mut rings = vec![measuring.to_vec(); measurement.rings];
    for ring in &mut rings {
        random.shuffle(ring);
    }
    let mut job = Benchmark {
        measurement,
        rings,
        incast: incast.to_vec(),
        all_to_all: all_to_all.to_vec(),
        members: (0..HOSTS * RANKS_PER_HOST).map(|_| Member::new()).collect(),
        load,
        measuring: MEASURING_HOSTS * RANKS_PER_HOST,
        samples: Vec::new(),
        congesting_bytes: 0,
    };
    let mut conditions = Conditions::of_cluster(HOSTS, RANKS_PER_HOST);
    conditions.setup.megabits.take_if(|_| signals == Signals::Loss);
    conditions.topology.marks_above = (signals == Signals::DelayAndEcn).then_some(MARKS_ABOVE);
    let mut world = World::new(conditions, random);
    let start = world.run_until(SETTLED, &mut job)?;
    job.congesting_bytes = 0;
    let end = world.run(&mut job)?;
    let mut samples = job.samples;
    samples.sort_unstable();
    let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
    Ok(Outcome {
        mean: samples.iter().sum::<Time>() / samples.len() as Time,
        percentile_99: samples[samples.len() * 99 / 100],
        gigabits: share(8 * job.congesting_bytes as u64, end.time - start.time),
        dropped_at_start: share(start.queue_overflows, start.datagrams),
        dropped_later: share(end.queue_overflows - start.queue_overflows, end.datagrams - start.datagrams),
    })
}

impl Benchmark {
    fn measures(&self, rank: Rank) -> bool {
        self.rings[0].contains(&(rank / RANKS_PER_HOST))
    }

    fn is_finished(&self, rank: Rank) -> bool {
        let Measurement { rings, rounds, .. } = self.measurement;
        if self.measures(rank) {
            self.members[rank].rounds_done >= rings * rounds
        } else {
            self.load == Load::Quiet
        }
    }

    fn next_round(&self, rank: Rank) -> Round {
        let host = rank / RANKS_PER_HOST;
        // This lists the rest of a group, starting after this host.
        let others = |group: &[usize], len| -> Vec<Transfer> {
            let after = group.iter().cycle().skip_while(|&&other| other != host).skip(1);
            after.take(group.len() - 1).map(|&host| Transfer { host, len }).collect()
        };
        if self.measures(rank) {
            let ring = &self.rings[self.members[rank].rounds_done / self.measurement.rounds];
            let ring = others(ring, self.measurement.len);
            let neighbours = vec![ring[0], ring[ring.len() - 1]];
            Round { sends: neighbours.clone(), receives: neighbours }
        } else if self.members[rank].rounds_done < GREETING_ROUNDS {
            let group =
                others(if self.all_to_all.contains(&host) { &self.all_to_all } else { &self.incast }, 8);
            let neighbours = vec![group[0], group[group.len() - 1]];
            Round { sends: neighbours.clone(), receives: neighbours }
        } else if self.all_to_all.contains(&host) {
            let all = others(&self.all_to_all, ALL_TO_ALL_LEN);
            Round { sends: all.clone(), receives: all }
        } else if host == self.incast[0] {
            Round { sends: others(&self.incast, 8), receives: others(&self.incast, INCAST_LEN) }
        } else {
            let with_target = |len| vec![Transfer { host: self.incast[0], len }];
            Round { sends: with_target(INCAST_LEN), receives: with_target(8) }
        }
    }

    fn record(&mut self, rank: Rank, time: Time) {
        if !(self.members[rank].rounds_done - 1).is_multiple_of(self.measurement.rounds) {
            self.samples.push(time);
        }
        self.measuring -= usize::from(self.is_finished(rank));
    }
}

impl Job for Benchmark {
    fn frame(&mut self, _: Time, from: Rank, to: Rank, frame: RawFrame<'_>) -> Result<()> {
        self.congesting_bytes += if self.measures(to) { 0 } else { frame.payload.len() };
        self.members[to].receive(from, frame)
    }

    fn act(&mut self, node: &mut Node) -> Result<Time> {
        let rank = node.rank;
        let measures = self.measures(rank);
        if measures && node.now < WARM_UP {
            return Ok(WARM_UP);
        }
        while !self.is_finished(rank) {
            if self.members[rank].round_began.is_none() {
                let round = self.next_round(rank);
                self.members[rank].begin(node.now, round);
            }
            match self.members[rank].work(node) {
                Some(time) if measures => self.record(rank, time),
                Some(_) => {}
                None => break,
            }
        }
        Ok(NEVER)
    }

    fn session_ended(&mut self, at: Rank, ended: EndedSession) -> Result<()> {
        bail!("rank {at} wrongly failed rank {}: {}", ended.peer, ended.failure)
    }

    fn check_progress(&mut self, now: Time) -> Result<()> {
        for (rank, member) in self.members.iter().enumerate() {
            let is_late = member.round_began.is_some_and(|began| now - began > ROUND_LIMIT);
            ensure!(!is_late, "rank {rank} has stalled in round {}", member.rounds_done);
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.measuring == 0
    }
}
