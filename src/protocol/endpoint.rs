//! The state of an endpoint, and the view of it that the protocols work on.

use std::sync::Arc;

use hashbrown::HashSet;
use slab::Slab;

use crate::bulk::Access;
use crate::completion::{Address, Flags};
use crate::error::Result;
use crate::sys::signal::Signal;
use crate::transport::frame::{EndpointIndex, Peer};
use crate::transport::name::{Name, PeerKey};
use crate::transport::secret::SecretTag;

use super::address_vector::{AddressTable, Replica, unknown_address};
use super::budget::Budget;
use super::channel::Channels;
use super::collective::groups::Groups;
use super::completions::Completions;
use super::events::ActiveState;
use super::frame::{Refusal, RmaHeader};
use super::matching::matcher::{Matcher, SharedQueues};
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
    /// The value of `FI_RSFAB_UNEXPECTED_LIMIT`.
    pub unexpected_limit: usize,
    /// With this the endpoint carries active messages and nothing else. It fires when the application should poll.
    pub active_signal: Option<Arc<Signal>>,
}

/// Names an endpoint of an engine, until that endpoint is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndpointHandle {
    endpoint: u32,
    /// The handle holds both indices, so that the fast path's two lookups do not wait for each other.
    multiplexer: u32,
}

impl EndpointHandle {
    /// No engine has this endpoint.
    pub(crate) const NONE: Self = Self { endpoint: u32::MAX, multiplexer: u32::MAX };
    /// A new engine gives this to the first endpoint that it opens.
    pub(crate) const FIRST: Self = Self { endpoint: 0, multiplexer: 0 };

    pub(crate) fn new(endpoint: EndpointIndex, multiplexer: usize) -> Self {
        Self { endpoint: endpoint as u32, multiplexer: multiplexer as u32 }
    }

    /// Returns the index that its transport knows it by.
    #[inline(always)]
    pub fn index(self) -> EndpointIndex {
        self.endpoint as EndpointIndex
    }

    #[inline(always)]
    pub(crate) fn multiplexer(self) -> usize {
        self.multiplexer as usize
    }

    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.endpoint) | u64::from(self.multiplexer) << 32
    }

    #[inline(always)]
    pub(crate) fn from_bits(bits: u64) -> Self {
        Self { endpoint: bits as u32, multiplexer: (bits >> 32) as u32 }
    }
}

/// Names an address vector of an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressVectorHandle(pub(crate) usize);

/// Names a shared receive context of an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedReceivesHandle(pub(crate) usize);

/// A reliable-datagram endpoint: all of its state that does not belong to one session. The protocols change it through
/// a [`Scope`].
pub(super) struct Endpoint {
    pub handle: EndpointHandle,
    pub peers: Peers,
    pub matcher: Matcher,
    pub completions: Completions,
    pub budget: Budget,
    pub groups: Groups,
    pub active: Option<ActiveState>,

    pub address_vector: Option<AddressVectorHandle>,
    pub address_replica: Option<Box<Replica>>,
    pub shared_receives: Option<SharedReceivesHandle>,
    /// These are added to the flags of every receive, for the sake of the shared ones. Whether those are reported
    /// depends on the endpoint that fills them.
    pub forced_receive_flags: Flags,
    pub sources: Sources,
    pub remote_access: Access,
    pub auth_key: SecretTag,

    /// At the last check of liveness, receives were waiting for these peers, which had no session.
    pub awaited_without_session: HashSet<PeerKey>,
    pub is_closing: bool,
}

impl Endpoint {
    pub(super) fn new(handle: EndpointHandle, config: EndpointConfig) -> Self {
        let budget = match config.active_signal {
            Some(_) => Budget::for_active_messages(handle.index(), config.unexpected_limit),
            None => Budget::new(handle.index(), config.unexpected_limit),
        };
        Self {
            handle,
            peers: Peers::default(),
            matcher: Matcher::default(),
            completions: Completions::default(),
            budget,
            groups: Groups::default(),
            active: config.active_signal.map(ActiveState::new),
            address_vector: None,
            address_replica: None,
            shared_receives: None,
            forced_receive_flags: Flags::empty(),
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

    /// Checks that the endpoint serves this kind of remote access. The region is checked apart.
    #[inline(always)]
    pub(super) fn admit(&self, access: Access) -> std::result::Result<(), Refusal> {
        if self.is_closing {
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
        self.admit(access)?;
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

    pub(super) fn shared_queues(&mut self) -> Option<&mut SharedQueues> {
        self.resources.shared_receives.get_mut(self.endpoint.shared_receives?.0)
    }

    /// Lists the queues of posted receives, the shared ones too, each with the index of its context.
    pub(super) fn all_posted(&mut self) -> impl Iterator<Item = (u8, &mut Posted<Receive>)> {
        let shared =
            self.endpoint.shared_receives.and_then(|handle| self.resources.shared_receives.get_mut(handle.0));
        let shared = shared.into_iter().flat_map(|shared| &mut shared.classes).map(|posted| (0, posted));
        self.endpoint.matcher.all_posted().chain(shared)
    }
}
