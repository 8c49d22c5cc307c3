//! UCX's types and constants, under UCX's own names.
//!
//! They are written out here because UCX installs no header for half of them. [`api`] has those that it does install,
//! and `tests/ucx/layouts.rs` holds each of their fields to the headers of every supported version. [`base`] has the
//! private ones that those versions share, and [`versions`] what differs between them.

pub(crate) mod api;
pub(crate) mod base;
pub(crate) mod versions;

pub(crate) use api::*;
pub(crate) use base::*;
pub(crate) use versions::*;
