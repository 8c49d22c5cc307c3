//! Where to look for a peer, and what first contacts have shown of each host.
//!
//! UD gives no sign of a peer's death, so a silent peer is also probed by UDP, for the ICMP error. A firewall
//! could send the same error for a peer that lives, so only an address at which the host has answered counts.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::error::Fault;
use crate::settings::Paths;
use crate::transport::datagram::PreferredOpening;
use crate::transport::directory::Directory;
use crate::transport::frame::Peer;
use crate::transport::name::Name;
use crate::transport::verbs::{ListedRail, RailNumber, Search, UdRoute};

use super::{Address, Network};

/// A peer on verbs that has been silent for this long is probed by UDP too.
const UDP_PROBE_SILENCE: Duration = Duration::from_millis(500);
/// A new peer on verbs gets this many more hellos by UDP, a tick apart, while its host has answered none.
const GREETING_REPEATS: u8 = 5;
/// A first contact by verbs tries the other open rails after this long, and spares in the peer's subnet.
const WIDEN_AFTER: Duration = Duration::from_millis(150);
/// It tries all the spares once UDP has also shown that the peer is there, or without UDP after this long.
const THOROUGH_AFTER: Duration = Duration::from_millis(500);

/// What a host is known by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct HostKey {
    identity: u32,
    /// It tells apart cloned hosts, which have one identity.
    best_address: Option<IpAddr>,
}

pub(super) fn host_key(name: &Name) -> HostKey {
    HostKey { identity: name.host(), best_address: name.addresses().next().map(|address| address.ip()) }
}

/// What first contacts have shown of a host, for later ones with its other endpoints.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct KnownHost {
    /// It has answered a hello by UDP at this address.
    answered_at: Option<IpAddr>,
    /// A search has found it here, with some port.
    pub sighted_at: Option<SocketAddr>,
}

/// How first contacts have reached a remote port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    By(RailNumber),
    /// It has answered only by UDP.
    None,
}

impl Network {
    fn host(&self, name: &Name) -> KnownHost {
        self.hosts.get(&host_key(name)).copied().unwrap_or_default()
    }

    /// Returns where to look for `name` by UDP, best first.
    pub(super) fn sockets_of(&self, name: &Name) -> Vec<SocketAddr> {
        let Some(udp) =
            self.wires.udp.as_ref().filter(|_| (name.paths() & self.wires.name.paths()).contains(Paths::UDP))
        else {
            return Vec::new();
        };
        let mut sockets = self.wires.interfaces.candidates(name, name.shares_host_with(&self.wires.name));
        if let Some(mut sighted) = self.host(name).sighted_at {
            sighted.set_port(name.port());
            sockets.insert(0, sighted);
        }
        sockets.retain(|&socket| udp.can_reach(socket));
        sockets
    }

    /// Whether `name` offers addresses, and all are this host's own.
    pub(crate) fn has_addresses_of(&self, name: &Name) -> bool {
        name.addresses().next().is_some()
            && name.addresses().all(|address| self.wires.interfaces.is_own(address.ip()))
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
        let route =
            paths.contains(Paths::VERBS).then(|| self.first_route(name, !sockets.is_empty())).flatten();
        let candidates: Vec<Address> =
            route.map(Address::Ud).into_iter().chain(sockets.into_iter().map(Address::Udp)).collect();
        if candidates.is_empty() && !(name.omits_addresses() && paths.contains(Paths::UDP)) {
            let offered = name.queue().map(|queue| queue.to_string()).into_iter();
            let offered = offered.chain(name.addresses().map(|socket| socket.to_string()));
            let cause = format_args!(
                "offers no address that leads there from here: [{}]. Check that both have a \
                 network up, and FI_RSFAB_IFACE",
                offered.collect::<Vec<String>>().join(", ")
            );
            return directory.fail(peer, Fault::Unreachable, cause);
        }
        self.pace.last_traffic = self.now();
        self.engine.dial(&mut self.wires, self.pace.last_traffic, peer, candidates, directory);
        self.helper.wake_soon();
    }

    /// Returns the route by which first contact tries verbs first.
    fn first_route(&mut self, name: &Name, has_sockets: bool) -> Option<UdRoute> {
        let theirs = ListedRail::in_name(name)?;
        let reach = self.reach.get(&theirs.port_id()).copied();
        if has_sockets && reach == Some(Reach::None) {
            return None;
        }
        let verbs = self.wires.verbs.as_mut()?;
        if verbs.routes(&theirs).next().is_none() {
            verbs.open_spares(&theirs, Search::BySubnet);
        }
        let known = if let Some(Reach::By(rail)) = reach { verbs.route(rail, &theirs) } else { None };
        known.or_else(|| verbs.likeliest_route(&theirs))
    }

