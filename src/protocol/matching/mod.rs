//! Matching in MPI's order, at a cost that does not grow with the length of the queues.
//!
//! Both queues are scanned while the match is near the front, as it mostly is, and hashed when it is not. A hash needs
//! an exact key, so entries are grouped by *shape*: which bits a receive ignores, and whether it names a source. The
//! cost grows only with the number of shapes in use at once, of which an MPI has a handful.

mod chains;
mod fifo;
pub(super) mod matcher;
pub(super) mod message;
pub(super) mod multi_receive;
pub(super) mod pattern;
pub(super) mod posted;
mod unexpected;

#[cfg(all(test, not(loom)))]
mod tests;
