//! A page that tells peers whether this process is alive and running.
//!
//! A socket cannot say that, because a forked child keeps it open. The kernel marks a robust mutex when its holder
//! dies, in any PID namespace, and leaves it alone on SIGSTOP.

use std::cell::UnsafeCell;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fs::{SealFlags, fcntl_add_seals};

use super::segment::{self, Mapping, Shareable};

/// The contents of the page, which peers map read-only.
#[repr(C)]
pub(crate) struct LivenessPage {
    heartbeat: AtomicU64,
    mutex: UnsafeCell<libc::pthread_mutex_t>,
}

// SAFETY: only `OwnLivenessPage::hold` and the kernel write the mutex; others read one word of it atomically.
unsafe impl Sync for LivenessPage {}
// SAFETY: to a peer the mutex is plain bytes.
unsafe impl Shareable for LivenessPage {}

impl LivenessPage {
    /// Returns a count that advances while the process runs, and so tells a stopped process from a busy one.
    pub(crate) fn heartbeat(&self) -> u64 {
        self.heartbeat.load(Relaxed)
    }

    pub(crate) fn has_ended(&self) -> bool {
        // The futex word is the first of glibc's mutex and the second of musl's.
        let word = self.mutex.get().cast::<AtomicU32>().wrapping_add(cfg!(target_env = "musl").into());
        // SAFETY: the word is aligned, inside the mutex, and only changed atomically.
        let has_ended = unsafe { &*word }.load(Relaxed) & libc::FUTEX_OWNER_DIED != 0;
        // Only relaxed loads are sure to work on a read-only mapping.
        std::sync::atomic::fence(Acquire);
        has_ended
    }
}

/// This process's own page. The helper thread makes it, and calls [`Self::beat`] at each tick.
pub(crate) struct OwnLivenessPage {
    segment: OwnedFd,
    /// The page is never unmapped, because the holder's robust list points into it.
    page: &'static Mapping<LivenessPage>,
}

impl OwnLivenessPage {
    /// Makes the page, and locks its mutex for good. Peers take the end of the calling thread for that of the process.
    pub(crate) fn hold() -> io::Result<Self> {
        let segment = segment::create("rsfab-life", size_of::<LivenessPage>())?;
        let page = Box::leak(Box::new(Mapping::<LivenessPage>::writable(&segment, 0)?));
        // The C library keeps list pointers in the mutex, so no peer may be able to write it. Linux before 5.1 lacks
        // the seal; peers map the page read-only all the same.
        _ = fcntl_add_seals(&segment, SealFlags::FUTURE_WRITE);
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialised first, and nobody else knows the mutex yet.
        let status = unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            match libc::pthread_mutex_init(page.mutex.get(), attributes.as_ptr()) {
                0 => libc::pthread_mutex_lock(page.mutex.get()),
                error => error,
            }
        };
        if status == 0 { Ok(Self { segment, page }) } else { Err(io::Error::from_raw_os_error(status)) }
    }

    pub(crate) fn beat(&self) {
        self.page.heartbeat.fetch_add(1, Relaxed);
    }

    pub(crate) fn segment(&self) -> BorrowedFd<'_> {
        self.segment.as_fd()
    }
}
