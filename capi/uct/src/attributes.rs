//! What an interface says of itself, and of whom it reaches.

use std::ffi::{CString, c_char, c_int};
use std::ptr::from_ref;

use rsfab::error::catch_panic;
use rsfab::transport::frame::MAX_PAYLOAD;

use crate::abi::*;
use crate::device::{Address, DEVICE_ADDRESS_LEN, Device, INTERFACE_ADDRESS_LEN};
use crate::endpoint::Endpoint;
use crate::interface::{Interface, guard};
use crate::ucx::{Version, ucx};

pub unsafe extern "C" fn query(interface: &Interface, attributes: *mut IfaceAttr) -> Status {
    guard(|| {
        // SAFETY: the base function fills all of the structure.
        let attributes = unsafe {
            (ucx().base_iface_query)(from_ref(interface).cast(), attributes);
            &mut *attributes
        };
        let (is_network, estimate) = (interface.device == Device::Network, interface.estimate);
        (attributes.am_max_short, attributes.am_max_bcopy, attributes.am_max_iov) =
            (MAX_PAYLOAD, MAX_PAYLOAD, usize::MAX);
        (attributes.am_opt_zcopy_align, attributes.am_align_mtu) = (1, 1);
        attributes.flags = IFACE_FLAG_AM_SHORT
            | IFACE_FLAG_AM_BCOPY
            | IFACE_FLAG_PENDING
            | IFACE_FLAG_ERRHANDLE_PEER_FAILURE
            | IFACE_FLAG_CONNECT_TO_IFACE
            | IFACE_FLAG_CB_SYNC
            | if is_network && ucx().version == Version::V1_22 { IFACE_FLAG_INTER_NODE } else { 0 };
        attributes.event_flags = IFACE_FLAG_EVENT_SEND_COMP | IFACE_FLAG_EVENT_RECV | IFACE_FLAG_EVENT_FD;
        (attributes.device_addr_len, attributes.iface_addr_len) = (DEVICE_ADDRESS_LEN, INTERFACE_ADDRESS_LEN);
        (attributes.overhead, attributes.latency) = (estimate.overhead, [estimate.latency, 0.]);
        // A host's ranks share its link, whereas each copies with its own core.
        *if is_network { &mut attributes.shared_bandwidth } else { &mut attributes.dedicated_bandwidth } =
            estimate.bandwidth;
        Ok(OK)
    })
}

pub unsafe extern "C" fn device_address(interface: &Interface, room: *mut u8) -> Status {
    // SAFETY: UCX gives the room that `query` asked for.
    unsafe { room.copy_from(interface.address.device_part().as_ptr(), DEVICE_ADDRESS_LEN) };
    OK
}

pub unsafe extern "C" fn interface_address(interface: &Interface, room: *mut u8) -> Status {
    // SAFETY: as above.
    unsafe { room.copy_from(interface.address.interface_part().as_ptr(), INTERFACE_ADDRESS_LEN) };
    OK
}

pub unsafe extern "C" fn is_reachable(interface: &Interface, device: *const u8, own: *const u8) -> c_int {
    // SAFETY: UCP offers only the addresses of transports of the same name.
    let peer = || unsafe { Address::read(device, own) };
    catch_panic(false, || peer().and_then(|peer| interface.address.reaches(interface.device, &peer)).is_ok())
        .into()
}

/// # Safety
/// `params` is either structure that starts with the two addresses.
unsafe fn address_in(params: *const ReachableParams) -> Result<Address, String> {
    // SAFETY: the mask says which fields are set.
    unsafe {
        if (*params).field_mask & REACHABLE_FIELD_ADDRESSES != REACHABLE_FIELD_ADDRESSES {
            return Address::read(std::ptr::null(), std::ptr::null());
        }
        Address::read((*params).device_addr, (*params).iface_addr)
    }
}

pub unsafe extern "C" fn is_reachable_v2(interface: &Interface, params: *const ReachableParams) -> c_int {
    type Explain = unsafe extern "C" fn(*const ReachableParams, *const c_char, ...);
    // SAFETY: the mask says which fields are set, and 1.22's function takes a format.
    catch_panic(0, || unsafe {
        let wants_same_host =
            (*params).field_mask & REACHABLE_FIELD_SCOPE != 0 && (*params).scope == REACHABILITY_SCOPE_DEVICE;
        let verdict =
            address_in(params).and_then(|peer| match peer.name.shares_host_with(&interface.address.name) {
                false if wants_same_host => Err("on another host".into()),
                _ => interface.address.reaches(interface.device, &peer),
            });
        let Err(reason) = verdict else { return 1 };
        let explain: Explain = std::mem::transmute(ucx().symbol(c"uct_iface_fill_info_str_buf"));
        explain(params, c"%s".as_ptr(), CString::new(reason).unwrap_or_default().as_ptr());
        0
    })
}

pub unsafe extern "C" fn is_connected(endpoint: &Endpoint, params: *const ReachableParams) -> c_int {
    // SAFETY: UCX passes its `uct_ep_is_connected_params_t`.
    catch_panic(false, || {
        unsafe { address_in(params) }.is_ok_and(|peer| peer.name.key() == endpoint.to.key())
    })
    .into()
}
