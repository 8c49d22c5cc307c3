//! Finding a peer whose name had no room for the address that works, by asking every subnet that this host is in.
//!
//! Any host there hears the question, so it holds only the peer's fingerprint. The answer proves that its sender knows
//! the id, or a stranger could draw a hello to itself and so learn that.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use hashbrown::HashSet;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::settings::Paths;
use crate::sys::interfaces::{canonical, scope_of};
use crate::transport::datagram::packet::{self, Header, Kind, Packet};
use crate::transport::directory::Directory;
use crate::transport::fingerprint::Fingerprint;
use crate::transport::frame::Peer;
use crate::transport::name::Name;
use crate::transport::secret::{Claim, Medium, Proof, Secret};
use crate::transport::udp::octets;

use super::hosts::{HostKey, host_key};
use super::{Address, Network};

/// A peer is searched for once it has answered no hello for this long. That is repeated at every fifth tick, and after
/// the second time here only at every fiftieth.
const SEARCH_AFTER: Duration = Duration::from_millis(800);
const EAGER_UNTIL: Duration = Duration::from_secs(5);
/// One round asks for at most so many hosts.
const MOST_HOSTS: usize = 16;

/// The body of a sighting. A search has the same, with only the fingerprint, so that it draws no longer answer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Sighting {
    fingerprint: [u8; 8],
    address: [u8; 16],
    proof: Proof,
}

fn fingerprint(name: &Name) -> [u8; 8] {
    Fingerprint::of(name.id()).to_bytes()
}

/// Returns the key and the claim by which the owner of `name` vouches for an address, in the answer with this header.
fn vouching<'a>(name: &'a Name, header: &'a Header, address: &'a [u8]) -> (Secret, Claim<'a>) {
    let fresh = header.acknowledged.as_bytes();
    let claim = Claim {
        medium: Medium::Datagram,
        kind: header.kind_bits(),
        from: name,
        to: 0,
        fresh,
        detail: address,
    };
    (Secret::new(&name.id().to_le_bytes()), claim)
}

impl Network {
    pub(super) fn search_for_unanswered(&mut self, directory: &Directory) {
        let Some(udp) = self.wires.udp.as_mut().filter(|_| self.ticks.is_multiple_of(5)) else { return };
        let mut hosts = HashSet::<HostKey>::new();
        for peer in self.engine.unanswered_openings(directory) {
            let (name, time) = (&directory[peer].name, directory[peer].contact_time);
            if name.omits_addresses()
                && (name.paths() & self.wires.name.paths()).contains(Paths::UDP)
                && time >= SEARCH_AFTER
                && (time < EAGER_UNTIL || self.ticks.is_multiple_of(50))
                && hosts.len() < MOST_HOSTS
                && hosts.insert(host_key(name))
            {
                let header = Header { position: self.search_token, ..Header::new(Kind::Search, 0, 0) };
                let body = Sighting { fingerprint: fingerprint(name), ..Sighting::new_zeroed() };
                let search = Packet::new(header, body.as_bytes(), self.engine.config.checked);
                self.wires
                    .interfaces
                    .broadcast_addresses(name.port())
                    .for_each(|to| udp.broadcast(to, search));
            }
        }
    }

    /// Takes a datagram that holds a search or a sighting. Returns false if it is stray.
    pub(super) fn handle_search(&mut self, from: SocketAddr, bytes: &[u8], directory: &Directory) -> bool {
        let Ok(packet) = packet::decode(bytes) else { return false };
        let Ok(body) = Sighting::read_from_bytes(packet.body) else { return false };
        if packet.kind == Kind::Sighting {
            return packet.header.acknowledged == self.search_token
                && self.take_sighting(from, packet.header, body, directory);
        }
        let sought = directory.endpoints().find(|local| fingerprint(&local.name) == body.fingerprint);
        let Some((local, own)) = sought.zip(self.wires.interfaces.address_beside(from)) else { return false };
        let (header, address) = (packet.header.reply(Kind::Sighting), octets(own));
        let (key, claim) = vouching(&local.name, &header, &address);
        let sighting = Sighting { address, proof: key.prove(claim), ..body };
        self.engine.config.send(&mut self.wires, Address::Udp(from), header, sighting.as_bytes());
        true
    }

    fn take_sighting(
        &mut self,
        mut at: SocketAddr,
        header: &Header,
        sighting: Sighting,
        directory: &Directory,
    ) -> bool {
        let unanswered: Vec<Peer> = self.engine.unanswered_openings(directory).collect();
        let is_sighted = |name: &&Name| {
            let (key, claim) = vouching(name, header, &sighting.address);
            fingerprint(name) == sighting.fingerprint && key.accepts(claim, &sighting.proof)
        };
        let Some(host) = unanswered.iter().map(|&peer| &directory[peer].name).find(is_sighted).map(host_key)
        else {
            return false;
        };
        // Only the scope of a link-local address is taken from where the answer has come from.
        let address = Ipv6Addr::from(sighting.address).to_canonical();
        // Otherwise a stranger has passed the search on, and the peer has vouched for an address on another link.
        if address != at.ip() && scope_of(at) == 0
            || address.is_ipv4() != at.is_ipv4()
            || self.wires.interfaces.is_own(address)
        {
            return false;
        }
        at.set_ip(address);
        let mut at = canonical(Some(at));
        self.hosts.entry(host).or_default().sighted_at = Some(at);
        for peer in unanswered.into_iter().filter(|&peer| host_key(&directory[peer].name) == host) {
            at.set_port(directory[peer].name.port());
            self.engine.add_candidates(self.now(), peer, [Address::Udp(at)]);
        }
        true
    }
}
