//! Frames as records in a byte stream: 32 bits of kind (15), word count (3) and length (14), then the header words
//! and the payload.
//!
//! The stream can be cut into datagrams anywhere, so small frames share one, and resends can follow a smaller MTU.

use crate::sys::span::Span;
use crate::transport::frame::{MAX_PAYLOAD, MAX_WORDS, RawFrame, Violation};

pub(super) const PREFIX_LEN: usize = 4;
/// This number of words stands for [`Delivery::InPieces`].
const DIVISIBLE: usize = 7;
pub(super) const MAX_LEN: usize = (1 << 14) - 1;
const KIND: u16 = (1 << 15) - 1;

const _: () = assert!(MAX_PAYLOAD <= MAX_LEN && MAX_WORDS < DIVISIBLE);

/// How the receiver hands a record's payload over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Delivery {
    Whole,
    /// Each piece is handed over as its datagram comes. Such a record has no words.
    InPieces,
}

pub(super) fn prefix(kind: u16, words: usize, len: usize, delivery: Delivery) -> [u8; PREFIX_LEN] {
    let shape = if delivery == Delivery::InPieces { DIVISIBLE } else { words } | len << 3;
    (u32::from(kind & KIND) | (shape as u32) << 15).to_le_bytes()
}

/// A record's prefix, decoded.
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
        PREFIX_LEN + if self.words == DIVISIBLE { 0 } else { 8 * self.words + self.len }
    }
}

/// What is still to come of a payload that is handed over in pieces.
#[derive(Clone, Copy, Debug, Default)]
struct Remainder {
    kind: u16,
    len: u16,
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
        deliver: &mut impl FnMut(RawFrame<'_>) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        while !bytes.is_empty() {
            let Remainder { kind, len: left } = self.remainder;
            let used;
            if left > 0 {
                used = bytes.len().min(left.into());
                self.remainder.len -= used as u16;
                deliver(RawFrame { kind, words: Span::EMPTY, payload: bytes[..used].into() })?;
            } else if let Some(shape) =
                Shape::parse(bytes).filter(|shape| self.partial.is_empty() && shape.whole() <= bytes.len())
            {
                used = shape.whole();
                self.remainder = begin_record(shape, &bytes[..used], deliver)?;
            } else {
                let wanted = Shape::parse(&self.partial).map_or(PREFIX_LEN, Shape::whole);
                used = bytes.len().min(wanted - self.partial.len());
                self.partial.extend_from_slice(&bytes[..used]);
                if let Some(shape) =
                    Shape::parse(&self.partial).filter(|shape| shape.whole() == self.partial.len())
                {
                    self.remainder = begin_record(shape, &self.partial, deliver)?;
                    self.partial.clear();
                }
            }
            bytes = &bytes[used..];
        }
        Ok(())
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
    deliver: &mut impl FnMut(RawFrame<'_>) -> Result<(), Violation>,
) -> Result<Remainder, Violation> {
    if shape.words == DIVISIBLE {
        return Ok(Remainder { kind: shape.kind, len: shape.len as u16 });
    }
    let (words, payload) = record[PREFIX_LEN..].split_at(8 * shape.words);
    deliver(RawFrame { kind: shape.kind, words: words.into(), payload: payload.into() })?;
    Ok(Remainder::default())
}
