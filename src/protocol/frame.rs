//! The frames that endpoints exchange, and their one encoding. `docs/protocol.md` specifies them.
//!
//! A transport carries a frame as a 15-bit kind, up to five words and a payload. The kind is made of:
//!
//! ```text
//!  14       10   9    6    5       4     3      0
//! +-----------+---------+------+--------+--------+
//! | selector  |  hints  | DATA | TAGGED | opcode |
//! +-----------+---------+------+--------+--------+
//! ```
//!
//! The hints are for the transport. The selector is the receive context, the step of a bulk transfer or of a connection,
//! or the handler of an active message. A context that does not fit, such as a connection, follows in a last word.

use num_enum::TryFromPrimitive;

use crate::arithmetic::Arithmetic;
use crate::bulk::{Access, Direction, RemoteMemory};
use crate::completion::Flags;
use crate::error::Fault;
use crate::sys::span::Span;
use crate::transport::frame::{AWAITED, COUNTED, FOLLOWED, Violation};

use super::connection::frame::{ConnectionFrame, Step, Ticket};
use super::limits::{CONTEXT_INDEX_BITS, ContextIndex, HANDLERS, Throttle};

const OPCODE: u16 = 0xf;
const TAGGED: u16 = 1 << 4;
const DATA: u16 = 1 << 5;
/// An active message has no tag, and this bit says that it comes in several frames.
const IN_PARTS: u16 = TAGGED;
/// A region's key has its access in the place of those two bits.
const ACCESS_SHIFT: u32 = 4;
const SELECTOR_SHIFT: u32 = 10;
const SELECTOR: u16 = 0x1f << SELECTOR_SHIFT;
const _: () = assert!(HANDLERS <= 32, "a handler must fit the selector");
/// This selector says that the context is in the last word.
const FAR_CONTEXT: u8 = 31;

/// An RTS has this bit in its length if it is an offer. A word of its own would push the first key out of a ring's slot.
const OFFER: u64 = 1 << 63;

const MALFORMED: Violation = Violation(&"a frame of unknown kind");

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

/// The steps of bulk transfers. The *lender* gives out the keys of its memory, and the *mover* reads or writes that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BulkFrame {
    /// Its payload describes the sender's end of a connection. Each side numbers its own.
    Connect { number: u64 },
    /// Answers the Connect with this number, and says that nothing will come of it.
    Unavailable { connect: u64 },
    /// Says that the sender has destroyed its end of the connection.
    Disconnect,
    /// Says that the sender has no work on the connection and will post none, and asks the same of its receiver.
    Drained,
    /// Its payload is for the other end of the connection, which alone knows what it means.
    Notice,
    /// Takes the place of a write or a read.
    Rma { transfer: u64, direction: Direction, header: RmaHeader },
    /// The mover asks for the keys of `len` bytes at `from`. The number of a message's transfer is the id of its RTS.
    Cts { transfer: u64, from: u64, len: u64 },
    /// The lender has registered the next chunk of the transfer.
    Chunk { transfer: u64, len: u64, memory: RemoteMemory },
    /// The lender will register no more, so the transfer must start again in frames.
    Decline { transfer: u64 },
    /// The mover has finished with the chunks that end within the first `moved` bytes.
    ChunkDone { transfer: u64, moved: u64 },
    /// The mover has moved all the `len` bytes that it wanted, which ends the transfer.
    Done { transfer: u64, len: u64 },
    /// The mover no longer touches the chunks of a read or a write, and will start again in frames.
    GiveUp { transfer: u64 },
    /// The target keeps a whole region registered, so that RMA on it needs no more frames.
    RegionKey { key: u64, region: RegionKey },
    /// The target has closed that region.
    RevokeKey { key: u64 },
}

/// All that an initiator must know to reach a region by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionKey {
    /// The address by which applications name the first byte.
    pub base: u64,
    pub len: u64,
    pub memory: RemoteMemory,
    pub access: Access,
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

