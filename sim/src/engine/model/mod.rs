//! What the applications should be told, and what should be in their memory.
//!
//! The model is told of each call, and of the order in which frames arrive, which it cannot know by itself. It then
//! checks each completion. An operation's id is its context, its CQ data and the seed of its payload.

pub(super) mod matching;
pub(super) mod regions;
pub(super) mod transmits;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use rsfab::api::{ContextIndex, Flags, Side};
use rsfab::simulation::Frame;

use crate::Rank;

use super::bulk::Fabric;
use super::cluster::Report;
use super::memory::Block;
use super::network::{Arrival, Network, Status};
use super::plan::Pace;
use matching::{Lists, Message, PostedReceive};
use regions::{Region, RemoteAccess};
use transmits::{Order, Transmit};

pub(super) type Id = u64;

/// The sender and the receiver of something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Route {
    pub from: Rank,
    pub to: Rank,
}

pub(super) struct Model {
    network: Rc<RefCell<Network>>,
    fabric: Fabric,
    /// With a hostile peer, it checks only that each operation ends once, and that memory is left alone afterwards.
    pub trusts_peers: bool,
    last_id: Id,
    /// These have yet to complete, or are injects that report only a failure.
    transmits: BTreeMap<Id, Transmit>,
    orders: BTreeMap<Route, Order>,
    messages: BTreeMap<Id, Message>,
    /// These have yet to complete.
    receives: BTreeMap<Id, PostedReceive>,
    /// They are indexed by rank.
    pub lists: Vec<Lists>,
    /// They are indexed by key.
    pub regions: Vec<Region>,
    accesses: BTreeMap<Id, RemoteAccess>,
}

impl Model {
    pub(super) fn new(network: Rc<RefCell<Network>>, fabric: Fabric) -> Self {
        let trusts_peers = network.borrow().pace != Pace::Hostile;
        let lists = network.borrow().ranks().map(|_| Lists::default()).collect();
        Self {
            network,
            fabric,
            trusts_peers,
            last_id: 0,
            transmits: BTreeMap::new(),
            orders: BTreeMap::new(),
            messages: BTreeMap::new(),
            receives: BTreeMap::new(),
            lists,
            regions: Vec::new(),
            accesses: BTreeMap::new(),
        }
    }

    pub(super) fn next_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    fn is_open(&self, rank: Rank) -> bool {
        self.network.borrow().statuses[rank] == Status::Open
    }

    fn must_deliver(&self, route: Route) -> bool {
        self.network.borrow_mut().must_deliver(route.from, route.to)
    }

    /// Is due when the application has some memory back.
    pub(super) fn release(&self, block: &Block) {
        self.fabric.assert_out_of_reach(block);
        block.poison();
    }

    /// Takes note of the frames that the engines have been handed since the last call.
    pub(super) fn follow_arrivals(&mut self) {
        let arrivals = std::mem::take(&mut self.network.borrow_mut().arrivals);
        if !self.trusts_peers {
            return;
        }
        for Arrival { from, to, frame, payload } in arrivals {
            let route = Route { from, to };
            match frame {
                Frame::Eager(header) | Frame::EagerFirst { header, .. } => {
                    self.on_eager_start(header.data, payload.len())
                }
                Frame::Rts { header, .. } => self.on_rts(header.data),
                Frame::Continuation => self.on_continuation(route, payload.len()),
                Frame::Abort(_) => self.orders.entry(route).or_default().arriving = None,
                Frame::Atomic(_) => {
                    self.on_atomic(Id::from_le_bytes(*payload.first_chunk().expect("an atomic has operands")))
                }
                _ => {}
            }
        }
    }

    pub(super) fn check(&mut self, report: &Report) {
        assert!(self.is_open(report.rank), "an endpoint reports after its close: {report:?}");
        let id = report.completion.context;
        if report.completion.flags.intersects(Flags::REMOTE_READ | Flags::REMOTE_WRITE) {
            self.check_remote_access(report);
        } else if self.receives.contains_key(&id) {
            self.check_receive(report);
        } else if self.transmits.contains_key(&id) {
            self.check_transmit(report);
        } else {
            panic!("an operation that has completed or was withdrawn is reported: {report:?}");
        }
    }

    /// Is due when one side of a context has been closed.
    pub(super) fn withdraw(&mut self, rank: Rank, context_index: ContextIndex, side: Side) {
        match side {
            Side::Transmit => self.withdraw_transmits(rank, context_index),
            Side::Receive => self.withdraw_receives(rank, context_index),
        }
    }

    /// Lists the operations that must still complete without further calls.
    pub(super) fn awaited(&self) -> impl Iterator<Item = Id> {
        let transmits = self.transmits.iter().filter(|(_, transmit)| transmit.flags.contains(Flags::REPORT));
        let receives = self.receives.iter().filter(|(_, receive)| self.must_complete(receive));
        transmits.map(|(&id, _)| id).chain(receives.map(|(&id, _)| id))
    }

    pub(super) fn describe_waits(&self) -> String {
        let describe = |id| match self.transmits.get(&id) {
            Some(transmit) => format!("\n{id}: {:?} {:?}", transmit.route, transmit.flags),
            None => format!("\n{id}: {:?}", self.receives[&id]),
        };
        self.awaited().take(8).map(describe).collect()
    }

    /// Checks that all that was injected or reported complete has reached its peer.
    pub(super) fn check_delivery(&mut self) {
        if self.trusts_peers {
            self.check_messages_delivered();
            self.check_injected_accesses();
        }
    }
}
