//! A lock-free queue with one producer and any number of readers, which grows instead of overrunning.
//!
//! A reader copies an entry and then claims it by advancing `head`. If another reader got there first the copy may be
//! torn, and is dropped; the cells are atomics so that this is no data race.

use crate::sys::latest::Latest;
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicU64, AtomicUsize, Site, load_word};

const FIRST_CAPACITY: usize = if cfg!(loom) { 1 } else { 16 };

type Cells<const WORDS: usize> = [[AtomicU64; WORDS]];

/// The entries of a completion queue, each of `WORDS` words.
///
/// Producers call [`Self::push`] under a lock, and readers call [`Self::pop`] without it.
pub(crate) struct GrowingRing<const WORDS: usize> {
    head: AtomicUsize,
    tail: AtomicUsize,
    /// Each generation has twice the capacity of the last, so those that are outgrown are together smaller than it.
    cells: Latest<Box<Cells<WORDS>>>,
    /// This says whether readers can race each other, and so need a compare-and-swap.
    shared: bool,
}

impl<const WORDS: usize> GrowingRing<WORDS> {
    pub(crate) fn new(shared: bool) -> Self {
        let [head, tail] = [0; 2].map(AtomicUsize::new);
        Self { head, tail, cells: Latest::new(allocate(FIRST_CAPACITY)), shared }
    }

    #[inline(always)]
    fn cells(&self) -> &Cells<WORDS> {
        self.cells.get()
    }

    /// Adds an entry. Only one thread at a time may call this.
    #[inline(always)]
    pub(crate) fn push(&self, entry: [u64; WORDS]) {
        let tail = self.tail.load(Relaxed);
        let head = self.head.load(Site::QueueReuse.order(Acquire));
        let mut cells = self.cells();
        if tail - head == cells.len() {
            cells = self.grow(head..tail);
        }
        store(cells, tail, entry);
        self.tail.store(tail + 1, Site::QueuePublish.order(Release));
    }

    #[cold]
    fn grow(&self, unread: std::ops::Range<usize>) -> &Cells<WORDS> {
        let old = self.cells();
        let new = allocate(2 * old.len());
        // Only this thread writes cells, so nothing can overwrite one while it is copied.
        let contended = false;
        for position in unread {
            store(&new, position, load(old, position, contended));
        }
        self.cells.replace(new);
        self.cells()
    }

    /// Returns the number of unread entries, which is only an estimate while other threads use the ring.
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.tail.load(Relaxed).saturating_sub(self.head.load(Relaxed))
    }

    /// Gives up to `most` entries to `take`, with their index, until it declines one, and returns how many it took. If
    /// another reader claims them first, it starts again from index 0.
    #[inline(always)]
    pub(crate) fn pop(&self, most: usize, mut take: impl FnMut(usize, [u64; WORDS]) -> bool) -> usize {
        loop {
            let head = self.head.load(Acquire);
            let ready = self.tail.load(Site::QueueRead.order(Acquire)).saturating_sub(head).min(most);
            if ready == 0 {
                return 0;
            }
            let cells = self.cells();
            let mut taken = 0;
            while taken < ready && take(taken, load(cells, head + taken, self.shared)) {
                taken += 1;
            }
            let release = Site::QueueRelease.order(Release);
            if !self.shared {
                self.head.store(head + taken, release);
                return taken;
            }
            if self.head.compare_exchange(head, head + taken, release, Relaxed).is_ok() {
                return taken;
            }
        }
    }
}

fn allocate<const WORDS: usize>(capacity: usize) -> Box<Cells<WORDS>> {
    (0..capacity).map(|_| [0; WORDS].map(AtomicU64::new)).collect()
}

#[inline(always)]
fn load<const WORDS: usize>(cells: &Cells<WORDS>, position: usize, contended: bool) -> [u64; WORDS] {
    let cell = &cells[position & (cells.len() - 1)];
    std::array::from_fn(|index| load_word(&cell[index], contended))
}

#[inline(always)]
fn store<const WORDS: usize>(cells: &Cells<WORDS>, position: usize, entry: [u64; WORDS]) {
    let cell = &cells[position & (cells.len() - 1)];
    // An iterator over the entry is not inlined, and so would take it by way of the stack.
    for index in 0..WORDS {
        cell[index].store(entry[index], Relaxed);
    }
}
