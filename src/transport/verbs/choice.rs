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
    /// `networks` are the host's IP networks.
    pub(super) fn subnet(&self, networks: &[IpNet]) -> IpNet {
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

/// Returns a GID that was in use, as the port has it now. An address that comes back after an outage may have another
/// index, and a subnet manager may change an InfiniBand port's prefix.
pub(super) fn find_gid_again(port: &VerbsPort, former: Gid) -> Option<Gid> {
    let is_same = |gid: &Gid| {
        if port.is_ethernet {
            (gid.value, gid.is_roce_v2) == (former.value, former.is_roce_v2)
        } else {
            gid.index == former.index
        }
    };
    port.gids.iter().copied().find(is_same)
}

/// The ports that a process may use, best first.
#[derive(Debug)]
pub(super) struct Ranking<'a> {
    /// There is at least one.
    pub choices: Vec<Choice<'a>>,
    /// So many of the first are on the best kind of fabric.
    pub equals: usize,
}

/// The error says why no port will do.
pub(super) fn rank_ports<'a>(
    ports: &'a [VerbsPort],
    networks: &[IpNet],
    settings: &VerbsSettings,
    placement: Placement,
) -> Result<Ranking<'a>, String> {
    let listed = |ports: &[&VerbsPort]| ports.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let named: Vec<&VerbsPort> =
        ports.iter().filter(|port| settings.allows(&port.device, Some(port.number))).collect();
    let active: Vec<&VerbsPort> = named.iter().copied().filter(|port| port.is_active).collect();
    let mut choices: Vec<Choice<'_>> = active
        .iter()
        .filter_map(|&port| Some(Choice { port, gid: choose_gid(port, &settings.gid)? }))
        .collect();
    if choices.is_empty() {
        return Err(match (named.is_empty(), active.is_empty()) {
            (true, _) => "FI_RSFAB_DEVICE names none of this host's RDMA ports".to_owned(),
            (_, true) => format!(
                "no RDMA port is active among {}; check the link and the subnet manager",
                listed(&named)
            ),
            _ => format!(
                "no GID of {} fits; check FI_RSFAB_GID, and that the port has an address",
                listed(&active)
            ),
        });
    }

    // Every host must come to the same kind of fabric, so this part leaves out where the process runs. Named devices
    // are all equal.
    let fabric = |choice: &Choice<'_>| {
        let gid = rank(&choice.gid);
        let VerbsPort { is_ethernet, gigabits, .. } = *choice.port;
        settings.devices.is_empty().then_some((is_ethernet, gid.0, is_ethernet && gid.1, Reverse(gigabits)))
    };
    let is_far =
        |choice: &Choice<'_>| choice.port.numa_node.is_none() || choice.port.numa_node != placement.numa_node;
    // Hosts may name their devices differently, but the order of their subnets is the same.
    choices.sort_by_key(|choice| {
        (fabric(choice), is_far(choice), choice.subnet(networks), &choice.port.device, choice.port.number)
    });
    let best = choices[0];
    let equals = choices.partition_point(|choice| fabric(choice) == fabric(&best));
    let nearest = choices[..equals].partition_point(|choice| is_far(choice) == is_far(&best));
    spread(&mut choices[..nearest], placement.number);
    Ok(Ranking { choices, equals })
}

/// Brings the turn of the rank with this number to the front, and its neighbour next. Neighbours take each other as
/// their second rails, so that the two rails of a pair of ranks are likely to be on the same fabrics.
fn spread(choices: &mut [Choice<'_>], number: usize) {
    let count = choices.len();
    // A launcher that maps by socket leaves only every second number on this one.
    let turn = (number + if count.is_multiple_of(2) { number / count } else { 0 }) % count;
    choices.rotate_left(turn & !1);
    if turn % 2 == 1 {
        choices.swap(0, 1);
    }
}

/// An entry in a port's table of partition keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Partition {
    pub index: u16,
    pub key: u16,
}

