//! Applications that make random calls on endpoints that match tags, and have the model check what they are told.

mod collectives;
mod messages;
mod order;
mod rma;

use std::sync::Arc;

use rsfab::api::{
    Access, Address, AddressOptions, CompletionQueue, ContextIndex, Flags, INJECT_LIMIT, Readers, Request,
    Side, Sources,
};
use rsfab::error::Error;
use rsfab::simulation::{EndpointConfig, Redirect};

use crate::Rank;

use super::cluster::{Application, Cluster, Report};
use super::coverage::reach;
use super::memory::{Arena, Block, content};
use super::model::transmits::Transmit;
use super::model::{Id, Model, Route};
use super::network::Status;
use super::plan::{Pace, Plan, one_in, pick};
use super::transport::name_of;
use collectives::Membership;
use order::OrderedRegion;

/// Each endpoint has two contexts each way. Only the second is ever closed by itself.
const CONTEXTS: [ContextIndex; 2] = [0, 1];
const SIDES: [Side; 2] = [Side::Transmit, Side::Receive];
/// So many high bits of an address name a receive context.
const CONTEXT_BITS: u32 = 2;

/// Where an operation goes from and to.
#[derive(Clone, Copy)]
struct Course {
    route: Route,
    local_context: ContextIndex,
    remote_context: ContextIndex,
}

impl Course {
    /// Every address vector has the ranks in order.
    fn address(self) -> Address {
        self.route.to as Address | Address::from(self.remote_context) << (Address::BITS - CONTEXT_BITS)
    }

    /// Starts the model's record of an operation on this course.
    fn transmit(self, flags: Flags) -> Transmit {
        Transmit {
            route: self.route,
            context_index: self.local_context,
            flags,
            inputs: Vec::new(),
            result: Block::default(),
            expected: Vec::new(),
        }
    }
}

pub(super) struct Trial<const FAST: bool> {
    cluster: Cluster<FAST>,
    model: Model,
    arena: Arena,
    /// Each rank has one for all its contexts, so that its completions have one order.
    queues: Vec<Arc<CompletionQueue>>,
    memberships: Vec<Membership>,
    ordered_regions: Vec<OrderedRegion>,
}

impl<const FAST: bool> Trial<FAST> {
    pub(super) fn new(plan: Plan) -> Self {
        let cluster = Cluster::new(plan);
        let model = Model::new(cluster.network.clone(), cluster.fabric.clone());
        let mut trial = Self {
            cluster,
            model,
            arena: Arena::default(),
            queues: Vec::new(),
            memberships: Vec::new(),
            ordered_regions: Vec::new(),
        };
        let ranks = 0..trial.cluster.plan.ranks;
        for rank in ranks.clone() {
            trial.open_endpoint(rank);
        }
        for rank in ranks {
            trial.register(rank);
            trial.memberships.push(Membership::new());
        }
        trial
    }

    fn open_endpoint(&mut self, rank: Rank) {
        let cluster = &mut self.cluster;
        if rank == 0 || !one_in(&mut cluster.rng, 3) {
            cluster.start_process();
        }
        let sources =
            pick(&mut cluster.rng, &[Sources::Hidden, Sources::Hidden, Sources::Shown, Sources::Required]);
        self.model.lists[rank].shows_sources = sources != Sources::Hidden;
        let keeps_order = cluster.plan.keeps_order;
        cluster.open_endpoint(EndpointConfig {
            sources,
            keeps_order,
            remote_access: Access::all(),
            ..Default::default()
        });
        let options = AddressOptions { context_bits: CONTEXT_BITS, ..Default::default() };
        let addresses = cluster.engine(rank).open_address_vector(options);
        for other in 0..cluster.plan.ranks {
            cluster.engine(rank).insert_address(addresses, name_of(other));
        }
        cluster.endpoint(rank).bind_address_vector(addresses, None).expect("nothing is bound yet");
        self.queues.push(Arc::new(CompletionQueue::new(Readers::One, Arc::default())));
        for context_index in CONTEXTS {
            for side in SIDES {
                self.bind_queue(rank, context_index, side);
            }
        }
    }

