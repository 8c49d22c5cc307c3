//! Messages that wait for a receive.

use slab::Slab;

use super::chains::Chains;
use super::pattern::{Label, Pattern, SCAN_LIMIT, Shape};

const NONE: u32 = u32::MAX;
/// Every index costs each message an insertion and a removal.
const MAX_INDEXES: usize = 8;
/// So many scans of the whole queue cost as much as building an index.
const SCANS_PER_BUILD: usize = 16;

/// A queue with room for more than this gives its memory back when it is mostly empty.
const KEPT_CAPACITY: usize = 1 << 17;

#[derive(Debug)]
struct Node<T> {
    label: Label,
    previous: u32,
    next: u32,
    message: T,
}

/// A list in order of arrival. It gains an index for a shape when a receive of that shape first has to scan far, and
/// loses them all when it empties.
#[derive(Debug)]
pub(crate) struct Unexpected<T> {
    first: u32,
    last: u32,
    nodes: Slab<Node<T>>,
    /// The oldest index is the first to make room for another.
    indexes: Vec<(Shape, Chains<Label>)>,
    /// So many nodes have been scanned for want of room for another index.
    scanned: usize,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { first: NONE, last: NONE, nodes: Slab::new(), indexes: Vec::new(), scanned: 0 }
    }
}

impl<T> Unexpected<T> {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.first == NONE
    }

    pub(crate) fn push(&mut self, label: Label, message: T) {
        let position = self.nodes.insert(Node { label, previous: self.last, next: NONE, message });
        let this = u32::try_from(position).expect("memory runs out before 2^32 entries");
        *self.nodes.get_mut(self.last as usize).map_or(&mut self.first, |last| &mut last.next) = this;
        self.last = this;
        for (shape, chains) in &mut self.indexes {
            chains.push(shape.key(label), position);
        }
    }

    fn in_order(&self) -> impl Iterator<Item = (usize, &Node<T>)> {
        let node = |position: u32| Some((position as usize, self.nodes.get(position as usize)?));
        std::iter::successors(node(self.first), move |(_, current)| node(current.next))
    }

    /// Returns the position of the oldest message that matches.
    pub(crate) fn find(&mut self, pattern: &Pattern) -> Option<usize> {
        let shape = pattern.shape();
        if let Some((_, chains)) = self.indexes.iter().find(|(indexed, _)| *indexed == shape) {
            return chains.first(&pattern.key());
        }
        let found = self.in_order().enumerate().find(|(_, (_, node))| pattern.matches(node.label));
        let (passed, found) =
            found.map_or((self.nodes.len(), None), |(passed, (position, _))| (passed, Some(position)));
        if passed > SCAN_LIMIT {
            self.scanned += passed;
            if self.indexes.len() < MAX_INDEXES || self.scanned > SCANS_PER_BUILD * self.nodes.len() {
                self.build_index(shape);
            }
        }
        found
    }

    fn build_index(&mut self, shape: Shape) {
        let mut chains = Chains::default();
        for (position, node) in self.in_order() {
            chains.push(shape.key(node.label), position);
        }
        if self.indexes.len() == MAX_INDEXES {
            self.indexes.remove(0);
        }
        self.indexes.push((shape, chains));
        self.scanned = 0;
    }

    pub(crate) fn get(&self, position: usize) -> &T {
        &self.nodes[position].message
    }

    /// The positions of the other messages may change.
    pub(crate) fn remove(&mut self, position: usize) -> T {
        let Node { label, previous, next, message } = self.nodes.remove(position);
        *self.nodes.get_mut(previous as usize).map_or(&mut self.first, |node| &mut node.next) = next;
        *self.nodes.get_mut(next as usize).map_or(&mut self.last, |node| &mut node.previous) = previous;
        if self.is_empty() {
            self.indexes.clear();
        }
        for (shape, chains) in &mut self.indexes {
            chains.remove(shape.key(label), position);
        }
        if self.nodes.capacity() > KEPT_CAPACITY && self.nodes.len() < self.nodes.capacity() / 64 {
            self.shrink();
        }
        message
    }

    #[cold]
    fn shrink(&mut self) {
        let Self { first: mut position, mut nodes, .. } = std::mem::take(self);
        while let Some(node) = nodes.try_remove(position as usize) {
            position = node.next;
            self.push(node.label, node.message);
        }
    }

    /// Returns the messages in no particular order.
    pub(crate) fn into_messages(self) -> impl Iterator<Item = T> {
        self.nodes.into_iter().map(|(_, node)| node.message)
    }

    pub(crate) fn count(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn oldest_first(&self) -> impl Iterator<Item = &T> {
        self.in_order().map(|(_, node)| &node.message)
    }

    /// Lists the messages in no particular order.
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let count = self.nodes.len();
        self.nodes.iter_mut().take(count).map(|(_, node)| &mut node.message)
    }
}
