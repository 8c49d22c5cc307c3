//! Regions that stay registered, so that RMA on them needs nothing of the target: not even that it runs.

use std::sync::Arc;

use hashbrown::HashMap;

use crate::bulk::{Access, Bulk, Direction, Registration, RemoteMemory};
use crate::protocol::headers::RmaHeader;
use crate::protocol::in_flight::InFlight;
use crate::protocol::regions::Regions;
use crate::transport::frame::Violation;
use crate::transport::secret::SecretTag;

use super::frame::{BulkFrame, RegionKey};
use super::limits::{MOST_REGION_KEYS, TOO_MANY};

/// A region whose remote key the peer is to get once there is a connection.
struct PendingExport {
    key: u64,
    /// The endpoint allows no more than this.
    allowed: Access,
}

/// The remote keys that have passed on one connection, by the keys of their regions.
#[derive(Default)]
pub(crate) struct RegionKeys {
    /// These are the peer's regions.
    imported: HashMap<u64, RegionKey>,
    /// These are ours. An entry is `None` until its region is registered, and stays so if that fails.
    exported: HashMap<u64, Option<Arc<Registration>>>,
    pending: Vec<PendingExport>,
}

impl RegionKeys {
    /// Returns where an operation goes, if an imported key covers it and its target need not hear of it.
    pub(crate) fn find(&self, header: &RmaHeader, direction: Direction) -> Option<RemoteMemory> {
        let region = self.imported.get(&header.remote.key)?;
        let offset = header.remote.address.checked_sub(region.base)?;
        let is_inside = header.len > 0 && offset.checked_add(header.len)? <= region.len;
        (is_inside && region.access.contains(direction.access()) && header.data.is_none())
            .then(|| region.memory.skip(offset))
    }

    pub(crate) fn on_key(&mut self, key: u64, region: RegionKey) -> Result<(), Violation> {
        self.imported.insert(key, region);
        if self.imported.len() > MOST_REGION_KEYS { Err(TOO_MANY) } else { Ok(()) }
    }

    pub(crate) fn on_revoke(&mut self, key: u64) {
        self.imported.remove(&key);
    }

    /// Has a region exported, unless that has been tried or the peer has too many keys.
    pub(crate) fn request_export(&mut self, key: u64, allowed: Access) {
        if self.exported.len() < MOST_REGION_KEYS && self.exported.try_insert(key, None).is_ok() {
            self.pending.push(PendingExport { key, allowed });
        }
    }

    pub(crate) fn is_exported(&self, key: u64) -> bool {
        matches!(self.exported.get(&key), Some(Some(_)))
    }

    /// Whether the peer has been given any key, or is about to be.
    pub(crate) fn has_exports(&self) -> bool {
        !self.exported.is_empty()
    }

    pub(crate) fn has_pending_exports(&self) -> bool {
        !self.pending.is_empty()
    }

    pub(crate) fn export_pending(
        &mut self,
        bulk: &dyn Bulk,
        regions: &mut Regions,
        auth_key: SecretTag,
        in_flight: &mut InFlight,
    ) {
        for PendingExport { key, allowed } in self.pending.drain(..) {
            let Some(region) = regions.get_mut(key, auth_key) else { continue };
            let access = region.access & allowed;
            let Some(registration) = region.register(bulk, access) else { continue };
            let memory = registration.remote;
            let region = RegionKey { base: region.base, len: registration.len as u64, memory, access };
            in_flight.push_bulk(BulkFrame::RegionKey { key, region });
            self.exported.insert(key, Some(registration));
            bulk.expect_unseen_use();
        }
    }

    /// The next use of a region has it exported again.
    pub(crate) fn forget_keys(&mut self) {
        *self = Self::default();
    }

    /// Drops the registration of a region at once, and tells the peer afterwards.
    pub(crate) fn revoke(&mut self, key: u64, in_flight: &mut InFlight) {
        self.pending.retain(|pending| pending.key != key);
        if self.exported.remove(&key).flatten().is_some() {
            in_flight.push_bulk(BulkFrame::RevokeKey { key });
        }
    }
}
