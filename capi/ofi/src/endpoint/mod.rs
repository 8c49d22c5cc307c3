//! `fid_ep`: endpoints, and the aliases and contexts that post to one.

pub(crate) mod atomic;
mod binding;
pub(crate) mod collective;
mod connected;
pub(crate) mod deferred;
pub(crate) mod descriptor;
pub(crate) mod extension;
mod group;
pub(crate) mod identity;
pub(crate) mod local_memory;
mod message;
pub(crate) mod open;
mod options;
mod placement;
mod receive;
mod rma;
pub(crate) mod shared_contexts;
mod tagged;
mod transfer;
mod transmit;
mod triggered;

use std::any::Any;
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use rsfab::api::{self, ContextIndex, EndpointOptions, Side};

use crate::abi::*;
use crate::address_vector::AddressVector;
use crate::domain::Domain;
use crate::event_queue::{EventQueue, Events};
use crate::info::supported::{RECEIVE_DEFAULTS, TRANSMIT_DEFAULTS};
use crate::object::*;
use crate::status::*;
use connected::Ends;
use options::SizeLimits;
use transfer::check_flags;

/// The operation flags of an endpoint's transmit side, or of its receive side.
struct SideFlags {
    /// These apply to the calls that take no flags.
    default_flags: AtomicU64,
    /// These are added to every call but an inject: `FI_COMPLETION`, unless the queue was bound as selective.
    forced_flags: AtomicU64,
}

/// Which of libfabric's objects a `fid_ep` stands for.
enum Role {
    /// It was opened by `fi_endpoint`.
    Plain,
    /// It was opened by `fi_scalable_ep`, and has that many contexts to open.
    Scalable { transmit_contexts: usize, receive_contexts: usize },
    /// It was opened by `fi_ep_alias`, and differs from its parent only in its default flags.
    Alias { parent: Handle<Endpoint> },
    /// It is a transmit or a receive context of a scalable endpoint.
    Context { parent: Handle<Endpoint>, side: Side },
    /// It was opened by `fi_srx_context`.
    SharedReceive,
}

/// The object behind a `fid_ep`, in any [`Role`].
///
/// The application opens it (`open`), binds and enables it (`binding`), and then posts operations through the tables in
/// `message`, `tagged`, `rma`, `atomic` and `collective`. It holds only what is libfabric's own, such as flags and
/// bound handles. The operations' state is in the engine.
pub(crate) struct Endpoint {
    /// It is set once the endpoint has been opened in the engine, which `placement` decides.
    backing: OnceLock<api::Endpoint>,
    /// It is opened with these. They are dropped when it is enabled.
    options: Mutex<Option<Box<EndpointOptions>>>,
    /// A shared receive context posts to these instead.
    shared_receives: Option<api::SharedReceives>,
    /// Only the owner of an `FI_EP_MSG` endpoint has these.
    ends: Option<Box<Mutex<Ends>>>,
    /// It is set once `fi_setopt` has lowered one.
    size_limits: OnceLock<Box<SizeLimits>>,
    transmit: SideFlags,
    receive: SideFlags,
    caps: u64,
    role: Role,
    is_enabled: AtomicBool,
    domain: Handle<Domain>,
    /// Only the [`owner`](Self::owner) has this set.
    addresses: OnceLock<Handle<AddressVector>>,
    events: OnceLock<Handle<EventQueue>>,
    /// The bound queues, counters and shared contexts are held here, so that they cannot be closed first.
    bound: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl FidClass for Endpoint {
    type Fid = fid_ep;
    const CLASS: u32 = FI_CLASS_EP;
    const OTHER_CLASSES: &[u32] = &[FI_CLASS_SEP, FI_CLASS_TX_CTX, FI_CLASS_RX_CTX, FI_CLASS_SRX_CTX];

    fn is_in_own_process(&self) -> bool {
        self.domain.engine.is_in_own_process()
    }

    fn close(&self) -> Status {
        match (&self.role, self.backing.get(), &self.shared_receives) {
            (Role::Alias { .. }, ..) | (_, None, None) => {}
            (Role::Context { side, .. }, Some(context), _) => context.close_context(*side)?,
            (_, Some(endpoint), _) => endpoint.close()?,
            (_, None, Some(shared)) => shared.close()?,
        }
        self.forget_connection();
        Ok(())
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
                    check_flags(*flags & FI_COMMIT_COMPLETE)?;
                    self.set_default_flags(side_named_by(*flags)?, *flags);
                    return Ok(());
                }
                *flags = self.side_flags(side_named_by(*flags)?).default_flags.load(Relaxed);
                Ok(())
            }
            // SAFETY: the command takes that structure.
            FI_ALIAS => unsafe { open::open_alias(self, required(argument.cast(), "alias")?) },
            _ => Err(UNSUPPORTED),
        }
    }
}

