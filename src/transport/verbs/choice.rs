//! Which port, GID and partition to use. This is pure logic, on a description of the machine.

use std::cmp::Reverse;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::settings::{GidChoice, VerbsSettings};
use crate::sys::verbs::{Gid, VerbsPort};

const FULL_MEMBER: u16 = 1 << 15;

/// Where this process runs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Placement {
    pub numa_node: Option<u32>,
    /// It differs among the ranks of a host, and best by counting them.
    pub number: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Choice<'a> {
    pub port: &'a VerbsPort,
    pub gid: Gid,
}

impl Choice<'_> {
    /// Ports with equal subnets can be relied on to reach each other. `networks` are the host's IP networks.
    fn subnet(&self, networks: &[IpNet]) -> IpNet {
        let address = self.gid.value.to_canonical();
        let known = networks.iter().find(|network| network.addr() == address).copied();
        known.unwrap_or(IpNet::new_assert(address, if address.is_ipv4() { 0 } else { 64 })).trunc()
    }
}

/// Lower is better. Only RoCE v2 crosses routers, and a link-local address says nothing of where it leads.
fn rank(gid: &Gid) -> (bool, bool, bool, u8) {
    (!gid.is_roce_v2, gid.value.is_unicast_link_local(), gid.value.to_ipv4_mapped().is_none(), gid.index)
}

fn choose_gid(port: &VerbsPort, wish: &GidChoice) -> Option<Gid> {
    let is_wanted = |gid: &&Gid| match wish {
        GidChoice::Auto => true,
        GidChoice::Index(index) => gid.index == *index,
        GidChoice::Subnet(subnet) => subnet.contains(&IpAddr::from(gid.value).to_canonical()),
    };
    let wanted = port.gids.iter().filter(is_wanted).copied();
    if port.is_ethernet { wanted.min_by_key(rank) } else { wanted.min_by_key(|gid| gid.index) }
}

/// The error says why no port will do.
pub(super) fn choose<'a>(
    ports: &'a [VerbsPort],
    networks: &[IpNet],
    settings: &VerbsSettings,
    placement: Placement,
) -> Result<Choice<'a>, String> {
    let listed = |ports: &[&VerbsPort]| {
        ports.iter().map(|port| format!("{}:{}", port.device, port.number)).collect::<Vec<_>>().join(", ")
    };
    let named: Vec<&VerbsPort> =
        ports.iter().filter(|port| settings.allows(&port.device, Some(port.number))).collect();
    let active: Vec<&VerbsPort> = named.iter().copied().filter(|port| port.is_active).collect();
    let mut equals: Vec<Choice<'_>> = active
        .iter()
        .filter_map(|&port| Some(Choice { port, gid: choose_gid(port, &settings.gid)? }))
        .collect();

    // Every host must come to the same fabric, so this part leaves out where the process runs. Named devices are
    // taken to be connected.
    let fabric = |choice: &Choice<'_>| {
        let gid = rank(&choice.gid);
        let VerbsPort { is_ethernet, gigabits, .. } = *choice.port;
        (is_ethernet, gid.0, is_ethernet && gid.1, Reverse(gigabits), choice.subnet(networks))
    };
    if let Some(best) = equals.iter().map(fabric).min().filter(|_| settings.devices.is_empty()) {
        equals.retain(|choice| fabric(choice) == best);
    }
    let is_near =
        |choice: &Choice<'_>| choice.port.numa_node.is_some() && choice.port.numa_node == placement.numa_node;
    if equals.iter().any(is_near) {
        equals.retain(is_near);
    }
    equals.sort_by_key(|choice| (&choice.port.device, choice.port.number));
    match equals.len() {
        0 if named.is_empty() => Err("FI_RSFAB_DEVICE names none of this host's RDMA ports".to_owned()),
        0 if active.is_empty() => Err(format!(
            "no RDMA port is active among {}; check the link and the subnet manager",
            listed(&named)
        )),
        0 => Err(format!(
            "no GID of {} fits; check FI_RSFAB_GID, and that the port has an address",
            listed(&active)
        )),
        // A launcher that maps by socket leaves only every second number on this one.
        count if count.is_multiple_of(2) => Ok(equals[(placement.number + placement.number / count) % count]),
        count => Ok(equals[placement.number % count]),
    }
}

