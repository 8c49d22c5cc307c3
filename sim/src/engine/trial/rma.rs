//! Regions, and the reads, writes and atomics on them.

use std::ops::Range;

use rsfab::api::{
    Access, Arithmetic, Atomic, AtomicInputs, CompletionInfo, Datatype, Direction, Flags, Op, RegionOptions,
    RemoteAddress, Request, ShortAtomic,
};
use rsfab::error::Fault;

use crate::Rank;
use crate::engine::coverage::reach;
use crate::engine::memory::{Block, content};
use crate::engine::model::Id;
use crate::engine::model::regions::{ATOMIC_AREA, LandedWrite, Region, RemoteAccess, Update};
use crate::engine::model::transmits::Transmit;
use crate::engine::plan::{one_in, pick};

use super::{Course, Trial};

const ELEMENT_LEN: usize = size_of::<u64>();

/// The memory that an operation names.
struct Target {
    key: usize,
    range: Range<usize>,
    remote: RemoteAddress,
    refusal: Option<Fault>,
    is_over_another: bool,
}

impl<const FAST: bool> Trial<FAST> {
    /// Registers a region in the process of `rank`. No key is used twice.
    pub(super) fn register(&mut self, rank: Rank) {
        let key = self.model.regions.len();
        let id = self.model.next_id();
        let len = ATOMIC_AREA + self.cluster.plan.longest_payload.clamp(60_000, 300_000) * 3 / 2;
        let block = self.payload(id, len);
        let rng = &mut self.cluster.rng;
        let base = pick(rng, &[0, 0x7000_0000, u64::MAX - 2 * len as u64]);
        let access = if one_in(rng, 6) { pick(rng, &[Access::READ, Access::WRITE]) } else { Access::all() };
        let options =
            RegionOptions { memory: block.lend(), base, access, auth_key: None, keeps_its_pages: rng.bool() };
        self.cluster.engine(rank).register(key as u64, options).expect("the key is new");
        self.model.regions.push(Region {
            process: self.cluster.members[rank].process,
            block,
            base,
            access,
            is_open: true,
            expected: content(id, len),
            unused_from: ATOMIC_AREA,
            written: Vec::new(),
            unsettled: Default::default(),
        });
    }

    fn keys_of(&self, process: usize) -> Vec<usize> {
        (0..self.model.regions.len()).filter(|&key| self.model.regions[key].process == process).collect()
    }

    fn deregister(&mut self, key: usize) {
        let Region { process, is_open, .. } = self.model.regions[key];
        if is_open {
            crate::trace!("{}: region {key} is closed", self.cluster.now());
            self.cluster.engines[process].deregister(key as u64);
            self.model.close_region(key);
        }
    }

    pub(super) fn close_regions_of(&mut self, process: usize) {
        for key in self.keys_of(process) {
            self.deregister(key);
        }
    }

    pub(super) fn replace_region(&mut self, rank: Rank) {
        let key = self.draw_key(rank);
        self.deregister(key);
        self.register(rank);
    }

    /// Returns the key of one of the newest regions of a rank's process, which may have been closed.
    fn draw_key(&mut self, rank: Rank) -> usize {
        let keys = self.keys_of(self.cluster.members[rank].process);
        let age = if one_in(&mut self.cluster.rng, 5) { self.cluster.rng.usize(..keys.len()) } else { 0 };
        keys[keys.len() - 1 - age]
    }

    /// Names a range of a region, but now and then by a bad key or out of its bounds.
    fn aim(&mut self, key: usize, range: Range<usize>, needed: Access) -> Target {
        let region = &self.model.regions[key];
        let mut remote = RemoteAddress { key: key as u64, address: region.base + range.start as u64 };
        let mut refusal = (!region.access.contains(needed)).then_some(Fault::AccessDenied);
        match self.cluster.rng.u8(..30) {
            0 => {
                remote.key = !remote.key;
                refusal = Some(Fault::UnknownKey);
            }
            1 => {
                remote.address = region.base + (region.block.len() + 1 - range.len()) as u64;
                refusal = Some(Fault::AccessDenied);
            }
            2 => {
                remote.address = region.base.wrapping_sub(1);
                refusal = Some(Fault::AccessDenied);
            }
            _ => {}
        }
        if !region.is_open {
            refusal = Some(Fault::UnknownKey);
        }
        Target { key, range, remote, refusal, is_over_another: false }
    }

    pub(super) fn read_or_write(&mut self, rank: Rank) {
        let course = self.draw_course(rank);
        let direction = pick(&mut self.cluster.rng, &[Direction::Read, Direction::Write]);
        let key = self.draw_key(course.route.to);
        let wanted_len = self.draw_len();
        let Region { block, unused_from, .. } = &self.model.regions[key];
        if self.cluster.plan.favours_rma
            && block.len() - unused_from < 1000
            && self.cluster.is_open(course.route.to)
        {
            // The next ones need room.
            self.register(course.route.to);
        }
        let region = &mut self.model.regions[key];
        let written = self.cluster.rng.choice(&region.written).filter(|_| direction == Direction::Read);
        let range = written.cloned().unwrap_or_else(|| {
            let start = region.unused_from;
            region.unused_from += wanted_len.min((region.block.len() - start) * 2 / 3);
            start..region.unused_from
        });
        let target = self.aim(key, range, direction.access());
        self.post_rma(course, direction, target);
    }

