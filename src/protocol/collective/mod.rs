//! Collective operations, on a tree in software.
//!
//! A *group* is a set of endpoints that have joined, and a *round* is one member's part in one of its operations. Each
//! round sends at most one message to each neighbour in the tree.

pub mod exchange;
pub mod frames;
pub mod groups;
pub mod message;
pub mod round;
mod tree;
