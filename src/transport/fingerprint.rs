//! What people are shown in place of an endpoint's id, which would let them in.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::name::PeerKey;

/// A one-way digest of an id. Every process gets the same one, so that their messages can be matched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Fingerprint(u64);

impl Fingerprint {
    #[cold]
    pub fn of(key: PeerKey) -> Self {
        // The label keeps it from giving away any other digest of the id.
        let digest = Sha256::new_with_prefix("rsfab fingerprint").chain_update(key.to_le_bytes()).finalize();
        Self(u64::from_be_bytes(std::array::from_fn(|index| digest[index])))
    }

    pub(crate) fn to_bytes(self) -> [u8; 8] {
        self.0.to_le_bytes()
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
