//! The protocol's one way in.

use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use crate::completion::{Address, Counter, Flags};
use crate::error::Result;
use crate::stat;
use crate::transport::Transport;
use crate::transport::frame::EndpointIndex;
use crate::transport::name::Name;

use super::address_vector::{AddressOptions, AddressTable};
use super::connection::traffic;
use super::endpoint::{Endpoint, EndpointConfig};
use super::endpoint_mut::EndpointMut;
use super::handles::{AddressVectorHandle, EndpointHandle, SharedReceivesHandle};
use super::lease::RegionSource;
use super::multiplexer::{Multiplexer, Shared};
use super::pressure::{self, Presence, ProgressModel};
use super::regions::RegionOptions;
use super::request::{Filter, Receive};
use super::shared_receives::SharedReceivesMut;
use super::{close, receive, snapshot};

/// The endpoints of one domain, with their transports, address vectors and regions.
///
/// It has no thread, lock or clock of its own. Its owner calls it:
///
/// - to open things: [`Self::open_endpoint`], [`Self::open_address_vector`], [`Self::register`] and so on;
/// - to post operations, through [`Self::endpoint`]. Their outcomes go to the queues and counters that are bound there;
/// - to make progress: [`Self::progress`] as often as it likes, [`Self::service`] about ten times a second, and
///   [`Self::check_liveness`] once a second. Before it stops doing so for a while, it calls [`Self::arm`].
///
/// An endpoint ends with [`EndpointMut::begin_close`], then [`EndpointMut::continue_close`] between calls of
/// [`Self::progress`] until that is done, and then [`Self::remove_endpoint`].
pub struct Engine<T> {
    multiplexers: Slab<Multiplexer<T>>,
    shared: Shared,
}

impl<T> Default for Engine<T> {
    fn default() -> Self {
        Self { multiplexers: Slab::new(), shared: Shared::default() }
    }
}

impl<T: Transport> Engine<T> {
    /// Returns an engine without endpoints that has copies of this one's address vectors and regions. The same calls to
    /// both then give the same handles and addresses.
    pub(crate) fn with_same_resources(&self) -> Self {
        let mut engine = Self::default();
        engine.shared.resources.address_vectors = self.shared.resources.address_vectors.clone();
        engine.shared.resources.regions = self.shared.resources.regions.lend_again();
        engine
    }

    /// Puts a new endpoint on the first transport for which `try_share` returns true, or else on the one that `open`
    /// returns. Both are told the endpoint's index.
    pub fn open_endpoint(
        &mut self,
        config: EndpointConfig,
        mut try_share: impl FnMut(&mut T, EndpointIndex) -> Result<bool>,
        open: impl FnOnce(EndpointIndex) -> Result<T>,
    ) -> Result<EndpointHandle> {
        let index = self.shared.endpoints.vacant_key();
        let mut chosen = None;
        for (candidate, multiplexer) in &mut self.multiplexers {
            if try_share(&mut multiplexer.transport, index)? {
                chosen = Some(candidate);
                break;
            }
        }
        let multiplexer = match chosen {
            Some(multiplexer) => multiplexer,
            None => self.multiplexers.insert(Multiplexer::new(open(index)?, config.is_hub)),
        };
        self.multiplexers[multiplexer].endpoints.push(index);
        let handle = EndpointHandle::new(index, multiplexer);
        self.shared.endpoints.insert(Endpoint::new(handle, config));
        Ok(handle)
    }

