//! An open session in shared memory: a ring each way.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::Pid;

use crate::bulk::single_copy::Neighbourhood;
use crate::bulk::single_copy::ledger::Ledger;
use crate::error::Fault;
use crate::sys::liveness_page::LivenessPage;
use crate::sys::local_socket::{Datagram, LocalSocket};
use crate::sys::segment::Mapping;
use crate::sys::sync::Ordering::{Acquire, Release};
use crate::transport::directory::Record;
use crate::transport::frame::{EndpointIndex, Peer, RawFrame, SequenceNumber, Violation};
use crate::transport::name::PeerKey;
use crate::transport::stats::{Carried, SingleCopied, Tally};
use crate::transport::{CLOSED, GAVE_UP};

use super::distance::Distance;
use super::doorbell::Interest;
use super::greeting::socket_name;
use super::long::LongTransfers;
use super::obstacle::Obstacle;
use super::pool::{LaneAccess, PoolView};
use super::ring::{Consumer, Producer, Ring};

/// What a producer leaves in its ring when it ends the session. The values are unlikely to be garbage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Goodbye = 0x600d_b1e5,
    GaveUp = 0x6a7e_0bad,
}

impl Ending {
    pub(crate) fn write_to(self, outbound: &Ring) {
        outbound.notes.0.ending.store(self as u32, Release);
    }
}

/// The memory that a peer has shared with us in first contact.
pub(super) struct PeerSegments {
    /// The peer produces into this ring.
    ring: Mapping<Ring>,
    pool: PoolView,
    /// It is `None` if the peer is the local endpoint itself.
    life: Option<Mapping<LivenessPage>>,
    /// The kernel says that this process sent them.
    pid: Option<Pid>,
    /// The session's index at the peer picks the bell that we ring.
    our_index: Peer,
}

impl PeerSegments {
    /// Maps the segments, and tells the peer so through its ring.
    pub(super) fn accept(datagram: &Datagram, our_index: Peer, access: LaneAccess) -> Result<Self, Obstacle> {
        let segments = Self::map(datagram, our_index, access).map_err(Obstacle::Ours)?;
        if segments.ring.accept() { Ok(segments) } else { Err(Obstacle::Withdrawn) }
    }

    fn map(datagram: &Datagram, our_index: Peer, access: LaneAccess) -> io::Result<Self> {
        // The kernel leaves out the descriptors that this process has no room for.
        let [ring, pool, life] = &datagram.descriptors[..] else { return Err(Errno::MFILE.into()) };
        Ok(Self {
            ring: Mapping::writable(ring, 0)?,
            life: Some(Mapping::read_only(life, 0)?),
            pool: PoolView::map(pool.as_fd(), access)?,
            pid: datagram.pid,
            our_index,
        })
    }

    /// Returns what an endpoint reads from in its session with itself.
    pub(super) fn own(ring: Mapping<Ring>, pool: PoolView, our_index: Peer) -> Self {
        Self { ring, pool, life: None, pid: None, our_index }
    }

    /// Whether the peer looks for our acceptance of its ring without being woken.
    pub(super) fn is_watching(&self) -> bool {
        self.ring.notes.0.is_watched.load(Acquire) != 0
    }

    fn has_died(&self) -> bool {
        self.life.as_ref().is_some_and(|life| life.has_ended())
    }
}

/// Wakes the helper thread behind the socket with this name. If its queue is full it wakes anyway, and its tick covers
/// any other failure.
pub(super) fn wake(their_socket: &str, own_socket: Option<&LocalSocket>) {
    if let Some(socket) = own_socket {
        _ = socket.send(their_socket, &[], &[]);
    }
}

/// The shared-memory state of one open session. It holds copies of what a frame's origin needs, so that a poll does not
/// read the directory.
pub(super) struct RingPair {
    pub outbound: Mapping<Ring>,
    pub producer: Producer,
    /// The lane of our pool that the session holds.
    pub lane: Option<usize>,
    pub distance: Distance,
    pub long: Option<Box<LongTransfers>>,
    theirs: PeerSegments,
    consumer: Consumer,
    /// The consumer had come this far at the last short send.
    consumed_at_send: SequenceNumber,
    pub endpoint: EndpointIndex,
    pub key: PeerKey,
    their_socket: String,
    pub carried: Carried,
    /// The peer's heartbeat as the last tick read it.
    heartbeat: Option<u64>,
    /// How long that heartbeat has stood still.
    pub silence: Duration,
}

