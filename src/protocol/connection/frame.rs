//! The frames that make, pause and end connections.

use num_enum::TryFromPrimitive;

use crate::protocol::limits::{CONTEXT_INDEX_BITS, ContextIndex};

/// Names one end of a connection: its context in the low bits, and above those a random number. That number keeps a late
/// or forged frame from a connection that has the same context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(pub u64);

impl Ticket {
    pub(crate) fn new(context_index: ContextIndex, random: u64) -> Self {
        Self(random << CONTEXT_INDEX_BITS | u64::from(context_index))
    }

    #[inline(always)]
    pub(crate) fn context_index(self) -> ContextIndex {
        self.0 as ContextIndex & ((1 << CONTEXT_INDEX_BITS) - 1)
    }
}

/// What a [`ConnectionFrame`] says. It shares its opcode with the throttle, whose number here would be 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromPrimitive)]
#[repr(u8)]
pub enum Step {
    /// It goes to a listener. Its payload is the name that was dialled, and then private data.
    Request = 1,
    /// Its payload is the name of the hub that has the other end, and then private data.
    Accept,
    /// Its payload is private data. It also answers an Accept or a Ready for an end that has gone.
    Reject,
    /// The client's hub sends it to the server's, which answers with the same.
    Ready,
    /// No more requests will come on this connection. Each side sends it once.
    Shutdown,
    /// The sender holds too many of the connection's messages.
    Pause,
    Resume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionFrame {
    pub step: Step,
    /// The receiver's end, and the sender's. Either is 0 where there is none yet.
    pub to: Ticket,
    pub from: Ticket,
}
