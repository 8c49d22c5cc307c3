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

/// One number covers names, handshakes, rings, datagrams and frames.
pub const WIRE_VERSION: u8 = 2;
/// These bytes start every name, of any version. They are unlike any `sa_family`.
const MAGIC: [u8; 3] = *b"rsf";
/// The length of the part of a name that holds its addresses.
const TAIL_LEN: usize = 37;
/// In the usual layout the tail starts with the folded uid. Then comes a byte with the number of IPv4 addresses in its
/// low half and that of IPv6 addresses in its high half, and then the addresses in that order.
const COUNTS_AT: usize = 2;
const ADDRESSES_AT: usize = 3;
/// The counts have this bit if further addresses did not fit.
const OMITS: u8 = 1 << 7;
/// With verbs, the tail ends with a GID or its low half, a LID of two bytes and a queue pair's number of three.
const LID_AT: usize = TAIL_LEN - 5;
const QUEUE_NUMBER_AT: usize = LID_AT + 2;
const LONG_GID_AT: usize = LID_AT - 16;
const SHORT_GID_AT: usize = LID_AT - 8;

// These bits of the flags lie above the [`Paths`].
/// Only the low half of the GID is there, and [`expand_gid`] gives the rest.
const SHORT_GID: u8 = 1 << 3;
/// The tail holds one IPv6 address and a whole GID, which leave no room for the uid and the counts.
const COMPACT: u8 = 1 << 4;
/// The endpoint listens at the addresses in its name alone, and so not on loopback.
const ONLY_LISTED: u8 = 1 << 5;
/// Its RDMA port takes only packets that carry a GID.
const NEEDS_GIDS: u8 = 1 << 6;
/// The application knows the endpoint by its one address and port.
const BY_SOCKET: u8 = 1 << 7;

/// The host of an endpoint that could not find out its own. It may be any.
const UNKNOWN_HOST: u32 = 0;

/// An id is random, and never 0. Knowing it is what entitles a peer to talk to the endpoint, so only its
/// [`Fingerprint`] is ever shown.
pub type EndpointId = u64;
/// What the application knows a peer by: its id, or a hash of its socket address. It is never 0.
pub type PeerKey = u64;

/// A UD queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UdAddress {
    pub gid: Ipv6Addr,
    /// It is 0 on Ethernet.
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

/// The bytes that `fi_getname` gives, and from which a peer makes first contact.
///
/// The names of a transport's endpoints differ only in their ids. A transport builds the rest once: it starts with
/// [`Self::of_new_transport`], adds [`Self::with_queue`] and then [`Self::listening`] or [`Self::at`] as it opens its
/// paths, and gives each endpoint a copy by [`Self::with_id`].
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Name {
    magic: [u8; 3],
    version: u8,
    /// It is 0 in a bare socket address, whose endpoint has yet to be asked.
    id: U64,
    host: U32,
    port: U16,
    flags: u8,
    /// The bytes that no address takes are random, which tells apart transports that have no address.
    tail: [u8; TAIL_LEN],
}

const _: () = assert!(size_of::<Name>() == Name::LEN && LONG_GID_AT == size_of::<Ipv6Addr>());

impl Name {
    /// This is the most that NCCL's plugin and NIXL allow.
    pub const LEN: usize = 56;

    /// Returns a name without host or addresses.
    pub fn new(id: EndpointId, paths: Paths) -> Self {
        Self { magic: MAGIC, version: WIRE_VERSION, id: id.into(), flags: paths.bits(), ..Self::new_zeroed() }
    }

    /// Starts the name of a transport in this process. It has no id and no addresses yet.
    pub fn of_new_transport(paths: Paths) -> Result<Self> {
        let mut name = Self::new(0, paths);
        name.host = host_identity().unwrap_or(UNKNOWN_HOST).into();
        let uid = rustix::process::getuid().as_raw();
        name.tail[..COUNTS_AT].copy_from_slice(&((uid ^ uid >> 16) as u16).to_le_bytes());
        let seed = crate::sys::process::random_word().doing("draw a name")?;
        fastrand::Rng::with_seed(seed).fill(&mut name.tail[ADDRESSES_AT..]);
        Ok(name)
    }

    /// Returns the name of the endpoint on the same transport that has this id.
    pub fn with_id(self, id: EndpointId) -> Self {
        Self { id: id.into(), ..self }
    }

