//! The handle of a shared receive context.

use std::sync::Arc;

use crate::error::Result;
use crate::protocol::{Filter, PeekMode, Receive, SharedReceivesHandle};

use super::domain::Domain;

/// Receives that any of the endpoints that are bound to it may fill. Each reports through the endpoint that fills it.
/// The calls are those of an [`Endpoint`](super::Endpoint).
#[derive(Clone)]
pub struct SharedReceives {
    domain: Arc<Domain>,
    pub(super) handle: SharedReceivesHandle,
}

impl SharedReceives {
    pub fn open(domain: &Arc<Domain>) -> Result<Self> {
        let handle = domain.control(|state| state.engine.open_shared_receives())?;
        Ok(Self { domain: domain.clone(), handle })
    }

    /// The endpoints that were bound to it must be closed first. No handle of it may be used afterwards.
    pub fn close(&self) -> Result<()> {
        self.domain.control(|state| state.engine.close_shared_receives(self.handle))
    }

    pub fn receive(&self, filter: Filter, receive: Receive) -> Result<()> {
        self.domain.enter(|state| state.engine.shared_receives(self.handle).receive(filter, receive))
    }

    pub fn peek(&self, filter: Filter, receive: Receive, mode: PeekMode) -> Result<()> {
        self.domain.enter(|state| state.engine.shared_receives(self.handle).peek(filter, receive, mode))
    }

    pub fn receive_claimed(&self, receive: Receive) -> Result<()> {
        self.domain.enter(|state| state.engine.shared_receives(self.handle).receive_claimed(receive))
    }

    pub fn cancel(&self, context: u64) -> Result<()> {
        self.domain.enter(|state| state.engine.shared_receives(self.handle).cancel(context))
    }

    pub fn min_multi_receive(&self) -> Result<usize> {
        self.domain.control(|state| *state.engine.shared_receives(self.handle).min_multi_receive())
    }

    pub fn set_min_multi_receive(&self, room: usize) -> Result<()> {
        self.domain.control(|state| *state.engine.shared_receives(self.handle).min_multi_receive() = room)
    }
}
