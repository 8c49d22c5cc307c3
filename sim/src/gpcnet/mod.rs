//! A job shaped like the GPCNeT benchmark: some hosts time exchanges on random rings while the others congest.

mod member;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use rsfab::simulation::RawFrame;
use rsfab::simulation::datagram::{MILLISECOND, NEVER, Time};

use crate::node::{EndedSession, Node};
use crate::world::{Conditions, Job, Totals, World};
use crate::{Rank, SECOND};
use member::{Member, Round, Transfer};

const HOSTS: usize = 47;
const RANKS_PER_HOST: usize = 32;
const MEASURING_HOSTS: usize = 10;
const INCAST_HOSTS: usize = 18;
const ALL_TO_ALL_LEN: usize = 4 << 10;
const INCAST_LEN: usize = 32 << 10;
/// The congestors' head start.
const WARM_UP: Time = 5 * MILLISECOND;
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
    Measurement { name: "8 B latency", len: 8, rings: 3, rounds: 30 },
    Measurement { name: "128 KiB bandwidth", len: 128 << 10, rings: 2, rounds: 4 },
];

/// What the hosts that do not measure are doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    Quiet,
    Congested,
}

/// How long the timed rounds took.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub mean: Time,
    pub percentile_99: Time,
    pub totals: Totals,
}

struct Benchmark {
    measurement: Measurement,
    /// The measuring hosts, in each ring's order.
    rings: Vec<Vec<usize>>,
    /// The first is the target.
    incast: Vec<usize>,
    all_to_all: Vec<usize>,
    members: Vec<Member>,
    /// It is unlimited until the measuring is done.
    congesting_rounds: usize,
    measuring: usize,
    samples: Vec<Time>,
}

/// The same seed gives the same placement and routes, with congestion or without.
pub fn run(seed: u64, measurement: Measurement, load: Load) -> Result<Outcome> {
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
        congesting_rounds: if load == Load::Congested { usize::MAX } else { 0 },
        measuring: MEASURING_HOSTS * RANKS_PER_HOST,
        samples: Vec::new(),
    };
    let totals = World::new(Conditions::of_cluster(HOSTS, RANKS_PER_HOST), random).run(&mut job)?;
    let mut samples = job.samples;
    samples.sort_unstable();
    let mean = samples.iter().sum::<Time>() / samples.len() as Time;
    Ok(Outcome { mean, percentile_99: samples[samples.len() * 99 / 100], totals })
}

impl Benchmark {
    fn measures(&self, rank: Rank) -> bool {
        self.rings[0].contains(&(rank / RANKS_PER_HOST))
    }

    fn is_finished(&self, rank: Rank) -> bool {
        let Measurement { rings, rounds, .. } = self.measurement;
        self.members[rank].rounds_done
            >= if self.measures(rank) { rings * rounds } else { self.congesting_rounds }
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
        if self.measuring == 0 {
            // Each congestor goes on to the round that the furthest has begun.
            let congestors = (0..self.members.len()).filter(|&rank| !self.measures(rank));
            let furthest = congestors.map(|rank| self.members[rank].rounds_done + 1).max();
            self.congesting_rounds = self.congesting_rounds.min(furthest.unwrap_or(0));
        }
    }
}

impl Job for Benchmark {
    fn frame(&mut self, _: Time, from: Rank, to: Rank, frame: RawFrame<'_>) -> Result<()> {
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
        self.measuring == 0 && self.members.iter().all(|member| member.round_began.is_none())
    }
}
