//! Registered memory: all that a peer's RMA can touch.

use std::sync::{Arc, Weak};

use hashbrown::HashMap;

use crate::completion::{Counter, Flags};
use crate::error::{Error, Result};
use crate::sys::buffer::Buffer;
use crate::sys::verbs::Pin;
use crate::transport::secret::SecretTag;

use super::wire::Refusal;

#[derive(Debug)]
pub struct Region {
    pub memory: Buffer,
    /// The address by which peers name the first byte.
    pub base: u64,
    /// [`Flags::REMOTE_READ`] and [`Flags::REMOTE_WRITE`].
    pub access: Flags,
    /// The `auth_key` that a peer must have. `None` admits the peers of every endpoint.
    pub auth_key: Option<SecretTag>,
    counter: Option<Arc<Counter>>,
    pub(super) may_stay_pinned: bool,
    pub(super) pins: Vec<Weak<Pin>>,
}

impl Region {
    /// `keeps_its_pages` says that the application leaves the memory mapped as it is until it closes the region.
    pub fn new(memory: Buffer, base: u64, access: Flags, keeps_its_pages: bool) -> Self {
        let may_stay_pinned = keeps_its_pages && memory.whole().is_some_and(|whole| !whole.is_empty());
        Self { memory, base, access, auth_key: None, counter: None, may_stay_pinned, pins: Vec::new() }
    }

    fn admits(&self, auth_key: SecretTag) -> bool {
        self.auth_key.is_none_or(|own| own == auth_key)
    }
}

/// A range of a peer's registered memory, as the initiator names it.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    pub key: u64,
    pub address: u64,
}

#[derive(Debug, Default)]
pub struct Regions {
    by_key: HashMap<u64, Region>,
    /// That of the endpoint at work, and so of all its peers.
    auth_key: SecretTag,
}

impl Regions {
    /// The regions, as the peers of an endpoint with `auth_key` may use them.
    #[inline(always)]
    pub(super) fn open_to(&mut self, auth_key: SecretTag) -> &mut Self {
        self.auth_key = auth_key;
        self
    }

    pub fn insert(&mut self, key: u64, region: Region) -> Result<()> {
        self.by_key.try_insert(key, region).map(drop).map_err(|_| Error::KeyInUse(key))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    /// Transfers under way look their region up for every frame, so none touches it afterwards.
    pub(crate) fn remove(&mut self, key: u64) {
        self.by_key.remove(&key);
    }

    /// Has each write counted, which the target can do only if it hears of them all.
    pub(crate) fn attach(&mut self, key: u64, counter: Arc<Counter>) {
        if let Some(region) = self.by_key.get_mut(&key) {
            (region.counter, region.may_stay_pinned) = (Some(counter), false);
        }
    }

    pub(super) fn count_change(&self, key: u64) {
        if let Some(Region { counter: Some(counter), .. }) = self.by_key.get(&key) {
            counter.add_one(false);
        }
    }

    pub(super) fn get_mut(&mut self, key: u64) -> Option<&mut Region> {
        self.by_key.get_mut(&key).filter(|region| region.admits(self.auth_key))
    }

    /// The region that holds `len` bytes at `remote` and allows `access`, and their offset in it.
    #[inline(always)]
    pub(super) fn open(
        &mut self,
        remote: Remote,
        len: u64,
        access: Flags,
    ) -> std::result::Result<(&mut Region, usize), Refusal> {
        let region = self.by_key.get_mut(&remote.key).ok_or(Refusal::UnknownKey)?;
        if !region.access.contains(access) || !region.admits(self.auth_key) {
            return Err(Refusal::Forbidden);
        }
        let offset = remote.address.checked_sub(region.base).ok_or(Refusal::OutOfBounds)?;
        match offset.checked_add(len) {
            Some(end) if end <= region.memory.len() as u64 => Ok((region, offset as usize)),
            _ => Err(Refusal::OutOfBounds),
        }
    }
}
