//! Registrations of the application's memory, which are kept so that a buffer that is used again costs none.
//!
//! A buffer that comes with a descriptor is served by its region's registration (`descriptors.rs`). Any other is served by
//! the cache (`cache.rs`), which has the kernel watch its pages, or if it is on a GPU by `device.rs`. All belong to the
//! process, and so to all its domains. A forked child starts with none, and leaves its parent's alone.
//!
//! Calls for one adapter must not overlap, which its shard's lock sees to.

mod cache;
mod descriptors;
mod device;
mod limits;
mod monitor;
mod store;
#[cfg(test)]
mod tests;
mod watches;

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use crate::error::{Doing, Result};
use crate::sys::buffer::{Buffer, DescriptorId};
use crate::sys::locked;
use crate::sys::pages::pages_around;
use crate::sys::process::PerProcess;
use crate::sys::verbs::{Access, Adapter, Pin, may_pins_outlast_their_use};

use cache::Cache;
pub(crate) use cache::Checked;
use descriptors::Descriptors;
use device::DeviceCache;
pub(crate) use limits::set_cache_limit;
use store::Key;
pub(crate) use store::Scope;

static PROCESS: PerProcess<Registrations> = PerProcess::empty();
static OPEN_DESCRIPTORS: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
struct Registrations {
    descriptors: Mutex<Descriptors<Pin>>,
    descriptor_limit: OnceLock<usize>,
    /// This is set at the first RDMA transfer, to `None` if the process cannot have a cache.
    cache: OnceLock<Option<Cache<Pin>>>,
    device_cache: Mutex<DeviceCache>,
}

/// The part of a buffer that an adapter is to reach.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub buffer: &'a Buffer,
    pub offset: usize,
    /// These bytes lie within one piece of the buffer.
    pub len: usize,
    pub access: Access,
    pub scope: Scope,
    pub checked: &'a Checked,
}

impl Wanted<'_> {
    /// Returns `None` if there are no such bytes that the application has lent.
    #[inline]
    fn key(&self, adapter: &Arc<Adapter>) -> Option<Key> {
        let run = self.buffer.place_at(self.offset).take(self.len);
        let start = run.address();
        let (end, adapter) = (start.checked_add(run.len())?, Arc::as_ptr(adapter).addr());
        let is_lent = !self.buffer.is_owned() && !run.is_empty();
        is_lent.then_some(Key { start, end, adapter, scope: self.scope, access: self.access })
    }
}

/// Returns a number for [`Scope::Region`] that no other region of the process has had.
pub(crate) fn new_scope() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// Never registers. The pin covers at least what is wanted, and may cover more.
pub(crate) fn find(adapter: &Arc<Adapter>, wanted: Wanted<'_>) -> Option<Arc<Pin>> {
    let (process, key) = (PROCESS.existing()?, wanted.key(adapter)?);
    let pin = if wanted.buffer.is_on_device() {
        locked(&process.device_cache).find(wanted.buffer.shareable_run_at(wanted.offset)?.allocation, &key)?
    } else {
        let described = wanted.buffer.descriptor().and_then(|id| locked(&process.descriptors).find(id, &key));
        described.or_else(|| process.started_cache()?.find(&key, wanted.checked))?
    };
    adapter.costs.cache_hits.add(1);
    Some(pin)
}

/// As [`find`], or else registers and keeps. Memory that cannot be kept is registered for this one use if
/// `may_pin_once`, and otherwise gives `None`.
pub(crate) fn register(
    adapter: &Arc<Adapter>,
    wanted: Wanted<'_>,
    may_pin_once: bool,
) -> io::Result<Option<Arc<Pin>>> {
    if let Some(pin) = find(adapter, wanted) {
        return Ok(Some(pin));
    }
    let key = wanted.key(adapter).ok_or(io::ErrorKind::InvalidInput)?;
    adapter.costs.cache_misses.add(1);
    let process = PROCESS.get()?.value;
    if wanted.buffer.is_on_device() {
        let run = wanted.buffer.shareable_run_at(wanted.offset);
        return Ok(run.and_then(|run| locked(&process.device_cache).register(adapter, run.allocation, key)));
    }
    let described = wanted.buffer.descriptor().and_then(|id| process.keep_described(adapter, id, &key));
    match described.or_else(|| process.keep_in_cache(adapter, key)) {
        None if may_pin_once => Ok(Some(Arc::new(pin(adapter, &key)?))),
        kept => Ok(kept),
    }
}

/// Returns whether a registration of this buffer is likely to be kept. The first call starts the monitor.
pub(crate) fn may_keep(buffer: &Buffer) -> bool {
    if buffer.is_on_device() {
        let found = PROCESS.get().ok().zip(buffer.shareable_run_at(0));
        return found
            .is_some_and(|(process, run)| locked(&process.value.device_cache).may_keep(run.allocation));
    }
    let run = buffer.run_at(0);
    let pages = pages_around(run.start().addr()..run.start().addr() + run.len());
    let cache = || PROCESS.get().ok()?.value.cache();
    !buffer.is_owned()
        && (buffer.descriptor().is_some() || cache().is_some_and(|cache| !cache.refuses(&pages)))
}

