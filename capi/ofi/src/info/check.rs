//! Compares hints with what the provider supports, and names the first that cannot be met.

use super::attributes::Attributes;
use super::supported::*;
use super::traffic_class::code_point;
use crate::abi::*;
use crate::libfabric::describe;
use crate::naming::SOCKET_FORMATS;
use crate::provider;

/// An error names the attribute, what was asked, and what the provider supports.
type Checked = Result<(), String>;

fn unmet(attribute: &str, asked: impl std::fmt::Display, offered: impl std::fmt::Display) -> Checked {
    Err(format!("{attribute}: asked {asked}, offered {offered}"))
}

fn at_most(attribute: &str, asked: usize, offered: usize) -> Checked {
    if asked <= offered { Ok(()) } else { unmet(attribute, asked, offered) }
}

fn subset(attribute: &str, type_: fi_type, asked: u64, offered: u64) -> Checked {
    match asked & !offered {
        0 => Ok(()),
        extra => unmet(attribute, describe(extra, type_), describe(offered, type_)),
    }
}

fn unset_or(attribute: &str, type_: fi_type, asked: u32, offered: u32) -> Checked {
    if asked == 0 || asked == offered {
        return Ok(());
    }
    unmet(attribute, describe(asked.into(), type_), describe(offered.into(), type_))
}

fn unset_or_our_name(attribute: &str, asked: Option<&str>) -> Checked {
    asked
        .filter(|name| !name.eq_ignore_ascii_case(provider::NAME))
        .map_or(Ok(()), |name| unmet(attribute, name, provider::NAME))
}

/// Checks that each of the listed fields of one attribute structure is at most what is supported.
macro_rules! check_limits {
    ($hints:ident, $supported:ident, $attr:ident as $c_name:literal: $($field:ident),*) => {
        $(at_most(concat!($c_name, ".", stringify!($field)), $hints.$attr.$field, $supported.$attr.$field)?;)*
    };
}

/// Fails if `hints` ask for peer groups, which they can from API 2.0 on.
///
/// # Safety
/// `hints` is null or valid, and so is each pointer in it.
pub(super) unsafe fn check_groups(api: u32, hints: *const fi_info) -> Checked {
    // SAFETY: passed on from the caller.
    let domain = unsafe { hints.as_ref() }.map(|hints| hints.domain_attr.cast::<DomainAttrWithGroups>());
    let Some(domain) = domain.filter(|domain| api >= version(2, 0) && !domain.is_null()) else {
        return Ok(());
    };
    // SAFETY: a core that has this version widens the structures of callers that were built with older headers.
    at_most("domain_attr.max_group_id", unsafe { (*domain).max_group_id } as usize, 0)
}

/// Fails with the first hint that `supported` does not meet.
pub(super) fn check(hints: &Attributes, supported: &Attributes) -> Checked {
    let Attributes { info, transmit, receive, endpoint, domain, .. } = hints;
    unset_or("ep_attr.type", FI_TYPE_EP_TYPE, endpoint.type_, supported.endpoint.type_)?;
    subset("caps", FI_TYPE_CAPS, info.caps, supported.info.caps)?;
    subset("tx_attr.caps", FI_TYPE_CAPS, transmit.caps, supported.info.caps)?;
    subset("rx_attr.caps", FI_TYPE_CAPS, receive.caps, supported.info.caps)?;
    subset("domain_attr.caps", FI_TYPE_CAPS, domain.caps, supported.domain.caps)?;
    if info.addr_format != FI_FORMAT_UNSPEC && !SOCKET_FORMATS.contains(&info.addr_format) {
        let asked = describe(info.addr_format.into(), FI_TYPE_ADDR_FORMAT);
        return unmet(
            "addr_format",
            asked,
            "FI_FORMAT_UNSPEC, FI_SOCKADDR, FI_SOCKADDR_IN or FI_SOCKADDR_IN6",
        );
    }
    unset_or_our_name("fabric_attr.name", hints.fabric_name.as_deref())?;
    unset_or_our_name("domain_attr.name", hints.domain_name.as_deref())?;
    unset_or("ep_attr.protocol", FI_TYPE_PROTOCOL, endpoint.protocol, supported.endpoint.protocol)?;
    at_most(
        "ep_attr.protocol_version",
        endpoint.protocol_version as usize,
        supported.endpoint.protocol_version as usize,
    )?;
    subset("tx_attr.op_flags", FI_TYPE_OP_FLAGS, transmit.op_flags, TRANSMIT_DEFAULTS)?;
    subset("rx_attr.op_flags", FI_TYPE_OP_FLAGS, receive.op_flags & !COMPLETION_LEVELS, RECEIVE_DEFAULTS)?;
    subset("tx_attr.msg_order", FI_TYPE_MSG_ORDER, transmit.msg_order, supported.transmit.msg_order)?;
    subset("rx_attr.msg_order", FI_TYPE_MSG_ORDER, receive.msg_order, supported.receive.msg_order)?;
    subset("tx_attr.comp_order", FI_TYPE_MSG_ORDER, transmit.comp_order, 0)?;
    subset("rx_attr.comp_order", FI_TYPE_MSG_ORDER, receive.comp_order, 0)?;
    check_limits!(hints, supported, transmit as "tx_attr": inject_size, iov_limit, rma_iov_limit);
    check_limits!(hints, supported, receive as "rx_attr": iov_limit);
    check_limits!(hints, supported, endpoint as "ep_attr": max_msg_size, max_order_raw_size,
        max_order_war_size, max_order_waw_size);
    let own = |count: usize| if count == SHARED_CONTEXT { 0 } else { count };
    at_most("ep_attr.tx_ctx_cnt", own(endpoint.tx_ctx_cnt), supported.endpoint.tx_ctx_cnt)?;
    at_most("ep_attr.rx_ctx_cnt", own(endpoint.rx_ctx_cnt), supported.endpoint.rx_ctx_cnt)?;
    if info.caps & (FI_SOURCE | FI_SOURCE_ERR) == FI_SOURCE_ERR {
        return unmet("caps", "FI_SOURCE_ERR alone", "it with FI_SOURCE");
    }
    check_limits!(hints, supported, domain as "domain_attr": mr_key_size, cq_data_size, cq_cnt, ep_cnt,
        tx_ctx_cnt, rx_ctx_cnt, max_ep_tx_ctx, max_ep_rx_ctx, max_ep_stx_ctx, max_ep_srx_ctx, cntr_cnt,
        mr_iov_limit);
    code_point(transmit.tclass).map_err(|unmet| format!("tx_attr.tclass: {unmet}"))?;
    code_point(domain.tclass).map_err(|unmet| format!("domain_attr.tclass: {unmet}"))?;
    at_most("ep_attr.auth_key_size", endpoint.auth_key_size, AUTH_KEY_LIMIT)?;
    at_most("domain_attr.auth_key_size", domain.auth_key_size, AUTH_KEY_LIMIT)?;
    Ok(())
}
