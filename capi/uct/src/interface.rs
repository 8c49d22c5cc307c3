//! A UCT interface: one port of the engine, and the endpoints that send through it.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::VecDeque;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};

use hashbrown::HashMap;
use rsfab::active::Port;
use rsfab::error::{Result, catch_panic};
use rsfab::settings::{Paths, Settings};
use rsfab::sys::lock::Serialized;
use rsfab::sys::locked;
use rsfab::transport::name::PeerKey;
use slab::Slab;

use crate::abi::*;
use crate::device::{Address, Device, Estimate};
use crate::endpoint::{self, Endpoint};
use crate::ucx::{Version, ucx};
use crate::{attributes, component, progress};

type Endpoints = HashMap<PeerKey, Vec<Rc<Endpoint>>>;

/// UCX's callbacks call back in, so nothing here is borrowed across one.
#[repr(C)]
pub struct Interface {
    /// UCX's own part, which it fills and changes.
    pub base: UnsafeCell<MaybeUninit<BaseIface>>,
    pub port: Arc<Port>,
    /// The port is running one of UCX's callbacks. A send from there is refused, and so joins the pending ones,
    /// which leave before the poll returns.
    pub is_in_port: Cell<bool>,
    pub is_progressing: Cell<bool>,
    /// The endpoints with pending requests or an unreported failure, in turn.
    pub waiting: RefCell<VecDeque<Rc<Endpoint>>>,
    /// Locked, because beside a transport with asynchronous handlers UCP makes endpoints on another thread.
    endpoints: Mutex<Endpoints>,
    /// By token. The completion is null once it has been cancelled.
    pub flushes: RefCell<Slab<(Rc<Endpoint>, *mut Completion)>>,
    pub device: Device,
    pub address: Address,
    pub estimate: Estimate,
    internal_ops: InternalOps,
}

/// The body of an entry point that returns a status.
#[inline(always)]
pub fn guard(body: impl FnOnce() -> Result<Status>) -> Status {
    catch_panic(Ok(IO_ERROR), body).unwrap_or_else(|error| {
        log::warn!("{error}");
        IO_ERROR
    })
}

fn operations() -> IfaceOps {
    let (unsupported, succeeding) = (ucx().unsupported(), ucx().succeeding());
    IfaceOps {
        put_and_get: [unsupported; _],
        ep_am_short: endpoint::send_short as Function,
        ep_am_short_iov: endpoint::send_pieces as Function,
        ep_am_bcopy: endpoint::send_packed as Function,
        zcopy_atomics_and_tags: [unsupported; _],
        ep_pending_add: endpoint::add_pending as Function,
        ep_pending_purge: endpoint::purge_pending as Function,
        ep_flush: endpoint::flush as Function,
        // Messages arrive in order, and there are no other operations.
        ep_fence: succeeding,
        ep_check: unsupported,
        ep_create: endpoint::create as Function,
        connection_management: [unsupported; _],
        ep_destroy: endpoint::destroy as Function,
        connections_to_ep: [unsupported; _],
        iface_flush: flush as Function,
        iface_fence: succeeding,
        iface_progress_enable: ucx().symbol(c"uct_base_iface_progress_enable"),
        iface_progress_disable: ucx().progress_disable as Function,
        iface_progress: progress::progress as Function,
        iface_event_fd_get: descriptor as Function,
        iface_event_arm: arm as Function,
        iface_close: close as Function,
        iface_query: attributes::query as Function,
        iface_get_device_address: attributes::device_address as Function,
        iface_get_address: attributes::interface_address as Function,
        iface_is_reachable: attributes::is_reachable as Function,
    }
}

fn internal_operations() -> InternalOps {
    let (estimate, refresh) = (ucx().symbol(c"uct_base_iface_estimate_perf"), ucx().succeeding());
    let mut table: InternalOps = [ucx().unsupported(); _];
    match ucx().version {
        Version::V1_13 => table[..2].copy_from_slice(&[estimate, refresh]),
        Version::V1_22 => {
            table[..3].copy_from_slice(&[ucx().symbol(c"uct_iface_base_query_v2"), estimate, refresh]);
            (table[6], table[7]) =
                (attributes::is_reachable_v2 as Function, attributes::is_connected as Function);
        }
    }
    table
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
            internal_ops: internal_operations(),
        })
    }

    pub fn endpoints(&self) -> MutexGuard<'_, Endpoints> {
        locked(&self.endpoints)
    }

    /// Runs a call of the port that runs UCX's callbacks.
    #[inline(always)]
    pub fn in_port<R>(&self, call: impl FnOnce(&Port) -> R) -> R {
        self.is_in_port.set(true);
        let result = call(&self.port);
        self.is_in_port.set(false);
        result
    }
}

pub unsafe extern "C" fn open(
    md: *mut Md,
    worker: *mut c_void,
    params: *const IfaceParams,
    config: *const c_void,
    opened: *mut *mut Interface,
) -> Status {
    guard(|| {
        // SAFETY: UCX found this transport by the parameters' device mode, which names a device.
        let (asked, mode) =
            unsafe { (CStr::from_ptr((*params).dev_name).to_bytes(), ucx().thread_mode(worker)) };
        let Some(settings) = component::settings() else { return Ok(INVALID_PARAM) };
        let Some(device) = Device::all_of(settings).find(|device| device.name().as_bytes() == asked) else {
            return Ok(NO_DEVICE);
        };
        if mode == THREAD_MODE_MULTI {
            log::warn!("a UCT worker must be single-threaded or serialized, as UCP's always are");
            return Ok(INVALID_PARAM);
        }
        let interface = Box::into_raw(Box::new(Interface::new(device, settings)?));
        // SAFETY: the base comes first and has UCX's layout. The internal table lives as long as the interface.
        unsafe {
            let (class, internal) =
                (ucx().symbol(c"uct_base_iface_t_class").cast(), &(*interface).internal_ops);
            let status = (ucx().base_iface_init)(
                interface.cast(),
                class,
                &mut 1,
                &operations(),
                internal,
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
        // On failure it is leaked: a forked child must leave its parent's port as it is.
        (*interface).port.close()?;
        drop(Box::from_raw(interface));
        Ok(OK)
    });
}

/// Like UCX's own transports, it takes no completion.
extern "C" fn flush(interface: &Interface, _: c_uint, completion: *mut Completion) -> Status {
    guard(|| {
        if !completion.is_null() {
            return Ok(UNSUPPORTED);
        }
        let is_busy = interface.is_in_port.get() || !interface.waiting.borrow().is_empty();
        Ok(if is_busy || !interface.port.is_flushed()? { INPROGRESS } else { OK })
    })
}

extern "C" fn descriptor(interface: &Interface, result: &mut MaybeUninit<c_int>) -> Status {
    interface
        .port
        .descriptor()
        .map(|descriptor| result.write(descriptor.as_raw_fd()))
        .map_or(IO_ERROR, |_| OK)
}

/// Either kind of event wakes for both.
extern "C" fn arm(interface: &Interface, _: c_uint) -> Status {
    guard(|| {
        if interface.is_progressing.get() || !interface.port.arm()? {
            return Ok(BUSY);
        }
        // Only after arming, so that a peer which becomes clear is seen by one or the other.
        for endpoint in &*interface.waiting.borrow() {
            if endpoint.can_go_on()? {
                return Ok(BUSY);
            }
        }
        Ok(OK)
    })
}
