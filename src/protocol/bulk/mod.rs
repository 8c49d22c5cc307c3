//! Transfers by the [bulk layer](crate::bulk), in place of the `Data`, `Write` and `Read` frames of long payloads.
//!
//! ```text
//! initiator                        target
//!   Rts                  --->
//!                        <---        bulk Cts
//!   or: bulk Rma         --->
//!                        <---        Chunk, for each part that it has registered
//!   reads or writes it   ===>
//!   ChunkDone            --->        releases that chunk and registers another; after the last, reports
//! ```
//!
//! The target registers a few chunks at a time, so that registering overlaps moving. A region that keeps its pages is
//! registered whole instead, and its peers get its remote key, after which the target has nothing more to do. Whatever
//! goes wrong, the transfer is given up and starts again in frames.

mod chunks;
mod connection;
pub(super) mod exchange;
mod initiator;
mod region_keys;
pub(super) mod state;
mod target;
