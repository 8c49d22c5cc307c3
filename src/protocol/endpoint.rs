//! The state of an endpoint, and the view of it that the protocols work on.

use std::sync::Arc;

use hashbrown::HashSet;
use slab::Slab;

use crate::bulk::Access;
use crate::completion::Address;
use crate::error::Result;
use crate::sys::signal::Signal;
use crate::transport::frame::{EndpointIndex, Peer, Violation};
use crate::transport::name::{Name, PeerKey};
use crate::transport::secret::SecretTag;

use super::address_vector::{AddressTable, Replica, unknown_address};
use super::budget::Budget;
use super::channel::Channels;
use super::collective::groups::Groups;
use super::completions::Completions;
use super::connection::frame::Ticket;
use super::connection::table::{Connection, Connections, Phase};
use super::events::ActiveState;
use super::frame::Refusal;
use super::handles::{AddressVectorHandle, EndpointHandle};
use super::headers::RmaHeader;
use super::limits::{ContextIndex, FIRST_CONNECTION};
use super::matching::matcher::{Matcher, ReceiveOptions, SharedQueues};
use super::matching::multi_receive::MultiReceives;
use super::matching::posted::Posted;
use super::peers::Peers;
use super::regions::{RegionRange, Regions};
use super::request::Receive;

/// What a completion says of its sender. Either but the first costs a lookup.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sources {
    #[default]
    Hidden,
    Shown,
    /// A sender that is not in the address vector makes the completion an error, which has the sender's name.
    Required,
}

/// What is fixed when an endpoint is opened.
#[derive(Debug, Default)]
pub struct EndpointConfig {
    pub sources: Sources,
    /// Peers may do this with the domain's regions, as far as each region allows it too.
    pub remote_access: Access,
    pub auth_key: SecretTag,
    /// Its reads and writes take effect in the order of posting, among themselves and with its sends.
    pub keeps_order: bool,
    /// Its program takes messages to be lost and repeats them, so a send must not wait for a receive that may never come.
    pub has_datagrams: bool,
    /// It carries connections and nothing else.
    pub is_hub: bool,
    /// The value of `FI_RSFAB_UNEXPECTED_LIMIT`.
    pub unexpected_limit: usize,
    /// With this the endpoint carries active messages and nothing else. It fires when the application should poll.
    pub active_signal: Option<Arc<Signal>>,
}

/// A reliable-datagram endpoint or a hub of connections: all of its state that does not belong to one session. The protocols change it through
/// a [`Scope`].
pub(super) struct Endpoint {
    pub handle: EndpointHandle,
    pub peers: Peers,
    pub matcher: Matcher,
    pub completions: Completions,
    pub budget: Budget,
    pub groups: Groups,
    pub connections: Connections,
    pub active: Option<ActiveState>,

    pub address_vector: Option<AddressVectorHandle>,
    pub address_replica: Option<Box<Replica>>,
    /// Each connection has its own.
    pub receiving: ReceiveOptions,
    pub sources: Sources,
    pub remote_access: Access,
    pub auth_key: SecretTag,
    pub keeps_order: bool,
    pub has_datagrams: bool,

    /// At the last check of liveness, receives were waiting for these peers, which had no session.
    pub awaited_without_session: HashSet<PeerKey>,
    pub is_closing: bool,
}

impl Endpoint {
    pub(super) fn new(handle: EndpointHandle, config: EndpointConfig) -> Self {
        let budget = match config.active_signal {
            Some(_) => Budget::for_active_messages(handle.index(), config.unexpected_limit),
            None if config.has_datagrams => Budget::for_datagrams(handle.index(), config.unexpected_limit),
            None => Budget::new(handle.index(), config.unexpected_limit),
        };
        Self {
            handle,
            peers: Peers::default(),
            matcher: Matcher::default(),
            completions: Completions::default(),
            budget,
            groups: Groups::default(),
            connections: Connections::new(config.is_hub),
            active: config.active_signal.map(ActiveState::new),
            address_vector: None,
            address_replica: None,
            receiving: ReceiveOptions::default(),
            keeps_order: config.keeps_order,
            has_datagrams: config.has_datagrams,
            sources: config.sources,
            remote_access: config.remote_access,
            auth_key: config.auth_key,
            awaited_without_session: HashSet::new(),
            is_closing: false,
        }
    }

    #[inline(always)]
    pub(super) fn index(&self) -> EndpointIndex {
        self.handle.index()
    }

    #[inline(always)]
    pub(super) fn receiving(&mut self, context_index: ContextIndex) -> &mut ReceiveOptions {
        self.connections.get_mut(context_index).map_or(&mut self.receiving, |known| &mut known.receiving)
    }