    /// Returns a digest that the endpoints of one transport share, and that no other live transport on its host has:
    /// the two differ in their random bytes, or else in an address that only one can hold. It gives no id away.
    pub fn transport_digest(&self) -> u128 {
        let digest = Sha256::new_with_prefix("rsfab transport")
            .chain_update(self.host.as_bytes())
            .chain_update(self.port.as_bytes())
            .chain_update(self.tail)
            .finalize();
        u128::from_le_bytes(std::array::from_fn(|index| digest[index]))
    }

    /// Takes back the offer of paths that could not be opened.
    pub fn without(self, paths: Paths) -> Self {
        Self { flags: self.flags & !paths.bits(), ..self }
    }

    /// Offers verbs. That leaves less room for IP addresses, so it comes before [`Self::listening`].
    pub fn with_queue(mut self, address: UdAddress) -> Self {
        self.flags |= Paths::VERBS.bits();
        if expand_gid(address.gid.to_bits() as u64) == address.gid {
            self.flags |= SHORT_GID;
        }
        let gid_at = self.gid_at();
        self.tail[gid_at..LID_AT].copy_from_slice(&address.gid.octets()[gid_at - LONG_GID_AT..]);
        self.tail[LID_AT..QUEUE_NUMBER_AT].copy_from_slice(&address.lid.to_le_bytes());
        self.tail[QUEUE_NUMBER_AT..].copy_from_slice(&address.queue.to_le_bytes()[..3]);
        self
    }

    fn gid_at(&self) -> usize {
        if self.flags & SHORT_GID != 0 { SHORT_GID_AT } else { LONG_GID_AT }
    }

    /// Says that the queue pair takes only packets that carry a GID.
    pub fn needing_gids(self) -> Self {
        Self { flags: self.flags | NEEDS_GIDS, ..self }
    }

    pub fn needs_gids(&self) -> bool {
        self.flags & NEEDS_GIDS != 0
    }

    pub fn queue(&self) -> Option<UdAddress> {
        if !self.paths().contains(Paths::VERBS) {
            return None;
        }
        let gid = match self.gid_at() {
            SHORT_GID_AT => expand_gid(u64::from_be_bytes(*self.tail[SHORT_GID_AT..].first_chunk()?)),
            _ => Ipv6Addr::from(*self.tail[LONG_GID_AT..].first_chunk::<16>()?),
        };
        let lid = u16::from_le_bytes(*self.tail[LID_AT..].first_chunk()?);
        let [low, middle, high] = *self.tail[QUEUE_NUMBER_AT..].first_chunk()?;
        Some(UdAddress { gid, lid, queue: u32::from_le_bytes([low, middle, high, 0]) })
    }

    /// Takes as many of `addresses`, which come best first, as fit. The first always does.
    pub fn listening(mut self, port: u16, addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        self.port = port.into();
        let mut addresses = addresses.into_iter().peekable();
        let end = if self.paths().contains(Paths::VERBS) { self.gid_at() } else { TAIL_LEN };
        let room = end - ADDRESSES_AT;
        if room < 16
            && let Some(IpAddr::V6(best)) = addresses.peek()
        {
            self.tail[..end].copy_from_slice(&best.octets());
            return Self { flags: self.flags | COMPACT, ..self };
        }
        let mut v4 = Vec::new();
        let mut v6 = Vec::new();
        let mut omits = 0;
        for address in addresses {
            let left = room - v4.len() - v6.len();
            match address {
                IpAddr::V4(address) if left >= 4 => v4.extend(address.octets()),
                IpAddr::V6(address) if left >= 16 => v6.extend(address.octets()),
                _ => omits = OMITS,
            }
        }
        self.tail[COUNTS_AT] = (v4.len() / 4) as u8 | ((v6.len() / 16) as u8) << 4 | omits;
        let bytes = [v4, v6].concat();
        self.tail[ADDRESSES_AT..][..bytes.len()].copy_from_slice(&bytes);
        self
    }

    /// Says that the endpoint listens nowhere but at the addresses in its name.
    pub fn confined(self) -> Self {
        Self { flags: self.flags | ONLY_LISTED, ..self }
    }

    pub fn listens_everywhere(&self) -> bool {
        self.flags & (ONLY_LISTED | BY_SOCKET) == 0
    }

