//! Which ranks are on which host, and so which of them test each other.

use std::collections::HashMap;

use super::rank_info::RankInfo;
use super::schedule::Schedule;

/// The ranks of a check, grouped by host. Hosts are numbered in the order of their first ranks.
///
/// A host's first rank tests the links to other hosts. If the host has a second rank, the two test shared memory.
pub(super) struct RankMap {
    pub ranks_of: Vec<Vec<usize>>,
    pub host_of: Vec<usize>,
    /// These are the hosts whose first rank has an endpoint, in order. A [`Schedule`] numbers them by their place here.
    pub working: Vec<usize>,
}

impl RankMap {
    pub(super) fn new(infos: &[RankInfo]) -> Self {
        let mut numbers = HashMap::new();
        let mut ranks_of = Vec::<Vec<_>>::new();
        let mut host_of = Vec::new();
        for (rank, info) in infos.iter().enumerate() {
            let host = *numbers.entry(&info.machine).or_insert(ranks_of.len());
            ranks_of.resize(numbers.len(), Vec::new());
            ranks_of[host].push(rank);
            host_of.push(host);
        }
        let working =
            (0..ranks_of.len()).filter(|&host| infos[ranks_of[host][0]].host.error.is_none()).collect();
        Self { ranks_of, host_of, working }
    }

    /// Returns the rank that `rank` tests in a round. The round after the schedule's last is the one within each host.
    pub(super) fn partner(&self, rank: usize, schedule: &Schedule, round: usize) -> Option<usize> {
        let host = self.host_of[rank];
        match self.ranks_of[host][..] {
            [first, second, ..] if round == schedule.rounds && rank <= second => Some(first + second - rank),
            [first, ..] if round < schedule.rounds && rank == first => {
                let place = schedule.partner(self.working.binary_search(&host).ok()?, round)?;
                Some(self.ranks_of[self.working[place]][0])
            }
            _ => None,
        }
    }
}
