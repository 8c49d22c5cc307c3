//! An address vector. Its entries are aliases: inserting one only records a name, and sessions outlive it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::completion::Address;
use crate::error::{Error, Result};
use crate::transport::name::{Name, PeerKey};

#[derive(Debug, Default)]
pub struct AddressVector {
    names: Vec<Option<Name>>,
    vacant: BinaryHeap<Reverse<usize>>,
    by_key: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// The high bits of an address that name a receive context.
    pub context_bits: u32,
}

impl AddressVector {
    /// Takes the lowest vacant index.
    pub fn insert(&mut self, name: Name) -> Address {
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
        let name = *self.get(address).ok_or_else(|| unknown(address))?;
        if let Ok(entry) =
            self.by_key.find_entry(self.hasher.hash_one(name.key()), |&index| u64::from(index) == address)
        {
            entry.remove();
        }
        self.names[address as usize] = None;
        self.vacant.push(Reverse(address as usize));
        Ok(name)
    }

    #[inline(always)]
    pub fn get(&self, address: Address) -> Option<&Name> {
        self.names.get(address as usize)?.as_ref()
    }

    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        (0..self.names.len() as Address).filter(|&address| self.get(address).is_some())
    }

    /// The lowest address of the endpoint `key`.
    pub fn find(&self, key: PeerKey) -> Option<Address> {
        let candidates = self.by_key.iter_hash(self.hasher.hash_one(key)).copied();
        candidates
            .filter(|&index| self.names[index as usize].is_some_and(|name| name.key() == key))
            .min()
            .map(u64::from)
    }
}

#[cold]
pub fn unknown(address: Address) -> Error {
    Error::Invalid(format!("address {address} is not in the address vector"))
}

type Changes = Box<dyn FnMut() -> Vec<(Option<Name>, Address)> + Send>;

/// A copy of a shared address vector, which unlike the original can catch up while a frame is handled. It stays empty
/// until a sender is missed.
pub struct Mirror {
    addresses: AddressVector,
    changes: Changes,
}

impl Mirror {
    pub fn new(changes: Changes) -> Self {
        Self { addresses: AddressVector::default(), changes }
    }

    #[cold]
    pub fn latest(&mut self) -> &AddressVector {
        for change in (self.changes)() {
            match change {
                (Some(name), _) => _ = self.addresses.insert(name),
                (None, address) => _ = self.addresses.remove(address),
            }
        }
        &self.addresses
    }
}