    /// Says that the application knows the endpoint by `address`.
    pub fn at(self, address: SocketAddr) -> Self {
        let name = self.listening(address.port(), [address.ip().to_canonical()]);
        Self { flags: name.flags | BY_SOCKET, ..name }
    }

    /// Returns a name for whichever endpoint is at `address`.
    pub fn of_socket(address: SocketAddr) -> Self {
        Self::new(0, Paths::empty()).at(address)
    }

    /// Reads an endpoint's name. One of another wire version is refused as such, whatever its length.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if let Some(version) = Self::version_of(bytes)
            && version != WIRE_VERSION
        {
            return Err(Error::Invalid(format!("the peer {}", speaks_other_version(version))));
        }
        Self::restore(bytes).filter(|name| name.id != 0).ok_or_else(|| {
            Error::Invalid(format!(
                "the address starting {:02x?} is not an rsfab name; check that every process has FI_PROVIDER=rsfab",
                &bytes[..bytes.len().min(MAGIC.len() + 1)]
            ))
        })
    }

    /// Returns the wire version of the name that `bytes` start with, whatever its length.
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

    /// Returns the key, unless it has to be computed from a socket address.
    #[inline(always)]
    pub fn plain_key(&self) -> Option<PeerKey> {
        (self.flags & BY_SOCKET == 0).then(|| self.id())
    }

    /// Every build must get the same key, since collectives put it on the wire.
    #[inline(never)]
    fn socket_key(&self) -> PeerKey {
        let hasher = SipHasher13::new_with_keys(self.port().into(), 0);
        let hash = match self.addresses().next().map(|address| address.ip()) {
            Some(IpAddr::V4(address)) => hasher.hash(&address.octets()),
            Some(IpAddr::V6(address)) => hasher.hash(&address.octets()),
            None => hasher.hash(&[]),
        };
        hash.max(1)
    }

    pub fn paths(&self) -> Paths {
        Paths::from_bits_truncate(self.flags)
    }

    pub fn port(&self) -> u16 {
        self.port.get()
    }

    /// Lists the IPv4 addresses and then the IPv6 ones, each best first.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let is_compact = self.flags & COMPACT != 0;
        let counts = if is_compact { 1 << 4 } else { self.tail[COUNTS_AT] & !OMITS };
        let bytes = if is_compact { &self.tail[..] } else { &self.tail[ADDRESSES_AT..] };
        // The counts come from a peer, and may promise more than there is.
        let (v4, rest) = bytes.split_at((4 * usize::from(counts & 0xf)).min(bytes.len()));
        let v4 = v4.as_chunks::<4>().0.iter().map(|octets| IpAddr::from(*octets));
        let v6 = rest.as_chunks::<16>().0.iter().map(|octets| IpAddr::from(*octets));
        v4.chain(v6.take(usize::from(counts >> 4))).map(|ip| SocketAddr::new(ip, self.port()))
    }

    /// Whether the endpoint may listen at further addresses, for which the name had no room.
    pub fn omits_addresses(&self) -> bool {
        self.listens_everywhere() && (self.flags & COMPACT != 0 || self.tail[COUNTS_AT] & OMITS != 0)
    }

    pub fn has_several_addresses(&self) -> bool {
        self.omits_addresses() || self.addresses().nth(1).is_some()
    }

    /// Returns the socket address that the application knows this endpoint by, if it does.
    pub fn socket(&self) -> Option<SocketAddr> {
        self.addresses().next().filter(|_| self.flags & BY_SOCKET != 0)
    }

    /// Returns the socket address, if that is all that is known of the endpoint.
    pub fn bare_socket(&self) -> Option<SocketAddr> {
        self.socket().filter(|_| self.id == 0)
    }

    pub fn host(&self) -> u32 {
        self.host.get()
    }

    /// Returns the folded uid, if the name has room for it.
    fn user(&self) -> Option<&[u8]> {
        (self.flags & COMPACT == 0).then(|| &self.tail[..COUNTS_AT])
    }

    /// The answer is only a hint: cloned machines have one identity, and some processes cannot read theirs.
    pub fn shares_host_with(&self, other: &Self) -> bool {
        self.host == other.host || self.host == UNKNOWN_HOST || other.host == UNKNOWN_HOST
    }

    /// Whether shared memory is worth a try. The kernel has the last word on the user, since in user namespaces
    /// different users can have one uid.
    pub fn is_neighbour_of(&self, other: &Self) -> bool {
        let may_share_user = self.user().zip(other.user()).is_none_or(|(ours, theirs)| ours == theirs);
        self.shares_host_with(other) && may_share_user
    }

    /// Returns what to try first: shared memory alone, or the network paths, or none.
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

