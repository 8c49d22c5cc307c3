//! Receives that wait for a message.

use slab::Slab;

use super::chains::Chains;
use super::fifo::Fifo;
use super::pattern::{Label, Pattern, SCAN_LIMIT, Shape};

/// What a receive is cancelled by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CancelKey {
    pub context: u64,
    /// With this, `context` is an index among the redirects, and not the application's own.
    pub is_redirected: bool,
}

pub(crate) trait Cancellable {
    fn cancel_key(&self) -> CancelKey;
}

/// Where a receive is, until the queue next changes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Position {
    Recent(usize),
    Hashed(usize),
}

#[derive(Debug)]
struct Hashed<T> {
    pattern: Pattern,
    serial: u64,
    receive: T,
}

#[derive(Debug)]
struct Index<T> {
    entries: Slab<Hashed<T>>,
    by_key: Chains<(Label, u64)>,
    by_context: Chains<CancelKey>,
    next_serial: u64,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self {
            entries: Slab::new(),
            by_key: Chains::default(),
            by_context: Chains::default(),
            next_serial: 0,
        }
    }
}

/// A receive starts in `recent`, and is hashed only if many messages would have to scan past it. So every hashed
/// receive is older than every recent one.
#[derive(Debug)]
pub(crate) struct Posted<T> {
    recent: Fifo<(Pattern, T)>,
    /// It lists the shapes among the hashed receives, and how many have each.
    shapes: Vec<(Shape, usize)>,
    /// Few queues ever need it, and a server has two for each of its connections.
    hashed: Option<Box<Index<T>>>,
    /// So many receives have been passed over since some were last hashed. It catches a few that are passed again and
    /// again.
    scanned: usize,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self { recent: Fifo::default(), shapes: Vec::new(), hashed: None, scanned: 0 }
    }
}

impl<T: Cancellable> Posted<T> {
    #[inline(always)]
    pub(crate) fn push(&mut self, pattern: Pattern, receive: T) {
        self.recent.push((pattern, receive));
    }

    /// Pushes only if that needs no allocation.
    #[inline(always)]
    pub(crate) fn push_if_room(&mut self, pattern: Pattern, receive: impl FnOnce() -> T) -> bool {
        self.recent.push_if_room(
            #[inline(always)]
            || (pattern, receive()),
        )
    }

    /// The fast path of [`Self::find`]: returns the receive that [`Self::pop_front`] removes, if that is the match.
    #[inline(always)]
    pub(crate) fn front_for(&mut self, label: Label) -> Option<&mut T> {
        let is_first = self.shapes.is_empty() || self.find_hashed(label).is_none();
        let (pattern, receive) = self.recent.get_mut(0)?;
        (is_first && pattern.matches(label)).then_some(receive)
    }

    #[inline(always)]
    pub(crate) fn pop_front(&mut self) -> Option<(Pattern, T)> {
        self.recent.pop()
    }

    /// Finds the oldest receive that matches.
    pub(crate) fn find(&mut self, label: Label) -> Option<Position> {
        self.find_hashed(label)
            .map(Position::Hashed)
            .or_else(|| self.scan(|pattern, _| pattern.matches(label)))
    }

    pub(crate) fn find_to_cancel(&mut self, context: CancelKey) -> Option<Position> {
        let hashed = self.hashed.as_ref().and_then(|hashed| hashed.by_context.first(&context));
        hashed.map(Position::Hashed).or_else(|| self.scan(|_, receive| receive.cancel_key() == context))
    }

    #[inline(never)]
    fn find_hashed(&self, label: Label) -> Option<usize> {
        let hashed = self.hashed.as_ref()?;
        let candidates = self
            .shapes
            .iter()
            .filter_map(|(shape, _)| hashed.by_key.first(&(shape.key(label), shape.ignore)));
        candidates.min_by_key(|&index| hashed.entries[index].serial)
    }

    fn hashed_count(&self) -> usize {
        self.hashed.as_ref().map_or(0, |hashed| hashed.entries.len())
    }

    fn hashed_entries(&self) -> impl Iterator<Item = (usize, &Hashed<T>)> {
        // The count ends the walk early in a slab that was once much fuller.
        self.hashed.iter().flat_map(|hashed| &hashed.entries).take(self.hashed_count())
    }

