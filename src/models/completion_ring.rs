//! Each entry is read once, whole and in order, while the ring grows from one cell and reuses its cells.

use std::sync::Arc;

use crate::completion::ring::GrowingRing;

use super::{explore, explore_reaching, spawn};

/// Each entry has two words, so that it can tear.
type Queue = GrowingRing<2>;

fn entry(serial: u64) -> [u64; 2] {
    [serial + 1, !serial]
}

fn read(queue: &Queue, most: usize) -> Vec<[u64; 2]> {
    let mut entries = Vec::new();
    let taken = queue.pop(most, |index, entry| {
        entries.truncate(index);
        entries.push(entry);
        true
    });
    entries.truncate(taken);
    entries
}

/// Pushes `count` entries, the first before the readers start. Each reader reads once for each of its `batches`.
/// Returns how many each got.
fn race(count: u64, readers: &[&'static [usize]]) -> Vec<usize> {
    let queue = Arc::new(Queue::new(readers.len() > 1));
    queue.push(entry(0));
    let start = |&batches: &&'static [usize]| {
        spawn(&queue, move |queue| batches.iter().flat_map(|&most| read(queue, most)).collect::<Vec<_>>())
    };
    let readers: Vec<_> = readers.iter().map(start).collect();
    let producer = spawn(&queue, move |queue| (1..count).for_each(|serial| queue.push(entry(serial))));
    let shares: Vec<_> = readers.into_iter().map(|reader| reader.join().unwrap()).collect();
    producer.join().unwrap();

    let mut entries = shares.concat();
    entries.sort_unstable();
    entries.extend(read(&queue, usize::MAX));
    assert!(entries.iter().copied().eq((0..count).map(entry)), "entries were lost or torn: {entries:x?}");
    assert!(shares.iter().all(|share| share.is_sorted()), "a reader got entries out of order");
    shares.iter().map(Vec::len).collect()
}

#[test]
pub(super) fn one_reader_frees_cells_for_reuse() {
    explore_reaching("the reader keep up", || race(3, &[&[1, 1, 1]]) == [3]);
}

#[test]
pub(super) fn one_reader_follows_growth() {
    explore_reaching("a batch from a ring that grew twice", || race(4, &[&[4]]) == [4]);
}

#[test]
pub(super) fn two_readers_share_the_entries() {
    explore_reaching("an entry for each reader", || race(2, &[&[1], &[2]]) == [1, 1]);
}

#[test]
fn a_declined_entry_stays_for_the_other_reader() {
    explore(|| {
        let has_many_readers = true;
        let queue = Arc::new(Queue::new(has_many_readers));
        (0..2).for_each(|serial| queue.push(entry(serial)));
        let choosy = spawn(&queue, |queue| queue.pop(2, |_, offered| offered == entry(0)));
        let mut entries = read(&queue, 1);
        let taken = choosy.join().unwrap() as u64;
        entries.extend(read(&queue, 2));
        assert!(taken <= 1 && entries.into_iter().eq((taken..2).map(entry)));
    });
}
