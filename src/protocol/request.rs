//! What an application posts.

use crate::arithmetic::Arithmetic;
use crate::bulk::Direction;
use crate::completion::{Address, Flags};
use crate::sys::buffer::Buffer;
use crate::sys::span::Span;
use crate::transport::frame::MAX_PAYLOAD;

use super::connection::frame::ConnectionFrame;
use super::headers::{CollectiveHeader, MessageHeader, RemoteAddress, RmaHeader};
use super::limits::{ContextIndex, INJECT_LIMIT};

/// What it takes to report an operation's end.
#[derive(Clone, Copy, Debug)]
pub struct CompletionInfo {
    /// The application's own word for the operation. With [`Flags::REDIRECTED`] it is an index among the redirects.
    pub context: u64,
    pub flags: Flags,
}

impl CompletionInfo {
    /// It goes with what the engine sends of its own accord.
    pub(crate) const SILENT: Self = Self { context: 0, flags: Flags::SILENT };

    /// Whether an operation with a payload of `len` bytes is simple enough to skip the queue.
    #[inline(always)]
    pub fn allows_fast_path(self, len: usize) -> bool {
        const NEEDS_QUEUE: Flags =
            Flags::FENCE.union(Flags::MATCH_COMPLETE).union(Flags::TRIGGER).union(Flags::REDIRECTED);
        let limit = if self.flags.contains(Flags::INJECT) { INJECT_LIMIT } else { MAX_PAYLOAD };
        len <= limit && !self.flags.intersects(NEEDS_QUEUE)
    }

    /// Returns `data` if the operation is to give its target a completion.
    #[inline(always)]
    pub(crate) fn remote_data(self, data: u64) -> Option<u64> {
        self.flags.contains(Flags::DATA).then_some(data)
    }
}

/// A send, write, read or atomic.
#[derive(Debug)]
pub struct Request {
    pub completion: CompletionInfo,
    /// With [`Flags::DATA`], the target's completion shows this.
    pub data: u64,
    /// It holds what is sent, or takes what is read or fetched.
    pub buffer: Buffer,
    pub(crate) kind: RequestKind,
    /// The peer's receive context.
    pub(crate) context_index: ContextIndex,
    /// The call that posted it has returned already.
    pub(crate) was_triggered: bool,
}

#[derive(Debug)]
pub(crate) enum RequestKind {
    Message {
        tag: u64,
    },
    Rma {
        direction: Direction,
        remote: RemoteAddress,
    },
    Atomic(Atomic),
    Collective(CollectiveHeader),
    Active {
        handler: u8,
    },
    /// It sends nothing, and completes once all before it has been delivered.
    Flush,
    /// The last frame of a connection, which waits behind the injects of that.
    Shutdown(ConnectionFrame),
}

/// An atomic operation. It fetches if its flags have [`Flags::READ`].
#[derive(Debug)]
pub struct Atomic {
    pub remote: RemoteAddress,
    pub arithmetic: Arithmetic,
    /// One that fetches needs these, since its buffer takes the results.
    pub inputs: Option<Box<AtomicInputs>>,
}

#[derive(Debug)]
pub struct AtomicInputs {
    pub operands: Buffer,
    pub compared: Buffer,
}

impl Request {
    pub fn message(completion: CompletionInfo, tag: u64, buffer: Buffer) -> Self {
        Self::new(completion, RequestKind::Message { tag }, buffer)
    }

    pub fn rma(
        completion: CompletionInfo,
        direction: Direction,
        remote: RemoteAddress,
        buffer: Buffer,
    ) -> Self {
        Self::new(completion, RequestKind::Rma { direction, remote }, buffer)
    }

    pub fn atomic(completion: CompletionInfo, atomic: Atomic, buffer: Buffer) -> Self {
        Self::new(completion, RequestKind::Atomic(atomic), buffer)
    }

    #[inline(always)]
    pub(crate) fn new(completion: CompletionInfo, kind: RequestKind, buffer: Buffer) -> Self {
        Self { completion, data: 0, buffer, kind, context_index: 0, was_triggered: false }
    }

    #[inline(always)]
    pub(crate) fn flags(&self) -> Flags {
        self.completion.flags
    }

    #[inline(always)]
    pub(crate) fn message_header(&self, tag: u64) -> MessageHeader {
        MessageHeader { tag, data: self.data, flags: self.flags(), context_index: self.context_index }
    }

    #[inline(always)]
    pub(crate) fn rma_header(&self, remote: RemoteAddress) -> RmaHeader {
        RmaHeader {
            remote,
            len: self.buffer.len() as u64,
            data: self.completion.remote_data(self.data),
            context_index: self.context_index,
        }
    }
}

/// A message for the fast path. It fits in registers, because a store to the stack would wait behind the ring's.
#[derive(Clone, Copy, Debug)]
pub struct ShortMessage<'a> {
    pub to: Address,
    pub completion: CompletionInfo,
    pub tag: u64,
    pub data: u64,
    pub payload: Span<'a>,
}

/// An atomic for the fast path, whose only input is its operands.
#[derive(Clone, Copy, Debug)]
pub struct ShortAtomic<'a> {
    pub to: Address,
    pub completion: CompletionInfo,
    pub remote: RemoteAddress,
    pub arithmetic: Arithmetic,
    pub data: u64,
    pub operands: Span<'a>,
}

/// A buffer that waits for a message.
#[derive(Debug)]
pub struct Receive {
    pub buffer: Buffer,
    pub context: u64,
    pub flags: Flags,
    /// With [`Flags::MULTI_RECEIVE`], this is the index of the buffer's count of users.
    pub(crate) multi_receive_index: u32,
}

impl Receive {
    #[inline(always)]
    pub fn new(buffer: Buffer, context: u64, flags: Flags) -> Self {
        Self { buffer, context, flags, multi_receive_index: 0 }
    }

    #[inline(always)]
    pub(crate) fn is_multi_receive(&self) -> bool {
        self.flags.contains(Flags::MULTI_RECEIVE)
    }

    /// A receive does not hold a [`CompletionInfo`] itself, whose padding would make it larger.
    pub(crate) fn completion_info(&self) -> CompletionInfo {
        CompletionInfo { context: self.context, flags: self.flags }
    }
}

/// Which messages a receive or a peek is for.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    /// With [`NO_ADDRESS`](crate::completion::NO_ADDRESS), any sender will do.
    pub from: Address,
    pub tag: u64,
    /// These bits of the tag are not compared.
    pub ignore: u64,
    /// The receive context of a scalable endpoint, or the connection.
    pub context_index: ContextIndex,
}

/// What a peek does with the message that it finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeekMode {
    Leave,
    /// The message is set aside for a receive with the peek's context.
    Claim,
    Discard,
}