impl RingPair {
    pub(super) fn new(record: &Record, outbound: Mapping<Ring>, theirs: PeerSegments) -> Self {
        Self {
            outbound,
            producer: Producer::default(),
            lane: None,
            distance: Distance::default(),
            long: None,
            heartbeat: theirs.life.as_deref().map(LivenessPage::heartbeat),
            theirs,
            consumer: Consumer::default(),
            consumed_at_send: SequenceNumber::default(),
            endpoint: record.endpoint,
            key: record.key,
            their_socket: socket_name(record.name.transport_digest()),
            carried: Carried::default(),
            silence: Duration::ZERO,
        }
    }

    /// Whether this is an endpoint's session with itself.
    pub(super) fn is_own(&self) -> bool {
        self.theirs.life.is_none()
    }

    /// Returns the ledger of our copies of the peer's memory.
    pub(super) fn their_ledger(&self) -> &Ledger {
        &self.theirs.ring.ledger.0
    }

    /// Tells the peer which way no single copy can go.
    pub(super) fn rule_out_single_copy(&self, is_allowed: bool) {
        if !is_allowed {
            self.outbound.ledger.0.rule_out();
        }
        if !is_allowed || self.theirs.pid.is_none() {
            self.their_ledger().rule_out();
        }
    }

    pub(super) fn neighbourhood(&self) -> Option<Neighbourhood> {
        let [own, theirs] = [&self.outbound, &self.theirs.ring].map(|ring| ring.part(|ring| &ring.ledger.0));
        Some(Neighbourhood { own, theirs, life: self.theirs.life.clone()?, pid: self.theirs.pid })
    }

    /// Returns what has gone each way, with the bytes that the kernel has copied.
    pub(super) fn totals(&self) -> (Carried, SingleCopied) {
        let (own, theirs) = (&self.outbound.ledger.0, self.their_ledger());
        let copied = SingleCopied {
            sent_bytes: own.read_bytes.get().wrapping_add(theirs.written_bytes.get()),
            received_bytes: theirs.read_bytes.get().wrapping_add(own.written_bytes.get()),
        };
        let mut carried = self.carried;
        carried.sent += Tally { messages: theirs.operations_by_key.get(), bytes: copied.sent_bytes };
        carried.received += Tally { messages: own.operations_by_key.get(), bytes: copied.received_bytes };
        (carried, copied)
    }

    /// Whether the peer's application is away or asleep, as far as its helper thread has noticed.
    pub(super) fn is_peer_armed(&self) -> bool {
        self.theirs.pool.doorbell.is_armed()
    }

    /// Returns the core on which another process has last polled.
    pub(super) fn peers_core(&self) -> Option<u32> {
        self.theirs.pool.doorbell.core().filter(|_| !self.is_own())
    }

    /// Returns a number that changes with all that the peer does in the session, or `None` while it copies our memory.
    pub(super) fn position(&mut self) -> Option<u64> {
        let frames = self.consumed().0.wrapping_add(self.consumer.consumed().0);
        Some(self.outbound.ledger.0.position()?.wrapping_add(frames.into()))
    }

    pub(super) fn wake_peer(&self, socket: &Option<LocalSocket>) {
        wake(&self.their_socket, socket.as_ref());
    }

    /// Prepares for further short sends if nothing has come since the last, which makes them a run and not a dialogue.
    #[inline(always)]
    pub(super) fn note_short_send(&mut self) {
        // Nothing of this may come between the stores to the slot, or the peer can take its line back meanwhile.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        let consumed = self.consumer.consumed();
        if self.consumed_at_send == consumed {
            self.producer.prepare_slot(&self.outbound);
        } else {
            self.consumed_at_send = consumed;
        }
    }

