//! How much a sender may send, queue or have unanswered, and what a receiver can ask of it.

use num_enum::TryFromPrimitive;

use crate::transport::frame::MAX_PAYLOAD;

/// The longest inject.
pub const INJECT_LIMIT: usize = 4 << 10;
/// The most bytes that one atomic changes. A comparing one sends twice that, in one frame.
pub const ATOMIC_LIMIT: usize = MAX_PAYLOAD / 2;
/// The longest active message. It has room for a header beside a payload whose length is a power of two.
pub const LONGEST_ACTIVE: usize = (32 << 10) + 256;
/// A scalable endpoint has at most this many contexts each way.
pub const CONTEXTS: usize = 32;
/// The most private data that goes with a request for a connection, or with its answer.
pub const PRIVATE_DATA_LIMIT: usize = 256;
/// The handlers of active messages are numbered below this.
pub const HANDLERS: u8 = 32;

/// Names one of an endpoint's pairs of queues: its only one, a context of a scalable endpoint, or a connection.
pub type ContextIndex = u32;
/// The contexts from here on are connections.
pub(super) const FIRST_CONNECTION: ContextIndex = CONTEXTS as ContextIndex;
/// A context's index has so many bits on the wire.
pub(super) const CONTEXT_INDEX_BITS: u32 = 24;
pub(super) const MOST_CONNECTIONS: usize = (1 << CONTEXT_INDEX_BITS) - CONTEXTS;
/// The frame that begins a bulk read or write has the context's index in the word of its length.
pub(super) const LONGEST_BULK_RMA: u64 = u64::MAX >> CONTEXT_INDEX_BITS;

/// An unexpected message keeps a payload of up to this size beside its envelope, so a rendezvous would save nothing.
pub(super) const INLINE_PAYLOAD: usize = 30;
/// No path sends a longer message eagerly, and no receiver accepts one.
pub(super) const LONGEST_EAGER: usize = 256 << 10;
/// Datagram programs size their buffers by `max_msg_size`, so they are told this unless they ask for more.
pub const DATAGRAM_SIZE: usize = 64 << 10;
/// The longest eager message under [`Throttle::Long`].
pub(super) const THROTTLED_EAGER_LIMIT: usize = 32 << 10;
/// Once injects of this many bytes are queued for one peer, the caller is told to poll.
pub(super) const INJECT_BACKLOG: usize = 1 << 20;
/// A queued message costs either side this much memory beside its payload.
pub(super) const MESSAGE_OVERHEAD: usize = 128;
const RESPONSE_WINDOW: usize = 2 << 20;

/// Whether a read, write or atomic may leave while so many requests are `unanswered`. Its target has to keep the
/// `fetched` bytes of an atomic until they are sent.
///
/// The target applies the same rule to the responses that it owes. Weighing all by the newest spares both sides a sum,
/// and in the worst mix of sizes the responses take five windows.
#[inline(always)]
pub(super) fn fits_response_window(unanswered: usize, fetched: usize) -> bool {
    unanswered * (MESSAGE_OVERHEAD + fetched) < RESPONSE_WINDOW
}

/// What a receiver that is short of memory asks of a sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, TryFromPrimitive)]
#[repr(u8)]
pub enum Throttle {
    #[default]
    Off,
    /// Use rendezvous above [`THROTTLED_EAGER_LIMIT`], even on a path with a slow round trip.
    Long,
    /// Use rendezvous for all payloads but those of injects. These count as complete, so they must never wait for a
    /// match.
    All,
    /// Send nothing that the receiver would have to keep.
    Stop,
}

impl Throttle {
    /// Returns the longest payload that goes eagerly, given the path's own limit.
    pub fn eager_limit(self, path_limit: usize) -> usize {
        path_limit.min(match self {
            Self::Off => LONGEST_EAGER,
            Self::Long => THROTTLED_EAGER_LIMIT,
            Self::All | Self::Stop => INLINE_PAYLOAD,
        })
    }
}
