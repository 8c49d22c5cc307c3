//! What requests say of themselves, ahead of their payload.

use crate::arithmetic::Arithmetic;
use crate::completion::Flags;
use crate::error::Fault;
use crate::sys::span::Span;
use crate::transport::frame::Violation;

use super::frame_kind::{DATA, TAGGED, bit_if};
use super::limits::ContextIndex;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageHeader {
    pub tag: u64,
    pub data: u64,
    /// Only [`Flags::TAGGED`] and [`Flags::DATA`] travel. A decoded header has the flags of the receive's completion.
    pub flags: Flags,
    pub context_index: ContextIndex,
}

/// A place in a peer's registered memory, as the application names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddress {
    pub key: u64,
    pub address: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RmaHeader {
    pub remote: RemoteAddress,
    pub len: u64,
    /// With this, the target's application gets a completion.
    pub data: Option<u64>,
    pub context_index: ContextIndex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicHeader {
    pub rma: RmaHeader,
    pub arithmetic: Arithmetic,
    pub fetches: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CollectiveHeader {
    pub group: u64,
    pub round: u64,
    /// Differs between members that have made different calls.
    pub signature: u64,
    /// With this, the payload is the text of a failure.
    pub fault: Option<Fault>,
}

/// The faults that a collective's message can carry, by their number less one. Any other travels as the first.
const COLLECTIVE_FAULTS: [Fault; 7] = [
    Fault::Corrupt,
    Fault::PeerDied,
    Fault::PeerClosed,
    Fault::PeerSilent,
    Fault::Unreachable,
    Fault::AccessDenied,
    Fault::Mismatch,
];

impl MessageHeader {
    #[inline(always)]
    pub(super) fn bits(self) -> u16 {
        bit_if(self.flags.contains(Flags::TAGGED), TAGGED) | bit_if(self.flags.contains(Flags::DATA), DATA)
    }

    #[inline(always)]
    pub(super) fn decode(kind: u16, words: Span<'_>, context_index: ContextIndex) -> Self {
        let class = if kind & TAGGED != 0 { Flags::TAGGED } else { Flags::MESSAGE };
        let data_flag = if kind & DATA != 0 { Flags::DATA } else { Flags::empty() };
        Self {
            tag: words.word(0),
            data: words.word(1),
            flags: class | Flags::RECEIVE | data_flag,
            context_index,
        }
    }
}

impl RmaHeader {
    #[inline(always)]
    pub(super) fn bits(self) -> u16 {
        bit_if(self.data.is_some(), DATA)
    }

    #[inline(always)]
    pub(super) fn words(self) -> [u64; 5] {
        [self.remote.key, self.remote.address, self.len, self.data.unwrap_or(0), self.context_index.into()]
    }

    #[inline(always)]
    pub(super) fn decode(kind: u16, words: Span<'_>, context_index: ContextIndex) -> Self {
        Self {
            remote: RemoteAddress { key: words.word(0), address: words.word(1) },
            len: words.word(2),
            data: (kind & DATA != 0).then(|| words.word(3)),
            context_index,
        }
    }
}

impl AtomicHeader {
    /// The length shares its word with the datatype, the operation and whether it fetches, a byte for each.
    #[inline(always)]
    pub(super) fn words(self) -> [u64; 5] {
        let Arithmetic { datatype, op } = self.arithmetic;
        let terms = datatype as u64 | (op as u64) << 8 | u64::from(self.fetches) << 16;
        RmaHeader { len: terms | self.rma.len << 32, ..self.rma }.words()
    }

    #[inline(always)]
    pub(super) fn decode(kind: u16, words: Span<'_>, context_index: ContextIndex) -> Result<Self, Violation> {
        let packed = RmaHeader::decode(kind, words, context_index);
        let [datatype, op, fetches, ..] = packed.len.to_le_bytes();
        let arithmetic =
            Arithmetic::new(datatype.into(), op.into()).ok_or(Violation(&"a malformed atomic"))?;
        Ok(Self { rma: RmaHeader { len: packed.len >> 32, ..packed }, arithmetic, fetches: fetches != 0 })
    }
}

impl CollectiveHeader {
    #[inline(always)]
    pub(super) fn words(self, len: u64) -> [u64; 5] {
        let number = |fault| COLLECTIVE_FAULTS.iter().position(|&known| known == fault).unwrap_or(0) + 1;
        [self.group, self.round, self.signature, self.fault.map_or(0, number) as u64, len]
    }

    #[inline(always)]
    pub(super) fn decode(words: Span<'_>) -> Self {
        let fault = |index: u64| *COLLECTIVE_FAULTS.get(index as usize).unwrap_or(&COLLECTIVE_FAULTS[0]);
        Self {
            group: words.word(0),
            round: words.word(1),
            signature: words.word(2),
            fault: words.word(3).checked_sub(1).map(fault),
        }
    }
}
