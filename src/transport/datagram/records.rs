//! Frames as records in a byte stream: 32 bits of kind (15), word count (3) and length (14), then the header words
//! and the payload.
//!
//! The stream can be cut into datagrams anywhere, so small frames share one, and resends can follow a smaller MTU.

use crate::sys::span::Span;
use crate::transport::frame::{Fill, MAX_PAYLOAD, MAX_WORDS, Origin, RawFrame, Sink, Violation};
use crate::transport::stats::Tally;

use super::source::Source;

const PREFIX_LEN: usize = 4;
/// This number of words stands for [`Delivery::InPieces`]. The payload's length is then in 32 further bits.
const DIVISIBLE: usize = 7;
const KIND: u16 = (1 << 15) - 1;

const _: () = assert!(MAX_PAYLOAD < 1 << 14 && MAX_WORDS < DIVISIBLE);

/// How the receiver hands a record's payload over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Delivery {
    Whole,
    /// Each piece is handed over as its datagram comes. Such a record has no words.
    InPieces,
}

impl Delivery {
    #[inline(always)]
    pub(super) const fn prefix_len(self) -> usize {
        if matches!(self, Self::Whole) { PREFIX_LEN } else { 2 * PREFIX_LEN }
    }
}

/// Returns a record's prefix, in the first [`Delivery::prefix_len`] bytes.
#[inline(always)]
pub(super) fn prefix(kind: u16, words: usize, len: usize, delivery: Delivery) -> [u8; 2 * PREFIX_LEN] {
    let shape = if delivery == Delivery::InPieces {
        DIVISIBLE as u64 | (len as u64) << 17
    } else {
        (words | len << 3) as u64
    };
    (u64::from(kind & KIND) | shape << 15).to_le_bytes()
}

/// The first 32 bits of a record, decoded.
#[derive(Clone, Copy)]
struct Shape {
    kind: u16,
    words: usize,
    len: usize,
}

impl Shape {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let bits = u32::from_le_bytes(*bytes.first_chunk()?);
        Some(Self { kind: bits as u16 & KIND, words: (bits >> 15) as usize & 7, len: (bits >> 18) as usize })
    }

    /// Returns how many bytes must be at hand together.
    fn whole(self) -> usize {
        PREFIX_LEN + if self.words == DIVISIBLE { PREFIX_LEN } else { 8 * self.words + self.len }
    }
}

/// What is still to come of a payload that is handed over in pieces.
#[derive(Clone, Copy, Debug, Default)]
struct Remainder {
    kind: u16,
    len: u32,
}

/// Where the frames of one session go.
pub(super) struct Recipient<'a, S> {
    pub sink: &'a mut S,
    pub origin: Origin<'a>,
    pub received: &'a mut Tally,
}

impl<S: Sink> Recipient<'_, S> {
    #[inline(always)]
    fn frame(&mut self, frame: RawFrame<'_>) -> Result<(), Violation> {
        self.received.count(frame.kind, frame.payload.len());
        self.sink.frame(self.origin, frame)
    }

    fn place(&mut self, kind: u16, fill: Fill<'_>) -> Result<Option<usize>, Violation> {
        Ok(self.sink.place(self.origin, kind, fill)?.inspect(|&len| self.received.count(kind, len)))
    }
}

/// Turns the bytes of a stream back into frames, copying only a record that lies across two datagrams.
#[derive(Debug, Default)]
pub(super) struct Splitter {
    /// The start of a record that the last datagram cut.
    partial: Vec<u8>,
    remainder: Remainder,
}

impl Splitter {
    /// Takes the next bytes of the stream.
    #[inline]
    pub(super) fn feed(
        &mut self,
        mut bytes: &[u8],
        to: &mut Recipient<'_, impl Sink>,
    ) -> Result<(), Violation> {
        while !bytes.is_empty() {
            bytes = &bytes[self.take_some(bytes, to)?..];
        }
        Ok(())
    }

    /// Takes what `source` has of them. A long payload goes from there straight to its place, in one step.
    pub(super) fn feed_from(
        &mut self,
        source: &mut impl Source,
        to: &mut Recipient<'_, impl Sink>,
    ) -> Result<(), Violation> {
        while source.left() > 0 {
            let Remainder { kind, len: left } = self.remainder;
            if left > 0
                && let Some(len) = to.place(kind, &mut |room| source.fill(room.take(left as usize)))?
            {
                self.remainder.len -= len as u32;
                if len == 0 {
                    break;
                }
            } else if let bytes @ [_, ..] = source.peek() {
                let used = self.take_some(bytes, to)?;
                source.consume(used);
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Takes one record, or part of one, and returns its length.
    #[inline(always)]
    fn take_some(&mut self, bytes: &[u8], to: &mut Recipient<'_, impl Sink>) -> Result<usize, Violation> {
        let Remainder { kind, len: left } = self.remainder;
        let used;
        if left > 0 {
            used = bytes.len().min(left as usize);
            self.remainder.len -= used as u32;
            to.frame(RawFrame { kind, words: Span::EMPTY, payload: bytes[..used].into() })?;
        } else if let Some(shape) =
            Shape::parse(bytes).filter(|shape| self.partial.is_empty() && shape.whole() <= bytes.len())
        {
            used = shape.whole();
            self.remainder = begin_record(shape, &bytes[..used], to)?;
        } else {
            let wanted = Shape::parse(&self.partial).map_or(PREFIX_LEN, Shape::whole);
            used = bytes.len().min(wanted - self.partial.len());
            self.partial.extend_from_slice(&bytes[..used]);
            if let Some(shape) =
                Shape::parse(&self.partial).filter(|shape| shape.whole() == self.partial.len())
            {
                self.remainder = begin_record(shape, &self.partial, to)?;
                self.partial.clear();
            }
        }
        Ok(used)
    }

    pub(super) fn trim(&mut self) {
        self.partial.shrink_to_fit();
    }

    pub(super) fn memory(&self) -> usize {
        self.partial.capacity()
    }
}

/// Hands over a whole record, or returns what is to come of one that is handed over in pieces.
#[inline(always)]
fn begin_record(
    shape: Shape,
    record: &[u8],
    to: &mut Recipient<'_, impl Sink>,
) -> Result<Remainder, Violation> {
    if shape.words == DIVISIBLE {
        let len = record.last_chunk().copied().map_or(0, u32::from_le_bytes);
        return Ok(Remainder { kind: shape.kind, len });
    }
    let (words, payload) = record[PREFIX_LEN..].split_at(8 * shape.words);
    to.frame(RawFrame { kind: shape.kind, words: words.into(), payload: payload.into() })?;
    Ok(Remainder::default())
}
