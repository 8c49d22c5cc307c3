//! An endpoint's `auth_key`. It keeps strangers out; it does not stop someone who can read the traffic.

use sha2::{Digest, Sha256};

use super::name::EndpointId;

#[derive(Clone, Copy, Debug, Default)]
pub struct Secret(Option<[u8; 32]>);

impl Secret {
    /// An empty key is none.
    pub fn new(key: &[u8]) -> Self {
        Self((!key.is_empty()).then(|| Sha256::digest(key).into()))
    }

    /// What the endpoint `id` shows to those with the same key.
    pub fn proof(&self, id: EndpointId) -> u64 {
        let digest =
            self.0.map(|key| Sha256::new().chain_update(key).chain_update(id.to_le_bytes()).finalize());
        digest.map_or(0, |digest| u64::from_le_bytes(std::array::from_fn(|index| digest[index])))
    }

    pub fn accepts(&self, id: EndpointId, proof: u64) -> bool {
        self.proof(id) == proof
    }
}
