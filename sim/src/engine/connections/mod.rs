//! Applications that make, use and end connections: a listener, a server's hub and the hubs of some clients.

mod ends;
#[cfg(test)]
mod tests;
mod traffic;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rsfab::api::{Access, ConnectionRequest};
use rsfab::simulation::{EndpointConfig, Holdings, SharedReceivesHandle};
use rsfab::stat::Wait;

use crate::Rank;

use super::cluster::{Application, Cluster};
use super::coverage::reach;
use super::memory::Arena;
use super::model::Id;
use super::network::Status;
use super::plan::{Pace, Plan, one_in};
use ends::End;
use traffic::{Operation, Region};

const LISTENER: Rank = 0;
const SERVER: Rank = 1;
const FIRST_CLIENT: Rank = 2;

pub(super) struct ConnectionTrial {
    cluster: Cluster<true>,
    arena: Arena,
    /// With a hostile peer, it checks only that each operation ends once, and that memory is left alone afterwards.
    trusts_peers: bool,
    /// The listener has reported these, and its application has yet to answer.
    requests: Arc<Mutex<Vec<ConnectionRequest>>>,
    ends: Vec<End>,
    /// An operation's id is its context, its CQ data and the seed of its payload. These have yet to complete, or are
    /// injects that report only a failure.
    operations: BTreeMap<Id, Operation>,
    last_id: Id,
    /// They are indexed by key.
    regions: Vec<Region>,
    /// They are indexed by process, and go with it.
    shared_receives: Vec<Option<SharedReceivesHandle>>,
    /// A session has broken, a hub has closed or a process has died, so any handshake may fail.
    has_had_loss: bool,
    /// The traffic has ended and been checked, and all connections have been closed.
    has_settled: bool,
}

impl ConnectionTrial {
    pub(super) fn new(plan: Plan) -> Self {
        let trusts_peers = plan.pace != Pace::Hostile;
        let ranks = plan.ranks + 1;
        let mut cluster = Cluster::new(Plan { ranks, ..plan });
        cluster.network.borrow_mut().renews_sessions = true;
        for rank in 0..ranks {
            if rank <= SERVER || one_in(&mut cluster.rng, 2) {
                cluster.start_process();
            }
            let keeps_order = cluster.plan.keeps_order;
            let config = EndpointConfig {
                is_hub: true,
                keeps_order,
                remote_access: Access::all(),
                ..Default::default()
            };
            cluster.open_endpoint(config);
        }
        let requests = Arc::<Mutex<Vec<ConnectionRequest>>>::default();
        let reported = requests.clone();
        cluster.endpoint(LISTENER).listen(Some(Box::new(move |request| {
            reported.lock().expect("no holder panics").push(request);
            true
        })));
        Self {
            shared_receives: cluster
                .engines
                .iter_mut()
                .map(|engine| Some(engine.open_shared_receives()))
                .collect(),
            cluster,
            arena: Arena::default(),
            trusts_peers,
            requests,
            ends: Vec::new(),
            operations: BTreeMap::new(),
            last_id: 0,
            regions: Vec::new(),
            has_had_loss: false,
            has_settled: false,
        }
    }

    fn process_of(&self, rank: Rank) -> usize {
        self.cluster.members[rank].process
    }

    /// Lists the ends that the applications have not closed.
    fn open_ends(&self) -> Vec<usize> {
        (0..self.ends.len()).filter(|&end| !self.ends[end].is_closed).collect()
    }

    /// Is due after each call of an engine.
    fn observe(&mut self) {
        self.cluster.network.borrow_mut().arrivals.clear();
        for end in 0..self.ends.len() {
            self.take_events(end);
        }
        for end in 0..self.ends.len() {
            self.take_completions(end);
        }
    }

    fn suffer_loss(&mut self, rank: Rank) {
        self.has_had_loss = true;
        match self.cluster.rng.u8(..5) {
            0 => {
                let process = self.process_of(rank);
                self.shared_receives[process] = None;
                for victim in self.cluster.kill(rank) {
                    self.forget_ends_of(victim);
                }
                self.forget_shared_receives(process);
            }
            1 | 2 => {
                reach("a close in mid-flight");
                self.close(rank);
            }
            _ => {
                let other = self.cluster.draw_other(rank);
                crate::trace!("{}: {rank} sends nonsense to {other}", self.cluster.now());
                self.cluster.network.borrow_mut().corrupt(rank, other);
                for end in &mut self.ends {
                    end.may_break |= [(rank, other), (other, rank)].contains(&(end.rank, end.remote_rank));
                }
            }
        }
    }

