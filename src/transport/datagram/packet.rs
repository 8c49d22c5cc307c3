//! The datagrams' format, as `docs/protocol.md` draws it.

use std::mem::offset_of;
use std::ops::Range;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::transport::directory::Process;
use crate::transport::name::{EndpointId, Name, WIRE_VERSION};
use crate::transport::secret::Proof;

use super::{MICROSECOND, Time};

pub const HEADER_LEN: usize = size_of::<Header>();
/// Every wire version keeps this much of the header in a query and in an empty identity, so that a client can say why a
/// server will not have it.
const STABLE_HEADER_LEN: usize = offset_of!(Header, held);
const CHECKSUM_LEN: usize = 4;
/// A datagram of this size crosses every IPv6 link, and any IPv4 link that a cluster has.
pub const SAFE_MTU: usize = 1232;
pub(crate) const MAX_RANGES: usize = 64;
pub(crate) const WINDOW_UNIT: usize = 256;

const KIND: u8 = 0xf;
/// The sender wants an acknowledgement at once.
pub(crate) const URGENT: u8 = 1 << 4;
/// A CRC-32C of the header and body lies between them.
const CHECKED: u8 = 1 << 5;
/// An `Ack` had no room for all its ranges, so it says nothing of what lies beyond the last.
pub(crate) const PARTIAL: u8 = 1 << 6;
/// It has left by a side port, so its source is no place to answer to.
pub(crate) const ASIDE: u8 = 1 << 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Kind {
    /// It carries bytes of the stream, and is a probe if there are none.
    Data,
    /// It lists the ranges received beyond the first gap.
    Ack,
    Hello,
    Welcome,
    Goodbye,
    /// There is no such session, for a [`Reason`].
    Reset,
    /// It asks who is at a socket address.
    Query,
    /// It answers a query.
    Identity,
    /// It asks the peer to send to where this comes from.
    Move,
    /// It answers a move.
    Moved,
    /// It is from one wire to the other, which alone know what its body means.
    Note,
    /// It asks the peer to prove that it is at this address.
    Challenge,
    /// It answers a challenge.
    Response,
    /// It keeps a quiet flow known to whatever lies between the hosts.
    Keepalive,
    /// It asks all the hosts of a subnet for an endpoint whose name had no room for its address there.
    Search,
    /// It answers a search.
    Sighting,
}

/// The body of a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Reason {
    NoSession,
    /// No endpoint at this address has the id.
    OtherEndpoint,
    WrongKey,
}

impl Reason {
    pub fn parse(body: &[u8]) -> Option<Self> {
        Self::try_read_from_bytes(body.get(..1)?).ok()
    }
}

/// The low 48 bits of a position in a stream. With fewer, a datagram delayed for a second could pass for a new one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Position([u8; 6]);

impl Position {
    pub fn of(position: u64) -> Self {
        let [low @ .., _, _] = position.to_le_bytes();
        Self(low)
    }

    /// Returns the position with these bits that is nearest to `reference`.
    pub fn near(self, reference: u64) -> u64 {
        let mut bytes = [0; 8];
        bytes[..6].copy_from_slice(&self.0);
        reference.wrapping_add_signed((u64::from_le_bytes(bytes).wrapping_sub(reference) << 16) as i64 >> 16)
    }

    /// Returns it as a stream's first position, far enough from 0 and from overflow for plain comparisons.
    pub fn first(self) -> u64 {
        self.near(1 << 56)
    }
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    pub version: u8,
    pub flags: u8,
    pub to: U64,
    pub from: U64,
    /// This is the position of the first byte carried, or else of the next byte to send.
    pub position: Position,
    /// Everything before this has been received and handed over.
    pub acknowledged: Position,
    /// It counts the sender's data packets, resends and probes included.
    pub serial: U16,
    /// The serial that has arrived last.
    pub echo: U16,
    /// How much the peer may have in flight: in datagrams if there is an idle window, and otherwise in [`WINDOW_UNIT`]s.
    pub window: U16,
    /// The length of the whole datagram lets a reader split datagrams that the kernel has joined, without asking it how.
    pub len: U16,
    /// One more than the microseconds since the packet that `echo` names reached the host, or 0 if that is not known.
    pub held: U16,
    /// How many data packets have arrived with ECN's mark of congestion, modulo 2^8.
    pub marks: u8,
    /// How many have brought nothing new, likewise.
    pub duplicates: u8,
    /// So many peers have lately sent bulk data to this transport, up to 255.
    pub senders: u8,
    /// How many datagrams the peer may have in flight after a pause.
    pub idle_window: u8,
}

