//! `fid_ep`: endpoints, and the aliases and contexts that post to one.

pub(crate) mod atomic;
mod binding;
pub(crate) mod collective;
pub(crate) mod deferred;
pub(crate) mod extension;
pub(crate) mod local;
mod message;
pub(crate) mod opening;
mod options;
mod rma;
mod tagged;
mod transfer;

use std::any::Any;
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use rsfab::api::{self, Side};

use crate::abi::*;
use crate::address_vector::AddressVector;
use crate::domain::Domain;
use crate::event_queue::{EventQueue, Events};
use crate::info::offer::{RECEIVE_DEFAULTS, TRANSMIT_DEFAULTS};
use crate::object::*;
use crate::status::*;

/// The flags of one direction.
struct Direction {
    /// For calls that take none.
    defaults: AtomicU64,
    /// `FI_COMPLETION`, unless completions are selective.
    forced: AtomicU64,
}

enum Role {
    Plain,
    /// With its numbers of transmit and of receive contexts.
    Scalable([usize; 2]),
    Alias(Handle<Endpoint>),
    /// With `FI_SEND` or `FI_RECV`.
    Context(Handle<Endpoint>, u64),
    SharedReceive,
}

/// What a handle posts to.
enum Backing {
    Endpoint(api::Endpoint),
    SharedReceives(api::SharedReceives),
}

pub(crate) struct Endpoint {
    backing: Backing,
    transmit: Direction,
    receive: Direction,
    caps: u64,
    role: Role,
    is_enabled: AtomicBool,
    domain: Handle<Domain>,
    addresses: OnceLock<Handle<AddressVector>>,
    events: OnceLock<Handle<EventQueue>>,
    /// What else must stay open for as long as this.
    bound: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Kind for Endpoint {
    type Fid = fid_ep;
    const CLASS: u32 = FI_CLASS_EP;
    const OTHER_CLASSES: &[u32] = &[FI_CLASS_SEP, FI_CLASS_TX_CTX, FI_CLASS_RX_CTX, FI_CLASS_SRX_CTX];

    fn engine(&self) -> Option<&rsfab::api::Domain> {
        Some(&self.domain.engine)
    }

    fn close(&self) -> Status {
        let closed = match (&self.role, &self.backing) {
            (Role::Alias(_), _) => Ok(()),
            (Role::Context(_, FI_SEND), Backing::Endpoint(context)) => context.close_context(Side::Transmit),
            (Role::Context(..), Backing::Endpoint(context)) => context.close_context(Side::Receive),
            (_, Backing::Endpoint(endpoint)) => endpoint.close(),
            (_, Backing::SharedReceives(shared)) => shared.close(),
        };
        Ok(closed?)
    }

    fn bind(&self, other: AnyHandle, flags: u64) -> Status {
        self.bind_to(other, flags)
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        match command {
            FI_ENABLE => self.enable(),
            FI_GETOPSFLAG | FI_SETOPSFLAG => {
                // SAFETY: both commands take a pointer to the flags.
                let flags = unsafe { argument.cast::<u64>().as_mut() }.ok_or(INVALID)?;
                if command == FI_SETOPSFLAG {
                    return self.set_defaults(*flags);
                }
                *flags = self.direction(*flags)?.0.defaults.load(Relaxed);
                Ok(())
            }
            // SAFETY: the command takes that structure.
            FI_ALIAS => unsafe { opening::open_alias(self, required(argument.cast(), "alias")?) },
            _ => Err(UNSUPPORTED),
        }
    }
}

impl Endpoint {
    /// Returns the engine's endpoint, which a shared receive context does not have.
    #[inline(always)]
    fn backing_endpoint(&self) -> Status<&api::Endpoint> {
        match &self.backing {
            Backing::Endpoint(endpoint) => Ok(endpoint),
            Backing::SharedReceives(_) => Err(UNSUPPORTED),
        }
    }

    /// Says which context of a scalable endpoint it is.
    #[inline(always)]
    fn context_index(&self) -> u8 {
        self.backing_endpoint().map_or(0, api::Endpoint::context_index)
    }

    /// The one that has the name and the address vector.
    fn owner(&self) -> &Self {
        match &self.role {
            Role::Alias(parent) | Role::Context(parent, _) => parent.owner(),
            _ => self,
        }
    }

    /// Where its events go: to the nearest queue that is bound.
    fn events(&self) -> Option<Arc<Events>> {
        match (self.events.get(), &self.role) {
            (Some(queue), _) => Some(queue.events.clone()),
            (None, Role::Alias(parent) | Role::Context(parent, _)) => parent.events(),
            (None, _) => self.domain.events.get().cloned(),
        }
    }

    fn is_shared_receive(&self) -> bool {
        matches!(self.backing, Backing::SharedReceives(_))
    }

    /// The direction that `flags` names, and the defaults that it allows.
    fn direction(&self, flags: u64) -> Status<(&Direction, u64)> {
        match flags & (FI_SEND | FI_RECV) {
            FI_SEND => Ok((&self.transmit, TRANSMIT_DEFAULTS)),
            FI_RECV => Ok((&self.receive, RECEIVE_DEFAULTS)),
            _ => Err(INVALID.because("operation flags belong to either FI_TRANSMIT or FI_RECV")),
        }
    }

    fn set_defaults(&self, flags: u64) -> Status {
        self.direction(flags).map(|(direction, allowed)| direction.defaults.store(flags & allowed, Relaxed))
    }

    /// What every transfer that does not take the fast path starts with.
    fn ready(&self) -> Status<&Self> {
        if !self.is_enabled.load(Relaxed) {
            let Role::Alias(parent) = &self.role else {
                return Err(BAD_STATE.because("the endpoint is not enabled"));
            };
            parent.ready()?;
            self.transmit.forced.store(parent.transmit.forced.load(Relaxed), Relaxed);
            self.receive.forced.store(parent.receive.forced.load(Relaxed), Relaxed);
            if parent.backing_endpoint().is_ok_and(api::Endpoint::has_fast_path) {
                self.backing_endpoint()?.enable_fast_path();
            }
            self.is_enabled.store(true, Relaxed);
        }
        self.owner().addresses.get().map_or(Ok(()), |addresses| addresses.catch_up()).map(|()| self)
    }
}
