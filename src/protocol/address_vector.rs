//! The table from the application's addresses to peers' names.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap, HashTable};

use crate::completion::{Address, NO_ADDRESS};
use crate::error::{Error, Result};
use crate::transport::name::{Name, PeerKey};

use super::limits::{CONTEXTS, ContextIndex};

#[derive(Clone, Copy, Debug)]
pub enum AddressChange {
    /// The name gets the lowest vacant address.
    Insert(Name),
    Remove(Address),
}

/// An address, taken apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SplitAddress {
    /// This part is the index in the table.
    pub address: Address,
    /// The high bits name a receive context of a scalable endpoint.
    pub context_index: ContextIndex,
}

/// What is fixed when an address vector is opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct AddressOptions {
    /// So many high bits of an address name a receive context of a scalable endpoint.
    pub context_bits: u32,
    /// A completion shows no address for a sender until that has a user id.
    pub shows_only_user_ids: bool,
}

/// Inserting a name only records it: nothing is sent, and a session outlives the entry.
#[derive(Clone, Debug, Default)]
pub(crate) struct AddressTable {
    names: Vec<Option<Name>>,
    vacant: BinaryHeap<Reverse<usize>>,
    by_key: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// Completions show these in place of the addresses.
    user_ids: HashMap<Address, Address>,
    options: AddressOptions,
}

impl AddressTable {
    pub(crate) fn new(options: AddressOptions) -> Self {
        Self { options, ..Self::default() }
    }

    pub(crate) fn set_user_id(&mut self, address: Address, id: Address) -> Result<()> {
        self.get(address).ok_or_else(|| unknown_address(address))?;
        self.user_ids.insert(address, id);
        Ok(())
    }

    /// Returns what a completion shows for a sender at `address`.
    pub(crate) fn shown(&self, address: Address) -> Address {
        let without_id = if self.options.shows_only_user_ids { NO_ADDRESS } else { address };
        self.user_ids.get(&address).copied().unwrap_or(without_id)
    }

    pub(crate) fn insert(&mut self, name: Name) -> Address {
        let index = self.vacant.pop().map_or(self.names.len(), |Reverse(index)| index);
        if index == self.names.len() {
            self.names.push(None);
        }
        self.names[index] = Some(name);
        let rehash =
            |&index: &u32| self.hasher.hash_one(self.names[index as usize].map_or(0, |name| name.key()));
        let entry = u32::try_from(index).expect("memory runs out before 2^32 addresses");
        self.by_key.insert_unique(self.hasher.hash_one(name.key()), entry, rehash);
        index as Address
    }

    pub(crate) fn remove(&mut self, address: Address) -> Result<Name> {
        let name = *self.get(address).ok_or_else(|| unknown_address(address))?;
        let hash = self.hasher.hash_one(name.key());
        if let Ok(entry) = self.by_key.find_entry(hash, |&index| u64::from(index) == address) {
            entry.remove();
        }
        self.names[address as usize] = None;
        self.user_ids.remove(&address);
        self.vacant.push(Reverse(address as usize));
        Ok(name)
    }

    #[inline(always)]
    pub(crate) fn get(&self, address: Address) -> Option<&Name> {
        self.names.get(address as usize)?.as_ref()
    }

    /// Looks an address up whatever context it names.
    pub(crate) fn get_any_context(&self, address: Address) -> Option<&Name> {
        self.get(address & Address::MAX >> self.options.context_bits)
    }

    /// An address whose context cannot exist is left whole, and so is in no table.
    pub(crate) fn split(&self, address: Address) -> SplitAddress {
        match address.checked_shr(Address::BITS - self.options.context_bits) {
            Some(context_index) if context_index < CONTEXTS as u64 => SplitAddress {
                address: address & Address::MAX >> self.options.context_bits,
                context_index: context_index as ContextIndex,
            },
            _ => SplitAddress { address, context_index: 0 },
        }
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = Address> {
        (0..self.names.len() as Address).filter(|&address| self.get(address).is_some())
    }

    /// Returns the lowest address of the peer with this key.
    pub(crate) fn find(&self, key: PeerKey) -> Option<Address> {
        let candidates = self.by_key.iter_hash(self.hasher.hash_one(key)).copied();
        let has_key = |&index: &u32| self.names[index as usize].is_some_and(|name| name.key() == key);
        candidates.filter(has_key).min().map(u64::from)
    }
}

#[cold]
pub(super) fn unknown_address(address: Address) -> Error {
    Error::Invalid(format!("address {address} is not in the address vector"))
}

/// Each call returns the changes to a shared address vector that the earlier calls have not, from its first on.
pub type AddressChanges = Box<dyn FnMut() -> Vec<AddressChange> + Send>;

/// A copy of an address vector that other processes change. Unlike the original it can catch up while a frame is
/// handled. It stays empty until a sender is missing from the original.
pub(super) struct Replica {
    table: AddressTable,
    changes: AddressChanges,
}

impl Replica {
    pub(super) fn new(changes: AddressChanges) -> Self {
        Self { table: AddressTable::default(), changes }
    }

    #[cold]
    pub(super) fn latest(&mut self) -> &AddressTable {
        for change in (self.changes)() {
            match change {
                AddressChange::Insert(name) => _ = self.table.insert(name),
                AddressChange::Remove(address) => _ = self.table.remove(address),
            }
        }
        &self.table
    }
}
