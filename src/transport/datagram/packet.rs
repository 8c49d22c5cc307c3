//! The datagrams' format, as `docs/protocol.md` draws it.

use std::ops::Range;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::transport::name::{EndpointId, Name, WIRE_VERSION};
use crate::transport::secret::Proof;

pub const HEADER_LEN: usize = size_of::<Header>();
const CHECKSUM_LEN: usize = 4;
/// Crosses every IPv6 link, and any IPv4 link that a cluster has.
pub const SAFE_MTU: usize = 1232;
pub const MAX_RANGES: usize = 64;
pub const WINDOW_UNIT: usize = 256;

const KIND: u8 = 0xf;
/// The sender wants an acknowledgement at once.
pub const URGENT: u8 = 1 << 4;
/// A CRC-32C of the header and body lies between them.
const CHECKED: u8 = 1 << 5;
/// An `Ack` had no room for all its ranges, so it says nothing of what lies beyond the last.
pub const PARTIAL: u8 = 1 << 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Bytes of the stream; a probe if there are none.
    Data,
    /// The ranges received beyond the first gap.
    Ack,
    Hello,
    Welcome,
    Goodbye,
    /// There is no such session, for a [`Reason`].
    Reset,
    /// Who is at this socket address?
    Query,
    Identity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    NoSession,
    OtherEndpoint,
    WrongKey,
}

impl Reason {
    pub fn parse(body: &[u8]) -> Option<Self> {
        [Self::NoSession, Self::OtherEndpoint, Self::WrongKey].get(usize::from(*body.first()?)).copied()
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

    /// The position with these bits that is nearest to `reference`.
    pub fn near(self, reference: u64) -> u64 {
        let mut bytes = [0; 8];
        bytes[..6].copy_from_slice(&self.0);
        reference.wrapping_add_signed((u64::from_le_bytes(bytes).wrapping_sub(reference) << 16) as i64 >> 16)
    }

    /// As a stream's first position, far enough from 0 and from overflow for plain comparisons.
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
    /// Of the first byte carried, or else of the next byte to send.
    pub position: Position,
    /// Everything before this has been received and handed over.
    pub acknowledged: Position,
    /// Counts the sender's data packets, resends and probes included.
    pub serial: U16,
    /// The highest serial received.
    pub echo: U16,
    /// How much the peer may have in flight, in [`WINDOW_UNIT`]s.
    pub window: U16,
    /// Of the whole datagram. It lets a reader split datagrams that the kernel has joined, without asking it how.
    pub len: U16,
}

impl Header {
    pub fn new(kind: Kind, from: EndpointId, to: EndpointId) -> Self {
        Self { version: WIRE_VERSION, flags: kind as u8, to: to.into(), from: from.into(), ..Self::default() }
    }

    pub fn with_kind(self, kind: Kind) -> Self {
        Self { flags: kind as u8, ..self }
    }

    pub fn kind_bits(&self) -> u8 {
        self.flags & KIND
    }

    /// An answer that quotes this header's ids, position, serial and (as the echo) kind, and so reveals nothing.
    pub fn reply(&self, kind: Kind) -> Self {
        Self {
            acknowledged: self.position,
            serial: self.serial,
            echo: u16::from(self.flags & KIND).into(),
            ..Self::new(kind, self.to.get(), self.from.get())
        }
    }
}

/// The body of a hello, welcome, query or identity.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Introduction {
    pub name: Name,
    /// That the sender has the `auth_key`.
    pub proof: Proof,
    pub pid: U32,
    /// The largest datagram that the sender's route to the receiver takes.
    pub mtu: U16,
    /// Padded with zeros.
    pub host: [u8; 64],
}

impl Introduction {
    /// Without the proof and the MTU, which differ from one datagram to the next.
    pub fn new(name: Name, pid: u32, host: &str) -> Self {
        let host = std::array::from_fn(|index| host.as_bytes().get(index).copied().unwrap_or(0));
        Self { name, proof: Proof::default(), pid: pid.into(), mtu: 0.into(), host }
    }