#[derive(Clone, Copy, TryFromPrimitive)]
#[repr(u8)]
enum BulkStep {
    Connect,
    Unavailable,
    Disconnect,
    Cts,
    Write,
    Read,
    Chunk,
    Decline,
    ChunkDone,
    GiveUp,
    RegionKey,
    RevokeKey,
    Done,
    Drained,
    Notice,
}

#[inline(always)]
fn bit_if(condition: bool, bit: u16) -> u16 {
    if condition { bit } else { 0 }
}

#[inline(always)]
fn selecting(selector: u8) -> u16 {
    u16::from(selector) << SELECTOR_SHIFT
}

#[inline(always)]
fn selector_of(kind: u16) -> u8 {
    ((kind & SELECTOR) >> SELECTOR_SHIFT) as u8
}

/// Calls `send` for a request. Its last word is its context, which is left out if the selector can hold that.
#[inline(always)]
fn send_for_context<const WORDS: usize, R>(
    kind: u16,
    words: [u64; WORDS],
    send: impl FnOnce(u16, &[u64]) -> R,
) -> R {
    let selector = words[WORDS - 1].min(FAR_CONTEXT.into()) as u8;
    send(kind | selecting(selector), &words[..WORDS - usize::from(selector != FAR_CONTEXT)])
}

