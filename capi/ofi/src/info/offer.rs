//! What the provider offers.

use std::mem::offset_of;
use std::net::SocketAddr;

use rsfab::api::{CONTEXTS, INJECT_LIMIT, WIRE_VERSION};

use crate::abi::*;
use crate::naming::read_socket;

pub(crate) const IOV_LIMIT: usize = 8;
pub(crate) const KEY_LIMIT: usize = 4096;
pub(crate) const ERROR_TEXT_LIMIT: usize = 512;
/// Stands for "no limit but memory" where callers may size arrays by the answer.
pub(crate) const PLENTY: usize = 1 << 16;
/// Not `SIZE_MAX`, which callers that keep it in a signed variable read as -1.
pub(crate) const LONGEST_MESSAGE: usize = isize::MAX as usize;
/// The upper bit marks a protocol as one provider's own.
const PROTOCOL: u32 = 1 << 31 | u32::from_be_bytes(*b"\0rsf");

pub(crate) const MESSAGE_CAPS: u64 = FI_MSG | FI_TAGGED;
pub(crate) const MEMORY_CAPS: u64 = FI_RMA | FI_ATOMIC;
pub(crate) const MESSAGE_DIRECTIONS: u64 = FI_SEND | FI_RECV;
pub(crate) const MEMORY_DIRECTIONS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
pub(crate) const DOMAIN_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM | FI_SHARED_AV;
pub(crate) const TRANSMIT_CAPS: u64 = MESSAGE_CAPS
    | MEMORY_CAPS
    | FI_SEND
    | FI_READ
    | FI_WRITE
    | FI_FENCE
    | FI_COLLECTIVE
    | FI_TRIGGER
    | FI_NAMED_RX_CTX;
pub(crate) const RECEIVE_CAPS: u64 = MESSAGE_CAPS
    | MEMORY_CAPS
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_SOURCE
    | FI_SOURCE_ERR
    | FI_RMA_EVENT
    | FI_COLLECTIVE
    | FI_TRIGGER;
pub(crate) const ALL_CAPS: u64 = TRANSMIT_CAPS | RECEIVE_CAPS | DOMAIN_CAPS;
/// These cost time or change behaviour, and MPICH turns on whatever is listed unasked.
pub(crate) const CAPS_ON_REQUEST: u64 =
    FI_SOURCE | FI_SOURCE_ERR | FI_RMA_EVENT | FI_COLLECTIVE | FI_TRIGGER | FI_NAMED_RX_CTX | FI_SHARED_AV;

pub(crate) const COMPLETION_LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
pub(crate) const TRANSMIT_DEFAULTS: u64 = FI_COMPLETION | FI_INJECT | FI_TRIGGER | COMPLETION_LEVELS;
pub(crate) const RECEIVE_DEFAULTS: u64 = FI_COMPLETION | FI_MULTI_RECV | FI_TRIGGER;

const ORDER: u64 =
    FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;

/// An `fi_info` with its parts by value. Absent parts are zero, which in hints means "no preference".
#[derive(Clone, Default)]
pub(crate) struct Attributes {
    pub(crate) info: fi_info,
    pub(crate) transmit: fi_tx_attr,
    pub(crate) receive: fi_rx_attr,
    pub(crate) endpoint: fi_ep_attr,
    pub(crate) domain: fi_domain_attr,
    pub(crate) fabric: fi_fabric_attr,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) destination: Option<SocketAddr>,
    pub(crate) endpoint_key: Vec<u8>,
    pub(crate) domain_key: Vec<u8>,
    pub(crate) domain_name: Option<String>,
    pub(crate) provider_name: Option<String>,
    pub(crate) fabric_name: Option<String>,
}