    fn bind_queue(&mut self, rank: Rank, context_index: ContextIndex, side: Side) {
        let queue = self.queues[rank].clone();
        self.cluster.endpoint(rank).bind_queue(context_index, side, queue).expect("nothing is bound yet");
    }

    /// Is due after each call of an engine, once the model has been told of the call.
    fn observe(&mut self, process: usize) {
        self.cluster.keep_step(process);
        self.model.follow_arrivals();
        for rank in 0..self.queues.len() {
            while self.cluster.members[rank].process == process
                && let Some(report) = Report::read(&self.queues[rank], self.cluster.now(), rank)
            {
                crate::trace!("{report:?}");
                self.model.check(&report);
                self.cluster.reports.push(report);
            }
        }
    }

    fn observe_rank(&mut self, rank: Rank) {
        self.observe(self.cluster.members[rank].process);
    }

    /// Returns a length that is often at the border between two protocols.
    fn draw_len(&mut self) -> usize {
        let rng = &mut self.cluster.rng;
        let longest = self.cluster.plan.longest_payload;
        let len = match rng.u8(..20) {
            0..7 => rng.usize(..64),
            7..11 => rng.usize(..=INJECT_LIMIT),
            11..14 => pick(rng, &[1, 30, 4 << 10, 8 << 10, 32 << 10, 256 << 10]) + rng.usize(..3) - 1,
            14..19 => rng.usize(..50_000),
            _ => rng.usize(..=longest),
        };
        len.min(longest)
    }

    fn draw_context(&mut self) -> ContextIndex {
        one_in(&mut self.cluster.rng, 5).into()
    }

    fn draw_course(&mut self, from: Rank) -> Course {
        // A session with itself would outlast those that a hostile peer can end.
        let is_to_self = one_in(&mut self.cluster.rng, 10) && self.model.trusts_peers;
        let to = if is_to_self { from } else { self.cluster.draw_other(from) };
        Course {
            route: Route { from, to },
            local_context: self.draw_context(),
            remote_context: self.draw_context(),
        }
    }

    /// Draws the flags that any operation may have. `injected_len` is given for one that could be an inject.
    fn draw_flags(&mut self, injected_len: Option<usize>) -> Flags {
        let rng = &mut self.cluster.rng;
        let mut flags = Flags::REPORT;
        if injected_len.is_some_and(|len| len <= INJECT_LIMIT) && one_in(rng, 3) {
            flags = pick(rng, &[Flags::INJECT, Flags::INJECT | Flags::REPORT]);
        }
        flags.set(Flags::DATA, injected_len.is_some() && one_in(rng, 4));
        flags.set(Flags::FENCE, self.cluster.plan.has_fences && one_in(rng, 12));
        flags.set(Flags::MORE, one_in(rng, 8));
        flags
    }

    fn payload(&mut self, id: Id, len: usize) -> Block {
        let block = self.arena.any(len, &mut self.cluster.rng);
        block.write(&content(id, len));
        block
    }

    /// Posts by the general call. Returns false if the engine asks for an inject to be tried again.
    fn transmit(&mut self, course: Course, mut request: Request) -> bool {
        request.data = request.completion.context;
        let is_inject = request.completion.flags.contains(Flags::INJECT);
        let redirect = Redirect { context_index: course.local_context, ..Redirect::default() };
        match self.cluster.endpoint(course.route.from).transmit(course.address(), request, redirect) {
            Ok(()) => true,
            Err(Error::Again) if is_inject => {
                reach("an inject that must be tried again");
                false
            }
            Err(error) => panic!("a good operation is refused: {error}"),
        }
    }