    /// Returns `None` if the endpoint has been removed.
    #[inline(always)]
    pub fn endpoint(&mut self, handle: EndpointHandle) -> Option<EndpointMut<'_, T>> {
        let multiplexer = self.multiplexers.get_mut(handle.multiplexer())?;
        let index = handle.index();
        self.shared.endpoints.contains(index).then_some(EndpointMut {
            multiplexer,
            shared: &mut self.shared,
            index,
        })
    }

    /// The fast path of [`EndpointMut::receive`], to the first context. It is here because it needs no transport.
    /// `flags` are those of the receive, which is made only if it is posted.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        handle: EndpointHandle,
        filter: Filter,
        flags: Flags,
        receive: impl FnOnce() -> Receive,
    ) -> bool {
        let Some(endpoint) = self.shared.endpoints.get_mut(handle.index()) else { return false };
        receive::try_post(endpoint, &self.shared.resources, filter, flags, receive)
    }

    /// Does the same for the connection that `filter` names.
    #[inline(always)]
    pub fn try_receive_connected(
        &mut self,
        handle: EndpointHandle,
        filter: Filter,
        flags: Flags,
        receive: impl FnOnce() -> Receive,
    ) -> bool {
        let Some(endpoint) = self.shared.endpoints.get_mut(handle.index()) else { return false };
        traffic::try_post(endpoint, filter, flags, receive)
    }

    pub fn transports(&self) -> impl Iterator<Item = &T> {
        self.multiplexers.iter().map(|(_, multiplexer)| &multiplexer.transport)
    }

    pub fn endpoint_handles(&self) -> Vec<EndpointHandle> {
        self.shared.endpoints.iter().map(|(_, endpoint)| endpoint.handle).collect()
    }

    /// Drops an endpoint that has closed, and its transport if no other uses that.
    pub fn remove_endpoint(&mut self, handle: EndpointHandle) {
        let Some(multiplexer) = self.multiplexers.get_mut(handle.multiplexer()) else { return };
        let Some((mut scope, transport)) = multiplexer.borrow(&mut self.shared, handle.index()) else {
            return;
        };
        close::remove(&mut scope, transport);
        self.shared.endpoints.remove(handle.index());
        multiplexer.endpoints.retain(|&index| index != handle.index());
        if multiplexer.endpoints.is_empty() {
            self.multiplexers.remove(handle.multiplexer());
        }
    }

    /// Takes in what has arrived, and sends what is queued. Returns true if anything happened.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        let mut has_worked = false;
        for (_, multiplexer) in &mut self.multiplexers {
            has_worked |= multiplexer.progress(&mut self.shared);
        }
        has_worked
    }

    /// Does the work that is too slow for every poll. `elapsed` is given when timers are due.
    pub fn service(&mut self, elapsed: Option<Duration>) {
        for (_, multiplexer) in &mut self.multiplexers {
            multiplexer.service(&mut self.shared, elapsed);
        }
    }

    /// Checks on every peer that something waits for, and frees what idle channels hold.
    pub fn check_liveness(&mut self, model: ProgressModel) {
        for (_, multiplexer) in &mut self.multiplexers {
            multiplexer.check_liveness(&mut self.shared, model);
        }
    }

    /// Has anything that would let it make progress wake the helper thread. Call [`Self::progress`] once more afterwards.
    pub fn arm(&mut self) {
        for (_, multiplexer) in &mut self.multiplexers {
            multiplexer.arm();
        }
    }

    pub fn disarm(&mut self) {
        for (_, multiplexer) in &mut self.multiplexers {
            multiplexer.transport.disarm();
        }
    }

    /// While this holds, call [`Self::note_presence`] every millisecond or so in which the application waits.
    pub fn has_stopped_senders(&self) -> bool {
        self.shared.endpoints.iter().any(|(_, endpoint)| endpoint.budget.has_stopped_senders())
    }

    /// Says that the application is waiting, so that what it waits for is not held back for good.
    pub fn note_presence(&mut self) {
        for (_, multiplexer) in &mut self.multiplexers {
            multiplexer.for_each_endpoint(&mut self.shared, |scope, transport| {
                pressure::note_presence(scope, transport, Presence::Poll);
            });
        }
    }

    /// Describes each endpoint, with at most `limit` operations in each list. `describe` gives the transport's part.
    pub fn snapshot(
        &mut self,
        limit: usize,
        describe: impl Fn(&T, EndpointIndex) -> stat::Endpoint,
    ) -> Vec<stat::Endpoint> {
        let mut snapshots = Vec::new();
        for (_, multiplexer) in &mut self.multiplexers {
            multiplexer.for_each_endpoint(&mut self.shared, |scope, transport| {
                let mut endpoint = describe(transport, scope.endpoint.index());
                snapshot::fill(scope, transport.directory(), limit, &mut endpoint);
                snapshots.push(endpoint);
            });
        }
        snapshots
    }

    pub fn open_address_vector(&mut self, options: AddressOptions) -> AddressVectorHandle {
        AddressVectorHandle(self.shared.resources.address_vectors.insert(AddressTable::new(options)))
    }

    /// No endpoint may be bound to it any more.
    pub fn close_address_vector(&mut self, handle: AddressVectorHandle) {
        self.shared.resources.address_vectors.remove(handle.0);
    }

    pub fn insert_address(&mut self, handle: AddressVectorHandle, name: Name) -> Address {
        self.shared.resources.address_vectors[handle.0].insert(name)
    }

    pub fn remove_address(&mut self, handle: AddressVectorHandle, address: Address) -> Result<()> {
        let table = &mut self.shared.resources.address_vectors[handle.0];
        let name = table.remove(address)?;
        for (_, endpoint) in &mut self.shared.endpoints {
            if endpoint.address_vector == Some(handle) {
                endpoint.peers.forget_address(address, &name, table);
            }
        }
        Ok(())
    }

    /// Has completions show `id` for the sender at `address`.
    pub fn set_user_id(&mut self, handle: AddressVectorHandle, address: Address, id: Address) -> Result<()> {
        self.shared.resources.address_vectors[handle.0].set_user_id(address, id)
    }

    pub(crate) fn address_table(&self, handle: AddressVectorHandle) -> &AddressTable {
        &self.shared.resources.address_vectors[handle.0]
    }

    /// Lets peers reach a region by `key`.
    pub fn register(&mut self, key: u64, options: RegionOptions) -> Result<()> {
        self.shared.resources.regions.insert(key, options)
    }

    /// Lets peers reach the regions of `source` too.
    pub(crate) fn share_regions(&mut self, source: Box<dyn RegionSource>) {
        self.shared.resources.regions.source = Some(source);
    }

    /// No peer touches the region any more, once [`Self::is_revoking`] is false.
    pub fn deregister(&mut self, key: u64) {
        self.withdraw_from_bulk(key);
        self.shared.resources.regions.remove(key);
    }

    /// Whether some peer has yet to stop copying the device memory of a region or a context that has been closed. Make
    /// progress until none has, which ends at the latest when that peer dies.
    pub fn is_revoking(&mut self) -> bool {
        self.multiplexers.iter_mut().any(|(_, Multiplexer { channels, transport, .. })| {
            channels.peers_with_bulk().into_iter().any(|peer| channels.get(peer).is_revoking(transport, peer))
        })
    }

    /// Has each write to a region counted.
    pub fn bind_region_counter(&mut self, key: u64, counter: Arc<Counter>) {
        // Writes by a remote key would go uncounted.
        self.withdraw_from_bulk(key);
        self.shared.resources.regions.bind_counter(key, counter);
    }

    fn withdraw_from_bulk(&mut self, key: u64) {
        let is_message = self.shared.resources.regions.is_message(key);
        for (_, multiplexer) in &mut self.multiplexers {
            for peer in multiplexer.channels.peers_with_bulk() {
                let (bulk, in_flight) = multiplexer.channels.schedule_bulk(peer);
                bulk.withdraw_region(key, is_message, in_flight);
            }
        }
    }

    pub fn open_shared_receives(&mut self) -> SharedReceivesHandle {
        SharedReceivesHandle(self.shared.resources.shared_receives.insert(Default::default()))
    }

    /// No endpoint may be bound to it any more.
    pub fn close_shared_receives(&mut self, handle: SharedReceivesHandle) {
        let resources = &mut self.shared.resources;
        for mut posted in resources.shared_receives.remove(handle.0).classes {
            for (_, receive) in posted.extract(|_| true) {
                resources.multi_receives.release(&receive);
            }
        }
    }

    pub fn shared_receives(&mut self, handle: SharedReceivesHandle) -> SharedReceivesMut<'_, T> {
        SharedReceivesMut { multiplexers: &mut self.multiplexers, shared: &mut self.shared, handle }
    }
}