impl Endpoint {
    /// Returns which context of a scalable endpoint or of a hub this is, or 0 for any other endpoint.
    #[inline(always)]
    fn context_index(&self) -> ContextIndex {
        self.backing.get().map_or(0, api::Endpoint::context_index)
    }

    fn is_connected_type(&self) -> bool {
        self.owner().ends.is_some()
    }

    /// Returns the endpoint that has the name and the address vector: for an alias or a context, its ancestor.
    fn owner(&self) -> &Self {
        match &self.role {
            Role::Alias { parent } | Role::Context { parent, .. } => parent.owner(),
            _ => self,
        }
    }

    /// Returns the nearest event queue that is bound: to this endpoint, to a parent, or to the domain.
    fn events(&self) -> Option<Arc<Events>> {
        match (self.events.get(), &self.role) {
            (Some(queue), _) => Some(queue.events.clone()),
            (None, Role::Alias { parent } | Role::Context { parent, .. }) => parent.events(),
            (None, _) => self.domain.events.get().cloned(),
        }
    }

    fn is_shared_receive(&self) -> bool {
        self.shared_receives.is_some()
    }

    fn side_flags(&self, side: Side) -> &SideFlags {
        match side {
            Side::Transmit => &self.transmit,
            Side::Receive => &self.receive,
        }
    }

    /// Sets the default flags of one side, leaving out those that cannot be defaults there.
    fn set_default_flags(&self, side: Side, flags: u64) {
        let allowed = match side {
            Side::Transmit => TRANSMIT_DEFAULTS,
            Side::Receive => RECEIVE_DEFAULTS,
        };
        self.side_flags(side).default_flags.store(flags & allowed, Relaxed);
    }

    /// Checks that the endpoint is enabled, and takes in other processes' changes to a named address vector.
    #[inline(always)]
    fn prepare_to_post(&self) -> Status<&Self> {
        if !self.is_enabled.load(Relaxed) {
            self.enable_alias()?;
        }
        if let Some(addresses) = self.owner().addresses.get().filter(|addresses| addresses.is_named()) {
            addresses.refresh()?;
        }
        Ok(self)
    }

    /// An alias is never enabled by a call of its own. It takes its parent's state here, at its first operation.
    #[cold]
    fn enable_alias(&self) -> Status {
        let Role::Alias { parent } = &self.role else {
            return Err(BAD_STATE.because("the endpoint is not enabled"));
        };
        parent.prepare_to_post()?;
        self.transmit.forced_flags.store(parent.transmit.forced_flags.load(Relaxed), Relaxed);
        self.receive.forced_flags.store(parent.receive.forced_flags.load(Relaxed), Relaxed);
        if parent.backing.get().is_some_and(api::Endpoint::has_fast_path) {
            self.backing_endpoint()?.enable_fast_path();
        }
        self.is_enabled.store(true, Relaxed);
        Ok(())
    }
}

/// Returns the side that `FI_TRANSMIT` or `FI_RECV` among `flags` names.
fn side_named_by(flags: u64) -> Status<Side> {
    match flags & (FI_SEND | FI_RECV) {
        FI_SEND => Ok(Side::Transmit),
        FI_RECV => Ok(Side::Receive),
        _ => Err(INVALID.because("operation flags belong to either FI_TRANSMIT or FI_RECV")),
    }
}
