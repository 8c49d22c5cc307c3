//! The cache against this kernel's userfaultfd, with nothing in the place of a registration. What an adapter then reads
//! and writes is tested by the scenarios in `changing_memory.c`.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use rustix::mm::{Advice, MapFlags, MprotectFlags, MremapFlags};

use crate::sys::arena::Arena;
use crate::sys::mappings;
use crate::sys::pages::{page_size, pinned_pages_stay};
use crate::sys::userfaultfd::Userfaultfd;
use crate::sys::verbs::Access;

use super::cache::{Cache, Checked, QUARANTINE, SWEEP_PERIOD};
use super::descriptors::Descriptors;
use super::monitor::QUEUE_LEN;
use super::store::{Bounds, Key, LONGEST_IDLENESS, Scope, Store};

const ROOMY: Bounds = Bounds { entries: 1000, bytes: 1 << 30 };

/// Starts a cache, or ends the test on a host that can have none. With `CI=true` that is a failure.
macro_rules! cache {
    ($bounds:expr) => {
        cache!(by Cache::start($bounds))
    };
    (by $start:expr) => {
        match Userfaultfd::open() {
            Ok(_) if pinned_pages_stay() => $start.unwrap(),
            _ if std::env::var("CI").is_ok_and(|value| value == "true") => panic!("this host has no cache"),
            _ => return eprintln!("skipped: this host refuses a userfaultfd, or its kernel is too old"),
        }
    };
}

/// Starts a cache whose monitor gives way to other threads, which widens the races with it.
fn start_slow() -> io::Result<Cache<()>> {
    let start = || {
        rustix::process::nice(10)?;
        Cache::start(ROOMY)
    };
    thread::spawn(start).join().unwrap()
}

fn key_of(bytes: Range<usize>) -> Key {
    Key {
        start: bytes.start,
        end: bytes.end,
        adapter: 1,
        scope: Scope::Messages,
        access: Access::LOCAL_WRITE,
    }
}

fn key(arena: &Arena, pages: Range<usize>) -> Key {
    key_of(arena.addresses(pages))
}

/// Looks up in a batch of its own.
fn find<P>(cache: &Cache<P>, wanted: &Key) -> Option<Arc<P>> {
    cache.find(wanted, &Checked::default())
}

fn keeps(cache: &Cache<()>, key: Key) -> bool {
    cache.keep(key, || Ok(())).is_some() && find(cache, &key).is_some()
}

/// Returns the pages of each mapping in the first thousand.
fn layout(arena: &Arena) -> Vec<Range<usize>> {
    let all = arena.addresses(0..1000);
    let page = |address: usize| (address - all.start) / page_size();
    let found = mappings::overlapping(&all).unwrap();
    found.iter().map(|mapping| page(mapping.pages.start)..page(mapping.pages.end)).collect()
}

fn is_watched(arena: &Arena, pages: Range<usize>) -> bool {
    let other = Userfaultfd::open().unwrap();
    other.watch(&arena.addresses(pages)).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
}

#[test]
fn a_hit_needs_the_bytes_the_access_the_adapter_and_the_scope() {
    let (cache, arena) = (cache!(ROOMY), Arena::with(8));
    let start = arena.addresses(0..8).start + 100;
    let kept = Key { access: Access::REMOTE_READ | Access::LOCAL_WRITE, ..key_of(start..start + 10_000) };
    assert!(keeps(&cache, kept));
    assert!(keeps(&cache, key_of(start + 50..start + 60)));
    assert!(find(&cache, &key_of(start + 55..start + 10_000)).is_some());
    for wanted in [
        Key { start: start - 1, ..kept },
        Key { end: kept.end + 1, ..kept },
        Key { access: Access::REMOTE_WRITE, ..kept },
        Key { adapter: 2, ..kept },
        Key { scope: Scope::Region(0), ..kept },
    ] {
        assert!(find(&cache, &wanted).is_none(), "{wanted:?}");
    }
}

