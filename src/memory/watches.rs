//! Which mappings the monitor watches: those that hold a kept registration.
//!
//! A mapping is watched whole. Watching a part would split it, and then `mremap` across the split would fail, huge pages
//! would break up, and each buffer would use up two of the process's mappings. The holes on both sides are included, since
//! another thread may have grown or replaced the mapping since it was listed.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use rangemap::RangeMap;

use crate::sys::mappings::{self, Mapping};
use crate::sys::userfaultfd::Status;

use super::monitor::Monitor;
use super::store::Store;

/// Reading the list of mappings takes longer than a registration. It may take a tenth of the time, so that a program
/// which maps each buffer afresh loses little, but [`READING_CREDIT`] lets one that is starting up have a second of it.
const READING_SHARE: u32 = 10;
const READING_CREDIT: Duration = Duration::from_secs(10);
/// A watched mapping does not merge with later neighbours, so the mappings are counted after so many have been watched.
const WATCHES_PER_COUNT: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Watch {
    /// The pages are private, anonymous and watched. The start of their mapping keeps it apart from its neighbours.
    Known { mapping_start: usize },
    /// The pages may be watched. Only the list of mappings can tell what they are.
    Doubtful,
}

/// Says why some pages cannot be watched.
pub(super) struct Refusal {
    pub pages: Range<usize>,
    pub reason: io::Error,
}

pub(super) struct Watches {
    by_address: RangeMap<usize, Watch>,
    /// The time spent on reading the list of mappings will have been earned by then.
    reading_paid_at: Instant,
    additions: usize,
    are_mappings_scarce: bool,
}

impl Watches {
    pub(super) fn new() -> Self {
        let reading_paid_at = Instant::now();
        Self { by_address: RangeMap::new(), reading_paid_at, additions: 0, are_mappings_scarce: false }
    }

    /// Asks the kernel about all of `pages`. It answers for one mapping at a time, and they nearly always lie in one.
    #[inline]
    pub(super) fn status(&self, monitor: &Monitor, pages: &Range<usize>) -> Status {
        let mut start = pages.start;
        while start < pages.end {
            let end = self.by_address.get_key_value(&start).map_or(pages.end, |(watch, _)| watch.end);
            match monitor.status(&(start..end.min(pages.end))) {
                Status::Watched => start = end,
                other => return other,
            }
        }
        Status::Watched
    }

    /// Returns the watched mapping that holds all of `pages`, as far as one is known to.
    #[inline]
    pub(super) fn known_around(&self, pages: &Range<usize>) -> Option<Range<usize>> {
        let (mapping, watch) = self.by_address.get_key_value(&pages.start)?;
        (*watch != Watch::Doubtful && pages.end <= mapping.end).then(|| mapping.clone())
    }

    pub(super) fn are_known(&self, pages: &Range<usize>) -> bool {
        self.by_address.gaps(pages).next().is_none()
            && self.by_address.overlapping(pages).all(|(_, watch)| *watch != Watch::Doubtful)
    }

    /// Notes that something has happened to `pages` which has not been seen.
    pub(super) fn doubt(&mut self, pages: &Range<usize>) {
        let watched: Vec<_> = self.by_address.overlapping(pages).map(|(watch, _)| watch.clone()).collect();
        self.by_address.extend(watched.into_iter().map(|watch| (watch, Watch::Doubtful)));
    }

    pub(super) fn note_unmapped(&mut self, pages: Range<usize>) {
        if !pages.is_empty() {
            self.by_address.remove(pages);
        }
    }

    pub(super) fn note_moved_to(&mut self, pages: Range<usize>) {
        if !pages.is_empty() {
            self.by_address.insert(pages, Watch::Doubtful);
        }
    }

    /// Watches the mappings that hold `pages`, or says why not.
    pub(super) fn add<P>(
        &mut self,
        monitor: &Monitor,
        store: &mut Store<P>,
        pages: &Range<usize>,
    ) -> Result<(), Refusal> {
        let refuse = |pages: &Range<usize>, reason| Refusal { pages: pages.clone(), reason };
        let found = self.read_mappings(pages).map_err(|reason| refuse(pages, reason))?;
        if let Some(unfit) = found.iter().find(|mapping| !mapping.is_private_anonymous) {
            return Err(refuse(&unfit.pages, io::Error::other("it is not private and anonymous")));
        }
        for mapping in found {
            // `shmat` can replace a watched mapping without an event. Its entries fail their check only as long as
            // nothing in their place is watched.
            if monitor.status(&mapping.pages) != Status::Watched {
                store.remove_touching(&mapping.room);
            }
            monitor.userfaultfd().watch(&mapping.room).map_err(|reason| refuse(&mapping.pages, reason))?;
            // What has come into the room meanwhile is watched too, and that must end some time.
            self.by_address.insert(mapping.room.clone(), Watch::Doubtful);
            self.by_address
                .insert(mapping.pages.clone(), Watch::Known { mapping_start: mapping.pages.start });
        }
        if self.are_known(pages) {
            Ok(())
        } else {
            Err(refuse(pages, io::Error::other("it is not all mapped")))
        }
    }

    fn read_mappings(&mut self, pages: &Range<usize>) -> io::Result<Vec<Mapping>> {
        let start = Instant::now();
        if self.reading_paid_at > start + READING_CREDIT {
            return Err(io::Error::other("the process maps new buffers too often"));
        }
        self.additions += 1;
        if self.additions.is_multiple_of(WATCHES_PER_COUNT) {
            self.are_mappings_scarce = mappings::are_scarce();
        }
        if self.are_mappings_scarce {
            return Err(io::Error::other("the process has used half of vm.max_map_count"));
        }
        let found = mappings::overlapping(pages);
        self.reading_paid_at = self.reading_paid_at.max(start) + start.elapsed() * READING_SHARE;
        found
    }

    /// Stops watching the mappings in which nothing is kept, and returns how many bytes they have.
    pub(super) fn remove_idle<P>(&mut self, monitor: &Monitor, store: &Store<P>) -> usize {
        let watched = self.by_address.iter().map(|(pages, _)| pages.clone());
        let idle: RangeMap<usize, ()> =
            watched.filter(|pages| !store.touches(pages)).map(|pages| (pages, ())).collect();
        let Some(((first, _), (last, _))) = idle.first_range_value().zip(idle.last_range_value()) else {
            return 0;
        };
        // The mappings may have grown or merged since they were watched.
        let Ok(found) = mappings::overlapping(&(first.start..last.end)) else { return 0 };
        idle.iter().for_each(|(pages, _)| self.by_address.remove(pages.clone()));
        let userfaultfd = monitor.userfaultfd();
        let mut bytes = 0;
        for mapping in
            found.iter().filter(|mapping| mapping.is_private_anonymous && idle.overlaps(&mapping.pages))
        {
            let is_still_watched = match monitor.status(&mapping.pages) {
                Status::Unwatched => false,
                Status::Changing => true,
                Status::Watched if store.touches(&mapping.pages) => true,
                // Watching it again fails only if it is another userfaultfd's.
                Status::Watched if userfaultfd.watch(&mapping.pages).is_err() => false,
                Status::Watched => {
                    bytes += mapping.pages.len();
                    userfaultfd.unwatch(&mapping.room).is_err()
                }
            };
            if is_still_watched {
                self.by_address.insert(mapping.pages.clone(), Watch::Doubtful);
            }
        }
        bytes
    }
}
