//! Addresses that a test has to itself, and all that a program can do to the pages behind them.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::pages::page_size;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// The kernel places nothing here by itself, so a hole stays one.
const FIRST_ARENA: usize = 64 << 30;
const ARENA_LEN: usize = 1 << 30;

/// Its methods count in pages from its start. A failure panics, and a touch of a page that is not mapped is fatal.
///
/// All the `unsafe` here rests on one thing: no reference covers an arena, and nothing else is mapped in it.
pub(crate) struct Arena(usize);

impl Arena {
    /// Maps the first `count` pages.
    pub(crate) fn with(count: usize) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(FIRST_ARENA);
        let arena = Self(NEXT.fetch_add(ARENA_LEN, Relaxed));
        let fence = (arena.0 + ARENA_LEN - 2 * page_size()) as *mut c_void;
        let placed = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
        // SAFETY: it replaces nothing. It keeps the room after the arena's last mapping out of the next arena.
        unsafe { mm::mmap_anonymous(fence, 1, ProtFlags::empty(), placed) }.unwrap();
        assert!(arena.map_if_free(0..count));
        arena
    }

    pub(crate) fn addresses(&self, pages: Range<usize>) -> Range<usize> {
        assert!((pages.end + 2) * page_size() <= ARENA_LEN);
        self.0 + pages.start * page_size()..self.0 + pages.end * page_size()
    }

    fn raw(&self, pages: Range<usize>) -> (*mut c_void, usize) {
        let addresses = self.addresses(pages);
        (addresses.start as *mut c_void, addresses.len())
    }

    pub(crate) fn map_if_free(&self, pages: Range<usize>) -> bool {
        let (start, len) = self.raw(pages);
        // SAFETY: see the type.
        unsafe { mm::mmap_anonymous(start, len, READ_WRITE, MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE) }
            .is_ok()
    }

    /// `sharing` is `PRIVATE` or `SHARED`.
    pub(crate) fn map_over(&self, pages: Range<usize>, sharing: MapFlags) {
        let (start, len) = self.raw(pages);
        // SAFETY: see the type.
        unsafe { mm::mmap_anonymous(start, len, READ_WRITE, sharing | MapFlags::FIXED) }.unwrap();
    }

    pub(crate) fn map_file_over(&self, pages: Range<usize>, sharing: MapFlags) {
        let (start, len) = self.raw(pages);
        let file = memfd_create("arena", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&file, len as u64).unwrap();
        // SAFETY: see the type.
        unsafe { mm::mmap(start, len, READ_WRITE, sharing | MapFlags::FIXED, &file, 0) }.unwrap();
    }

    /// Attaches System V shared memory, which replaces pages without an event.
    pub(crate) fn attach_over(&self, pages: Range<usize>) {
        let (start, len) = self.raw(pages);
        // SAFETY: see the type.
        unsafe {
            let segment = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
            let attached = libc::shmat(segment, start, libc::SHM_REMAP);
            libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut());
            assert_eq!(attached, start);
        }
    }

    pub(crate) fn unmap(&self, pages: Range<usize>) {
        let (start, len) = self.raw(pages);
        // SAFETY: see the type.
        unsafe { mm::munmap(start, len) }.unwrap();
    }

    pub(crate) fn advise(&self, pages: Range<usize>, advice: Advice) {
        let (start, len) = self.raw(pages);
        // SAFETY: see the type.
        unsafe { mm::madvise(start, len, advice) }.unwrap();
    }

    pub(crate) fn protect(&self, pages: Range<usize>, access: MprotectFlags) {
        let (start, len) = self.raw(pages);
        // SAFETY: see the type.
        unsafe { mm::mprotect(start, len, access) }.unwrap();
    }

    /// Has the pages end at `end` instead, without moving. That fails if they are not one mapping, or have no room.
    pub(crate) fn resize(&self, pages: Range<usize>, end: usize) -> bool {
        let ((start, len), (_, new_len)) = (self.raw(pages.clone()), self.raw(pages.start..end));
        // SAFETY: see the type.
        unsafe { mm::mremap(start, len, new_len, MremapFlags::empty()) }.is_ok()
    }

    pub(crate) fn move_to(&self, pages: Range<usize>, first: usize, flags: MremapFlags) {
        let ((to, _), (start, len)) = (self.raw(first..first + pages.len()), self.raw(pages));
        // SAFETY: see the type.
        unsafe { mm::mremap_fixed(start, len, len, flags | MremapFlags::MAYMOVE, to) }.unwrap();
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: see the type.
        _ = unsafe { mm::munmap(self.0 as *mut c_void, ARENA_LEN) };
    }
}
