//! `fid_fabric`.

use std::ffi::{c_int, c_void};

use crate::abi::*;
use crate::connection::passive;
use crate::info::opened;
use crate::object::*;
use crate::status::*;
use crate::{domain, event_queue, provider, wait, wait_set};

/// The object behind a `fid_fabric`, from which domains, passive endpoints, event queues and wait sets are opened.
pub(crate) struct Fabric {
    /// The application was written for this API version, which decides what fields its structures have.
    pub(crate) api: u32,
}

impl FidClass for Fabric {
    type Fid = fid_fabric;
    const CLASS: u32 = FI_CLASS_FABRIC;

    fn is_in_own_process(&self) -> bool {
        true
    }

    fn close(&self) -> Status {
        // SAFETY: the fabric is still open.
        opened::remove_fabric(unsafe { fid_of(self) });
        Ok(())
    }
}

static OPS: fi_ops_fabric = table!(fi_ops_fabric {
    domain: domain::open, passive_ep: passive::open, eq_open: event_queue::open, wait_open: wait_set::open,
    trywait: wait::try_wait
} up to trywait);

pub(crate) unsafe extern "C" fn open(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        provider::settings()?;
        // SAFETY: `attr` is valid and `out` writable.
        unsafe {
            let api = required(attr, "attr")?.api_version;
            let fid =
                fid_fabric { fid: new_fid::<Fabric>(context), ops: table_pointer(&OPS), api_version: api };
            publish(Fabric { api }, fid, out).inspect(|()| opened::add_fabric(*out, api))
        }
    })
}
