//! Registered memory. Nothing is cached: a registration lasts as long as its one use, so it cannot go stale.

use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::sys::buffer::Buffer;
use crate::sys::process::{Resource, soft_limit};

use super::abi::*;
use super::library::*;
use super::{Adapter, made};

bitflags::bitflags! {
    /// What the adapter may do beside reading for us.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        const REMOTE_WRITE = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0 | Self::LOCAL_WRITE.bits();
        const REMOTE_READ = ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
    }
}

/// Before Linux 5.12 a fork leaves the adapter with the child's copy of a pinned page, unless libibverbs guards it.
pub(crate) fn is_pinning_fork_safe() -> bool {
    ibv_is_fork_initialized() != ibv_fork_status::IBV_FORK_DISABLED
}

/// Says what the locked-memory limit is, and how to raise it.
pub(crate) fn memory_limit() -> String {
    let limit = soft_limit(Resource::RLIMIT_MEMLOCK);
    let limit = limit.map_or("none".to_owned(), |bytes| format!("{} KiB", bytes >> 10));
    format!("the locked-memory limit is {limit}; raise it with `ulimit -l unlimited` on every host")
}

/// Memory that is registered with an adapter. When it is dropped, the adapter's access ends.
pub(crate) struct Pin {
    region: NonNull<ibv_mr>,
    pub adapter: Arc<Adapter>,
}

// SAFETY: libibverbs is thread safe, and the fields of a region never change.
unsafe impl Send for Pin {}
// SAFETY: as above.
unsafe impl Sync for Pin {}

impl Pin {
    /// Pins up to `most` bytes from `offset`, as far as they lie in one piece. The application has only lent them, so
    /// the pin must be dropped before the operation completes or the region is closed.
    pub(crate) fn lent(
        adapter: &Arc<Adapter>,
        buffer: &Buffer,
        offset: usize,
        most: usize,
        access: Access,
    ) -> io::Result<Self> {
        let run = buffer.run_at(offset).take(most);
        if buffer.is_owned() || run.is_empty() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // SAFETY: no Rust reference covers lent memory.
        unsafe { Self::new(adapter, run.start().cast_mut(), run.len(), access) }
    }

    /// # Safety
    /// No Rust reference covers bytes while the adapter writes them.
    unsafe fn new(adapter: &Arc<Adapter>, start: *mut u8, len: usize, access: Access) -> io::Result<Self> {
        // SAFETY: the kernel checks that the memory is mapped.
        let region =
            made(unsafe { ibv_reg_mr(adapter.domain.as_ptr(), start.cast(), len, access.bits() as _) })?;
        adapter.costs.pin(len);
        Ok(Self { region, adapter: adapter.clone() })
    }

    fn region(&self) -> &ibv_mr {
        // SAFETY: it is registered.
        unsafe { self.region.as_ref() }
    }

    pub(crate) fn address(&self) -> u64 {
        self.region().addr as u64
    }

    pub(crate) fn size(&self) -> usize {
        self.region().length
    }

    pub(crate) fn remote_key(&self) -> u32 {
        self.region().rkey
    }

    /// Names `len` bytes that lie `offset` bytes after [`Self::address`], which may be before the buffer's own start.
    #[inline]
    pub(super) fn piece(&self, offset: usize, len: usize) -> ibv_sge {
        ibv_sge { addr: self.address() + offset as u64, length: len as u32, lkey: self.region().lkey }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.adapter.costs.unpin(self.size());
        // SAFETY: it is ours. A work request that still names it fails.
        unsafe { ibv_dereg_mr(self.region.as_ptr()) };
    }
}

struct Pages(*mut u8, usize);

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its pin is gone.
        _ = unsafe { mm::munmap(self.0.cast(), self.1) };
    }
}

/// Registered buffers of our own, which a fork leaves alone.
pub(super) struct Slots {
    pin: Pin,
    pages: Pages,
    stride: usize,
}

// SAFETY: the pages belong to no thread, and each user says who may touch which slot.
unsafe impl Send for Slots {}
// SAFETY: as above.
unsafe impl Sync for Slots {}

impl Slots {
    pub(super) fn new(adapter: &Arc<Adapter>, count: usize, stride: usize) -> io::Result<Self> {
        let len = count * stride;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is fresh.
        unsafe {
            let pages = Pages(mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE)?.cast(), len);
            mm::madvise(pages.0.cast(), len, Advice::LinuxDontFork)?;
            Ok(Self { pin: Pin::new(adapter, pages.0, len, Access::LOCAL_WRITE)?, pages, stride })
        }
    }

    /// # Safety
    /// Neither the adapter nor another reference uses the slot meanwhile.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn slot(&self, index: usize) -> &mut [u8] {
        assert!((index + 1) * self.stride <= self.pages.1);
        // SAFETY: the slot lies inside the mapping, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.pages.0.add(index * self.stride), self.stride) }
    }

    #[inline]
    pub(super) fn piece(&self, index: usize, offset: usize, len: usize) -> ibv_sge {
        assert!(offset + len <= self.stride);
        self.pin.piece(index * self.stride + offset, len)
    }
}
