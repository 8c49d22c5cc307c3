//! What should be in registered memory.
//!
//! Reads and writes have no order among themselves, so each write gets a range that nothing else uses until it has
//! completed, or has been seen to land. Atomics share the first bytes of a region, and are applied here in the order in which they arrive.

use std::collections::BTreeMap;
use std::ops::Range;

use rsfab::api::{Access, Flags, Op};
use rsfab::error::Fault;

use crate::Rank;
use crate::engine::cluster::Report;
use crate::engine::coverage::reach;
use crate::engine::memory::{Block, assert_same, content};

use super::{Id, Model, Route};

/// Only atomics use so many bytes at the start of each region.
pub(crate) const ATOMIC_AREA: usize = 128;
/// A shorter write could seem to be in place by chance.
const LEAST_RECOGNISED: usize = 64;

pub(crate) struct Region {
    pub process: usize,
    pub block: Block,
    pub base: u64,
    pub access: Access,
    pub is_open: bool,
    pub expected: Vec<u8>,
    /// No operation has used the bytes from here on.
    pub unused_from: usize,
    /// The writes to these ranges have succeeded.
    pub written: Vec<Range<usize>>,
    /// These writes are under way or have failed, so their ranges may hold anything.
    pub unsettled: BTreeMap<Id, Range<usize>>,
}

/// What an atomic does to each of its elements, which are of type `u64`.
#[derive(Clone, Debug)]
pub(crate) struct Update {
    pub op: Op,
    /// The first is the operation's id.
    pub operands: Vec<u64>,
    pub compared: u64,
}

/// A read, write or atomic.
#[derive(Debug)]
pub(crate) struct RemoteAccess {
    pub route: Route,
    pub key: usize,
    pub range: Range<usize>,
    pub flags: Flags,
    pub update: Option<Update>,
    /// The request is bad, so its target must refuse it with this.
    pub refusal: Option<Fault>,
    pub is_applied: bool,
    /// The target's application has had its completion.
    pub is_announced: bool,
    /// It is aimed at a [`LandedWrite`].
    pub is_over_another: bool,
}

/// A write that its initiator has not been told of, though an application could see it at the target.
pub(crate) struct LandedWrite {
    pub route: Route,
    pub key: usize,
    pub range: Range<usize>,
}

impl Model {
    pub(crate) fn add_access(&mut self, id: Id, access: RemoteAccess) {
        if access.refusal.is_none() && access.flags.contains(Flags::RMA | Flags::WRITE) {
            self.regions[access.key].unsettled.insert(id, access.range.clone());
        }
        self.accesses.insert(id, access);
    }

    /// Finds a write of `rank` that has not completed, though all its bytes are in place, and expects them there from
    /// now on. The write may yet be repeated, which must not undo what is written over it. Each range is found once.
    pub(crate) fn take_landed_write(&mut self, rank: Rank) -> Option<LandedWrite> {
        let has_landed = |id: &Id| {
            let Some(RemoteAccess { key, range, route, is_over_another: false, .. }) = self.accesses.get(id)
            else {
                return false;
            };
            let region = &self.regions[*key];
            let starts_right =
                |len| region.block.part(range.start..range.start + len).read() == content(*id, len);
            route.from == rank
                && region.is_open
                && region.unsettled.contains_key(id)
                && range.len() >= LEAST_RECOGNISED
                && starts_right(LEAST_RECOGNISED)
                && starts_right(range.len())
        };
        let id = self.transmits.keys().copied().find(has_landed)?;
        let RemoteAccess { route, key, .. } = self.accesses[&id];
        let range = self.regions[key].unsettled.remove(&id)?;
        self.regions[key].expected[range.clone()].copy_from_slice(&content(id, range.len()));
        Some(LandedWrite { route, key, range })
    }

    /// Is due once the engine has let go of a region.
    pub(crate) fn close_region(&mut self, key: usize) {
        let region = &mut self.regions[key];
        region.is_open = false;
        let mut found = region.block.read();
        for range in region.unsettled.values() {
            found[range.clone()].copy_from_slice(&region.expected[range.clone()]);
        }
        if self.trusts_peers || !region.access.contains(Access::WRITE) {
            assert_same(&found, &region.expected, format_args!("region {key}"));
        }
        self.release(&self.regions[key].block);
    }

