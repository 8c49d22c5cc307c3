//! `fi_ep_bind` and `fi_enable`.

use std::any::Any;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::api::{Side, locked};

use super::shared_contexts::SharedTransmit;
use super::{Endpoint, Role};
use crate::abi::*;
use crate::address_vector::AddressVector;
use crate::completion_queue::CompletionQueue;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::event_queue::EventQueue;
use crate::object::*;
use crate::status::*;

fn already_bound() -> Errno {
    INVALID.because("the endpoint is already bound to such an object")
}

/// `fi_endpoint(3)` allows no binding after `fi_enable`, but Sandia OpenSHMEM binds these, and other providers let it.
fn may_bind_late(other: AnyHandle) -> bool {
    other.get::<Counter>().is_some() || other.get::<SharedTransmit>().is_some()
}

impl Endpoint {
    pub(super) fn bind_to(&self, other: AnyHandle, flags: u64) -> Status {
        match &self.role {
            Role::Alias { parent } => return parent.bind_to(other, flags),
            Role::SharedReceive => {
                return Err(
                    INVALID.because("a shared receive context reports through its endpoints; bind those")
                );
            }
            _ if self.is_enabled.load(Relaxed) && !may_bind_late(other) => {
                return Err(
                    BAD_STATE.because("an endpoint must be bound to this object before it is enabled")
                );
            }
            _ => {}
        }
        let bound: Arc<dyn Any + Send + Sync> = if let Some(addresses) = other.get::<AddressVector>() {
            self.check_domain(&addresses.domain)?;
            if self.is_connected_type() {
                return Err(INVALID.because("a connected endpoint has no address vector"));
            }
            self.owner().addresses.set(addresses).map_err(|_| already_bound())?;
            return self.pass_on_address_vector();
        } else if let Some(events) = other.get::<EventQueue>() {
            return self.events.set(events).map_err(|_| already_bound());
        } else if let Some(queue) = other.get::<CompletionQueue>() {
            self.bind_queue(&queue, flags)?;
            queue
        } else if let Some(counter) = other.get::<Counter>() {
            let events = engine_flags(
                flags,
                FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
            );
            self.check_domain(&counter.domain)?;
            self.place(Some(&counter.poller))?.bind_counter(events, &counter.counts, &counter.poller)?;
            counter
        } else if let Some(shared) = other.get::<Self>()
            && let Some(receives) = &shared.shared_receives
        {
            self.check_domain(&shared.domain)?;
            self.backing_endpoint()?.bind_shared_receives(receives)?;
            shared.clone()
        } else {
            let shared = other.get::<SharedTransmit>();
            let shared =
                shared.ok_or_else(|| INVALID.because("an endpoint cannot be bound to this object"))?;
            self.check_domain(&shared.domain)?;
            // Sandia OpenSHMEM closes a context that it has bound late before the endpoint, which does not need it.
            if self.is_enabled.load(Relaxed) {
                return Ok(());
            }
            shared
        };
        locked(&self.bound).push(bound);
        Ok(())
    }

    /// Checks that an object of `domain` may be bound to the endpoint.
    fn check_domain(&self, domain: &Handle<Domain>) -> Status {
        if !Arc::ptr_eq(domain, &self.domain) {
            return Err(
                Errno(FI_EDOMAIN as c_int).because("an endpoint binds only to objects of its own domain")
            );
        }
        Ok(())
    }

    fn bind_queue(&self, queue: &CompletionQueue, flags: u64) -> Status {
        let allowed_sides = match self.role {
            Role::Context { side: Side::Transmit, .. } => FI_SEND,
            Role::Context { side: Side::Receive, .. } => FI_RECV,
            _ => FI_SEND | FI_RECV,
        };
        let sides = flags & allowed_sides;
        if flags & !(FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION) != 0 || sides == 0 {
            return Err(BAD_FLAGS.because("a completion queue is bound with FI_TRANSMIT, FI_RECV or both"));
        }
        self.check_domain(&queue.domain)?;
        let endpoint = self.place(Some(&queue.poller))?;
        let forced = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        if sides & FI_SEND != 0 {
            endpoint.bind_queue(Side::Transmit, &queue.entries, &queue.poller)?;
            self.transmit.forced_flags.store(forced, Relaxed);
        }
        if sides & FI_RECV != 0 {
            endpoint.bind_queue(Side::Receive, &queue.entries, &queue.poller)?;
            self.receive.forced_flags.store(forced, Relaxed);
        }
        Ok(())
    }

    pub(super) fn enable(&self) -> Status {
        match &self.role {
            Role::Alias { parent } => return parent.enable(),
            Role::SharedReceive => return Ok(()),
            _ => {}
        }
        let addresses = self.owner().addresses.get();
        if self.is_connected_type() {
            self.connection_events()?;
        } else if addresses.is_none() {
            return Err(Errno(FI_ENOAV as c_int).because("an endpoint needs an address vector"));
        }
        let endpoint = self.backing_endpoint()?;
        if !endpoint.has_bindings()? && !matches!(self.role, Role::Scalable { .. }) {
            return Err(Errno(FI_ENOCQ as c_int).because("an endpoint needs a completion queue or a counter"));
        }
        if self.receive.forced_flags.load(Relaxed) & FI_COMPLETION != 0 {
            endpoint.report_all_shared_receives()?;
        }
        // Another process may change a named address vector, which the fast path would miss.
        if addresses.is_some_and(|addresses| !addresses.is_named()) {
            endpoint.enable_fast_path();
        }
        *locked(&self.options) = None;
        self.is_enabled.store(true, Relaxed);
        Ok(())
    }
}
