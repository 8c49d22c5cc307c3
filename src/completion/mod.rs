//! How the application learns that an operation has ended.

mod counter;
mod queue;
pub(crate) mod ring;

pub use counter::{Counter, Outcome};
pub use queue::{CompletionQueue, Failed, Read, Readers};

bitflags::bitflags! {
    /// What an operation is, and how it wants to complete. The values are libfabric's, so its face need not map them.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u32 {
        /// The engine's own: it marks a failure's place in a queue, and is never seen outside that.
        const FAILED = 1;
        const MESSAGE = 1 << 1;
        const RMA = 1 << 2;
        const TAGGED = 1 << 3;
        const ATOMIC = 1 << 4;
        const COLLECTIVE = 1 << 6;
        const READ = 1 << 8;
        const WRITE = 1 << 9;
        const RECEIVE = 1 << 10;
        const SEND = 1 << 11;
        const REMOTE_READ = 1 << 12;
        const REMOTE_WRITE = 1 << 13;
        /// On a receive this says that it takes many messages, and on a completion that its buffer is released.
        const MULTI_RECEIVE = 1 << 16;
        /// The operation carries a word of data for the peer's completion.
        const DATA = 1 << 17;
        const MORE = 1 << 18;
        /// The engine's own: nothing is reported or counted, not even a failure.
        const SILENT = 1 << 19;
        /// The operation must wait for a trigger, so no fast path takes it.
        const TRIGGER = 1 << 20;
        const FENCE = 1 << 21;
        /// The receive drops the payload.
        const DISCARD = 1 << 22;
        /// The engine's own: the completion does not go to the endpoint's first context.
        const REDIRECTED = 1 << 23;
        /// Success is reported. Failure always is.
        const REPORT = 1 << 24;
        /// The buffer goes back to the application when the call returns.
        const INJECT = 1 << 25;
        const TRANSMIT_COMPLETE = 1 << 27;
        const DELIVERY_COMPLETE = 1 << 28;
        const MATCH_COMPLETE = 1 << 31;
    }
}

impl Flags {
    /// Whether a send completes only once the peer has consumed it.
    #[inline(always)]
    pub(crate) fn awaits_delivery(self) -> bool {
        self.intersects(Self::TRANSMIT_COMPLETE.union(Self::DELIVERY_COMPLETE))
    }
}

/// An index into an address vector.
pub type Address = u64;
/// Stands for no particular peer, or for one that is not in the address vector.
pub const NO_ADDRESS: Address = u64::MAX;

/// An entry of a completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub context: u64,
    pub flags: Flags,
    pub len: u64,
    pub buffer: u64,
    pub data: u64,
    pub tag: u64,
    pub source: Address,
}

impl Completion {
    #[inline(always)]
    pub fn bare(context: u64, flags: Flags) -> Self {
        Self { context, flags, len: 0, buffer: 0, data: 0, tag: 0, source: NO_ADDRESS }
    }
}
