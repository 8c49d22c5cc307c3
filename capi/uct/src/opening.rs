//! Opens an interface, and gives UCX its tables of operations.

use std::ffi::{CStr, c_void};
use std::ptr::from_ref;
use std::rc::Rc;
use std::sync::OnceLock;

use rsfab::api::locked;

use crate::abi::*;
use crate::alias::Alias;
use crate::device::Device;
use crate::endpoint::{self, Endpoint};
use crate::interface::{self, Iface, Interface, guard};
use crate::memory::MemoryDomain;
use crate::ucx::{UcpInterface, ucx};
use crate::{atomics, attributes, messages, rma};

fn operations<I: Iface>() -> IfaceOps<I, Endpoint> {
    let unsupported = ucx().return_unsupported;
    IfaceOps {
        ep_put_short: rma::put_short,
        ep_put_bcopy: rma::put_bcopy,
        ep_put_zcopy: rma::put_zcopy,
        ep_get_short: unsupported,
        ep_get_bcopy: rma::get_bcopy,
        ep_get_zcopy: rma::get_zcopy,
        ep_am_short: messages::am_short,
        ep_am_short_iov: messages::am_short_iov,
        ep_am_bcopy: messages::am_bcopy,
        ep_am_zcopy: messages::am_zcopy,
        ep_atomic_cswap64: atomics::compare_and_swap,
        ep_atomic_cswap32: atomics::compare_and_swap,
        ep_atomic32_post: atomics::post,
        ep_atomic64_post: atomics::post,
        ep_atomic32_fetch: atomics::fetch,
        ep_atomic64_fetch: atomics::fetch,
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
        ep_fence: endpoint::fence,
        ep_check: unsupported,
        ep_create: endpoint::create::<I>,
        ep_connect: unsupported,
        ep_disconnect: unsupported,
        cm_ep_conn_notify: unsupported,
        ep_destroy: endpoint::destroy,
        ep_get_address: unsupported,
        ep_connect_to_ep: unsupported,
        iface_accept: unsupported,
        iface_reject: unsupported,
        iface_flush: interface::flush,
        iface_fence: interface::fence,
        iface_progress_enable: I::progress_enable,
        iface_progress_disable: I::progress_disable,
        iface_progress: I::progress,
        iface_event_fd_get: I::event_fd_get,
        iface_event_arm: I::event_arm,
        iface_close: I::close,
        iface_query: attributes::query,
        iface_get_device_address: attributes::device_address,
        iface_get_address: attributes::interface_address,
        iface_is_reachable: attributes::is_reachable,
    }
}

/// Returns the second table, in the order of the running version.
fn internal_operations<I: Iface>() -> Vec<usize> {
    let function = |slot: &InternalOp| match slot {
        InternalOp::Query => ucx().base_iface_query_v2.expect("it was looked up for this slot"),
        InternalOp::Estimate => attributes::estimate::<I> as AnyFunction,
        InternalOp::Refresh => ucx().return_success as AnyFunction,
        InternalOp::Reachable => attributes::is_reachable_v2::<I> as AnyFunction,
        InternalOp::Connected => attributes::is_connected as AnyFunction,
        InternalOp::Other => ucx().return_unsupported as AnyFunction,
    };
    ucx().version.internal_ops().iter().map(|slot| function(slot).expose_provenance()).collect()
}

/// The arguments with which UCX opens an interface.
#[derive(Clone, Copy)]
struct Opening {
    md: *mut Md,
    worker: *mut c_void,
    params: *const IfaceParams,
    config: *const IfaceConfig,
    opened: *mut *const c_void,
}

impl Opening {
    /// Has UCX fill in the base of an interface, and hands the interface over. UCX keeps a pointer to `table`.
    ///
    /// # Safety
    /// The fields are the arguments of [`open`].
    unsafe fn finish<I: Iface>(self, interface: Rc<I>, table: &'static OnceLock<Vec<usize>>) -> Status {
        let mut init_count = 1;
        // SAFETY: the base comes first, has UCX's layout, and lies in a cell.
        unsafe {
            let status = (ucx().base_iface_init)(
                Rc::as_ptr(&interface).cast_mut().cast(),
                ucx().base_iface_class,
                &mut init_count,
                from_ref(&operations::<I>()).cast(),
                table.get_or_init(internal_operations::<I>).as_ptr().cast(),
                self.md,
                self.worker,
                self.params,
                self.config,
            );
            if status == OK {
                self.opened.write(Rc::into_raw(interface).cast());
            }
            status
        }
    }
}

pub(crate) unsafe extern "C" fn open(
    md: *mut Md,
    worker: *mut c_void,
    params: *const IfaceParams,
    config: *const IfaceConfig,
    opened: *mut *const c_void,
) -> Status {
    static INTERFACE_TABLE: OnceLock<Vec<usize>> = OnceLock::new();
    static ALIAS_TABLE: OnceLock<Vec<usize>> = OnceLock::new();
    let opening = Opening { md, worker, params, config, opened };
    // SAFETY: UCX found this transport by the parameters' device mode, which names a device. Every worker that it makes
    // is a private one. An interface is among the networks only while UCX's handle holds a count of it, and that count
    // is changed only by its worker's thread.
    guard(|| unsafe {
        let domain = MemoryDomain::of(md);
        let asked = CStr::from_ptr((*params).dev_name).to_bytes();
        let Some(device) = domain.devices.iter().find(|device| device.to_string().as_bytes() == asked) else {
            return Ok(NO_DEVICE);
        };
        if ucx().thread_mode(worker) == THREAD_MODE_MULTI {
            log::warn!("a UCT worker must be single-threaded or serialized, as UCP's always are");
            return Ok(INVALID_PARAM);
        }
        let ucp = UcpInterface::of(params);
        let network = locked(&domain.networks).get(&worker).copied();
        if let Some(network) = network.filter(|_| device.is_card() && ucp.is_some()) {
            Rc::increment_strong_count(network);
            return Ok(opening.finish(Rc::new(Alias::new(device, Rc::from_raw(network))?), &ALIAS_TABLE));
        }
        let interface = Rc::new(Interface::new(device, domain, ucp)?);
        let handle = Rc::as_ptr(&interface);
        let status = opening.finish(interface, &INTERFACE_TABLE);
        if status == OK && *device == Device::Network {
            locked(&domain.networks).insert(worker, handle);
        }
        Ok(status)
    })
}
