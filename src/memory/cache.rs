//! The registration cache: which registrations may be kept, and the check that keeps a stale one from being found.
//!
//! A kept registration is stale once other pages lie behind its addresses. An event tells of that, but too late: the
//! addresses are free for another thread before it comes. So each hit first asks the kernel, and needs all of these:
//!
//! 1. No change to watched memory is under way, so every earlier one has had its event read.
//! 2. The pages still lie in a watched mapping, which catches a replacement that sends no event.
//! 3. The monitor has queued all that it has read, and none of that touches the entry.
//!
//! A check serves for every buffer in its mapping that was lent before it, so a batch of transfers shares one.
//!
//! One call escapes all three. `MADV_GUARD_INSTALL`, from Linux 6.13, discards pages and leaves no sign that can be seen.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rangemap::RangeMap;

use crate::sys::locked;
use crate::sys::userfaultfd::{Change, Status};

use super::monitor::Monitor;
use super::store::{Bounds, Key, Store};
use super::watches::{Refusal, Watches};

/// Pages are not kept for this long after they were discarded, or found unfit.
///
/// The kernel discards pages only after their event, and does not say when it has. A registration made in between, which
/// takes a thread that discards memory while it is in a transfer, would hold the old pages for good.
pub(super) const QUARANTINE: Duration = Duration::from_secs(1);
/// Idle mappings are looked for at most this often.
pub(super) const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// Ending a watch walks the mapping's page tables, and on Linux 6.1 makes the next write to each page fault. So a sweep
/// puts off the next by a further period for each so many bytes.
const SWEPT_BYTES_PER_PERIOD: usize = 128 << 20;
const EVERYWHERE: Range<usize> = 0..usize::MAX;

/// The pages that a batch of lookups has checked last. All the buffers of a batch must have been lent before its first
/// lookup.
#[derive(Default)]
pub(crate) struct Checked(Cell<(usize, usize)>);

impl Checked {
    #[inline]
    fn covers(&self, pages: &Range<usize>) -> bool {
        let (start, end) = self.0.get();
        start <= pages.start && pages.end <= end
    }
}

/// Keeps registrations of private anonymous memory. `P` is a registration, which ends when it is dropped.
///
/// Entries are dropped under the lock, so what one thread forgets is not still being ended by another.
pub(super) struct Cache<P>(Mutex<State<P>>);

struct State<P> {
    store: Store<P>,
    watches: Watches,
    monitor: Monitor,
    /// This says until when.
    quarantined: RangeMap<usize, Instant>,
    next_sweep: Instant,
}

impl<P> Cache<P> {
    pub(super) fn start(bounds: Bounds) -> io::Result<Self> {
        Ok(Self(Mutex::new(State {
            monitor: Monitor::start()?,
            store: Store::new(bounds),
            watches: Watches::new(),
            quarantined: RangeMap::new(),
            next_sweep: Instant::now() + SWEEP_PERIOD,
        })))
    }

    fn state(&self) -> MutexGuard<'_, State<P>> {
        locked(&self.0)
    }

    /// Returns a registration that covers what is wanted. A batch's first hit takes a system call.
    pub(super) fn find(&self, wanted: &Key, checked: &Checked) -> Option<Arc<P>> {
        let mut state = self.state();
        let kept = state.store.covering(wanted)?;
        if !checked.covers(&kept.pages()) {
            let pages = state.check_around(kept.pages())?;
            checked.0.set((pages.start, pages.end));
        }
        state.store.get(&kept)
    }

    /// Whether these pages have lately been found unfit, or been discarded.
    pub(super) fn refuses(&self, pages: &Range<usize>) -> bool {
        self.state().is_quarantined(pages)
    }

    /// Makes a registration with `register` and keeps it, or returns `None` if it cannot be kept. Calls for one adapter
    /// must not overlap.
    pub(super) fn keep(&self, key: Key, register: impl FnOnce() -> io::Result<P>) -> Option<Arc<P>> {
        if !self.state().reserve(key) {
            return None;
        }
        // This is slow, and other domains must have their hits meanwhile.
        let registered = register();
        let mut state = self.state();
        match registered.map(Arc::new) {
            Ok(pin) => {
                state.store.fill(&key, pin.clone());
                Some(pin)
            }
            Err(reason) => {
                state.store.remove(&key);
                state.refuse(Refusal { pages: key.pages(), reason });
                None
            }
        }
    }

    /// Unpins about `bytes` for another use. Returns false if nothing could be.
    pub(super) fn release(&self, bytes: usize) -> bool {
        self.state().store.release(bytes)
    }

    pub(super) fn forget(&self, is_unwanted: impl FnMut(&Key) -> bool) {
        self.state().store.remove_if(is_unwanted);
    }

    /// Ends all watches at once if nothing is kept, for when [`Self::collect`] may not be called again.
    pub(super) fn rest(&self) {
        let mut state = self.state();
        if state.store.is_empty() {
            state.sweep();
        }
    }

    /// Unpins what is stale or long unused, and ends the watches that are no longer needed. It does not wait for the lock.
    pub(super) fn collect(&self) {
        let Ok(mut state) = self.0.try_lock() else { return };
        state.apply_changes();
        if Instant::now() >= state.next_sweep {
            state.sweep();
        }
    }
}

