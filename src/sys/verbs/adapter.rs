//! An open device with a protection domain and a completion channel, and the routes from it.

use std::io;
use std::mem::zeroed;
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rustix::fs::{OFlags, fcntl_setfl};

use super::abi::*;
use super::library::*;
use super::ports::Context;
use super::{Costs, checked, made};

const HOP_LIMIT: u8 = 64;

/// An open RDMA device, with the descriptors that it costs.
pub(super) struct Device {
    pub(super) channel: *mut ibv_comp_channel,
    pub(super) context: Context,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for Device {}
// SAFETY: libibverbs is thread safe.
unsafe impl Sync for Device {}

/// A protection domain on an open RDMA device. Every queue, registration and address handle that is made in it holds it
/// in an `Arc`.
pub(crate) struct Adapter {
    pub(super) domain: NonNull<ibv_pd>,
    pub(super) device: Arc<Device>,
    pub(super) limits: ibv_device_attr,
    pub costs: Costs,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for Adapter {}
// SAFETY: libibverbs is thread safe.
unsafe impl Sync for Adapter {}

/// An asynchronous event of the device. Those of a port carry its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    PortDown(u8),
    PortUp(u8),
    NewLid(u8),
    NewGids(u8),
    DeviceFailed,
    Other,
}

impl Adapter {
    pub(crate) fn open(device: &str) -> io::Result<Arc<Self>> {
        let context = Context::open(device)?;
        let limits = context.attributes()?;
        // SAFETY: the context is open.
        let channel = made(unsafe { ibv_create_comp_channel(context.0.as_ptr()) })?.as_ptr();
        let adapter = Self::on(Arc::new(Device { channel, context }), limits)?;
        fcntl_setfl(adapter.notifications(), OFlags::NONBLOCK)?;
        fcntl_setfl(adapter.events(), OFlags::NONBLOCK)?;
        Ok(adapter)
    }

    /// Returns an adapter on the same device, with a protection domain and costs of its own. It takes no descriptor,
    /// and no remote key of one is valid on a queue pair of the other.
    pub(crate) fn with_own_domain(&self) -> io::Result<Arc<Self>> {
        Self::on(self.device.clone(), self.limits)
    }

    fn on(device: Arc<Device>, limits: ibv_device_attr) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let domain = made(unsafe { ibv_alloc_pd(device.context.0.as_ptr()) })?;
        Ok(Arc::new(Self { domain, device, limits, costs: Costs::default() }))
    }

    /// Returns the most entries that a queue pair's queue and its completion queue can both have.
    pub(crate) fn deepest_queue(&self) -> usize {
        self.limits.max_qp_wr.min(self.limits.max_cqe) as usize
    }

    /// Returns a port's partition keys, by index. A key of 0 marks an entry that is not in use.
    pub(crate) fn partition_keys(&self, port: u8) -> io::Result<Vec<u16>> {
        let read = |index| {
            let mut key = 0;
            // SAFETY: the context is open and the key writable.
            checked(unsafe { ibv_query_pkey(self.device.context.0.as_ptr(), port, index, &mut key) })?;
            Ok(u16::from_be(key))
        };
        (0..self.device.context.port(port)?.pkey_tbl_len.into()).map(read).collect()
    }

    /// Returns a descriptor that is readable once a completion queue that was armed has a new entry.
    pub(crate) fn notifications(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.device.channel).fd) }
    }

    pub(crate) fn clear_notifications(&self) {
        let mut queue = null_mut();
        let mut context = null_mut();
        // SAFETY: a queue cannot be destroyed between the two calls, since that waits for the second.
        unsafe {
            while ibv_get_cq_event(self.device.channel, &mut queue, &mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
            }
        }
    }

    /// Returns a descriptor that is readable while [`Self::next_event`] has something.
    pub(crate) fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.device.context.0.as_ref().async_fd) }
    }

    pub(crate) fn next_event(&self) -> Option<Event> {
        use ibv_event_type::*;
        // SAFETY: an event is plain data, which the call fills. The port's number counts only for a port's events.
        let (kind, port) = unsafe {
            let mut event: ibv_async_event = zeroed();
            checked(ibv_get_async_event(self.device.context.0.as_ptr(), &mut event)).ok()?;
            let read = (event.event_type, event.element.port_num as u8);
            ibv_ack_async_event(&mut event);
            read
        };
        Some(match kind {
            IBV_EVENT_PORT_ERR => Event::PortDown(port),
            IBV_EVENT_PORT_ACTIVE => Event::PortUp(port),
            IBV_EVENT_LID_CHANGE => Event::NewLid(port),
            IBV_EVENT_GID_CHANGE => Event::NewGids(port),
            IBV_EVENT_DEVICE_FATAL => Event::DeviceFailed,
            _ => Event::Other,
        })
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain holds this adapter, and so is gone.
        unsafe { ibv_dealloc_pd(self.domain.as_ptr()) };
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever was made on the channel holds an adapter, which holds this device, and so is gone.
        unsafe { ibv_destroy_comp_channel(self.channel) };
    }
}

/// The way from one of our ports to one of a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub port: u8,
    pub own_gid_index: u8,
    pub service_level: u8,
    pub traffic_class: u8,
    pub lid: u16,
    /// This is unspecified where the LID is enough.
    pub gid: Ipv6Addr,
}

impl Route {
    pub(super) fn attributes(&self) -> ibv_ah_attr {
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: self.gid.octets() },
            flow_label: 0,
            sgid_index: self.own_gid_index,
            hop_limit: HOP_LIMIT,
            traffic_class: self.traffic_class,
        };
        ibv_ah_attr {
            // SAFETY: the header is plain data.
            grh: if self.gid.is_unspecified() { unsafe { zeroed() } } else { grh },
            dlid: self.lid,
            sl: self.service_level,
            src_path_bits: 0,
            static_rate: 0,
            is_global: u8::from(!self.gid.is_unspecified()),
            port_num: self.port,
        }
    }
}

pub(crate) struct AddressHandle {
    pub(super) handle: NonNull<ibv_ah>,
    _adapter: Arc<Adapter>,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for AddressHandle {}

impl AddressHandle {
    /// Makes a handle for a route. On Ethernet this blocks until the peer's MAC address is known, or for a second or
    /// more.
    pub(crate) fn new(adapter: Arc<Adapter>, route: Route) -> io::Result<Self> {
        // SAFETY: the domain is there.
        let handle = made(unsafe { ibv_create_ah(adapter.domain.as_ptr(), &mut route.attributes()) })?;
        Ok(Self { handle, _adapter: adapter })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: it is ours. A send that still names it fails, and no worse.
        unsafe { ibv_destroy_ah(self.handle.as_ptr()) };
    }
}
