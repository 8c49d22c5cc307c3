//! The datagrams of a first contact on one host.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::transport::name::Name;
use crate::transport::secret::{Claim, Medium, Proof};

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub(super) enum Kind {
    /// A caller sends this first. It carries no descriptors: those in flight are limited for each user, so none is
    /// sent to a peer that has not spoken.
    Hello = 1,
    /// It carries the descriptors of the sender's outbound ring, of its pool and of its liveness page.
    Segments = 2,
    /// The sender will not go on. It may answer an unauthorised peer, so it carries no proof.
    Refusal = 3,
    /// It asks whether the receiver still exists, and is answered only with a refusal if not. The socket cannot show
    /// that, because it lasts as long as any endpoint of its transport.
    Probe = 4,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Greeting {
    pub from: Name,
    /// The receiver's id picks one of the socket's endpoints, and proves that the sender was given its name.
    pub to: U64,
    /// It is drawn for each contact. A refusal quotes the one that it refuses, which nobody else has seen.
    pub nonce: U64,
    pub pid: U32,
    /// With segments this is the session's index at the sender, and in a refusal it is the reason.
    pub detail: U32,
    pub kind: Kind,
    /// It shows that the sender has the `auth_key`.
    pub proof: Proof,
}

impl Greeting {
    /// Returns a greeting without detail or proof.
    pub(super) fn new(kind: Kind, from: &Name, to: &Name, nonce: u64) -> Self {
        Self {
            from: *from,
            to: to.id().into(),
            nonce: nonce.into(),
            pid: std::process::id().into(),
            detail: U32::ZERO,
            kind,
            proof: Proof::default(),
        }
    }

    pub(super) fn claim(&self) -> Claim<'_> {
        Claim {
            medium: Medium::LocalSocket,
            kind: self.kind as u8,
            from: &self.from,
            to: self.to.get(),
            fresh: self.nonce.as_bytes(),
            detail: &[],
        }
    }
}

/// Returns the abstract name of the Unix socket that an endpoint shares with its siblings. Any user can list it.
pub(super) fn socket_name(transport_digest: u128) -> String {
    format!("rsfab-{transport_digest:032x}")
}
