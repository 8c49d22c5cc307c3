//! The ways by which RDMA can reach a peer.

use std::sync::Arc;

use crate::sys::verbs::{Adapter, Membership, Route};

/// A connection uses at most so many routes.
pub(crate) const MOST_ROUTES: usize = 2;

/// The ids of the two ports of a route. The peer has them swapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ends {
    pub own: u64,
    pub theirs: u64,
}

/// The way from one of our rails to one of a peer's.
#[derive(Clone)]
pub(crate) struct RailRoute {
    /// The rail's own. RDMA uses protection domains that are derived from it.
    pub adapter: Arc<Adapter>,
    pub membership: Membership,
    pub route: Route,
    pub mtu: usize,
    /// The port moves at most this many bytes for one work request.
    pub longest_transfer: usize,
    pub gigabits: u32,
    pub ends: Ends,
}
