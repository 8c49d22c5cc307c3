//! Which of this host's addresses to offer, and which of a peer's to try.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use ipnet::IpNet;

use crate::error::{Doing, Error, Result};
use crate::settings::{InterfaceChoice, Paths, Selection, Settings};
use crate::sys::interfaces::{self, Card, Interface, InterfaceFlags, Link, is_link_local, scope_of};
use crate::sys::udp;
use crate::transport::name::Name;

/// The makers of bridges and links that stay inside a host start their names so.
const LOCAL_PREFIXES: [&str; 9] = ["docker", "virbr", "br-", "cni", "podman", "lxc", "lxd", "flannel", "tap"];
/// A link that does not tell its speed is taken to have this one, or the second if it is InfiniBand.
const USUAL_MEGABITS: u32 = 1000;
const INFINIBAND_MEGABITS: u32 = 100_000;
/// Every name has room for so many IPv4 addresses.
const SURE_PLACES: usize = 3;
/// This is kept for documentation, so only a default route leads there.
const FAR_AWAY: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

impl Interface {
    /// A link-local address counts only on a link that has no other.
    fn is_usable(&self, all: &[Self]) -> bool {
        let is_better = |other: &Self| other.name == self.name && !is_link_local(other.network.addr());
        self.is_up() && !(is_link_local(self.network.addr()) && all.iter().any(is_better))
    }

    fn matches(&self, choice: &InterfaceChoice) -> bool {
        match choice {
            InterfaceChoice::Subnet(subnet) => subnet.contains(&self.network.addr()),
            InterfaceChoice::Name(pattern) => pattern.matches(&self.name),
        }
    }

    fn is_tunnel_or_bridge(&self) -> bool {
        self.flags.intersects(InterfaceFlags::IFF_NOARP | InterfaceFlags::IFF_POINTOPOINT)
            || LOCAL_PREFIXES.iter().any(|prefix| self.name.starts_with(prefix))
    }

    fn is_infiniband(&self) -> bool {
        self.name.starts_with("ib")
    }
}

/// An address that peers may use.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offered {
    pub network: IpNet,
    pub index: u32,
    /// This is its link's speed, or 0 for a link that is only a last resort.
    pub megabits: u32,
    /// This is its place in `FI_RSFAB_IFACE`.
    pub preference: usize,
}

impl Offered {
    pub(super) fn is_in_scope(&self, to: SocketAddr) -> bool {
        [0, self.index].contains(&scope_of(to))
    }

    pub(super) fn is_neighbour(&self, to: SocketAddr) -> bool {
        self.network.contains(&to.ip()) && self.is_in_scope(to)
    }
}

/// This host's IP networks as the transport has last found them, and which `FI_RSFAB_IFACE` has chosen.
#[derive(Debug)]
pub(crate) struct Interfaces {
    /// The best comes first.
    pub(super) chosen: Vec<Offered>,
    own: Vec<IpNet>,
    selection: Selection<InterfaceChoice>,
    has_loopback: bool,
}

impl Interfaces {
    pub(crate) fn list(selection: &Selection<InterfaceChoice>) -> Result<Self> {
        match interfaces::list().doing("list the network interfaces") {
            Err(error) if *selection == Selection::Any => {
                crate::warn_once!("other hosts cannot call process {} by UDP: {error}", std::process::id());
                Ok(Self {
                    chosen: Vec::new(),
                    own: Vec::new(),
                    selection: Selection::Any,
                    has_loopback: true,
                })
            }
            all => Self::choose(all?, selection, interfaces::link).map(Self::with_default_route_in_name),
        }
    }

    /// Lists the interfaces again. Returns true if the addresses that peers may know have changed.
    pub(crate) fn refresh(&mut self) -> bool {
        let fresh =
            interfaces::list().ok().and_then(|all| Self::choose(all, &self.selection, interfaces::link).ok());
        let Some(fresh) = fresh else { return false };
        let lasting = |of: &Self| -> Vec<IpNet> {
            of.own.iter().copied().filter(|network| !is_link_local(network.addr())).collect()
        };
        lasting(&std::mem::replace(self, fresh)) != lasting(self)
    }

