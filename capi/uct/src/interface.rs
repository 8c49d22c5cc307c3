//! A UCT interface: one port of the engine, and the endpoints that send through it.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::VecDeque;
use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::from_ref;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use hashbrown::HashMap;
use rsfab::api::{PeerKey, Port, locked};
use rsfab::error::{Result, catch_panic};
use rsfab::settings::Paths;

use crate::abi::*;
use crate::address::Address;
use crate::attributes::Profile;
use crate::device::Device;
use crate::endpoint::Endpoint;
use crate::estimate::Estimate;
use crate::memory::MemoryDomain;
use crate::operations::Operations;
use crate::progress;
use crate::sleep::Sleep;
use crate::ucx::{UcpInterface, ucx};

type Endpoints = HashMap<PeerKey, Vec<Rc<Endpoint>>>;

/// What differs between an [`Interface`] and an [`Alias`](crate::alias::Alias) of one. Each starts with UCX's base, and
/// UCX's handle holds one count of its `Rc`.
pub(crate) trait Iface {
    const HAS_RMA: bool;

    fn profile(&self) -> &Profile;
    /// Returns the interface that its endpoints belong to.
    fn carrier(&self) -> &Interface;

    extern "C" fn progress_enable(interface: &Self, flags: c_uint);
    extern "C" fn progress_disable(interface: &Self, flags: c_uint);
    extern "C" fn progress(interface: &Self) -> c_uint;
    extern "C" fn event_fd_get(interface: &Self, result: &mut MaybeUninit<c_int>) -> Status;
    extern "C" fn event_arm(interface: &Self, events: c_uint) -> Status;
    unsafe extern "C" fn close(interface: *const Self);
}

/// A call that a handler has made. It needs the port, and so waits until the handler has returned.
pub(crate) enum Deferred {
    Fence,
    /// The completion is that of the flush which has asked for this, or null.
    Cancel(Rc<Endpoint>, *mut Completion),
}

/// rsfab's `uct_iface_t`, which wraps one [`Port`].
///
/// UCX calls it from one thread at a time. [`progress::progress`] runs UCX's handlers and completions. Those call back
/// in, so no field may be borrowed while one of them runs. A send from a handler is refused, and so joins the pending
/// requests, which run before the poll returns.
#[repr(C)]
pub(crate) struct Interface {
    /// UCX fills this part in and changes it. It comes first, so that a pointer to it is one to the whole.
    pub base: UnsafeCell<MaybeUninit<BaseIface>>,
    pub port: Port,
    /// This is set during a poll, so that a callback cannot start another.
    pub is_progressing: Cell<bool>,
    /// These endpoints have pending requests or an unreported failure. Each poll gives every one of them a turn.
    pub waiting: RefCell<VecDeque<Rc<Endpoint>>>,
    /// This one is having its turn.
    pub running: RefCell<Option<Rc<Endpoint>>>,
    pub deferred: RefCell<Vec<Deferred>>,
    pub operations: Operations,
    pub sleep: Sleep,
    /// This holds every endpoint, by its peer. It is locked because UCP makes endpoints on another thread when some
    /// other transport has asynchronous handlers.
    endpoints: Mutex<Endpoints>,
    profile: Profile,
}

/// Runs the body of an entry point that returns a status. An error or a panic becomes `UCS_ERR_IO_ERROR`.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<Status>) -> Status {
    catch_panic(Ok(IO_ERROR), body).unwrap_or_else(|error| {
        log::warn!("{error}");
        IO_ERROR
    })
}

impl Interface {
    pub(crate) fn new(device: &Device, domain: &MemoryDomain, ucp: Option<UcpInterface>) -> Result<Self> {
        // A worker whose calls may overlap is refused, and every entry point keeps callbacks out of the port.
        let (port, description) = Port::open(device.settings(domain.settings), &domain.registry)?;
        let address = Address {
            name: description.name,
            has_memory: domain.settings.paths.contains(Paths::SHM),
            is_memory: *device == Device::Memory,
        };
        Ok(Self {
            base: MaybeUninit::zeroed().into(),
            port,
            is_progressing: Cell::new(false),
            waiting: RefCell::default(),
            running: RefCell::default(),
            deferred: RefCell::default(),
            operations: Operations::default(),
            sleep: Sleep::new(ucp),
            endpoints: Mutex::default(),
            profile: Profile {
                device: device.clone(),
                address,
                estimate: Estimate::of(device, &description),
            },
        })
    }