    /// Prepares for a reply if just one frame has come since the last short send, which makes it a dialogue. The slot's
    /// line then travels while the application looks at the message.
    #[inline(always)]
    pub(super) fn expect_reply(&self) {
        if self.consumer.consumed().0 == self.consumed_at_send.0.wrapping_add(1) {
            self.producer.prepare_next_slot(&self.outbound);
        }
    }

    /// Rings the peer's bell if it wants to hear of `change`.
    #[inline(always)]
    pub(super) fn notify(&self, change: Interest, socket: &Option<LocalSocket>) {
        if change.is_covered_by(&self.outbound) {
            self.ring_bell(socket);
        }
    }

    #[cold]
    fn ring_bell(&self, socket: &Option<LocalSocket>) {
        if self.theirs.pool.doorbell.ring(self.theirs.our_index) {
            self.wake_peer(socket);
        }
    }

    #[inline(always)]
    pub(super) fn has_frame(&self) -> bool {
        self.consumer.has_frame(&self.theirs.ring)
    }

    #[inline(always)]
    pub(super) fn drain(
        &mut self,
        mut handle: impl FnMut(RawFrame<'_>) -> Result<bool, Violation>,
    ) -> Result<(), Violation> {
        let received = &mut self.carried.received;
        self.consumer.drain(
            &self.theirs.ring,
            &self.theirs.pool.lanes,
            #[inline(always)]
            |frame| {
                received.count(frame.kind, frame.payload.len());
                handle(frame)
            },
        )
    }

    pub(super) fn declare(&self, interest: Interest) {
        interest.declare(&self.theirs.ring);
    }

    /// Asks to hear of the peer's progress, if it has any to make. Returns true if it had not been asked.
    pub(super) fn ask_for_room(&mut self) -> bool {
        let ask = self.consumed() != self.producer.sent()
            && !Interest::FramesAndRoom.is_covered_by(&self.theirs.ring);
        if ask {
            self.declare(Interest::FramesAndRoom);
        }
        ask
    }

    #[inline(always)]
    pub(super) fn consumed(&mut self) -> SequenceNumber {
        self.producer.consumed(&self.outbound)
    }

    pub(super) fn end(&self, ending: Ending, socket: &Option<LocalSocket>) {
        ending.write_to(&self.outbound);
        self.notify(Interest::Frames, socket);
    }

    pub(super) fn has_peer_ended(&self) -> bool {
        self.theirs.ring.notes.0.ending.load(Acquire) != 0
    }

    /// Whether the peer could still read from its lane. A peer ends its side of the session only after its last read.
    pub(super) fn may_read_lane(&self) -> bool {
        let has_ended = self.theirs.has_died() || self.has_peer_ended();
        !has_ended && !self.producer.is_lane_empty(&self.outbound)
    }

    /// Notes that `elapsed` has passed. Gives the reason if the session is over and its last frame has been read.
    pub(super) fn tick(&mut self, elapsed: Duration) -> Option<(Fault, String)> {
        let heartbeat = self.theirs.life.as_deref().map(LivenessPage::heartbeat);
        let is_silent = heartbeat.is_some() && heartbeat == self.heartbeat;
        self.silence = if is_silent { self.silence + elapsed } else { Duration::ZERO };
        self.heartbeat = heartbeat;
        // The order of these reads matters: a process closes before it ends, and sends before it closes.
        let died = self.theirs.has_died();
        let ending = self.theirs.ring.notes.0.ending.load(Acquire);
        if let Err(violation) =
            self.consumer.audit(&self.theirs.ring).and(self.producer.audit(&self.outbound))
        {
            return Some((Fault::Corrupt, violation.to_string()));
        }
        let (fault, cause) = match ending {
            _ if self.has_frame() => return None,
            0 if !died => return None,
            0 => (Fault::PeerDied, "died, or exited without closing its endpoint"),
            _ if ending == Ending::Goodbye as u32 => (Fault::PeerClosed, CLOSED),
            _ if ending == Ending::GaveUp as u32 => (Fault::PeerDied, GAVE_UP),
            _ => return Some((Fault::Corrupt, Violation(&"its ring was overwritten").to_string())),
        };
        Some((fault, cause.to_owned()))
    }
}
