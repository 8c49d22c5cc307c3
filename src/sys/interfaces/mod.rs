//! The host's IP addresses and their links. Sandboxes often refuse the netlink socket through which the C library asks for them, so
//! there is a second way.

mod card;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, OwnedFd};

use ipnet::IpNet;
pub(crate) use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

pub use card::{Card, PciAddress};

/// One address of an interface.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub name: String,
    pub flags: InterfaceFlags,
    pub network: IpNet,
}

impl Interface {
    pub(crate) fn is_up(&self) -> bool {
        self.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING)
    }
}

pub(crate) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

pub(crate) fn list() -> io::Result<Vec<Interface>> {
    let ip = |address| Some(socket_address(address)?.ip());
    let entries = match nix::ifaddrs::getifaddrs() {
        Ok(entries) => entries,
        Err(error) => return list_without_netlink().map_err(|_| error.into()),
    };
    let interfaces = entries.filter_map(|entry| {
        let network = IpNet::with_netmask(ip(entry.address?)?, ip(entry.netmask?)?).ok()?;
        Some(Interface { name: entry.interface_name, flags: entry.flags, network })
    });
    Ok(interfaces.collect())
}

/// Converts an address from nix, unless it is of another family than IP.
pub fn socket_address(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|address| SocketAddr::from(*address));
    v4.or(address.as_sockaddr_in6().map(|address| SocketAddr::from(*address)))
}

/// Turns an IPv4-mapped address, as an IPv6 socket reports them, into a plain IPv4 one, and keeps a scope only where it
/// matters. No address gives `0.0.0.0:0`.
#[inline]
pub(crate) fn canonical(address: Option<SocketAddr>) -> SocketAddr {
    match address {
        Some(SocketAddr::V6(at)) if at.ip().is_unicast_link_local() => {
            SocketAddrV6::new(*at.ip(), at.port(), 0, at.scope_id()).into()
        }
        Some(at) => (at.ip().to_canonical(), at.port()).into(),
        None => ([0; 4], 0).into(),
    }
}

/// Returns the index of the interface that a link-local address is on, and 0 for any other.
pub(crate) fn scope_of(address: SocketAddr) -> u32 {
    if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 }
}

/// What the kernel says of an interface's link.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Link {
    /// It is 0 if it is not known.
    pub index: u32,
    pub megabits: Option<u32>,
}

/// The start of ethtool's `struct ethtool_cmd`, and room for the rest.
#[repr(C)]
#[derive(Default)]
struct EthtoolSettings {
    command: u32,
    modes: [u32; 2],
    speed_low: u16,
    others: [u16; 7],
    speed_high: u16,
    rest: [u16; 7],
}

const ETHTOOL_GSET: u32 = 1;
const _: () =
    assert!(size_of::<EthtoolSettings>() == 44 && std::mem::offset_of!(EthtoolSettings, speed_high) == 28);

/// Unlike `/sys/class/net`, the ioctls always answer for this thread's network namespace.
pub(crate) fn link(name: &str) -> Link {
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let Ok(socket) = socket else { return Link::default() };
    let mut settings = EthtoolSettings { command: ETHTOOL_GSET, ..Default::default() };
    // SAFETY: the settings start with a command that fills no more than them.
    let is_known = unsafe { ethtool(&socket, name, &mut settings) };
    let speed = u32::from(settings.speed_high) << 16 | u32::from(settings.speed_low);
    Link {
        index: rustix::net::netdevice::name_to_index(&socket, name).unwrap_or(0),
        // Drivers have several ways to say that they do not know.
        megabits: (is_known && ![0, 0xffff, u32::MAX].contains(&speed)).then_some(speed),
    }
}

/// Returns whether the driver has answered.
///
/// # Safety
/// `query` is plain data that starts with an ethtool command, and is as long as that command's answer.
unsafe fn ethtool<T>(socket: &OwnedFd, name: &str, query: &mut T) -> bool {
    let mut request = request_for(name);
    request.ifr_ifru.ifru_data = std::ptr::from_mut(query).cast();
    // SAFETY: passed on from the caller.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) == 0 }
}

