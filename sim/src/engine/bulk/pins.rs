//! Registered memory, of which some stays registered once its operation has ended.

use std::collections::BTreeMap;

use rsfab::api::Access;
use rsfab::simulation::{RemoteMemory, Usage};

use crate::engine::memory::Block;

/// A protection domain: one rail of one adapter.
pub(super) type Domain = usize;

/// How long a registration lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Life {
    SingleUse,
    /// It lasts until its region's scope is dropped, or else for ever.
    Kept,
}

struct Pinned {
    memory: Block,
    usage: Usage,
    domain: Domain,
    life: Life,
    /// Its application has the memory back.
    is_returned: bool,
}

/// The registrations of all adapters, by their keys. No key is used twice.
#[derive(Default)]
pub(super) struct Pins {
    pinned: BTreeMap<u64, Pinned>,
    last_key: u64,
}

impl Pins {
    pub(super) fn insert(&mut self, memory: Block, usage: Usage, domain: Domain, life: Life) -> u64 {
        self.last_key += 1;
        self.pinned.insert(self.last_key, Pinned { memory, usage, domain, life, is_returned: false });
        self.last_key
    }

    /// Is due when the engine drops a registration.
    pub(super) fn release(&mut self, key: u64) {
        if self.pinned.get(&key).is_some_and(|pinned| pinned.life == Life::SingleUse) {
            self.pinned.remove(&key);
        }
    }

    pub(super) fn forget_scope(&mut self, id: u64) {
        self.pinned.retain(|_, pinned| {
            pinned.life == Life::SingleUse
                || !matches!(pinned.usage, Usage::Region { scope, .. } if scope == id)
        });
    }

    /// Whether our own work in `domain` may use some memory by this key.
    pub(super) fn covers(&self, key: u64, memory: &Block, domain: Domain) -> bool {
        let pinned = &self.pinned[&key];
        pinned.domain == domain && pinned.memory.contains(memory)
    }

    /// Returns the memory that a peer's work names, if it may reach that. An honest peer is held to more.
    pub(super) fn open(
        &self,
        remote: RemoteMemory,
        len: usize,
        needed: Access,
        domain: Domain,
        is_honest: bool,
    ) -> Option<Block> {
        let pinned = self.pinned.get(&remote.remote_key)?;
        let start = remote.address as usize;
        let end = start.checked_add(len)?;
        let access = match pinned.usage {
            Usage::Local(_) => Access::empty(),
            Usage::Send => Access::READ,
            Usage::Region { access, .. } => access,
        };
        let is_allowed = pinned.domain == domain && access.contains(needed) && end <= pinned.memory.len();
        if is_honest {
            assert!(is_allowed, "bulk work has a key that was not made for it, or not for this connection");
            assert!(!pinned.is_returned, "a peer reads memory that its application has back");
        }
        is_allowed.then(|| pinned.memory.part(start..end))
    }

    /// Is due when an application has some memory back. Only keys that write nothing may be kept for it.
    pub(super) fn note_returned(&mut self, block: &Block) {
        for pinned in self.pinned.values_mut().filter(|pinned| pinned.memory.overlaps(block)) {
            let may_stay = pinned.life == Life::Kept && !matches!(pinned.usage, Usage::Region { .. });
            assert!(may_stay, "memory that the application has back is still registered");
            pinned.is_returned = true;
        }
    }

    pub(super) fn has_only_kept(&self) -> bool {
        self.pinned.values().all(|pinned| pinned.life == Life::Kept)
    }
}
