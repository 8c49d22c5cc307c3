//! The bulk layer's part of a channel.

use crate::bulk::AccessEnd;
use crate::protocol::headers::RemoteAddress;
use crate::protocol::in_flight::{InFlight, Revocation};
use crate::protocol::operations::{Operation, OperationId};
use crate::protocol::request::RequestKind;
use crate::transport::BulkThresholds;

use super::connection::Connection;
use super::frame::BulkFrame;
use super::lender::{Lender, LentMemory};
use super::mover::Mover;
use super::offers::Offers;
use super::region_keys::RegionKeys;
use super::writes::RemoteRange;

/// Longer messages keep the link busy for longer than their offers take.
const LONGEST_HELD: usize = 128 << 10;
const LONGEST_BATCH: usize = 8;

/// It is allocated only for a peer with which a bulk transfer has been tried. Dropping it ends all access by the bulk
/// layer, ours and the peer's.
#[derive(Default)]
pub(crate) struct BulkState {
    /// It comes first, so that the device stops before any memory is deregistered.
    pub connection: Connection,
    pub mover: Mover,
    pub lender: Lender,
    pub offers: Offers,
    pub region_keys: RegionKeys,
    /// The peer has declined a read or a write in the last second. Most likely it cannot keep its registrations, and so
    /// would decline all but long ones.
    pub was_rma_declined: bool,
}

impl std::fmt::Debug for BulkState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("BulkState").finish_non_exhaustive()
    }
}

impl BulkState {
    pub(crate) fn has_transfers(&self) -> bool {
        !(self.mover.is_empty() && self.lender.is_empty())
    }

