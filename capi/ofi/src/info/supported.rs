//! The capabilities and limits of the provider.

use rsfab::api::{CONTEXTS, INJECT_LIMIT, WIRE_VERSION};

use super::attributes::Attributes;
use crate::abi::*;

pub(crate) const IOV_LIMIT: usize = 8;
pub(crate) const AUTH_KEY_LIMIT: usize = 4096;
pub(crate) const ERROR_TEXT_LIMIT: usize = 512;
/// This stands for "no limit but memory" where callers may size arrays by the answer.
pub(crate) const NOMINAL_LIMIT: usize = 1 << 16;
/// This is not `SIZE_MAX`, which callers that keep it in a signed variable read as -1.
pub(crate) const MAX_MESSAGE_SIZE: usize = isize::MAX as usize;
/// The upper bit marks a protocol as one provider's own.
const PROTOCOL: u32 = 1 << 31 | u32::from_be_bytes(*b"\0rsf");

pub(crate) const MESSAGE_CAPS: u64 = FI_MSG | FI_TAGGED;
pub(crate) const MEMORY_CAPS: u64 = FI_RMA | FI_ATOMIC;
pub(crate) const MESSAGE_DIRECTIONS: u64 = FI_SEND | FI_RECV;
pub(crate) const MEMORY_DIRECTIONS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
pub(crate) const DOMAIN_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM | FI_SHARED_AV | FI_AV_USER_ID;
const CAPS_SINCE_2_0: u64 = FI_TAGGED_DIRECTED_RECV | FI_EXACT_DIRECTED_RECV | FI_TAGGED_MULTI_RECV;
/// A connected endpoint has no address vector, which each of these needs.
const CONNECTIONLESS_CAPS: u64 = FI_COLLECTIVE | FI_NAMED_RX_CTX | FI_SOURCE_ERR | FI_AV_USER_ID;
pub(crate) const TRANSMIT_CAPS: u64 = MESSAGE_CAPS
    | MEMORY_CAPS
    | FI_SEND
    | FI_READ
    | FI_WRITE
    | FI_FENCE
    | FI_COLLECTIVE
    | FI_TRIGGER
    | FI_HMEM
    | FI_NAMED_RX_CTX;
pub(crate) const RECEIVE_CAPS: u64 = MESSAGE_CAPS
    | MEMORY_CAPS
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | CAPS_SINCE_2_0
    | FI_SOURCE
    | FI_SOURCE_ERR
    | FI_RMA_EVENT
    | FI_COLLECTIVE
    | FI_HMEM
    | FI_TRIGGER;
pub(crate) const ALL_CAPS: u64 = TRANSMIT_CAPS | RECEIVE_CAPS | DOMAIN_CAPS;
/// These cost time or change behaviour, and MPICH turns on whatever is listed unasked.
pub(crate) const CAPS_ON_REQUEST: u64 = FI_SOURCE
    | FI_SOURCE_ERR
    | FI_RMA_EVENT
    | FI_COLLECTIVE
    | FI_TRIGGER
    | FI_NAMED_RX_CTX
    | FI_SHARED_AV
    | FI_AV_USER_ID
    | CAPS_SINCE_2_0
    | FI_HMEM;

pub(crate) const COMPLETION_LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// These flags, and those of [`RECEIVE_DEFAULTS`], can be an endpoint's default `op_flags`.
pub(crate) const TRANSMIT_DEFAULTS: u64 = FI_COMPLETION | FI_INJECT | FI_TRIGGER | COMPLETION_LEVELS;
pub(crate) const RECEIVE_DEFAULTS: u64 = FI_COMPLETION | FI_MULTI_RECV | FI_TRIGGER;

const ORDER: u64 =
    FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
/// These make an operation wait for earlier ones, so an endpoint keeps only those that its hints name.
pub(crate) const ORDERS_ON_REQUEST: u64 = FI_ORDER_RAR
    | FI_ORDER_RAW
    | FI_ORDER_RAS
    | FI_ORDER_WAR
    | FI_ORDER_WAW
    | FI_ORDER_WAS
    | FI_ORDER_SAR
    | FI_ORDER_SAW
    | FI_ORDER_RMA_RAR
    | FI_ORDER_RMA_RAW
    | FI_ORDER_RMA_WAR
    | FI_ORDER_RMA_WAW;

