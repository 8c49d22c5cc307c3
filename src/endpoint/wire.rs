//! The frames that endpoints exchange. A frame's kind is an opcode with [`TAGGED`] and [`DATA`] bits.
//!
//! *Requests* leave in the order in which they were posted, and one with a payload is followed by `MORE` frames until
//! that is complete. `PULL`, `WRITE` and `READ` are *answered*, in the order in which they were sent, so an answer needs
//! no identifier.

use crate::completion::Flags;
use crate::error::Fault;
use crate::transport::frame::{AWAITED, COUNTED, FOLLOWED};

pub const AWAITS_DELIVERY: Flags = Flags::TRANSMIT_COMPLETE.union(Flags::DELIVERY_COMPLETE);

pub const OPCODE: u16 = 0xf | COUNTED;
pub const TAGGED: u16 = 1 << 4;
pub const DATA: u16 = 1 << 5;

/// A whole message. Words: tag, data.
pub const SHORT: u16 = COUNTED;
/// The start of a message. Words: tag, data, length.
pub const LONG: u16 = 1 | COUNTED;
/// A message whose payload stays with the sender until it is pulled. Words: tag, data, length, offer.
pub const OFFER: u16 = 2 | COUNTED;
/// Words: key, address, length, data.
pub const WRITE: u16 = 3 | COUNTED;
/// Words: key, address, length.
pub const READ: u16 = 4 | COUNTED;
/// The next part of a `LONG`, a `WRITE` or a `COLLECTIVE`.
pub const MORE: u16 = 5;
/// The rest of a `LONG` or a `WRITE` will not come, because the sender is closing.
pub const ABANDON: u16 = 6;
/// An offer has been matched. Words: offer, length wanted.
pub const PULL: u16 = 7;
/// Asks for offers instead of payloads, or for a pause, or takes that back. Words: a [`super::limits::Throttle`].
pub const THROTTLE: u16 = 8;
/// The next part of the answer to a `PULL` or a `READ`; a single empty one if that asked for nothing.
pub const PART: u16 = 9;
/// Answers `WRITE`s. Words: how many.
pub const DONE: u16 = 10;
/// Ends any answer. Words: a [`Refusal`].
pub const REFUSED: u16 = 11;
/// A step of a transfer by RDMA, which the high bits name. It is counted if it starts an RMA operation.
pub const DIRECT: u16 = 12;
pub const DIRECT_REQUEST: u16 = DIRECT | COUNTED;
/// Answered as a `WRITE`, or as a `READ` if it fetches. Words: key, address, terms, data.
pub const ATOMIC: u16 = 13 | COUNTED;
/// The start of a message between members of a group. Words: its heading, and the length.
pub const COLLECTIVE: u16 = 14 | COUNTED;

/// The high bits of a request's kind name the receive context of a scalable endpoint.
pub const CONTEXT_SHIFT: u32 = 10;
pub const CONTEXTS: usize = 32;
pub const CONTEXT_INDEX: u16 = (CONTEXTS as u16 - 1) << CONTEXT_SHIFT;

#[inline(always)]
pub fn context_index(kind: u16) -> u8 {
    ((kind & CONTEXT_INDEX) >> CONTEXT_SHIFT) as u8
}

#[inline(always)]
pub fn kind(opcode: u16, flags: Flags) -> u16 {
    let bit = |flag, bit| if flags.intersects(flag) { bit } else { 0 };
    opcode
        | bit(Flags::TAGGED, TAGGED)
        | bit(Flags::DATA, DATA)
        | bit(AWAITS_DELIVERY, AWAITED)
        | bit(Flags::MORE, FOLLOWED)
}

/// The flags that a message of this kind gives its receive's completion.
#[inline(always)]
pub fn message_flags(kind: u16) -> Flags {
    let class = if kind & TAGGED != 0 { Flags::TAGGED } else { Flags::MESSAGE };
    class | Flags::RECEIVE | if kind & DATA != 0 { Flags::DATA } else { Flags::empty() }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    UnknownKey,
    Forbidden,
    OutOfBounds,
    Closing,
}

impl Refusal {
    pub fn from_word(word: u64) -> Option<Self> {
        [Self::UnknownKey, Self::Forbidden, Self::OutOfBounds, Self::Closing].get(word as usize).copied()
    }

    /// The fault, and a cause that continues a sentence which starts with the peer.
    pub fn explain(self) -> (Fault, &'static str) {
        match self {
            Self::UnknownKey => (Fault::UnknownKey, "has no memory region with that key"),
            Self::Forbidden => {
                (Fault::AccessDenied, "did not register that memory region for this kind of access")
            }
            Self::OutOfBounds => {
                (Fault::AccessDenied, "refused an access outside the bounds of its memory region")
            }
            Self::Closing => (Fault::PeerClosed, "closed its endpoint during the transfer"),
        }
    }
}
