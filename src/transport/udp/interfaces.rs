//! Which of this host's addresses to offer, and which of a peer's to try.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;

use crate::error::{Doing, Error, Result};
use crate::settings::{InterfaceChoice, Selection};
use crate::sys::interfaces::{self, Interface, InterfaceFlags};
use crate::transport::name::Name;

/// The makers of bridges and links that stay inside a host start their names so.
const LOCAL_PREFIXES: [&str; 9] = ["docker", "virbr", "br-", "cni", "podman", "lxc", "lxd", "flannel", "tap"];

impl Interface {
    fn is_usable(&self) -> bool {
        let is_link_local =
            matches!(self.network.addr(), IpAddr::V6(address) if address.is_unicast_link_local());
        self.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING) && !is_link_local
    }

    fn matches(&self, choice: &InterfaceChoice) -> bool {
        match choice {
            InterfaceChoice::Subnet(subnet) => subnet.contains(&self.network.addr()),
            InterfaceChoice::Name(pattern) => pattern.matches(&self.name),
        }
    }

    /// Lower is better: InfiniBand, then other links, then tunnels and bridges.
    fn rank(&self) -> (bool, bool, bool) {
        let is_tunnel = self.flags.intersects(InterfaceFlags::IFF_NOARP | InterfaceFlags::IFF_POINTOPOINT);
        let is_local = LOCAL_PREFIXES.iter().any(|prefix| self.name.starts_with(prefix));
        (is_tunnel || is_local, !self.name.starts_with("ib"), self.network.addr().is_ipv6())
    }
}

/// This host's IP networks as the transport found them when it opened, and which `FI_RSFAB_IFACE` has chosen.
#[derive(Debug)]
pub(crate) struct Interfaces {
    /// The best comes first.
    chosen: Vec<IpNet>,
    own: Vec<IpNet>,
    is_narrowed: bool,
    has_loopback: bool,
}

impl Interfaces {
    pub(crate) fn list(selection: &Selection<InterfaceChoice>) -> Result<Self> {
        match interfaces::list().doing("list the network interfaces") {
            Err(error) if *selection == Selection::Any => {
                crate::warn_once!("other hosts cannot call process {} by UDP: {error}", std::process::id());
                Ok(Self { chosen: Vec::new(), own: Vec::new(), is_narrowed: false, has_loopback: true })
            }
            all => Self::choose(all?, selection),
        }
    }

    fn choose(all: Vec<Interface>, selection: &Selection<InterfaceChoice>) -> Result<Self> {
        let usable = all.iter().filter(|interface| interface.is_usable());
        // Lower is better, and `None` rules the interface out.
        let preference = |interface: &Interface| match selection {
            Selection::Any => Some(0),
            Selection::Only(named) => named.iter().position(|choice| interface.matches(choice)),
            Selection::AllBut(excluded) => {
                (!excluded.iter().any(|choice| interface.matches(choice))).then_some(0)
            }
        };
        let is_narrowed = *selection != Selection::Any;
        let mut chosen: Vec<&Interface> =
            usable.clone().filter(|interface| preference(interface).is_some()).collect();
        if chosen.is_empty() && is_narrowed {
            let verb = if matches!(selection, Selection::Only(_)) { "matches" } else { "leaves" };
            let up: Vec<String> =
                usable.map(|interface| format!("{} {}", interface.name, interface.network)).collect();
            return Err(Error::Invalid(format!(
                "FI_RSFAB_IFACE {verb} no interface that is up; those are: {}",
                up.join(", ")
            )));
        }
        // Loopback leads to no other host, so it is offered only when it is named.
        if !matches!(selection, Selection::Only(_)) {
            chosen.retain(|interface| !interface.flags.contains(InterfaceFlags::IFF_LOOPBACK));
        }
        chosen.sort_by_key(|interface| (preference(interface), interface.rank()));
        Ok(Self {
            chosen: chosen.iter().map(|interface| interface.network).collect(),
            has_loopback: all
                .iter()
                .any(|interface| interface.is_usable() && interface.network.addr().is_loopback()),
            own: all.iter().map(|interface| interface.network).collect(),
            is_narrowed,
        })
    }