    /// Remembers which rail has reached a peer, if that was at the port in its name.
    pub(super) fn note_reached_by(&mut self, route: UdRoute, name: &Name) {
        let (Some(theirs), Some(verbs)) = (ListedRail::in_name(name), &mut self.wires.verbs) else { return };
        if route.rail > 0 && theirs.is_at(route.to) {
            verbs.note_needed(route.rail);
            self.reach.insert(theirs.port_id(), Reach::By(route.rail));
        } else {
            self.reach.remove(&theirs.port_id());
        }
    }

    /// Spares the other endpoints behind a peer's port the wait for verbs. Their sessions still move there if it works.
    pub(super) fn note_beyond_verbs(&mut self, name: &Name) {
        if let Some(theirs) = ListedRail::in_name(name) {
            self.reach.insert(theirs.port_id(), Reach::None);
        }
    }

    /// Has the first contacts that the first route does not answer try other rails.
    pub(super) fn widen_first_contacts(&mut self, directory: &Directory) {
        for opening in self.engine.preferred_openings().collect::<Vec<PreferredOpening>>() {
            let time = directory[opening.peer].contact_time;
            let is_thorough = opening.is_peer_awake || !opening.has_basic && time >= THOROUGH_AFTER;
            if time >= WIDEN_AFTER {
                self.widen(
                    opening.peer,
                    if is_thorough { Search::Everywhere } else { Search::BySubnet },
                    directory,
                );
            }
        }
    }

    fn widen(&mut self, peer: Peer, search: Search, directory: &Directory) {
        let now = self.now();
        let Some(verbs) = &mut self.wires.verbs else { return };
        let listed =
            self.routes.get(peer).into_iter().flatten().flat_map(|routes| routes.rails.iter().copied());
        for theirs in ListedRail::in_name(&directory[peer].name).into_iter().chain(listed) {
            verbs.open_spares(&theirs, search);
            self.engine.add_candidates(now, peer, verbs.routes(&theirs).map(Address::Ud));
        }
    }

    /// Notes that the host of `name` has answered a hello by UDP at this address.
    pub(super) fn note_answered_at(&mut self, name: &Name, socket: SocketAddr) {
        self.hosts.entry(host_key(name)).or_default().answered_at = Some(socket.ip());
    }

    /// Starts to look for a probe address for a new peer. One hello is not enough: it can be lost, and a peer whose own
    /// session is still opening leaves it unanswered.
    pub(super) fn greet_by_udp(&mut self, peer: Peer, directory: &Directory) {
        self.seek_probe_address(peer, directory);
        self.greetings.push((peer, GREETING_REPEATS));
    }

    pub(super) fn repeat_greetings(&mut self, directory: &Directory) {
        for (peer, left) in std::mem::take(&mut self.greetings) {
            if left > 0 && self.engine.health(peer).is_some() {
                self.seek_probe_address(peer, directory);
                self.greetings.push((peer, left - 1));
            }
        }
    }

    /// Says hello at all the peer's socket addresses, unless its host has answered at one already.
    fn seek_probe_address(&mut self, peer: Peer, directory: &Directory) {
        let name = &directory[peer].name;
        if self.host(name).answered_at.is_none() {
            for socket in self.sockets_of(name) {
                self.engine.repeat_hello(&mut self.wires, peer, Address::Udp(socket), 0, directory);
            }
        }
    }

    /// For a peer on verbs, returns a socket address where a closed port would mean its end.
    pub(super) fn probe_address(&self, peer: Peer, directory: &Directory) -> Option<SocketAddr> {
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
            self.engine.repeat_hello(&mut self.wires, peer, Address::Udp(socket), 0, directory);
        } else if directory[peer].path == Paths::VERBS {
            self.seek_probe_address(peer, directory);
        }
        Some(silence)
    }

    /// Takes ICMP's word that nothing listens at `socket`, where a datagram for `peer` was sent.
    pub(super) fn port_unreachable(&mut self, peer: Peer, socket: SocketAddr, directory: &Directory) {
        if self.probe_address(peer, directory) == Some(socket) {
            self.engine.session_refused(peer, Address::Udp(socket));
        } else {
            self.engine.port_unreachable(peer, Address::Udp(socket));
        }
    }
}
