//! A bulk layer in memory, which moves data a while after it was asked to, and fails as RC queue pairs do.

mod connection;
mod fabric;
mod pins;

pub(super) use connection::Adapter;
pub(super) use fabric::Fabric;
