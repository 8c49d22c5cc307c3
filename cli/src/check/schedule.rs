//! Which hosts test each other, and in which round. A host has at most one partner in a round, so that no other traffic
//! disturbs its figures.

/// The rounds of a round-robin tournament. If there would be more than `most`, an evenly spread sample of them is
/// taken.
pub(super) struct Schedule {
    hosts: usize,
    pub rounds: usize,
}

impl Schedule {
    pub(super) fn new(hosts: usize, most: usize) -> Self {
        let all = Self { hosts, rounds: 0 }.circle();
        Self { hosts, rounds: if hosts < 2 { 0 } else { all.min(most) } }
    }

    /// Returns the size of the circle that the hosts are placed on. It is odd, so the last of an even number stays
    /// outside.
    fn circle(&self) -> usize {
        self.hosts.saturating_sub(1) | 1
    }

    pub(super) fn is_sampled(&self) -> bool {
        self.hosts > 1 && self.rounds < self.circle()
    }

    /// Returns a host's partner in a round. The numbers of two partners add up to twice the round's pivot, modulo the
    /// circle. That leaves the pivot itself over, and it takes the host outside the circle if there is one.
    pub(super) fn partner(&self, host: usize, round: usize) -> Option<usize> {
        let circle = self.circle();
        // Equal steps would join the hosts in small closed groups.
        let pivot = round * circle / self.rounds + usize::from(round == 1 && circle >= 2 * self.rounds);
        match host {
            _ if host == circle => Some(pivot),
            _ if host == pivot => (circle < self.hosts).then_some(circle),
            _ => Some((2 * pivot + circle - host) % circle),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn partners(schedule: &Schedule, host: usize) -> HashSet<usize> {
        let mut met = HashSet::new();
        for round in 0..schedule.rounds {
            if let Some(partner) = schedule.partner(host, round) {
                assert_eq!(schedule.partner(partner, round), Some(host));
                assert!(partner != host && partner < schedule.hosts && met.insert(partner));
            }
        }
        met
    }

    #[test]
    fn few_hosts_all_meet_once() {
        for hosts in 1..=16 {
            let schedule = Schedule::new(hosts, 15);
            assert!(!schedule.is_sampled());
            (0..hosts).for_each(|host| assert_eq!(partners(&schedule, host).len(), hosts - 1));
        }
    }

    #[test]
    fn a_sample_covers_every_host_and_joins_them_all() {
        for hosts in (17..200).chain([1000, 1005, 4096]) {
            let schedule = Schedule::new(hosts, 15);
            assert!(schedule.is_sampled() && schedule.rounds == 15);
            let mut reached = HashSet::from([0]);
            let mut next = vec![0];
            while let Some(host) = next.pop() {
                let met = partners(&schedule, host);
                assert!(met.len() >= 14);
                next.extend(met.into_iter().filter(|&partner| reached.insert(partner)));
            }
            assert_eq!(reached.len(), hosts);
        }
    }
}
