//! `fid_mc`: joining and leaving a collective group.

use std::ffi::{c_int, c_void};

use rsfab::api::GroupHandle;
use rsfab::error::Failure;

use super::Endpoint;
use super::transfer::Context;
use crate::abi::*;
use crate::address_vector::AddressSet;
use crate::event_queue::EventEntry;
use crate::object::*;
use crate::status::*;

/// An endpoint's membership of a collective group, from `fi_join_collective` until it is closed.
struct Group {
    endpoint: Handle<Endpoint>,
    handle: GroupHandle,
}

/// Returns what is added to a group's number to make its `fi_mc_addr`. The top bit sets that apart from a peer's
/// address, and the endpoint's index from the groups of other endpoints.
pub(super) fn group_address_base(endpoint: &rsfab::api::Endpoint) -> fi_addr_t {
    1 << 63 | u64::from(endpoint.index()) << u32::BITS
}

impl FidClass for Group {
    type Fid = fid_mc;
    const CLASS: u32 = FI_CLASS_MC;

    fn is_in_own_process(&self) -> bool {
        self.endpoint.is_in_own_process()
    }

    fn close(&self) -> Status {
        Ok(self.endpoint.backing_endpoint()?.leave(self.handle)?)
    }
}

pub(super) unsafe extern "C" fn join(
    ep: *mut fid_ep,
    address: *const c_void,
    flags: u64,
    out: *mut *mut fid_mc,
    context: Context,
) -> c_int {
    // SAFETY: the handle is open, a collective's address is that structure, and `out` is writable.
    guard(|| unsafe {
        if flags & FI_COLLECTIVE == 0 {
            return Err(UNSUPPORTED);
        }
        let endpoint = clone_handle::<Endpoint>(ep);
        let address = required(address.cast::<fi_collective_addr>(), "addr")?;
        let set = AnyHandle::new(address.set.cast_mut().cast()).get::<AddressSet>();
        let own = endpoint.prepare_to_post()?.owner().addresses.get();
        let set = set.filter(|set| own.is_some_and(|own| Handle::ptr_eq(own, &set.vector)));
        let members = set
            .ok_or_else(|| INVALID.because("a join needs a set of the endpoint's own address vector"))?
            .members()
            .clone();
        let events = endpoint.events().ok_or_else(|| {
            Errno(FI_ENOEQ as c_int)
                .because("a join needs an event queue bound to the endpoint or its domain")
        })?;
        let engine = endpoint.backing_endpoint()?;
        let handle = engine.create_group(&members)?;
        // The handle is whole before the join begins, since another thread may read the event at once.
        let fid = fid_mc {
            fid: new_fid::<Group>(context),
            fi_addr: group_address_base(engine) + u64::from(handle.0),
        };
        publish(Group { endpoint: endpoint.clone(), handle }, fid, out)
            .inspect_err(|_| _ = engine.leave(handle))?;
        let entry = EventEntry { fid: out.read().addr(), context: context.addr(), data: 0 };
        let report = Box::new(move |outcome: Result<(), Failure>| match outcome {
            Ok(()) => events.report(FI_JOIN_COMPLETE, entry),
            Err(failure) => events.report_failure(entry, failure.fault.into(), failure),
        });
        Ok(engine
            .join(handle, report)
            .inspect_err(|_| unpublish::<Group>(out.replace(std::ptr::null_mut())))?)
    })
}
