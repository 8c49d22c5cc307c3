//! An endpoint's name: what peers need to reach it. `docs/protocol.md` draws the layout.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use sha2::{Digest, Sha256};
use siphasher::sip::SipHasher13;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::error::{Doing, Error, Result};
use crate::settings::Paths;

use super::fingerprint::Fingerprint;

/// Covers names, handshakes, rings, datagrams and frames.
pub const WIRE_VERSION: u8 = 2;
/// Unlike any `sa_family`.
const MAGIC: [u8; 3] = *b"rsf";
const ADDRESS_BYTES: usize = 42;
/// A GID, a LID and a queue pair's number, at the end of the addresses.
const QUEUE_BYTES: usize = 16 + 2 + 3;
/// In `flags`, beside the [`Paths`]: the application knows the endpoint by its one address and port.
const BY_SOCKET: u8 = 1 << 7;
/// Its port takes only packets that carry a GID.
const NEEDS_GIDS: u8 = 1 << 6;
/// It listens at the addresses in its name alone, and so not on loopback.
const ONLY_LISTED: u8 = 1 << 5;
/// The host of an endpoint that could not find out its own. It may be any.
const UNKNOWN_HOST: u32 = 0;

/// Random, and never 0. Knowing it is what entitles a peer to talk to the endpoint, so only its
/// [`Fingerprint`] is ever shown.
pub type EndpointId = u64;
/// What the application knows a peer by: its id, or a hash of its socket address. Never 0.
pub type PeerKey = u64;

/// A UD queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdAddress {
    pub gid: Ipv6Addr,
    /// 0 on Ethernet.
    pub lid: u16,
    pub queue: u32,
}

impl fmt::Display for UdAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.lid {
            0 => write!(f, "queue pair {} at GID {}", self.queue, self.gid.to_canonical()),
            lid => write!(f, "queue pair {} at LID {lid}", self.queue),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Name {
    magic: [u8; 3],
    version: u8,
    /// 0 in a bare socket address, whose endpoint has yet to be asked.
    id: U64,
    host: U32,
    user: U16,
    port: U16,
    flags: u8,
    /// Of IPv4 addresses in the low half, and of the IPv6 ones that follow them in the high.
    counts: u8,
    addresses: [u8; ADDRESS_BYTES],
}

static_assertions::const_assert_eq!(size_of::<Name>(), Name::LEN);

impl Name {
    /// The most that MPICH allows.
    pub const LEN: usize = 64;

    pub fn new(id: EndpointId, paths: Paths) -> Self {
        Self { magic: MAGIC, version: WIRE_VERSION, id: id.into(), flags: paths.bits(), ..Self::new_zeroed() }
    }

    /// For a new endpoint of this process.
    pub fn generate(paths: Paths) -> Result<Self> {
        let id = crate::sys::process::random_word().doing("draw an endpoint id")?;
        let uid = rustix::process::getuid().as_raw();
        let (host, user) =
            (host_identity().unwrap_or(UNKNOWN_HOST).into(), ((uid ^ uid >> 16) as u16).into());
        Ok(Self { host, user, ..Self::new(id.max(1), paths) })
    }

    /// Takes back the offer of paths that could not be opened.
    pub fn without(self, paths: Paths) -> Self {
        Self { flags: self.flags & !paths.bits(), ..self }
    }

    /// Offers verbs. It leaves less room for IP addresses, so it comes before [`Self::listening`].
    pub fn with_queue(mut self, UdAddress { gid, lid, queue }: UdAddress, needs_gids: bool) -> Self {
        let bytes = [&gid.octets()[..], &lid.to_le_bytes(), &queue.to_le_bytes()[..3]].concat();
        self.addresses[ADDRESS_BYTES - QUEUE_BYTES..].copy_from_slice(&bytes);
        Self { flags: self.flags | Paths::VERBS.bits() | if needs_gids { NEEDS_GIDS } else { 0 }, ..self }
    }

    pub fn needs_gids(&self) -> bool {
        self.flags & NEEDS_GIDS != 0
    }

    pub fn queue(&self) -> Option<UdAddress> {
        let [gid @ .., a, b, c, d, e] = *self.addresses.last_chunk::<QUEUE_BYTES>()?;
        let (lid, queue) = (u16::from_le_bytes([a, b]), u32::from_le_bytes([c, d, e, 0]));
        self.paths().contains(Paths::VERBS).then_some(UdAddress { gid: gid.into(), lid, queue })
    }

    /// Takes as many of `addresses`, which come best first, as fit.
    pub fn listening(mut self, port: u16, addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        let room = ADDRESS_BYTES - self.queue().map_or(0, |_| QUEUE_BYTES);
        for address in addresses {
            match (address, room - v4.len() - v6.len()) {
                (IpAddr::V4(address), 4..) => v4.extend(address.octets()),
                (IpAddr::V6(address), 16..) => v6.extend(address.octets()),
                _ => {}
            }
        }
        (self.port, self.counts) = (port.into(), (v4.len() / 4) as u8 | ((v6.len() / 16) as u8) << 4);
        self.addresses[..v4.len() + v6.len()].copy_from_slice(&[v4, v6].concat());
        self
    }

    /// Says that the endpoint listens nowhere but at the addresses in its name.
    pub fn confined(self) -> Self {
        Self { flags: self.flags | ONLY_LISTED, ..self }
    }

    pub fn listens_everywhere(&self) -> bool {
        self.flags & (ONLY_LISTED | BY_SOCKET) == 0
    }