    /// Lists the chosen addresses, best first.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.chosen.iter().map(IpNet::addr)
    }

    /// Returns all the networks, chosen or not.
    pub(crate) fn networks(&self) -> &[IpNet] {
        &self.own
    }

    pub(crate) fn is_own(&self, address: IpAddr) -> bool {
        self.own.iter().any(|own| own.addr() == address)
    }

    /// Whether `FI_RSFAB_IFACE` has made a choice.
    pub(crate) fn is_narrowed(&self) -> bool {
        self.is_narrowed
    }

    /// Returns where to listen: at the chosen addresses that are `wanted`, or if there is none at `loopback`.
    pub(crate) fn listening_networks(&self, wanted: impl Fn(IpAddr) -> bool, loopback: IpAddr) -> Vec<IpNet> {
        let mut networks = Vec::<IpNet>::new();
        for &network in self.chosen.iter().filter(|network| wanted(network.addr())) {
            // Two interfaces can have one address.
            if networks.iter().all(|other| other.addr() != network.addr()) {
                networks.push(network);
            }
        }
        if networks.is_empty() { vec![loopback.into()] } else { networks }
    }

    /// Returns where to look for `peer`, best first. `may_share_host` is what its name suggests.
    pub(crate) fn candidates(&self, peer: &Name, may_share_host: bool) -> Vec<SocketAddr> {
        let is_neighbour =
            |address: &SocketAddr| self.chosen.iter().any(|network| network.contains(&address.ip()));
        let mut candidates: Vec<SocketAddr> = peer.addresses().collect();
        if !may_share_host || candidates.iter().any(|address| !self.is_own(address.ip())) {
            // Container bridges have the same address on every host.
            candidates.retain(|address| !self.is_own(address.ip()));
        } else if peer.listens_everywhere() {
            return Vec::from_iter(self.has_loopback.then(|| (Ipv4Addr::LOCALHOST, peer.port()).into()));
        }
        if self.is_narrowed && candidates.iter().any(is_neighbour) {
            candidates.retain(is_neighbour);
        }
        candidates.sort_by_key(|address| !is_neighbour(address));
        candidates
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Settings;

    const HOST: [(&str, &str); 6] = [
        ("lo", "127.0.0.1/8"),
        ("docker0", "172.17.0.1/16"),
        ("eth1", "10.1.0.5/16"),
        ("eth1.7", "10.7.0.5/16"),
        ("eth10", "10.10.0.5/16"),
        ("ib0", "192.168.0.5/24"),
    ];

    /// The names of the interfaces that `FI_RSFAB_IFACE=text` offers, best first.
    fn offered(text: &str) -> Result<String> {
        let settings = Settings::read(|name| (name == "IFACE").then(|| text.to_owned())).unwrap();
        let all = HOST.map(|(name, network)| {
            let mut flags = InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING;
            flags.set(InterfaceFlags::IFF_LOOPBACK, name == "lo");
            Interface { name: name.to_owned(), flags, network: network.parse().unwrap() }
        });
        let name_of =
            |address| all.iter().find(|known| known.network.addr() == address).unwrap().name.clone();
        let chosen = Interfaces::choose(all.to_vec(), &settings.interfaces)?;
        Ok(chosen.addresses().map(name_of).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn lists_choose_or_exclude() {
        let cases = [
            ("any,", "ib0 eth1 eth1.7 eth10 docker0"),
            ("^docker0,lo", "ib0 eth1 eth1.7 eth10"),
            ("^docker,lo,", "ib0 eth1 eth1.7 eth10"),
            ("^docker0, ^lo", "ib0 eth1 eth1.7 eth10"),
            ("^=docker,eth1", "ib0 eth1.7 eth10 docker0"),
            ("^eth1", "ib0 eth10 docker0"),
            ("^ETH1*", "ib0 docker0"),
            ("^10.0.0.0/8,ib", "docker0"),
            ("^eth,ib,docker", ""),
            ("eth1,lo,", "eth1 lo"),
            ("=eth10,ib0", "eth10 ib0"),
            ("eth,172.17.0.0/16,ib*", "docker0 ib0"),
        ];
        for (text, expected) in cases {
            assert_eq!(offered(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_list_that_leaves_nothing_is_an_error() {
        assert!(offered("eth").unwrap_err().to_string().contains("FI_RSFAB_IFACE matches no interface"));
        assert!(offered("^*").unwrap_err().to_string().contains("FI_RSFAB_IFACE leaves no interface"));
    }
}
