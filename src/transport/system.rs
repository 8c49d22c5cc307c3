//! The transport that ships: shared memory on one host, and the network between hosts.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use crate::bulk::{Ipc, IpcBytes, Local, Opened};
use crate::error::{Doing, Fault, Result};
use crate::progress::HelperHandle;
use crate::settings::{Paths, Settings};
use crate::sys::buffer::Buffer;
use crate::sys::process::random_word;
use crate::sys::span::Span;
use crate::sys::udp::Dscp;

use super::HAD_GOODBYE;
use super::datagram::Goodbyes;
use super::directory::{Directory, EndpointState, FailedSession};
use super::frame::{EndpointIndex, MAX_PAYLOAD, Payload, Peer, SequenceNumber, SessionEnd, Sink};
use super::interface::{
    Awaited, BulkThresholds, CloseMode, CloseRequest, Host, LongTransfer, Means, PathLimits, Purpose,
    Transport,
};
use super::name::{EndpointId, Name};
use super::network::Network;
use super::secret::Secret;
use super::shm::{Ending, PollNumber, Shm};
use super::stats::Company;
use super::verify::{self, Verifying};

/// Up to here a copy costs less than the round trip of a rendezvous.
const EAGER_LIMIT: usize = 32 << 10;
/// Over UDP that round trip takes as long as copying 200 KiB.
const UDP_EAGER_LIMIT: usize = 256 << 10;
/// Above the first, two copies cost more than a round trip. A registration on each side takes until the second to pay.
const RDMA_THRESHOLDS: BulkThresholds = BulkThresholds { kept: (16 << 10) + 1, single_use: 256 << 10 };
/// On one host a shorter message is eager, since a program may count on its being sent without its receive.
const LOCAL_THRESHOLDS: BulkThresholds =
    BulkThresholds { kept: EAGER_LIMIT + 1, single_use: EAGER_LIMIT + 1 };

/// A process waits this long for its turn where ranks share cores, and the second time while hundreds of them meet.
const CROWDED_TURN: Duration = Duration::from_millis(50);
const TURN_IN_RUSH: Duration = Duration::from_secs(1);

/// One poll in so many checks on the helper thread.
const POLLS_PER_CHECK: PollNumber = 256;

/// What the application has asked of an endpoint's paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// The socket address to be known by. Its IP address and its port may be left unspecified.
    pub address: Option<SocketAddr>,
    pub secret: Secret,
    /// Packets between hosts carry this, in place of their path's usual code point.
    pub dscp: Option<Dscp>,
    /// The same for routed verbs packets. Any but the usual one may take them out of the network's lossless class.
    pub verbs_dscp: Option<Dscp>,
}

/// The transport that ships. It takes each session by shared memory, UDP or verbs, and is driven through [`Transport`].
///
/// Its endpoints share everything that costs a descriptor or a poll: the sockets, the UD queue pair, the pool of lanes
/// and the doorbell. Sessions are still kept for each pair of endpoints, so order, flow control, keys and goodbyes are
/// as if each endpoint had a transport of its own.
///
/// [`Self::open`] brings the first endpoint and [`Self::try_add_endpoint`] the others. Dropping the transport removes
/// those that are left.
pub(crate) struct SystemTransport {
    pub(super) shm: Shm,
    /// This is `FI_RSFAB_VERIFY`, kept where a send reads it without following a pointer.
    verifies: bool,
    pub(super) network: Option<Network>,
    pub(super) directory: Directory,
    /// What the names of all its endpoints have in common, which is everything but the id.
    pub(super) name: Name,
    /// Its sockets and queue pairs send with these code points, so all its endpoints have asked for the same.
    dscps: [Option<Dscp>; 2],
    pub(super) settings: Arc<Settings>,
    pub(super) helper: Arc<HelperHandle>,
    pub(super) silence_warnings: usize,
    /// It has an entry for each endpoint that has used IPC, with itself or with others.
    pub(super) ipc_bytes: HashMap<(EndpointIndex, Company), Arc<IpcBytes>>,
    poll_number: PollNumber,
    /// The poll with this number [runs errands](Self::poll_with_errands).
    next_errand: PollNumber,
}

