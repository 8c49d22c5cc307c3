//! The addresses in an `fi_info`, from node, service and hints.

use rsfab::api::host;

use crate::abi::*;
use crate::naming::{SOCKET_FORMATS, format_of, resolve, wildcard};

use super::offer::Attributes;

/// Leaves `offer` with rsfab's own names unless something asks for socket addresses.
pub(super) fn fill(
    offer: &mut Attributes,
    hints: &Attributes,
    (node, service): (Option<&str>, Option<&str>),
    flags: u64,
) -> Result<(), String> {
    let format = hints.info.addr_format;
    let (mut source, mut destination) = (hints.source, hints.destination);
    if node.is_some() || service.is_some() {
        // Without `FI_SOURCE`, a service alone is one on this host.
        let is_source = flags & FI_SOURCE != 0;
        let address = resolve(node.or((!is_source).then_some("localhost")), service, format)?;
        *if is_source { &mut source } else { &mut destination } = Some(address);
    }
    // The address that leads to the destination is the one by which that can call back.
    let routed = destination
        .map(|to| host::source_address_for(to).map_or(wildcard(to.is_ipv6(), 0), |ip| (ip, 0).into()));
    let asked = SOCKET_FORMATS.contains(&format).then(|| wildcard(format == FI_SOCKADDR_IN6, 0));
    (offer.source, offer.destination) = (source.or(routed).or(asked), destination);
    offer.info.addr_format =
        if format == FI_FORMAT_UNSPEC { offer.source.map_or(format, format_of) } else { format };
    Ok(())
}
