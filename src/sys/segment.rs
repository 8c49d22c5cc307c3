//! Shared memory without a file: sealed memfds, and typed mappings of them.

use std::ffi::c_void;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::pages::LONELY_ADDRESSES;
use super::process::{Resource, soft_limit};

/// Offsets into a segment are multiples of this, the largest page size in use.
pub(crate) const ALIGNMENT: usize = 64 << 10;

/// A type that can live in memory which another process writes.
///
/// # Safety
/// Every bit pattern is valid, and every field is an atomic or `SharedBytes`.
pub(crate) unsafe trait Shareable: Sync {}

/// Creates a segment of `len` zero bytes, which nobody can shrink under a mapping.
pub(crate) fn create(name: &str, len: usize) -> io::Result<OwnedFd> {
    // Growing a file past this limit would raise SIGXFSZ.
    if soft_limit(Resource::RLIMIT_FSIZE).is_some_and(|limit| limit < len as u64) {
        return Err(Errno::FBIG.into());
    }
    let segment = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&segment, len as u64)?;
    fs::fcntl_add_seals(&segment, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(segment)
}

/// Suggests an address for a mapping, or returns 0 to leave that to the kernel.
///
/// A page of the page table covers 2 MiB. So with each peer's lanes between them, each peer's rings would need such a page
/// of their own, which is as much memory as they use themselves.
fn place_for(len: usize) -> usize {
    static PLACED: AtomicUsize = AtomicUsize::new(0);
    let span = LONELY_ADDRESSES.len();
    if len < 1 << 20 { 0 } else { LONELY_ADDRESSES.start + PLACED.fetch_add(len, Relaxed) % span }
}

/// A `T` in a segment, mapped into this process. Clones share the memory, which is unmapped with the last of them.
#[derive(Debug)]
pub(crate) struct Mapping<T: Shareable> {
    start: NonNull<T>,
    pages: Arc<Pages>,
}

#[derive(Debug)]
struct Pages {
    address: usize,
    len: usize,
}

// SAFETY: a mapping is a shared reference to a `Sync` value.
unsafe impl<T: Shareable> Send for Mapping<T> {}
// SAFETY: a mapping is a shared reference to a `Sync` value.
unsafe impl<T: Shareable> Sync for Mapping<T> {}

impl<T: Shareable> Mapping<T> {
    pub(crate) fn writable(segment: impl AsFd, offset: usize) -> io::Result<Self> {
        Self::new(segment, offset, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// Maps a segment so that any write through the mapping faults.
    pub(crate) fn read_only(segment: impl AsFd, offset: usize) -> io::Result<Self> {
        Self::new(segment, offset, ProtFlags::READ)
    }

    /// Maps zeros that no other process can map, and so needs no segment.
    pub(crate) fn private() -> io::Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free address, and the result is a new mapping of a whole `T`.
        unsafe {
            Ok(Self::adopt(mm::mmap_anonymous(
                ptr::null_mut(),
                size_of::<T>(),
                protection,
                MapFlags::PRIVATE,
            )?))
        }
    }

    fn new(segment: impl AsFd, offset: usize, protection: ProtFlags) -> io::Result<Self> {
        let len = size_of::<T>();
        // Touching a page past a segment's end would raise SIGBUS.
        let sealed = fs::fcntl_get_seals(&segment)?.contains(SealFlags::SHRINK);
        if !sealed || (fs::fstat(&segment)?.st_size as u64) < (offset + len) as u64 {
            return Err(io::Error::other("the segment is too short or not sealed"));
        }
        // SAFETY: the address is only a hint, so the result is a new mapping of a whole `T`.
        unsafe {
            Ok(Self::adopt(mm::mmap(
                ptr::without_provenance_mut(place_for(len)),
                len,
                protection,
                MapFlags::SHARED,
                segment,
                offset as u64,
            )?))
        }
    }

    /// Returns a mapping of one part of the value, which keeps the whole mapped.
    pub(crate) fn part<U: Shareable>(&self, part: impl FnOnce(&T) -> &U) -> Mapping<U> {
        Mapping { start: NonNull::from(part(self)), pages: self.pages.clone() }
    }

    /// # Safety
    /// `start` is a mapping of a whole `T`, which nothing else will unmap.
    unsafe fn adopt(start: *mut c_void) -> Self {
        let len = size_of::<T>();
        // SAFETY: the range is this mapping. If the call is refused, a forked child only keeps the memory alive.
        _ = unsafe { mm::madvise(start, len, Advice::LinuxDontFork) };
        let pages = Arc::new(Pages { address: start.expose_provenance(), len });
        Self { start: NonNull::new(start.cast()).expect("mmap gives no null address"), pages }
    }
}

impl<T: Shareable> Clone for Mapping<T> {
    fn clone(&self) -> Self {
        Self { start: self.start, pages: self.pages.clone() }
    }
}

impl<T: Shareable> Deref for Mapping<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the memory is mapped until drop, and valid for `T` whatever it holds.
        unsafe { self.start.as_ref() }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and nothing borrows it any more.
        _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}
