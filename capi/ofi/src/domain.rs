//! `fid_domain`.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

use rsfab::api::{ProgressModel, Serialized};

use crate::abi::*;
use crate::endpoint::{atomic, collective, deferred, opening};
use crate::event_queue::{EventQueue, Events};
use crate::fabric::Fabric;
use crate::info::offer::Attributes;
use crate::object::*;
use crate::status::*;
use crate::{address_vector, counter, poll_set, provider, queue, region};

pub(crate) struct Domain {
    pub(crate) engine: Arc<rsfab::api::Domain>,
    pub(crate) fabric: Handle<Fabric>,
    pub(crate) mr_mode: c_int,
    pub(crate) address_format: u32,
    /// For endpoints without an `auth_key` of their own.
    pub(crate) key: Vec<u8>,
    /// For endpoints without an event queue of their own. Not a handle: applications close the two in either order.
    pub(crate) events: OnceLock<Arc<Events>>,
}

impl Kind for Domain {
    type Fid = fid_domain;
    const CLASS: u32 = FI_CLASS_DOMAIN;

    fn engine(&self) -> Option<&rsfab::api::Domain> {
        Some(&self.engine)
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
    av_open: address_vector::open, cq_open: queue::open, endpoint: opening::open::<false>,
    scalable_ep: opening::open::<true>, cntr_open: counter::open, poll_open: poll_set::open,
    stx_ctx: opening::open_shared_transmit, srx_ctx: opening::open_shared_receive, query_atomic: atomic::query,
    query_collective: collective::query
} up to query_collective);

pub(crate) unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        // SAFETY: the fabric is open and the info valid.
        let (fabric, Attributes { info, domain: attr, domain_key: key, .. }) =
            unsafe { (share::<Fabric>(fabric), Attributes::read(required(info, "info")?)) };
        // SAFETY: that is what `FI_THREAD_DOMAIN` obliges the application to. Control calls take the other way in.
        let serialized = (attr.threading == FI_THREAD_DOMAIN).then(|| unsafe { Serialized::promise() });
        let model = if attr.data_progress() == FI_PROGRESS_AUTO {
            ProgressModel::Automatic
        } else {
            ProgressModel::Manual
        };
        let engine = rsfab::api::Domain::open(provider::settings()?, serialized, model)?;
        let fid = fid_domain {
            fid: header::<Domain>(context),
            ops: table_pointer(&OPS),
            mr: table_pointer(&region::OPS),
        };
        // SAFETY: `out` is writable.
        unsafe {
            publish(
                Domain {
                    engine,
                    fabric,
                    mr_mode: attr.mr_mode,
                    address_format: info.addr_format,
                    key,
                    events: OnceLock::new(),
                },
                fid,
                out,
            )
        }
    })
}
