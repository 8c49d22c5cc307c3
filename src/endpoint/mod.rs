//! A reliable-datagram endpoint: matched messages and RMA over any path.

mod addresses;
mod arrivals;
mod budget;
mod closing;
mod departures;
mod inbox;
mod liveness;
mod matching;
mod receive;
mod regions;
mod reports;
mod routes;
mod session;
mod transmit;
mod wire;

use std::time::Duration;

use hashbrown::HashSet;
use slab::Slab;

pub use addresses::AddressVector;
pub use inbox::Receive;
pub use receive::Filter;
pub use regions::{Region, Regions, Remote};
pub use reports::{COUNTED_EVENTS, Reports, Ticket};
pub use session::{Operation, Target};

use crate::completion::{Address, Flags};
use crate::error::{Error, Result};
use crate::path::Transport;
use crate::path::frame::Peer;
use crate::path::name::{EndpointId, Name};
use crate::settings::Settings;

use arrivals::Arrivals;
use budget::InjectPacer;
use inbox::{Inbox, Outlet};
use routes::Routes;
use session::Sessions;

pub const INJECT_LIMIT: usize = 4 << 10;
/// Longer messages are offered, and move only once they are matched.
const LONG_LIMIT: usize = 32 << 10;

/// What the endpoints of a domain share.
#[derive(Debug, Default)]
pub struct Resources {
    pub address_vectors: Slab<AddressVector>,
    pub regions: Regions,
    /// Stands in for the address vector of an endpoint that has none yet.
    no_addresses: AddressVector,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Completions name the sender's address, which costs a lookup.
    pub reports_source: bool,
    /// [`Flags::REMOTE_READ`] and [`Flags::REMOTE_WRITE`].
    pub remote_access: Flags,
}

pub struct Endpoint {
    transport: Transport,
    routes: Routes,
    sessions: Sessions,
    inbox: Inbox,
    pub reports: Reports,
    /// An index into [`Resources::address_vectors`].
    pub address_vector: Option<usize>,
    remote_access: Flags,
    closing: bool,
    /// Payload sent since a send last polled.
    bytes_unheard: usize,
    pacer: InjectPacer,
    /// Peers without a session, for which a receive was waiting at the last review.
    awaited_strangers: HashSet<EndpointId>,
}

impl Endpoint {
    pub(crate) fn new(transport: Transport, settings: &Settings, options: Options) -> Self {
        Self {
            transport,
            routes: Routes::default(),
            sessions: Sessions::default(),
            inbox: Inbox::new(settings.unexpected_limit, options.reports_source),
            reports: Reports::default(),
            address_vector: None,
            remote_access: options.remote_access,
            closing: false,
            bytes_unheard: 0,
            pacer: InjectPacer::default(),
            awaited_strangers: HashSet::new(),
        }
    }

    pub fn name(&self) -> &Name {
        self.transport.name()
    }

    /// A multi-receive buffer is released once it has less room than this.
    pub fn least_multi_receive(&mut self) -> &mut usize {
        &mut self.inbox.least_multi_receive
    }

    #[inline(always)]
    fn addresses<'a>(&self, resources: &'a Resources) -> Result<&'a AddressVector> {
        let addresses = self.address_vector.and_then(|index| resources.address_vectors.get(index));
        addresses.ok_or_else(|| Error::BadState("the endpoint has no address vector"))
    }

    /// `gone` is the peer, unless another address still names it.
    pub(crate) fn forget_address(&mut self, address: Address, gone: Option<EndpointId>) {
        self.routes.forget_address(address);
        gone.and_then(|id| self.routes.departed.remove(&id));
    }

    #[inline(always)]
    fn split<'a>(&'a mut self, resources: &'a mut Resources) -> (&'a mut Transport, Arrivals<'a>) {
        let addresses = self.address_vector.and_then(|index| resources.address_vectors.get(index));
        let addresses = addresses.unwrap_or(&resources.no_addresses);
        let arrivals = Arrivals {
            inbox: &mut self.inbox,
            outlet: Outlet { reports: &self.reports, sessions: &mut self.sessions, addresses },
            routes: &mut self.routes,
            regions: &mut resources.regions,
            remote_access: self.remote_access,
            closing: self.closing,
        };
        (&mut self.transport, arrivals)
    }

    /// True if anything happened.
    #[inline(always)]
    pub(crate) fn progress(&mut self, resources: &mut Resources) -> bool {
        let (transport, mut arrivals) = self.split(resources);
        transport.poll(&mut arrivals) | (self.sessions.any_active() && self.advance_active(resources))
    }

    #[inline(never)]
    fn advance_active(&mut self, resources: &mut Resources) -> bool {
        let mut any = false;
        self.sessions.advance_active(|peer, session| {
            any |= departures::advance(
                (peer, session),
                &mut self.transport,
                &self.reports,
                &mut resources.regions,
            );
        });
        any
    }

    fn advance_peer(&mut self, resources: &mut Resources, peer: Peer) {
        let session = self.sessions.get(peer);
        departures::advance((peer, session), &mut self.transport, &self.reports, &mut resources.regions);
    }

    /// The work that is too slow for every poll. `elapsed` is given when a tick is due.
    pub(crate) fn service(&mut self, resources: &mut Resources, elapsed: Option<Duration>) {
        let (transport, mut arrivals) = self.split(resources);
        transport.service(&mut arrivals);
        if let Some(elapsed) = elapsed {
            transport.tick(elapsed);
        }
    }

    /// Has anything that could advance this endpoint wake the helper. Poll once more afterwards.
    pub(crate) fn doze(&mut self, resources: &mut Resources) {
        let (transport, mut arrivals) = self.split(resources);
        transport.doze(&mut arrivals);
    }

    pub(crate) fn rouse(&mut self) {
        self.transport.rouse();
    }
}
