//! The processes of a trial, each with an engine and some endpoints, and the order in which they take their turns.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use rsfab::api::{Completion, CompletionQueue, ProgressModel, Read};
use rsfab::error::Fault;
use rsfab::simulation::{CloseMode, CloseRequest, EndpointConfig, EndpointHandle, EndpointMut, Engine};
use rsfab::stat;

use crate::Rank;

use super::bulk::{Adapter, Fabric};
use super::coverage::reach;
use super::network::{Network, Status, Tick};
use super::plan::{Pace, Plan, one_in};
use super::transport::MemoryTransport;

/// A trial has stalled if nothing arrives or completes for this long.
const STALL_LIMIT: Duration = Duration::from_secs(15);
/// No trial needs so many ticks, or so many polls in one of them, unless it goes round in circles.
const MOST_STEPS: u64 = 200_000;

/// Something that an application was told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub time: Tick,
    pub rank: Rank,
    pub completion: Completion,
    pub fault: Option<Fault>,
    /// So many bytes did not fit the receive.
    pub overflow: u64,
}

impl Report {
    pub(super) fn read(queue: &CompletionQueue, time: Tick, rank: Rank) -> Option<Self> {
        let mut success = None;
        if queue.read(1, |_, completion| success = Some(completion)) != Read::FailureNext {
            return success.map(|completion| Self { time, rank, completion, fault: None, overflow: 0 });
        }
        let failed = queue.read_failure()?;
        let fault = Some(failed.failure.fault);
        Some(Self { time, rank, completion: failed.completion, fault, overflow: failed.overflow })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub process: usize,
    pub handle: EndpointHandle,
}

pub(super) struct Cluster<const FAST: bool> {
    pub plan: Plan,
    pub rng: Rng,
    pub network: Rc<RefCell<Network>>,
    pub fabric: Fabric,
    /// A process that has died has an engine without endpoints.
    pub engines: Vec<Engine<MemoryTransport<FAST>>>,
    /// They are indexed by rank.
    pub members: Vec<Member>,
    pub reports: Vec<Report>,
}

impl<const FAST: bool> Cluster<FAST> {
    pub(super) fn new(plan: Plan) -> Self {
        crate::trace!("{plan:?}");
        let mut rng = Rng::with_seed(!plan.seed);
        let network = Rc::new(RefCell::new(Network::new(&plan, &mut rng)));
        let fabric = Fabric::new(&plan, rng.fork());
        Self { plan, rng, network, fabric, engines: Vec::new(), members: Vec::new(), reports: Vec::new() }
    }

    pub(super) fn start_process(&mut self) {
        self.engines.push(Engine::default());
    }

    /// Opens the next rank's endpoint in the newest process. It mostly shares a transport, if there is one.
    pub(super) fn open_endpoint(&mut self, config: EndpointConfig) {
        let rank = self.members.len();
        let process = self.engines.len() - 1;
        let shares = !one_in(&mut self.rng, 4);
        let try_share = |transport: &mut MemoryTransport<FAST>, index| {
            if shares {
                reach("a shared transport");
                transport.add_endpoint(index, rank);
            }
            Ok(shares)
        };
        let open = |index| {
            let adapter = Adapter::new(&self.fabric);
            let mut transport =
                MemoryTransport::new(&self.plan, self.network.clone(), adapter, &mut self.rng);
            transport.add_endpoint(index, rank);
            Ok(transport)
        };
        let config = EndpointConfig { unexpected_limit: self.plan.unexpected_limit, ..config };
        let handle = self.engines[process].open_endpoint(config, try_share, open).expect("an endpoint opens");
        self.members.push(Member { process, handle });
    }

    pub(super) fn engine(&mut self, rank: Rank) -> &mut Engine<MemoryTransport<FAST>> {
        &mut self.engines[self.members[rank].process]
    }

    pub(super) fn endpoint(&mut self, rank: Rank) -> EndpointMut<'_, MemoryTransport<FAST>> {
        let handle = self.members[rank].handle;
        self.engine(rank).endpoint(handle).expect("the endpoint has not been removed")
    }

    pub(super) fn now(&self) -> Tick {
        self.network.borrow().now
    }

    pub(super) fn ranks_with(&self, status: Status) -> Vec<Rank> {
        let network = self.network.borrow();
        network.ranks().filter(|&rank| network.statuses[rank] == status).collect()
    }

    pub(super) fn is_open(&self, rank: Rank) -> bool {
        self.network.borrow().statuses[rank] == Status::Open
    }

    /// Returns a rank other than `rank`.
    pub(super) fn draw_other(&mut self, rank: Rank) -> Rank {
        (rank + self.rng.usize(1..self.plan.ranks)) % self.plan.ranks
    }

    /// In lockstep, has a process do all that it can.
    pub(super) fn keep_step(&mut self, process: usize) {
        if self.plan.pace == Pace::Lockstep {
            let comes_to_rest = (0..MOST_STEPS).any(|_| !self.engines[process].progress());
            assert!(comes_to_rest, "process {process} reports progress for ever");
        }
    }