impl<P> State<P> {
    /// Makes the three checks of the module's comment. After [`Status::Watched`], the entries in `pages` are not stale.
    #[inline]
    fn ask(&mut self, pages: &Range<usize>) -> Status {
        let status = self.watches.status(&self.monitor, pages);
        let is_complete = self.monitor.await_queue();
        self.apply_changes();
        if status == Status::Watched && !is_complete { Status::Changing } else { status }
    }

    /// As [`Self::ask`], and ends the entries of pages that are no longer watched.
    fn check(&mut self, pages: &Range<usize>) -> Status {
        let status = self.ask(pages);
        if status == Status::Unwatched {
            self.store.remove_touching(pages);
            self.watches.doubt(pages);
        }
        status
    }

    /// Checks all the mapping that holds `pages`, which costs no more, or else just them. Returns what has passed.
    #[inline]
    fn check_around(&mut self, pages: Range<usize>) -> Option<Range<usize>> {
        self.apply_changes();
        if let Some(mapping) = self.watches.known_around(&pages) {
            match self.ask(&mapping) {
                Status::Watched => return Some(mapping),
                Status::Changing => return None,
                // It may only have been split, as by `mprotect`.
                Status::Unwatched => self.watches.doubt(&mapping),
            }
        }
        (self.check(&pages) == Status::Watched).then_some(pages)
    }

    #[inline]
    fn apply_changes(&mut self) {
        while let Some(change) = self.monitor.next_change() {
            self.apply(change);
        }
        if self.monitor.take_overflow() {
            self.apply(Change::Discarding(EVERYWHERE));
            self.watches.doubt(&EVERYWHERE);
        }
    }

    #[cold]
    fn apply(&mut self, change: Change) {
        match change {
            Change::Unmapped(pages) => {
                self.store.remove_touching(&pages);
                self.watches.note_unmapped(pages);
            }
            Change::Discarding(pages) => {
                self.store.remove_touching(&pages);
                self.quarantine(pages);
            }
            Change::Moved { from, to } => {
                self.store.remove_touching(&from);
                self.store.remove_touching(&to);
                self.watches.note_moved_to(to);
            }
        }
    }

    fn quarantine(&mut self, pages: Range<usize>) {
        if !pages.is_empty() {
            self.quarantined.insert(pages, Instant::now() + QUARANTINE);
        }
    }

    fn is_quarantined(&self, pages: &Range<usize>) -> bool {
        self.quarantined.overlapping(pages).any(|(_, &until)| Instant::now() < until)
    }

    /// Spares the next transfers from these pages the cost of finding out again.
    fn refuse(&mut self, Refusal { pages, reason }: Refusal) {
        log::debug!("no registration of {pages:#x?} is kept: {reason}");
        self.quarantine(pages);
    }

    /// Has the key's pages watched, and gives it an entry. Any change from now on removes that.
    fn reserve(&mut self, key: Key) -> bool {
        let pages = key.pages();
        if !self.store.could_hold(&key) || self.is_quarantined(&pages) {
            return false;
        }
        let status = self.check(&pages);
        if status == Status::Changing || self.is_quarantined(&pages) {
            return false;
        }
        if !(status == Status::Watched && self.watches.are_known(&pages))
            && let Err(refusal) = self.watches.add(&self.monitor, &mut self.store, &pages)
        {
            self.refuse(refusal);
            return false;
        }
        self.store.reserve(key);
        true
    }

    fn sweep(&mut self) {
        self.apply_changes();
        self.store.age();
        let bytes = self.watches.remove_idle(&self.monitor, &self.store);
        let now = Instant::now();
        self.next_sweep = now + SWEEP_PERIOD * (1 + bytes / SWEPT_BYTES_PER_PERIOD) as u32;
        self.quarantined =
            std::mem::take(&mut self.quarantined).into_iter().filter(|&(_, until)| now < until).collect();
    }
}
