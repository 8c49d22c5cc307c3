//! UCX's types and constants, under UCX's own names.
//!
//! They are written out here because UCX installs no header for half of them. [`api`] has those that it does install,
//! and `tests/ucx/layouts.rs` holds each of their fields to the headers of every supported version. [`base`] has the
//! private ones that those versions share, and [`versions`] what differs between them.

pub mod api;
pub mod base;
pub mod versions;

pub use api::*;
pub use base::*;
pub use versions::*;