/// Finds the key that is wanted, or else the first. Either way a full membership is preferred, since limited members
/// cannot talk to each other.
pub(super) fn choose_partition(keys: impl Iterator<Item = u16>, wanted: Option<u16>) -> Option<Partition> {
    let fits =
        |key: u16| key & !FULL_MEMBER != 0 && wanted.is_none_or(|wanted| (key ^ wanted) & !FULL_MEMBER == 0);
    let mut fitting =
        (0..).zip(keys).filter(|&(_, key)| fits(key)).map(|(index, key)| Partition { index, key });
    let first = fitting.next()?;
    std::iter::once(first).chain(fitting).find(|partition| partition.key & FULL_MEMBER != 0).or(Some(first))
}

#[cfg(test)]
mod tests {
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
        let choice = |number| {
            rank_ports(ports, &networks, &settings(given), Placement { numa_node, number }).unwrap().choices
                [0]
        };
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
            let devices = placements.map(|placement| {
                &rank_ports(&ports, &[], &settings, placement).unwrap().choices[0].port.device
            });
            assert_eq!(devices.collect::<std::collections::HashSet<_>>().len(), adapters);
        }
    }

    #[test]
    fn a_far_adapter_on_the_right_fabric_beats_a_near_one_on_another() {
        let ports = [roce(0, 0, "10.0.0.1"), infiniband(1, 1, 200), infiniband(2, 0, 100)];
        assert_eq!(chosen(&ports, &[], &[], Some(0)), ["mlx5_1/0"; 4]);
    }

    #[test]
    fn roce_takes_version_two_and_spreads_over_subnets() {
        let ports = [roce(0, 0, "10.2.0.5"), roce(1, 0, "10.1.0.5"), roce(2, 0, "10.3.0.6")];
        let networks = ["10.2.0.5/16", "10.1.0.5/16", "10.3.0.6/16"];
        assert_eq!(chosen(&ports, &networks, &[], None), ["mlx5_1/3", "mlx5_0/3", "mlx5_2/3", "mlx5_1/3"]);
        assert_eq!(chosen(&ports, &networks, &[("GID", "10.2.0.0/16")], None), ["mlx5_0/3"; 4]);
        assert_eq!(chosen(&ports, &networks, &[("GID", "2"), ("DEVICE", "mlx5_2:1")], None), ["mlx5_2/2"; 4]);
    }

    #[test]
    fn the_second_rail_is_the_neighbour_and_other_fabrics_come_last() {
        let ports = ten_adapters();
        let ranked = |number| {
            let ranking =
                rank_ports(&ports, &[], &settings(&[]), Placement { numa_node: Some(1), number }).unwrap();
            assert_eq!(ranking.equals, 7);
            ranking.choices.iter().map(|choice| &choice.port.device[5..]).collect::<String>()
        };
        assert_eq!([0, 1, 2, 3].map(ranked), ["456701398", "546701398", "674501398", "764501398"]);
    }

    #[test]
    fn a_refusal_names_its_cause() {
        let (ports, placement) = (ten_adapters(), Placement { numa_node: None, number: 0 });
        let refusal =
            |given: &[(&str, &str)]| rank_ports(&ports, &[], &settings(given), placement).unwrap_err();
        assert!(refusal(&[("DEVICE", "mlx5_0:2")]).contains("FI_RSFAB_DEVICE"));
        assert!(refusal(&[("DEVICE", "mlx5_2")]).contains("active among mlx5_2:1"));
        assert!(refusal(&[("GID", "9")]).contains("FI_RSFAB_GID"));
    }

    #[test]
    fn a_full_member_of_the_wanted_partition_is_preferred() {
        let keys = [0x7fff, 0x8000, 0x0012, 0x8012, 0x8034];
        let index = |wanted| choose_partition(keys.into_iter(), wanted).map(|partition| partition.index);
        assert_eq!(
            [None, Some(0x34), Some(0xffff), Some(0x99)].map(index),
            [Some(3), Some(4), Some(0), None]
        );
    }
}
