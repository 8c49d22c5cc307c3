//! The engine's listener, for as long as anything needs it.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rsfab::api::{self, Identity};

use super::request::Request;
use crate::provider;
use crate::status::*;

/// A passive endpoint and its unanswered requests share one, since a request may be answered after the endpoint has been
/// closed. Dropping the last of them closes it.
pub(crate) struct Listener {
    engine: api::Listener,
    /// So many of its requests have yet to be answered.
    pub(super) unanswered: AtomicUsize,
    /// Its passive endpoint has been closed.
    is_orphaned: AtomicBool,
}

impl Listener {
    pub(super) fn open(identity: Identity) -> Status<Arc<Self>> {
        if let Some(port) = identity.address.map(|address| address.port()).filter(|&port| port != 0) {
            Request::reject_those_holding(port);
        }
        let engine = api::Listener::open(provider::settings()?, identity)?;
        Ok(Arc::new(Self { engine, unanswered: 0.into(), is_orphaned: false.into() }))
    }

    /// Has it reject all further requests, and last only as long as the earlier ones.
    pub(super) fn orphan(&self) -> Status {
        self.is_orphaned.store(true, Relaxed);
        Ok(self.engine.listen(None)?)
    }

    pub(super) fn is_orphaned(&self) -> bool {
        self.is_orphaned.load(Relaxed)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.engine.name().socket().expect("a listener has a socket address")
    }
}

impl Deref for Listener {
    type Target = api::Listener;

    fn deref(&self) -> &api::Listener {
        &self.engine
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Only a poisoned lock can fail this, and that has been reported.
        _ = self.engine.close();
    }
}
