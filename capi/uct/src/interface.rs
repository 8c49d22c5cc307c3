//! A UCT interface: one port of the engine, and the endpoints that send through it.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::VecDeque;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::from_ref;
use std::rc::Rc;
use std::sync::{Mutex, MutexGuard};

use hashbrown::HashMap;
use rsfab::api::{PeerKey, Port, Serialized, locked};
use rsfab::error::{Result, catch_panic};
use rsfab::settings::{Paths, Settings};
use slab::Slab;

use crate::abi::*;
use crate::device::{Address, Device, Estimate};
use crate::endpoint::{self, Endpoint};
use crate::ucx::{Version, ucx};
use crate::{attributes, component, progress};

type Endpoints = HashMap<PeerKey, Vec<Rc<Endpoint>>>;

/// A flush that has begun, and that a later poll completes.
pub(crate) struct PendingFlush {
    pub endpoint: Rc<Endpoint>,
    /// This is null once the flush has been cancelled.
    pub completion: *mut Completion,
}

/// rsfab's `uct_iface_t`, which wraps one [`Port`].
///
/// UCX makes it with [`open`], and then calls the functions of [`operations`] on it, from one thread at a time. Only
/// [`progress::progress`] runs UCX's handlers and completions. Those call back in, so no field may be borrowed while
/// one of them runs.
#[repr(C)]
pub(crate) struct Interface {
    /// UCX fills this part in and changes it. It comes first, so that a pointer to it is one to the whole.
    pub base: UnsafeCell<MaybeUninit<BaseIface>>,
    pub port: Port,
    /// This is set while the port may be running one of UCX's callbacks. A send from there is refused, and so joins the
    /// pending requests, which run before the poll returns.
    pub is_in_port: Cell<bool>,
    /// This is set during a poll, so that a callback cannot start another.
    pub is_progressing: Cell<bool>,
    /// These endpoints have pending requests or an unreported failure. Each poll gives every one of them a turn.
    pub waiting: RefCell<VecDeque<Rc<Endpoint>>>,
    /// This holds every endpoint, by its peer. It is locked because UCP makes endpoints on another thread when some
    /// other transport has asynchronous handlers.
    endpoints: Mutex<Endpoints>,
    /// The key of each flush is the token that the port was given for it.
    pub flushes: RefCell<Slab<PendingFlush>>,
    pub device: Device,
    pub address: Address,
    pub estimate: Estimate,
    internal_ops: InternalOps,
}

/// Runs the body of an entry point that returns a status. An error or a panic becomes `UCS_ERR_IO_ERROR`.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<Status>) -> Status {
    catch_panic(Ok(IO_ERROR), body).unwrap_or_else(|error| {
        log::warn!("{error}");
        IO_ERROR
    })
}

fn operations() -> IfaceOps<Interface, Endpoint> {
    let unsupported = ucx().return_unsupported;
    IfaceOps {
        ep_put_short: unsupported,
        ep_put_bcopy: unsupported,
        ep_put_zcopy: unsupported,
        ep_get_short: unsupported,
        ep_get_bcopy: unsupported,
        ep_get_zcopy: unsupported,
        ep_am_short: endpoint::am_short,
        ep_am_short_iov: endpoint::am_short_iov,
        ep_am_bcopy: endpoint::am_bcopy,
        ep_am_zcopy: unsupported,
        ep_atomic_cswap64: unsupported,
        ep_atomic_cswap32: unsupported,
        ep_atomic32_post: unsupported,
        ep_atomic64_post: unsupported,
        ep_atomic32_fetch: unsupported,
        ep_atomic64_fetch: unsupported,
        ep_tag_eager_short: unsupported,
        ep_tag_eager_bcopy: unsupported,
        ep_tag_eager_zcopy: unsupported,
        ep_tag_rndv_zcopy: unsupported,
        ep_tag_rndv_cancel: unsupported,
        ep_tag_rndv_request: unsupported,
        iface_tag_recv_zcopy: unsupported,
        iface_tag_recv_cancel: unsupported,
        ep_pending_add: endpoint::pending_add,
        ep_pending_purge: endpoint::pending_purge,
        ep_flush: endpoint::flush,
        // A fence has nothing to do, since messages arrive in order and there are no other operations.
        ep_fence: ucx().return_success,
        ep_check: unsupported,
        ep_create: endpoint::create,
        ep_connect: unsupported,
        ep_disconnect: unsupported,
        cm_ep_conn_notify: unsupported,
        ep_destroy: endpoint::destroy,
        ep_get_address: unsupported,
        ep_connect_to_ep: unsupported,
        iface_accept: unsupported,
        iface_reject: unsupported,
        iface_flush: flush,
        iface_fence: ucx().return_success,
        iface_progress_enable: ucx().progress_enable,
        iface_progress_disable: ucx().progress_disable,
        iface_progress: progress::progress,
        iface_event_fd_get: event_fd_get,
        iface_event_arm: event_arm,
        iface_close: close,
        iface_query: attributes::query,
        iface_get_device_address: attributes::device_address,
        iface_get_address: attributes::interface_address,
        iface_is_reachable: attributes::is_reachable,
    }
}

/// The interface's second table of operations, in the layout of the running version.
enum InternalOps {
    V1_13(InternalOps1_13),
    V1_22(InternalOps1_22<Interface, Endpoint>),
}

