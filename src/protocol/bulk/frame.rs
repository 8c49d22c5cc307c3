//! The control frames of bulk transfers.

use num_enum::TryFromPrimitive;

use crate::bulk::{Access, Direction, RemoteMemory};
use crate::protocol::frame_kind::{ACCESS_SHIFT, DATA, MALFORMED, bit_if, selecting, selector_of};
use crate::protocol::headers::RmaHeader;
use crate::protocol::limits::{CONTEXT_INDEX_BITS, ContextIndex};
use crate::sys::span::Span;
use crate::transport::frame::{COUNTED, Violation};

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

impl BulkFrame {
    pub(crate) fn encode<R>(self, base_kind: u16, send: impl FnOnce(u16, &[u64]) -> R) -> R {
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

    pub(crate) fn decode(kind: u16, words: Span<'_>) -> Result<Self, Violation> {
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
