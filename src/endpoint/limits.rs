//! How much a sender may send, queue or have unanswered, and what a receiver can ask of it.

/// Payloads up to this size live in the envelope, so offering them would save nothing.
pub const FREE_PAYLOAD: usize = 30;
/// Except over UDP, longer messages are offered, and move only once they are matched.
pub const LONG_LIMIT: usize = 32 << 10;
/// The same over UDP, where the offer's round trip takes as long as copying 200 KiB.
pub const UDP_LONG_LIMIT: usize = 256 << 10;
/// Injects that may queue for one peer, in bytes, before the caller is told to poll.
pub const INJECT_BACKLOG: usize = 1 << 20;
/// What a queued message costs either side beside its payload.
pub const MESSAGE_OVERHEAD: usize = 128;
/// A sender that never polls would never hear a throttle, so it is made to after this many bytes.
pub const BYTES_BETWEEN_POLLS: usize = 256 << 10;
/// What a shorter message counts for towards that, since its receiver must hold the envelope.
pub const LEAST_COUNTED: usize = 32;
const ANSWER_WINDOW: usize = 2 << 20;

/// Whether a read, write or atomic may leave while so many requests are `unanswered`. Its target has to keep the
/// `fetched` bytes of an atomic until they are sent.
///
/// The target applies the same rule to the answers that it owes. Weighing all by the newest spares both sides a sum,
/// and in the worst mix of sizes the answers take five windows.
#[inline(always)]
pub fn fits_answer_window(unanswered: usize, fetched: usize) -> bool {
    unanswered * (MESSAGE_OVERHEAD + fetched) < ANSWER_WINDOW
}

/// What a receiver that is short of memory asks of a sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Throttle {
    #[default]
    Off,
    /// Offer all payloads over [`LONG_LIMIT`], even on a path with a slow round trip.
    Long,
    /// Offer all payloads but those of injects. These count as complete, so they must never wait for a match.
    All,
    /// Send nothing that the receiver would have to keep.
    Stop,
}

impl Throttle {
    pub fn from_word(word: u64) -> Self {
        [Self::Off, Self::Long, Self::All].get(word as usize).copied().unwrap_or(Self::Stop)
    }

    /// The longest payload that goes without an offer.
    pub fn eager_limit(self, is_on_udp: bool) -> usize {
        match self {
            Self::Off if is_on_udp => UDP_LONG_LIMIT,
            Self::Off | Self::Long => LONG_LIMIT,
            Self::All | Self::Stop => FREE_PAYLOAD,
        }
    }
}