/// Returns the context of a request, which is in its word number `last` if the selector cannot hold it.
#[inline(always)]
fn context_of(kind: u16, words: Span<'_>, last: usize) -> ContextIndex {
    match selector_of(kind) {
        FAR_CONTEXT => words.word(last) as ContextIndex,
        selector => selector.into(),
    }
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

impl MessageHeader {
    #[inline(always)]
    fn bits(self) -> u16 {
        bit_if(self.flags.contains(Flags::TAGGED), TAGGED) | bit_if(self.flags.contains(Flags::DATA), DATA)
    }

    #[inline(always)]
    fn decode(kind: u16, words: Span<'_>, context_index: ContextIndex) -> Self {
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
    fn bits(self) -> u16 {
        bit_if(self.data.is_some(), DATA)
    }

    #[inline(always)]
    fn words(self) -> [u64; 5] {
        [self.remote.key, self.remote.address, self.len, self.data.unwrap_or(0), self.context_index.into()]
    }

    #[inline(always)]
    fn decode(kind: u16, words: Span<'_>, context_index: ContextIndex) -> Self {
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
    fn words(self) -> [u64; 5] {
        let Arithmetic { datatype, op } = self.arithmetic;
        let terms = datatype as u64 | (op as u64) << 8 | u64::from(self.fetches) << 16;
        RmaHeader { len: terms | self.rma.len << 32, ..self.rma }.words()
    }

    #[inline(always)]
    fn decode(kind: u16, words: Span<'_>, context_index: ContextIndex) -> Result<Self, Violation> {
        let packed = RmaHeader::decode(kind, words, context_index);
        let [datatype, op, fetches, ..] = packed.len.to_le_bytes();
        let arithmetic =
            Arithmetic::new(datatype.into(), op.into()).ok_or(Violation(&"a malformed atomic"))?;
        Ok(Self { rma: RmaHeader { len: packed.len >> 32, ..packed }, arithmetic, fetches: fetches != 0 })
    }
}

impl CollectiveHeader {
    #[inline(always)]
    fn words(self, len: u64) -> [u64; 5] {
        let number = |fault| COLLECTIVE_FAULTS.iter().position(|&known| known == fault).unwrap_or(0) + 1;
        [self.group, self.round, self.signature, self.fault.map_or(0, number) as u64, len]
    }

    #[inline(always)]
    fn decode(words: Span<'_>) -> Self {
        let fault = |index: u64| *COLLECTIVE_FAULTS.get(index as usize).unwrap_or(&COLLECTIVE_FAULTS[0]);
        Self {
            group: words.word(0),
            round: words.word(1),
            signature: words.word(2),
            fault: words.word(3).checked_sub(1).map(fault),
        }
    }
}

impl BulkFrame {
    fn encode<R>(self, base_kind: u16, send: impl FnOnce(u16, &[u64]) -> R) -> R {
        let kind = |step: BulkStep| base_kind | selecting(step as u8);
        let (kind, words): (u16, &[u64]) = match self {
            Self::Connect { number } => (kind(BulkStep::Connect), &[number]),
            Self::Unavailable { connect } => (kind(BulkStep::Unavailable), &[connect]),
            Self::Disconnect => (kind(BulkStep::Disconnect), &[]),
            Self::Drained => (kind(BulkStep::Drained), &[]),
            Self::Notice => (kind(BulkStep::Notice), &[]),
            Self::Cts { transfer, from, len } => (kind(BulkStep::Cts), &[transfer, from, len]),
            Self::Rma { transfer, direction, header } => {
                let step = if direction == Direction::Read { BulkStep::Read } else { BulkStep::Write };
                let [key, address, len, data, context] = header.words();
                (
                    kind(step) | COUNTED | bit_if(header.data.is_some(), DATA),
                    &[key, address, len << CONTEXT_INDEX_BITS | context, data, transfer],
                )
            }
            Self::Chunk { transfer, len, memory } => {
                (kind(BulkStep::Chunk), &[transfer, len, memory.address, memory.remote_key])
            }
            Self::Decline { transfer } => (kind(BulkStep::Decline), &[transfer]),
            Self::ChunkDone { transfer, moved } => (kind(BulkStep::ChunkDone), &[transfer, moved]),
            Self::Done { transfer, len } => (kind(BulkStep::Done), &[transfer, len]),
            Self::GiveUp { transfer } => (kind(BulkStep::GiveUp), &[transfer]),
            Self::RegionKey { key, region: RegionKey { base, len, memory, access } } => {
                let kind = kind(BulkStep::RegionKey) | u16::from(access.bits()) << ACCESS_SHIFT;
                (kind, &[key, base, len, memory.address, memory.remote_key])
            }
            Self::RevokeKey { key } => (kind(BulkStep::RevokeKey), &[key]),
        };
        send(kind, words)
    }

    fn decode(kind: u16, words: Span<'_>) -> Result<Self, Violation> {
        let word = |index| words.word(index);
        // The selector holds the step and no word is left, so the context shares a word with the length.
        let rma = |direction, kind: u16| {
            let packed = RmaHeader::decode(kind, words, 0);
            let len = packed.len >> CONTEXT_INDEX_BITS;
            let context_index = (packed.len - (len << CONTEXT_INDEX_BITS)) as ContextIndex;
            Self::Rma { transfer: word(4), direction, header: RmaHeader { len, context_index, ..packed } }
        };
        Ok(match BulkStep::try_from(selector_of(kind)).map_err(|_| MALFORMED)? {
            BulkStep::Connect => Self::Connect { number: word(0) },
            BulkStep::Unavailable => Self::Unavailable { connect: word(0) },
            BulkStep::Disconnect => Self::Disconnect,
            BulkStep::Drained => Self::Drained,
            BulkStep::Notice => Self::Notice,
            BulkStep::Cts => Self::Cts { transfer: word(0), from: word(1), len: word(2) },
            BulkStep::Write => rma(Direction::Write, kind),
            BulkStep::Read => rma(Direction::Read, kind & !DATA),
            BulkStep::Chunk => {
                let memory = RemoteMemory { address: word(2), remote_key: word(3) };
                Self::Chunk { transfer: word(0), len: word(1), memory }
            }
            BulkStep::Decline => Self::Decline { transfer: word(0) },
            BulkStep::ChunkDone => Self::ChunkDone { transfer: word(0), moved: word(1) },
            BulkStep::Done => Self::Done { transfer: word(0), len: word(1) },
            BulkStep::GiveUp => Self::GiveUp { transfer: word(0) },
            BulkStep::RegionKey => {
                let region = RegionKey {
                    base: word(1),
                    len: word(2),
                    memory: RemoteMemory { address: word(3), remote_key: word(4) },
                    access: Access::from_bits_truncate((kind >> ACCESS_SHIFT) as u8),
                };
                Self::RegionKey { key: word(0), region }
            }
            BulkStep::RevokeKey => Self::RevokeKey { key: word(0) },
        })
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
