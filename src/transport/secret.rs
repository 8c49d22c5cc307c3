//! An endpoint's `auth_key`. It keeps unauthorised peers out; it does not stop someone who can read the traffic.

use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};

use super::name::{EndpointId, Name};

/// A proof is the start of an HMAC-SHA-256, or zeros from an endpoint without a key.
pub(crate) type Proof = [u8; 16];

/// What a proof vouches for. It is of no use in another kind of message, to another endpoint or in another contact.
#[derive(Clone, Copy, Debug)]
pub struct Claim<'a> {
    pub medium: Medium,
    /// The kind of greeting or datagram.
    pub kind: u8,
    pub from: &'a Name,
    pub to: EndpointId,
    /// Random values drawn for this contact.
    pub fresh: &'a [u8],
    /// Whatever else the message says that must not be changed on the way.
    pub detail: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub enum Medium {
    LocalSocket,
    Datagram,
}

/// The digest of an endpoint's `auth_key`, with which it proves its greetings and checks those of peers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Secret(Option<[u8; 32]>);

/// A tag tells keys apart within this process, and is never sent.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct SecretTag(u64);

impl Secret {
    /// An empty key counts as no key.
    pub fn new(key: &[u8]) -> Self {
        Self((!key.is_empty()).then(|| Sha256::digest(key).into()))
    }

    pub fn tag(&self) -> SecretTag {
        SecretTag(self.0.map_or(0, |key| u64::from_le_bytes(std::array::from_fn(|index| key[index])) | 1))
    }

    pub fn prove(&self, claim: Claim<'_>) -> Proof {
        let Some(mac) = self.mac(claim) else { return Proof::default() };
        let whole = mac.finalize().into_bytes();
        std::array::from_fn(|index| whole[index])
    }

    pub fn accepts(&self, claim: Claim<'_>, proof: &Proof) -> bool {
        match self.mac(claim) {
            Some(mac) => mac.verify_truncated_left(proof).is_ok(),
            None => *proof == Proof::default(),
        }
    }

    fn mac(&self, Claim { medium, kind, from, to, fresh, detail }: Claim<'_>) -> Option<Hmac<Sha256>> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0?).expect("HMAC takes a key of any length");
        let parts = [&[medium as u8, kind], from.bytes(), &to.to_le_bytes(), fresh, detail];
        Some(parts.into_iter().fold(mac, Mac::chain_update))
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.tag().fmt(f)
    }
}

impl std::fmt::Debug for SecretTag {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.0 == 0 { "no key" } else { "a key" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Paths;

    #[test]
    fn a_proof_fits_only_its_own_key_and_claim() {
        let [from, other] = [1, 3].map(|id| Name::new(id, Paths::UDP));
        let claim =
            Claim { medium: Medium::Datagram, kind: 2, from: &from, to: 2, fresh: b"now", detail: b"" };
        let secret = Secret::new(b"open sesame");
        let proof = secret.prove(claim);
        assert!(secret.accepts(claim, &proof));
        for changed in [
            Claim { medium: Medium::LocalSocket, ..claim },
            Claim { kind: 3, ..claim },
            Claim { from: &other, ..claim },
            Claim { to: 3, ..claim },
            Claim { fresh: b"then", ..claim },
            Claim { detail: b"more", ..claim },
        ] {
            assert!(!secret.accepts(changed, &proof), "{changed:?}");
        }
        for stranger in [Secret::new(b"open sesamf"), Secret::default()] {
            assert!(!stranger.accepts(claim, &proof));
            assert!(!secret.accepts(claim, &stranger.prove(claim)));
        }
    }
}
