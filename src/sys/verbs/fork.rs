//! Keeping a fork from harming pinned pages, and pinned pages from harming the child.
//!
//! A fork used to share pinned pages with the child, so that the parent's next write left the adapter with the child's
//! copy. Linux now copies them at the fork, and reports that from 5.13. Before that libibverbs can hide them from the
//! child with `MADV_DONTFORK`, which then lacks those pages, and all else that lay on them.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{Advice, madvise};

use crate::sys::mappings;
use crate::sys::pages::{Pages, page_size, pages_around};

use super::Adapter;
use super::abi::ibv_fork_status::*;
use super::library::*;

/// The answers here are found once and kept in atomics, since a fork could leave a lock held.
const UNKNOWN: u32 = u32::MAX;

/// Has libibverbs guard pinned pages if the kernel does not, and returns who does. That works only before the process's
/// first registration.
pub(super) fn guard() -> Type {
    static STATUS: AtomicU32 = AtomicU32::new(UNKNOWN);
    if STATUS.load(Relaxed) == UNKNOWN {
        // Each question takes a netlink socket.
        let mut status = ibv_is_fork_initialized();
        if status == IBV_FORK_DISABLED && ibv_fork_init() == 0 {
            status = IBV_FORK_ENABLED;
        }
        STATUS.store(status, Relaxed);
    }
    STATUS.load(Relaxed)
}

/// Returns whether the application's memory may be pinned at all.
pub(crate) fn is_pinning_fork_safe() -> bool {
    guard() != IBV_FORK_DISABLED
}

/// Returns false where pinned pages must be hidden from a child, which would miss those that the application has back.
pub(crate) fn may_pins_outlast_their_use() -> bool {
    guard() == IBV_FORK_UNNEEDED
}

/// Lets a child have pages that were just pinned, if libibverbs has hidden them though the kernel would copy them.
///
/// Older releases do that once any library has called `ibv_fork_init`, and still report that no guard is needed.
pub(super) fn undo_needless_guard(adapter: &Adapter, bytes: Range<usize>) {
    static IS_NEEDLESS: AtomicU32 = AtomicU32::new(UNKNOWN);
    if IS_NEEDLESS.load(Relaxed) == UNKNOWN {
        let is_needless = if may_pins_outlast_their_use() { hides_pages(adapter) } else { Some(false) };
        IS_NEEDLESS.store(is_needless.map_or(UNKNOWN, u32::from), Relaxed);
    }
    if IS_NEEDLESS.load(Relaxed) != u32::from(false) {
        let pages = pages_around(bytes);
        // SAFETY: this changes only what a child gets.
        _ = unsafe { madvise(pages.start as *mut _, pages.len(), Advice::LinuxDoFork) };
    }
}

/// Registers a page in the middle of a mapping. Hiding it would make it a mapping of its own.
fn hides_pages(adapter: &Adapter) -> Option<bool> {
    let pages = Pages::map(3 * page_size()).ok()?;
    let start = pages.range().start + page_size();
    let middle = start..start + page_size();
    // SAFETY: the page is ours, and the adapter is never asked to touch it.
    let found = unsafe {
        let region =
            ibv_reg_mr_iova2(adapter.domain.as_ptr(), start as *mut _, middle.len(), start as u64, 0);
        let region = super::made(region).ok()?;
        let found = mappings::overlapping(&middle);
        ibv_dereg_mr(region.as_ptr());
        found
    };
    // Without the list of mappings there is no cache either.
    Some(found.is_ok_and(|found| found.iter().any(|mapping| mapping.pages == middle)))
}
