//! UCX's types and constants, under UCX's own names.
//!
//! They are written out here because UCX installs no header for half of them. [`api`] has those that it does install,
//! [`base`] the private ones that the supported versions share, and [`versions`] what differs between them.
//! `tests/ucx/layouts.rs` holds each of their fields to the headers of every version.

pub(crate) mod api;
pub(crate) mod base;
pub(crate) mod versions;

pub(crate) use api::*;
pub(crate) use base::*;
pub(crate) use versions::*;
