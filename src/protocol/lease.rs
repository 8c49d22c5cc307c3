//! Regions that are registered for several engines at once, and that any thread may close without taking their locks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use crate::sys::buffer::Buffer;

/// What a shared region has been registered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// It is the buffer of a message. Its registrations for RDMA are then those of any send's buffer, which outlast it.
    OneMessage,
    /// The application leaves the memory mapped as it is until it closes the region.
    Lasting,
}

/// Whether a shared region is still open. An engine holds it for each copy that it makes there.
#[derive(Debug, Default)]
pub(crate) struct Lease {
    has_ended: RwLock<bool>,
    /// The bulk layer may have given a peer keys to the region. The lock orders the accesses to this.
    is_lent: AtomicBool,
}

/// The region stays open for as long as this lives.
pub(super) type Held<'a> = RwLockReadGuard<'a, bool>;

impl Lease {
    #[inline]
    pub(super) fn hold(&self) -> Option<Held<'_>> {
        self.has_ended.read().ok().filter(|has_ended| !**has_ended)
    }

    /// Call this before the bulk layer registers any of the region. Returns false if that has been closed.
    pub(super) fn lend(&self) -> bool {
        self.hold().map(|_held| self.is_lent.store(true, Relaxed)).is_some()
    }

    /// Waits for the copies under way, and allows no more. Returns true if peers may have keys to the region, which
    /// last until the engines deregister it.
    pub(crate) fn end(&self) -> bool {
        *self.has_ended.write().unwrap_or_else(PoisonError::into_inner) = true;
        self.is_lent.load(Relaxed)
    }
}

/// Memory that peers may read and write, and name by its own addresses.
#[derive(Debug)]
pub(crate) struct SharedRegion {
    pub memory: Buffer,
    pub lifetime: Lifetime,
    pub lease: Arc<Lease>,
}

/// Where an engine looks for a key that it does not know. So registering costs nothing for an engine whose peers never
/// use the region.
pub(crate) trait RegionSource: Send + std::fmt::Debug {
    /// The source must have the engine deregister the key once the region's lease has ended.
    fn adopt(&self, key: u64) -> Option<SharedRegion>;
}