impl Header {
    pub fn new(kind: Kind, from: EndpointId, to: EndpointId) -> Self {
        Self { version: WIRE_VERSION, flags: kind as u8, to: to.into(), from: from.into(), ..Self::default() }
    }

    pub fn with_kind(self, kind: Kind) -> Self {
        Self { flags: kind as u8, ..self }
    }

    #[inline]
    pub fn kind(&self) -> Option<Kind> {
        Kind::try_read_from_bytes(&[self.kind_bits()]).ok()
    }

    pub fn kind_bits(&self) -> u8 {
        self.flags & KIND
    }

    /// Whether it is of a data packet of this wire version that has no checksum.
    #[inline]
    pub(super) fn is_plain_data(&self) -> bool {
        self.version == WIRE_VERSION && self.flags & !(URGENT | ASIDE) == Kind::Data as u8
    }

    /// Whether both are of one session, and say the same of the other direction.
    #[inline]
    pub(super) fn has_same_news(&self, other: &Self) -> bool {
        let agree = |fields: Range<usize>| self.as_bytes()[fields.clone()] == other.as_bytes()[fields];
        self.version == other.version
            && self.acknowledged == other.acknowledged
            && agree(offset_of!(Self, to)..offset_of!(Self, position))
            && agree(offset_of!(Self, echo)..offset_of!(Self, len))
            && agree(offset_of!(Self, held)..HEADER_LEN)
    }

    #[inline]
    pub(super) fn held_for(&self) -> Option<Time> {
        self.held.get().checked_sub(1).map(|microseconds| Time::from(microseconds) * MICROSECOND)
    }

    #[inline]
    pub(super) fn after_holding(self, time: Option<Time>) -> Self {
        let held = time.and_then(|time| u16::try_from((time + MICROSECOND / 2) / MICROSECOND + 1).ok());
        Self { held: held.unwrap_or(0).into(), ..self }
    }

    /// Returns an answer that quotes this header's ids, position, serial and (as the echo) kind, and so reveals nothing.
    pub fn reply(&self, kind: Kind) -> Self {
        Self {
            acknowledged: self.position,
            serial: self.serial,
            echo: u16::from(self.flags & KIND).into(),
            ..Self::new(kind, self.to.get(), self.from.get())
        }
    }
}

/// The start of the body of a hello, move, challenge or query, and of their answers. The wire's own part may follow.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Introduction {
    pub name: Name,
    /// It shows that the sender has the `auth_key`.
    pub proof: Proof,
    pub pid: U32,
    /// The largest datagram that the sender's route to the receiver takes.
    pub mtu: U16,
    /// This is [`Process::witness_port`].
    pub witness_port: U16,
    /// The host name is padded with zeros.
    pub host: [u8; 64],
}

impl Introduction {
    pub fn new(name: Name, proof: Proof, process: &Process, mtu: usize) -> Self {
        let host = std::array::from_fn(|index| process.host.as_bytes().get(index).copied().unwrap_or(0));
        Self {
            name,
            proof,
            pid: process.pid.into(),
            mtu: (mtu as u16).into(),
            witness_port: process.witness_port.into(),
            host,
        }
    }

    pub fn parse(body: &[u8]) -> Option<Self> {
        let (introduction, _) = Self::read_from_prefix(body).ok()?;
        Name::parse(introduction.name.bytes()).is_ok().then_some(introduction)
    }

    pub fn process(&self) -> Process {
        Process {
            pid: self.pid.get(),
            witness_port: self.witness_port.get(),
            host: String::from_utf8_lossy(&self.host).trim_end_matches('\0').into(),
        }
    }
}

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    header: Header,
    checksum: U32,
}

/// A datagram to send, in two parts.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    head: Head,
    checked: bool,
    pub body: &'a [u8],
}

impl<'a> Packet<'a> {
    #[inline]
    pub fn new(header: Header, body: &'a [u8], checked: bool) -> Self {
        let mut packet = Self::draft(header, body, checked);
        packet.seal(|_| ());
        packet
    }

    /// Returns a packet that still needs [`Self::seal`]. A burst's packets are amended where they lie, since copying a
    /// header that was just written in small parts stalls the processor.
    #[inline]
    pub fn draft(header: Header, body: &'a [u8], checked: bool) -> Self {
        Self { head: Head { header, checksum: U32::ZERO }, checked, body }
    }

