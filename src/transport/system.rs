//! The transport that ships: shared memory on one host, and the network between hosts.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashSet;

use crate::error::{Fault, Result};
use crate::progress::HelperHandle;
use crate::settings::{Paths, Settings};
use crate::sys::span::Span;

use super::directory::Directory;
use super::frame::{EndpointIndex, MAX_PAYLOAD, Payload, Peer, SequenceNumber, SessionEnd, Sink};
use super::interface::{CloseMode, CloseRequest, Host, PathLimits, Purpose, Transport};
use super::name::Name;
use super::network::Network;
use super::secret::Secret;
use super::shm::Shm;
use super::verbs::Link;
use super::verify::{self, Verifying};

/// Up to here a copy costs less than the round trip of a rendezvous.
const EAGER_LIMIT: usize = 32 << 10;
/// Over UDP that round trip takes as long as copying 200 KiB.
const UDP_EAGER_LIMIT: usize = 256 << 10;

/// What the application has asked of an endpoint's paths.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    /// The socket address to be known by. Its IP address and its port may be left unspecified.
    pub address: Option<SocketAddr>,
    pub secret: Secret,
}

/// All the paths of the endpoints that share it.
pub struct SystemTransport {
    pub(super) shm: Shm,
    verifies: bool,
    pub(super) network: Option<Network>,
    pub(super) directory: Directory,
    pub(super) name: Name,
    pub(super) settings: Arc<Settings>,
    pub(super) watch: Arc<HelperHandle>,
    pub(super) silence_warnings: usize,
    /// Each time that it wraps, a poll checks on the helper.
    polls: u8,
    is_closing: bool,
}

impl SystemTransport {
    /// Opens a transport with its first endpoint.
    pub fn open(
        endpoint: EndpointIndex,
        Identity { address, secret }: Identity,
        settings: Arc<Settings>,
        watch: Arc<HelperHandle>,
    ) -> Result<Self> {
        let mut shm = Shm::open(Name::generate(settings.paths - Paths::VERBS)?, secret, &watch)?;
        let name = shm.name;
        let needs_network = settings.paths.intersects(Paths::NETWORK) || address.is_some();
        let network = needs_network
            .then(|| Network::open(name, address, secret, &settings, watch.clone()))
            .transpose()?;
        let name = network.as_ref().map_or(name, |network| *network.name());
        shm.name = name;
        let mut directory = Directory::default();
        directory.endpoint = endpoint;
        Ok(Self {
            shm,
            verifies: settings.verify,
            network,
            directory,
            name,
            settings,
            watch,
            silence_warnings: 0,
            polls: 0,
            is_closing: false,
        })
    }

    /// Adds a further endpoint. Returns false if that needs a transport of its own.
    pub fn try_add_endpoint(&mut self, _endpoint: EndpointIndex, _identity: Identity) -> Result<bool> {
        Ok(false)
    }

    /// Keeps a C handler that overwrites its frame from faulting. Due before the first contact.
    pub fn make_frames_writable(&mut self) {
        self.shm.has_writable_frames = true;
    }

    /// The speed of the RDMA port in use.
    pub fn verbs_gigabits(&self) -> Option<u32> {
        self.network.as_ref()?.verbs_gigabits()
    }

    /// As [`Link::open`]. `None` too if the peer is not on verbs.
    pub fn open_link<T>(&self, peer: Peer) -> Option<Link<T>> {
        self.network.as_ref().filter(|_| !self.verifies)?.open_link(peer, &self.directory[peer])
    }

