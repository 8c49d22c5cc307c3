//! Transfers by the [bulk layer](crate::bulk), in place of the `Data`, `Write` and `Read` frames of long payloads.
//!
//! In each transfer the *lender* registers memory and gives out its keys, a *chunk* at a time, and the *mover* reads or
//! writes it. A message's sender lends, and its receiver moves. In RMA the target lends, and the initiator moves.
//!
//! ```text
//! lender                                     mover
//!   Rts, with the keys at hand    --->
//!   or:                           <---       bulk Rma
//!                                 <---       bulk Cts, unless it has all the keys
//!   Chunk, as each is registered  --->
//!                                 <===       reads or writes it
//!                                 <---       ChunkDone, and at the end Done
//! ```
//!
//! A region that keeps its pages is registered whole instead, and its peers get its key, after which the target has
//! nothing more to do.
//!
//! Keys belong to one connection. When that ends, the mover asks again on the next, for what it has yet to move. Only
//! when no connection is to be had does a transfer start again in frames.

mod connection;
pub(super) mod exchange;
pub(super) mod frame;
mod lender;
mod limits;
mod mover;
mod offers;
pub(super) mod offload;
mod region_keys;
pub(super) mod state;
mod transfer;
mod writes;