/// Each gives page 5 other memory. Those that leave it watched are caught by their event alone.
#[test]
fn every_change_ends_the_entries_that_it_touches_and_no_others() {
    type Change = fn(&Arena);
    let changes: [(&str, Change); 9] = [
        ("munmap", |arena| {
            arena.unmap(5..6);
            assert!(arena.map_if_free(5..6));
        }),
        ("MAP_FIXED", |arena| arena.map_over(5..6, MapFlags::PRIVATE)),
        ("MADV_DONTNEED", |arena| arena.advise(5..6, Advice::LinuxDontNeed)),
        ("MADV_FREE", |arena| arena.advise(5..6, Advice::LinuxFree)),
        ("mremap from it", |arena| arena.move_to(5..6, 100, MremapFlags::empty())),
        ("MREMAP_DONTUNMAP", |arena| arena.move_to(5..6, 100, MremapFlags::DONTUNMAP)),
        ("mremap onto it", |arena| arena.move_to(8..12, 4, MremapFlags::empty())),
        ("shrinking and growing", |arena| assert!(arena.resize(0..12, 5) && arena.resize(0..5, 12))),
        ("SHM_REMAP", |arena| arena.attach_over(5..6)),
    ];
    let cache = cache!(ROOMY);
    for (name, change) in changes {
        let arena = Arena::with(12);
        let [apart, around] = [0..4, 4..8].map(|pages| key(&arena, pages));
        let page = arena.addresses(5..6);
        let by_one_byte = key_of(page.start - 9..page.start + 1);
        let touched = [around, Key { adapter: 2, ..by_one_byte }];
        assert!(keeps(&cache, apart) && touched.iter().all(|&key| keeps(&cache, key)), "{name}");
        change(&arena);
        assert!(touched.iter().all(|key| find(&cache, key).is_none()), "{name}");
        assert!(find(&cache, &apart).is_some(), "{name}");
    }
}

#[test]
fn a_replacement_without_an_event_stays_noticed_once_its_place_is_watched_again() {
    let (cache, arena) = (cache!(ROOMY), Arena::with(8));
    assert!(keeps(&cache, key(&arena, 0..4)));
    arena.attach_over(0..8);
    arena.map_over(0..8, MapFlags::PRIVATE);
    assert!(keeps(&cache, key(&arena, 4..8)));
    assert!(find(&cache, &key(&arena, 0..4)).is_none());
}

/// One thread unmaps a kept buffer. The other grows a watched mapping into its place as soon as it can, which sends no
/// event, and looks it up while the first's event may still be unread.
#[test]
fn a_thread_that_takes_the_place_of_an_unmapped_buffer_never_finds_it() {
    let (cache, arena) = (cache!(by start_slow()), Arena::with(8));
    let buffer = key(&arena, 4..8);
    let (begun, ended) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let (mut rounds, mut stale_hits) = (0, 0);
    thread::scope(|threads| {
        threads.spawn(|| {
            while let round @ ..usize::MAX = begun.load(SeqCst) {
                if round > ended.load(SeqCst) {
                    arena.unmap(4..8);
                    ended.store(round, SeqCst);
                }
                thread::yield_now();
            }
        });
        let deadline = Instant::now() + Duration::from_secs(1);
        while keeps(&cache, buffer) && (rounds == 0 || Instant::now() < deadline) {
            rounds += 1;
            begun.store(rounds, SeqCst);
            while !arena.resize(0..4, 8) {}
            stale_hits += usize::from(find(&cache, &buffer).is_some());
            while ended.load(SeqCst) < rounds {
                thread::yield_now();
            }
        }
        begun.store(usize::MAX, SeqCst);
    });
    assert!(rounds > 0 && stale_hits == 0, "{stale_hits} stale hits in {rounds} rounds");
}

/// The kernel wakes the thread before the monitor has queued its event. On one core that thread often runs first.
#[test]
fn a_thread_that_has_just_discarded_a_buffer_never_finds_it() {
    let mut one_core = rustix::thread::CpuSet::new();
    one_core.set(rustix::thread::sched_getcpu());
    _ = rustix::thread::sched_setaffinity(None, &one_core);
    let (cache, arena) = (cache!(by start_slow()), Arena::with(2000));
    let deadline = Instant::now() + Duration::from_secs(1);
    for page in (0..2000).take_while(|&page| page == 0 || Instant::now() < deadline) {
        assert!(keeps(&cache, key(&arena, page..page + 1)));
        arena.advise(page..page + 1, Advice::LinuxDontNeed);
        assert!(find(&cache, &key(&arena, page..page + 1)).is_none(), "in round {page}");
    }
}

#[test]
fn discarded_pages_are_kept_again_only_after_a_while() {
    let (cache, arena) = (cache!(ROOMY), Arena::with(8));
    assert!(keeps(&cache, key(&arena, 0..4)));
    let start = Instant::now();
    arena.advise(4..5, Advice::LinuxDontNeed);
    assert!(!keeps(&cache, key(&arena, 4..8)) || start.elapsed() >= QUARANTINE);
    thread::sleep(QUARANTINE);
    assert!(keeps(&cache, key(&arena, 4..8)));
}

