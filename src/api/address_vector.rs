//! The handle of an address vector.

use std::sync::Arc;

use crate::completion::Address;
use crate::error::Result;
use crate::protocol::{AddressChange, AddressOptions, AddressVectorHandle};
use crate::transport::name::Name;

use super::domain::Domain;

/// A table of peers' names, whose indices are the addresses that operations take. Endpoints are bound to one.
pub struct AddressVector {
    domain: Arc<Domain>,
    pub(super) handle: AddressVectorHandle,
}

impl AddressVector {
    pub fn open(domain: &Arc<Domain>, options: AddressOptions) -> Result<Self> {
        let handle = domain.change_all(|state| state.engine.open_address_vector(options))?;
        Ok(Self { domain: domain.clone(), handle })
    }

    /// The endpoints that were bound to it must be closed first. The handle must not be used afterwards.
    pub fn close(&self) -> Result<()> {
        self.domain.change_all(|state| state.engine.close_address_vector(self.handle))
    }

    pub fn insert(&self, name: Name) -> Result<Address> {
        self.domain.change_all(|state| state.engine.insert_address(self.handle, name))
    }

    /// Makes many changes under one lock. Each gives the address that it has inserted or removed.
    pub fn apply(&self, changes: &[AddressChange]) -> Result<Vec<Result<Address>>> {
        self.domain.change_all(|state| {
            let apply = |&change| match change {
                AddressChange::Insert(name) => Ok(state.engine.insert_address(self.handle, name)),
                AddressChange::Remove(address) => {
                    state.engine.remove_address(self.handle, address).map(|()| address)
                }
            };
            changes.iter().map(apply).collect()
        })
    }

    /// Has completions show each id for the sender at its address.
    pub fn set_user_ids(&self, ids: &[(Address, Address)]) -> Result<()> {
        self.domain.change_all(|state| {
            ids.iter().try_for_each(|&(address, id)| state.engine.set_user_id(self.handle, address, id))
        })?
    }

    /// The address may name any receive context.
    pub fn lookup(&self, address: Address) -> Result<Option<Name>> {
        self.domain
            .first()
            .control(|state| state.engine.address_table(self.handle).get_any_context(address).copied())
    }

    /// Lists the addresses that are in use, lowest first.
    pub fn addresses(&self) -> Result<Vec<Address>> {
        self.domain.first().control(|state| state.engine.address_table(self.handle).addresses().collect())
    }
}
