//! The handle of a shared receive context.

use std::sync::Arc;

use crate::error::Result;
use crate::protocol::{Filter, PeekMode, Receive, SharedReceivesHandle};

use super::domain::Domain;
use super::shard::Shard;

/// Receives that any of the endpoints that are bound to it may fill. Each reports through the endpoint that fills it.
/// The calls are those of an [`Endpoint`](super::Endpoint).
#[derive(Clone)]
pub struct SharedReceives {
    pub(super) shard: Arc<Shard>,
    pub(super) handle: SharedReceivesHandle,
}

impl SharedReceives {
    pub fn open(domain: &Arc<Domain>) -> Result<Self> {
        domain.expect_shared_receives()?;
        let shard = domain.first().clone();
        let handle = shard.control(|state| state.engine.open_shared_receives())?;
        Ok(Self { shard, handle })
    }

    /// The endpoints that were bound to it must be closed first. No handle of it may be used afterwards.
    pub fn close(&self) -> Result<()> {
        self.shard.control(|state| state.engine.close_shared_receives(self.handle))
    }

    pub fn receive(&self, filter: Filter, receive: Receive) -> Result<()> {
        self.shard.enter(|state| state.engine.shared_receives(self.handle).receive(filter, receive))
    }

    pub fn peek(&self, filter: Filter, receive: Receive, mode: PeekMode) -> Result<()> {
        self.shard.enter(|state| state.engine.shared_receives(self.handle).peek(filter, receive, mode))
    }

    pub fn receive_claimed(&self, receive: Receive) -> Result<()> {
        self.shard.enter(|state| state.engine.shared_receives(self.handle).receive_claimed(receive))
    }

    pub fn cancel(&self, context: u64) -> Result<()> {
        self.shard.enter(|state| state.engine.shared_receives(self.handle).cancel(context))
    }

    pub fn min_multi_receive(&self) -> Result<usize> {
        self.shard.control(|state| *state.engine.shared_receives(self.handle).min_multi_receive())
    }

    pub fn set_min_multi_receive(&self, room: usize) -> Result<()> {
        self.shard.control(|state| *state.engine.shared_receives(self.handle).min_multi_receive() = room)
    }
}
