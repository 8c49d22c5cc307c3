//! libfabric's traffic classes, as the code points that packets carry.

use rsfab::api::host::Dscp;

use crate::abi::*;

/// Returns the code point for `tclass`, or `None` where each path keeps its usual one. The named classes take the code
/// points that RFC 4594 gives their like.
pub(crate) fn code_point(tclass: u32) -> Result<Option<Dscp>, String> {
    let value = match tclass {
        // Best effort is what a network gives by default, and on RoCE that is not code point 0.
        FI_TC_UNSPEC | FI_TC_BEST_EFFORT => return Ok(None),
        FI_TC_SCAVENGER => 8,
        FI_TC_BULK_DATA => 10,
        FI_TC_LOW_LATENCY => 18,
        FI_TC_DEDICATED_ACCESS => 46,
        FI_TC_NETWORK_CTRL => 48,
        _ => tclass ^ FI_TC_DSCP,
    };
    let dscp = u8::try_from(value).ok().and_then(Dscp::new);
    dscp.map(Some).ok_or_else(|| format!("asked {tclass:#x}, offered the named classes and DSCP 0 to 63"))
}
