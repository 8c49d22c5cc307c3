//! What both sides of a bulk transfer agree on.

use crate::transport::frame::Violation;

/// Each side keeps at most this much registered for one peer and one direction.
pub(super) const REGISTERED_LIMIT: usize = 8 << 20;

/// An initiator that has so many transfers under way sends further reads and writes in frames.
pub(super) const MOST_TRANSFERS: usize = 1 << 14;
/// One side gives the other the remote keys of at most so many regions at a time.
pub(super) const MOST_REGION_KEYS: usize = 1 << 16;
/// The limits above keep fewer control frames than this waiting, beside those of the endpoint's own operations.
pub(super) const MOST_REPLIES: usize = 1 << 18;

pub(super) const TOO_MANY: Violation = Violation(&"more RDMA steps than may be under way");
pub(super) const OUT_OF_TURN: Violation = Violation(&"an RDMA step that fits no transfer");

/// Returns the length of the chunk at `offset`. The first are short, so that data moves soon. Later ones spread the
/// cost of a system call.
pub(super) fn chunk_len(offset: usize) -> usize {
    offset.clamp(256 << 10, 2 << 20)
}
