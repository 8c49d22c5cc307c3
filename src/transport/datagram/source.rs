//! Long stretches of a stream that are taken in one go, rather than datagram by datagram.

use zerocopy::FromBytes;

use crate::sys::span::SpanMut;

use super::packet::{HEADER_LEN, Header, Position, URGENT};

/// Consecutive bytes of a stream, which need not lie together or have all arrived.
pub trait Source {
    /// Returns how many have yet to be taken.
    fn left(&self) -> usize;
    /// Returns some of the next, or none if there are no more for now.
    fn peek(&mut self) -> &[u8];
    /// Passes over so many of those.
    fn consume(&mut self, len: usize);

    /// Moves as many into `room` as it has or as fit, and returns how many.
    #[inline]
    fn fill(&mut self, mut room: SpanMut<'_>) -> usize {
        let mut filled = 0;
        while let len @ 1.. = room.reborrow().skip(filled).fill(self.peek().into()) {
            self.consume(len);
            filled += len;
        }
        filled
    }
}

/// The bodies of datagrams that the kernel has joined to an earlier one, and whose headers say nothing new.
pub(super) struct Successors<'a> {
    /// This is the last one's header, with the first one's position.
    pub header: Header,
    /// What is left of one body, and the datagrams after it. All but the last have the length `stride`.
    body: &'a [u8],
    datagrams: &'a [u8],
    stride: usize,
    left: usize,
}

impl<'a> Successors<'a> {
    /// Finds those that follow the datagram `first` in `rest`. Returns what comes after them too.
    #[inline]
    pub(super) fn of(first: &[u8], rest: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (model, body) = Header::ref_from_prefix(first).ok()?;
        if !model.is_plain_data() || body.is_empty() {
            return None;
        }
        let start = model.position.first() + body.len() as u64;
        let (mut last, mut taken, mut left) = (model, 0, 0);
        for datagram in rest.chunks(first.len()) {
            let Ok((header, body)) = Header::ref_from_prefix(datagram) else { break };
            if header.flags & !URGENT != last.flags
                || header.position != Position::of(start + left as u64)
                || header.serial.get() != last.serial.get().wrapping_add(1)
                || usize::from(header.len.get()) != datagram.len()
                || !header.has_same_news(model)
            {
                break;
            }
            (last, taken, left) = (header, taken + datagram.len(), left + body.len());
        }
        let (datagrams, rest) = rest.split_at(taken);
        let header = Header { position: Position::of(start), ..*last };
        (left > 0).then_some((Self { header, body: &[], datagrams, stride: first.len(), left }, rest))
    }
}

impl Source for Successors<'_> {
    #[inline]
    fn left(&self) -> usize {
        self.left
    }

    #[inline]
    fn peek(&mut self) -> &[u8] {
        if self.body.is_empty() && self.left > 0 {
            let (next, rest) = self.datagrams.split_at(self.stride.min(self.datagrams.len()));
            (self.body, self.datagrams) = (&next[HEADER_LEN..], rest);
        }
        self.body
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        self.body = &self.body[len..];
        self.left -= len;
    }
}
