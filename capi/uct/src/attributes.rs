//! What an interface tells UCX about itself, and about which peers it reaches.

use std::ffi::c_int;
use std::ptr::from_ref;

use rsfab::api::{INJECT_LIMIT, LONGEST_ACTIVE, MAX_PAYLOAD};
use rsfab::error::catch_panic;

use crate::abi::*;
use crate::address::{Address, DEVICE_ADDRESS_LEN, INCOMPLETE_ADDRESS, INTERFACE_ADDRESS_LEN};
use crate::device::Device;
use crate::endpoint::Endpoint;
use crate::estimate::Estimate;
use crate::interface::{Iface, guard};
use crate::ucx::ucx;

/// UCP never passes more.
const MOST_PIECES: usize = 16;
const LONGEST_HEADER: usize = 256;

/// An interface as UCX sees it.
#[derive(Clone, Debug)]
pub(crate) struct Profile {
    pub device: Device,
    pub address: Address,
    pub estimate: Estimate,
}

fn offer_rma(caps: &mut IfaceCaps, estimate: &Estimate) {
    let both = || RmaCaps {
        max_bcopy: MAX_PAYLOAD,
        max_zcopy: usize::MAX,
        opt_zcopy_align: 1,
        align_mtu: 1,
        max_iov: MOST_PIECES,
        ..RmaCaps::default()
    };
    (caps.put, caps.get) = (RmaCaps { max_short: INJECT_LIMIT, ..both() }, both());
    if ucx().version < since::PROTOCOLS_V2 {
        (caps.get.min_zcopy, caps.am.min_zcopy) = (estimate.least_zero_copy, estimate.least_zero_copy);
    }
    let op_flags = 1 << ATOMIC_OP_ADD | 1 << ATOMIC_OP_AND | 1 << ATOMIC_OP_OR | 1 << ATOMIC_OP_XOR;
    let atomics = AtomicCaps { op_flags, fop_flags: op_flags | 1 << ATOMIC_OP_SWAP | 1 << ATOMIC_OP_CSWAP };
    (caps.atomic32, caps.atomic64) = (atomics, atomics);
    caps.flags |= IFACE_FLAG_PUT_SHORT
        | IFACE_FLAG_PUT_BCOPY
        | IFACE_FLAG_PUT_ZCOPY
        | IFACE_FLAG_GET_BCOPY
        | IFACE_FLAG_GET_ZCOPY
        | IFACE_FLAG_ATOMIC_CPU;
}

pub(crate) unsafe extern "C" fn query<I: Iface>(interface: &I, attributes: *mut IfaceAttr) -> Status {
    guard(|| {
        // SAFETY: the base function fills all of the structure.
        let attributes = unsafe {
            (ucx().base_iface_query)(from_ref(interface).cast(), attributes);
            &mut *attributes
        };
        let Profile { device, estimate, .. } = interface.profile();
        let is_network = *device != Device::Memory;
        attributes.cap.am = AmCaps {
            max_short: MAX_PAYLOAD,
            max_bcopy: MAX_PAYLOAD,
            min_zcopy: 0,
            max_zcopy: LONGEST_ACTIVE,
            opt_zcopy_align: 1,
            align_mtu: 1,
            max_hdr: LONGEST_HEADER,
            max_iov: MOST_PIECES,
        };
        attributes.cap.flags = IFACE_FLAG_AM_SHORT
            | IFACE_FLAG_AM_BCOPY
            | IFACE_FLAG_AM_ZCOPY
            | IFACE_FLAG_PENDING
            | IFACE_FLAG_ERRHANDLE_PEER_FAILURE
            | IFACE_FLAG_CONNECT_TO_IFACE
            | IFACE_FLAG_CB_SYNC;
        if I::HAS_RMA {
            offer_rma(&mut attributes.cap, estimate);
        }
        if is_network && ucx().version >= since::INTER_NODE {
            attributes.cap.flags |= IFACE_FLAG_INTER_NODE;
        }
        attributes.cap.event_flags = IFACE_FLAG_EVENT_SEND_COMP | IFACE_FLAG_EVENT_RECV | IFACE_FLAG_EVENT_FD;
        attributes.device_addr_len = DEVICE_ADDRESS_LEN;
        attributes.iface_addr_len = INTERFACE_ADDRESS_LEN;
        attributes.overhead = estimate.overhead;
        attributes.latency = LinearFunc { c: estimate.latency, m: 0. };
        // A host's ranks share its link, whereas each copies with its own core.
        if is_network {
            attributes.bandwidth.shared = estimate.bandwidth;
        } else {
            attributes.bandwidth.dedicated = estimate.bandwidth;
        }
        Ok(OK)
    })
}

