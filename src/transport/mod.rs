//! Reliable, ordered frames to each peer, and each peer's liveness.

mod choice;
pub mod datagram;
pub mod directory;
pub mod fingerprint;
pub mod frame;
mod health;
pub mod name;
mod network;
pub mod secret;
pub(crate) mod shm;
mod snapshot;
pub mod stats;
mod udp;
mod verbs;
mod verify;

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Fault, Result};
use crate::progress::{CloseMode, HelperHandle};
use crate::settings::{Paths, Settings};
use crate::sys::span::Span;

pub use choice::Purpose;
use directory::Directory;
use frame::{MAX_PAYLOAD, Payload, Peer, SequenceNumber, Sink};
use name::{Name, PeerKey};
use network::Network;
use secret::Secret;
use shm::Shm;
pub use verbs::{Link, has_device as has_verbs_device};
use verify::Verifying;

const CLOSED: &str = "closed its endpoint";
const GAVE_UP: &str = "gave up on this endpoint; its log says why";
const OTHER_KEY: &str = "does not have the same auth_key as this endpoint";

/// What the application has asked of an endpoint's paths.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    /// The socket address to be known by. Its IP address and its port may be left unspecified.
    pub address: Option<SocketAddr>,
    pub secret: Secret,
}

/// All the paths of one endpoint.
///
/// A [`Sink`] cannot send while it is handed a frame: it queues its replies and sends them when the poll returns.
/// That is what lets a frame borrow the path's memory safely.
pub struct Transport {
    shm: Shm,
    verifies: bool,
    network: Option<Network>,
    directory: Directory,
    name: Name,
    settings: Arc<Settings>,
    watch: Arc<HelperHandle>,
    silence_warnings: usize,
    /// Each time that it wraps, a poll checks on the helper.
    polls: u8,
    is_closing: bool,
}

impl Transport {
    pub fn open(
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
        Ok(Self {
            shm,
            verifies: settings.verify,
            network,
            directory: Directory::default(),
            name,
            settings,
            watch,
            silence_warnings: 0,
            polls: 0,
            is_closing: false,
        })
    }

    /// Keeps a C handler that overwrites its frame from faulting. Due before the first contact.
    pub fn make_frames_writable(&mut self) {
        self.shm.has_writable_frames = true;
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn find(&self, key: PeerKey) -> Option<Peer> {
        self.directory.find(key)
    }

    /// Empty until first contact has succeeded.
    pub fn path_to(&self, peer: Peer) -> Paths {
        self.directory[peer].path
    }

    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.directory.iter().map(|(peer, _)| peer)
    }

    pub fn describe(&self, peer: Peer) -> impl Display {
        &self.directory[peer]
    }