    /// Whether a turn has nothing to do for it. On one host a connection mostly stands by like this.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        !self.has_transfers()
            && !self.region_keys.has_pending_exports()
            && self.connection.ready().is_some_and(|bulk| !bulk.has_notices())
            && self.connection.alert().is_none()
    }

    #[inline(never)]
    pub(crate) fn begin_turn(&mut self) {
        if let Some(bulk) = self.connection.ready_mut() {
            bulk.begin_batch();
        }
    }

    /// Whether the message that has just been posted may wait for further ones, because the peer has at least as many
    /// still to read. Offers that leave together share a datagram, and the check of their registrations.
    #[inline(never)]
    pub(crate) fn may_hold_offers(
        &self,
        in_flight: &mut InFlight,
        thresholds: Option<BulkThresholds>,
    ) -> bool {
        let queued = &in_flight.requests.items;
        let is_batch_short = queued.len() < self.lender.len().min(LONGEST_BATCH);
        queued.back().filter(|_| is_batch_short && in_flight.control.is_empty()).is_some_and(|&last| {
            let request = &in_flight.operations.outgoing(last).request;
            let len = request.buffer.len();
            matches!(request.kind, RequestKind::Message { .. })
                && len <= LONGEST_HELD
                && thresholds.is_some_and(|thresholds| thresholds.admits_message(len))
        })
    }

    /// Whether our end of a connection is to be opened. A lender leaves that to its mover.
    pub(crate) fn wants_connection(&self) -> bool {
        self.connection.is_asked()
            || self.connection.is_absent()
                && (!self.mover.is_empty() || self.region_keys.has_pending_exports())
    }

    /// Whether some memory is to be registered, which is slow.
    #[inline]
    pub(crate) fn has_registration_due(&self) -> bool {
        self.connection.ready().is_some()
            && (self.lender.has_chunks_due()
                || self.mover.next_to_register().is_some()
                || self.region_keys.has_pending_exports())
    }

    /// Whether polls must work on it though no frame comes.
    pub(crate) fn needs_polling(&self) -> bool {
        self.mover.has_work() || self.has_registration_due() || self.wants_connection()
    }

    /// Whether a write to some of these bytes is under way, or may have been put back into the queue.
    #[inline(never)]
    pub(crate) fn holds_back(&self, start: RemoteAddress, len: usize, in_flight: Option<&InFlight>) -> bool {
        in_flight.is_some_and(InFlight::is_backlogged)
            || self.mover.writes.holds_back(RemoteRange { start, len: len as u64 })
    }

    /// Has the next finished work wake the helper thread.
    pub(crate) fn arm(&self) {
        if let Some(bulk) = self.connection.ready() {
            bulk.arm();
        }
    }

    /// Does what is due once a second. Returns true if a poll must look at the connection.
    pub(crate) fn count_second(&mut self) -> bool {
        self.was_rma_declined = false;
        self.offers.shrink();
        self.mover.shrink();
        self.lender.shrink();
        self.connection.count_second();
        self.connection.alert().is_some() || self.connection.ready().is_some_and(|bulk| bulk.has_notices())
    }

    fn access_end(&self, is_on_device: bool) -> Option<AccessEnd> {
        Some(self.connection.ready()?.access_end(is_on_device))
    }

    /// Whether the peer has access to our memory that only the peer itself can end.
    fn has_irrevocable_loans(&self) -> bool {
        [false, true].into_iter().any(|is_on_device| {
            self.access_end(is_on_device) == Some(AccessEnd::PeersEnd)
                && self.lender.has_keys_out_to(is_on_device)
        })
    }

    /// Whether the peer may be copying our memory in a way that we cannot stop.
    pub(crate) fn is_peer_copying(&self) -> bool {
        self.has_irrevocable_loans() || self.connection.ready().is_some_and(|bulk| bulk.is_peer_copying())
    }

    /// Destroys the connection. Nothing else stops work that has been posted, or takes back a key that is kept.
    pub(crate) fn disconnect(&mut self, in_flight: &mut InFlight) {
        let was_ready = self.connection.ready().is_some();
        if self.has_irrevocable_loans() {
            in_flight.revocation = Some(Revocation::Queued);
        }
        self.connection.end(in_flight);
        if was_ready {
            self.on_connection_ended(in_flight);
        }
    }

    /// Forgets all the keys, the peer's and ours.
    pub(crate) fn on_connection_ended(&mut self, in_flight: &mut InFlight) {
        self.mover.on_connection_ended(in_flight);
        self.lender.on_connection_ended();
        self.offers.forget_keys();
        self.region_keys.forget_keys();
    }

    /// Has all our transfers start again in frames. There must be no connection.
    pub(crate) fn fall_back(&mut self, in_flight: &mut InFlight) {
        self.mover.give_up(self.mover.list(|_| true), in_flight);
        self.region_keys.forget_keys();
    }

    /// Ends all access, ours and the peer's, for an endpoint that is closing.
    pub(crate) fn close(mut self, in_flight: &mut InFlight) {
        self.disconnect(in_flight);
        self.fall_back(in_flight);
    }

    /// Ends all access to the buffers of some operations, and puts those back to where they were before the bulk layer
    /// took them.
    pub(crate) fn withdraw(&mut self, is_withdrawn: impl Fn(&Operation) -> bool, in_flight: &mut InFlight) {
        let is_among =
            |id: OperationId, in_flight: &InFlight| in_flight.operations.get(id).is_some_and(&is_withdrawn);
        let sends =
            self.lender.list(|memory| matches!(memory, LentMemory::Send(id) if is_among(id, in_flight)));
        let moving =
            self.mover.list(|transfer| transfer.has_work_posted() && is_among(transfer.operation, in_flight));
        // The peer would otherwise read memory that has been reused, and take it for the message.
        if !moving.is_empty() || sends.iter().any(|&number| self.lender.has_keys_out(number)) {
            self.disconnect(in_flight);
        }
        for number in sends {
            self.lender.remove(number);
            in_flight.push_bulk(BulkFrame::Decline { transfer: number });
        }
        self.mover.give_up(self.mover.list(|transfer| is_among(transfer.operation, in_flight)), in_flight);
    }

    /// Drops the registrations of a region that are in use for this peer. Those of one that `is_message` are kept
    /// beyond its scope.
    pub(crate) fn withdraw_region(&mut self, key: u64, is_message: bool, in_flight: &mut InFlight) {
        let has_keys_out = |&number: &u64| self.lender.has_keys_out(number);
        let outlasts_region = |is_on_device| self.access_end(is_on_device) != Some(AccessEnd::Scope);
        if (is_message || outlasts_region(false) || outlasts_region(true))
            && (self.region_keys.is_exported(key) || self.lender.list_in_region(key).iter().any(has_keys_out))
        {
            self.disconnect(in_flight);
        }
        self.lender.withdraw_region(key, in_flight);
        self.region_keys.revoke(key, in_flight);
    }
}