    pub(crate) fn endpoints(&self) -> MutexGuard<'_, Endpoints> {
        locked(&self.endpoints)
    }

    /// Orders the operations of one endpoint, or of all.
    pub(crate) fn fence(&self, endpoint: Option<&Endpoint>) -> Result<Status> {
        match endpoint {
            Some(endpoint) => endpoint.fence_pending(),
            None => {
                let (waiting, running) = (self.waiting.borrow(), self.running.borrow());
                waiting.iter().chain(&*running).for_each(|endpoint| endpoint.fence_pending());
            }
        }
        if self.port.is_calling_back() {
            self.deferred.borrow_mut().push(Deferred::Fence);
        } else {
            self.port.fence(endpoint.map(|endpoint| &endpoint.to))?;
        }
        Ok(OK)
    }
}

impl Iface for Interface {
    const HAS_RMA: bool = true;

    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn carrier(&self) -> &Self {
        self
    }

    extern "C" fn progress_enable(interface: &Self, flags: c_uint) {
        interface.sleep.is_polled.store(true, Relaxed);
        // SAFETY: the base comes first.
        unsafe { (ucx().progress_enable)(from_ref(interface).cast(), flags) }
    }

    extern "C" fn progress_disable(interface: &Self, flags: c_uint) {
        interface.sleep.is_polled.store(false, Relaxed);
        // SAFETY: the base comes first.
        unsafe { (ucx().progress_disable)(from_ref(interface).cast(), flags) }
    }

    extern "C" fn progress(interface: &Self) -> c_uint {
        progress::progress(interface)
    }

    extern "C" fn event_fd_get(interface: &Self, result: &mut MaybeUninit<c_int>) -> Status {
        give_descriptor(interface.port.descriptor(), result)
    }

    /// Arrivals and room to send both count, whichever was asked for.
    extern "C" fn event_arm(interface: &Self, _: c_uint) -> Status {
        guard(|| interface.arm())
    }

    unsafe extern "C" fn close(interface: *const Self) {
        // SAFETY: UCX is done with it, and its domain is still open. Without statistics the base owns nothing.
        guard(|| unsafe {
            (ucx().progress_disable)(interface.cast(), PROGRESS_SEND_AND_RECV);
            let domain = MemoryDomain::of((*interface.cast::<BaseIface>()).md);
            locked(&domain.networks).retain(|_, network| *network != interface);
            // If this fails the interface is leaked, because a forked child must leave its parent's port as it is.
            (*interface).port.close()?;
            drop(Rc::from_raw(interface));
            Ok(OK)
        });
    }
}

pub(crate) fn give_descriptor(descriptor: Option<BorrowedFd<'_>>, result: &mut MaybeUninit<c_int>) -> Status {
    let Some(descriptor) = descriptor else { return IO_ERROR };
    result.write(descriptor.as_raw_fd());
    OK
}

/// Reports whether all that was started has ended. Like UCX's own transports, it takes no completion.
pub(crate) extern "C" fn flush<I: Iface>(interface: &I, _: c_uint, completion: *mut Completion) -> Status {
    let Interface { port, waiting, running, operations, .. } = interface.carrier();
    guard(|| {
        if !completion.is_null() {
            return Ok(UNSUPPORTED);
        }
        let has_pending = !waiting.borrow().is_empty()
            || running.borrow().as_ref().is_some_and(|endpoint| !endpoint.pending.borrow().is_empty());
        let is_busy = port.is_calling_back() || has_pending || !operations.is_empty();
        Ok(if is_busy || !port.is_flushed()? || port.completions().waiting() > 0 { INPROGRESS } else { OK })
    })
}

pub(crate) extern "C" fn fence<I: Iface>(interface: &I, _: c_uint) -> Status {
    guard(|| interface.carrier().fence(None))
}