    fn forget_ends_of(&mut self, rank: Rank) {
        for end in self.open_ends() {
            if self.ends[end].rank == rank {
                self.forget(end);
            }
        }
    }

    /// Has the applications finish their handshakes and their traffic. Returns true once they have.
    fn settle(&mut self) -> bool {
        while self.answer_any() {}
        for end in self.open_ends() {
            if self.trusts_peers {
                self.probe(end);
                self.receive_all(end);
            } else {
                self.shut_down(end);
            }
        }
        self.waits().is_empty() && self.cluster.is_quiet() && !self.has_matched_receives()
    }

    /// A quiet network may still owe such a receive its refusal, and nothing else tells that a shared one is matched.
    fn has_matched_receives(&mut self) -> bool {
        let engines = self.cluster.engines.iter_mut();
        let snapshots = engines.flat_map(|engine| engine.snapshot(usize::MAX, |_, _| Default::default()));
        snapshots
            .flat_map(|snapshot| snapshot.receives.oldest)
            .any(|receive| receive.waits_for == Wait::Payload)
    }

    /// Lists what must still happen without further calls.
    fn waits(&self) -> Vec<String> {
        let ends = self.open_ends().into_iter().filter(|_| self.trusts_peers);
        let ends = ends.filter(|&end| self.awaits_event(end) || self.awaits_traffic(end));
        let operations = self.operations.iter().filter(|(_, operation)| self.must_complete(operation));
        let ends = ends.map(|end| format!("\nend {end}: {:?}", self.ends[end]));
        ends.chain(operations.map(|(id, operation)| format!("\n{id}: {operation:?}"))).take(4).collect()
    }

    /// Lists the hubs that hold something, with what that is.
    fn holdings(&mut self) -> Vec<(Rank, Holdings)> {
        let open = self.cluster.ranks_with(Status::Open).into_iter();
        let all = open.map(|rank| (rank, self.cluster.endpoint(rank).holdings()));
        all.filter(|(_, holdings)| *holdings != Holdings::default()).collect()
    }
}

impl Application<true> for ConnectionTrial {
    fn cluster(&mut self) -> &mut Cluster<true> {
        &mut self.cluster
    }

    fn act(&mut self, rank: Rank) {
        if self.arena.is_running_low() {
            return;
        }
        let dice = self.cluster.rng.u8(..200);
        let mut own = self.open_ends();
        own.retain(|&end| self.ends[end].rank == rank);
        // Most calls go to connections that are open, or few of those would see much traffic.
        if !one_in(&mut self.cluster.rng, 4) {
            own.retain(|&end| self.ends[end].is_usable());
        }
        match (dice, self.cluster.rng.choice(own)) {
            (0, _) if self.cluster.plan.has_losses => self.suffer_loss(rank),
            (..100, _) if rank == LISTENER => _ = self.answer_any(),
            (..10, _) | (..40, None) if rank >= FIRST_CLIENT => self.connect(rank),
            (10..18, Some(end)) => self.shut_down(end),
            (18..28, Some(end)) => self.close_end(end),
            (28..42, Some(end)) => self.flood(end),
            (42..110, Some(end)) => self.send_any(end),
            (110..165, Some(end)) => self.receive_any(end),
            (165.., Some(end)) => self.read_or_write(end),
            _ => {}
        }
        self.observe();
    }

    fn poll(&mut self, process: usize) {
        self.cluster.engines[process].progress();
        self.observe();
    }

    fn wind_down(&mut self) -> bool {
        if !self.has_settled {
            if !self.settle() {
                return false;
            }
            self.has_settled = true;
            if self.trusts_peers {
                self.check_promises();
                self.cancel_shared_receives();
            }
            for end in self.open_ends() {
                self.close_end(end);
            }
            self.close_shared_receives();
        }
        self.cluster.is_quiet()
    }

    fn close(&mut self, rank: Rank) {
        crate::trace!("{}: {rank} closes", self.cluster.now());
        self.cluster.endpoint(rank).begin_close();
        self.forget_ends_of(rank);
    }

    fn check_delivery(&mut self) {
        // A hostile peer need not answer a Shutdown, or the CTS for a message that is dropped.
        if self.trusts_peers {
            // A quiet network says nothing of the frames that wait for room, or for a first contact.
            for _ in 0..200 {
                if !self.holdings().is_empty() {
                    self.tick();
                }
            }
            assert_eq!(self.holdings(), [], "hubs hold something though all their connections are closed");
        }
    }

    fn check_memory(&mut self) {
        self.observe();
        self.close_regions();
        self.arena.assert_untouched();
    }

    fn describe_waits(&self) -> String {
        self.waits().concat()
    }
}
