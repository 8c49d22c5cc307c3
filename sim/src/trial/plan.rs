//! Turns a seed into a network and its troubles.

use std::ops::Range;

use fastrand::Rng;
use rsfab::simulation::datagram::{MICROSECOND, MILLISECOND, Time};
use rsfab::simulation::packet::SAFE_MTU;

use crate::SECOND;
use crate::network::{Faults, Partition, Topology};
use crate::node::Setup;
use crate::world::{Conditions, Pause};

/// One seed in this many sends enough datagrams in one session for the 16-bit serials to wrap.
pub const MARATHON_PERIOD: u64 = 64;
const MARATHON_MTU: usize = 300;

#[derive(Debug)]
pub(super) struct Plan {
    pub conditions: Conditions,
    /// The bytes that each rank sends to each other.
    pub volumes: Vec<Vec<usize>>,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn outage(random: &mut Rng) -> Range<Time> {
    let latest = pick(random, &[50 * MICROSECOND, 5 * MILLISECOND, 200 * MILLISECOND]);
    let longest = pick(random, &[2 * MILLISECOND, 300 * MILLISECOND, 8 * SECOND]);
    let start = random.u64(..latest);
    start..start + random.u64(1..longest)
}

impl Plan {
    pub(super) fn new(seed: u64, random: &mut Rng) -> Self {
        let is_marathon = seed.is_multiple_of(MARATHON_PERIOD);
        let hosts = if is_marathon { 2 } else { pick(random, &[2, 2, 3, 4, 9]) };
        let topology = Topology {
            hosts,
            ranks_per_host: 1,
            hosts_per_leaf: 3,
            spines: 1,
            gigabits: pick(random, &[1, 10, 100]),
            hop_delay: pick(random, &[1, 5, 50, 500]) * MICROSECOND,
            queue: pick(random, &[32 << 10, 256 << 10, 4 << 20]),
            marks_above: pick(random, &[None, None, Some(0), Some(16 << 10)]),
        };
        let setup = Setup {
            mtu: if is_marathon { MARATHON_MTU } else { pick(random, &[1472, 1472, 8972]) },
            buffer: pick(random, &[64 << 10, 208 << 10, 4 << 20]),
            slots: pick(random, &[None, None, None, Some(16), Some(1024)]),
            wavers: !is_marathon && random.u8(..4) == 0,
            checked: random.bool(),
            wraps: random.bool(),
            megabits: pick(random, &[None, Some(1000), Some(100_000), Some(100_000)]),
        };
        let mut partitions = Vec::new();
        for _ in 0..pick(random, &[0, 0, 1, 3]) {
            // Rank 0 is in the most flows.
            let other = random.usize(1..hosts);
            let time = outage(random);
            let directions = &[(0, other), (other, 0)][pick(random, &[0, 0, 1])..];
            let directions = directions.iter().take(random.usize(1..=2));
            partitions.extend(directions.map(|&(from, to)| Partition { from, to, time: time.clone() }));
        }
        let faults = Faults {
            loss: pick(random, &[0.0, 0.0, 0.01, 0.05, 0.2]),
            duplication: pick(random, &[0.0, 0.0, 0.01, 0.2]),
            corruption: if setup.checked { pick(random, &[0.0, 0.01, 0.05]) } else { 0.0 },
            reordering: pick(random, &[0.0, 0.0, 0.01, 0.3]),
            lateness: pick(random, &[20 * MICROSECOND, MILLISECOND, 100 * MILLISECOND]),
            bursts: pick(random, &[0.0, 0.0, 0.002]),
            interrupt_interval: pick(random, &[0, 0, 50 * MICROSECOND]),
            // Each move forgets that there is such a hop, so together they might never get past it.
            silent_mtu: pick(
                random,
                &[None, None, None, None, None, Some(SAFE_MTU), Some(1400), Some(1172), Some(600)],
            )
            .filter(|_| !setup.wavers),
            partitions,
        };
        let pauses = 0..pick(random, &[0, 0, 1, 3]);
        let pauses = pauses.map(|_| Pause { rank: random.usize(..hosts), time: outage(random) }).collect();
        let mut volume = |from, to| match (from, to) {
            _ if from == to => 0,
            (1, 0) if is_marathon => 70_000 * MARATHON_MTU,
            (_, 0) => pick(random, &[1, 100_000, 1_500_000]),
            // Nine hosts make an incast.
            (1.., _) if hosts == 9 => 0,
            _ => pick(random, &[0, 1, 30_000, 400_000]),
        };
        let volumes = (0..hosts).map(|from| (0..hosts).map(|to| volume(from, to)).collect()).collect();
        Self { conditions: Conditions { topology, faults, setup, pauses }, volumes }
    }

    /// Whether a round trip can take a millisecond, by distance, lateness or a slow link's queue.
    pub(super) fn may_seem_long(&self) -> bool {
        let Conditions { topology, faults, .. } = &self.conditions;
        topology.hop_delay > 50 * MICROSECOND
            || topology.gigabits == 1
            || faults.reordering > 0.0 && faults.lateness > 20 * MICROSECOND
    }

    /// When the last partition or pause ends.
    pub(super) fn whole_at(&self) -> Time {
        let Conditions { faults, pauses, .. } = &self.conditions;
        let partitions = faults.partitions.iter().map(|partition| partition.time.end);
        partitions.chain(pauses.iter().map(|pause| pause.time.end)).max().unwrap_or(0)
    }

    /// The longest that a flow may stand still once the network is whole. Probes come every half second at worst,
    /// and where chance loses datagrams it can lose several of them in a row.
    pub(super) fn stall_limit(&self) -> Time {
        let Faults { loss, corruption, bursts, reordering, lateness, silent_mtu, .. } =
            self.conditions.faults;
        let is_lossy = loss + corruption + bursts > 0.0;
        // Only whole frames show progress, and short datagrams make those take several times as many turns.
        let turns = (SAFE_MTU / self.conditions.setup.mtu.min(silent_mtu.unwrap_or(SAFE_MTU))).max(1) as Time;
        (if is_lossy { 8 * SECOND * turns } else { SECOND })
            + if reordering > 0.0 { 10 * lateness } else { 0 }
    }
}