/// Returns the capabilities that an endpoint of `type_` can have, for a caller written for the version `api`.
fn supported_caps(api: u32, type_: fi_ep_type) -> u64 {
    let mut caps = ALL_CAPS;
    if api < version(2, 0) {
        caps &= !CAPS_SINCE_2_0;
    }
    if api < version(1, 20) {
        caps &= !FI_AV_USER_ID;
    }
    if type_ == FI_EP_MSG { caps & !CONNECTIONLESS_CAPS } else { caps }
}

/// Returns the most that the provider supports, which negotiation then narrows. The endpoint is an `FI_EP_RDM` unless
/// `asked_type` is one of the other two types.
pub(super) fn supported_attributes(api: u32, asked_type: fi_ep_type) -> Attributes {
    let type_ = if matches!(asked_type, FI_EP_MSG | FI_EP_DGRAM) { asked_type } else { FI_EP_RDM };
    let contexts = if type_ == FI_EP_MSG { 1 } else { CONTEXTS };
    let mut supported = Attributes::default();
    let Attributes { info, transmit, receive, endpoint, domain, .. } = &mut supported;
    info.caps = supported_caps(api, type_);

    transmit.caps = TRANSMIT_CAPS & info.caps;
    transmit.op_flags = TRANSMIT_DEFAULTS;
    transmit.msg_order = ORDER | ORDERS_ON_REQUEST;
    transmit.size = NOMINAL_LIMIT;
    transmit.iov_limit = IOV_LIMIT;
    transmit.rma_iov_limit = 1;
    transmit.inject_size = INJECT_LIMIT;

    receive.caps = RECEIVE_CAPS & info.caps;
    receive.op_flags = RECEIVE_DEFAULTS;
    receive.msg_order = ORDER | ORDERS_ON_REQUEST;
    receive.size = NOMINAL_LIMIT;
    receive.iov_limit = IOV_LIMIT;

    endpoint.type_ = type_;
    endpoint.protocol = PROTOCOL;
    endpoint.protocol_version = WIRE_VERSION.into();
    endpoint.max_msg_size = MAX_MESSAGE_SIZE;
    endpoint.max_order_raw_size = MAX_MESSAGE_SIZE;
    endpoint.max_order_war_size = MAX_MESSAGE_SIZE;
    endpoint.max_order_waw_size = MAX_MESSAGE_SIZE;
    // Alternating bits mean one field for each bit, so that any ignore mask works.
    endpoint.mem_tag_format = 0xaaaa_aaaa_aaaa_aaaa;
    endpoint.tx_ctx_cnt = contexts;
    endpoint.rx_ctx_cnt = contexts;

    domain.threading = FI_THREAD_SAFE;
    domain.control_progress = FI_PROGRESS_AUTO;
    domain.set_data_progress(FI_PROGRESS_MANUAL);
    domain.resource_mgmt = FI_RM_ENABLED;
    domain.av_type = FI_AV_UNSPEC;
    domain.caps = DOMAIN_CAPS & info.caps;
    domain.mr_key_size = size_of::<u64>();
    domain.cq_data_size = size_of::<u64>();
    domain.cq_cnt = NOMINAL_LIMIT;
    domain.ep_cnt = NOMINAL_LIMIT;
    domain.cntr_cnt = NOMINAL_LIMIT;
    domain.mr_cnt = NOMINAL_LIMIT;
    domain.tx_ctx_cnt = NOMINAL_LIMIT;
    domain.rx_ctx_cnt = NOMINAL_LIMIT;
    domain.max_ep_tx_ctx = contexts;
    domain.max_ep_rx_ctx = contexts;
    domain.max_ep_stx_ctx = NOMINAL_LIMIT;
    domain.max_ep_srx_ctx = NOMINAL_LIMIT;
    domain.mr_iov_limit = IOV_LIMIT;
    domain.max_err_data = ERROR_TEXT_LIMIT;
    supported
}
