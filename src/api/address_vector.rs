//! The handle of an address vector.

use std::sync::Arc;

use crate::completion::Address;
use crate::error::Result;
use crate::protocol::{AddressChange, AddressVectorHandle};
use crate::transport::name::Name;

use super::domain::Domain;

/// A table of peers' names, whose indices are the addresses that operations take. Endpoints are bound to one.
pub struct AddressVector {
    domain: Arc<Domain>,
    pub(super) handle: AddressVectorHandle,
}

impl AddressVector {
    /// So many high bits of its addresses name a receive context of a scalable endpoint.
    pub fn open(domain: &Arc<Domain>, context_bits: u32) -> Result<Self> {
        let handle = domain.control(|state| state.engine.open_address_vector(context_bits))?;
        Ok(Self { domain: domain.clone(), handle })
    }

    /// The endpoints that were bound to it must be closed first. The handle must not be used afterwards.
    pub fn close(&self) -> Result<()> {
        self.domain.control(|state| state.engine.close_address_vector(self.handle))
    }

    pub fn insert(&self, name: Name) -> Result<Address> {
        self.domain.control(|state| state.engine.insert_address(self.handle, name))
    }

    /// Makes many changes under one lock. Each gives the address that it has inserted or removed.
    pub fn apply(&self, changes: &[AddressChange]) -> Result<Vec<Result<Address>>> {
        self.domain.control(|state| {
            let apply = |&change| match change {
                AddressChange::Insert(name) => Ok(state.engine.insert_address(self.handle, name)),
                AddressChange::Remove(address) => {
                    state.engine.remove_address(self.handle, address).map(|()| address)
                }
            };
            changes.iter().map(apply).collect()
        })
    }

    /// The address may name any receive context.
    pub fn lookup(&self, address: Address) -> Result<Option<Name>> {
        self.domain.control(|state| state.engine.address_table(self.handle).get_any_context(address).copied())
    }

    /// Lists the addresses that are in use, lowest first.
    pub fn addresses(&self) -> Result<Vec<Address>> {
        self.domain.control(|state| state.engine.address_table(self.handle).addresses().collect())
    }
}
