//! The frames that endpoints exchange, and their one encoding. `docs/protocol.md` specifies them.

use num_enum::TryFromPrimitive;

use crate::completion::Flags;
use crate::error::Fault;
use crate::sys::span::Span;
use crate::transport::frame::{AWAITED, COUNTED, FOLLOWED, Violation};

use super::bulk::frame::BulkFrame;
use super::connection::frame::{ConnectionFrame, Step, Ticket};
use super::frame_kind::{
    DATA, FAR_CONTEXT, IN_PARTS, MALFORMED, OPCODE, SELECTOR, bit_if, context_of, selecting, selector_of,
    send_for_context,
};
use super::headers::{AtomicHeader, CollectiveHeader, MessageHeader, RmaHeader};
use super::limits::{ContextIndex, Throttle};

/// An RTS has this bit in its length if it is an offer. A word of its own would push the first key out of a ring's slot.
const OFFER: u64 = 1 << 63;

/// A frame without its payload.
///
/// *Requests* leave in the order of posting, and one with a long payload is followed by [`Self::Continuation`] frames
/// until that is complete. *Responses* come in the order of the CTS, read, write and atomic frames that they answer, so
/// they need no identifier. *Control* frames may come between any two others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A request that holds a whole message.
    Eager(MessageHeader),
    /// A request that holds the start of a message of `len` bytes.
    EagerFirst {
        header: MessageHeader,
        len: u64,
    },
    /// A request to send a message, whose payload stays with the sender until the CTS.
    Rts {
        header: MessageHeader,
        len: u64,
        id: u64,
        /// The receiver may read the message by the bulk layer instead. The frame's payload lists the first chunks.
        is_offer: bool,
    },
    Write(RmaHeader),
    Read(RmaHeader),
    /// A request that holds the operands, and then the values to compare.
    Atomic(AtomicHeader),
    /// A request that holds the start of a message between the members of a group.
    Collective {
        header: CollectiveHeader,
        len: u64,
    },
    /// A request that holds a whole active message.
    Active {
        handler: u8,
    },
    /// A request that holds the start of an active message of `len` bytes.
    ActiveFirst {
        handler: u8,
        len: u64,
    },
    /// The next part of the request under way.
    Continuation,
    /// Says that the rest of the request under way will not come, and why.
    Abort(Refusal),
    /// A control frame which says that an RTS has been matched, and how much of its payload has room.
    Cts {
        id: u64,
        len: u64,
    },
    /// A control frame that replaces the last throttle.
    Throttle(Throttle),
    /// A control frame of a connection. A Shutdown may also leave in order with the requests.
    Connection(ConnectionFrame),
    /// A control frame of a bulk transfer.
    Bulk(BulkFrame),
    /// The next part of the response to a CTS, a read or a fetching atomic. It is empty if that asked for nothing.
    Data,
    /// The response to so many writes and other atomics.
    Ack {
        count: u64,
    },
    /// Ends the next response, which may have begun.
    Nak(Refusal),
}

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromPrimitive)]
#[repr(u64)]
pub enum Refusal {
    UnknownKey,
    Forbidden,
    OutOfBounds,
    Closing,
    DeviceFailed,
}

/// What the transport is told about a frame, so that it can batch and acknowledge well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hints(u16);

impl Hints {
    pub const NONE: Self = Self(0);
    /// Another frame follows at once.
    pub const FOLLOWED: Self = Self(FOLLOWED);

    /// Returns the hints for a frame of an operation with these flags.
    #[inline(always)]
    pub fn of(flags: Flags) -> Self {
        Self(bit_if(flags.awaits_delivery(), AWAITED) | bit_if(flags.contains(Flags::MORE), FOLLOWED))
    }

    /// Returns the hints for a request that gets a response. That proves delivery, and would only wait behind a prompt
    /// acknowledgement.
    #[inline(always)]
    pub fn of_answered(flags: Flags) -> Self {
        Self::of(flags & Flags::MORE)
    }
}

#[derive(Clone, Copy, TryFromPrimitive)]
#[repr(u16)]
enum Opcode {
    Eager,
    EagerFirst,
    Rts,
    Write,
    Read,
    Continuation,
    Abort,
    Cts,
    Throttle,
    Data,
    Ack,
    Nak,
    Bulk,
    Atomic,
    Collective,
    Active,
}

