//! The kept registrations: found by the bytes that they cover, and evicted in the order of their last use.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::DefaultHashBuilder;
use lru::LruCache;

use crate::sys::pages::pages_around;
use crate::sys::verbs::Access;

/// An entry ends once it has gone unused through so many calls of [`Store::age`]. A fork copies all that is pinned, and
/// registering again after that long costs next to nothing.
pub(super) const LONGEST_IDLENESS: u32 = 10;

/// What a registration serves. It is never found for another scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Scope {
    /// The local buffers of messages and of RMA.
    Messages,
    /// One region, by its number from [`new_scope`](super::new_scope).
    Region(u64),
}

/// Says what a registration is, or what is wanted of one. Keys are sorted by their start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key {
    pub start: usize,
    pub end: usize,
    /// This is the adapter's address. A pin keeps its adapter alive, so no other can have that meanwhile.
    pub adapter: usize,
    pub scope: Scope,
    pub access: Access,
}

impl Key {
    /// Returns the key that sorts before all others with this start.
    fn first_at(start: usize) -> Self {
        Self { start, end: 0, adapter: 0, scope: Scope::Messages, access: Access::empty() }
    }

    /// Returns the pages that are pinned, all of which count against the locked-memory limit.
    pub(super) fn pages(&self) -> Range<usize> {
        pages_around(self.start..self.end)
    }

    pub(super) fn covers(&self, wanted: &Self) -> bool {
        (self.adapter, self.scope) == (wanted.adapter, wanted.scope)
            && self.access.contains(wanted.access)
            && self.start <= wanted.start
            && wanted.end <= self.end
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub entries: usize,
    pub bytes: usize,
}

struct Entry<P> {
    /// It is `None` while its memory is being registered, so that a change meanwhile is not missed.
    pin: Option<Arc<P>>,
    used_at: u32,
}

/// Keeps a `P` for each key.
pub(super) struct Store<P> {
    entries: LruCache<Key, Entry<P>, DefaultHashBuilder>,
    /// This counts the calls of [`Self::age`].
    clock: u32,
    by_start: BTreeSet<Key>,
    /// No entry has had more bytes than this, which bounds how far before an address a search must look.
    longest: usize,
    bytes: usize,
    bounds: Bounds,
}

impl<P> Store<P> {
    pub(super) fn new(bounds: Bounds) -> Self {
        let entries = LruCache::unbounded_with_hasher(DefaultHashBuilder::default());
        Self { entries, clock: 0, by_start: BTreeSet::new(), longest: 0, bytes: 0, bounds }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn could_hold(&self, key: &Key) -> bool {
        key.pages().len() <= self.bounds.bytes
    }

    /// Returns the key of an entry that would serve, and prefers the one that starts nearest.
    #[inline]
    pub(super) fn covering(&self, wanted: &Key) -> Option<Key> {
        let earliest = wanted.end.saturating_sub(self.longest);
        let before = self.by_start.range(..Key::first_at(wanted.start + 1)).rev();
        before.take_while(|kept| kept.start >= earliest).find(|kept| kept.covers(wanted)).copied()
    }

    /// Returns an entry's registration, and counts that as its last use.
    #[inline]
    pub(super) fn get(&mut self, key: &Key) -> Option<Arc<P>> {
        let entry = self.entries.get_mut(key)?;
        entry.used_at = self.clock;
        entry.pin.clone()
    }

    /// Call this about once a second.
    pub(super) fn age(&mut self) {
        self.clock += 1;
        while let Some((&oldest, entry)) = self.entries.peek_lru()
            && self.clock - entry.used_at > LONGEST_IDLENESS
        {
            self.remove(&oldest);
        }
    }

    /// Makes room for a registration that [`Self::could_hold`], and adds its entry.
    pub(super) fn reserve(&mut self, key: Key) {
        self.remove(&key);
        let bytes = key.pages().len();
        while (self.entries.len() >= self.bounds.entries || self.bytes + bytes > self.bounds.bytes)
            && let Some((&oldest, _)) = self.entries.peek_lru()
        {
            self.remove(&oldest);
        }
        self.entries.put(key, Entry { pin: None, used_at: self.clock });
        self.by_start.insert(key);
        self.longest = self.longest.max(key.end - key.start);
        self.bytes += bytes;
    }

    /// Completes an entry, unless it has been removed since it was reserved.
    pub(super) fn fill(&mut self, key: &Key, pin: Arc<P>) {
        if let Some(entry) = self.entries.peek_mut(key) {
            entry.pin = Some(pin);
        }
    }

    /// A registration that an operation is using lasts until that ends.
    pub(super) fn remove(&mut self, key: &Key) {
        if self.by_start.remove(key) {
            self.bytes -= key.pages().len();
            self.entries.pop(key);
        }
    }

    fn touching(&self, pages: &Range<usize>) -> impl Iterator<Item = Key> {
        let starts = Key::first_at(pages.start.saturating_sub(self.longest))..Key::first_at(pages.end);
        self.by_start.range(starts).copied().filter(|kept| kept.end > pages.start)
    }

    pub(super) fn touches(&self, pages: &Range<usize>) -> bool {
        self.touching(pages).next().is_some()
    }

    pub(super) fn remove_touching(&mut self, pages: &Range<usize>) {
        Vec::from_iter(self.touching(pages)).iter().for_each(|key| self.remove(key));
    }

    pub(super) fn remove_if(&mut self, is_unwanted: impl FnMut(&Key) -> bool) {
        let unwanted: Vec<Key> = self.by_start.iter().copied().filter(is_unwanted).collect();
        unwanted.iter().for_each(|key| self.remove(key));
    }

    /// Evicts the oldest entries that no operation is using, until `bytes` are unpinned. Returns false if there were none.
    pub(super) fn release(&mut self, bytes: usize) -> bool {
        let mut released = 0;
        let oldest_first = self.entries.iter().rev();
        let unused = oldest_first
            .filter(|(_, entry)| entry.pin.as_ref().is_some_and(|pin| Arc::strong_count(pin) == 1));
        let evicted: Vec<Key> = (unused.map(|(&key, _)| key))
            .take_while(|key| {
                let is_needed = released < bytes;
                released += key.pages().len();
                is_needed
            })
            .collect();
        evicted.iter().for_each(|key| self.remove(key));
        !evicted.is_empty()
    }
}
