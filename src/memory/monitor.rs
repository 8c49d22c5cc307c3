//! The monitor thread, which reads the userfaultfd's events and passes them on to the cache.
//!
//! Any thread may be waiting for it inside `free`, with any lock held. So it never allocates, frees, logs or locks.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::time::Duration;

use rtrb::{Consumer, Producer, RingBuffer};

use crate::sys::mappings;
use crate::sys::pages::{Pages, pinned_pages_stay};
use crate::sys::process::spawn_without_signals;
use crate::sys::userfaultfd::{Change, Status, Userfaultfd};

/// So many changes can wait for the cache, which takes them at each lookup and ten times a second.
pub(super) const QUEUE_LEN: usize = 4096;
/// Waiting for another thread starts with so many yields, since it may need this core.
const YIELDS: usize = 8;
const NAP: Duration = Duration::from_micros(50);
/// A monitor that has not run for a second counts as stuck, and the lookup as a miss.
const MOST_NAPS: usize = 20_000;

struct Shared {
    userfaultfd: Userfaultfd,
    /// This is odd from before the thread reads an event until it has queued it.
    steps: AtomicU64,
    has_overflowed: AtomicBool,
    /// The thread has ended, so events would go unseen.
    has_ended: AtomicBool,
}

/// The cache's end of the monitor. The thread lasts until the process exits.
pub(super) struct Monitor {
    shared: Arc<Shared>,
    changes: Consumer<Change>,
}

impl Monitor {
    /// Starts the thread, and tries on a page of its own each answer of the kernel's that the cache relies on.
    pub(super) fn start() -> io::Result<Self> {
        if !pinned_pages_stay() {
            return Err(io::Error::other("before Linux 5.19 a pinned page can be replaced without notice"));
        }
        let userfaultfd = Userfaultfd::open()?;
        let trial = Pages::map(1)?;
        let page = trial.range();
        if !matches!(&*mappings::overlapping(&page)?, [mapping] if mapping.is_private_anonymous) {
            return Err(io::Error::other("/proc/self/maps is not as expected"));
        }
        let shared = Arc::new(Shared {
            userfaultfd,
            steps: 0.into(),
            has_overflowed: false.into(),
            has_ended: false.into(),
        });
        let (producer, changes) = RingBuffer::new(QUEUE_LEN);
        let (theirs, their_page) = (shared.clone(), page.clone());
        spawn_without_signals("rsfab-monitor", move || theirs.run(producer, &their_page))?;

        let mut monitor = Self { shared, changes };
        let before = monitor.status(&page);
        monitor.userfaultfd().watch(&page)?;
        let statuses = (before, monitor.status(&page));
        drop(trial);
        let has_change = monitor.await_queue() && monitor.next_change() == Some(Change::Unmapped(page));
        if has_change && statuses == (Status::Unwatched, Status::Watched) {
            Ok(monitor)
        } else {
            Err(io::Error::other("this kernel's userfaultfd does not answer as expected"))
        }
    }

    pub(super) fn userfaultfd(&self) -> &Userfaultfd {
        &self.shared.userfaultfd
    }

    /// Asks the kernel, and waits a little if another thread is changing watched memory.
    #[inline]
    pub(super) fn status(&self, pages: &Range<usize>) -> Status {
        for _ in 0..YIELDS {
            match self.shared.userfaultfd.status(pages) {
                Status::Changing => std::thread::yield_now(),
                settled => return settled,
            }
        }
        Status::Changing
    }

    /// Waits until each event that has been read is in the queue. Returns false if that cannot be relied on.
    ///
    /// The kernel lets the changing thread go on as soon as its event is read, which may be well before it is queued.
    #[inline]
    pub(super) fn await_queue(&self) -> bool {
        // What the kernel has answered must be seen before the count, which the thread raised before it read.
        fence(SeqCst);
        let seen = self.shared.steps.load(Acquire);
        (seen.is_multiple_of(2) || self.await_step_after(seen)) && !self.shared.has_ended.load(Acquire)
    }

    #[cold]
    fn await_step_after(&self, seen: u64) -> bool {
        (0..YIELDS + MOST_NAPS).any(|round| {
            if round < YIELDS {
                std::thread::yield_now()
            } else {
                std::thread::sleep(NAP)
            }
            self.shared.steps.load(Acquire) != seen
        })
    }

    #[inline]
    pub(super) fn next_change(&mut self) -> Option<Change> {
        self.changes.pop().ok()
    }

    /// Returns whether changes have been lost since the last call, because the queue was full.
    #[inline]
    pub(super) fn take_overflow(&self) -> bool {
        self.shared.has_overflowed.load(Acquire) && self.shared.has_overflowed.swap(false, SeqCst)
    }
}

impl Shared {
    /// The first event is that of the `trial` page. The thread goes on only if the kernel admits to it while it is unread.
    fn run(&self, mut changes: Producer<Change>, trial: &Range<usize>) {
        let mut is_trusted = false;
        while !self.has_ended.load(Acquire) {
            self.userfaultfd.wait();
            is_trusted = is_trusted || self.userfaultfd.status(trial) == Status::Changing;
            self.steps.fetch_add(1, SeqCst);
            match self.userfaultfd.read() {
                Ok(None) => {}
                Ok(Some(change)) if is_trusted => {
                    if changes.push(change).is_err() {
                        self.has_overflowed.store(true, Release);
                    }
                }
                _ => self.has_ended.store(true, Release),
            }
            self.steps.fetch_add(1, Release);
        }
    }
}
