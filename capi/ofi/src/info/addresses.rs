//! The addresses in an `fi_info`, from node, service and hints.

use rsfab::api::host;

use crate::abi::*;
use crate::naming::{Lookup, SOCKET_FORMATS, format_of, resolve_by, wildcard};

use super::attributes::Attributes;

/// Sets the addresses and their format in `granted`. It keeps rsfab's own names unless something asks for socket addresses.
pub(super) fn fill(
    granted: &mut Attributes,
    hints: &Attributes,
    node: Option<&str>,
    service: Option<&str>,
    flags: u64,
) -> Result<(), String> {
    let format = hints.info.addr_format;
    let mut source = hints.source;
    let mut destination = hints.destination;
    if node.is_some() || service.is_some() {
        let lookup = if flags & FI_NUMERICHOST == 0 { Lookup::Names } else { Lookup::NumbersOnly };
        if flags & FI_SOURCE != 0 {
            source = Some(resolve_by(lookup, node, service, format)?);
        } else {
            // A destination that is given only as a service is on this host.
            let loopback = if format == FI_SOCKADDR_IN6 { "::1" } else { "127.0.0.1" };
            destination = Some(resolve_by(lookup, node.or(Some(loopback)), service, format)?);
        }
    }
    // The local address of the route to the destination is one that the destination can reach in turn.
    let routed = destination
        .map(|to| host::source_address_for(to).map_or(wildcard(format_of(to), 0), |ip| (ip, 0).into()));
    // A listener is found by host and port.
    let is_by_socket = SOCKET_FORMATS.contains(&format) || granted.endpoint.type_ == FI_EP_MSG;
    let any_interface = is_by_socket.then(|| wildcard(format, 0));
    granted.source = source.or(routed).or(any_interface);
    granted.destination = destination;
    granted.info.addr_format =
        if format == FI_FORMAT_UNSPEC { granted.source.map_or(format, format_of) } else { format };
    Ok(())
}
