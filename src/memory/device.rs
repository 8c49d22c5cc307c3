//! Kept registrations of device memory, which an adapter reaches through a dma-buf.
//!
//! No monitor is needed: each use asks the driver what is at its address, and so brings the allocation's id. A
//! registration keeps freed memory from going back to the GPU, so [`DeviceCache::collect`] looks for those too.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::sys::cuda::{Allocation, AllocationId};
use crate::sys::verbs::{Adapter, Pin};

use super::limits;
use super::store::{Key, Store};

const AGEING_PERIOD: Duration = Duration::from_secs(1);
/// An allocation that could not be registered is staged for this long. The GPU's window for adapters may have been full.
const REFUSAL_LASTS: Duration = Duration::from_secs(10);

struct Known {
    id: AllocationId,
    end: usize,
    refused_at: Option<Instant>,
}

impl Known {
    fn is_refused(&self) -> bool {
        self.refused_at.is_some_and(|time| time.elapsed() < REFUSAL_LASTS)
    }
}

pub(super) struct DeviceCache {
    pins: Store<Pin>,
    /// These are the allocations that have been asked for, by their starts. None overlaps another.
    allocations: BTreeMap<usize, Known>,
    aged_at: Instant,
}

impl Default for DeviceCache {
    fn default() -> Self {
        Self {
            pins: Store::new(limits::DEVICE_BOUNDS),
            allocations: BTreeMap::new(),
            aged_at: Instant::now(),
        }
    }
}

impl DeviceCache {
    fn known(&self, allocation: &Allocation) -> Option<&Known> {
        self.allocations.get(&allocation.id.start).filter(|known| known.id == allocation.id)
    }

    pub(super) fn may_keep(&self, allocation: &Allocation) -> bool {
        allocation.context.has_dmabuf() && !self.known(allocation).is_some_and(Known::is_refused)
    }

    pub(super) fn find(&mut self, allocation: &Allocation, wanted: &Key) -> Option<Arc<Pin>> {
        self.known(allocation)?;
        let key = self.pins.covering(wanted)?;
        self.pins.get(&key)
    }

    pub(super) fn register(
        &mut self,
        adapter: &Arc<Adapter>,
        allocation: &Allocation,
        key: Key,
    ) -> Option<Arc<Pin>> {
        if !self.may_keep(allocation) || allocation.shareable_offset(key.start..key.end).is_none() {
            return None;
        }
        let bytes = allocation.id.start..allocation.id.start + allocation.len;
        if self.known(allocation).is_none() {
            self.forget_allocations(|known| known.id.start < bytes.end && bytes.start < known.end);
        }
        let outcome = pin(adapter, allocation, &key).or_else(|error| {
            if self.pins.release(key.pages().len()) { pin(adapter, allocation, &key) } else { Err(error) }
        });
        let refused_at = outcome.is_err().then(Instant::now);
        self.allocations.insert(bytes.start, Known { id: allocation.id, end: bytes.end, refused_at });
        let explain =
            |error: &io::Error| log::info!("device memory is staged, because RDMA cannot reach it: {error}");
        let pin = Arc::new(outcome.inspect_err(explain).ok()?);
        self.pins.reserve(key);
        self.pins.fill(&key, pin.clone());
        Some(pin)
    }

    fn forget_allocations(&mut self, is_gone: impl Fn(&Known) -> bool) {
        let gone: Vec<Range<usize>> = self
            .allocations
            .extract_if(.., |_, known| is_gone(known))
            .map(|(start, known)| start..known.end)
            .collect();
        gone.iter().for_each(|bytes| self.pins.remove_touching(bytes));
    }

    pub(super) fn forget(&mut self, is_unwanted: impl FnMut(&Key) -> bool) {
        self.pins.remove_if(is_unwanted);
    }

    /// Drops the registrations of memory that has been freed, and those that have long been idle.
    pub(super) fn collect(&mut self) {
        self.forget_allocations(|known| !known.id.is_live());
        if self.aged_at.elapsed() >= AGEING_PERIOD {
            self.aged_at = Instant::now();
            self.pins.age();
            self.allocations
                .retain(|&start, known| known.is_refused() || self.pins.touches(&(start..known.end)));
        }
    }
}

fn pin(adapter: &Arc<Adapter>, allocation: &Allocation, key: &Key) -> io::Result<Pin> {
    let pages = key.pages();
    let dmabuf = allocation.dmabuf(pages.clone()).map_err(io::Error::other)?;
    Pin::of_dmabuf(adapter, &dmabuf, key.start - pages.start, key.start..key.end, key.access)
}
