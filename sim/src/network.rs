//! Hosts on leaf switches under spines, with finite queues, and what can go wrong between them.

use std::ops::Range;

use fastrand::Rng;
use rsfab::simulation::datagram::{SourcePort, Time};

use crate::Rank;

/// The bytes that Ethernet, IP and UDP add to a datagram.
const FRAMING: usize = 66;
const LONGEST_BURST: u32 = 10;

#[derive(Clone, Debug)]
pub(crate) struct Datagram {
    pub from: Rank,
    pub to: Rank,
    pub port: SourcePort,
    /// A switch has given it ECN's mark of congestion.
    pub is_marked: bool,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug)]
pub(crate) struct Topology {
    pub hosts: usize,
    pub ranks_per_host: usize,
    pub hosts_per_leaf: usize,
    pub spines: usize,
    pub gigabits: u64,
    pub hop_delay: Time,
    /// The bytes that each switch port holds.
    pub queue: usize,
    /// A port marks the datagrams that find more than so many bytes before them.
    pub marks_above: Option<usize>,
}

impl Topology {
    pub(crate) fn ranks(&self) -> usize {
        self.hosts * self.ranks_per_host
    }

    fn time_for(&self, bytes: usize) -> Time {
        8 * bytes as u64 / self.gigabits
    }
}

/// For a time, nothing passes from one rank to another.
#[derive(Clone, Debug)]
pub(crate) struct Partition {
    pub from: Rank,
    pub to: Rank,
    pub time: Range<Time>,
}

/// The rates are for each datagram.
#[derive(Clone, Debug, Default)]
pub(crate) struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub corruption: f64,
    pub reordering: f64,
    /// The most that a duplicate or a reordered datagram is late.
    pub lateness: Time,
    /// Bursts of loss start at this rate, and lose at most [`LONGEST_BURST`] datagrams.
    pub bursts: f64,
    /// An adapter holds what arrives until its next interrupt, and has one this often.
    pub interrupt_interval: Time,
    /// Longer datagrams vanish.
    pub silent_mtu: Option<usize>,
    pub partitions: Vec<Partition>,
}

/// What becomes of a datagram on one link.
pub(crate) enum Hop {
    /// It reaches the next switch at this time.
    Switch(Time),
    /// It reaches its host at this time.
    Host(Time),
    Dropped,
}

/// The links between the hosts. The world moves each datagram over them with [`Self::forward`], and passes what reaches
/// a host through [`Self::disturb`].
pub(crate) struct Network {
    topology: Topology,
    faults: Faults,
    /// When each link has sent what is queued on it: two for each host, then two for each leaf and spine.
    idle_at: Vec<Time>,
    burst_left: u32,
    random: Rng,
    salt: u64,
    pub overflows: u64,
}

impl Network {
    pub(crate) fn new(topology: Topology, faults: Faults, mut random: Rng) -> Self {
        let links = topology.hosts + topology.hosts.div_ceil(topology.hosts_per_leaf) * topology.spines;
        let idle_at = vec![0; 2 * links];
        let salt = random.u64(..);
        Self { topology, faults, idle_at, burst_left: 0, random, salt, overflows: 0 }
    }

    /// Queues a datagram on the link that is number `hop` on its route.
    pub(crate) fn forward(&mut self, now: Time, datagram: &mut Datagram, hop: usize) -> Hop {
        let Topology { hosts, ranks_per_host, hosts_per_leaf, spines, hop_delay, queue, .. } = self.topology;
        let [source, target] = [datagram.from, datagram.to].map(|rank| rank / ranks_per_host);
        let flow = (datagram.from << 24 | datagram.to << 8) as u64 | u64::from(datagram.port);
        let spine = Rng::with_seed(self.salt ^ flow).u64(..spines as u64) as usize;
        let trunk = |host| 2 * (hosts + host / hosts_per_leaf * spines + spine);
        let route: &[usize] = if source / hosts_per_leaf == target / hosts_per_leaf {
            &[2 * source, 2 * target + 1]
        } else {
            &[2 * source, trunk(source), trunk(target) + 1, 2 * target + 1]
        };
        let sent_at =
            self.idle_at[route[hop]].max(now) + self.topology.time_for(datagram.bytes.len() + FRAMING);
        // The first queue is the host's own, which its sockets' send buffers bound.
        if hop > 0 && sent_at - now > self.topology.time_for(queue) {
            self.overflows += 1;
            return Hop::Dropped;
        }
        let marks = |above| self.idle_at[route[hop]] > now + self.topology.time_for(above);
        datagram.is_marked |= hop > 0 && self.topology.marks_above.is_some_and(marks);
        self.idle_at[route[hop]] = sent_at;
        if hop + 1 == route.len() { Hop::Host(sent_at + hop_delay) } else { Hop::Switch(sent_at + hop_delay) }
    }

    /// Applies the faults, and passes on each copy that survives with the time of its arrival.
    pub(crate) fn disturb(
        &mut self,
        now: Time,
        mut datagram: Datagram,
        mut arrive: impl FnMut(Time, Datagram),
    ) {
        let Self { faults, random, burst_left, .. } = self;
        if *burst_left == 0 && random.f64() < faults.bursts {
            *burst_left = random.u32(1..=LONGEST_BURST);
        }
        let is_in_burst = *burst_left > 0;
        *burst_left = burst_left.saturating_sub(1);
        let cuts =
            |cut: &Partition| (cut.from, cut.to) == (datagram.from, datagram.to) && cut.time.contains(&now);
        if is_in_burst
            || random.f64() < faults.loss
            || faults.silent_mtu.is_some_and(|mtu| datagram.bytes.len() > mtu)
            || faults.partitions.iter().any(cuts)
        {
            return;
        }
        if random.f64() < faults.duplication {
            arrive(now + random.u64(..=faults.lateness), datagram.clone());
        }
        if random.f64() < faults.corruption {
            let index = random.usize(..datagram.bytes.len());
            if random.bool() {
                datagram.bytes[index] ^= random.u8(1..)
            } else {
                datagram.bytes.truncate(index)
            }
        }
        let delay = if random.f64() < faults.reordering { random.u64(..=faults.lateness) } else { 0 };
        // The hosts' clocks are not in step.
        let interval = (faults.interrupt_interval * (64 + datagram.to as Time % 8) / 64).max(1);
        arrive((now + delay).next_multiple_of(interval), datagram);
    }
}