    fn scan(&mut self, wanted: impl Fn(&Pattern, &T) -> bool) -> Option<Position> {
        let found = self.recent.iter().position(|(pattern, receive)| wanted(pattern, receive));
        let passed = found.unwrap_or(self.recent.len());
        self.scanned += passed;
        if self.scanned <= 4 * SCAN_LIMIT {
            return found.map(Position::Recent);
        }
        self.scanned = 0;
        self.hash_oldest(passed);
        found.map(|_| Position::Recent(0))
    }

    fn hash_oldest(&mut self, count: usize) {
        let hashed = self.hashed.get_or_insert_default();
        for (pattern, receive) in std::iter::from_fn(|| self.recent.pop()).take(count) {
            match self.shapes.iter_mut().find(|(shape, _)| *shape == pattern.shape()) {
                Some((_, users)) => *users += 1,
                None => self.shapes.push((pattern.shape(), 1)),
            }
            let context = receive.cancel_key();
            let index = hashed.entries.insert(Hashed { pattern, serial: hashed.next_serial, receive });
            hashed.next_serial += 1;
            hashed.by_key.push((pattern.key(), pattern.ignore), index);
            hashed.by_context.push(context, index);
        }
    }

    pub(crate) fn get_mut(&mut self, position: Position) -> &mut T {
        match position {
            Position::Recent(position) => &mut self.recent.get_mut(position).expect("a position is valid").1,
            Position::Hashed(index) => {
                &mut self.hashed.as_mut().expect("a position is valid").entries[index].receive
            }
        }
    }

    pub(crate) fn remove(&mut self, position: Position) -> T {
        let index = match position {
            Position::Recent(position) => {
                return self.recent.remove(position).expect("a position is valid").1;
            }
            Position::Hashed(index) => index,
        };
        let hashed = self.hashed.as_mut().expect("a position is valid");
        let Hashed { pattern, receive, .. } = hashed.entries.remove(index);
        hashed.by_key.remove((pattern.key(), pattern.ignore), index);
        hashed.by_context.remove(receive.cancel_key(), index);
        self.shapes.retain_mut(|(shape, users)| {
            *users -= usize::from(*shape == pattern.shape());
            *users > 0
        });
        receive
    }

    /// Lists the receives in no particular order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Pattern, &T)> {
        let hashed = self.hashed_entries().map(|(_, entry)| (&entry.pattern, &entry.receive));
        hashed.chain(self.recent.iter().map(|(pattern, receive)| (pattern, receive)))
    }

    #[inline(always)]
    pub(crate) fn recent_count(&self) -> usize {
        self.recent.len()
    }

    pub(crate) fn count(&self) -> usize {
        self.hashed_count() + self.recent.len()
    }

    /// Lists at most `limit` receives, oldest first.
    pub(crate) fn oldest(&self, limit: usize) -> impl Iterator<Item = (&Pattern, &T)> {
        let mut hashed: Vec<_> = self.hashed_entries().map(|(_, entry)| entry).collect();
        if limit < hashed.len() {
            hashed.select_nth_unstable_by_key(limit, |entry| entry.serial);
            hashed.truncate(limit);
        }
        hashed.sort_unstable_by_key(|entry| entry.serial);
        let hashed = hashed.into_iter().map(|entry| (&entry.pattern, &entry.receive));
        hashed.chain(self.recent.iter().map(|(pattern, receive)| (pattern, receive))).take(limit)
    }

    /// Removes the receives whose pattern `is_chosen`, oldest first.
    pub(crate) fn extract(&mut self, is_chosen: impl Fn(&Pattern) -> bool) -> Vec<(Pattern, T)> {
        let hashed = self.hashed_entries().filter(|(_, entry)| is_chosen(&entry.pattern));
        let mut hashed: Vec<_> = hashed.map(|(index, entry)| (entry.serial, entry.pattern, index)).collect();
        hashed.sort_unstable_by_key(|(serial, ..)| *serial);
        let mut receives: Vec<_> = hashed
            .into_iter()
            .map(|(_, pattern, index)| (pattern, self.remove(Position::Hashed(index))))
            .collect();
        let mut recent = std::mem::take(&mut self.recent);
        while let Some((pattern, receive)) = recent.pop() {
            if is_chosen(&pattern) { receives.push((pattern, receive)) } else { self.push(pattern, receive) }
        }
        receives
    }
}
