//! The datagrams of a first contact on one host.

use sha2::{Digest, Sha256};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::transport::name::{EndpointId, Name};
use crate::transport::secret::{Claim, Medium, Proof};

/// No descriptors: those in flight are limited per user, so none is sent to a peer that has not spoken.
pub const HELLO: u8 = 1;
/// With the sender's outbound ring, its pool and its life page.
pub const OFFER: u8 = 2;
/// The sender will not go on. It may answer a stranger, so it carries no proof.
pub const REFUSAL: u8 = 3;

#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Greeting {
    pub from: Name,
    /// Proves that the sender was given the receiver's name; the socket's name is public.
    pub to: U64,
    /// Drawn for each contact. A refusal quotes the one that it refuses, which nobody else has seen.
    pub nonce: U64,
    pub pid: U32,
    /// In an offer, the receiver's index at the sender. In a refusal, its reason.
    pub detail: U32,
    pub kind: u8,
    /// That the sender has the `auth_key`.
    pub proof: Proof,
}

impl Greeting {
    pub fn claim(&self) -> Claim<'_> {
        let (to, fresh) = (self.to.get(), self.nonce.as_bytes());
        Claim { medium: Medium::LocalSocket, kind: self.kind, from: &self.from, to, fresh }
    }
}

/// Any user can list it, so it is a digest.
pub fn socket_name(id: EndpointId) -> String {
    let digest = Sha256::digest(id.to_le_bytes());
    format!("rsfab-{:032x}", u128::from_le_bytes(std::array::from_fn(|index| digest[index])))
}
