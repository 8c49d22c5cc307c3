//! An endpoint's name: what peers need to reach it.

use std::fmt;
use std::os::unix::fs::MetadataExt;

use sha2::{Digest, Sha256};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::error::{Doing, Error, Result};

/// Covers names, handshakes, rings and frames.
pub const WIRE_VERSION: u8 = 1;
/// Unlike any `sa_family`.
const MAGIC: [u8; 3] = *b"rsf";

/// Random, and never 0. Knowing it is what entitles a peer to talk to the endpoint.
pub type EndpointId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Name {
    magic: [u8; 3],
    version: u8,
    id: U64,
    host: U32,
    reserved: [u8; 48],
}

static_assertions::const_assert_eq!(size_of::<Name>(), Name::LEN);

impl Name {
    /// The most that MPICH allows.
    pub const LEN: usize = 64;

    pub fn generate() -> Result<Self> {
        let mut id = [0; 8];
        rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())
            .doing("draw an endpoint id")?;
        let id = u64::from_le_bytes(id).max(1).into();
        Ok(Self { magic: MAGIC, version: WIRE_VERSION, id, host: host_identity()?.into(), reserved: [0; 48] })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let name = Self::read_from_bytes(bytes).ok().filter(|name| name.magic == MAGIC && name.id != 0);
        match name {
            Some(name) if name.version == WIRE_VERSION => Ok(name),
            Some(name) => Err(Error::Invalid(format!(
                "the peer speaks rsfab wire version {} and this build {WIRE_VERSION}; run the same rsfab release on \
                 every host",
                name.version
            ))),
            None => Err(Error::Invalid(format!(
                "the address starting {:02x?} is not an rsfab name; check that every process has FI_PROVIDER=rsfab",
                &bytes[..bytes.len().min(8)]
            ))),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }

    #[inline(always)]
    pub fn id(&self) -> EndpointId {
        self.id.get()
    }

    pub fn shares_host_with(&self, other: &Self) -> bool {
        self.host == other.host
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rsfab://{:016x}@{:08x}", self.id(), self.host.get())
    }
}

/// Equal where abstract sockets reach: one boot of one machine, one network namespace.
fn host_identity() -> Result<u32> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").doing("read the boot id from /proc")?;
    let namespace =
        std::fs::metadata("/proc/thread-self/ns/net").doing("find the network namespace in /proc")?.ino();
    let digest = Sha256::new().chain_update(boot).chain_update(namespace.to_le_bytes()).finalize();
    Ok(u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]]))
}