pub(crate) unsafe extern "C" fn estimate<I: Iface>(interface: &I, attributes: *mut PerfAttr) -> Status {
    // SAFETY: UCX passes its `uct_perf_attr_t`, whose mask says which fields are in use.
    guard(|| unsafe {
        let status = (ucx().estimate_perf)(from_ref(interface).cast(), attributes);
        let mask = (*attributes).field_mask;
        if mask & PERF_ATTR_FIELD_OPERATION == 0 {
            return Ok(status);
        }
        let cost = interface.profile().estimate.cost_of((*attributes).operation);
        // If it were shared, rendezvous would begin at ever shorter messages as a host's ranks grew in number.
        let bandwidth = Bandwidth { dedicated: cost.bandwidth, shared: 0. };
        if mask & PERF_ATTR_FIELD_SEND_PRE_OVERHEAD != 0 {
            (*attributes).send_pre_overhead = cost.overhead;
        }
        if mask & PERF_ATTR_FIELD_BANDWIDTH != 0 {
            (*attributes).bandwidth = bandwidth;
        }
        if ucx().version >= since::PATH_BANDWIDTH && mask & PERF_ATTR_FIELD_PATH_BANDWIDTH != 0 {
            (*attributes).path_bandwidth = bandwidth;
        }
        Ok(status)
    })
}

pub(crate) unsafe extern "C" fn device_address<I: Iface>(interface: &I, room: *mut u8) -> Status {
    // SAFETY: UCX gives the room that `query` asked for.
    unsafe { room.copy_from(interface.profile().address.device_part().as_ptr(), DEVICE_ADDRESS_LEN) };
    OK
}

pub(crate) unsafe extern "C" fn interface_address<I: Iface>(interface: &I, room: *mut u8) -> Status {
    // SAFETY: UCX gives the room that `query` asked for.
    unsafe { room.copy_from(interface.profile().address.interface_part().as_ptr(), INTERFACE_ADDRESS_LEN) };
    OK
}

pub(crate) unsafe extern "C" fn is_reachable<I: Iface>(
    interface: &I,
    device: *const u8,
    own: *const u8,
) -> c_int {
    let profile = interface.profile();
    // SAFETY: UCP passes only the addresses of transports of the same name.
    let peer = || unsafe { profile.address.read_peer(device, own) };
    catch_panic(false, || peer().and_then(|peer| profile.address.reaches(&profile.device, &peer)).is_ok())
        .into()
}

/// # Safety
/// Each address that the mask says is set came from an interface of this transport.
unsafe fn address_in(own: &Address, peer: &PeerAddresses) -> Result<Address, String> {
    if peer.field_mask & PEER_FIELD_ADDRESSES != PEER_FIELD_ADDRESSES {
        return Err(INCOMPLETE_ADDRESS.into());
    }
    // SAFETY: the mask says that both are set.
    unsafe { own.read_peer(peer.device_addr, peer.iface_addr) }
}

/// As [`is_reachable`], for the versions that also take the reason for a refusal.
pub(crate) unsafe extern "C" fn is_reachable_v2<I: Iface>(
    interface: &I,
    params: *const ReachableParams,
) -> c_int {
    let Profile { device, address, .. } = interface.profile();
    // SAFETY: the mask says which fields are set, and the reason is cut to fit its room.
    catch_panic(0, || unsafe {
        let mask = (*params).peer.field_mask;
        let wants_same_host =
            mask & IFACE_IS_REACHABLE_FIELD_SCOPE != 0 && (*params).scope == IFACE_REACHABILITY_SCOPE_DEVICE;
        let verdict = address_in(address, &(*params).peer).and_then(|peer| {
            if wants_same_host && !peer.name.shares_host_with(&address.name) {
                return Err("on another host".into());
            }
            address.reaches(device, &peer)
        });
        let Err(reason) = verdict else { return 1 };
        if mask & REACHABLE_FIELD_INFO == REACHABLE_FIELD_INFO
            && !(*params).info_string.is_null()
            && let Some(room) = (*params).info_string_length.checked_sub(1)
        {
            let len = reason.len().min(room);
            (*params).info_string.copy_from(reason.as_ptr(), len);
            (*params).info_string.add(len).write(0);
        }
        0
    })
}

pub(crate) unsafe extern "C" fn is_connected(endpoint: &Endpoint, params: *const PeerAddresses) -> c_int {
    catch_panic(0, || {
        // SAFETY: UCX passes its `uct_ep_is_connected_params_t`.
        let peer = unsafe { address_in(&endpoint.interface().profile().address, &*params) };
        peer.is_ok_and(|peer| peer.name.key() == endpoint.to.key()).into()
    })
}