    #[inline(never)]
    fn send_otherwise(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> bool {
        if !self.verifies {
            return self.network.as_mut().is_some_and(|network| network.send(peer, kind, words, payload));
        }
        let (kind, words) = verify::seal(kind, words, payload);
        self.shm.send(peer, kind, &words, &mut { payload }).is_some()
            || self.network.as_mut().is_some_and(|network| network.send(peer, kind, &words, payload))
    }

    #[inline]
    fn network_owing(&mut self, peer: Peer) -> Option<&mut Network> {
        self.network.as_mut().filter(|network| network.engine.has_unsent(peer))
    }

    #[cold]
    #[inline(never)]
    fn stand_in_for_helper(&mut self, sink: &mut impl Sink) {
        if self.watch.stands_in() {
            self.service(sink, None);
        }
    }

    #[inline(never)]
    fn poll_network(&mut self, sink: &mut impl Sink) -> bool {
        let any = self
            .network
            .as_mut()
            .is_some_and(|network| network.poll(&mut self.directory, &mut Verifying(sink)));
        self.follow_network(sink);
        any
    }

    #[cold]
    fn reap(&mut self, sink: &mut impl Sink) {
        while let Some((peer, record, failure)) = self.directory.remove_fallen() {
            // No operation is left to fail, which is how the application would otherwise hear of it.
            let has_unflushed = |network: &Network| network.engine.unflushed().any(|other| other == peer);
            if self.is_closing
                && failure.fault == Fault::PeerSilent
                && self.network.as_ref().is_some_and(has_unflushed)
            {
                log::warn!("closing an endpoint drops messages that were not acknowledged: {failure}");
            }
            let consumed = self.shm.remove(peer).or_else(|| self.network.as_mut()?.remove(peer));
            let consumed = consumed.unwrap_or_default();
            sink.session_ended(SessionEnd {
                endpoint: record.endpoint,
                peer,
                key: record.key,
                consumed,
                failure,
            });
        }
    }
}

impl Host for SystemTransport {
    fn now(&self) -> Duration {
        Duration::from_nanos(self.watch.alarm.now())
    }

    #[inline]
    fn wake_helper_soon(&self) {
        self.watch.wake_soon();
    }

    fn return_free_memory(&self) {
        crate::sys::process::return_free_memory();
    }
}

impl Transport for SystemTransport {
    #[inline(always)]
    fn directory(&self) -> &Directory {
        &self.directory
    }

    fn name(&self, _endpoint: EndpointIndex) -> &Name {
        &self.name
    }

    fn connect(&mut self, _endpoint: EndpointIndex, name: &Name, purpose: Purpose) -> Peer {
        self.start_session(name, purpose)
    }

    #[inline]
    fn limits(&self, peer: Peer) -> PathLimits {
        let path = self.directory[peer].path;
        let verbs = &self.settings.verbs;
        // Under `FI_RSFAB_VERIFY` everything goes in frames, which have checksums.
        let has_rdma = path == Paths::VERBS && verbs.rc_limit > 0 && !self.verifies;
        PathLimits {
            eager_limit: if path == Paths::UDP { UDP_EAGER_LIMIT } else { EAGER_LIMIT },
            bulk_threshold: has_rdma.then_some(verbs.rdma_threshold),
        }
    }

