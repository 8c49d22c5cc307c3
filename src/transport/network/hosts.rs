//! Where to look for a peer, and what first contacts have shown of each host.
//!
//! UD gives no sign of a peer's death, so a silent peer is also probed by UDP, for the ICMP error. A firewall
//! could send the same error for a peer that lives, so only an address at which the host has answered counts.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::error::Fault;
use crate::settings::Paths;
use crate::transport::datagram::{Event, vanished_from};
use crate::transport::directory::Directory;
use crate::transport::frame::Peer;
use crate::transport::name::Name;
use crate::warn_once;

use super::{Address, Network};

/// A peer on verbs that has been silent for this long is probed by UDP too.
const UDP_PROBE_SILENCE: Duration = Duration::from_millis(500);

/// A peer that has said hello while shared memory is still being tried.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub peer: Peer,
    /// It is `None` for a hello by verbs.
    pub address: Option<SocketAddr>,
}

/// What a host is known by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct HostKey {
    identity: u32,
    /// It tells apart cloned hosts, which have one identity.
    best_address: Option<IpAddr>,
}

fn host_key(name: &Name) -> HostKey {
    HostKey { identity: name.host(), best_address: name.addresses().next().map(|address| address.ip()) }
}

/// What first contacts have shown of a host, for later ones with its other endpoints.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct KnownHost {
    /// It has answered by UDP and not by UD, so its other endpoints are spared the wait.
    is_beyond_verbs: bool,
    /// It has answered a hello by UDP at this address.
    answered_at: Option<IpAddr>,
}

impl Network {
    fn host(&self, name: &Name) -> KnownHost {
        self.hosts.get(&host_key(name)).copied().unwrap_or_default()
    }

    /// Returns where to look for `name` by UDP, best first.
    fn sockets_of(&self, name: &Name) -> Vec<SocketAddr> {
        let Some(udp) =
            self.wires.udp.as_ref().filter(|_| (name.paths() & self.name.paths()).contains(Paths::UDP))
        else {
            return Vec::new();
        };
        let mut sockets = self.interfaces.candidates(name, name.shares_host_with(&self.name));
        sockets.retain(|&socket| udp.can_reach(socket));
        sockets
    }

    /// Whether `name` offers addresses, and all are this host's own.
    pub(crate) fn has_addresses_of(&self, name: &Name) -> bool {
        name.addresses().next().is_some()
            && name.addresses().all(|address| self.interfaces.is_own(address.ip()))
    }

    /// Begins first contact on `paths`. `answered` is a socket address at which the peer has just been heard.
    pub(crate) fn dial(
        &mut self,
        peer: Peer,
        answered: Option<SocketAddr>,
        paths: Paths,
        directory: &mut Directory,
    ) {
        let name = &directory[peer].name;
        let answered = answered.filter(|_| paths.contains(Paths::UDP));
        let sockets = answered.map_or_else(|| self.sockets_of(name), |address| vec![address]);
        let queue = self.wires.verbs.as_ref().and_then(|verbs| verbs.rail.address_of(name));
        let queue = queue.filter(|_| paths.contains(Paths::VERBS));
        let queue = queue.filter(|_| sockets.is_empty() || !self.host(name).is_beyond_verbs);
        let candidates: Vec<Address> =
            queue.map(Address::Ud).into_iter().chain(sockets.into_iter().map(Address::Udp)).collect();
        if candidates.is_empty() {
            let offered = name.queue().map(Address::Ud).into_iter().chain(name.addresses().map(Address::Udp));
            let cause = format_args!(
                "offers no address that leads there from here: [{}]. Check that both have a \
                 network up, and FI_RSFAB_IFACE",
                offered.map(|address| address.to_string()).collect::<Vec<String>>().join(", ")
            );
            return directory.fail(peer, Fault::Unreachable, cause);
        }
        self.pace.last_traffic = self.now();
        self.engine.dial(&mut self.wires, self.pace.last_traffic, peer, candidates, directory);
        self.helper.wake_soon();
    }

    #[cold]
    pub(super) fn handle_events(&mut self, directory: &Directory) {
        for event in std::mem::take(&mut self.wires.events) {
            if let Event::Called { peer, address } = event {
                let address = if let Address::Udp(socket) = address { Some(socket) } else { None };
                self.callers.push(Caller { peer, address });
                continue;
            }
            let Some(rail) = self.wires.verbs.as_ref().map(|verbs| verbs.rail.clone()) else { continue };
            let record = &directory[event.peer()];
            let host = self.hosts.entry(host_key(&record.name)).or_default();
            match event {
                Event::Opened { peer, address: Address::Ud(_), their_mtu } => {
                    let ours = rail.port.mtu;
                    if ours > their_mtu {
                        warn_once!(
                            "{record} has an RDMA MTU of {their_mtu} and {rail} one of {ours}, so the smaller is used. \
                             Give all ports the same MTU"
                        );
                    }
                    self.seek_probe_address(peer, directory);
                }
                Event::Opened { .. } if record.name.queue().is_none() => warn_once!(
                    "{record} does not offer verbs, so it is reached by UDP, which is slower. Check its host's RDMA \
                     device and its FI_RSFAB_PATHS"
                ),
                Event::Opened { .. } => {
                    host.is_beyond_verbs = true;
                    warn_once!(
                        "verbs on {rail} does not reach {record}, so UDP is used, which is slower. Check that both are \
                         on one fabric, and FI_RSFAB_DEVICE, FI_RSFAB_GID and FI_RSFAB_PKEY"
                    );
                }
                Event::Answered { address: Address::Udp(socket), .. } => host.answered_at = Some(socket.ip()),
                Event::Answered { .. } | Event::Called { .. } => {}
            }
        }
    }

    /// Says hello at all the peer's socket addresses, unless its host has answered at one already.
    fn seek_probe_address(&mut self, peer: Peer, directory: &Directory) {
        let name = &directory[peer].name;
        if self.host(name).answered_at.is_none() {
            for socket in self.sockets_of(name) {
                self.engine.repeat_hello(&mut self.wires, peer, Address::Udp(socket), directory);
            }
        }
    }

    /// For a peer on verbs, returns a socket address where a closed port would mean its end.
    fn probe_address(&self, peer: Peer, directory: &Directory) -> Option<SocketAddr> {
        let record = &directory[peer];
        if record.path != Paths::VERBS {
            return None;
        }
        let ip = self.host(&record.name).answered_at?;
        self.sockets_of(&record.name).into_iter().find(|socket| socket.ip() == ip)
    }

    /// Probes as [`DatagramEngine::probe`](crate::transport::datagram::DatagramEngine::probe) does, and by UDP too where that helps.
    pub(crate) fn probe(
        &mut self,
        peer: Peer,
        patience: Duration,
        directory: &Directory,
    ) -> Option<Duration> {
        let silence = self.engine.probe(self.now(), peer, patience)?;
        if silence >= UDP_PROBE_SILENCE
            && let Some(socket) = self.probe_address(peer, directory)
        {
            self.engine.repeat_hello(&mut self.wires, peer, Address::Udp(socket), directory);
        } else if directory[peer].path == Paths::VERBS {
            self.seek_probe_address(peer, directory);
        }
        Some(silence)
    }

    /// Notes that nothing listens at `socket`, where a datagram for `peer` was sent.
    pub(super) fn port_unreachable(&mut self, peer: Peer, socket: SocketAddr, directory: &mut Directory) {
        if self.probe_address(peer, directory) == Some(socket) {
            directory.fail(peer, Fault::PeerDied, vanished_from(socket));
        } else {
            self.engine.port_unreachable(peer, Address::Udp(socket), directory);
        }
    }
}
