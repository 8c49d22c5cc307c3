//! The bytes of a stream that the peer has not acknowledged: the resend copy.

use std::sync::Arc;

use crate::sys::span::{Span, SpanMut};
use crate::sys::verbs::{Arena, Bytes};

const SMALLEST: usize = 512;

/// A ring that grows on demand.
#[derive(Debug)]
pub(super) struct Backlog {
    bytes: Bytes,
    /// The position that lies at index 0, modulo the capacity.
    origin: u64,
    pub start: u64,
    pub end: u64,
}

impl Backlog {
    pub(super) fn new(first: u64) -> Self {
        Self { bytes: Bytes::on_heap(0), origin: first, start: first, end: first }
    }

    pub(super) fn len(&self) -> usize {
        (self.end - self.start) as usize
    }

    fn index(&self, position: u64) -> usize {
        (position - self.origin) as usize & self.bytes.len().wrapping_sub(1)
    }

    /// Makes room for `more` bytes, in `arena` if they are more than a few.
    #[inline]
    pub(super) fn reserve(&mut self, more: usize, arena: Option<&Arc<Arena>>) {
        if self.len() + more > self.bytes.len() {
            self.grow(more, arena);
        } else if self.start == self.end {
            // Starting over reuses the lines that are in the cache.
            self.origin = self.start;
        }
    }

    #[cold]
    fn grow(&mut self, more: usize, arena: Option<&Arc<Arena>>) {
        let capacity = (self.len() + more).next_power_of_two().max(SMALLEST);
        let in_arena = arena.filter(|_| capacity > SMALLEST).and_then(|arena| arena.allocate(capacity));
        let mut grown = in_arena.unwrap_or_else(|| Bytes::on_heap(capacity));
        let mut copied = 0;
        while copied < self.len() {
            let run = self.run(self.start + copied as u64, usize::MAX);
            grown[copied..][..run.len()].copy_from_slice(run);
            copied += run.len();
        }
        self.bytes = grown;
        self.origin = self.start;
    }

    /// The room must have been reserved.
    #[inline(always)]
    pub(super) fn append(&mut self, source: Span<'_>) {
        let index = self.index(self.end);
        let before_edge = SpanMut::from(&mut self.bytes[index..]).fill(source);
        if before_edge < source.len() {
            SpanMut::from(&mut *self.bytes).fill(source.skip(before_edge));
        }
        self.end += source.len() as u64;
    }

    /// Returns up to `most` bytes from `position`, ending early at the ring's edge.
    #[inline]
    pub(super) fn run(&self, position: u64, most: usize) -> &[u8] {
        let rest = &self.bytes[self.index(position)..];
        &rest[..rest.len().min(most).min((self.end - position) as usize)]
    }

    pub(super) fn trim(&mut self) {
        if self.start == self.end {
            *self = Self::new(self.start);
        }
    }

    pub(super) fn memory(&self) -> usize {
        self.bytes.len()
    }
}
