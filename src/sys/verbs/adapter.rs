//! An open device with a protection domain and a completion channel, and the routes from it.

use std::io;
use std::mem::zeroed;
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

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
    has_failed: AtomicBool,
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
    /// The port may have come up, or have another LID, other GIDs or other partitions.
    PortChanged(u8),
    /// The queue pair with this number has stopped.
    QueuePairFailed(u32),
    /// A completion queue or a shared receive queue is of no more use.
    QueueFailed,
    DeviceFailed,
    Other,
}

impl Adapter {
    pub(crate) fn open(device: &str) -> io::Result<Arc<Self>> {
        let context = Context::open(device)?;
        let limits = context.attributes()?;
        // SAFETY: the context is open.
        let channel = made(unsafe { ibv_create_comp_channel(context.0.as_ptr()) })?.as_ptr();
        let adapter = Self::on(Arc::new(Device { channel, context, has_failed: false.into() }), limits)?;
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

    /// Returns the most entries that a shared receive queue can have, which is 0 if there are none.
    pub(crate) fn deepest_shared_queue(&self) -> usize {
        if self.limits.max_srq > 0 { self.limits.max_srq_wr as usize } else { 0 }
    }

    pub(crate) fn deepest_completion_queue(&self) -> usize {
        self.limits.max_cqe as usize
    }

    /// Notes that the device has refused what a working one never does, such as a poll.
    #[cold]
    pub(super) fn note_failure(&self) {
        self.device.has_failed.store(true, Relaxed);
    }

    /// Whether that has happened, in any protection domain on the device.
    pub(crate) fn has_failed(&self) -> bool {
        self.device.has_failed.load(Relaxed)
    }

    /// Lists a port's partition keys, by index. A key of 0 marks an entry that is not in use or cannot be read. Each
    /// is read from a file, and only when it is asked for.
    pub(crate) fn partition_keys(&self, port: u8) -> io::Result<impl Iterator<Item = u16>> {
        let read = move |index| {
            let mut key = 0;
            // SAFETY: the context is open and the key writable.
            let status = unsafe { ibv_query_pkey(self.device.context.0.as_ptr(), port, index, &mut key) };
            if status == 0 { u16::from_be(key) } else { 0 }
        };
        Ok((0..self.device.context.port(port)?.pkey_tbl_len.into()).map(read))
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
        // SAFETY: an event is plain data, which the call fills. Its type says which element it has, and an object
        // cannot be destroyed until its event is acknowledged.
        unsafe {
            let mut event: ibv_async_event = zeroed();
            checked(ibv_get_async_event(self.device.context.0.as_ptr(), &mut event)).ok()?;
            let read = match event.event_type {
                IBV_EVENT_PORT_ERR => Event::PortDown(event.element.port_num as u8),
                IBV_EVENT_PORT_ACTIVE
                | IBV_EVENT_LID_CHANGE
                | IBV_EVENT_GID_CHANGE
                | IBV_EVENT_PKEY_CHANGE
                | IBV_EVENT_SM_CHANGE
                | IBV_EVENT_CLIENT_REREGISTER => Event::PortChanged(event.element.port_num as u8),
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    Event::QueuePairFailed((*event.element.qp).qp_num)
                }
                IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => Event::QueueFailed,
                IBV_EVENT_DEVICE_FATAL => Event::DeviceFailed,
                _ => Event::Other,
            };
            ibv_ack_async_event(&mut event);
            Some(read)
        }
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
        // SAFETY: it is ours, and its owner keeps it until no send names it.
        unsafe { ibv_destroy_ah(self.handle.as_ptr()) };
    }
}
