//! What an interface tells UCX about itself, and about which peers it reaches.

use std::ffi::{CString, c_int};
use std::ptr::from_ref;

use rsfab::api::MAX_PAYLOAD;
use rsfab::error::catch_panic;

use crate::abi::*;
use crate::device::{Address, DEVICE_ADDRESS_LEN, Device, INCOMPLETE_ADDRESS, INTERFACE_ADDRESS_LEN};
use crate::endpoint::Endpoint;
use crate::interface::{Interface, guard};
use crate::ucx::{Version, ucx};

pub(crate) unsafe extern "C" fn query(interface: &Interface, attributes: *mut IfaceAttr) -> Status {
    guard(|| {
        // SAFETY: the base function fills all of the structure.
        let attributes = unsafe {
            (ucx().base_iface_query)(from_ref(interface).cast(), attributes);
            &mut *attributes
        };
        let is_network = interface.device == Device::Network;
        attributes.cap.am.max_short = MAX_PAYLOAD;
        attributes.cap.am.max_bcopy = MAX_PAYLOAD;
        attributes.cap.am.max_iov = usize::MAX;
        attributes.cap.am.opt_zcopy_align = 1;
        attributes.cap.am.align_mtu = 1;
        attributes.cap.flags = IFACE_FLAG_AM_SHORT
            | IFACE_FLAG_AM_BCOPY
            | IFACE_FLAG_PENDING
            | IFACE_FLAG_ERRHANDLE_PEER_FAILURE
            | IFACE_FLAG_CONNECT_TO_IFACE
            | IFACE_FLAG_CB_SYNC;
        if is_network && matches!(ucx().version, Version::V1_22(_)) {
            attributes.cap.flags |= IFACE_FLAG_INTER_NODE;
        }
        attributes.cap.event_flags = IFACE_FLAG_EVENT_SEND_COMP | IFACE_FLAG_EVENT_RECV | IFACE_FLAG_EVENT_FD;
        attributes.device_addr_len = DEVICE_ADDRESS_LEN;
        attributes.iface_addr_len = INTERFACE_ADDRESS_LEN;
        attributes.overhead = interface.estimate.overhead;
        attributes.latency = LinearFunc { c: interface.estimate.latency, m: 0. };
        // A host's ranks share its link, whereas each copies with its own core.
        if is_network {
            attributes.bandwidth.shared = interface.estimate.bandwidth;
        } else {
            attributes.bandwidth.dedicated = interface.estimate.bandwidth;
        }
        Ok(OK)
    })
}

pub(crate) unsafe extern "C" fn device_address(interface: &Interface, room: *mut u8) -> Status {
    // SAFETY: UCX gives the room that `query` asked for.
    unsafe { room.copy_from(interface.address.device_part().as_ptr(), DEVICE_ADDRESS_LEN) };
    OK
}

pub(crate) unsafe extern "C" fn interface_address(interface: &Interface, room: *mut u8) -> Status {
    // SAFETY: UCX gives the room that `query` asked for.
    unsafe { room.copy_from(interface.address.interface_part().as_ptr(), INTERFACE_ADDRESS_LEN) };
    OK
}

pub(crate) unsafe extern "C" fn is_reachable(
    interface: &Interface,
    device: *const u8,
    own: *const u8,
) -> c_int {
    // SAFETY: UCP passes only the addresses of transports of the same name.
    let peer = || unsafe { Address::read(device, own) };
    catch_panic(false, || peer().and_then(|peer| interface.address.reaches(interface.device, &peer)).is_ok())
        .into()
}

/// # Safety
/// Each address that the mask says is set came from an interface of this transport.
unsafe fn address_in(peer: &PeerAddresses) -> Result<Address, String> {
    if peer.field_mask & PEER_FIELD_ADDRESSES != PEER_FIELD_ADDRESSES {
        return Err(INCOMPLETE_ADDRESS.into());
    }
    // SAFETY: the mask says that both are set.
    unsafe { Address::read(peer.device_addr, peer.iface_addr) }
}

/// As [`is_reachable`], for UCX 1.22, which also takes the reason for a refusal.
pub(crate) unsafe extern "C" fn is_reachable_v2(
    interface: &Interface,
    params: *const ReachableParams,
) -> c_int {
    // SAFETY: the mask says which fields are set, and the format takes one string.
    catch_panic(0, || unsafe {
        let wants_same_host = (*params).peer.field_mask & REACHABLE_FIELD_SCOPE != 0
            && (*params).scope == REACHABILITY_SCOPE_DEVICE;
        let verdict = address_in(&(*params).peer).and_then(|peer| {
            if wants_same_host && !peer.name.shares_host_with(&interface.address.name) {
                return Err("on another host".into());
            }
            interface.address.reaches(interface.device, &peer)
        });
        let Err(reason) = verdict else { return 1 };
        if let Version::V1_22(exports) = &ucx().version {
            let reason = CString::new(reason).unwrap_or_default();
            (exports.fill_info_string)(params, c"%s".as_ptr(), reason.as_ptr());
        }
        0
    })
}

pub(crate) unsafe extern "C" fn is_connected(endpoint: &Endpoint, params: *const PeerAddresses) -> c_int {
    catch_panic(0, || {
        // SAFETY: UCX passes its `uct_ep_is_connected_params_t`.
        let peer = unsafe { address_in(&*params) };
        peer.is_ok_and(|peer| peer.name.key() == endpoint.to.key()).into()
    })
}