    /// This endpoint, known to the application by `address`.
    pub fn at(self, address: SocketAddr) -> Self {
        Self {
            flags: self.flags | BY_SOCKET,
            ..self.listening(address.port(), [address.ip().to_canonical()])
        }
    }

    /// Whichever endpoint is at `address`.
    pub fn of_socket(address: SocketAddr) -> Self {
        Self::new(0, Paths::empty()).at(address)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let name = Self::read_from_bytes(bytes).ok().filter(|name| name.magic == MAGIC && name.id != 0);
        match name {
            Some(name) if name.version == WIRE_VERSION => Ok(name),
            Some(name) => Err(Error::Invalid(format!("the peer {}", speaks_other_version(name.version)))),
            None => Err(Error::Invalid(format!(
                "the address starting {:02x?} is not an rsfab name; check that every process has FI_PROVIDER=rsfab",
                &bytes[..bytes.len().min(MAGIC.len() + 1)]
            ))),
        }
    }

    /// The wire version of the name that `bytes` start with, whatever its length.
    pub fn version_of(bytes: &[u8]) -> Option<u8> {
        bytes.strip_prefix(&MAGIC)?.first().copied()
    }

    /// Takes back any name's [`Self::bytes`], a bare socket address's too.
    pub fn restore(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes).ok().filter(|name| name.magic == MAGIC && name.version == WIRE_VERSION)
    }

    pub fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }

    #[inline(always)]
    pub fn id(&self) -> EndpointId {
        self.id.get()
    }

    #[inline(always)]
    pub fn key(&self) -> PeerKey {
        self.plain_key().unwrap_or_else(|| self.socket_key())
    }

    /// The key, unless it has to be computed from a socket address.
    #[inline(always)]
    pub fn plain_key(&self) -> Option<PeerKey> {
        (self.flags & BY_SOCKET == 0).then(|| self.id())
    }

    /// Every build must get the same, since collectives put it on the wire.
    #[inline(never)]
    fn socket_key(&self) -> PeerKey {
        let len = if self.counts & 0xf != 0 { 4 } else { 16 };
        SipHasher13::new_with_keys(self.port().into(), 0).hash(&self.addresses[..len]).max(1)
    }

    pub fn paths(&self) -> Paths {
        Paths::from_bits_truncate(self.flags)
    }

    pub fn port(&self) -> u16 {
        self.port.get()
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let (v4, rest) = self.addresses.split_at((4 * usize::from(self.counts & 0xf)).min(ADDRESS_BYTES));
        let v6 = rest
            .as_chunks::<16>()
            .0
            .iter()
            .take(usize::from(self.counts >> 4))
            .map(|octets| IpAddr::from(*octets));
        v4.as_chunks::<4>()
            .0
            .iter()
            .map(|octets| IpAddr::from(*octets))
            .chain(v6)
            .map(|ip| (ip, self.port()).into())
    }

    /// The socket address that the application knows this endpoint by, if it does.
    pub fn socket(&self) -> Option<SocketAddr> {
        self.addresses().next().filter(|_| self.flags & BY_SOCKET != 0)
    }

    pub fn host(&self) -> u32 {
        self.host.get()
    }

    /// Only a hint: cloned machines have one identity, and some processes cannot read theirs.
    pub fn shares_host_with(&self, other: &Self) -> bool {
        self.host == other.host || self.host == UNKNOWN_HOST || other.host == UNKNOWN_HOST
    }

    /// Whether shared memory is worth a try. In user namespaces, different users can have one uid.
    pub fn is_neighbour_of(&self, other: &Self) -> bool {
        self.shares_host_with(other) && self.user == other.user
    }

    /// What to try first: shared memory alone, or the network paths, or none.
    pub fn paths_to(&self, other: &Self) -> Paths {
        let shared = self.paths() & other.paths();
        if self.id == other.id || self.is_neighbour_of(other) && shared.contains(Paths::SHM) {
            return Paths::SHM;
        }
        self.network_paths_to(other)
    }

    pub fn network_paths_to(&self, other: &Self) -> Paths {
        self.paths() & other.paths() & Paths::NETWORK
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.socket() {
            Some(address @ SocketAddr::V4(_)) => write!(f, "fi_sockaddr_in://{address}"),
            Some(address) => write!(f, "fi_sockaddr_in6://{address}"),
            None => {
                write!(f, "rsfab://{}@{:08x}", Fingerprint::of(self.id()), self.host.get())?;
                self.addresses().take(1).try_for_each(|address| write!(f, "/{address}"))
            }
        }
    }
}

/// Continues a sentence that starts with the peer.
pub fn speaks_other_version(version: u8) -> String {
    format!(
        "speaks rsfab wire version {version} and this build {WIRE_VERSION}; run the same rsfab release on every host"
    )
}

/// Equal where abstract sockets reach: one boot of one machine, one network namespace.
fn host_identity() -> Option<u32> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").ok().filter(|boot| !boot.is_empty())?;
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").ok()?.ino();
    let digest = Sha256::new().chain_update(boot).chain_update(namespace.to_le_bytes()).finalize();
    Some(u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are those of OpenSSL's SipHash with one and three rounds.
    #[test]
    fn the_key_of_a_socket_address_is_the_same_in_every_build() {
        let key = |text: &str| Name::of_socket(text.parse().unwrap()).key();
        assert_eq!(key("192.0.2.1:7000"), 0xf98c_b736_9f6e_af34);
        assert_eq!(key("[::ffff:192.0.2.1]:7000"), 0xf98c_b736_9f6e_af34);
        assert_eq!(key("[2001:db8::1]:7000"), 0x15e5_798b_c263_a9c9);
    }
}
