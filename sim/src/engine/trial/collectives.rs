//! One group of all the ranks, each of which joins it and starts its rounds in its own time.

use std::sync::{Arc, OnceLock};

use fastrand::Rng;
use rsfab::api::{
    Address, Arithmetic, Collective, CollectiveBuffers, CollectiveKind, CompletionInfo, Datatype, Flags,
    GroupHandle, Op,
};

use crate::Rank;
use crate::engine::memory::content;
use crate::engine::model::Route;
use crate::engine::model::transmits::Transmit;
use crate::engine::plan::pick;

use super::{Course, Trial};

/// Joining counts as the first round.
pub(super) struct Membership {
    /// The group is made when the rank joins, since that starts sessions.
    group: Option<GroupHandle>,
    rounds_begun: u64,
    has_joined: Arc<OnceLock<()>>,
}

/// A collective operation, on which all the members agree.
struct Round {
    number: u64,
    kind: CollectiveKind,
    part_len: usize,
    ranks: usize,
}

impl Round {
    fn new(seed: u64, number: u64, ranks: usize) -> Self {
        let rng = &mut Rng::with_seed(seed ^ number << 32);
        let root = rng.u64(..ranks as u64);
        let maybe_root = rng.bool().then_some(root);
        let arithmetic = Arithmetic { datatype: Datatype::Uint8, op: Op::Sum };
        let kinds = [
            CollectiveKind::Barrier,
            CollectiveKind::Broadcast { root },
            CollectiveKind::Scatter { root },
            CollectiveKind::Gather { root: maybe_root },
            CollectiveKind::Reduce { root: maybe_root, arithmetic },
            CollectiveKind::ReduceScatter { arithmetic },
            CollectiveKind::AllToAll,
        ];
        let kind = pick(rng, &kinds);
        let part_len =
            if kind == CollectiveKind::Barrier { 0 } else { pick(rng, &[0, 8, 100, 3000, 20_000]) };
        Self { number, kind, part_len, ranks }
    }

    fn input(&self, rank: Rank) -> Vec<u8> {
        let parts = match self.kind {
            CollectiveKind::Broadcast { root } | CollectiveKind::Scatter { root } if root != rank as u64 => 0,
            CollectiveKind::Scatter { .. }
            | CollectiveKind::ReduceScatter { .. }
            | CollectiveKind::AllToAll => self.ranks,
            _ => 1,
        };
        content(self.number << 8 | rank as u64, parts * self.part_len)
    }

    fn result(&self, rank: Rank) -> Vec<u8> {
        let is_root = |root: u64| root == rank as u64;
        let inputs = (0..self.ranks).map(|member| self.input(member));
        let own_part = |input: Vec<u8>| input[rank * self.part_len..][..self.part_len].to_vec();
        match self.kind {
            CollectiveKind::Broadcast { root } if !is_root(root) => self.input(root as Rank),
            CollectiveKind::Scatter { root } => own_part(self.input(root as Rank)),
            CollectiveKind::Gather { root } if root.is_none_or(is_root) => {
                inputs.collect::<Vec<_>>().concat()
            }
            CollectiveKind::Reduce { root, .. } if root.is_none_or(is_root) => self.sum(inputs),
            CollectiveKind::ReduceScatter { .. } => self.sum(inputs.map(own_part)),
            CollectiveKind::AllToAll => inputs.flat_map(own_part).collect(),
            _ => Vec::new(),
        }
    }

    fn sum(&self, parts: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
        let mut sums = vec![0u8; self.part_len];
        for part in parts {
            for (sum, byte) in sums.iter_mut().zip(part) {
                *sum = sum.wrapping_add(byte);
            }
        }
        sums
    }
}

impl Membership {
    pub(super) fn new() -> Self {
        Self { group: None, rounds_begun: 0, has_joined: Arc::default() }
    }
}

impl<const FAST: bool> Trial<FAST> {
    fn join(&mut self, rank: Rank) {
        let members: Vec<Address> = (0..self.cluster.plan.ranks as Address).collect();
        let mut endpoint = self.cluster.endpoint(rank);
        let group = endpoint.create_group(&members).expect("a good group is accepted");
        let membership = &mut self.memberships[rank];
        let has_joined = membership.has_joined.clone();
        // A join that fails must be reported too, and then so must each round.
        endpoint.join(group, Box::new(move |_| _ = has_joined.set(())));
        membership.group = Some(group);
        membership.rounds_begun = 1;
    }

    pub(super) fn is_joining(&self, rank: Rank) -> bool {
        let membership = &self.memberships[rank];
        membership.group.is_some() && membership.has_joined.get().is_none()
    }

    pub(super) fn start_next_round(&mut self, rank: Rank) {
        let Membership { group: Some(group), rounds_begun, .. } = self.memberships[rank] else {
            return self.join(rank);
        };
        if self.is_joining(rank) {
            return;
        }
        self.memberships[rank].rounds_begun += 1;
        let id = self.model.next_id();
        let round = Round::new(self.cluster.plan.seed, rounds_begun, self.cluster.plan.ranks);
        crate::trace!("{}: collective {id} at {rank}, {:?}", self.cluster.now(), round.kind);
        let bytes = round.input(rank);
        let input = self.arena.any(bytes.len(), &mut self.cluster.rng);
        input.write(&bytes);
        let expected = round.result(rank);
        let result = self.arena.any(expected.len(), &mut self.cluster.rng);

        let flags = Flags::COLLECTIVE | Flags::REPORT;
        let completion = CompletionInfo { context: id, flags };
        let operation = Collective {
            kind: round.kind,
            element_size: 1,
            count: round.part_len,
            count_is_total: false,
            completion,
        };
        let started = self.cluster.endpoint(rank).start_collective(group, operation, |lengths| {
            assert_eq!([lengths.input, lengths.result], [input.len(), result.len()], "{:?}", round.kind);
            Ok(CollectiveBuffers { input: input.lend(), result: result.lend() })
        });
        started.expect("a good collective is accepted");
        let course = Course { route: Route { from: rank, to: rank }, local_context: 0, remote_context: 0 };
        self.model
            .add_transmit(id, Transmit { inputs: vec![input], result, expected, ..course.transmit(flags) });
    }

    /// Starts the rounds that other members have started.
    pub(super) fn catch_up_with_rounds(&mut self, rank: Rank) {
        let most = self.memberships.iter().map(|membership| membership.rounds_begun).fold(0, u64::max);
        while self.memberships[rank].rounds_begun < most && !self.is_joining(rank) {
            self.observe_rank(rank);
            self.start_next_round(rank);
            self.observe_rank(rank);
        }
    }
}
