//! The verbs path: a UD queue pair as a wire for the datagram protocol, and RC queue pairs for RDMA.

mod choice;
mod opening;
mod routes;

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::bulk::{Ends, RailRoute};
use crate::progress::HelperHandle;
use crate::settings::VerbsSettings;
use crate::sys::verbs::{
    Adapter, DatagramReceiver, DatagramSender, Event, Membership, Route, VerbsPort, query_ports,
    restart_datagrams,
};

use super::datagram::packet::Packet;
use super::name::{Name, UdAddress};
pub use opening::has_device;
use routes::{Handle, Handles};

/// The sending side of a transport's UD queue pair, as a carrier for the datagram engine. The receiving side is kept
/// apart, so that the engine can send while it handles a datagram. [`Self::service`] is due with the transport's.
pub(super) struct Verbs {
    sender: DatagramSender,
    handles: Handles,
    pub rail: Arc<Rail>,
    is_port_down: bool,
    /// The payload that the posted receives hold.
    pub receive_capacity: usize,
}

/// The local end of every route: one port of one adapter, with the GID and the partition in use.
pub(super) struct Rail {
    pub adapter: Arc<Adapter>,
    pub port: VerbsPort,
    gid: Ipv6Addr,
    gid_index: AtomicU8,
    membership: Membership,
    pub settings: VerbsSettings,
}

impl std::fmt::Display for Rail {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.port.device, self.port.number)
    }
}

impl Rail {
    fn route(&self, to: UdAddress) -> Route {
        Route {
            port: self.port.number,
            own_gid_index: self.gid_index.load(Relaxed),
            service_level: self.settings.service_level,
            traffic_class: self.settings.traffic_class,
            lid: to.lid,
            gid: to.gid,
        }
    }

    pub(super) fn rdma_route(&self, to: UdAddress) -> RailRoute {
        RailRoute {
            adapter: self.adapter.clone(),
            membership: self.membership,
            route: self.route(to),
            mtu: self.port.mtu,
            longest_transfer: self.port.longest_transfer,
            gigabits: self.port.gigabits,
            ends: Ends { own: 0, theirs: 0 },
        }
    }

    /// Returns how to address the endpoint with this name, or `None` if it has no queue pair on this kind of fabric.
    pub(super) fn address_of(&self, name: &Name) -> Option<UdAddress> {
        let theirs = name.queue()?;
        let kind = |lid: u16, gid: Ipv6Addr| (lid == 0, gid.to_ipv4_mapped().is_some());
        let subnet = |gid: Ipv6Addr| gid.to_bits() >> 64;
        let by_lid = !self.port.needs_gids && !name.needs_gids() && subnet(theirs.gid) == subnet(self.gid);
        let gid = if by_lid { Ipv6Addr::UNSPECIFIED } else { theirs.gid };
        (kind(theirs.lid, theirs.gid) == kind(self.port.lid, self.gid)).then_some(UdAddress { gid, ..theirs })
    }

    /// An address that comes back after an outage may have another index.
    fn find_gid_again(&self) {
        let ports = query_ports(&self.port.device).unwrap_or_default();
        let was_v2 = self.port.gids.iter().any(|gid| gid.value == self.gid && gid.is_roce_v2);
        let mut gids =
            ports.iter().filter(|port| port.number == self.port.number).flat_map(|port| &port.gids);
        if let Some(gid) = gids.find(|gid| gid.value == self.gid && gid.is_roce_v2 == was_v2) {
            self.gid_index.store(gid.index, Relaxed);
        }
    }
}

impl Verbs {
    pub(super) fn address(&self) -> UdAddress {
        UdAddress { gid: self.rail.gid, lid: self.rail.port.lid, queue: self.sender.queue_number() }
    }

    /// Sends as [`Wire::send`](super::datagram::Wire::send) does.
    #[inline]
    pub(super) fn send(&mut self, to: UdAddress, packets: &[Packet<'_>]) -> bool {
        if self.is_port_down || self.sender.has_failed {
            return true;
        }
        match self.handles.get(&self.rail, to) {
            Handle::Ready(handle) => {
                self.sender.send(handle, to.queue, packets.iter().map(|packet| [packet.head(), packet.body]))
            }
            Handle::Resolving(_) => false,
            Handle::FailedAt(_) => true,
        }
    }

    /// Hears of the port's state, and mends the queue pair. What is lost meanwhile is resent as any loss is.
    pub(super) fn service(&mut self, receiver: &mut DatagramReceiver) {
        let rail = &self.rail;
        let own = rail.port.number;
        rail.adapter.clear_notifications();
        while let Some(event) = rail.adapter.next_event() {
            match event {
                Event::PortDown(port) if port == own && !self.is_port_down => {
                    self.is_port_down = true;
                    log::warn!(
                        "RDMA port {rail} is down; traffic waits for it, up to FI_RSFAB_PEER_TIMEOUT. Check the link"
                    );
                }
                Event::PortUp(port) if port == own => self.is_port_down = false,
                Event::NewGids(port) if port == own => {
                    rail.find_gid_again();
                    self.handles = Handles::default();
                }
                Event::NewLid(port) if port == own => {
                    log::warn!(
                        "RDMA port {rail} has been given a new LID, which cuts it off from its peers. Check the subnet manager"
                    );
                }
                Event::DeviceFailed => {
                    log::warn!("the RDMA device of {rail} has failed; see the kernel's log")
                }
                _ => {}
            }
        }
        self.sender.reap();
        if (self.sender.has_failed || receiver.has_failed) && !self.is_port_down {
            match restart_datagrams(&mut self.sender, receiver) {
                Ok(()) => log::info!("restarted the datagram queue of {rail} after an error"),
                Err(error) => crate::warn_once!(
                    "the datagram queue of {rail} has failed, and cannot be restarted: {error}"
                ),
            }
        }
    }

    /// Has the next datagram, or the next completion on an RC queue pair that is armed, wake the helper.
    pub(super) fn arm(&self, receiver: &DatagramReceiver, helper: &HelperHandle) {
        receiver.arm();
        helper.rearm_oneshot(self.rail.adapter.notifications());
    }
}
