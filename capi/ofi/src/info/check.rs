//! Holds hints against the offer, and names the first that cannot be met.

use rsfab::api::host::has_verbs_device;

use crate::abi::*;
use crate::libfabric::describe;
use crate::naming::SOCKET_FORMATS;
use crate::provider;

use super::offer::*;

/// The attribute, what was asked and what is on offer.
type Met<T = ()> = Result<T, String>;

fn unmet<T>(attribute: &str, asked: impl std::fmt::Display, offered: impl std::fmt::Display) -> Met<T> {
    Err(format!("{attribute}: asked {asked}, offered {offered}"))
}

fn at_most(attribute: &str, asked: usize, offered: usize) -> Met {
    if asked <= offered { Ok(()) } else { unmet(attribute, asked, offered) }
}

fn subset(attribute: &str, kind: fi_type, asked: u64, offered: u64) -> Met {
    match asked & !offered {
        0 => Ok(()),
        extra => unmet(attribute, describe(extra, kind), describe(offered, kind)),
    }
}

fn unset_or(attribute: &str, kind: fi_type, asked: u32, offered: u32) -> Met {
    if asked == 0 || asked == offered {
        return Ok(());
    }
    unmet(attribute, describe(asked.into(), kind), describe(offered.into(), kind))
}

fn named(attribute: &str, asked: Option<&str>) -> Met {
    asked
        .filter(|name| !name.eq_ignore_ascii_case(provider::NAME))
        .map_or(Ok(()), |name| unmet(attribute, name, provider::NAME))
}

macro_rules! limits {
    ($hints:ident, $offer:ident, $part:ident as $c_name:literal: $($field:ident),*) => {
        $(at_most(concat!($c_name, ".", stringify!($field)), $hints.$part.$field, $offer.$part.$field)?;)*
    };
}

pub(super) fn negotiate(api: u32, hints: &Attributes) -> Met<Attributes> {
    let mut offer = Attributes::best();
    check(hints, &offer)?;

    let caps = capabilities(hints.info.caps | hints.transmit.caps | hints.receive.caps | hints.domain.caps);
    let narrowed = |asked: u64| if asked == 0 { caps } else { capabilities(asked) & caps };
    (offer.endpoint_key, offer.domain_key) = (hints.endpoint_key.clone(), hints.domain_key.clone());
    offer.info.caps = caps;
    offer.transmit.caps &= narrowed(hints.transmit.caps);
    offer.receive.caps &= narrowed(hints.receive.caps);
    offer.domain.caps &= caps;
    offer.transmit.op_flags = hints.transmit.op_flags;
    offer.receive.op_flags = hints.receive.op_flags & RECEIVE_DEFAULTS;
    offer.domain.mr_mode = registration_mode(api, hints.domain.mr_mode);
    // Some callers insist on the prefix that they offer. One of no bytes costs nothing.
    let prefix = hints.info.mode & FI_MSG_PREFIX;
    let echoed = |mode: u64| if mode == 0 { prefix } else { mode & prefix };
    (offer.info.mode, offer.transmit.mode, offer.receive.mode) =
        (prefix, echoed(hints.transmit.mode), echoed(hints.receive.mode));

    let Attributes { transmit, receive, endpoint, domain, .. } = &mut offer;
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
    (endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt) =
        (hints.endpoint.tx_ctx_cnt.max(1), hints.endpoint.rx_ctx_cnt.max(1));
    // Open MPI takes scalable endpoints wherever it sees them, and they are no faster here.
    let counts =
        [endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt, hints.domain.max_ep_tx_ctx, hints.domain.max_ep_rx_ctx];
    if caps & FI_NAMED_RX_CTX == 0 && counts.iter().all(|&count| count <= 1 || count == SHARED_CONTEXT) {
        (domain.max_ep_tx_ctx, domain.max_ep_rx_ctx) = (1, 1);
    }
    if hints.endpoint.mem_tag_format != 0 {
        endpoint.mem_tag_format = hints.endpoint.mem_tag_format;
    }
    Ok(offer)
}

