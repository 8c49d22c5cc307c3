//! What both sides of a bulk transfer agree on.

use crate::transport::frame::Violation;

/// Each side keeps at most this much registered for one peer and one direction.
pub const REGISTERED_LIMIT: usize = 8 << 20;

pub const OUT_OF_TURN: Violation = Violation(&"an RDMA step that fits no transfer");

/// Returns the length of the chunk at `offset`. The first are short, so that data moves soon. Later ones spread the
/// cost of a system call.
pub fn chunk_len(offset: usize) -> usize {
    offset.clamp(256 << 10, 2 << 20)
}