    #[inline]
    pub fn seal(&mut self, amend: impl FnOnce(&mut Header)) {
        let Head { header, checksum: sum } = &mut self.head;
        amend(header);
        header.len = ((overhead(self.checked) + self.body.len()) as u16).into();
        if self.checked {
            header.flags |= CHECKED;
            *sum = checksum(header, self.body).into();
        }
    }

    pub fn header(&self) -> &Header {
        &self.head.header
    }

    pub fn head(&self) -> &[u8] {
        &self.head.as_bytes()[..overhead(self.checked)]
    }
}

pub(crate) fn overhead(checked: bool) -> usize {
    HEADER_LEN + if checked { CHECKSUM_LEN } else { 0 }
}

fn checksum(header: &Header, body: &[u8]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(header.as_bytes()), body)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    Malformed,
    Version(u8),
    Checksum,
}

#[derive(Clone, Copy, Debug)]
pub struct Received<'a> {
    pub kind: Kind,
    pub header: &'a Header,
    pub checked: bool,
    pub body: &'a [u8],
}

#[inline]
pub fn decode(bytes: &[u8]) -> Result<Received<'_>, Defect> {
    let (header, mut body) = Header::ref_from_prefix(bytes).map_err(|_| Defect::Malformed)?;
    let checked = header.flags & CHECKED != 0;
    if header.version != WIRE_VERSION {
        return Err(Defect::Version(header.version));
    }
    if usize::from(header.len.get()) != bytes.len() {
        return Err(Defect::Malformed);
    }
    if checked {
        let (sum, rest) = body.split_first_chunk().ok_or(Defect::Malformed)?;
        if checksum(header, rest) != u32::from_le_bytes(*sum) {
            return Err(Defect::Checksum);
        }
        body = rest;
    }
    let kind = header.kind().ok_or(Defect::Malformed)?;
    Ok(Received { kind, header, checked, body })
}

/// Returns the header of a query of another wire version, or of the empty identity with which that answers ours.
#[cold]
pub(crate) fn decode_other_version(bytes: &[u8]) -> Option<Header> {
    let (stable, rest) = bytes.split_at_checked(STABLE_HEADER_LEN)?;
    let mut header = Header::default();
    header.as_mut_bytes()[..STABLE_HEADER_LEN].copy_from_slice(stable);
    if header.version == WIRE_VERSION || usize::from(header.len.get()) != bytes.len() {
        return None;
    }
    // Where a query's name starts depends on its version's header.
    let has_name = || (0..rest.len()).any(|start| Name::version_of(&rest[start..]) == Some(header.version));
    match header.kind()? {
        Kind::Query if has_name() => Some(header),
        Kind::Identity => Some(header),
        _ => None,
    }
}

/// Splits the first of the datagrams that one read returned from the others. Whatever has no sound length stays in one
/// piece, for [`decode`] to refuse.
#[inline]
pub fn split_first(bytes: &[u8]) -> (&[u8], &[u8]) {
    let stated = Header::ref_from_prefix(bytes).map_or(0, |(header, _)| header.len.get().into());
    bytes.split_at(if (HEADER_LEN..bytes.len()).contains(&stated) { stated } else { bytes.len() })
}

/// Reads the receiver's id from the start of a datagram, such as an ICMP error quotes.
pub fn addressee(start: &[u8]) -> Option<EndpointId> {
    id_at(start, offset_of!(Header, to))
}

/// Reads the sender's id likewise.
pub(crate) fn sender(start: &[u8]) -> Option<EndpointId> {
    id_at(start, offset_of!(Header, from))
}

/// Reads the position likewise.
pub(crate) fn position(start: &[u8]) -> Option<Position> {
    Some(Position(*start.get(offset_of!(Header, position)..)?.first_chunk()?))
}

fn id_at(bytes: &[u8], offset: usize) -> Option<EndpointId> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub(crate) fn encode_ranges(base: u64, ranges: impl Iterator<Item = Range<u64>>) -> Vec<u8> {
    let edges = ranges.flat_map(|range| [range.start, range.end]);
    edges.flat_map(|edge| ((edge - base) as u32).to_le_bytes()).collect()
}

pub(crate) fn decode_ranges(base: u64, body: &[u8]) -> impl Iterator<Item = Range<u64>> {
    body.as_chunks::<8>().0.iter().take(MAX_RANGES).map(move |edges| {
        let edges = u64::from_le_bytes(*edges);
        base + (edges & 0xffff_ffff)..base + (edges >> 32)
    })
}
