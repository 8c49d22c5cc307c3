//! What a new endpoint asks of its transport.

use rsfab::api::{Identity, Secret};

use crate::abi::*;
use crate::info::attributes::Attributes;
use crate::info::traffic_class::code_point;
use crate::naming;
use crate::status::*;

/// Returns the identity of an endpoint whose names have `address_format`. Without a key of its own it takes `domain_key`.
pub(crate) fn identity(asked: &Attributes, address_format: u32, domain_key: &[u8]) -> Status<Identity> {
    let is_by_socket = naming::SOCKET_FORMATS.contains(&address_format) || asked.endpoint.type_ == FI_EP_MSG;
    let tclass =
        if asked.transmit.tclass == FI_TC_UNSPEC { asked.domain.tclass } else { asked.transmit.tclass };
    let dscp = code_point(tclass).map_err(|unmet| INVALID.because(format_args!("tclass: {unmet}")))?;
    Ok(Identity {
        address: is_by_socket.then(|| asked.source.unwrap_or(naming::wildcard(address_format, 0))),
        secret: Secret::new(if asked.endpoint_key.is_empty() { domain_key } else { &asked.endpoint_key }),
        dscp,
        // A program that only names a class knows nothing of the site's, and must not lose the lossless one by that.
        verbs_dscp: dscp.filter(|_| tclass & FI_TC_DSCP != 0),
    })
}