/// Lists IPv4 addresses by the ioctls of netdevice(7), which know no others, and IPv6 addresses from /proc.
fn list_without_netlink() -> io::Result<Vec<Interface>> {
    let socket =
        rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let ipv6 = std::fs::read_to_string("/proc/net/if_inet6").unwrap_or_default();
    let networks = ipv4_networks(&socket)?.into_iter().chain(ipv6.lines().filter_map(ipv6_network));
    let interfaces = networks
        .filter_map(|(name, network)| Some(Interface { flags: flags(&socket, &name)?, name, network }));
    Ok(interfaces.collect())
}

/// Parses a line of `/proc/net/if_inet6`. Its fields are the address, the interface's index, the prefix length, the
/// scope, the flags and the name.
fn ipv6_network(line: &str) -> Option<(String, IpNet)> {
    let [address, _, prefix, _, _, name] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let address = Ipv6Addr::from_bits(u128::from_str_radix(address, 16).ok()?);
    Some((name.to_owned(), IpNet::new(address.into(), u8::from_str_radix(prefix, 16).ok()?).ok()?))
}

fn ipv4_networks(socket: &OwnedFd) -> io::Result<Vec<(String, IpNet)>> {
    let mut requests = Vec::new();
    // The first call has no buffer, so the kernel only says how long one must be. The second fills it.
    let mut buffer = std::ptr::null_mut();
    for _ in 0..2 {
        let ifc_len = size_of_val(&requests[..]) as libc::c_int;
        let mut list = libc::ifconf { ifc_len, ifc_ifcu: libc::__c_anonymous_ifc_ifcu { ifcu_req: buffer } };
        // SAFETY: the buffer is null, or as long as is stated.
        nix::errno::Errno::result(unsafe {
            libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFCONF as _, &mut list)
        })?;
        requests.resize(list.ifc_len as usize / size_of::<libc::ifreq>(), request_for(""));
        buffer = requests.as_mut_ptr();
    }
    let networks = requests.into_iter().filter_map(|request| {
        let name: Vec<u8> =
            request.ifr_name.iter().map(|&byte| byte as u8).take_while(|&byte| byte != 0).collect();
        // The address in the request picks among those of one interface.
        let mask = ioctl(socket, libc::SIOCGIFNETMASK, request)?;
        let network = IpNet::with_netmask(ipv4_in(&request), ipv4_in(&mask)).ok()?;
        Some((String::from_utf8_lossy(&name).into_owned(), network))
    });
    Ok(networks.collect())
}

fn flags(socket: &OwnedFd, name: &str) -> Option<InterfaceFlags> {
    let answer = ioctl(socket, libc::SIOCGIFFLAGS, request_for(name))?;
    // SAFETY: every request starts as zeros, so each member of its union is initialised.
    Some(InterfaceFlags::from_bits_truncate(unsafe { answer.ifr_ifru.ifru_flags } as u16 as _))
}

fn ipv4_in(request: &libc::ifreq) -> IpAddr {
    // SAFETY: every request starts as zeros, so each member of its union is initialised.
    let [_, _, a, b, c, d, ..] = unsafe { request.ifr_ifru.ifru_addr }.sa_data.map(|byte| byte as u8);
    Ipv4Addr::new(a, b, c, d).into()
}

fn request_for(name: &str) -> libc::ifreq {
    // SAFETY: the structure is plain data.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as _;
    }
    request
}

fn ioctl(socket: &OwnedFd, operation: libc::c_ulong, mut request: libc::ifreq) -> Option<libc::ifreq> {
    // SAFETY: each of this module's operations reads and fills one `ifreq`.
    (unsafe { libc::ioctl(socket.as_raw_fd(), operation as _, &mut request) } == 0).then_some(request)
}

#[cfg(test)]
mod tests {
    #[test]
    fn both_ways_find_the_same_addresses() {
        let [usual, other] = [super::list(), super::list_without_netlink()].map(|list| {
            let mut list: Vec<_> = list
                .unwrap()
                .into_iter()
                .map(|found| (found.name, found.network, found.flags.bits() as u16))
                .collect();
            list.sort();
            list
        });
        assert_eq!(usual, other);
    }
}