    /// Checks that `peer` may send requests for a context.
    #[inline(always)]
    pub(super) fn check_context(
        &self,
        peer: Peer,
        context_index: ContextIndex,
    ) -> std::result::Result<(), Violation> {
        let is_known = if self.connections.is_hub {
            self.connections.get(context_index).is_some_and(|connection| connection.hears(peer))
        } else {
            context_index < FIRST_CONNECTION
        };
        if is_known { Ok(()) } else { Err(Violation(&"a request for a connection that it does not have")) }
    }

    /// Checks that the endpoint serves this kind of remote access. The region is checked apart.
    #[inline(always)]
    pub(super) fn admit(
        &self,
        access: Access,
        context_index: ContextIndex,
    ) -> std::result::Result<(), Refusal> {
        let is_open = |connection: &Connection| connection.phase == Phase::Open;
        if self.is_closing
            || self.connections.is_hub && !self.connections.get(context_index).is_some_and(is_open)
        {
            Err(Refusal::Closing)
        } else if !self.remote_access.contains(access) {
            Err(Refusal::Forbidden)
        } else {
            Ok(())
        }
    }

    /// Makes all the checks of a peer's request, and returns the memory that it is for.
    #[inline(always)]
    pub(super) fn open_region<'a>(
        &self,
        regions: &'a mut Regions,
        header: &RmaHeader,
        access: Access,
    ) -> std::result::Result<RegionRange<'a>, Refusal> {
        self.admit(access, header.context_index)?;
        regions.open(header, access, self.auth_key)
    }
}

/// What the endpoints of a domain share.
#[derive(Debug, Default)]
pub(super) struct Resources {
    pub address_vectors: Slab<AddressTable>,
    pub regions: Regions,
    pub shared_receives: Slab<SharedQueues>,
    pub multi_receives: MultiReceives,
    /// It stands in for the address vector of an endpoint that has none yet.
    no_addresses: AddressTable,
}

impl Resources {
    #[inline(always)]
    pub(super) fn bound_addresses(&self, endpoint: &Endpoint) -> Option<&AddressTable> {
        self.address_vectors.get(endpoint.address_vector?.0)
    }

    #[inline(always)]
    pub(super) fn addresses(&self, endpoint: &Endpoint) -> &AddressTable {
        self.bound_addresses(endpoint).unwrap_or(&self.no_addresses)
    }
}

/// All that one endpoint's work can change, borrowed for one call or one frame.
///
/// It has no transport. So the code that handles a frame cannot send: it queues its replies on the channel, and they
/// leave when the poll returns.
pub(super) struct Scope<'a> {
    pub endpoint: &'a mut Endpoint,
    /// These include the channels of the other endpoints on the same transport.
    pub channels: &'a mut Channels,
    pub resources: &'a mut Resources,
}

impl Scope<'_> {
    #[inline(always)]
    pub(super) fn addresses(&self) -> &AddressTable {
        self.resources.addresses(self.endpoint)
    }

    #[inline(always)]
    pub(super) fn name_at(&self, address: Address) -> Result<&Name> {
        self.addresses().get(address).ok_or_else(|| unknown_address(address))
    }

    /// Returns the key that the messages of the peer at `address` carry.
    #[inline(always)]
    pub(super) fn key_at(&self, address: Address) -> Result<PeerKey> {
        Ok(self.endpoint.peers.key_of(self.name_at(address)?))
    }

    pub(super) fn address_of(&self, key: PeerKey) -> Option<Address> {
        self.endpoint.peers.address_of(key, self.addresses())
    }

    /// Returns the session with the peer at `address`, if a request to it may skip the queue.
    #[inline(always)]
    pub(super) fn clear_session(&self, address: Address) -> Option<Peer> {
        let peer = self.endpoint.peers.session(address)?;
        self.channels.find(peer)?.is_clear().then_some(peer)
    }

    /// Has the next poll start the session that a connection needs.
    pub(super) fn dial_later(&mut self, ticket: Ticket) {
        self.endpoint.connections.to_dial.push(ticket);
        self.channels.schedule_endpoint(self.endpoint.index());
    }

    pub(super) fn shared_queues(&mut self, context_index: ContextIndex) -> Option<&mut SharedQueues> {
        self.resources.shared_receives.get_mut(self.endpoint.receiving(context_index).shared?.0)
    }

    /// Lists the queues of posted receives, each with the index of its context. The shared ones are among them, unless
    /// it is a connection that is bound to those.
    pub(super) fn all_posted(&mut self) -> impl Iterator<Item = (ContextIndex, &mut Posted<Receive>)> {
        let shared = self
            .endpoint
            .receiving
            .shared
            .and_then(|handle| self.resources.shared_receives.get_mut(handle.0));
        let shared = shared.into_iter().flat_map(|shared| &mut shared.classes).map(|posted| (0, posted));
        self.endpoint.matcher.all_posted().chain(shared)
    }
}