    pub fn parse(body: &[u8]) -> Option<Self> {
        Self::read_from_bytes(body).ok().filter(|introduction| Name::parse(introduction.name.bytes()).is_ok())
    }

    pub fn process(&self) -> (u32, Box<str>) {
        (self.pid.get(), String::from_utf8_lossy(&self.host).trim_end_matches('\0').into())
    }
}

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
struct Head(Header, U32);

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

    /// Needs [`Self::seal`]. A burst's packets are amended where they lie, since copying a header that was just
    /// written in small parts stalls the processor.
    #[inline]
    pub fn draft(header: Header, body: &'a [u8], checked: bool) -> Self {
        Self { head: Head(header, U32::ZERO), checked, body }
    }

    #[inline]
    pub fn seal(&mut self, amend: impl FnOnce(&mut Header)) {
        let Head(header, sum) = &mut self.head;
        amend(header);
        header.len = ((overhead(self.checked) + self.body.len()) as u16).into();
        if self.checked {
            header.flags |= CHECKED;
            *sum = checksum(header, self.body).into();
        }
    }

    pub fn head(&self) -> &[u8] {
        &self.head.as_bytes()[..overhead(self.checked)]
    }
}

pub fn overhead(checked: bool) -> usize {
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
    use Kind::*;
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
        body = Some(rest)
            .filter(|rest| checksum(header, rest) == u32::from_le_bytes(*sum))
            .ok_or(Defect::Checksum)?;
    }
    let kinds = [Data, Ack, Hello, Welcome, Goodbye, Reset, Query, Identity];
    let kind = *kinds.get(usize::from(header.flags & KIND)).ok_or(Defect::Malformed)?;
    Ok(Received { kind, header, checked, body })
}

/// A query of another wire version, or the empty identity with which that answers ours. Every version keeps the header
/// of these two, so that a client can say why a server will not have it.
#[cold]
pub fn decode_other_version(bytes: &[u8]) -> Option<Received<'_>> {
    let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
    let checked = header.flags & CHECKED != 0;
    let body = rest.get(overhead(checked) - HEADER_LEN..)?;
    let kind = match header.kind_bits() {
        bits if bits == Kind::Query as u8 && Name::version_of(body) == Some(header.version) => Kind::Query,
        bits if bits == Kind::Identity as u8 && body.is_empty() => Kind::Identity,
        _ => return None,
    };
    Some(Received { kind, header, checked, body })
}

/// The datagrams that one read returned. Whatever has no sound length is left in one piece, for [`decode`] to refuse.
#[inline]
pub fn split(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(bytes);
    std::iter::from_fn(move || {
        let bytes = rest.take()?;
        let stated = Header::ref_from_prefix(bytes).map_or(0, |(header, _)| header.len.get().into());
        let (first, others) =
            bytes.split_at(if (HEADER_LEN..bytes.len()).contains(&stated) { stated } else { bytes.len() });
        rest = (!others.is_empty()).then_some(others);
        Some(first)
    })
}

/// The receiver's id, from as much of a datagram as an ICMP error quotes.
pub fn addressee(quoted: &[u8]) -> Option<EndpointId> {
    Some(u64::from_le_bytes(*quoted.get(std::mem::offset_of!(Header, to)..)?.first_chunk()?))
}

pub fn encode_ranges(base: u64, ranges: impl Iterator<Item = Range<u64>>) -> Vec<u8> {
    let edges = ranges.flat_map(|range| [range.start, range.end]);
    edges.flat_map(|edge| ((edge - base) as u32).to_le_bytes()).collect()
}

pub fn decode_ranges(base: u64, body: &[u8]) -> impl Iterator<Item = Range<u64>> {
    body.as_chunks::<8>().0.iter().take(MAX_RANGES).map(move |edges| {
        let edges = u64::from_le_bytes(*edges);
        base + (edges & 0xffff_ffff)..base + (edges >> 32)
    })
}