impl SystemTransport {
    /// Opens a transport with its first endpoint.
    pub(crate) fn open(
        endpoint: EndpointIndex,
        identity: Identity,
        settings: Arc<Settings>,
        helper: Arc<HelperHandle>,
    ) -> Result<Self> {
        let mut name = Name::of_new_transport(settings.paths - Paths::VERBS)?;
        let mut network = None;
        if settings.paths.intersects(Paths::NETWORK) || identity.address.is_some() {
            network = Some(Network::open(&mut name, identity, &settings, helper.clone())?);
        }
        // The Unix socket is named after the network's addresses, so it comes second.
        let shm = Shm::open(&mut name, settings.single_copy, &helper)?;
        let mut transport = Self {
            shm,
            verifies: settings.verify,
            network,
            directory: Directory::default(),
            name,
            dscps: [identity.dscp, identity.verbs_dscp],
            settings,
            helper,
            silence_warnings: 0,
            ipc_bytes: HashMap::new(),
            poll_number: 0,
            next_errand: POLLS_PER_CHECK,
        };
        transport.add_endpoint(endpoint, identity.secret)?;
        Ok(transport)
    }

    /// Adds a further endpoint. Returns false if that needs a transport of its own, as one that is known by a socket
    /// address does: the address could not say which of several endpoints is meant. So does one with another code point.
    pub(crate) fn try_add_endpoint(&mut self, endpoint: EndpointIndex, identity: Identity) -> Result<bool> {
        if identity.address.is_some()
            || self.name.socket().is_some()
            || [identity.dscp, identity.verbs_dscp] != self.dscps
        {
            return Ok(false);
        }
        self.add_endpoint(endpoint, identity.secret)?;
        Ok(true)
    }

    fn add_endpoint(&mut self, endpoint: EndpointIndex, secret: Secret) -> Result<()> {
        let name = self.name.with_id(self.draw_id()?);
        let number = self.directory.add_endpoint(endpoint, name, secret);
        if let Some(network) = &mut self.network {
            network.engine.add_endpoint(number);
        }
        Ok(())
    }

    /// Each id comes from the kernel, so that knowing one endpoint's says nothing of its siblings'.
    fn draw_id(&self) -> Result<EndpointId> {
        loop {
            let id = random_word().doing("draw an endpoint id")?;
            if id != 0 && self.directory.endpoint_with_id(id).is_none() {
                return Ok(id);
            }
        }
    }

    /// Keeps a C handler that overwrites its frame from faulting. It must come before the first contact.
    pub(crate) fn make_frames_writable(&mut self) {
        self.shm.make_frames_writable();
    }

    /// Returns how long an application that does nothing but poll may have to wait for a core.
    pub(crate) fn wait_for_core(&self) -> Duration {
        match &self.network {
            _ if self.shm.is_in_rush() => TURN_IN_RUSH,
            Some(network) if network.is_crowded() => CROWDED_TURN,
            _ => Duration::ZERO,
        }
    }

    /// Returns the speed of the RDMA port in use.
    pub(crate) fn verbs_gigabits(&self) -> Option<u32> {
        self.network.as_ref()?.verbs_gigabits()
    }

    /// Sends a frame that could not go straight into a ring.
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
    fn network_with_unsent(&mut self, peer: Peer) -> Option<&mut Network> {
        self.network.as_mut().filter(|network| network.engine.has_unsent(peer))
    }

    /// Has the next poll run errands, if there are any. That spares every other poll a test.
    #[inline]
    pub(super) fn schedule_errands(&mut self) -> bool {
        let has_errands =
            self.shm.wants_timed_polls() || self.shm.has_lively_contacts() || self.shm.awaits_peer_on_core();
        if has_errands {
            self.next_errand = self.poll_number.wrapping_add(1);
        }
        has_errands
    }