    /// Aims a write or an atomic at some bytes of a write that has landed and has yet to complete, if there is one.
    pub(super) fn overwrite(&mut self, rank: Rank) {
        let Some(LandedWrite { route, key, range }) = self.model.take_landed_write(rank) else { return };
        let course = Course { route, remote_context: 0, ..self.draw_course(rank) };
        let rng = &mut self.cluster.rng;
        if one_in(rng, 3) {
            reach("an atomic over a write that has landed");
            return self.post_atomic(course, key, range);
        }
        reach("a write over one that has landed");
        let len = pick(rng, &[1, 100, range.len() / 2, range.len()]).min(range.len());
        let start = range.start + pick(rng, &[0, (range.len() - len) / 2, range.len() - len]);
        let target = Target { is_over_another: true, ..self.aim(key, start..start + len, Access::WRITE) };
        self.post_rma(course, Direction::Write, target);
    }

    fn post_rma(&mut self, course: Course, direction: Direction, target: Target) {
        let id = self.model.next_id();
        let len = target.range.len();
        let mut transmit = course.transmit(Flags::RMA);
        let block;
        if direction == Direction::Write {
            block = self.payload(id, len);
            transmit.flags |= Flags::WRITE | self.draw_flags(Some(len));
            transmit.inputs.push(block.clone());
        } else {
            block = self.arena.any(len, &mut self.cluster.rng);
            transmit.flags |= Flags::READ | self.draw_flags(None);
            transmit.result = block.clone();
            transmit.expected = self.model.regions[target.key].expected[target.range.clone()].to_vec();
        }
        let completion = CompletionInfo { context: id, flags: transmit.flags };
        if self.transmit(course, Request::rma(completion, direction, target.remote, block.lend())) {
            self.add_access(id, transmit, target, None);
        } else {
            self.model.release(&block);
        }
    }

    pub(super) fn atomic(&mut self, rank: Rank) {
        let course = self.draw_course(rank);
        let key = self.draw_key(course.route.to);
        self.post_atomic(course, key, 0..ATOMIC_AREA);
    }

    /// Changes some elements in an area of a region.
    fn post_atomic(&mut self, course: Course, key: usize, area: Range<usize>) {
        let id = self.model.next_id();
        let rng = &mut self.cluster.rng;
        let op = pick(rng, &[Op::Sum, Op::Sum, Op::Write, Op::SwapIfLess]);
        let fetches = op.compares() || rng.bool();
        let count = pick(rng, &[1, 1, 2, 8]);
        let update = Update { op, operands: (id..).take(count).collect(), compared: rng.u64(..=2 * id) };
        let len = count * ELEMENT_LEN;
        let start = area.start + rng.usize(..=(area.len() - len) / ELEMENT_LEN) * ELEMENT_LEN;
        let target = self.aim(key, start..start + len, if fetches { Access::all() } else { Access::WRITE });

        let operands = self.elements(&update.operands);
        let compared = self.elements(&vec![update.compared; if op.compares() { count } else { 0 }]);
        let mut transmit = course.transmit(Flags::ATOMIC);
        if fetches {
            transmit.flags |= Flags::READ | self.draw_flags(None);
            transmit.result = self.arena.any(len, &mut self.cluster.rng);
        } else {
            transmit.flags |= Flags::WRITE | self.draw_flags(Some(len));
        }
        let completion = CompletionInfo { context: id, flags: transmit.flags };
        let arithmetic = Arithmetic { datatype: Datatype::Uint64, op };
        let remote = target.remote;

        let mut is_accepted = false;
        if FAST
            && course.local_context == 0
            && !op.compares()
            && let Some(operands) = operands.lend().whole()
        {
            let atomic =
                ShortAtomic { to: course.address(), completion, remote, arithmetic, data: id, operands };
            is_accepted =
                self.cluster.endpoint(course.route.from).try_atomic(atomic, || transmit.result.lend());
        }
        if is_accepted {
            reach("an atomic by the fast path");
        } else {
            let inputs = fetches
                .then(|| Box::new(AtomicInputs { operands: operands.lend(), compared: compared.lend() }));
            let buffer = if fetches { transmit.result.lend() } else { operands.lend() };
            is_accepted = self
                .transmit(course, Request::atomic(completion, Atomic { remote, arithmetic, inputs }, buffer));
        }
        if is_accepted {
            transmit.inputs = vec![operands, compared];
            self.add_access(id, transmit, target, Some(update));
        } else {
            self.model.release(&operands);
        }
    }

    fn elements(&mut self, values: &[u64]) -> Block {
        let block = self.arena.any(size_of_val(values), &mut self.cluster.rng);
        block.write(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>());
        block
    }

    fn add_access(&mut self, id: Id, transmit: Transmit, target: Target, update: Option<Update>) {
        let Transmit { route, flags, .. } = transmit;
        let Target { key, range, refusal, is_over_another, .. } = target;
        let access = RemoteAccess {
            route,
            key,
            range,
            flags,
            update,
            refusal,
            is_applied: false,
            is_announced: false,
            is_over_another,
        };
        crate::trace!(
            "{}: operation {id} from context {}, {access:?}",
            self.cluster.now(),
            transmit.context_index
        );
        self.model.add_access(id, access);
        self.model.add_transmit(id, transmit);
    }
}
