//! Memory for resend copies that an adapter can send from, which spares a datagram the copy into a send slot.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use range_alloc::RangeAllocator;

use crate::sys::locked;
use crate::sys::pages::Pages;

use super::abi::*;
use super::{Adapter, Pin};

/// The arena is shared out in units of this length.
const UNIT: usize = 4 << 10;

/// One mapping for all the sessions of a transport. It takes no memory until it is used or registered.
pub struct Arena {
    pages: Pages,
    /// So many posted sends start in each unit. The shard's lock orders the changes.
    sends: Box<[AtomicU32]>,
    units: Mutex<Units>,
}

struct Units {
    free: RangeAllocator<usize>,
    /// Their owners have let go of these. A send that is still posted must not carry the next owner's bytes.
    released: Vec<Range<usize>>,
}

impl Arena {
    pub(crate) fn new(len: usize) -> io::Result<Arc<Self>> {
        let count = len / UNIT;
        Ok(Arc::new(Self {
            pages: Pages::map(count * UNIT)?,
            sends: (0..count).map(|_| AtomicU32::new(0)).collect(),
            units: Mutex::new(Units { free: RangeAllocator::new(0..count), released: Vec::new() }),
        }))
    }

    /// Returns at least `len` bytes, if there is room. Their number is a power of two if `len` is.
    pub(crate) fn allocate(self: &Arc<Self>, len: usize) -> Option<Bytes> {
        let Units { free, released } = &mut *locked(&self.units);
        let is_unused =
            |units: &mut Range<usize>| self.sends[units.clone()].iter().all(|sends| sends.load(Relaxed) == 0);
        for units in released.extract_if(.., is_unused) {
            free.free_range(units);
        }
        let units = free.allocate_range(len.div_ceil(UNIT)).ok()?;
        let start = NonNull::new(self.pages.start.wrapping_add(units.start * UNIT))?;
        Some(Bytes {
            bytes: NonNull::slice_from_raw_parts(start, units.len() * UNIT),
            arena: Some(self.clone()),
        })
    }

    #[inline]
    fn offset_of(&self, start: *const u8) -> Option<usize> {
        let offset = start.addr().wrapping_sub(self.pages.start.addr());
        (offset < self.sends.len() * UNIT).then_some(offset)
    }

    #[inline]
    pub(crate) fn contains(&self, bytes: &[u8]) -> bool {
        self.offset_of(bytes.as_ptr()).is_some()
    }

    pub(super) fn hold(&self, hold: Hold) {
        let sends = &self.sends[hold.0];
        sends.store(sends.load(Relaxed) + 1, Relaxed);
    }

    pub(super) fn release(&self, hold: Hold) {
        let sends = &self.sends[hold.0];
        sends.store(sends.load(Relaxed) - 1, Relaxed);
    }
}

/// Names the allocation that a send reads. Between [`Arena::hold`] and [`Arena::release`] that gets no new owner.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hold(usize);

/// An arena that is registered with one adapter.
pub(crate) struct PinnedArena {
    /// It comes first, so that the adapter lets go of the pages before they are unmapped.
    pin: Pin,
    pub(super) arena: Arc<Arena>,
}

impl PinnedArena {
    pub(crate) fn new(adapter: &Arc<Adapter>, arena: Arc<Arena>) -> io::Result<Self> {
        // SAFETY: the pin is dropped first, and no request has the adapter write to an arena.
        let pin = unsafe { Pin::own(adapter, &arena.pages) }?;
        Ok(Self { pin, arena })
    }

    pub(crate) fn contains(&self, bytes: &[u8]) -> bool {
        self.arena.contains(bytes)
    }

    /// Describes `bytes` for a work request, if they lie in the arena.
    #[inline]
    pub(super) fn piece(&self, bytes: &[u8]) -> Option<(ibv_sge, Hold)> {
        let offset = self.arena.offset_of(bytes.as_ptr())?;
        Some((self.pin.piece(offset, bytes.len()), Hold(offset / UNIT)))
    }
}

/// A boxed slice that lies either on the heap or in an [`Arena`]. Reading it costs no test of which.
pub(crate) struct Bytes {
    bytes: NonNull<[u8]>,
    arena: Option<Arc<Arena>>,
}

// SAFETY: it owns its bytes, as a box does.
unsafe impl Send for Bytes {}

impl Bytes {
    pub(crate) fn on_heap(len: usize) -> Self {
        Self { bytes: NonNull::from(Box::leak(vec![0; len].into_boxed_slice())), arena: None }
    }
}

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.len())
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and ours alone. An adapter only reads them.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Bytes {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        let Some(arena) = &self.arena else {
            // SAFETY: they were leaked from a box.
            return drop(unsafe { Box::from_raw(self.bytes.as_ptr()) });
        };
        let first = (self.bytes.addr().get() - arena.pages.start.addr()) / UNIT;
        locked(&arena.units).released.push(first..first + self.bytes.len() / UNIT);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_a_send_still_reads_get_no_new_owner() {
        let arena = Arena::new(4 * UNIT).unwrap();
        let bytes = arena.allocate(4 * UNIT).unwrap();
        assert!(arena.contains(&bytes[3 * UNIT..]) && !arena.contains(&Bytes::on_heap(8)));
        arena.hold(Hold(3));
        drop(bytes);
        assert!(arena.allocate(1).is_none());
        arena.release(Hold(3));
        assert_eq!(arena.allocate(4 * UNIT).unwrap().len(), 4 * UNIT);
    }
}
