//! A reliable-datagram endpoint: matched messages and RMA over any path.

mod addresses;
mod answers;
mod arrivals;
mod atomics;
mod budget;
mod closing;
mod collective;
mod departures;
mod direct;
mod inbox;
mod limits;
mod liveness;
mod matching;
mod multi_receive;
mod outlet;
mod pressure;
mod receive;
mod regions;
mod reports;
mod routes;
mod session;
mod shared_receives;
mod snapshot;
mod transmit;
mod wire;

use std::time::Duration;

use hashbrown::HashSet;
use slab::Slab;

pub use addresses::AddressVector;
pub use atomics::{ATOMIC_LIMIT, Atomic};
pub use collective::{Collective, Joined, Pattern};
pub use inbox::Receive;
pub use outlet::Sources;
pub(crate) use pressure::Presence;
pub use receive::Filter;
pub use regions::{Region, Regions, Remote};
pub use reports::{Bindings, COUNTED_EVENTS, Reports, Route, Ticket};
pub use session::{Operation, Target};
pub use shared_receives::{Sharers, Sharing};
pub use wire::CONTEXTS;

use crate::completion::{Address, Flags};
use crate::settings::{Paths, Settings};
use crate::transport::Transport as _;
use crate::transport::frame::Peer;
use crate::transport::name::{Name, PeerKey};
use crate::transport::secret::SecretTag;
use crate::transport::{Identity, SystemTransport};

use arrivals::{Arrivals, Intake};
use collective::Collectives;
use direct::Direct;
use inbox::Inbox;
use multi_receive::Shares;
use routes::Routes;
use session::Sessions;
use shared_receives::SharedReceives;

pub const INJECT_LIMIT: usize = 4 << 10;

/// What the endpoints of a domain share.
#[derive(Debug, Default)]
pub struct Resources {
    pub address_vectors: Slab<AddressVector>,
    pub regions: Regions,
    pub shared_receives: Slab<SharedReceives>,
    shares: Shares,
    /// Stands in for the address vector of an endpoint that has none yet.
    no_addresses: AddressVector,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub identity: Identity,
    pub sources: Sources,
    /// [`Flags::REMOTE_READ`] and [`Flags::REMOTE_WRITE`].
    pub remote_access: Flags,
}

/// All of an endpoint that a frame can change.
pub struct Ledger {
    routes: Routes,
    sessions: Sessions,
    inbox: Inbox,
    pub reports: Reports,
    /// An index into [`Resources::address_vectors`].
    pub address_vector: Option<usize>,
    pub sharing: Option<Sharing>,
    collectives: Collectives,
    sources: Sources,
    remote_access: Flags,
    auth_key: SecretTag,
    closing: bool,
}

pub struct Endpoint {
    transport: SystemTransport,
    pub ledger: Ledger,
    /// What has been sent since a send last polled.
    bytes_unheard: usize,
    /// Peers without a session, for which a receive was waiting at the last review.
    awaited_strangers: HashSet<PeerKey>,
}

impl Endpoint {
    pub(crate) fn new(transport: SystemTransport, settings: &Settings, options: Options) -> Self {
        Self {
            transport,
            ledger: Ledger {
                routes: Routes::default(),
                sessions: Sessions::default(),
                inbox: Inbox::new(settings.unexpected_limit),
                sharing: None,
                collectives: Collectives::default(),
                sources: options.sources,
                reports: Reports::default(),
                address_vector: None,
                remote_access: options.remote_access,
                auth_key: options.identity.secret.tag(),
                closing: false,
            },
            bytes_unheard: 0,
            awaited_strangers: HashSet::new(),
        }
    }

    pub fn name(&self) -> &Name {
        self.transport.name(0)
    }

    /// Empty until something sent to `address` has made first contact.
    pub fn path_to(&self, address: Address) -> Paths {
        self.ledger.routes.get(address).map_or(Paths::empty(), |peer| self.transport.directory()[peer].path)
    }

    /// A multi-receive buffer is released once it has less room than this.
    pub fn least_multi_receive(&mut self) -> &mut usize {
        &mut self.ledger.inbox.least_multi_receive
    }

    #[inline(always)]
    fn name_at<'a>(&self, resources: &'a Resources, address: Address) -> Option<&'a Name> {
        resources.address_vectors.get(self.ledger.address_vector?)?.get(address)
    }

    /// `gone` is the peer, unless another address still names it.
    pub(crate) fn forget_address(&mut self, address: Address, gone: Option<PeerKey>) {
        self.ledger.routes.forget_address(address);
        if let Some(key) = gone {
            let key = self.ledger.routes.aliases.remove(&key).unwrap_or(key);
            self.ledger.routes.departed.remove(&key);
        }
    }

    /// Ends all access by RDMA to a region that is being closed.
    pub(crate) fn withdraw_region(&mut self, key: u64) {
        for peer in self.ledger.sessions.direct_peers() {
            let (direct, traffic) = self.ledger.sessions.activate_direct(peer);
            direct.withdraw(key, traffic);
        }
    }

    fn split<'a>(&'a mut self, resources: &'a mut Resources) -> (&'a mut SystemTransport, Arrivals<'a>) {
        (&mut self.transport, Arrivals::new(&mut self.ledger, resources))
    }

    /// True if anything happened.
    #[inline(always)]
    pub(crate) fn progress(&mut self, resources: &mut Resources) -> bool {
        self.transport.poll(&mut Intake::new(&mut self.ledger, resources))
            | (self.ledger.sessions.any_active() && self.advance_active(resources))
    }

    #[inline(never)]
    fn advance_active(&mut self, resources: &mut Resources) -> bool {
        let mut any = false;
        self.ledger.sessions.advance_active(|peer, session| {
            any |= departures::advance(
                (peer, session),
                &mut self.transport,
                &self.ledger.reports,
                resources.regions.open_to(self.ledger.auth_key),
                true,
            );
        });
        if self.ledger.collectives.has_news {
            self.advance_collectives(resources);
        }
        any
    }

    fn advance_peer(&mut self, resources: &mut Resources, peer: Peer) {
        let session = self.ledger.sessions.get(peer);
        departures::advance(
            (peer, session),
            &mut self.transport,
            &self.ledger.reports,
            resources.regions.open_to(self.ledger.auth_key),
            false,
        );
    }

    /// The work that is too slow for every poll. `elapsed` is given when a tick is due.
    pub(crate) fn service(&mut self, resources: &mut Resources, elapsed: Option<Duration>) {
        self.transport.service(&mut Intake::new(&mut self.ledger, resources), elapsed);
    }

    /// Has anything that could advance this endpoint wake the helper. Poll once more afterwards.
    pub(crate) fn arm(&mut self, resources: &mut Resources) {
        self.transport.arm(&mut Intake::new(&mut self.ledger, resources));
        self.ledger.sessions.active_direct().for_each(Direct::arm);
    }

    pub(crate) fn disarm(&mut self) {
        self.transport.disarm();
    }
}