/// Runs `register` until it has room to pin `bytes`, or until the cache has nothing more to give up.
pub(crate) fn with_room<P>(bytes: usize, mut register: impl FnMut() -> io::Result<P>) -> io::Result<P> {
    loop {
        match register() {
            Err(error)
                if error.kind() == io::ErrorKind::OutOfMemory
                    && started_cache().is_some_and(|cache| cache.release(bytes)) => {}
            outcome => return outcome,
        }
    }
}

/// Drops every kept registration of a scope, so that a closed region is out of its peers' reach.
pub(crate) fn forget_scope(scope: u64) {
    if let Some(process) = PROCESS.existing() {
        process.forget(|key| key.scope == Scope::Region(scope));
    }
}

/// Drops every kept registration of an adapter, each of which would keep it open.
pub(crate) fn forget_adapter(adapter: &Arc<Adapter>) {
    let Some(process) = PROCESS.existing() else { return };
    let adapter = Arc::as_ptr(adapter).addr();
    locked(&process.descriptors).forget_adapter(adapter);
    process.forget(|key| key.adapter == adapter);
    if let Some(cache) = process.started_cache() {
        cache.rest();
    }
}

/// Releases what has gone stale. It is due about ten times a second.
pub(crate) fn collect() {
    let Some(process) = PROCESS.existing() else { return };
    locked(&process.device_cache).collect();
    if let Some(cache) = process.started_cache() {
        cache.collect();
    }
}

/// Stands for a region whose pages stay as they are until this is dropped. A [`Buffer`] within it may carry its id.
#[derive(Debug)]
pub struct Descriptor {
    id: DescriptorId,
    process: u32,
}

impl Descriptor {
    /// Nothing is pinned until a transfer needs it.
    pub fn open(memory: &Buffer) -> Result<Self> {
        let process = PROCESS.get().doing("keep track of a region")?.value;
        let id = locked(&process.descriptors).open(memory.addresses());
        OPEN_DESCRIPTORS.fetch_add(1, Relaxed);
        Ok(Self { id, process: std::process::id() })
    }

    /// Whether a call's descriptor could be one at all.
    #[inline]
    pub fn is_any_open() -> bool {
        OPEN_DESCRIPTORS.load(Relaxed) > 0
    }

    pub fn id(&self) -> DescriptorId {
        self.id
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        OPEN_DESCRIPTORS.fetch_sub(1, Relaxed);
        if let Some(process) = PROCESS.existing().filter(|_| self.process == std::process::id()) {
            locked(&process.descriptors).close(self.id);
        }
    }
}

fn started_cache() -> Option<&'static Cache<Pin>> {
    PROCESS.existing()?.started_cache()
}

fn pin(adapter: &Arc<Adapter>, key: &Key) -> io::Result<Pin> {
    with_room(key.pages().len(), || Pin::at(adapter, key.start..key.end, key.access))
}

impl Registrations {
    #[inline]
    fn started_cache(&self) -> Option<&Cache<Pin>> {
        self.cache.get()?.as_ref()
    }

    fn forget(&self, is_unwanted: impl Fn(&Key) -> bool) {
        locked(&self.device_cache).forget(&is_unwanted);
        if let Some(cache) = self.started_cache() {
            cache.forget(is_unwanted);
        }
    }

    fn cache(&self) -> Option<&Cache<Pin>> {
        let start = || match limits::cache_bounds() {
            bounds if bounds.bytes == 0 => Err(io::Error::other("its limit is 0")),
            _ if !may_pins_outlast_their_use() => {
                Err(io::Error::other("a forked child would lack its pages"))
            }
            bounds => Cache::start(bounds),
        };
        let explain = |reason: &io::Error| log::info!("no registration cache: {reason}");
        self.cache.get_or_init(|| start().inspect_err(explain).ok()).as_ref()
    }

    fn keep_described(&self, adapter: &Arc<Adapter>, id: DescriptorId, wanted: &Key) -> Option<Arc<Pin>> {
        let limit = *self.descriptor_limit.get_or_init(limits::descriptor_bytes);
        let whole = locked(&self.descriptors).whole_piece(id, wanted, limit)?;
        let pin = pin(adapter, &whole).ok().map(Arc::new);
        locked(&self.descriptors).keep(id, whole, pin.clone());
        pin
    }

    /// Pins for writing, whatever is wanted. That gives the process pages of its own in the place of any that it shares,
    /// such as the zero page, which its next write would replace. It also lets a send's entry serve a later receive.
    fn keep_in_cache(&self, adapter: &Arc<Adapter>, wanted: Key) -> Option<Arc<Pin>> {
        let key = Key { access: wanted.access | Access::LOCAL_WRITE, ..wanted };
        self.cache()?.keep(key, || pin(adapter, &key))
    }
}