    /// Closes one side of the second context, and opens it again.
    fn reopen_context(&mut self, rank: Rank) {
        reach("a context that is closed");
        let side = pick(&mut self.cluster.rng, &SIDES);
        crate::trace!("{}: {rank} closes its second {side:?} context", self.cluster.now());
        self.cluster.endpoint(rank).close_context(1, side);
        self.model.withdraw(rank, 1, side);
        self.bind_queue(rank, 1, side);
    }

    fn withdraw_all(&mut self, rank: Rank) {
        for context_index in CONTEXTS {
            for side in SIDES {
                self.model.withdraw(rank, context_index, side);
            }
        }
    }

    fn suffer_loss(&mut self, rank: Rank) {
        match self.cluster.rng.u8(..4) {
            0 => {
                for victim in self.cluster.kill(rank) {
                    self.withdraw_all(victim);
                }
                self.close_regions_of(self.cluster.members[rank].process);
            }
            1 => self.cluster.corrupt_a_session(rank),
            _ => {
                reach("a close in mid-flight");
                self.close(rank);
            }
        }
    }
}

impl<const FAST: bool> Application<FAST> for Trial<FAST> {
    fn cluster(&mut self) -> &mut Cluster<FAST> {
        &mut self.cluster
    }

    fn act(&mut self, rank: Rank) {
        if self.arena.is_running_low() {
            return;
        }
        self.observe_rank(rank);
        match self.cluster.rng.u8(..200) {
            0..20 if self.cluster.plan.keeps_order => self.post_overlapping(rank),
            0..135 if self.cluster.plan.favours_rma && !one_in(&mut self.cluster.rng, 8) => {
                self.read_or_write(rank)
            }
            0..60 => self.send_any(rank),
            60..112 => self.receive_any(rank),
            112..124 => self.peek(rank),
            124..130 => self.receive_claimed(rank),
            130..135 => self.cancel_any(rank),
            135..165 => self.read_or_write(rank),
            165..178 => self.atomic(rank),
            178..186 => self.start_next_round(rank),
            186..188 => self.flood(rank),
            188 => self.post_many(rank),
            189..193 => self.replace_region(rank),
            193..198 => self.reopen_context(rank),
            _ if self.cluster.plan.has_losses => self.suffer_loss(rank),
            _ => {}
        }
        self.observe_rank(rank);
    }

    fn poll(&mut self, process: usize) {
        self.cluster.engines[process].progress();
        self.observe(process);
        // The chances for this are brief, and many come after the last call.
        for rank in self.cluster.ranks_with(Status::Open) {
            if self.cluster.members[rank].process == process
                && self.model.trusts_peers
                && !self.arena.is_running_low()
                && one_in(&mut self.cluster.rng, 4)
            {
                self.overwrite(rank);
                self.observe(process);
            }
        }
    }

    fn wind_down(&mut self) -> bool {
        let open = self.cluster.ranks_with(Status::Open);
        for &rank in &open {
            self.catch_up_with_rounds(rank);
            if self.cluster.plan.pace == Pace::Hostile {
                self.cancel_all(rank);
            } else {
                self.receive_all(rank);
            }
        }
        let is_taken = |&rank: &Rank| self.model.lists[rank].unexpected.is_empty() && !self.is_joining(rank);
        open.iter().all(is_taken) && self.model.awaited().next().is_none() && self.cluster.is_quiet()
    }

    fn close(&mut self, rank: Rank) {
        crate::trace!("{}: {rank} closes", self.cluster.now());
        self.cluster.endpoint(rank).begin_close();
        self.withdraw_all(rank);
    }

    fn check_delivery(&mut self) {
        self.model.check_delivery();
        for rank in self.cluster.ranks_with(Status::Open) {
            self.cancel_all(rank);
            assert!(self.model.receives_of(rank).is_empty(), "a cancel has left receives behind");
        }
    }

    fn check_memory(&mut self) {
        for process in 0..self.cluster.engines.len() {
            self.observe(process);
            self.close_regions_of(process);
        }
        self.close_ordered_regions();
        self.arena.assert_untouched();
    }

    fn describe_waits(&self) -> String {
        self.model.describe_waits()
    }
}