    /// Does what needs the clock. Returns the outcome of the poll, if it has made that too.
    #[cold]
    #[inline(never)]
    fn poll_with_errands(&mut self, sink: &mut impl Sink) -> Option<bool> {
        let mut now = Instant::now();
        self.next_errand = (self.poll_number | (POLLS_PER_CHECK - 1)).wrapping_add(1);
        let is_forced = self.schedule_errands();
        self.shm.publish_core();
        if self.poll_number.is_multiple_of(POLLS_PER_CHECK) && self.helper.take_over_if_late(now) {
            self.service(sink, None);
            return Some(true);
        } else if !is_forced {
            return None;
        }
        let has_advanced = self.shm.poll_contacts(now, &mut self.directory, &self.helper);
        self.fall_back();
        if self.shm.give_way_if_spinning(now) {
            now = Instant::now();
        }
        let start = self.shm.begin_timed_poll(now);
        let any = self.poll_paths(sink);
        self.shm.end_timed_poll(start, any);
        self.shm.note_outcome(any);
        Some(any || has_advanced)
    }

    #[inline(always)]
    fn poll_paths(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = self.shm.poll(&mut self.directory, &mut Verifying { sink });
        if self.network.as_ref().is_some_and(Network::is_in_use) {
            any |= self.poll_network(sink);
        }
        if self.directory.has_failed_sessions() {
            self.end_failed_sessions(sink);
            return true;
        }
        any
    }

    #[inline(never)]
    fn poll_network(&mut self, sink: &mut impl Sink) -> bool {
        let any = self
            .network
            .as_mut()
            .is_some_and(|network| network.poll(&mut self.directory, &mut Verifying { sink }));
        self.follow_network(sink);
        any
    }

    /// Removes the sessions that have failed from the paths, and tells the protocol.
    #[cold]
    fn end_failed_sessions(&mut self, sink: &mut impl Sink) {
        while let Some(FailedSession { peer, record, failure }) = self.directory.take_failed() {
            let local = self.directory.endpoint(record.endpoint);
            // No operation is left to fail, which is how the application would otherwise hear of it.
            if local.state != EndpointState::Open
                && failure.fault == Fault::PeerSilent
                && self.network.as_ref().is_some_and(|network| network.engine.has_unacknowledged(peer))
            {
                log::warn!("closing an endpoint drops messages that were not acknowledged: {failure}");
            }
            let ending = if failure.fault == Fault::PeerClosed { Ending::Goodbye } else { Ending::GaveUp };
            let consumed = self.remove_from_paths(peer, ending).unwrap_or_default();
            sink.session_ended(SessionEnd {
                endpoint: record.endpoint,
                peer,
                key: record.key,
                consumed,
                failure,
            });
        }
    }

    /// Says goodbye in a released session, if it has delivered everything.
    fn end_if_delivered(&mut self, peer: Peer) {
        if self.directory[peer].is_connecting() || self.consumed(peer) != self.sent(peer) {
            return;
        }
        self.directory.released.remove(&peer);
        match &mut self.network {
            Some(network) if self.directory[peer].is_on_network() => {
                network.say_goodbye_to(peer, &mut self.directory);
            }
            _ => self.directory.fail(peer, Fault::PeerClosed, HAD_GOODBYE),
        }
    }

    /// Returns how far the peer had consumed, if first contact had succeeded.
    fn remove_from_paths(&mut self, peer: Peer, ending: Ending) -> Option<SequenceNumber> {
        self.shm.remove(peer, ending).or_else(|| self.network.as_mut()?.remove(peer))
    }
}

impl Drop for SystemTransport {
    fn drop(&mut self) {
        while let Some(endpoint) = self.directory.lead_endpoint().map(|lead| lead.index) {
            self.remove_endpoint(endpoint);
        }
    }
}

impl Host for SystemTransport {
    fn now(&self) -> Duration {
        Duration::from_nanos(self.helper.alarm.now())
    }

