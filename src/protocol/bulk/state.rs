//! The bulk layer's part of a channel.

use crate::protocol::in_flight::InFlight;
use crate::protocol::operations::OperationId;

use super::connection::Connection;
use super::initiator::Initiator;
use super::region_keys::RegionKeys;
use super::target::{Target, TargetMemory};

/// It is allocated only for a peer with which a bulk transfer has been tried. Dropping it ends all access by the bulk
/// layer, ours and the peer's.
#[derive(Default)]
pub(crate) struct BulkState {
    /// It comes first, so that the device stops before any memory is deregistered.
    pub connection: Connection,
    pub initiator: Initiator,
    pub target: Target,
    pub region_keys: RegionKeys,
}

impl std::fmt::Debug for BulkState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("BulkState").finish_non_exhaustive()
    }
}

impl BulkState {
    pub(crate) fn has_transfers(&self) -> bool {
        !(self.initiator.is_empty() && self.target.is_empty())
    }

    /// Whether polls must work on it though no frame comes.
    pub(crate) fn needs_polling(&self) -> bool {
        self.initiator.has_work()
            || (self.has_transfers() || self.connection.is_wanted_by_peer()) && self.connection.is_absent()
    }

    /// Has the next finished work wake the helper thread.
    pub(crate) fn arm(&self) {
        if let Some(bulk) = self.connection.ready() {
            bulk.arm();
        }
    }

    /// Lets the bulk layer notice a device that has stalled, which the peer's signs of life would hide.
    pub(crate) fn count_second(&mut self) {
        if let Some(bulk) = self.connection.ready_mut() {
            bulk.count_second();
        }
    }

    /// Has all our transfers start again in frames. Only the end of the connection stops work that has been posted.
    pub(crate) fn give_up_all(&mut self, in_flight: &mut InFlight) {
        self.connection.disconnect(in_flight);
        self.initiator.give_up_all(in_flight);
    }

    /// Ends the peer's access to a region.
    pub(crate) fn withdraw_region(&mut self, key: u64, in_flight: &mut InFlight) {
        let is_in_region =
            |memory| matches!(memory, TargetMemory::Region { header, .. } if header.remote.key == key);
        self.target.withdraw(is_in_region, in_flight);
        self.region_keys.revoke(key, in_flight);
    }

    /// Ends the peer's access to the buffer of a receive.
    pub(crate) fn withdraw_receive(&mut self, id: OperationId, in_flight: &mut InFlight) {
        self.target
            .withdraw(|memory| matches!(memory, TargetMemory::Receive(other) if other == id), in_flight);
    }
}