impl Attributes {
    /// # Safety
    /// `info` is null or valid, and so is each pointer in it.
    pub(crate) unsafe fn read(info: *const fi_info) -> Self {
        /// Copies the first `len` bytes, which is all that the oldest core allocates.
        unsafe fn part<T: Default>(source: *const T, len: usize) -> T {
            let mut part = T::default();
            if !source.is_null() {
                // SAFETY: both hold `len` bytes of plain data.
                unsafe { source.cast::<u8>().copy_to((&raw mut part).cast(), len) };
            }
            part
        }
        // SAFETY: passed on from the caller.
        unsafe {
            let info = part(info, size_of::<fi_info>());
            let domain = part(info.domain_attr, offset_of!(fi_domain_attr, tclass) + size_of::<u32>());
            let endpoint = part(info.ep_attr, offset_of!(fi_ep_attr, auth_key) + size_of::<usize>());
            let fabric = part(info.fabric_attr, size_of::<fi_fabric_attr>());
            Self {
                transmit: part(info.tx_attr, size_of::<fi_tx_attr>()),
                receive: part(info.rx_attr, size_of::<fi_rx_attr>()),
                source: read_socket(info.src_addr, info.src_addrlen).map(|(address, _)| address),
                destination: read_socket(info.dest_addr, info.dest_addrlen).map(|(address, _)| address),
                endpoint_key: items(endpoint.auth_key, endpoint.auth_key_size.min(KEY_LIMIT)).to_vec(),
                domain_key: items(domain.auth_key, domain.auth_key_size.min(KEY_LIMIT)).to_vec(),
                endpoint,
                domain_name: text(domain.name).map(String::from),
                provider_name: text(fabric.prov_name).map(String::from),
                fabric_name: text(fabric.name).map(String::from),
                domain,
                fabric,
                info,
            }
        }
    }

    /// The most that can be had.
    pub(crate) fn best() -> Self {
        let mut best = Self::default();
        let Self { info, transmit, receive, endpoint, domain, .. } = &mut best;
        info.caps = ALL_CAPS;
        (transmit.caps, transmit.op_flags, transmit.msg_order) = (TRANSMIT_CAPS, TRANSMIT_DEFAULTS, ORDER);
        (transmit.size, transmit.iov_limit, transmit.rma_iov_limit) = (PLENTY, IOV_LIMIT, 1);
        transmit.inject_size = INJECT_LIMIT;
        (receive.caps, receive.op_flags, receive.msg_order) = (RECEIVE_CAPS, RECEIVE_DEFAULTS, ORDER);
        (receive.size, receive.iov_limit) = (PLENTY, IOV_LIMIT);
        (endpoint.type_, endpoint.protocol, endpoint.protocol_version) =
            (FI_EP_RDM, PROTOCOL, WIRE_VERSION.into());
        endpoint.max_msg_size = LONGEST_MESSAGE;
        endpoint.max_order_raw_size = endpoint.max_msg_size;
        endpoint.max_order_war_size = endpoint.max_msg_size;
        endpoint.max_order_waw_size = endpoint.max_msg_size;
        // Alternating bits mean one field for each bit: any ignore mask works.
        endpoint.mem_tag_format = 0xaaaa_aaaa_aaaa_aaaa;
        (endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt) = (CONTEXTS, CONTEXTS);
        (domain.threading, domain.control_progress) = (FI_THREAD_SAFE, FI_PROGRESS_AUTO);
        domain.set_data_progress(FI_PROGRESS_MANUAL);
        (domain.resource_mgmt, domain.av_type, domain.caps) = (FI_RM_ENABLED, FI_AV_UNSPEC, DOMAIN_CAPS);
        (domain.mr_key_size, domain.cq_data_size) = (size_of::<u64>(), size_of::<u64>());
        (domain.cq_cnt, domain.ep_cnt, domain.cntr_cnt, domain.mr_cnt) = (PLENTY, PLENTY, PLENTY, PLENTY);
        (domain.tx_ctx_cnt, domain.rx_ctx_cnt, domain.max_ep_tx_ctx, domain.max_ep_rx_ctx) =
            (PLENTY, PLENTY, CONTEXTS, CONTEXTS);
        (domain.max_ep_stx_ctx, domain.max_ep_srx_ctx) = (PLENTY, PLENTY);
        (domain.mr_iov_limit, domain.max_err_data) = (IOV_LIMIT, ERROR_TEXT_LIMIT);
        best
    }
}