impl Frame {
    /// Calls `send` with the kind and the words. Where the variant is known, this compiles to that one call.
    #[inline(always)]
    pub fn encode<R>(self, hints: Hints, send: impl FnOnce(u16, &[u64]) -> R) -> R {
        let plain = |opcode: Opcode| opcode as u16 | hints.0;
        // The statistics count one message for each request.
        let request = |opcode: Opcode| plain(opcode) | COUNTED;
        match self {
            Self::Eager(header) => {
                let words = [header.tag, header.data, header.context_index.into()];
                send_for_context(request(Opcode::Eager) | header.bits(), words, send)
            }
            Self::EagerFirst { header, len } => {
                let words = [header.tag, header.data, len, header.context_index.into()];
                send_for_context(request(Opcode::EagerFirst) | header.bits(), words, send)
            }
            Self::Rts { header, len, id, is_offer } => {
                let len = if is_offer { len | OFFER } else { len };
                let words = [header.tag, header.data, len, id, header.context_index.into()];
                send_for_context(request(Opcode::Rts) | header.bits(), words, send)
            }
            Self::Write(header) => {
                send_for_context(request(Opcode::Write) | header.bits(), header.words(), send)
            }
            Self::Read(header) => {
                let [key, address, len, _, context] = header.words();
                send_for_context(request(Opcode::Read), [key, address, len, context], send)
            }
            Self::Atomic(header) => {
                send_for_context(request(Opcode::Atomic) | header.rma.bits(), header.words(), send)
            }
            Self::Collective { header, len } => send(request(Opcode::Collective), &header.words(len)),
            Self::Active { handler } => send(request(Opcode::Active) | selecting(handler), &[]),
            Self::ActiveFirst { handler, len } => {
                send(request(Opcode::Active) | IN_PARTS | selecting(handler), &[len])
            }
            Self::Continuation => send(plain(Opcode::Continuation), &[]),
            Self::Abort(refusal) => send(plain(Opcode::Abort), &[refusal as u64]),
            Self::Cts { id, len } => send(plain(Opcode::Cts), &[id, len]),
            Self::Throttle(throttle) => send(plain(Opcode::Throttle), &[throttle as u64]),
            Self::Connection(ConnectionFrame { step, to, from }) => {
                // These three carry the application's private data.
                let is_message = matches!(step, Step::Request | Step::Accept | Step::Reject);
                let kind = plain(Opcode::Throttle) | selecting(step as u8) | bit_if(is_message, COUNTED);
                send(kind, &[to.0, from.0])
            }
            Self::Bulk(frame) => frame.encode(plain(Opcode::Bulk), send),
            Self::Data => send(plain(Opcode::Data), &[]),
            Self::Ack { count } => send(plain(Opcode::Ack), &[count]),
            Self::Nak(refusal) => send(plain(Opcode::Nak), &[refusal as u64]),
        }
    }

    /// Reads each word once, since the peer may still be able to change it. A word that is missing counts as 0.
    #[inline(always)]
    pub fn decode(kind: u16, words: Span<'_>) -> Result<Self, Violation> {
        let word = |index| words.word(index);
        let context = |last| context_of(kind, words, last);
        Ok(match Opcode::try_from(kind & OPCODE).map_err(|_| MALFORMED)? {
            Opcode::Eager => Self::Eager(MessageHeader::decode(kind, words, context(2))),
            Opcode::EagerFirst => {
                Self::EagerFirst { header: MessageHeader::decode(kind, words, context(3)), len: word(2) }
            }
            Opcode::Rts => {
                let (header, len) = (MessageHeader::decode(kind, words, context(4)), word(2));
                Self::Rts { header, len: len & !OFFER, id: word(3), is_offer: len & OFFER != 0 }
            }
            Opcode::Write => Self::Write(RmaHeader::decode(kind, words, context(4))),
            Opcode::Read => Self::Read(RmaHeader::decode(kind & !DATA, words, context(3))),
            Opcode::Atomic => Self::Atomic(AtomicHeader::decode(kind, words, context(4))?),
            Opcode::Collective => Self::Collective { header: CollectiveHeader::decode(words), len: word(4) },
            Opcode::Active if kind & IN_PARTS != 0 => {
                Self::ActiveFirst { handler: selector_of(kind), len: word(0) }
            }
            Opcode::Active => Self::Active { handler: selector_of(kind) },
            Opcode::Continuation => Self::Continuation,
            Opcode::Abort => Self::Abort(Refusal::try_from(word(0)).map_err(|_| MALFORMED)?),
            Opcode::Cts => Self::Cts { id: word(0), len: word(1) },
            Opcode::Throttle if kind & SELECTOR != 0 => {
                let step = Step::try_from(selector_of(kind)).map_err(|_| MALFORMED)?;
                Self::Connection(ConnectionFrame { step, to: Ticket(word(0)), from: Ticket(word(1)) })
            }
            Opcode::Throttle => {
                let level = u8::try_from(word(0)).ok().and_then(|level| Throttle::try_from(level).ok());
                Self::Throttle(level.ok_or(MALFORMED)?)
            }
            Opcode::Bulk => Self::Bulk(BulkFrame::decode(kind, words)?),
            Opcode::Data => Self::Data,
            Opcode::Ack => Self::Ack { count: word(0) },
            Opcode::Nak => Self::Nak(Refusal::try_from(word(0)).map_err(|_| MALFORMED)?),
        })
    }