    #[inline]
    fn wake_helper_soon(&self) {
        self.helper.wake_soon();
    }

    fn return_free_memory(&self) {
        crate::sys::process::return_free_memory();
    }

    fn may_keep_registered(&self, buffer: &Buffer) -> bool {
        crate::memory::may_keep(buffer)
    }
}

impl Transport for SystemTransport {
    #[inline(always)]
    fn directory(&self) -> &Directory {
        &self.directory
    }

    fn name(&self, endpoint: EndpointIndex) -> &Name {
        &self.directory.endpoint(endpoint).name
    }

    fn connect(&mut self, endpoint: EndpointIndex, name: &Name, purpose: Purpose) -> Peer {
        let peer = self.start_session(endpoint, name, purpose);
        self.schedule_errands();
        peer
    }

    #[inline]
    fn limits(&self, peer: Peer) -> PathLimits {
        let path = self.directory[peer].path;
        let verbs = &self.settings.verbs;
        // Under `FI_RSFAB_VERIFY` everything goes in frames, which have checksums.
        let (bulk, device_bulk) = match path {
            _ if self.verifies => (None, None),
            Paths::SHM => (Some(LOCAL_THRESHOLDS), Some(LOCAL_THRESHOLDS)),
            Paths::VERBS if verbs.rc_limit > 0 => {
                let host = verbs
                    .rdma_threshold
                    .map_or(RDMA_THRESHOLDS, |len| BulkThresholds { kept: len, single_use: len });
                // Device memory is either kept registered or staged.
                (Some(host), Some(BulkThresholds { single_use: usize::MAX, ..host }))
            }
            _ => (None, None),
        };
        PathLimits {
            eager_limit: if path == Paths::UDP { UDP_EAGER_LIMIT } else { EAGER_LIMIT },
            bulk,
            device_bulk,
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
        if let Some(network) = self.network_with_unsent(peer) {
            network.end_batch(peer, last_kind);
        }
    }

    fn continues_run(&mut self, peer: Peer) -> bool {
        self.directory[peer].is_on_network() && self.network.as_mut().is_some_and(Network::continues_run)
    }

    #[inline]
    fn flush(&mut self, peer: Peer) {
        self.shm.note_work();
        if let Some(network) = self.network_with_unsent(peer) {
            network.flush(peer);
        }
    }

    #[inline]
    fn has_partial_burst(&mut self, peer: Peer) -> bool {
        self.network_with_unsent(peer).is_some()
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
        if self.shm.await_room_if_armed(peer) {
            self.helper.wake_soon();
        }
        self.await_answer(peer);
    }

    #[inline(never)]
    fn await_answer(&mut self, peer: Peer) {
        if !self.directory[peer].is_on_network() {
            self.shm.note_wait(peer);
            self.schedule_errands();
        } else if let Some(network) = &mut self.network {
            network.note_transfer();
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.poll_number = self.poll_number.wrapping_add(1);
        if self.poll_number == self.next_errand
            && let Some(any) = self.poll_with_errands(sink)
        {
            return any;
        }
        self.poll_paths(sink)
    }

    fn service(&mut self, sink: &mut impl Sink, elapsed: Option<Duration>) {
        self.shm.service(&mut self.directory, &self.helper);
        self.fall_back();
        if let Some(network) = &mut self.network {
            network.service(&mut self.directory, &mut Verifying { sink });
        }
        self.follow_network(sink);
        for peer in self.directory.released.clone() {
            self.end_if_delivered(peer);
        }
        self.schedule_errands();
        if let Some(elapsed) = elapsed {
            self.tick(elapsed);
        }
    }

    fn check_liveness(&mut self, awaited: Awaited) {
        self.judge_peers(awaited);
    }

    fn arm(&mut self) {
        if self.shm.arm(&self.helper) {
            self.helper.wake_soon();
        }
        if let Some(network) = &mut self.network {
            network.arm();
        }
    }

    fn disarm(&mut self) {
        self.shm.disarm();
    }

    fn remind(&mut self, peer: Peer) -> bool {
        self.shm.remind(peer)
    }

    fn choose_means(&mut self, peer: Peer, transfer: LongTransfer) -> Means {
        if self.directory[peer].is_on_network() {
            return Means::Bulk;
        }
        let means = self.shm.choose_means(peer, transfer, self.poll_number);
        self.schedule_errands();
        means
    }

    fn note_answer(&mut self, peer: Peer) {
        if !self.directory[peer].is_on_network() {
            self.shm.note_answer();
        }
    }

    fn note_receive(&mut self, peer: Peer, len_in_frames: Option<usize>) {
        self.shm.note_receive(peer, len_in_frames, self.poll_number);
        self.schedule_errands();
    }

    fn discount(&mut self, peer: Peer, sent: usize, received: usize) {
        self.shm.discount(peer, sent, received);
    }

    fn open_bulk(&mut self, peer: Peer) -> Opened {
        let record = &self.directory[peer];
        if self.verifies {
            return Opened::Refused;
        } else if record.path != Paths::SHM {
            return self
                .network
                .as_mut()
                .map_or(Opened::Refused, |network| network.open_rdma(peer, &self.directory));
        }
        let is_own = record.name.id() == self.directory.endpoint_of(peer).name.id();
        let company = if is_own { Company::Itself } else { Company::Others };
        let moved = self.ipc_bytes.entry((record.endpoint, company)).or_default();
        let device = Ipc::new(moved.clone(), self.helper.clone());
        Opened::Ready(Box::new(Local { host: self.shm.open_single_copy(peer, self.helper.clone()), device }))
    }

    fn note_bulk_work(&mut self, peer: Peer) {
        match &mut self.network {
            Some(network) if self.directory[peer].is_on_network() => network.note_transfer(),
            _ => self.helper.wake_soon(),
        }
    }

    fn next_bulk_alert(&mut self) -> Option<Peer> {
        self.network.as_mut()?.rdma.next_alert()
    }

    fn release(&mut self, peer: Peer) {
        self.directory.released.insert(peer);
        self.flush(peer);
        self.end_if_delivered(peer);
    }

    fn begin_close(&mut self, endpoint: EndpointIndex) {
        let local = self.directory.endpoint_mut(endpoint);
        if local.state == EndpointState::Open {
            local.state = EndpointState::Closing;
        }
    }

    fn continue_close(&mut self, endpoint: EndpointIndex, request: CloseRequest) -> bool {
        // Frames in a ring outlive their sender, so only the network has anything to wait for.
        let Some(network) = &mut self.network else { return true };
        let mut is_delivered = true;
        for peer in self.directory.peers(endpoint).filter(|&peer| network.engine.has_unacknowledged(peer)) {
            is_delivered = false;
            if request.is_overdue {
                let record = &self.directory[peer];
                log::warn!("closing an endpoint drops messages that {record} has not acknowledged");
            }
        }
        if request.mode == CloseMode::Silent {
            return request.is_overdue || is_delivered;
        }
        let to_whom = if request.is_overdue { Goodbyes::ToAll } else { Goodbyes::OnceAcknowledged };
        network.say_goodbye(endpoint, to_whom, &mut self.directory);
        request.is_overdue || !self.directory.peers(endpoint).any(|peer| network.engine.is_open(peer))
    }

    fn remove_endpoint(&mut self, endpoint: EndpointIndex) {
        if self.settings.stats {
            self.print_stats(endpoint);
        }
        for peer in self.directory.peers(endpoint).collect::<Vec<Peer>>() {
            self.remove_from_paths(peer, Ending::Goodbye);
        }
        self.shm.remove_endpoint(endpoint);
        self.ipc_bytes.retain(|&(owner, _), _| owner != endpoint);
        if let Some(network) = &mut self.network {
            network.remove_endpoint(endpoint, &self.directory);
        }
        self.directory.remove_endpoint(endpoint);
    }
}
