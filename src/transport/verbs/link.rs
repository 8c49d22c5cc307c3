//! RC queue pairs, which are made on demand and only up to a limit.

use std::fmt::Display;
use std::sync::Arc;

use crate::bulk::Rdma;
use crate::sys::verbs::{ReliableQueue, is_pinning_fork_safe};
use crate::transport::name::UdAddress;
use crate::warn_once;

use super::Place;

/// Returns `None` if transfers with `peer` must be copied. The user is told why, unless the settings ask for that.
pub(crate) fn open_rdma(place: &Arc<Place>, to: UdAddress, peer: impl Display) -> Option<Rdma> {
    const INSTEAD: &str = "are copied through datagrams, which is slower";
    match place.settings.rc_limit {
        0 => {}
        limit if Arc::strong_count(place) > limit => warn_once!(
            "all {limit} RC queue pairs of an endpoint are in use, so large transfers with {peer} and later ones \
                 {INSTEAD}. Raise FI_RSFAB_RC_LIMIT"
        ),
        _ if !is_pinning_fork_safe() => warn_once!(
            "on this kernel a fork would corrupt RDMA, so large transfers {INSTEAD}. Set RDMAV_FORK_SAFE=1, or use \
                 Linux 5.12 or later; either needs rdma-core 35"
        ),
        _ => match ReliableQueue::open(&place.adapter, place.membership, place.port.mtu) {
            Ok(queue) => {
                let longest_transfer = place.port.longest_transfer;
                return Some(Rdma { queue, route: place.route(to), longest_transfer, _port: place.clone() });
            }
            Err(error) => warn_once!(
                "{place} gives no more RC queue pairs ({error}), so large transfers with {peer} {INSTEAD}. Lower \
                     FI_RSFAB_RC_LIMIT to share them out, or set it to 0"
            ),
        },
    }
    None
}
