//! Frames as records in a byte stream: 32 bits of kind (15), word count (3) and length (14), then the header words
//! and the payload.
//!
//! The stream can be cut into datagrams anywhere, so small frames share one, and resends can follow a smaller MTU.

use crate::sys::span::Span;
use crate::transport::frame::{MAX_PAYLOAD, MAX_WORDS, RawFrame, Violation};

pub const PREFIX_LEN: usize = 4;
/// In the place of the number of words: a payload that may be handed over in pieces, as its datagrams come.
const DIVISIBLE: usize = 7;
pub const MAX_LEN: usize = (1 << 14) - 1;
const KIND: u16 = (1 << 15) - 1;

static_assertions::const_assert!(MAX_PAYLOAD <= MAX_LEN && MAX_WORDS < DIVISIBLE);

pub fn prefix(kind: u16, words: usize, len: usize, divisible: bool) -> [u8; PREFIX_LEN] {
    let shape = if divisible { DIVISIBLE } else { words } | len << 3;
    (u32::from(kind & KIND) | (shape as u32) << 15).to_le_bytes()
}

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

    /// The bytes that must be at hand together.
    fn whole(self) -> usize {
        PREFIX_LEN + if self.words == DIVISIBLE { 0 } else { 8 * self.words + self.len }
    }
}

#[derive(Debug, Default)]
pub struct Splitter {
    /// The start of a record that the last datagram cut.
    partial: Vec<u8>,
    /// The kind of the divisible payload under way, and how much of it is to come.
    flowing: (u16, u16),
}

impl Splitter {
    /// Takes the next bytes of the stream.
    #[inline]
    pub fn feed(
        &mut self,
        mut bytes: &[u8],
        deliver: &mut impl FnMut(RawFrame<'_>) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        while !bytes.is_empty() {
            let (kind, left) = self.flowing;
            let used;
            if left > 0 {
                used = bytes.len().min(left.into());
                self.flowing.1 -= used as u16;
                deliver(RawFrame { kind, words: Span::EMPTY, payload: bytes[..used].into() })?;
            } else if let Some(shape) =
                Shape::parse(bytes).filter(|shape| self.partial.is_empty() && shape.whole() <= bytes.len())
            {
                used = shape.whole();
                self.flowing = open(shape, &bytes[..used], deliver)?;
            } else {
                let wanted = Shape::parse(&self.partial).map_or(PREFIX_LEN, Shape::whole);
                used = bytes.len().min(wanted - self.partial.len());
                self.partial.extend_from_slice(&bytes[..used]);
                if let Some(shape) =
                    Shape::parse(&self.partial).filter(|shape| shape.whole() == self.partial.len())
                {
                    self.flowing = open(shape, &self.partial, deliver)?;
                    self.partial.clear();
                }
            }
            bytes = &bytes[used..];
        }
        Ok(())
    }

    pub fn trim(&mut self) {
        self.partial.shrink_to_fit();
    }

    pub fn memory(&self) -> usize {
        self.partial.capacity()
    }
}

/// Hands over a whole record, or returns the flow that a divisible one starts.
#[inline(always)]
fn open(
    shape: Shape,
    record: &[u8],
    deliver: &mut impl FnMut(RawFrame<'_>) -> Result<(), Violation>,
) -> Result<(u16, u16), Violation> {
    if shape.words == DIVISIBLE {
        return Ok((shape.kind, shape.len as u16));
    }
    let (words, payload) = record[PREFIX_LEN..].split_at(8 * shape.words);
    deliver(RawFrame { kind: shape.kind, words: words.into(), payload: payload.into() }).map(|()| (0, 0))
}
