//! Binding and enabling.

use std::any::Any;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::endpoint::{COUNTED_EVENTS, Sharing};
use rsfab::sys::locked;

use super::opening::SharedTransmit;
use super::{Endpoint, Role};
use crate::abi::*;
use crate::address_vector::AddressVector;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::event_queue::EventQueue;
use crate::object::*;
use crate::queue::Queue;
use crate::status::*;

fn taken() -> Errno {
    INVALID.because("the endpoint is already bound to such an object")
}

fn fill<T>(slot: &mut Option<T>, value: T) -> Status {
    if slot.is_some() {
        return Err(taken());
    }
    *slot = Some(value);
    Ok(())
}

impl Endpoint {
    pub(super) fn bind_to(&self, other: AnyHandle, flags: u64) -> Status {
        match &self.role {
            Role::Alias(parent) => return parent.bind_to(other, flags),
            Role::SharedReceive => {
                return Err(
                    INVALID.because("a shared receive context reports through its endpoints; bind those")
                );
            }
            _ if self.is_enabled.load(Relaxed) => {
                return Err(BAD_STATE.because("an endpoint must be bound before it is enabled"));
            }
            _ => {}
        }
        let bound: Arc<dyn Any + Send + Sync> = if let Some(addresses) = other.get::<AddressVector>() {
            let follower = addresses.follower();
            self.configure(&addresses.domain, |ours| {
                fill(&mut ours.ledger.address_vector, addresses.index)?;
                if let Some(changes) = follower {
                    ours.ledger.reports.follow_addresses(changes);
                }
                Ok(())
            })?;
            return self.owner().addresses.set(addresses).map_err(|_| taken());
        } else if let Some(events) = other.get::<EventQueue>() {
            return self.events.set(events).map_err(|_| taken());
        } else if let Some(queue) = other.get::<Queue>() {
            self.bind_queue(&queue, flags)?;
            queue
        } else if let Some(counter) = other.get::<Counter>() {
            self.configure(&counter.domain, |ours| {
                let slots = COUNTED_EVENTS
                    .iter()
                    .zip(&mut ours.ledger.reports.bindings_mut(self.context_index).counters);
                let mut chosen = slots.filter(|(event, _)| flags & u64::from(event.bits()) != 0);
                chosen.try_for_each(|(_, slot)| fill(slot, counter.counts.clone()))
            })?;
            counter
        } else if let Some(shared) = other.get::<Self>().filter(|other| other.is_shared_receive()) {
            let sharing = Sharing { index: shared.index, forced: Default::default() };
            self.configure(&shared.domain, |ours| fill(&mut ours.ledger.sharing, sharing))?;
            shared
        } else {
            let shared = other.get::<SharedTransmit>();
            let shared =
                shared.ok_or_else(|| INVALID.because("an endpoint cannot be bound to this object"))?;
            self.configure(&shared.0, |_| Ok(()))?;
            shared
        };
        locked(&self.bound).push(bound);
        Ok(())
    }

    /// Binds something of `domain`.
    fn configure(
        &self,
        domain: &Handle<Domain>,
        work: impl FnOnce(&mut rsfab::endpoint::Endpoint) -> Status,
    ) -> Status {
        if !Arc::ptr_eq(domain, &self.domain) {
            return Err(
                Errno(FI_EDOMAIN as c_int).because("an endpoint binds only to objects of its own domain")
            );
        }
        self.inspect(work)
    }

    fn bind_queue(&self, queue: &Queue, flags: u64) -> Status {
        let directions =
            flags & if let Role::Context(_, direction) = self.role { direction } else { FI_SEND | FI_RECV };
        if flags & !(FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION) != 0 || directions == 0 {
            return Err(BAD_FLAGS.because("a completion queue is bound with FI_TRANSMIT, FI_RECV or both"));
        }
        self.configure(&queue.domain, |ours| {
            let bindings = ours.ledger.reports.bindings_mut(self.context_index);
            let transmit = (FI_SEND, &mut bindings.transmit_queue, &self.transmit);
            let receive = (FI_RECV, &mut bindings.receive_queue, &self.receive);
            for (_, slot, direction) in
                [transmit, receive].into_iter().filter(|(flag, ..)| directions & flag != 0)
            {
                fill(slot, queue.entries.clone())?;
                direction
                    .forced
                    .store(if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 }, Relaxed);
            }
            Ok(())
        })
    }

    pub(super) fn enable(&self) -> Status {
        match &self.role {
            Role::Alias(parent) => return parent.enable(),
            Role::SharedReceive => return Ok(()),
            _ => {}
        }
        let addresses = self.owner().addresses.get();
        let addresses = addresses
            .ok_or_else(|| Errno(FI_ENOAV as c_int).because("an endpoint needs an address vector"))?;
        self.inspect(|ours| {
            if ours.ledger.reports.bindings_mut(self.context_index).is_empty()
                && !matches!(self.role, Role::Scalable(_))
            {
                return Err(
                    Errno(FI_ENOCQ as c_int).because("an endpoint needs a completion queue or a counter")
                );
            }
            if let Some(sharing) = &mut ours.ledger.sharing {
                sharing.forced |= engine_flags(self.receive.forced.load(Relaxed), FI_COMPLETION);
            }
            // Another process may change a named address vector, which the fast path would miss.
            if self.context_index == 0 && !addresses.is_named() {
                self.fast_index.store(self.index, Relaxed);
            }
            self.is_enabled.store(true, Relaxed);
            Ok(())
        })
    }
}