    fn choose(
        all: Vec<Interface>,
        selection: &Selection<InterfaceChoice>,
        link: impl Fn(&str) -> Link,
    ) -> Result<Self> {
        let usable = all.iter().filter(|interface| interface.is_usable(&all));
        // Lower is better, and `None` rules the interface out.
        let preference = |interface: &Interface| match selection {
            Selection::Any => Some(0),
            Selection::Only(named) => named.iter().position(|choice| interface.matches(choice)),
            Selection::AllBut(excluded) => {
                (!excluded.iter().any(|choice| interface.matches(choice))).then_some(0)
            }
        };
        let mut chosen: Vec<&Interface> =
            usable.clone().filter(|interface| preference(interface).is_some()).collect();
        if chosen.is_empty() && *selection != Selection::Any {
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
        // A link that nobody has given an address is not meant for use, unless that goes for them all.
        let has_address = |interface: &Interface| !is_link_local(interface.network.addr());
        let is_configured =
            chosen.iter().any(|interface| has_address(interface) && !interface.is_tunnel_or_bridge());
        chosen.sort_by_key(|interface| {
            (!has_address(interface), !interface.is_infiniband(), interface.network.addr().is_ipv6())
        });
        let offer = |interface: &&Interface| {
            let Link { index, megabits } = link(&interface.name);
            let assumed = if interface.is_infiniband() { INFINIBAND_MEGABITS } else { USUAL_MEGABITS };
            let is_last_resort = interface.is_tunnel_or_bridge() || is_configured && !has_address(interface);
            let megabits = if is_last_resort { 0 } else { megabits.unwrap_or(assumed) };
            Offered {
                network: interface.network,
                index,
                megabits,
                preference: preference(interface).unwrap_or(0),
            }
        };
        let mut chosen: Vec<Offered> = chosen.iter().map(offer).collect();
        chosen.sort_by_key(|offered| (offered.preference, Reverse(offered.megabits)));
        Ok(Self {
            chosen,
            has_loopback: usable.clone().any(|interface| interface.network.addr().is_loopback()),
            own: all.iter().map(|interface| interface.network).collect(),
            selection: selection.clone(),
        })
    }

    /// A search finds only the addresses in a caller's own subnets, so the one that routers lead to must be in the name.
    fn with_default_route_in_name(mut self) -> Self {
        if self.chosen.len() > SURE_PLACES
            && let Ok((source, _)) = udp::route(None, (FAR_AWAY, 9).into())
            && let Some(place @ SURE_PLACES..) = self.addresses().position(|address| address == source)
        {
            self.chosen[SURE_PLACES - 1..=place].rotate_right(1);
        }
        self
    }

    /// Lists the chosen addresses, best first.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddr> + use<> {
        self.chosen.iter().map(|offered| offered.network.addr()).collect::<Vec<IpAddr>>().into_iter()
    }

    /// Returns all the networks, chosen or not.
    pub(crate) fn networks(&self) -> &[IpNet] {
        &self.own
    }

    pub(crate) fn is_own(&self, address: IpAddr) -> bool {
        self.own.iter().any(|own| own.addr() == address)
    }

    /// Returns our address on the link that `other` is on.
    pub(crate) fn address_beside(&self, other: SocketAddr) -> Option<IpAddr> {
        let is_beside = |own: &&Offered| {
            own.is_neighbour(other) || own.index == scope_of(other) && own.network.addr().is_ipv6()
        };
        self.chosen.iter().find(is_beside).map(|own| own.network.addr())
    }

    /// Returns the speed of the link to `to`. Where routers lie between, that is guessed to be the slowest.
    pub(crate) fn megabits(&self, to: SocketAddr) -> u32 {
        let links = || self.chosen.iter().filter(|own| own.megabits > 0);
        let link =
            links().find(|own| own.is_neighbour(to)).or_else(|| links().min_by_key(|own| own.megabits));
        link.map_or(USUAL_MEGABITS, |own| own.megabits)
    }

    /// Lists the addresses that stand for all the hosts of each subnet.
    pub(crate) fn broadcast_addresses(&self, port: u16) -> impl Iterator<Item = SocketAddr> {
        self.chosen.iter().map(move |own| match own.network {
            IpNet::V4(network) => (network.broadcast(), port).into(),
            IpNet::V6(_) => SocketAddrV6::new(ALL_NODES, port, 0, own.index).into(),
        })
    }

    /// Lists what an address may mean here. A link-local one may be on any link that has such addresses.
    pub(super) fn scoped(&self, address: SocketAddr) -> impl Iterator<Item = SocketAddr> {
        let on = move |own: &Offered| match address {
            SocketAddr::V6(at) if own.network.contains(&address.ip()) => {
                Some(SocketAddrV6::new(*at.ip(), at.port(), 0, own.index).into())
            }
            _ => None,
        };
        let is_scoped = is_link_local(address.ip());
        (!is_scoped)
            .then_some(address)
            .into_iter()
            .chain(self.chosen.iter().filter(move |_| is_scoped).filter_map(on))
    }

    /// Returns the index of a chosen network's interface, if another address of this host is in the same subnet.
    pub(super) fn contested_interface(&self, network: IpNet) -> Option<u32> {
        let is_contested = self.own.iter().any(|other| *other != network && other.contains(&network.addr()));
        let chosen = self.chosen.iter().find(|own| own.network == network && own.index != 0);
        chosen.filter(|_| is_contested && !is_link_local(network.addr())).map(|own| own.index)
    }

