//! What two processes share about the copying of one's memory by the other.

use std::time::Duration;

use crate::bulk::Direction;
use crate::sys::gate::Gate;
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicU32, AtomicU64, Isolated};

/// Messages of like length, which cost about the same for each byte. Each class starts at four times the last.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SizeClass(u8);

impl SizeClass {
    pub(crate) const COUNT: usize = 4;
    /// The second class starts here, and the last where a message no longer fits a lane or a core's own cache.
    const SECOND: usize = 128 << 10;

    pub(crate) fn of(len: usize) -> Self {
        Self::with_index((len / Self::SECOND).checked_ilog(4).map_or(0, |steps| steps as usize + 1))
    }

    pub(crate) fn with_index(index: usize) -> Self {
        Self(index.min(Self::COUNT - 1) as u8)
    }

    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// What one kind of copy takes for each byte, in each class. One side writes it.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Costs([AtomicU32; SizeClass::COUNT]);

impl Costs {
    /// Returns picoseconds, or `None` before the first sample.
    pub(crate) fn get(&self, class: SizeClass) -> Option<u64> {
        Some(self.0[class.index()].load(Relaxed).into()).filter(|&cost| cost > 0)
    }

    /// An interruption only ever adds to a sample, so the cost falls at once and rises slowly.
    pub(crate) fn note(&self, class: SizeClass, took: Duration, len: usize) {
        let sample = (took.as_nanos() as u64).saturating_mul(1000) / len as u64;
        let cost = match self.get(class) {
            Some(old) if sample.abs_diff(old) <= old / 16 => return,
            Some(old) => sample.min(old + old / 8 + 1),
            None => sample,
        };
        self.0[class.index()].store(cost.clamp(1, u32::MAX.into()) as u32, Relaxed);
    }
}

/// A count that one side writes.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct SharedCount(AtomicU64);

impl SharedCount {
    pub(super) fn add(&self, more: usize) {
        self.0.store(self.get().wrapping_add(more as u64), Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// It lies in the ring that the lender sends by. The mover writes all of it but the gate's opening, and a wrong value
/// there costs only speed or a wrong statistic.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Ledger {
    pub(super) gate: Gate,
    /// The lender's statistics come from these too, since it does not hear of RMA by a region's key.
    pub read_bytes: SharedCount,
    pub written_bytes: SharedCount,
    pub operations_by_key: SharedCount,
    advice: Isolated<Advice>,
}

/// What the lender reads as it chooses how a message goes. It is seldom written, so that the lender keeps it in its cache.
#[derive(Debug, Default)]
#[repr(C)]
struct Advice {
    is_ruled_out: AtomicU32,
    single_copy: Costs,
    out_of_lane: Costs,
}

impl Ledger {
    /// Either side calls this if there can be no single copy for the rest of the session.
    pub(crate) fn rule_out(&self) {
        self.advice.0.is_ruled_out.store(1, Relaxed);
    }

    pub(crate) fn is_ruled_out(&self) -> bool {
        self.advice.0.is_ruled_out.load(Relaxed) != 0
    }

    /// Returns a number that grows as the mover copies, or `None` in the middle of a copy.
    pub(crate) fn position(&self) -> Option<u64> {
        self.gate.is_empty().then(|| self.read_bytes.get().wrapping_add(self.written_bytes.get()))
    }

    pub(crate) fn single_copy(&self) -> &Costs {
        &self.advice.0.single_copy
    }

    pub(crate) fn out_of_lane(&self) -> &Costs {
        &self.advice.0.out_of_lane
    }

    pub(super) fn bytes(&self, direction: Direction) -> &SharedCount {
        match direction {
            Direction::Read => &self.read_bytes,
            Direction::Write => &self.written_bytes,
        }
    }
}
