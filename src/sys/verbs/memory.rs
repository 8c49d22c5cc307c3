//! Registered memory.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::mm::{self, Advice};
use rustix::thread::{CapabilitySet, capabilities};

use crate::sys::pages::Pages;
use crate::sys::process::{Resource, soft_limit};

use super::abi::*;
use super::library::*;
use super::{Adapter, fork, made};

bitflags::bitflags! {
    /// What the adapter may do beside reading for us.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct Access: u32 {
        const LOCAL_WRITE = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        const REMOTE_WRITE = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0 | Self::LOCAL_WRITE.bits();
        const REMOTE_READ = ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
    }
}

impl Access {
    /// Relaxed ordering is faster on some hosts, and is ignored where it is not known. It lets the adapter's writes land
    /// in any order, but all before their completion. A peer's writes have none here, so they stay in order.
    fn flags(self) -> u32 {
        let is_relaxed = !self.contains(Self::REMOTE_WRITE);
        self.bits() | if is_relaxed { ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0 } else { 0 }
    }
}

/// Returns how many bytes the process may pin, if there is a limit that applies to it.
pub(crate) fn pinning_limit() -> Option<usize> {
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    soft_limit(Resource::RLIMIT_MEMLOCK).filter(|_| !is_exempt).map(|limit| limit as usize)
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
    /// Work requests name its first byte by this. A dma-buf's region does not say.
    address: u64,
    pub adapter: Arc<Adapter>,
}

// SAFETY: libibverbs is thread safe, and the fields of a region never change.
unsafe impl Send for Pin {}
// SAFETY: as above.
unsafe impl Sync for Pin {}

impl Pin {
    /// Pins memory that the application has lent or registered. A work request may name a part of it only while that is
    /// lent, and has the pages that were pinned.
    pub(crate) fn at(adapter: &Arc<Adapter>, bytes: Range<usize>, access: Access) -> io::Result<Self> {
        // SAFETY: no Rust reference covers lent memory.
        let pin = unsafe { Self::new(adapter, bytes.clone(), access) }?;
        fork::undo_needless_guard(adapter, bytes);
        Ok(pin)
    }

    /// Does the same for device memory. `bytes` start `offset` bytes into a dma-buf, which may then be closed.
    pub(crate) fn of_dmabuf(
        adapter: &Arc<Adapter>,
        dmabuf: &OwnedFd,
        offset: usize,
        bytes: Range<usize>,
        access: Access,
    ) -> io::Result<Self> {
        let (domain, address, len) = (adapter.domain.as_ptr(), bytes.start as u64, bytes.len());
        // SAFETY: the kernel checks the range against the dma-buf, which no Rust reference can cover.
        let region = unsafe {
            ibv_reg_dmabuf_mr(domain, offset as u64, len, address, dmabuf.as_raw_fd(), access.flags() as _)
        };
        let region = made(region.ok_or_else(|| io::Error::other("libibverbs is older than rdma-core 34"))?)?;
        adapter.costs.pin(len);
        Ok(Self { region, address, adapter: adapter.clone() })
    }

    /// Pins pages of our own, and hides them from a child.
    ///
    /// # Safety
    /// The pin is dropped before the pages, and no Rust reference covers bytes while the adapter writes them.
    pub(super) unsafe fn own(adapter: &Arc<Adapter>, pages: &Pages) -> io::Result<Self> {
        // SAFETY: no child uses the pages; the rest is passed on from the caller.
        unsafe {
            mm::madvise(pages.start.cast(), pages.len, Advice::LinuxDontFork)?;
            Self::new(adapter, pages.start.addr()..pages.start.addr() + pages.len, Access::LOCAL_WRITE)
        }
    }

    /// # Safety
    /// No Rust reference covers bytes while the adapter writes them.
    unsafe fn new(adapter: &Arc<Adapter>, bytes: Range<usize>, access: Access) -> io::Result<Self> {
        fork::guard();
        let (start, len) = (bytes.start, bytes.len());
        // SAFETY: the kernel checks that the memory is mapped.
        let region = made(unsafe {
            ibv_reg_mr_iova2(adapter.domain.as_ptr(), start as *mut _, len, start as u64, access.flags())
        })?;
        adapter.costs.pin(len);
        Ok(Self { region, address: start as u64, adapter: adapter.clone() })
    }

    fn region(&self) -> &ibv_mr {
        // SAFETY: it is registered.
        unsafe { self.region.as_ref() }
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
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
        let pages = Pages::map(count * stride)?;
        // SAFETY: the pin is dropped first, and the users of a slot see to it that the adapter has it alone.
        Ok(Self { pin: unsafe { Pin::own(adapter, &pages) }?, pages, stride })
    }

    /// # Safety
    /// Neither the adapter nor another reference uses the slot meanwhile.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn slot(&self, index: usize) -> &mut [u8] {
        assert!((index + 1) * self.stride <= self.pages.len);
        // SAFETY: the slot lies inside the mapping, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.pages.start.add(index * self.stride), self.stride) }
    }

    #[inline]
    pub(super) fn piece(&self, index: usize, offset: usize, len: usize) -> ibv_sge {
        assert!(offset + len <= self.stride);
        self.pin.piece(index * self.stride + offset, len)
    }
}