#[test]
fn a_change_during_a_registration_is_not_missed() {
    let (cache, arena) = (cache!(ROOMY), Arena::with(8));
    let register = || {
        arena.advise(2..3, Advice::LinuxDontNeed);
        cache.collect();
        Ok(())
    };
    assert!(cache.keep(key(&arena, 0..4), register).is_some());
    assert!(find(&cache, &key(&arena, 0..4)).is_none());
}

#[test]
fn changes_that_overflow_the_queue_end_every_entry() {
    let (cache, arena) = (cache!(ROOMY), Arena::with(8));
    assert!(keeps(&cache, key(&arena, 0..4)));
    (0..QUEUE_LEN).for_each(|_| arena.advise(7..8, Advice::LinuxDontNeed));
    arena.advise(0..1, Advice::LinuxDontNeed);
    assert!(find(&cache, &key(&arena, 0..4)).is_none());
}

#[test]
fn only_private_anonymous_memory_that_nobody_else_watches_is_kept() {
    let (cache, other) = (cache!(ROOMY), Userfaultfd::open().unwrap());
    let arena = Arena::with(24);
    arena.map_over(2..4, MapFlags::SHARED);
    arena.map_file_over(6..8, MapFlags::SHARED);
    arena.map_file_over(10..12, MapFlags::PRIVATE);
    arena.unmap(14..16);
    other.watch(&arena.addresses(18..20)).unwrap();
    for first in [0, 4, 8, 12, 16] {
        assert!(keeps(&cache, key(&arena, first..first + 1)), "{first}");
        assert!(!keeps(&cache, key(&arena, first + 3..first + 4)), "{first}");
        assert!(!keeps(&cache, key(&arena, first + 1..first + 3)), "{first}");
    }
    // Nobody reads its events, so the arena could not be unmapped.
    other.unwatch(&arena.addresses(18..20)).unwrap();
}

#[test]
fn a_buffer_may_span_mappings() {
    let (cache, arena) = (cache!(ROOMY), Arena::with(8));
    arena.advise(4..8, Advice::LinuxDontDump);
    assert!(keeps(&cache, key(&arena, 2..6)));
    arena.protect(3..4, MprotectFlags::READ);
    assert!(keeps(&cache, key(&arena, 2..6)));
    arena.attach_over(5..6);
    assert!(find(&cache, &key(&arena, 2..6)).is_none());
}

#[test]
fn neither_a_watch_nor_its_end_splits_a_mapping() {
    let (cache, arena) = (cache!(ROOMY), Arena::with(16));
    assert!(keeps(&cache, key(&arena, 2..4)) && keeps(&cache, key(&arena, 8..9)));
    assert!(arena.resize(0..16, 32));
    assert!(is_watched(&arena, 31..32));
    cache.forget(|_| true);
    cache.rest();
    assert_eq!(layout(&arena), std::slice::from_ref(&(0..32)));
    assert!(!is_watched(&arena, 0..32));
}

#[test]
fn collecting_unpins_what_is_stale_and_ends_idle_watches() {
    let (cache, arena) = (cache!(ROOMY), Arena::with(12));
    arena.unmap(4..5);
    let [live, moved] =
        [0..4, 5..12].map(|pages| Arc::downgrade(&cache.keep(key(&arena, pages), || Ok(())).unwrap()));
    arena.move_to(5..12, 100, MremapFlags::empty());
    assert!(is_watched(&arena, 100..107));
    thread::sleep(SWEEP_PERIOD);
    cache.collect();
    assert_eq!((live.strong_count(), moved.strong_count()), (1, 0));
    assert!(is_watched(&arena, 0..4) && !is_watched(&arena, 100..107));
}

#[test]
fn the_least_recently_used_entries_make_room() {
    let bounds = [Bounds { entries: 3, ..ROOMY }, Bounds { bytes: 7 * page_size(), ..ROOMY }];
    for bounds in bounds {
        let (cache, arena) = (cache!(bounds), Arena::with(8));
        let keys = [0, 2, 4, 6].map(|first| key(&arena, first..first + 2));
        assert!(keys[..3].iter().all(|&key| keeps(&cache, key)));
        assert!(find(&cache, &keys[0]).is_some() && keeps(&cache, keys[3]));
        assert_eq!(keys.map(|key| find(&cache, &key).is_some()), [true, false, true, true]);
        assert_eq!(keeps(&cache, key(&arena, 0..8)), bounds.entries == 3);
        assert!(find(&cache, &keys[3]).is_some());
    }
}

