//! `fid_domain`.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

use rsfab::api::{DomainOptions, ProgressModel, Readers};

use crate::abi::*;
use crate::device_memory::DeviceMemory;
use crate::endpoint::{atomic, collective, deferred, open, shared_contexts};
use crate::event_queue::{EventQueue, Events};
use crate::fabric::Fabric;
use crate::info::attributes::Attributes;
use crate::info::opened;
use crate::object::*;
use crate::status::*;
use crate::{address_vector, completion_queue, counter, poll_set, provider, region};

/// The object behind a `fid_domain`: the engine's domain, and the attributes that the objects opened from it inherit.
pub(crate) struct Domain {
    pub(crate) engine: Arc<rsfab::api::Domain>,
    pub(crate) fabric: Handle<Fabric>,
    /// So many threads may read one of its completion queues at once.
    pub(crate) readers: Readers,
    /// It was opened for `FI_EP_MSG`.
    pub(crate) is_for_connections: bool,
    pub(crate) mr_mode: c_int,
    pub(crate) device_memory: DeviceMemory,
    pub(crate) address_format: u32,
    pub(crate) tclass: u32,
    /// Endpoints and regions without an `auth_key` of their own use this one.
    pub(crate) auth_key: Vec<u8>,
    /// Endpoints without an event queue of their own report here. It is not a handle, because applications close the
    /// queue and the domain in either order.
    pub(crate) events: OnceLock<Arc<Events>>,
}

impl Domain {
    pub(crate) fn has_mr_mode(&self, bit: c_int) -> bool {
        self.mr_mode == MR_BASIC || self.mr_mode & bit != 0
    }

    /// Returns whether each region keeps its pages until it is closed. Only such a region has a descriptor.
    #[inline]
    pub(crate) fn keeps_its_pages(&self) -> bool {
        self.has_mr_mode(FI_MR_ALLOCATED)
    }
}

impl FidClass for Domain {
    type Fid = fid_domain;
    const CLASS: u32 = FI_CLASS_DOMAIN;

    fn is_in_own_process(&self) -> bool {
        self.engine.is_in_own_process()
    }

    fn close(&self) -> Status {
        // SAFETY: the domain is still open.
        opened::remove_domain(unsafe { fid_of(self) });
        Ok(self.engine.close()?)
    }

    fn bind(&self, other: AnyHandle, flags: u64) -> Status {
        if flags != 0 {
            return Err(UNSUPPORTED);
        }
        let bound = other.get::<EventQueue>().and_then(|queue| self.events.set(queue.events.clone()).ok());
        bound.ok_or_else(|| INVALID.because("a domain binds to one event queue"))
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Status {
        // SAFETY: each command is given what it takes.
        unsafe {
            match command {
                FI_QUEUE_WORK | FI_CANCEL_WORK | FI_FLUSH_WORK => {
                    deferred::control_work(self, command, argument)
                }
                FI_MAP_RAW_MR => region::map_raw_key(required(argument.cast(), "map")?),
                FI_UNMAP_KEY => Ok(()),
                _ => Err(UNSUPPORTED),
            }
        }
    }
}

static OPS: fi_ops_domain = table!(fi_ops_domain {
    av_open: address_vector::open, cq_open: completion_queue::open, endpoint: open::open_plain,
    scalable_ep: open::open_scalable, cntr_open: counter::open, poll_open: poll_set::open,
    stx_ctx: shared_contexts::open_shared_transmit, srx_ctx: shared_contexts::open_shared_receive,
    query_atomic: atomic::query, query_collective: collective::query
} up to query_collective);

pub(crate) unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        // SAFETY: the fabric is open.
        let (fabric_fid, fabric) = (fabric, unsafe { clone_handle::<Fabric>(fabric) });
        // SAFETY: the info is null or valid.
        let asked = unsafe { Attributes::read(required(info, "info")?) };
        let Attributes { info, domain: attr, domain_key, .. } = asked.clone();
        let readers = if attr.threading == FI_THREAD_DOMAIN { Readers::One } else { Readers::Many };
        let model = if attr.data_progress() == FI_PROGRESS_AUTO {
            ProgressModel::Automatic
        } else {
            ProgressModel::Manual
        };
        let settings = provider::settings()?;
        let device_memory = DeviceMemory::new(&settings, info.caps, attr.mr_mode)?;
        // A trigger fires at once only in the shard whose operation has reached its threshold.
        let may_spread = info.caps & FI_TRIGGER == 0;
        let engine = rsfab::api::Domain::open(settings, DomainOptions { model, may_spread })?;
        let fid = fid_domain {
            fid: new_fid::<Domain>(context),
            ops: table_pointer(&OPS),
            mr: table_pointer(&region::OPS),
        };
        let domain = Domain {
            engine,
            fabric,
            readers,
            is_for_connections: asked.endpoint.type_ == FI_EP_MSG,
            mr_mode: attr.mr_mode,
            device_memory,
            address_format: info.addr_format,
            tclass: attr.tclass,
            auth_key: domain_key,
            events: OnceLock::new(),
        };
        // SAFETY: `out` is writable.
        unsafe { publish(domain, fid, out).inspect(|()| opened::add_domain(*out, fabric_fid, &asked)) }
    })
}
