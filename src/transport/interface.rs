//! What the protocol asks of a transport.

use std::time::Duration;

use hashbrown::HashSet;

use crate::bulk::Opened;
use crate::sys::buffer::Buffer;
use crate::sys::span::Span;

use super::directory::Directory;
use super::frame::{EndpointIndex, Payload, Peer, SequenceNumber, Sink};
use super::name::Name;

/// Why a session is wanted, which decides how long first contact may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Send,
    /// The endpoint at this socket address has gone, but another may have taken its place.
    SendAgain,
    /// The session is only to learn of the peer's death. It has done nothing wrong yet, and may be in a debugger.
    Monitor,
}

/// What the path to one peer is good at. It can change during a session, and the peer may see another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathLimits {
    /// Longer messages go by rendezvous.
    pub eager_limit: usize,
    /// It is `None` if the path has no bulk layer for host memory.
    pub bulk: Option<BulkThresholds>,
    /// The same for device memory.
    pub device_bulk: Option<BulkThresholds>,
}

impl PathLimits {
    /// Returns the thresholds for a buffer, if the bulk layer can move it at all.
    #[inline]
    pub(crate) fn bulk_for(self, buffer: &Buffer) -> Option<BulkThresholds> {
        if buffer.is_on_device() {
            self.device_bulk.filter(|_| buffer.is_shareable_device_memory())
        } else {
            self.bulk
        }
    }
}

/// Payloads of these lengths and more go by the bulk layer, whatever the eager limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BulkThresholds {
    /// This one is for memory whose registration can be kept.
    pub kept: usize,
    /// This one, which is no lower, is for memory that must be registered for each use.
    pub single_use: usize,
}

impl BulkThresholds {
    /// Whether a message is long enough to be offered. What fits one frame is not, since the fast path would send it.
    #[inline]
    pub(crate) fn admits_message(self, len: usize) -> bool {
        len >= self.kept && len > super::frame::MAX_PAYLOAD
    }
}

/// An operation on host memory that the bulk layer could move, with its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LongTransfer {
    Message(usize),
    Rma(usize),
}

/// How such an operation is to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Means {
    Bulk,
    Frames,
    /// It goes in frames too, but its receive is most likely posted. So it may be eager beyond the path's limit.
    FramesAtOnce,
}

/// The peers that something waits for.
#[derive(Debug, Default)]
pub struct Awaited {
    pub peers: HashSet<Peer>,
    /// These of them may be copying our memory, which ending their sessions would not stop.
    pub copying: HashSet<Peer>,
}

/// What peers are told once an endpoint has delivered everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseMode {
    Goodbye,
    /// They are told nothing. To its peers, a process that exits without closing has failed.
    Silent,
}

/// One step of closing an endpoint.
#[derive(Clone, Copy, Debug)]
pub struct CloseRequest {
    pub mode: CloseMode,
    /// No peer has taken anything for too long, so this step is the last.
    pub is_overdue: bool,
}

/// What the protocol needs of the machine, beside moving frames.
pub trait Host {
    /// Returns the time since some fixed moment.
    fn now(&self) -> Duration;
    /// Has the helper thread make progress within a few milliseconds, should the application stop polling.
    fn wake_helper_soon(&self);
    /// Gives the heap's free memory back to the system.
    fn return_free_memory(&self);
    /// Whether the bulk layer is likely to keep a registration of this memory.
    fn may_keep_registered(&self, buffer: &Buffer) -> bool;
}

/// Carries frames for one or more local endpoints, once and in order within each *session*. A session joins one local
/// endpoint to one remote one, and is known by its [`Peer`] index.
///
/// The caller drives it, and it never blocks:
///
/// 1. [`Self::connect`] starts a session, and so does a peer's first contact.
/// 2. [`Self::send`] and [`Self::stream`] take frames while there is room, which there is not before first contact.
/// 3. [`Self::poll`] hands a [`Sink`] the frames that have come and the sessions that have ended. The sink cannot send
///    meanwhile, which is what lets a frame borrow the path's memory safely.
/// 4. [`Self::service`] is due about ten times a second, and [`Self::check_liveness`] once a second.
/// 5. An endpoint ends with [`Self::begin_close`], [`Self::continue_close`] until that is done, and
///    [`Self::remove_endpoint`].
pub trait Transport: Host {
    /// The simulator turns this off, to compare the protocol's general path with its fast one.
    const HAS_FAST_PATH: bool = true;

    /// Lists the sessions of all its endpoints.
    fn directory(&self) -> &Directory;

    fn name(&self, endpoint: EndpointIndex) -> &Name;

    /// Returns the session with `name`, and starts it if there is none. A failure arrives through
    /// [`Sink::session_ended`].
    fn connect(&mut self, endpoint: EndpointIndex, name: &Name, purpose: Purpose) -> Peer;

    fn limits(&self, peer: Peer) -> PathLimits;