#[test]
fn entries_that_go_unused_end() {
    let mut store = Store::new(ROOMY);
    let [used, unused] = [1, 2].map(|page| key_of(page * page_size()..(page + 1) * page_size()));
    for key in [used, unused] {
        store.reserve(key);
        store.fill(&key, Arc::new(()));
    }
    for _ in 0..=LONGEST_IDLENESS {
        assert!(store.covering(&unused).is_some() && store.get(&used).is_some());
        store.age();
    }
    assert!(store.covering(&unused).is_none() && store.get(&used).is_some());
}

/// The first lookup's check must not vouch for more than it has seen.
#[test]
fn a_batch_finds_no_buffer_that_was_replaced_before_it() {
    let changes: [fn(&Arena); 2] =
        [|arena| arena.attach_over(5..6), |arena| arena.map_over(5..6, MapFlags::PRIVATE)];
    for change in changes {
        let (cache, arena) = (cache!(ROOMY), Arena::with(12));
        let keys = [0..4, 4..8, 8..12].map(|pages| key(&arena, pages));
        assert!(keys.iter().all(|&key| keeps(&cache, key)));
        change(&arena);
        let batch = Checked::default();
        assert_eq!(keys.map(|key| cache.find(&key, &batch).is_some()), [true, false, true]);
    }
}

#[test]
fn releasing_takes_only_as_many_unused_entries_as_it_needs() {
    let (cache, arena) = (cache!(ROOMY), Arena::with(8));
    let keys = [0, 2, 4, 6].map(|first| key(&arena, first..first + 2));
    let _in_use = cache.keep(keys[0], || Ok(()));
    assert!(keys[1..].iter().all(|&key| keeps(&cache, key)));
    assert!(cache.release(3 * page_size()));
    assert_eq!(keys.map(|key| find(&cache, &key).is_some()), [true, false, false, true]);
    assert!(cache.release(1) && !cache.release(1));
}

#[test]
fn a_failed_registration_gives_its_room_back() {
    let (cache, arena) = (cache!(Bounds { entries: 2, ..ROOMY }), Arena::with(8));
    assert!(keeps(&cache, key(&arena, 0..1)));
    assert!(cache.keep(key(&arena, 1..2), || Err(io::ErrorKind::OutOfMemory.into())).is_none());
    assert!(keeps(&cache, key(&arena, 2..3)) && find(&cache, &key(&arena, 0..1)).is_some());
}

/// libibverbs frees memory as it deregisters, and `free` may give watched pages back.
#[test]
fn watched_memory_can_be_unmapped_under_the_caches_lock() {
    struct Unmapping(Arc<Arena>);
    impl Drop for Unmapping {
        fn drop(&mut self) {
            self.0.unmap(4..8);
        }
    }
    let (cache, arena) = (cache!(ROOMY), Arc::new(Arena::with(8)));
    assert!(cache.keep(key(&arena, 0..4), || Ok(Unmapping(arena.clone()))).is_some());
    cache.forget(|_| true);
    assert_eq!(layout(&arena), std::slice::from_ref(&(0..4)));
}

#[test]
fn a_descriptor_serves_only_the_bytes_of_its_open_region() {
    const MIB: usize = 1 << 20;
    let mut descriptors = Descriptors::default();
    let id = descriptors.open(vec![MIB..2 * MIB, 4 * MIB..6 * MIB]);
    let wanted = key_of(5 * MIB..5 * MIB + 9000);
    assert_eq!(descriptors.whole_piece(id, &key_of(MIB..2 * MIB + 1), usize::MAX), None);
    assert_eq!(descriptors.whole_piece(id + 1, &wanted, usize::MAX), None);
    assert_eq!(descriptors.whole_piece(id, &wanted, MIB), None);
    let whole = descriptors.whole_piece(id, &wanted, 2 * MIB).unwrap();
    assert_eq!(whole, key_of(4 * MIB..6 * MIB));
    let pin = Arc::new(());
    descriptors.keep(id, whole, Some(pin.clone()));
    assert!(descriptors.find(id, &wanted).is_some());
    assert!(descriptors.find(id, &Key { access: Access::REMOTE_READ, ..wanted }).is_none());
    assert_eq!(descriptors.whole_piece(id, &key_of(MIB..2 * MIB), 2 * MIB), None);

    descriptors.close(id);
    assert_eq!(Arc::strong_count(&pin), 1);
    let reopened = descriptors.open(vec![MIB..2 * MIB, 4 * MIB..6 * MIB]);
    assert_eq!(descriptors.whole_piece(id, &wanted, 2 * MIB), None);
    assert_eq!(descriptors.whole_piece(reopened, &wanted, 2 * MIB), Some(whole));
    descriptors.keep(reopened, whole, None);
    assert_eq!(descriptors.whole_piece(reopened, &wanted, 2 * MIB), None);
}
