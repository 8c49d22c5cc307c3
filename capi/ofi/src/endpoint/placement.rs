//! When an endpoint is opened in the engine.
//!
//! Endpoints that share a queue should share a shard of their domain, and those with queues of their own should not. So
//! most wait for their first binding.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::api::{self, EndpointOptions, Identity, Poller, locked};

use super::Endpoint;
use crate::connection::arguments::{change_address, with_port};
use crate::status::*;

impl Endpoint {
    /// Returns the engine's endpoint, which a shared receive context does not have.
    #[inline(always)]
    pub(super) fn backing_endpoint(&self) -> Status<&api::Endpoint> {
        self.backing.get().map_or_else(|| self.place(None), Ok)
    }

    /// Does the same, for an endpoint that is about to be bound to the queue or the counter of `poller`.
    #[cold]
    pub(super) fn place(&self, poller: Option<&Poller>) -> Status<&api::Endpoint> {
        let options = locked(&self.options);
        if let Some(endpoint) = self.backing.get() {
            return Ok(endpoint);
        }
        self.open_in_engine(**options.as_ref().ok_or(UNSUPPORTED)?, poller)
    }

    fn open_in_engine(&self, options: EndpointOptions, poller: Option<&Poller>) -> Status<&api::Endpoint> {
        let opened = api::Endpoint::open(&self.domain.engine, options, poller)?;
        let endpoint = self.backing.get_or_init(|| opened);
        self.pass_on_address_vector()?;
        Ok(endpoint)
    }

    /// Binds the engine's endpoint to the address vector, once there are both.
    pub(super) fn pass_on_address_vector(&self) -> Status {
        let (Some(endpoint), Some(addresses)) = (self.backing.get(), self.owner().addresses.get()) else {
            return Ok(());
        };
        Ok(endpoint.bind_address_vector(&addresses.table, addresses.change_reader())?)
    }

    /// Answers `fi_setname`.
    pub(super) fn rename(&self, address: SocketAddr) -> Status {
        let mut options = locked(&self.options);
        let Some(old) = options.as_deref_mut().filter(|_| !self.is_enabled.load(Relaxed)) else {
            return Err(BAD_STATE.because("an endpoint must be named before it is enabled"));
        };
        let asked = old.identity.address;
        let asked = asked
            .ok_or_else(|| UNSUPPORTED.because("fi_setname needs a domain with a socket address format"))?;
        let current = self.backing.get().map(api::Endpoint::name).transpose()?.and_then(|name| name.socket());
        // A connection may share its socket with others, and so could not narrow it to the address that it goes by.
        if old.is_connection && current == Some(address) {
            return Ok(());
        }
        change_address(with_port(asked, current.unwrap_or(asked).port()), address, |address| {
            let new =
                EndpointOptions { identity: Identity { address: Some(address), ..old.identity }, ..*old };
            if let Some(endpoint) = self.backing.get() {
                endpoint.rename(new)?;
            } else if new.has_chosen_port() {
                // The caller is to hear now whether the port can be had.
                self.open_in_engine(new, None)?;
            }
            *old = new;
            Ok(())
        })
    }
}