    /// Sends a frame with fewer than [`MAX_WORDS`](super::frame::MAX_WORDS) and at most
    /// [`MAX_PAYLOAD`](super::frame::MAX_PAYLOAD). Returns false if there is no room yet.
    fn send(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> bool;

    /// Sends as [`Self::send`] does, if the payload can be written straight into the path's memory. Returns its length.
    fn send_in_place(
        &mut self,
        peer: Peer,
        kind: u16,
        words: &[u64],
        payload: &mut impl Payload,
    ) -> Option<usize>;

    /// Sends a frame with as much of `payload` as suits the path, and returns how much, or `None` if there is no room.
    /// A frame without words may arrive in several pieces. Call [`Self::end_batch`] or [`Self::flush`] after the last.
    fn stream(&mut self, peer: Peer, kind: u16, words: &[u64], payload: Span<'_>) -> Option<usize>;

    /// Says that no more is to be sent to `peer` for now. A little may wait for the next poll, as may everything if
    /// `last_kind` has [`FOLLOWED`](super::frame::FOLLOWED).
    fn end_batch(&mut self, peer: Peer, last_kind: u16);

    /// Whether a post follows the last so closely that more are likely. If so, the helper thread polls soon should the
    /// application not.
    fn continues_run(&mut self, peer: Peer) -> bool;

    /// Sends whatever waits to fill a burst.
    fn flush(&mut self, peer: Peer);

    /// Whether stopping now would leave part of a burst, which costs a system call of its own.
    fn has_partial_burst(&mut self, peer: Peer) -> bool;

    /// Comes before a poll that interrupts a run of sends to `peer`, so that the run goes on filling bursts.
    fn suspend_run(&mut self, peer: Peer);

    /// Comes after that poll, which may have ended the session.
    fn resume_run(&mut self, peer: Peer);

    /// Returns the number that [`Self::consumed`] reaches once the peer has handled every frame sent so far.
    fn sent(&mut self, peer: Peer) -> SequenceNumber;

    fn consumed(&mut self, peer: Peer) -> SequenceNumber;

    /// Whether frames that were sent to `peer` would be lost with this process. Those in a ring outlive it.
    fn is_resending_to(&mut self, peer: Peer) -> bool;

    /// Says that something has begun to wait for `peer` to consume frames, which must wake an armed transport.
    fn await_room(&mut self, peer: Peer);

    /// Says that a transfer has sent what it can, and goes on when `peer` answers. [`Self::await_room`] says so too.
    fn await_answer(&mut self, _peer: Peer) {}

    /// Hands `sink` what has arrived. Returns false only if there was nothing, so that the caller may sleep.
    fn poll(&mut self, sink: &mut impl Sink) -> bool;

    /// Does the work that is too slow for every poll. `elapsed` is given when timers are due, and leaves out time in
    /// which this process did not run.
    fn service(&mut self, sink: &mut impl Sink, elapsed: Option<Duration>);

    /// Judges the silence of the peers that something waits for. One that is silent for too long loses its session.
    fn check_liveness(&mut self, awaited: Awaited);

    /// Has arrivals wake the helper thread. Poll once more afterwards.
    fn arm(&mut self);

    /// Undoes [`Self::arm`].
    fn disarm(&mut self);

    /// Says that an answer from `peer` is awaited, for which its helper thread would do. Call it again and again while
    /// that is so: a peer that stands still between the calls is woken. Returns true if it has yet to be.
    fn remind(&mut self, _peer: Peer) -> bool {
        false
    }

    /// Chooses between the bulk layer and frames, for an operation that is about to leave and passes the thresholds.
    fn choose_means(&mut self, _peer: Peer, _transfer: LongTransfer) -> Means {
        Means::Bulk
    }

    /// Says that `peer` has answered an RTS. This and the next are what [`Self::choose_means`] learns from.
    fn note_answer(&mut self, _peer: Peer) {}

    /// Says that an RTS from `peer` has been matched. `len_in_frames` is `None` if the bulk layer has taken it.
    fn note_receive(&mut self, _peer: Peer, _len_in_frames: Option<usize>) {}

    /// Says that so much of the frames' payload has only steered the bulk layer, and is none of the application's.
    fn discount(&mut self, _peer: Peer, _sent: usize, _received: usize) {}

    /// Opens our end of a bulk connection. A session's path can change, so a refusal is not for good.
    fn open_bulk(&mut self, peer: Peer) -> Opened;

    /// Says that the bulk layer has new work. The helper thread then polls soon should the application not, and is left
    /// asleep while it does.
    fn note_bulk_work(&mut self, peer: Peer);

    /// Returns a peer whose bulk connection may have an [alert](crate::bulk::Bulk::alert). Ask after each
    /// [`Self::service`], until there is none.
    fn next_bulk_alert(&mut self) -> Option<Peer>;

    /// Ends one session with a goodbye, once it is established and its peer has consumed all that was sent. Both sinks
    /// then hear of its end as [`Fault::PeerClosed`](crate::error::Fault::PeerClosed), after which either endpoint can
    /// start another with the other.
    ///
    /// Send nothing more on it, and leave no bulk transfer under way. What the peer sends meanwhile may not arrive, as
    /// when an endpoint closes.
    fn release(&mut self, _peer: Peer) {}

    fn begin_close(&mut self, endpoint: EndpointIndex);

    /// Waits for what the endpoint has sent to be safe without it, and starts or continues any goodbyes. Returns true
    /// once that is done.
    fn continue_close(&mut self, endpoint: EndpointIndex, request: CloseRequest) -> bool;

    /// Drops the endpoint and its sessions, of which no sink hears any more.
    fn remove_endpoint(&mut self, endpoint: EndpointIndex);
}