    /// Decodes the fast path's frame with one test: a [`Self::Eager`] for the first receive context.
    #[inline(always)]
    pub fn decode_plain_eager(kind: u16, words: Span<'_>) -> Option<MessageHeader> {
        (kind & (OPCODE | SELECTOR) == Opcode::Eager as u16).then(|| MessageHeader::decode(kind, words, 0))
    }

    /// Does the same for a context that is in the last word, as a connection is.
    #[inline(always)]
    pub fn decode_far_eager(kind: u16, words: Span<'_>) -> Option<MessageHeader> {
        (kind & (OPCODE | SELECTOR) == Opcode::Eager as u16 | selecting(FAR_CONTEXT))
            .then(|| MessageHeader::decode(kind, words, words.word(2) as ContextIndex))
    }

    /// Returns the context that a request is for. Collectives and active messages are all for the first.
    #[inline(always)]
    pub fn context_index(&self) -> Option<ContextIndex> {
        match self {
            Self::Eager(header) | Self::EagerFirst { header, .. } | Self::Rts { header, .. } => {
                Some(header.context_index)
            }
            Self::Write(header)
            | Self::Read(header)
            | Self::Atomic(AtomicHeader { rma: header, .. })
            | Self::Bulk(BulkFrame::Rma { header, .. }) => Some(header.context_index),
            Self::Collective { .. } | Self::Active { .. } | Self::ActiveFirst { .. } => Some(0),
            _ => None,
        }
    }

    /// Decodes a [`Self::Active`] with one test, and returns its handler.
    #[inline(always)]
    pub fn decode_active(kind: u16) -> Option<u8> {
        (kind & (OPCODE | IN_PARTS) == Opcode::Active as u16).then(|| selector_of(kind))
    }
}

impl Refusal {
    pub fn fault(self) -> Fault {
        match self {
            Self::UnknownKey => Fault::UnknownKey,
            Self::Forbidden | Self::OutOfBounds => Fault::AccessDenied,
            Self::Closing => Fault::PeerClosed,
            Self::DeviceFailed => Fault::Device,
        }
    }

    /// Continues a sentence that starts with the peer.
    pub fn cause(self) -> &'static str {
        match self {
            Self::UnknownKey => "has no memory region with that key",
            Self::Forbidden => "did not register that memory region for this kind of access",
            Self::OutOfBounds => "refused an access outside the bounds of its memory region",
            Self::Closing => "closed its endpoint during the transfer",
            Self::DeviceFailed => "could not copy its device memory",
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    /// Every kind, with words that differ from each other and with the small ones that enums need.
    #[test]
    fn whatever_decodes_is_encoded_to_the_same_frame() {
        let mut variants = hashbrown::HashSet::new();
        for kind in 0..1 << 15 {
            for words in [[11, 1 << 40, 8 << 32 | 0x01_02_06, 5, 3 << 32 | 77], [2, 3, 4, 0, 6]] {
                let Ok(frame) = Frame::decode(kind, words.map(u64::to_le).as_bytes().into()) else {
                    continue;
                };
                frame.encode(Hints::NONE, |kind, words| {
                    let words: Span<'_> = words.as_bytes().into();
                    assert_eq!(Frame::decode(kind, words), Ok(frame));
                    let eager = match frame {
                        Frame::Eager(header) => Some(header),
                        _ => None,
                    };
                    let is_plain = |header: &MessageHeader| header.context_index == 0;
                    let is_far = |header: &MessageHeader| header.context_index >= FAR_CONTEXT.into();
                    assert_eq!(Frame::decode_plain_eager(kind, words), eager.filter(is_plain));
                    assert_eq!(Frame::decode_far_eager(kind, words), eager.filter(is_far));
                    assert_eq!(Frame::decode_active(kind).is_some(), matches!(frame, Frame::Active { .. }));
                    let has_step = matches!(frame, Frame::Bulk(_) | Frame::Connection(_));
                    variants.insert((kind & OPCODE, has_step.then(|| selector_of(kind))));
                });
            }
        }
        assert_eq!(variants.len(), 15 + 15 + 7);
    }
}
