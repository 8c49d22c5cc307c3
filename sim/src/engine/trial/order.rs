//! Reads, writes and atomics on the same bytes, which an endpoint that keeps order must carry out as they were posted.

use rsfab::api::{
    Access, Arithmetic, Atomic, AtomicInputs, Buffer, CompletionInfo, Datatype, Direction, Flags, Op,
    RegionOptions, RemoteAddress, Request,
};

use crate::Rank;
use crate::engine::coverage::reach;
use crate::engine::memory::{Block, content};
use crate::engine::plan::pick;

use super::{Course, Trial};

const REGION_LEN: usize = 50_000;
const ELEMENT_LEN: usize = size_of::<u64>();

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Read,
    Write,
    Swap,
}

/// A region that only one course uses, so that what each read finds is known as it is posted.
pub(super) struct OrderedRegion {
    course: Course,
    key: u64,
    block: Block,
    expected: Vec<u8>,
}

impl<const FAST: bool> Trial<FAST> {
    fn ordered_region(&mut self, rank: Rank) -> usize {
        // The first context is never closed by itself, so an operation fails only if all later ones do.
        let course = Course { local_context: 0, ..self.draw_course(rank) };
        self.ordered_regions.iter().position(|region| region.course.route == course.route).unwrap_or_else(
            || {
                let id = self.model.next_id();
                let (key, block) = (1 << 32 | id, self.payload(id, REGION_LEN));
                let options = RegionOptions {
                    memory: block.lend(),
                    base: 0,
                    access: Access::all(),
                    auth_key: None,
                    keeps_its_pages: true,
                };
                self.cluster.engine(course.route.to).register(key, options).expect("the key is new");
                self.ordered_regions.push(OrderedRegion {
                    course,
                    key,
                    block,
                    expected: content(id, REGION_LEN),
                });
                self.ordered_regions.len() - 1
            },
        )
    }

    /// Posts a run of operations whose ranges overlap, without waiting for any.
    pub(super) fn post_overlapping(&mut self, rank: Rank) {
        reach("overlapping operations in order");
        let region = self.ordered_region(rank);
        // A read in frames is served late, and the bulk layer may take the next. Chance seldom puts a write behind both.
        let rng = &mut self.cluster.rng;
        let mut steps = Vec::new();
        if rng.bool() {
            steps.extend([(Kind::Read, 29_000), (Kind::Read, 30_000), (Kind::Write, 100)]);
        }
        for _ in 0..rng.usize(2..6) {
            let kind = pick(rng, &[Kind::Swap, Kind::Read, Kind::Read, Kind::Write, Kind::Write]);
            steps.push((
                kind,
                if kind == Kind::Swap { ELEMENT_LEN } else { pick(rng, &[100, 9000, 29_000, 40_000]) },
            ));
        }
        for (kind, len) in steps {
            let id = self.model.next_id();
            let start = pick(&mut self.cluster.rng, &[0, 8000, 28_000.min(REGION_LEN - len)]);
            let OrderedRegion { course, key, ref mut expected, .. } = self.ordered_regions[region];
            let remote = RemoteAddress { key, address: start as u64 };
            let bytes = &mut expected[start..start + len];
            let block = self.arena.plain(len);
            let mut transmit = course.transmit(Flags::REPORT);
            if kind != Kind::Write {
                transmit.result = block.clone();
                transmit.expected = bytes.to_vec();
            }
            let completion = |flags| CompletionInfo { context: id, flags: flags | Flags::REPORT };
            let request = match kind {
                Kind::Swap => {
                    let operands = self.arena.plain(len);
                    operands.write(&id.to_le_bytes());
                    bytes.copy_from_slice(&id.to_le_bytes());
                    let inputs =
                        Box::new(AtomicInputs { operands: operands.lend(), compared: Buffer::EMPTY });
                    transmit.inputs.push(operands);
                    let arithmetic = Arithmetic { datatype: Datatype::Uint64, op: Op::Write };
                    let atomic = Atomic { remote, arithmetic, inputs: Some(inputs) };
                    Request::atomic(completion(Flags::ATOMIC | Flags::READ), atomic, block.lend())
                }
                Kind::Read => {
                    Request::rma(completion(Flags::RMA | Flags::READ), Direction::Read, remote, block.lend())
                }
                Kind::Write => {
                    bytes.copy_from_slice(&content(id, len));
                    block.write(bytes);
                    transmit.inputs.push(block.clone());
                    Request::rma(
                        completion(Flags::RMA | Flags::WRITE),
                        Direction::Write,
                        remote,
                        block.lend(),
                    )
                }
            };
            transmit.flags = request.completion.flags;
            crate::trace!(
                "{}: ordered {id} of {len} bytes at {start}, {:?}",
                self.cluster.now(),
                transmit.flags
            );
            self.transmit(course, request);
            self.model.add_transmit(id, transmit);
            self.observe_rank(rank);
        }
    }

    /// Is due once every endpoint has gone.
    pub(super) fn close_ordered_regions(&mut self) {
        for OrderedRegion { course, key, block, .. } in std::mem::take(&mut self.ordered_regions) {
            self.cluster.engine(course.route.to).deregister(key);
            self.model.release(&block);
        }
    }
}