impl InternalOps {
    fn new() -> Self {
        let unsupported = ucx().return_unsupported;
        match &ucx().version {
            Version::V1_13 => Self::V1_13(InternalOps1_13 {
                iface_estimate_perf: ucx().estimate_perf,
                iface_vfs_refresh: ucx().return_success,
                ep_query: unsupported,
                ep_invalidate: unsupported,
            }),
            Version::V1_22(exports) => Self::V1_22(InternalOps1_22 {
                iface_query_v2: exports.base_iface_query_v2,
                iface_estimate_perf: ucx().estimate_perf,
                iface_vfs_refresh: ucx().return_success,
                ep_query: unsupported,
                ep_invalidate: unsupported,
                ep_connect_to_ep_v2: unsupported,
                iface_is_reachable_v2: attributes::is_reachable_v2,
                ep_is_connected: attributes::is_connected,
                ep_get_device_ep: unsupported,
                ep_put_sgl_zcopy: unsupported,
            }),
        }
    }

    fn as_ptr(&self) -> *const c_void {
        match self {
            Self::V1_13(ops) => from_ref(ops).cast(),
            Self::V1_22(ops) => from_ref(ops).cast(),
        }
    }
}

impl Interface {
    fn new(device: Device, settings: &Settings) -> Result<Self> {
        let own = device.settings(settings);
        // SAFETY: `open` refuses a worker whose calls may overlap, and `is_in_port` keeps callbacks out of the port.
        let (port, description) = Port::open(own, unsafe { Serialized::promise() })?;
        Ok(Self {
            base: MaybeUninit::zeroed().into(),
            port,
            is_in_port: Cell::new(false),
            is_progressing: Cell::new(false),
            waiting: RefCell::default(),
            endpoints: Mutex::default(),
            flushes: RefCell::default(),
            device,
            address: Address { name: description.name, has_memory: settings.paths.contains(Paths::SHM) },
            estimate: device.estimate(&description),
            internal_ops: InternalOps::new(),
        })
    }

    pub(crate) fn endpoints(&self) -> MutexGuard<'_, Endpoints> {
        locked(&self.endpoints)
    }

    /// Makes a call of the port that may run UCX's callbacks, and keeps those out of the port meanwhile.
    #[inline(always)]
    pub(crate) fn in_port<R>(&self, call: impl FnOnce(&Port) -> R) -> R {
        self.is_in_port.set(true);
        let result = call(&self.port);
        self.is_in_port.set(false);
        result
    }
}

pub(crate) unsafe extern "C" fn open(
    md: *mut Md,
    worker: *mut c_void,
    params: *const IfaceParams,
    config: *const IfaceConfig,
    opened: *mut *mut Interface,
) -> Status {
    guard(|| {
        // SAFETY: UCX found this transport by the parameters' device mode, which names a device.
        let asked = unsafe { CStr::from_ptr((*params).dev_name) }.to_bytes();
        let Some(settings) = component::settings() else { return Ok(INVALID_PARAM) };
        let Some(device) = Device::all_of(settings).find(|device| device.name().as_bytes() == asked) else {
            return Ok(NO_DEVICE);
        };
        // SAFETY: every worker that UCX makes is a private one.
        if unsafe { ucx().thread_mode(worker) } == THREAD_MODE_MULTI {
            log::warn!("a UCT worker must be single-threaded or serialized, as UCP's always are");
            return Ok(INVALID_PARAM);
        }
        let interface = Box::into_raw(Box::new(Interface::new(device, settings)?));
        // SAFETY: the base comes first and has UCX's layout. The internal table lives as long as the interface.
        unsafe {
            let mut init_count = 1;
            let status = (ucx().base_iface_init)(
                interface.cast(),
                ucx().base_iface_class,
                &mut init_count,
                from_ref(&operations()).cast(),
                (*interface).internal_ops.as_ptr(),
                md,
                worker,
                params,
                config,
            );
            if status == OK {
                opened.write(interface)
            } else {
                drop(Box::from_raw(interface))
            }
            Ok(status)
        }
    })
}

unsafe extern "C" fn close(interface: *mut Interface) {
    // SAFETY: it came from `open`, and UCX is done with it. Without statistics the base owns nothing.
    guard(|| unsafe {
        (ucx().progress_disable)(interface.cast(), PROGRESS_SEND_AND_RECV);
        // If this fails the interface is leaked, because a forked child must leave its parent's port as it is.
        (*interface).port.close()?;
        drop(Box::from_raw(interface));
        Ok(OK)
    });
}

/// Reports whether all that was sent has been delivered. Like UCX's own transports, it takes no completion.
extern "C" fn flush(interface: &Interface, _: c_uint, completion: *mut Completion) -> Status {
    guard(|| {
        if !completion.is_null() {
            return Ok(UNSUPPORTED);
        }
        let is_busy = interface.is_in_port.get() || !interface.waiting.borrow().is_empty();
        Ok(if is_busy || !interface.port.is_flushed()? { INPROGRESS } else { OK })
    })
}

extern "C" fn event_fd_get(interface: &Interface, result: &mut MaybeUninit<c_int>) -> Status {
    let Some(descriptor) = interface.port.descriptor() else { return IO_ERROR };
    result.write(descriptor.as_raw_fd());
    OK
}

/// Has the next event make the descriptor readable. Arrivals and room to send both count, whichever was asked for.
extern "C" fn event_arm(interface: &Interface, _: c_uint) -> Status {
    guard(|| {
        if interface.is_progressing.get() || !interface.port.arm()? {
            return Ok(BUSY);
        }
        // This check follows the arming, so that a peer which gets room meanwhile is seen here or wakes the caller.
        for endpoint in &*interface.waiting.borrow() {
            if endpoint.is_ready()? {
                return Ok(BUSY);
            }
        }
        Ok(OK)
    })
}
