//! Collective operations, on a tree in software.
//!
//! A *group* is a set of endpoints that have joined, and a *round* is one member's part in one of its operations. Each
//! round sends at most one message to each neighbour in the tree. An all-to-all then sends one straight to every member.

pub(super) mod exchange;
pub(super) mod frames;
pub(super) mod groups;
pub(super) mod message;
pub(super) mod round;
mod tree;
