//! Receives that wait for a message.

use std::collections::VecDeque;

use slab::Slab;

use super::chains::Chains;
use super::{Label, Pattern, SCAN_LIMIT, Shape};

/// What a receive is cancelled by.
pub trait Contextual {
    fn context(&self) -> u64;
}

/// Valid until the queue next changes.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Recent(usize),
    Hashed(usize),
}

#[derive(Debug)]
struct Hashed<T> {
    pattern: Pattern,
    serial: u64,
    receive: T,
}

/// A receive starts in `recent`, and is hashed only if many messages would have to scan past it. So every hashed
/// receive is older than every recent one.
#[derive(Debug)]
pub struct Posted<T> {
    recent: VecDeque<(Pattern, T)>,
    /// The shapes among the hashed receives, and how many have each.
    shapes: Vec<(Shape, usize)>,
    hashed: Slab<Hashed<T>>,
    by_key: Chains<(Label, u64)>,
    by_context: Chains<u64>,
    next_serial: u64,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        let (by_key, by_context) = (Chains::default(), Chains::default());
        Self {
            recent: VecDeque::new(),
            shapes: Vec::new(),
            hashed: Slab::new(),
            by_key,
            by_context,
            next_serial: 0,
        }
    }
}

impl<T: Contextual> Posted<T> {
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, receive: T) {
        self.recent.push_back((pattern, receive));
    }

    /// The usual case of [`Self::find`] and [`Self::remove`], if it applies and `wanted` agrees.
    #[inline(always)]
    pub fn take_front(&mut self, label: Label, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let (pattern, receive) = self.recent.front()?;
        if pattern.matches(label)
            && wanted(receive)
            && (self.shapes.is_empty() || self.find_hashed(label).is_none())
        {
            return self.recent.pop_front().map(|(_, receive)| receive);
        }
        None
    }

    /// The oldest receive that matches.
    pub fn find(&mut self, label: Label) -> Option<Place> {
        self.find_hashed(label).map(Place::Hashed).or_else(|| self.scan(|pattern, _| pattern.matches(label)))
    }

    pub fn find_context(&mut self, context: u64) -> Option<Place> {
        let hashed = self.by_context.first(&context).map(Place::Hashed);
        hashed.or_else(|| self.scan(|_, receive| receive.context() == context))
    }

    #[inline(never)]
    fn find_hashed(&self, label: Label) -> Option<usize> {
        let candidates =
            self.shapes.iter().filter_map(|(shape, _)| self.by_key.first(&(shape.key(label), shape.ignore)));
        candidates.min_by_key(|&index| self.hashed[index].serial)
    }

    fn scan(&mut self, wanted: impl Fn(&Pattern, &T) -> bool) -> Option<Place> {
        let found = self.recent.iter().position(|(pattern, receive)| wanted(pattern, receive));
        let passed = found.unwrap_or(self.recent.len());
        if passed <= SCAN_LIMIT {
            return found.map(Place::Recent);
        }
        self.hash_oldest(passed);
        found.map(|_| Place::Recent(0))
    }

    fn hash_oldest(&mut self, count: usize) {
        for (pattern, receive) in self.recent.drain(..count) {
            match self.shapes.iter_mut().find(|(shape, _)| *shape == pattern.shape()) {
                Some((_, users)) => *users += 1,
                None => self.shapes.push((pattern.shape(), 1)),
            }
            let context = receive.context();
            let index = self.hashed.insert(Hashed { pattern, serial: self.next_serial, receive });
            self.next_serial += 1;
            self.by_key.push((pattern.key(), pattern.ignore), index);
            self.by_context.push(context, index);
        }
    }

    pub fn get_mut(&mut self, place: Place) -> &mut T {
        match place {
            Place::Recent(position) => &mut self.recent[position].1,
            Place::Hashed(index) => &mut self.hashed[index].receive,
        }
    }

    pub fn remove(&mut self, place: Place) -> T {
        let index = match place {
            Place::Recent(position) => return self.recent.remove(position).expect("a place is valid").1,
            Place::Hashed(index) => index,
        };
        let Hashed { pattern, receive, .. } = self.hashed.remove(index);
        self.by_key.remove((pattern.key(), pattern.ignore), index);
        self.by_context.remove(receive.context(), index);
        self.shapes.retain_mut(|(shape, users)| {
            *users -= usize::from(*shape == pattern.shape());
            *users > 0
        });
        receive
    }

    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        let hashed = self.hashed.iter().take(self.hashed.len()).map(|(_, entry)| &entry.pattern);
        hashed.chain(self.recent.iter().map(|(pattern, _)| pattern))
    }

    /// Removes the receives whose pattern is `doomed`, oldest first.
    pub fn extract(&mut self, doomed: impl Fn(&Pattern) -> bool) -> Vec<T> {
        let hashed = self.hashed.iter().filter(|(_, entry)| doomed(&entry.pattern));
        let mut hashed: Vec<(u64, usize)> = hashed.map(|(index, entry)| (entry.serial, index)).collect();
        hashed.sort_unstable();
        let mut receives: Vec<T> =
            hashed.into_iter().map(|(_, index)| self.remove(Place::Hashed(index))).collect();
        for (pattern, receive) in std::mem::take(&mut self.recent) {
            if doomed(&pattern) { receives.push(receive) } else { self.push(pattern, receive) }
        }
        receives
    }
}