    pub(super) fn on_atomic(&mut self, id: Id) {
        // What an atomic on an ordered region finds is known from the start.
        let Some(&RemoteAccess { route, .. }) = self.accesses.get(&id) else { return };
        self.check_order(route, id);
        let is_served = self.is_open(route.to);
        let access = self.accesses.get_mut(&id).expect("an atomic that arrives has been posted");
        if access.refusal.is_some() || !is_served || !self.regions[access.key].is_open {
            return;
        }
        access.is_applied = true;
        let memory = &mut self.regions[access.key].expected[access.range.clone()];
        if let Some(transmit) = self.transmits.get_mut(&id).filter(|_| access.flags.contains(Flags::READ)) {
            transmit.expected = memory.to_vec();
        }
        let update = access.update.as_ref().expect("it is an atomic");
        for (element, &operand) in memory.as_chunks_mut().0.iter_mut().zip(&update.operands) {
            let old = u64::from_le_bytes(*element);
            let new = match update.op {
                Op::Sum => old.wrapping_add(operand),
                Op::SwapIfLess if update.compared >= old => old,
                _ => operand,
            };
            *element = new.to_le_bytes();
        }
    }

    pub(super) fn may_be_refused(&self, id: Id, fault: Fault) -> bool {
        let Some(access) = self.accesses.get(&id) else { return false };
        if access.refusal == Some(fault) {
            reach(if fault == Fault::UnknownKey { "a bad key" } else { "a forbidden access" });
            return true;
        }
        let is_closed = fault == Fault::UnknownKey && !self.regions[access.key].is_open;
        if is_closed {
            reach("a region that is closed in mid-flight");
        }
        is_closed
    }

    /// Checks that the bytes of a write are in place, and expects them there from now on.
    fn settle_write(&mut self, id: Id) {
        let region = &mut self.regions[self.accesses[&id].key];
        if region.is_open
            && let Some(range) = region.unsettled.remove(&id)
        {
            let bytes = content(id, range.len());
            assert_same(
                &region.block.part(range.clone()).read(),
                &bytes,
                format_args!("the target of write {id}"),
            );
            region.expected[range.clone()].copy_from_slice(&bytes);
            region.written.push(range);
        }
    }

    pub(super) fn check_access_done(&mut self, id: Id) {
        // An operation on an ordered region is checked by the reads that follow it.
        let Some(access) = self.accesses.get(&id) else { return };
        assert!(access.refusal.is_none(), "operation {id} should have been refused: {access:?}");
        assert!(access.update.is_none() || access.is_applied, "atomic {id} completes, and was not applied");
        if access.flags.contains(Flags::DATA) && self.is_open(access.route.to) {
            assert!(access.is_announced, "operation {id} completes before its target has been told");
        }
        self.settle_write(id);
    }

    pub(super) fn check_remote_access(&mut self, report: &Report) {
        if !self.trusts_peers {
            return;
        }
        reach("remote CQ data");
        let id = report.completion.data;
        let is_due = |access: &&mut RemoteAccess| {
            access.route.to == report.rank
                && access.flags.contains(Flags::DATA)
                && access.range.len() as u64 == report.completion.len
                && access.refusal.is_none()
                && !access.is_announced
        };
        let access = self.accesses.get_mut(&id).filter(is_due);
        access.unwrap_or_else(|| panic!("no operation is due to give {report:?}")).is_announced = true;
        self.settle_write(id);
    }

    pub(super) fn check_injected_accesses(&mut self) {
        let is_promised = |access: &RemoteAccess| {
            access.flags.contains(Flags::INJECT)
                && access.refusal.is_none()
                && self.regions[access.key].is_open
                && self.must_deliver(access.route)
        };
        let promised = self.accesses.iter().filter(|(_, access)| is_promised(access));
        for id in promised.map(|(&id, _)| id).collect::<Vec<Id>>() {
            self.check_access_done(id);
        }
    }
}