/// Completes the two usual kinds of GID from their low half: an IPv4 address, as RoCE has, and one with the link-local
/// prefix, which is InfiniBand's default.
fn expand_gid(low: u64) -> Ipv6Addr {
    let is_ipv4 = low >> 32 == 0xffff;
    let prefix: u128 = if is_ipv4 { 0 } else { 0xfe80 << 112 };
    Ipv6Addr::from_bits(prefix | u128::from(low))
}

/// The text continues a sentence that starts with the peer.
pub(crate) fn speaks_other_version(version: u8) -> String {
    format!(
        "speaks rsfab wire version {version} and this build {WIRE_VERSION}; run the same rsfab release on every host"
    )
}

/// The result is the same wherever abstract sockets reach: in one boot of one machine, and one network namespace.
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

    /// A GID with no zeros to spare, as on a routed InfiniBand fabric.
    const QUEUE: UdAddress =
        UdAddress { gid: Ipv6Addr::new(0xfec0, 1, 2, 3, 4, 5, 6, 7), lid: 0xabcd, queue: 0x12_3456 };

    /// Returns which of the addresses in `offered` a peer finds in the name.
    fn addresses_kept(transport: Name, offered: &str) -> String {
        let name = transport.listening(7000, offered.split(' ').map(|ip| ip.parse().unwrap())).with_id(5);
        let parsed = Name::parse(name.bytes()).unwrap();
        assert_eq!(parsed.queue(), transport.queue());
        assert!(parsed.is_neighbour_of(&transport) && parsed.addresses().all(|at| at.port() == 7000));
        parsed.addresses().map(|at| at.ip().to_string()).collect::<Vec<String>>().join(" ")
    }

    #[test]
    fn the_best_address_fits_beside_any_queue_pair() {
        let verbs = Name::of_new_transport(Paths::UDP).unwrap().with_queue(QUEUE);
        assert_eq!(verbs.queue(), Some(QUEUE));
        assert_eq!(addresses_kept(verbs, "2001:db8::1 2001:db8::2 10.0.0.1"), "2001:db8::1");
        assert_eq!(
            addresses_kept(verbs, "10.0.0.1 2001:db8::1 10.0.0.2 10.0.0.3 10.0.0.4"),
            "10.0.0.1 10.0.0.2 10.0.0.3"
        );
        let address = "[2001:db8::1]:7000".parse().unwrap();
        assert_eq!(verbs.at(address).socket(), Some(address));
        assert_eq!(verbs.at(address).key(), Name::of_socket(address).key());
    }

    #[test]
    fn a_usual_gid_leaves_room_for_more() {
        for gid in ["fe80::1122:3344:5566:7788", "::ffff:10.1.2.3"] {
            let queue = UdAddress { gid: gid.parse().unwrap(), ..QUEUE };
            let verbs = Name::of_new_transport(Paths::UDP).unwrap().with_queue(queue);
            assert_eq!(verbs.queue(), Some(queue));
            assert_eq!(addresses_kept(verbs, "10.0.0.1 2001:db8::1 10.0.0.2"), "10.0.0.1 2001:db8::1");
        }
    }

    #[test]
    fn without_verbs_two_ipv6_addresses_fit() {
        let udp = Name::of_new_transport(Paths::UDP).unwrap();
        assert_eq!(addresses_kept(udp, "2001:db8::1 2001:db8::2 10.0.0.1"), "2001:db8::1 2001:db8::2");
        assert_eq!(addresses_kept(udp, "2001:db8::1 10.0.0.1 2001:db8::2"), "10.0.0.1 2001:db8::1");
    }

    #[test]
    fn a_longer_name_of_version_one_is_refused_for_its_version() {
        let mut old = [7; 64];
        old[..4].copy_from_slice(b"rsf\x01");
        for bytes in [&old[..], &old[..Name::LEN]] {
            let error = Name::parse(bytes).unwrap_err().to_string();
            assert!(error.contains("speaks rsfab wire version 1 and this build 2"), "{error}");
        }
    }
}