    /// Returns one of our addresses as a socket is bound to it.
    pub(super) fn own_socket(&self, address: IpAddr, port: u16) -> SocketAddr {
        let is_its_link = |at: &SocketAddr| {
            self.chosen.iter().any(|own| own.network.addr() == address && own.is_in_scope(*at))
        };
        self.scoped((address, port).into()).find(is_its_link).unwrap_or((address, port).into())
    }

    /// Whether `FI_RSFAB_IFACE` has made a choice.
    pub(crate) fn is_narrowed(&self) -> bool {
        self.selection != Selection::Any
    }

    /// Returns where to listen: at the chosen addresses that are `wanted`, or if there is none at `loopback`.
    pub(crate) fn listening_networks(&self, wanted: impl Fn(IpAddr) -> bool, loopback: IpAddr) -> Vec<IpNet> {
        let mut networks = Vec::<IpNet>::new();
        for network in
            self.chosen.iter().map(|offered| offered.network).filter(|network| wanted(network.addr()))
        {
            // Two interfaces can have one address.
            if networks.iter().all(|other| other.addr() != network.addr()) {
                networks.push(network);
            }
        }
        if networks.is_empty() { vec![loopback.into()] } else { networks }
    }

    /// Returns where to look for `peer`, best first. `may_share_host` is what its name suggests.
    pub(crate) fn candidates(&self, peer: &Name, may_share_host: bool) -> Vec<SocketAddr> {
        let beside = |address: &SocketAddr| self.chosen.iter().find(|own| own.is_neighbour(*address));
        let mut candidates: Vec<SocketAddr> = peer.addresses().collect();
        if !may_share_host || candidates.iter().any(|address| !self.is_own(address.ip())) {
            // Container bridges have the same address on every host.
            candidates.retain(|address| !self.is_own(address.ip()));
        } else if peer.listens_everywhere() {
            return Vec::from_iter(self.has_loopback.then(|| (Ipv4Addr::LOCALHOST, peer.port()).into()));
        }
        let mut candidates: Vec<SocketAddr> =
            candidates.into_iter().flat_map(|address| self.scoped(address)).collect();
        if self.is_narrowed() && candidates.iter().any(|address| beside(address).is_some()) {
            candidates.retain(|address| beside(address).is_some());
        }
        candidates.sort_by_key(|address| {
            beside(address).map_or((usize::MAX, Reverse(0)), |own| (own.preference, Reverse(own.megabits)))
        });
        candidates
    }
}

/// Describes the interface that UDP would use first, which for an endpoint at a chosen `source` is the one that has it.
pub fn first_card(settings: &Settings, source: Option<IpAddr>) -> Option<Card> {
    if !settings.paths.contains(Paths::UDP) {
        return None;
    }
    let all = interfaces::list().ok()?;
    let best =
        || Interfaces::choose(all.clone(), &settings.interfaces, interfaces::link).ok()?.addresses().next();
    let address = source.filter(|ip| !ip.is_unspecified()).or_else(best)?;
    let found = all.iter().find(|interface| interface.is_up() && interface.network.addr() == address)?;
    Some(Card::of_interface(&found.name))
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
        offered_with(text, USUAL_MEGABITS)
    }

    fn offered_with(text: &str, speed_of_eth10: u32) -> Result<String> {
        let settings = Settings::read(|name| (name == "IFACE").then(|| text.to_owned())).unwrap();
        let all = HOST.map(|(name, network)| {
            let mut flags = InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING;
            flags.set(InterfaceFlags::IFF_LOOPBACK, name == "lo");
            Interface { name: name.to_owned(), flags, network: network.parse().unwrap() }
        });
        let name_of =
            |address| all.iter().find(|known| known.network.addr() == address).unwrap().name.clone();
        let link = |name: &str| Link { index: 0, megabits: (name == "eth10").then_some(speed_of_eth10) };
        let chosen = Interfaces::choose(all.to_vec(), &settings.interfaces, link)?;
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
    fn a_faster_link_comes_first_unless_the_list_gives_the_order() {
        assert_eq!(offered_with("any", 25_000).unwrap(), "ib0 eth10 eth1 eth1.7 docker0");
        assert_eq!(offered_with("eth1,eth10", 25_000).unwrap(), "eth1 eth10");
    }

    #[test]
    fn a_list_that_leaves_nothing_is_an_error() {
        assert!(offered("eth").unwrap_err().to_string().contains("FI_RSFAB_IFACE matches no interface"));
        assert!(offered("^*").unwrap_err().to_string().contains("FI_RSFAB_IFACE leaves no interface"));
    }
}