fn check(hints: &Attributes, offer: &Attributes) -> Met {
    let Attributes { info, transmit, receive, endpoint, domain, .. } = hints;
    unset_or("ep_attr.type", FI_TYPE_EP_TYPE, endpoint.type_, offer.endpoint.type_)?;
    subset("caps", FI_TYPE_CAPS, info.caps, ALL_CAPS)?;
    subset("tx_attr.caps", FI_TYPE_CAPS, transmit.caps, ALL_CAPS)?;
    subset("rx_attr.caps", FI_TYPE_CAPS, receive.caps, ALL_CAPS)?;
    subset("domain_attr.caps", FI_TYPE_CAPS, domain.caps, DOMAIN_CAPS)?;
    if info.addr_format != FI_FORMAT_UNSPEC && !SOCKET_FORMATS.contains(&info.addr_format) {
        let asked = describe(info.addr_format.into(), FI_TYPE_ADDR_FORMAT);
        return unmet(
            "addr_format",
            asked,
            "FI_FORMAT_UNSPEC, FI_SOCKADDR, FI_SOCKADDR_IN or FI_SOCKADDR_IN6",
        );
    }
    named("fabric_attr.name", hints.fabric_name.as_deref())?;
    named("domain_attr.name", hints.domain_name.as_deref())?;
    unset_or("ep_attr.protocol", FI_TYPE_PROTOCOL, endpoint.protocol, offer.endpoint.protocol)?;
    at_most(
        "ep_attr.protocol_version",
        endpoint.protocol_version as usize,
        offer.endpoint.protocol_version as usize,
    )?;
    subset("tx_attr.op_flags", FI_TYPE_OP_FLAGS, transmit.op_flags, TRANSMIT_DEFAULTS)?;
    subset("rx_attr.op_flags", FI_TYPE_OP_FLAGS, receive.op_flags & !COMPLETION_LEVELS, RECEIVE_DEFAULTS)?;
    subset("tx_attr.msg_order", FI_TYPE_MSG_ORDER, transmit.msg_order, offer.transmit.msg_order)?;
    subset("rx_attr.msg_order", FI_TYPE_MSG_ORDER, receive.msg_order, offer.receive.msg_order)?;
    subset("tx_attr.comp_order", FI_TYPE_MSG_ORDER, transmit.comp_order, 0)?;
    subset("rx_attr.comp_order", FI_TYPE_MSG_ORDER, receive.comp_order, 0)?;
    limits!(hints, offer, transmit as "tx_attr": inject_size, iov_limit, rma_iov_limit);
    limits!(hints, offer, receive as "rx_attr": iov_limit);
    limits!(hints, offer, endpoint as "ep_attr": max_msg_size, max_order_raw_size, max_order_war_size,
        max_order_waw_size);
    let own = |count: usize| if count == SHARED_CONTEXT { 0 } else { count };
    at_most("ep_attr.tx_ctx_cnt", own(endpoint.tx_ctx_cnt), offer.endpoint.tx_ctx_cnt)?;
    at_most("ep_attr.rx_ctx_cnt", own(endpoint.rx_ctx_cnt), offer.endpoint.rx_ctx_cnt)?;
    if info.caps & (FI_SOURCE | FI_SOURCE_ERR) == FI_SOURCE_ERR {
        return unmet("caps", "FI_SOURCE_ERR alone", "it with FI_SOURCE");
    }
    limits!(hints, offer, domain as "domain_attr": mr_key_size, cq_data_size, cq_cnt, ep_cnt, tx_ctx_cnt, rx_ctx_cnt,
        max_ep_tx_ctx, max_ep_rx_ctx, max_ep_stx_ctx, max_ep_srx_ctx, cntr_cnt, mr_iov_limit);
    at_most("ep_attr.auth_key_size", endpoint.auth_key_size, KEY_LIMIT)?;
    at_most("domain_attr.auth_key_size", domain.auth_key_size, KEY_LIMIT)?;
    Ok(())
}

/// The primary capabilities asked for, with the directions and the free secondary ones that go with them.
pub(crate) fn capabilities(asked: u64) -> u64 {
    let mut caps = asked | DOMAIN_CAPS & !CAPS_ON_REQUEST | FI_FENCE;
    if asked & (MESSAGE_CAPS | MEMORY_CAPS | FI_COLLECTIVE) == 0 {
        caps |= ALL_CAPS & !(CAPS_ON_REQUEST | MESSAGE_DIRECTIONS | MEMORY_DIRECTIONS);
    }
    for (classes, directions) in [(MESSAGE_CAPS, MESSAGE_DIRECTIONS), (MEMORY_CAPS, MEMORY_DIRECTIONS)] {
        if caps & classes != 0 && caps & directions == 0 {
            caps |= directions;
        }
    }
    if caps & FI_MSG != 0 && caps & FI_RECV != 0 { caps | FI_MULTI_RECV } else { caps }
}

/// No mode bit is needed, but a caller that names one of the two old modes must get it. `FI_MR_ALLOCATED` is taken
/// where it lets a region stay pinned.
fn registration_mode(api: u32, asked: i32) -> i32 {
    match asked {
        MR_BASIC | MR_SCALABLE => asked,
        // Intel MPI and MVAPICH first ask with version 0, and mean a current one.
        _ if (version(1, 0)..version(1, 5)).contains(&api) => MR_SCALABLE,
        _ if asked & FI_MR_ALLOCATED != 0
            && provider::settings().is_ok_and(|settings| has_verbs_device(&settings)) =>
        {
            FI_MR_ALLOCATED
        }
        _ => 0,
    }
}
