//! The verbs path: a UD queue pair as a wire for the datagram protocol, and RC [`Link`]s for RDMA.

mod choice;
mod link;
mod opening;
mod routes;

use std::net::Ipv6Addr;
use std::sync::Arc;

use crate::helper::Watch;
use crate::settings::VerbsSettings;
use crate::sys::verbs::{
    Adapter, DatagramReceiver, DatagramSender, Event, Gid, Membership, Port, Route, Source, restart_datagrams,
};

use super::datagram::packet::Packet;
use super::name::UdAddress;
pub use link::Link;
pub use opening::has_device;
use routes::{Handle, Handles};

pub struct Verbs {
    sender: DatagramSender,
    handles: Handles,
    pub place: Arc<Place>,
    is_port_down: bool,
    /// The payload that the posted receives hold.
    pub receive_capacity: usize,
}

/// Our end of every route. Each [`Link`] holds a clone, which is how they are counted.
pub struct Place {
    pub adapter: Arc<Adapter>,
    pub port: Port,
    gid: Gid,
    membership: Membership,
    pub settings: VerbsSettings,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.port.device, self.port.number)
    }
}

impl Place {
    fn route(&self, to: UdAddress) -> Route {
        Route {
            port: self.port.number,
            own_gid_index: self.gid.index,
            service_level: self.settings.service_level,
            traffic_class: self.settings.traffic_class,
            lid: to.lid,
            gid: to.gid,
        }
    }

    /// How to address a peer that has this in its name. `None` if it is on another kind of fabric.
    pub fn reach(&self, theirs: UdAddress) -> Option<UdAddress> {
        let kind = |lid: u16, gid: Ipv6Addr| (lid == 0, gid.to_ipv4_mapped().is_some());
        let subnet = |gid: Ipv6Addr| gid.to_bits() >> 64;
        let by_lid = !self.port.needs_gids && subnet(theirs.gid) == subnet(self.gid.value);
        let gid = if by_lid { Ipv6Addr::UNSPECIFIED } else { theirs.gid };
        (kind(theirs.lid, theirs.gid) == kind(self.port.lid, self.gid.value))
            .then_some(UdAddress { gid, ..theirs })
    }

    /// On Ethernet a completion's LID holds something else.
    #[inline]
    pub fn sender_of(&self, Source { gid, lid, queue }: Source) -> UdAddress {
        UdAddress { gid, lid: if self.port.is_ethernet { 0 } else { lid }, queue }
    }
}

impl Verbs {
    pub fn address(&self) -> UdAddress {
        UdAddress { gid: self.place.gid.value, lid: self.place.port.lid, queue: self.sender.queue_number() }
    }

    /// As [`Wire::send`](super::datagram::Wire::send).
    #[inline]
    pub fn send(&mut self, to: UdAddress, packets: &[Packet<'_>]) -> bool {
        if self.is_port_down || self.sender.has_failed {
            return true;
        }
        match self.handles.get(&self.place, to) {
            Handle::Ready(handle) => self
                .sender
                .send((handle, to.queue), packets.iter().map(|packet| [packet.head(), packet.body])),
            Handle::Resolving(_) => false,
            Handle::FailedAt(_) => true,
        }
    }

    /// Hears of the port's state, and mends the queue pair. What is lost meanwhile is resent as any loss is.
    pub fn service(&mut self, receiver: &mut DatagramReceiver) {
        let (place, own) = (&self.place, self.place.port.number);
        place.adapter.clear_notifications();
        while let Some(event) = place.adapter.next_event() {
            match event {
                Event::PortDown(port) if port == own && !self.is_port_down => {
                    self.is_port_down = true;
                    log::warn!(
                        "RDMA port {place} is down; traffic waits for it, up to FI_RSFAB_PEER_TIMEOUT. Check the link"
                    );
                }
                Event::PortUp(port) if port == own => self.is_port_down = false,
                Event::NewLid(port) if port == own => {
                    log::warn!(
                        "RDMA port {place} has been given a new LID, which cuts it off from its peers. Check the subnet manager"
                    );
                }
                Event::DeviceFailed => {
                    log::warn!("the RDMA device of {place} has failed; see the kernel's log")
                }
                _ => {}
            }
        }
        self.sender.reap();
        if (self.sender.has_failed || receiver.has_failed) && !self.is_port_down {
            let restarted = restart_datagrams(&mut self.sender, receiver);
            log::info!("restarting the datagram queue of {place} after an error: {restarted:?}");
        }
    }

    /// Has the next datagram, or the next completion on a link that is armed, wake the helper.
    pub fn doze(&self, receiver: &DatagramReceiver, watch: &Watch) {
        receiver.arm();
        // The channel is registered, so this cannot fail; and the tick would make up for it.
        _ = watch.observe_once(self.place.adapter.notifications(), false);
    }
}
