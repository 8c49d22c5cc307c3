//! A message on its way to a receive.

use crate::completion::{Completion, Flags, NO_ADDRESS};
use crate::error::Failure;
use crate::protocol::headers::MessageHeader;
use crate::protocol::limits::{ContextIndex, INLINE_PAYLOAD};
use crate::protocol::request::Receive;
use crate::sys::span::{Span, SpanMut};
use crate::transport::frame::Peer;
use crate::transport::name::PeerKey;

use super::pattern::Label;

/// All of a message but its payload.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub label: Label,
    pub data: u64,
    pub len: u64,
    /// These are the flags that its completion shows.
    pub flags: Flags,
    /// The receive context that it is for.
    pub context_index: ContextIndex,
}

impl Envelope {
    #[inline(always)]
    pub(crate) fn new(source: PeerKey, header: MessageHeader, len: u64) -> Self {
        let MessageHeader { tag, data, flags, context_index } = header;
        Self { label: Label { source, tag }, data, len, flags, context_index }
    }

    /// Returns the completion of a receive that takes the whole message, without its source.
    #[inline(always)]
    pub(crate) fn completion(&self, receive: &Receive) -> Completion {
        Completion {
            context: receive.context,
            flags: self.flags,
            len: self.len,
            buffer: receive.buffer.address(),
            data: self.data,
            tag: self.label.tag,
            source: NO_ADDRESS,
        }
    }
}

/// A receive with the message that it has matched, whose payload is still to come.
#[derive(Debug)]
pub(crate) struct MatchedReceive {
    pub receive: Receive,
    pub envelope: Envelope,
}

impl MatchedReceive {
    /// Returns how much of the payload has room.
    pub(crate) fn wanted(&self) -> usize {
        self.envelope.len.min(self.receive.buffer.len() as u64) as usize
    }
}

/// Where the payload of an unexpected message is.
#[derive(Debug)]
pub(crate) enum Body {
    Inline([u8; INLINE_PAYLOAD]),
    Heap(Vec<u8>),
    /// It is still with the sender, under the id of its RTS.
    Rts(u64),
    /// It was with a sender that has gone since.
    Lost(Box<Failure>),
}

impl Body {
    pub(crate) fn copy_of(payload: Span<'_>) -> Self {
        if payload.len() > INLINE_PAYLOAD {
            return Self::Heap(payload.to_vec());
        }
        let mut bytes = [0; INLINE_PAYLOAD];
        SpanMut::from(&mut bytes[..]).fill(payload);
        Self::Inline(bytes)
    }
}

/// A message that came before its receive.
#[derive(Debug)]
pub(crate) struct UnexpectedMessage {
    pub envelope: Envelope,
    pub body: Body,
    /// It is narrower than an `Option<Peer>`, to keep a flood small.
    sender: u32,
}

const NO_SENDER: u32 = u32::MAX;

impl UnexpectedMessage {
    pub(crate) fn new(sender: Peer, envelope: Envelope, body: Body) -> Self {
        Self { envelope, body, sender: sender as u32 }
    }

    /// Returns the session that it came by, unless that has ended.
    pub(crate) fn sender(&self) -> Option<Peer> {
        (self.sender != NO_SENDER).then_some(self.sender as Peer)
    }

    /// Call this when its session ends, since the next one may get the same index.
    pub(crate) fn forget_sender(&mut self, failure: &Failure) {
        self.sender = NO_SENDER;
        if matches!(self.body, Body::Rts(_)) {
            self.body = Body::Lost(failure.clone().into());
        }
    }

    /// Returns the memory that its payload takes beside the envelope.
    pub(crate) fn heap_bytes(&self) -> usize {
        if let Body::Heap(bytes) = &self.body { bytes.len() } else { 0 }
    }
}
