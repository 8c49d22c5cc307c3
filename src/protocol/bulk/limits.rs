//! What both sides of a bulk transfer agree on.

use crate::transport::frame::Violation;

/// The numbers of RMA transfers have this bit. That of a message's transfer is the id of its RTS.
pub(super) const RMA_TRANSFER: u64 = 1 << 63;

/// Further reads and writes wait in the queue, which keeps the search for overlaps short.
pub(super) const MOST_RMA_TRANSFERS: usize = 256;
/// An RTS lists at most so many chunks, and each of the lender's two windows holds at most so many.
pub(super) const MOST_CHUNKS: usize = 64;
/// One side gives the other the remote keys of at most so many regions at a time.
pub(super) const MOST_REGION_KEYS: usize = 1 << 16;
/// The limits above keep fewer control frames than this waiting, beside those of the endpoint's own operations.
pub(super) const MOST_REPLIES: usize = 1 << 18;

pub(super) const TOO_MANY: Violation = Violation(&"more RDMA steps than may be under way");
pub(super) const OUT_OF_TURN: Violation = Violation(&"an RDMA step that fits no transfer");
