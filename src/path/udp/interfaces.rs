//! Which of this host's addresses to offer, and which of a peer's to try.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;
use nix::net::if_::InterfaceFlags;

use crate::error::{Doing, Error, Result};
use crate::path::name::Name;
use crate::settings::{InterfaceChoice, is_named_by};
use crate::sys::udp::socket_address;

/// Bridges and links that stay inside a host, by the names that their makers give them.
const LOCAL_PREFIXES: [&str; 9] = ["docker", "virbr", "br-", "cni", "podman", "lxc", "lxd", "flannel", "tap"];

#[derive(Clone, Debug)]
struct Interface {
    name: String,
    flags: InterfaceFlags,
    network: IpNet,
}

impl Interface {
    fn is_usable(&self) -> bool {
        let is_link_local =
            matches!(self.network.addr(), IpAddr::V6(address) if address.is_unicast_link_local());
        self.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING) && !is_link_local
    }

    fn is_chosen_by(&self, choice: &InterfaceChoice) -> bool {
        match choice {
            InterfaceChoice::Subnet(subnet) => subnet.contains(&self.network.addr()),
            InterfaceChoice::Name(pattern) => is_named_by(&self.name, pattern),
        }
    }

    /// Lower is better: InfiniBand, then other links, then tunnels and bridges.
    fn rank(&self) -> (bool, bool, bool) {
        let is_tunnel = self.flags.intersects(InterfaceFlags::IFF_NOARP | InterfaceFlags::IFF_POINTOPOINT);
        let is_local = LOCAL_PREFIXES.iter().any(|prefix| self.name.starts_with(prefix));
        (is_tunnel || is_local, !self.name.starts_with("ib"), self.network.addr().is_ipv6())
    }
}

#[derive(Debug)]
pub struct Interfaces {
    /// Best first.
    chosen: Vec<IpNet>,
    own: Vec<IpNet>,
    is_narrowed: bool,
}

impl Interfaces {
    pub fn survey(choices: &[InterfaceChoice]) -> Result<Self> {
        let ip = |address| Some(socket_address(address)?.ip());
        let all = nix::ifaddrs::getifaddrs().doing("list the network interfaces")?.filter_map(|entry| {
            let network = IpNet::with_netmask(ip(entry.address?)?, ip(entry.netmask?)?).ok()?;
            Some(Interface { name: entry.interface_name, flags: entry.flags, network })
        });
        Self::choose(all.collect(), choices)
    }

    fn choose(all: Vec<Interface>, choices: &[InterfaceChoice]) -> Result<Self> {
        let usable = all.iter().filter(|interface| interface.is_usable());
        let choice = |interface: &Interface| choices.iter().position(|choice| interface.is_chosen_by(choice));
        let is_wanted = |interface: &&Interface| match choices {
            [] => !interface.flags.contains(InterfaceFlags::IFF_LOOPBACK),
            _ => choice(interface).is_some(),
        };
        let mut chosen: Vec<&Interface> = usable.clone().filter(is_wanted).collect();
        if chosen.is_empty() && !choices.is_empty() {
            let up: Vec<String> =
                usable.map(|interface| format!("{} {}", interface.name, interface.network)).collect();
            return Err(Error::Invalid(format!(
                "FI_RSFAB_IFACE matches no interface that is up; those are: {}",
                up.join(", ")
            )));
        }
        chosen.sort_by_key(|interface| (choice(interface), interface.rank()));
        Ok(Self {
            chosen: chosen.iter().map(|interface| interface.network).collect(),
            own: all.iter().map(|interface| interface.network).collect(),
            is_narrowed: !choices.is_empty(),
        })
    }

    /// Best first.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.chosen.iter().map(IpNet::addr)
    }

    /// All of them, chosen or not.
    pub fn networks(&self) -> &[IpNet] {
        &self.own
    }

    /// Where to look for `peer`, best first.
    pub fn candidates(&self, peer: &Name, shares_host: bool) -> Vec<SocketAddr> {
        let is_neighbour =
            |address: &SocketAddr| self.chosen.iter().any(|network| network.contains(&address.ip()));
        let mut candidates: Vec<SocketAddr> = peer.addresses().collect();
        if !shares_host {
            // Container bridges have the same address on every host.
            candidates.retain(|address| self.own.iter().all(|own| own.addr() != address.ip()));
        } else if peer.socket().is_none() {
            return vec![(Ipv4Addr::LOCALHOST, peer.port()).into()];
        }
        if self.is_narrowed && candidates.iter().any(is_neighbour) {
            candidates.retain(is_neighbour);
        }
        candidates.sort_by_key(|address| !is_neighbour(address));
        candidates
    }
}