    /// Sends a frame with fewer than [`frame::MAX_WORDS`] and at most [`MAX_PAYLOAD`]. False if there is no room yet.
    #[inline(always)]
    pub fn send(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> bool {
        self.send_in_place(peer, kind, words, &mut { payload }).is_some()
            || self.send_otherwise(peer, kind, words, payload)
    }

    /// As [`Self::send`] where the payload can be written straight into the path's memory. Returns its length.
    #[inline(always)]
    pub fn send_in_place(
        &mut self,
        peer: Peer,
        kind: u16,
        words: &[u64],
        payload: &mut impl Payload,
    ) -> Option<usize> {
        if self.verifies { None } else { self.shm.send(peer, kind, words, payload) }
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

    /// Sends a frame with as much of `payload` as suits the path, and returns how much. `None` if there is no room. A
    /// frame without words may arrive in several pieces. Call [`Self::settle`] after the last.
    #[inline]
    pub fn stream(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> Option<usize> {
        if self.verifies {
            let part = payload.take(MAX_PAYLOAD);
            return self.send_otherwise(peer, kind, words, part).then_some(part.len());
        }
        self.shm
            .stream(peer, kind, words, payload)
            .or_else(|| self.network.as_mut()?.stream(peer, kind, words, payload))
    }

    /// No more is to be sent to `peer` for now. A little may wait for the next poll, as may all after a last `kind`
    /// that is [`frame::FOLLOWED`].
    #[inline]
    pub fn settle(&mut self, peer: Peer, kind: u16) {
        self.network_owing(peer).into_iter().for_each(|network| network.settle(peer, kind));
    }

    /// As [`Self::settle`], with nothing left to wait.
    #[inline]
    pub fn flush(&mut self, peer: Peer) {
        self.network_owing(peer).into_iter().for_each(|network| network.flush(peer));
    }

    /// Whether a turn that ended now would leave part of a burst, which costs a system call of its own.
    #[inline]
    pub fn has_unsent(&mut self, peer: Peer) -> bool {
        self.network_owing(peer).is_some()
    }

    /// Brackets a poll that interrupts a run of sends to `peer`, so that the run goes on filling bursts.
    pub fn suspend_run(&mut self, peer: Peer) {
        self.network.iter_mut().for_each(|network| network.engine.suspend_run(peer));
    }

    pub fn resume_run(&mut self, peer: Peer) {
        self.network.iter_mut().for_each(|network| network.resume_run(peer));
    }

    #[inline]
    fn network_owing(&mut self, peer: Peer) -> Option<&mut Network> {
        self.network.as_mut().filter(|network| network.engine.has_unsent(peer))
    }

    /// The mark that [`Self::consumed`] reaches once the peer has handled every frame sent so far.
    #[inline(always)]
    pub fn sent(&mut self, peer: Peer) -> SequenceNumber {
        self.shm.sent(peer).or_else(|| self.network.as_ref()?.engine.sent(peer)).unwrap_or_default()
    }

    #[inline(always)]
    pub fn consumed(&mut self, peer: Peer) -> SequenceNumber {
        self.shm.consumed(peer).or_else(|| self.network.as_ref()?.engine.consumed(peer)).unwrap_or_default()
    }

    /// Whether frames sent to `peer` would be lost with this process. Those in a ring outlive it.
    pub fn is_resending_to(&mut self, peer: Peer) -> bool {
        self.directory[peer].is_on_network() && self.consumed(peer) != self.sent(peer)
    }

    pub fn is_resending(&self) -> bool {
        self.network.as_ref().is_some_and(|network| network.engine.unflushed().next().is_some())
    }

    /// The speed of the RDMA port in use.
    pub fn verbs_gigabits(&self) -> Option<u32> {
        self.network.as_ref()?.verbs_gigabits()
    }

    /// Says that something has begun to wait for `peer` to consume frames, which must wake a dozing endpoint.
    #[inline(always)]
    pub fn await_room(&mut self, peer: Peer) {
        if self.shm.await_room_if_dozing(peer) {
            self.watch.wake_soon();
        }
    }

    /// Hands `sink` what has arrived. True if there was anything.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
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

    #[cold]
    #[inline(never)]
    fn stand_in_for_helper(&mut self, sink: &mut impl Sink) {
        if self.watch.stands_in() {
            self.service(sink);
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
            sink.session_ended(peer, record.key, consumed.unwrap_or_default(), failure);
        }
    }

    /// The work that is too slow for every poll. Due when the helper nudges.
    pub fn service(&mut self, sink: &mut impl Sink) {
        self.shm.service(&mut self.directory, &self.watch, &mut Verifying(sink));
        self.fall_back();
        if let Some(network) = &mut self.network {
            network.service(&mut self.directory, &mut Verifying(sink));
        }
        self.follow_network(sink);
    }

    /// Has arrivals wake the helper. Poll once more afterwards.
    pub fn arm(&mut self, sink: &mut impl Sink) {
        if self.shm.arm(&mut self.directory, &mut Verifying(sink)) {
            self.watch.wake_soon();
        }
        self.network.iter_mut().for_each(Network::arm);
    }

    /// Undoes [`Self::arm`].
    pub fn disarm(&mut self) {
        self.shm.disarm();
    }

    pub fn begin_close(&mut self) {
        self.is_closing = true;
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// How long closing waits for a peer that takes nothing.
    pub fn patience(&self) -> Duration {
        self.settings.peer_timeout
    }

    /// Changes whenever a peer consumes a frame.
    pub fn delivered(&mut self) -> u32 {
        let peers: Vec<Peer> = self.peers().collect();
        peers.into_iter().fold(0, |sum, peer| sum.wrapping_add(self.consumed(peer).0))
    }

    /// Waits for what was sent to be acknowledged, and starts or continues any goodbyes. True once that is done, which
    /// with `is_overdue` is now.
    pub fn part(&mut self, parting: CloseMode, is_overdue: bool) -> bool {
        let Some(network) = &mut self.network else { return true };
        for peer in network.engine.unflushed().filter(|_| is_overdue) {
            log::warn!(
                "closing an endpoint drops messages that {} has not acknowledged",
                self.directory[peer]
            );
        }
        if parting == CloseMode::Silent {
            return is_overdue || network.engine.unflushed().next().is_none();
        }
        network.part(is_overdue, &mut self.directory);
        is_overdue || !network.engine.has_open_sessions()
    }

    #[inline]
    pub fn is_on_udp(&self, peer: Peer) -> bool {
        self.directory[peer].path == Paths::UDP
    }

    /// Whether a transfer of `len` bytes with `peer` should go by RDMA. Under `FI_RSFAB_VERIFY` all goes in frames,
    /// which have checksums.
    #[inline]
    pub fn prefers_rdma(&self, peer: Peer, len: usize) -> bool {
        let settings = &self.settings.verbs;
        len >= settings.rdma_threshold.max(1)
            && settings.rc_limit > 0
            && !self.verifies
            && self.directory[peer].path == Paths::VERBS
    }

    /// As [`Link::open`]. `None` too if the peer is not on verbs.
    pub fn open_link<T>(&self, peer: Peer) -> Option<Link<T>> {
        self.network.as_ref().filter(|_| !self.verifies)?.open_link(peer, &self.directory[peer])
    }

    #[inline(always)]
    pub fn watch(&self) -> &HelperHandle {
        &self.watch
    }
}