    /// Moves time on by one tick, and does what the owner of each engine does by the clock.
    pub(super) fn advance(&mut self) {
        self.network.borrow_mut().advance();
        self.fabric.advance();
        let is_second = (self.plan.tick * self.now() as u32).subsec_nanos() == 0;
        for engine in &mut self.engines {
            engine.service(None);
            if engine.has_stopped_senders() {
                engine.note_presence();
            }
            if is_second {
                engine.check_liveness(ProgressModel::Manual);
            }
        }
        for rank in self.ranks_with(Status::Closing) {
            let request = CloseRequest { mode: CloseMode::Goodbye, is_overdue: false };
            if self.endpoint(rank).continue_close(request).is_done {
                crate::trace!("{}: {rank} has closed", self.now());
                let handle = self.members[rank].handle;
                self.engine(rank).remove_endpoint(handle);
            }
        }
    }

    /// Ends the process of a rank abruptly, and returns the ranks that were still in it.
    pub(super) fn kill(&mut self, rank: Rank) -> Vec<Rank> {
        reach("a death");
        crate::trace!("{}: the process of {rank} dies", self.now());
        *self.engine(rank) = Engine::default();
        let mut network = self.network.borrow_mut();
        let is_victim = |&other: &Rank| {
            self.members[other].process == self.members[rank].process && !network.is_gone(other)
        };
        let victims: Vec<Rank> = network.ranks().filter(is_victim).collect();
        for &victim in &victims {
            network.remove(victim, Status::Dead);
        }
        victims
    }

    pub(super) fn corrupt_a_session(&mut self, rank: Rank) {
        let other = self.draw_other(rank);
        crate::trace!("{}: {rank} sends nonsense to {other}", self.now());
        self.network.borrow_mut().corrupt(rank, other);
    }

    pub(super) fn snapshots(&mut self) -> Vec<stat::Endpoint> {
        self.engines.iter_mut().flat_map(|engine| engine.snapshot(3, |_, _| Default::default())).collect()
    }

    /// Whether no endpoint is closing, and none has anything to send or on its way to it.
    pub(super) fn is_quiet(&mut self) -> bool {
        let is_network_quiet = self.network.borrow_mut().is_quiet();
        is_network_quiet
            && self.ranks_with(Status::Closing).is_empty()
            && self.snapshots().iter().all(|snapshot| snapshot.sends.total == 0)
    }

    /// Returns a number that rises whenever something arrives or completes.
    fn activity(&self) -> u64 {
        self.network.borrow().frames_delivered + self.fabric.executed_work() + self.reports.len() as u64
    }
}

/// What the processes of a cluster do.
pub(super) trait Application<const FAST: bool>: Sized {
    fn cluster(&mut self) -> &mut Cluster<FAST>;

    /// Has an open endpoint make a call, or a burst of them.
    fn act(&mut self, rank: Rank);

    /// Has a process poll, and checks what it is told.
    fn poll(&mut self, process: usize);

    /// Starts nothing new, but does what the operations under way need. Returns true once they have all ended.
    fn wind_down(&mut self) -> bool;

    fn close(&mut self, rank: Rank);

    /// Makes the checks that are due once all has ended, while the endpoints that are left are still open.
    fn check_delivery(&mut self);

    /// Makes the checks that are due once every endpoint has gone.
    fn check_memory(&mut self) {}

    /// Says what the applications wait for.
    fn describe_waits(&self) -> String;

    fn tick(&mut self) {
        self.cluster().advance();
        for process in 0..self.cluster().engines.len() {
            if !one_in(&mut self.cluster().rng, 4) {
                self.poll(process);
            }
        }
    }

    fn tick_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let mut idle = Duration::ZERO;
        while !is_done(self) {
            let activity = self.cluster().activity();
            self.tick();
            let cluster = self.cluster();
            idle = if cluster.activity() == activity { idle + cluster.plan.tick } else { Duration::ZERO };
            if idle > STALL_LIMIT || cluster.now() > MOST_STEPS {
                let snapshots = cluster.snapshots();
                panic!("the trial has stalled, waiting for {}\nin {snapshots:?}", self.describe_waits());
            }
        }
    }

    fn run(mut self) -> Vec<Report> {
        for _ in 0..self.cluster().plan.actions {
            let cluster = self.cluster();
            let open = cluster.ranks_with(Status::Open);
            let Some(rank) = cluster.rng.choice(open) else { break };
            self.act(rank);
            let cluster = self.cluster();
            if one_in(&mut cluster.rng, cluster.plan.actions_per_tick) {
                self.tick();
            }
        }
        self.finish()
    }

    fn finish(mut self) -> Vec<Report> {
        self.tick_until(Self::wind_down);
        self.check_delivery();
        for snapshot in self.cluster().snapshots() {
            // Nobody receives what a hostile peer has sent.
            let unexpected =
                if self.cluster().plan.pace == Pace::Hostile { 0 } else { snapshot.unexpected.total };
            let left = snapshot.sends.total + snapshot.receives.total + unexpected;
            assert_eq!(left, 0, "an endpoint still holds operations: {snapshot:?}");
        }
        for rank in self.cluster().ranks_with(Status::Open) {
            self.close(rank);
        }
        self.tick_until(|this| this.cluster().ranks_with(Status::Closing).is_empty());
        self.check_memory();
        self.cluster().fabric.assert_unused();
        std::mem::take(&mut self.cluster().reports)
    }
}