    #[inline(always)]
    fn send(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> bool {
        self.send_in_place(peer, kind, words, &mut { payload }).is_some()
            || self.send_otherwise(peer, kind, words, payload)
    }

    #[inline(always)]
    fn send_in_place(
        &mut self,
        peer: Peer,
        kind: u16,
        words: &[u64],
        payload: &mut impl Payload,
    ) -> Option<usize> {
        if self.verifies { None } else { self.shm.send(peer, kind, words, payload) }
    }

    #[inline]
    fn stream(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> Option<usize> {
        if self.verifies {
            let part = payload.take(MAX_PAYLOAD);
            return self.send_otherwise(peer, kind, words, part).then_some(part.len());
        }
        self.shm
            .stream(peer, kind, words, payload)
            .or_else(|| self.network.as_mut()?.stream(peer, kind, words, payload))
    }

    #[inline]
    fn end_batch(&mut self, peer: Peer, last_kind: u16) {
        if let Some(network) = self.network_owing(peer) {
            network.settle(peer, last_kind);
        }
    }

    #[inline]
    fn flush(&mut self, peer: Peer) {
        if let Some(network) = self.network_owing(peer) {
            network.flush(peer);
        }
    }

    #[inline]
    fn has_partial_burst(&mut self, peer: Peer) -> bool {
        self.network_owing(peer).is_some()
    }

    fn suspend_run(&mut self, peer: Peer) {
        if let Some(network) = &mut self.network {
            network.engine.suspend_run(peer);
        }
    }

    fn resume_run(&mut self, peer: Peer) {
        if let Some(network) = &mut self.network {
            network.resume_run(peer);
        }
    }

    #[inline(always)]
    fn sent(&mut self, peer: Peer) -> SequenceNumber {
        self.shm.sent(peer).or_else(|| self.network.as_ref()?.engine.sent(peer)).unwrap_or_default()
    }

    #[inline(always)]
    fn consumed(&mut self, peer: Peer) -> SequenceNumber {
        self.shm.consumed(peer).or_else(|| self.network.as_ref()?.engine.consumed(peer)).unwrap_or_default()
    }

    fn is_resending_to(&mut self, peer: Peer) -> bool {
        self.directory[peer].is_on_network() && self.consumed(peer) != self.sent(peer)
    }

    #[inline(always)]
    fn await_room(&mut self, peer: Peer) {
        if self.shm.await_room_if_dozing(peer) {
            self.watch.wake_soon();
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.polls = self.polls.wrapping_add(1);
        if self.polls == 0 {
            self.stand_in_for_helper(sink);
        }
        let mut any = self.shm.poll(&mut self.directory, &mut Verifying(sink));
        if self.network.as_ref().is_some_and(Network::is_in_use) {
            any |= self.poll_network(sink);
        }
        if self.directory.has_fallen() {
            self.reap(sink);
            return true;
        }
        any
    }

    fn service(&mut self, sink: &mut impl Sink, elapsed: Option<Duration>) {
        self.shm.service(&mut self.directory, &self.watch, &mut Verifying(sink));
        self.fall_back();
        if let Some(network) = &mut self.network {
            network.service(&mut self.directory, &mut Verifying(sink));
        }
        self.follow_network(sink);
        if let Some(elapsed) = elapsed {
            self.tick(elapsed);
        }
    }

    fn check_liveness(&mut self, awaited: HashSet<Peer>) {
        self.review(awaited);
    }

    fn arm(&mut self, sink: &mut impl Sink) {
        if self.shm.arm(&mut self.directory, &mut Verifying(sink)) {
            self.watch.wake_soon();
        }
        if let Some(network) = &mut self.network {
            network.arm();
        }
    }

    fn disarm(&mut self) {
        self.shm.disarm();
    }

    fn begin_close(&mut self, _endpoint: EndpointIndex) {
        self.is_closing = true;
    }

    fn continue_close(&mut self, _endpoint: EndpointIndex, request: CloseRequest) -> bool {
        let CloseRequest { mode, is_overdue } = request;
        let Some(network) = &mut self.network else { return true };
        for peer in network.engine.unflushed().filter(|_| is_overdue) {
            log::warn!(
                "closing an endpoint drops messages that {} has not acknowledged",
                self.directory[peer]
            );
        }
        if mode == CloseMode::Silent {
            return is_overdue || network.engine.unflushed().next().is_none();
        }
        network.part(is_overdue, &mut self.directory);
        is_overdue || !network.engine.has_open_sessions()
    }

    fn remove_endpoint(&mut self, _endpoint: EndpointIndex) {}
}

/// What `src/endpoint` and `src/active` call beside the trait.
impl SystemTransport {
    pub fn find(&self, key: super::name::PeerKey) -> Option<Peer> {
        self.directory().find(0, key)
    }

    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.directory().peers(0)
    }

    pub fn describe(&self, peer: Peer) -> impl std::fmt::Display {
        &self.directory()[peer]
    }

    pub fn is_resending(&mut self) -> bool {
        self.peers().collect::<Vec<Peer>>().into_iter().any(|peer| self.is_resending_to(peer))
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub fn patience(&self) -> Duration {
        self.settings.peer_timeout
    }

    pub fn delivered(&mut self) -> u32 {
        let peers: Vec<Peer> = self.peers().collect();
        peers.into_iter().fold(0, |sum, peer| sum.wrapping_add(self.consumed(peer).0))
    }

    pub fn is_on_udp(&self, peer: Peer) -> bool {
        self.limits(peer).eager_limit == UDP_EAGER_LIMIT
    }

    pub fn prefers_rdma(&self, peer: Peer, len: usize) -> bool {
        self.limits(peer).bulk_threshold.is_some_and(|threshold| len >= threshold)
    }
}
