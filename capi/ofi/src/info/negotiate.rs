//! Narrows what the provider supports to what the hints ask for.

use rsfab::api::host::has_verbs_device;

use super::attributes::Attributes;
use super::check::check;
use super::reach;
use super::supported::*;
use crate::abi::*;
use crate::{device_memory, provider};

/// Returns the attributes that `fi_getinfo` grants for `hints`, or else which hint cannot be met.
pub(super) fn negotiate(api: u32, hints: &Attributes) -> Result<Attributes, String> {
    let mut granted = supported_attributes(api, hints.endpoint.type_);
    check(hints, &granted)?;

    let asked_caps = hints.info.caps | hints.transmit.caps | hints.receive.caps | hints.domain.caps;
    let mut caps = capabilities(asked_caps);
    // With a bad setting, `fi_fabric` fails and says so.
    if let Ok(settings) = provider::settings() {
        caps = reach::limit(caps, asked_caps, &settings)?;
        if caps & FI_HMEM != 0 {
            device_memory::check_offer(&settings)
                .map_err(|reason| format!("caps: asked FI_HMEM, but {reason}"))?;
        }
    }
    let narrowed = |asked: u64| if asked == 0 { caps } else { capabilities(asked) & caps };
    granted.endpoint_key = hints.endpoint_key.clone();
    granted.domain_key = hints.domain_key.clone();
    granted.info.handle = hints.info.handle;
    granted.info.caps = caps;
    granted.transmit.caps &= narrowed(hints.transmit.caps);
    granted.receive.caps &= narrowed(hints.receive.caps);
    granted.domain.caps &= caps;
    granted.transmit.op_flags = hints.transmit.op_flags;
    granted.receive.op_flags = hints.receive.op_flags & RECEIVE_DEFAULTS;
    // The sender keeps an order, so one that is asked of the receiving side is granted to both.
    let unasked_orders = ORDERS_ON_REQUEST & !(hints.transmit.msg_order | hints.receive.msg_order);
    granted.transmit.msg_order &= !unasked_orders;
    granted.receive.msg_order &= !unasked_orders;
    granted.domain.mr_mode = registration_mode(api, hints.domain.mr_mode, caps);
    // With descriptors to tell device memory by, host memory keeps its fast path.
    if caps & FI_HMEM != 0 && !matches!(granted.domain.mr_mode, MR_BASIC | MR_SCALABLE) {
        granted.domain.mr_mode |= hints.domain.mr_mode & FI_MR_HMEM;
    }
    // Some callers that allow `FI_MSG_PREFIX` insist on getting it back. A prefix of no bytes costs nothing.
    let prefix = hints.info.mode & FI_MSG_PREFIX;
    let echoed = |mode: u64| if mode == 0 { prefix } else { mode & prefix };
    granted.info.mode = prefix;
    granted.transmit.mode = echoed(hints.transmit.mode);
    granted.receive.mode = echoed(hints.receive.mode);

    let Attributes { transmit, receive, endpoint, domain, .. } = &mut granted;
    // Queues and tables grow, so any size can be had.
    transmit.size = transmit.size.max(hints.transmit.size);
    receive.size = receive.size.max(hints.receive.size);
    domain.mr_cnt = domain.mr_cnt.max(hints.domain.mr_cnt);
    receive.total_buffered_recv = hints.receive.total_buffered_recv;
    let asked_or = |asked: u32, default: u32| if asked == 0 { default } else { asked };
    domain.threading = asked_or(hints.domain.threading, domain.threading);
    domain.control_progress = asked_or(hints.domain.control_progress, domain.control_progress);
    domain.set_data_progress(asked_or(hints.domain.data_progress(), domain.data_progress()));
    domain.av_type = asked_or(hints.domain.av_type, domain.av_type);
    domain.tclass = hints.domain.tclass;
    transmit.tclass = asked_or(hints.transmit.tclass, domain.tclass);
    endpoint.tx_ctx_cnt = hints.endpoint.tx_ctx_cnt.max(1);
    endpoint.rx_ctx_cnt = hints.endpoint.rx_ctx_cnt.max(1);
    // Open MPI takes scalable endpoints wherever it sees them, and they are no faster here.
    let counts =
        [endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt, hints.domain.max_ep_tx_ctx, hints.domain.max_ep_rx_ctx];
    if caps & FI_NAMED_RX_CTX == 0 && counts.iter().all(|&count| count <= 1 || count == SHARED_CONTEXT) {
        domain.max_ep_tx_ctx = 1;
        domain.max_ep_rx_ctx = 1;
    }
    if endpoint.type_ == FI_EP_DGRAM {
        endpoint.max_msg_size = hints.endpoint.max_msg_size.max(rsfab::api::DATAGRAM_SIZE);
    }
    if hints.endpoint.mem_tag_format != 0 {
        endpoint.mem_tag_format = hints.endpoint.mem_tag_format;
    }
    Ok(granted)
}

/// Returns the capabilities asked for, with the modifiers that they imply and the secondary ones that cost nothing.
pub(crate) fn capabilities(asked: u64) -> u64 {
    let mut caps = asked | DOMAIN_CAPS & !CAPS_ON_REQUEST | FI_FENCE;
    if asked & (MESSAGE_CAPS | MEMORY_CAPS | FI_COLLECTIVE) == 0 {
        caps |= ALL_CAPS & !(CAPS_ON_REQUEST | MESSAGE_DIRECTIONS | MEMORY_DIRECTIONS);
    }
    if caps & MESSAGE_CAPS != 0 && caps & MESSAGE_DIRECTIONS == 0 {
        caps |= MESSAGE_DIRECTIONS;
    }
    if caps & MEMORY_CAPS != 0 && caps & MEMORY_DIRECTIONS == 0 {
        caps |= MEMORY_DIRECTIONS;
    }
    if caps & FI_MSG != 0 && caps & FI_RECV != 0 { caps | FI_MULTI_RECV } else { caps }
}

/// No mode bit is needed, but a caller that names one of the two old modes must get it. `FI_MR_ALLOCATED` is taken
/// where it lets a region stay pinned.
fn registration_mode(api: u32, asked: i32, caps: u64) -> i32 {
    const BASIC_BITS: i32 = FI_MR_ALLOCATED | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;
    match asked {
        MR_BASIC | MR_SCALABLE => asked,
        // Intel MPI and MVAPICH first ask with version 0, and mean a current one.
        _ if (version(1, 0)..version(1, 5)).contains(&api) => MR_SCALABLE,
        // These are the hints of older GASNet releases, which abort unless they get all three bits or none. All three
        // would have hosts with and without RDMA devices disagree on what a remote address is.
        BASIC_BITS if caps & (FI_TAGGED | FI_ATOMIC) == 0 => 0,
        _ if asked & FI_MR_ALLOCATED != 0
            && provider::settings().is_ok_and(|settings| has_verbs_device(&settings)) =>
        {
            FI_MR_ALLOCATED
        }
        _ => 0,
    }
}
