//! Where to look for a peer, and what first contacts have shown of each host.
//!
//! UD gives no sign of a peer's death, so a silent peer is also knocked on by UDP, for the ICMP error. A firewall
//! could send the same error for a peer that lives; so only an address at which the host has answered counts.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::error::Fault;
use crate::settings::Paths;
use crate::transport::datagram::News;
use crate::transport::directory::Directory;
use crate::transport::frame::Peer;
use crate::transport::name::{EndpointId, Name};
use crate::warn_once;

use super::{Address, Network};

const KNOCK_SILENCE: Duration = Duration::from_millis(500);

/// A peer that has said hello while shared memory is still being tried.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub peer: Peer,
    /// `None` for a hello by verbs.
    pub address: Option<SocketAddr>,
}

/// The identity in a name, and the best address, which tells cloned hosts apart.
pub type HostKey = (u32, Option<IpAddr>);

fn host_key(name: &Name) -> HostKey {
    (name.host(), name.addresses().next().map(|address| address.ip()))
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Host {
    /// It has answered by UDP and not by UD, so its other endpoints are spared the wait.
    is_beyond_verbs: bool,
    answered_at: Option<IpAddr>,
}

impl Network {
    fn host(&self, name: &Name) -> Host {
        self.hosts.get(&host_key(name)).copied().unwrap_or_default()
    }

    /// Best first.
    fn sockets_of(&self, name: &Name) -> Vec<SocketAddr> {
        let Some(udp) =
            self.wires.udp.as_ref().filter(|_| (name.paths() & self.name().paths()).contains(Paths::UDP))
        else {
            return Vec::new();
        };
        let mut sockets = self.interfaces.candidates(name, name.shares_host_with(self.name()));
        sockets.retain(|&socket| udp.can_reach(socket));
        sockets
    }

    /// Whether `name` offers addresses, and all are this host's own.
    pub fn has_addresses_of(&self, name: &Name) -> bool {
        name.addresses().next().is_some()
            && name.addresses().all(|address| self.interfaces.is_own(address.ip()))
    }

    /// Tries `paths`. `answered` is a socket address at which the peer has just been heard.
    pub fn dial(
        &mut self,
        peer: Peer,
        answered: Option<SocketAddr>,
        paths: Paths,
        directory: &mut Directory,
    ) {
        let name = &directory[peer].name;
        let answered = answered.filter(|_| paths.contains(Paths::UDP));
        let sockets = answered.map_or_else(|| self.sockets_of(name), |address| vec![address]);
        let queue =
            self.wires.verbs.as_ref().and_then(|verbs| verbs.place.reach(name.queue()?, name.needs_gids()));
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
        self.watch.wake_soon();
    }

    #[cold]
    pub(super) fn take_news(&mut self, directory: &Directory) {
        for news in std::mem::take(&mut self.wires.news) {
            if let News::Called { peer, address } = news {
                let address = if let Address::Udp(socket) = address { Some(socket) } else { None };
                self.callers.push(Caller { peer, address });
                continue;
            }
            let Some(place) = self.wires.verbs.as_ref().map(|verbs| verbs.place.clone()) else { continue };
            let record = &directory[news.peer()];
            let host = self.hosts.entry(host_key(&record.name)).or_default();
            match news {
                News::Opened { peer, address: Address::Ud(_), their_mtu } => {
                    let ours = place.port.mtu;
                    if ours > their_mtu {
                        warn_once!(
                            "{record} has an RDMA MTU of {their_mtu} and {place} one of {ours}, so the smaller is used. \
                             Give all ports the same MTU"
                        );
                    }
                    self.seek_witness(peer, &record.name);
                }
                News::Opened { .. } if record.name.queue().is_none() => warn_once!(
                    "{record} does not offer verbs, so it is reached by UDP, which is slower. Check its host's RDMA \
                     device and its FI_RSFAB_PATHS"
                ),
                News::Opened { .. } => {
                    host.is_beyond_verbs = true;
                    warn_once!(
                        "verbs on {place} does not reach {record}, so UDP is used, which is slower. Check that both are \
                         on one fabric, and FI_RSFAB_DEVICE, FI_RSFAB_GID and FI_RSFAB_PKEY"
                    );
                }
                News::Answered { address: Address::Udp(socket), .. } => host.answered_at = Some(socket.ip()),
                News::Answered { .. } | News::Called { .. } => {}
            }
        }
    }

    fn seek_witness(&mut self, peer: Peer, name: &Name) {
        if self.host(name).answered_at.is_none() {
            self.sockets_of(name)
                .into_iter()
                .for_each(|socket| self.engine.knock(&mut self.wires, peer, Address::Udp(socket)));
        }
    }

    /// For a peer on verbs, a socket address where a refusal would mean its end.
    fn witness(&self, peer: Peer, directory: &Directory) -> Option<SocketAddr> {
        let name =
            Some(&directory[peer]).filter(|record| record.path == Paths::VERBS).map(|record| &record.name)?;
        let ip = self.host(name).answered_at?;
        self.sockets_of(name).into_iter().find(|socket| socket.ip() == ip)
    }

    /// As [`Engine::probe`](crate::transport::datagram::Engine::probe).
    pub fn probe(&mut self, peer: Peer, patience: Duration, directory: &Directory) -> Option<Duration> {
        let waited = self.queries.get(&peer).map(|query| query.waited);
        let silence = waited.or_else(|| self.engine.probe(self.now(), peer, patience))?;
        if let Some(socket) = (silence >= KNOCK_SILENCE).then(|| self.witness(peer, directory)).flatten() {
            self.engine.knock(&mut self.wires, peer, Address::Udp(socket));
        } else if directory[peer].path == Paths::VERBS {
            self.seek_witness(peer, &directory[peer].name);
        }
        Some(silence)
    }

    /// Nothing listens at `socket`, where a datagram for `id` was sent.
    pub(super) fn refused(&mut self, id: EndpointId, socket: SocketAddr, directory: &mut Directory) {
        match directory.find_id(id).filter(|&peer| self.witness(peer, directory) == Some(socket)) {
            Some(peer) => {
                directory.fail(peer, Fault::PeerDied, crate::transport::datagram::vanished_from(socket))
            }
            None => self.engine.refused(id, Address::Udp(socket), directory),
        }
    }
}
