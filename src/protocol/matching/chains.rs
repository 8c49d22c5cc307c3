//! First-in-first-out lists of slab indices, one for each key.

use std::hash::Hash;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

#[derive(Clone, Copy, Debug, Default)]
struct Neighbours {
    previous: u32,
    next: u32,
}

/// The lists are circular, so a key needs only its first index.
#[derive(Debug)]
pub struct Chains<K> {
    firsts: HashMap<K, u32>,
    neighbours: Vec<Neighbours>,
}

impl<K> Default for Chains<K> {
    fn default() -> Self {
        Self { firsts: HashMap::new(), neighbours: Vec::new() }
    }
}

impl<K: Hash + Eq> Chains<K> {
    #[inline(always)]
    pub fn first(&self, key: &K) -> Option<usize> {
        self.firsts.get(key).map(|&first| first as usize)
    }

    /// Appends `index`, which is in none of these lists.
    pub fn push(&mut self, key: K, index: usize) {
        if self.neighbours.len() <= index {
            self.neighbours.resize(index + 1, Neighbours::default());
        }
        let this = u32::try_from(index).expect("memory runs out before 2^32 entries");
        let first = *self.firsts.entry(key).or_insert(this);
        let last = if first == this { this } else { self.neighbours[first as usize].previous };
        self.neighbours[index] = Neighbours { previous: last, next: first };
        self.neighbours[last as usize].next = this;
        self.neighbours[first as usize].previous = this;
    }

    /// Takes `index` out of the list of `key`.
    pub fn remove(&mut self, key: K, index: usize) {
        let Neighbours { previous, next } = self.neighbours[index];
        self.neighbours[previous as usize].next = next;
        self.neighbours[next as usize].previous = previous;
        if let Entry::Occupied(mut first) = self.firsts.entry(key)
            && *first.get() as usize == index
        {
            if next as usize == index { _ = first.remove() } else { _ = first.insert(next) }
        }
    }
}
