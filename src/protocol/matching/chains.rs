//! First-in-first-out lists of slab indices, one for each key.

use std::hash::Hash;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

#[derive(Clone, Copy, Debug, Default)]
struct Links {
    previous: u32,
    next: u32,
}

/// The lists are circular, so a key needs only its first index.
#[derive(Debug)]
pub(super) struct Chains<K> {
    firsts: HashMap<K, u32>,
    links: Vec<Links>,
}

impl<K> Default for Chains<K> {
    fn default() -> Self {
        Self { firsts: HashMap::new(), links: Vec::new() }
    }
}

impl<K: Hash + Eq> Chains<K> {
    #[inline(always)]
    pub(super) fn first(&self, key: &K) -> Option<usize> {
        self.firsts.get(key).map(|&first| first as usize)
    }

    /// Appends `index`, which is in none of these lists.
    pub(super) fn push(&mut self, key: K, index: usize) {
        if self.links.len() <= index {
            self.links.resize(index + 1, Links::default());
        }
        let this = u32::try_from(index).expect("memory runs out before 2^32 entries");
        let first = *self.firsts.entry(key).or_insert(this);
        let last = if first == this { this } else { self.links[first as usize].previous };
        self.links[index] = Links { previous: last, next: first };
        self.links[last as usize].next = this;
        self.links[first as usize].previous = this;
    }

    /// Takes `index` out of the list of `key`.
    pub(super) fn remove(&mut self, key: K, index: usize) {
        let Links { previous, next } = self.links[index];
        self.links[previous as usize].next = next;
        self.links[next as usize].previous = previous;
        if let Entry::Occupied(mut first) = self.firsts.entry(key)
            && *first.get() as usize == index
        {
            if next as usize == index { _ = first.remove() } else { _ = first.insert(next) }
        }
    }
}
