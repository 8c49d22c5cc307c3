//! When a send, an RMA operation or a collective may complete, and how.

use std::collections::BTreeSet;

use rsfab::api::{ContextIndex, Flags};
use rsfab::error::Fault;

use crate::Rank;
use crate::engine::cluster::Report;
use crate::engine::coverage::reach;
use crate::engine::memory::{Block, assert_same};

use super::matching::Arriving;
use super::{Id, Model, Route};

#[derive(Debug)]
pub(crate) struct Transmit {
    /// A collective goes from its rank to itself.
    pub route: Route,
    /// The initiator's context.
    pub context_index: ContextIndex,
    pub flags: Flags,
    /// The engine may read these until the operation completes.
    pub inputs: Vec<Block>,
    pub result: Block,
    /// The result is to hold these bytes.
    pub expected: Vec<u8>,
}

/// What is known of the order of the operations on one route.
#[derive(Debug, Default)]
pub(crate) struct Order {
    /// These will be reported, and have yet to be.
    pending: BTreeSet<Id>,
    fences: BTreeSet<Id>,
    /// This is the last message or atomic that has begun to arrive.
    last_arrived: Id,
    pub(super) arriving: Option<Arriving>,
}

impl Model {
    pub(crate) fn add_transmit(&mut self, id: Id, mut transmit: Transmit) {
        let flags = transmit.flags;
        if flags.contains(Flags::INJECT) {
            for input in transmit.inputs.drain(..) {
                self.release(&input);
            }
        }
        let order = self.orders.entry(transmit.route).or_default();
        if flags.contains(Flags::REPORT) && !flags.contains(Flags::COLLECTIVE) {
            order.pending.insert(id);
        }
        if flags.contains(Flags::FENCE) {
            if order.pending.range(..id).next().is_some() {
                reach("a fence that has to wait");
            }
            order.fences.insert(id);
        }
        self.transmits.insert(id, transmit);
    }

    /// Is due when a message or an atomic begins to arrive.
    pub(super) fn check_order(&mut self, route: Route, id: Id) {
        let order = self.orders.entry(route).or_default();
        assert!(order.last_arrived < id, "operation {} has overtaken {id} on {route:?}", order.last_arrived);
        order.last_arrived = id;
        if route.from != route.to {
            self.check_fences(route, id);
        }
    }

    /// Checks that no fence should have kept an operation from starting.
    fn check_fences(&self, route: Route, id: Id) {
        let order = &self.orders[&route];
        if let Some(fence) = order.fences.range(..=id).next_back()
            && let Some(earlier) = order.pending.range(..fence).next()
        {
            panic!("operation {id} has started before {earlier} has completed, despite the fence of {fence}");
        }
    }

    fn remove_transmit(&mut self, id: Id) -> Transmit {
        let transmit = self.transmits.remove(&id).expect("the caller has looked");
        self.orders.entry(transmit.route).or_default().pending.remove(&id);
        transmit
    }

    fn release_transmit(&self, transmit: &Transmit) {
        for block in transmit.inputs.iter().chain([&transmit.result]) {
            self.release(block);
        }
    }

    pub(super) fn withdraw_transmits(&mut self, rank: Rank, context_index: ContextIndex) {
        let is_withdrawn =
            |transmit: &Transmit| transmit.route.from == rank && transmit.context_index == context_index;
        let withdrawn = self.transmits.iter().filter(|(_, transmit)| is_withdrawn(transmit));
        for id in withdrawn.map(|(&id, _)| id).collect::<Vec<Id>>() {
            let transmit = self.remove_transmit(id);
            self.orders.entry(transmit.route).or_default().fences.remove(&id);
            self.release_transmit(&transmit);
            if let Some(message) = self.messages.get_mut(&id) {
                message.is_withdrawn = true;
            }
        }
    }

    pub(super) fn check_transmit(&mut self, report: &Report) {
        let id = report.completion.context;
        let transmit = self.remove_transmit(id);
        assert_eq!(transmit.route.from, report.rank, "another endpoint gives {report:?}");
        if self.trusts_peers {
            match report.fault {
                Some(fault) => self.check_failure(id, &transmit, fault),
                None => self.check_success(id, &transmit),
            }
        }
        self.release_transmit(&transmit);
    }

    fn check_failure(&self, id: Id, transmit: &Transmit, fault: Fault) {
        let Route { from, to } = transmit.route;
        let is_explained = if transmit.flags.contains(Flags::COLLECTIVE) {
            reach("a collective that fails");
            // A failure anywhere in the tree reaches every member.
            let mut network = self.network.borrow_mut();
            network.ranks().any(|one| network.ranks().any(|other| network.explains(fault, one, other)))
        } else {
            self.may_be_refused(id, fault) || self.network.borrow_mut().explains(fault, from, to)
        };
        assert!(is_explained, "operation {id} on {:?} has no reason to fail with {fault:?}", transmit.route);
    }

    fn check_success(&mut self, id: Id, transmit: &Transmit) {
        let Transmit { route, flags, .. } = *transmit;
        assert!(flags.contains(Flags::REPORT), "operation {id} reports a success that it was not to");
        assert_same(
            &transmit.result.read(),
            &transmit.expected,
            format_args!("the result of operation {id}"),
        );
        if flags.contains(Flags::COLLECTIVE) {
            return reach("a collective that succeeds");
        }
        self.check_fences(route, id);
        if !flags.contains(Flags::SEND) {
            return self.check_access_done(id);
        }
        let is_heard = self.is_open(route.to);
        let message = self.message_mut(id);
        message.is_promised = true;
        if flags.contains(Flags::MATCH_COMPLETE) {
            reach("match complete");
            assert!(message.is_matched, "message {id} completes before its match");
        }
        if flags.intersects(Flags::TRANSMIT_COMPLETE | Flags::DELIVERY_COMPLETE) && is_heard {
            reach("delivery complete");
            assert!(message.is_delivered, "message {id} completes before its delivery");
        }
    }
}