/// Returns the index of the key that is wanted, or else of the first with full membership: limited members cannot talk to
/// each other.
pub(super) fn choose_partition(keys: &[u16], wanted: Option<u16>) -> Option<u16> {
    let fits =
        |key: u16| key & !FULL_MEMBER != 0 && wanted.is_none_or(|wanted| (key ^ wanted) & !FULL_MEMBER == 0);
    let fitting = (0..).zip(keys).filter(|&(_, &key)| fits(key));
    fitting.min_by_key(|&(_, &key)| key & FULL_MEMBER == 0).map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;
    use crate::settings::Settings;

    fn gid(index: u8, value: &str) -> Gid {
        Gid { index, value: value.parse().unwrap(), is_roce_v2: false }
    }

    fn v2_gid(index: u8, value: &str) -> Gid {
        Gid { is_roce_v2: true, ..gid(index, value) }
    }

    fn infiniband(index: u32, numa_node: u32, gigabits: u32) -> VerbsPort {
        let gids = vec![gid(0, &format!("fe80::{}", index + 1))];
        let device = format!("mlx5_{index}");
        VerbsPort {
            device,
            number: 1,
            is_active: true,
            gigabits,
            numa_node: Some(numa_node),
            gids,
            ..VerbsPort::default()
        }
    }

    fn roce(index: u32, numa_node: u32, address: &str) -> VerbsPort {
        let mapped = format!("::ffff:{address}");
        let gids = vec![gid(0, "fe80::1"), v2_gid(1, "fe80::1"), gid(2, &mapped), v2_gid(3, &mapped)];
        VerbsPort { is_ethernet: true, gids, ..infiniband(index, numa_node, 400) }
    }

    /// Eight adapters for computing, of which one is down, and two for storage.
    fn ten_adapters() -> Vec<VerbsPort> {
        let mut ports: Vec<VerbsPort> = (0..8).map(|index| infiniband(index, index / 4, 400)).collect();
        ports[2].is_active = false;
        ports.extend([roce(8, 0, "10.0.0.8"), infiniband(9, 1, 100)]);
        ports
    }

    fn settings(given: &[(&str, &str)]) -> VerbsSettings {
        let lookup =
            |name: &str| given.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string());
        Settings::read(lookup).unwrap().verbs
    }

    fn chosen(
        ports: &[VerbsPort],
        networks: &[&str],
        given: &[(&str, &str)],
        numa_node: Option<u32>,
    ) -> Vec<String> {
        let networks: Vec<IpNet> = networks.iter().map(|network| network.parse().unwrap()).collect();
        let choice =
            |number| choose(ports, &networks, &settings(given), Placement { numa_node, number }).unwrap();
        (0..4).map(choice).map(|Choice { port, gid }| format!("{}/{}", port.device, gid.index)).collect()
    }

    #[test]
    fn ranks_spread_over_the_nearest_working_adapters_of_the_best_fabric() {
        let ports = ten_adapters();
        assert_eq!(chosen(&ports, &[], &[], Some(0)), ["mlx5_0/0", "mlx5_1/0", "mlx5_3/0", "mlx5_0/0"]);
        assert_eq!(chosen(&ports, &[], &[], Some(1)), ["mlx5_4/0", "mlx5_5/0", "mlx5_6/0", "mlx5_7/0"]);
        assert_eq!(chosen(&ports, &[], &[], Some(2)), ["mlx5_0/0", "mlx5_1/0", "mlx5_3/0", "mlx5_4/0"]);
    }

    #[test]
    fn ranks_that_are_mapped_by_socket_spread_too() {
        let (ports, settings) = (ten_adapters(), settings(&[]));
        for (numa_node, adapters) in [(0, 3), (1, 4)] {
            let placements = (0..adapters).map(|index| Placement {
                numa_node: Some(numa_node),
                number: 2 * index + numa_node as usize,
            });
            let devices =
                placements.map(|placement| &choose(&ports, &[], &settings, placement).unwrap().port.device);
            assert_eq!(devices.collect::<std::collections::HashSet<_>>().len(), adapters);
        }
    }

    #[test]
    fn a_far_adapter_on_the_right_fabric_beats_a_near_one_on_another() {
        let mut other_subnet = infiniband(2, 0, 200);
        other_subnet.gids[0].value = Ipv6Addr::new(0xfec0, 0, 0, 1, 0, 0, 0, 3);
        let ports = [roce(0, 0, "10.0.0.1"), infiniband(1, 1, 200), other_subnet];
        assert_eq!(chosen(&ports, &[], &[], Some(0)), ["mlx5_1/0"; 4]);
    }

    #[test]
    fn roce_takes_version_two_and_one_subnet_unless_devices_are_named() {
        let ports = [roce(0, 0, "10.2.0.5"), roce(1, 0, "10.1.0.5"), roce(2, 0, "10.1.0.6")];
        let networks = ["10.2.0.5/16", "10.1.0.5/16", "10.1.0.6/16"];
        assert_eq!(chosen(&ports, &networks, &[], None), ["mlx5_1/3", "mlx5_2/3", "mlx5_2/3", "mlx5_1/3"]);
        assert_eq!(
            chosen(&ports, &networks, &[("DEVICE", "MLX5*")], None)[..3],
            ["mlx5_0/3", "mlx5_1/3", "mlx5_2/3"]
        );
        assert_eq!(chosen(&ports, &networks, &[("GID", "10.2.0.0/16")], None), ["mlx5_0/3"; 4]);
        assert_eq!(chosen(&ports, &networks, &[("GID", "2"), ("DEVICE", "mlx5_2:1")], None), ["mlx5_2/2"; 4]);
    }

    #[test]
    fn a_refusal_names_its_cause() {
        let (ports, placement) = (ten_adapters(), Placement { numa_node: None, number: 0 });
        let refusal = |given: &[(&str, &str)]| choose(&ports, &[], &settings(given), placement).unwrap_err();
        assert!(refusal(&[("DEVICE", "mlx5_0:2")]).contains("FI_RSFAB_DEVICE"));
        assert!(refusal(&[("DEVICE", "mlx5_2")]).contains("active among mlx5_2:1"));
        assert!(refusal(&[("GID", "9")]).contains("FI_RSFAB_GID"));
    }

    #[test]
    fn a_full_member_of_the_wanted_partition_is_preferred() {
        let keys = [0x7fff, 0x8000, 0x0012, 0x8012, 0x8034];
        assert_eq!(choose_partition(&keys, None), Some(3));
        assert_eq!(choose_partition(&keys, Some(0x34)), Some(4));
        assert_eq!(choose_partition(&keys, Some(0xffff)), Some(0));
        assert_eq!(choose_partition(&keys, Some(0x99)), None);
    }
}
