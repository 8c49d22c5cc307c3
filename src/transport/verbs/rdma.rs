//! RC queue pairs, which are made on demand and only up to a limit.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use hashbrown::hash_map::Entry;

use crate::bulk::Rdma;
use crate::sys::verbs::{Costs, ReliableQueue, is_pinning_fork_safe};
use crate::transport::frame::EndpointIndex;
use crate::transport::name::UdAddress;
use crate::warn_once;

use super::Verbs;

impl Verbs {
    /// Opens an RC queue pair for a session of `endpoint`. Returns `None` if transfers with `peer` must be copied. The
    /// user is told why, unless the settings ask for that.
    pub(crate) fn open_rdma(
        &mut self,
        endpoint: EndpointIndex,
        to: UdAddress,
        peer: impl Display,
    ) -> Option<Rdma> {
        const INSTEAD: &str = "are copied through datagrams, which is slower";
        match self.rail.settings.rc_limit {
            0 => {}
            limit if Arc::strong_count(&self.rail) > limit => warn_once!(
                "all {limit} RC queue pairs of a domain are in use, so large transfers with {peer} and later ones \
                 {INSTEAD}. Raise FI_RSFAB_RC_LIMIT"
            ),
            _ if !is_pinning_fork_safe() => warn_once!(
                "on this kernel a fork would corrupt RDMA, so large transfers {INSTEAD}. Set RDMAV_FORK_SAFE=1, or use \
                 Linux 5.12 or later; either needs rdma-core 35"
            ),
            _ => match self.open_queue(endpoint) {
                Ok(queue) => {
                    let rail = self.rail.clone();
                    let longest_transfer = rail.port.longest_transfer;
                    return Some(Rdma { queue, route: rail.route(to), longest_transfer, _port: rail });
                }
                Err(error) => warn_once!(
                    "{} gives no more RC queue pairs ({error}), so large transfers with {peer} {INSTEAD}. Lower \
                     FI_RSFAB_RC_LIMIT to share them out, or set it to 0",
                    self.rail
                ),
            },
        }
        None
    }

    fn open_queue(&mut self, endpoint: EndpointIndex) -> io::Result<ReliableQueue> {
        let adapter = match self.rdma_adapters.entry(endpoint) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.rail.adapter.with_own_domain()?),
        };
        ReliableQueue::open(adapter, self.rail.membership, self.rail.port.mtu)
    }

    /// Returns what the RDMA of an endpoint has cost, if it has had any.
    pub(crate) fn rdma_costs(&self, endpoint: EndpointIndex) -> Option<&Costs> {
        self.rdma_adapters.get(&endpoint).map(|adapter| &adapter.costs)
    }

    pub(crate) fn remove_endpoint(&mut self, endpoint: EndpointIndex) {
        self.rdma_adapters.remove(&endpoint);
    }
}
