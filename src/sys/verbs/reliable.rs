//! An RC queue pair that does only RDMA, and so needs no receive buffers.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::mem::{MaybeUninit, zeroed};
use std::sync::Arc;
use std::{fmt, io};

use crate::sys::device_buffer::Run;
use crate::sys::span::{Span, SpanMut};

use super::abi::*;
use super::connecting::{self, QueueParameters, Retries};
use super::library::*;
use super::memory::Slots;
use super::queue::QueuePair;
use super::{Adapter, Membership, Pin, Route, checked};

/// The length of a bounce buffer.
pub(crate) const BOUNCE_LEN: usize = 8 << 10;
const BOUNCE_SLOTS: usize = 32;
pub(crate) const BOUNCE_BYTES: usize = BOUNCE_SLOTS * BOUNCE_LEN;
const DEPTH: usize = 128;
const POLL_BATCH: usize = 16;
const MOST_READS: i32 = 16;
/// Each try waits 4.096 µs × 2^18, or 1.07 s. With the retries, that outlasts a pause storm or a rerouting.
const TIMEOUT: u8 = 18;
const RETRIES: u8 = 7;
/// Soft-RoCE, which has this vendor id, takes 7 retries to mean for ever. It would never report a peer that has failed.
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
/// The retries take 8.6 s. An adapter that is silent for longer is slow to time out, or has forgotten its work.
const PATIENCE_SECONDS: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Write,
    Read,
}

/// One read or write.
pub(crate) struct RdmaRequest<'a> {
    pub direction: Direction,
    pub local: Run<'a>,
    /// It covers the local bytes. Without it they are at most [`BOUNCE_LEN`] of host memory, and go through a bounce buffer.
    pub pin: Option<Arc<Pin>>,
    pub address: u64,
    pub remote_key: u32,
}

/// What has broken the connection.
#[derive(Debug)]
pub(crate) enum QueueError {
    Operation(ibv_wc_status::Type),
    NotPosted(io::Error),
    Stalled,
}

impl QueueError {
    /// Whether the likely cause is that one side had withdrawn its memory, which stops both.
    pub(crate) fn is_withdrawal(&self) -> bool {
        use ibv_wc_status::{IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR};
        matches!(self, Self::Operation(IBV_WC_REM_ACCESS_ERR | IBV_WC_WR_FLUSH_ERR))
    }
}

impl fmt::Display for QueueError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operation(status) => {
                // SAFETY: libibverbs is loaded, and has a static text for any status.
                f.write_str(&unsafe { CStr::from_ptr(ibv_wc_status_str(*status)) }.to_string_lossy())
            }
            Self::NotPosted(error) => error.fmt(f),
            Self::Stalled => write!(f, "the adapter has completed nothing for {PATIENCE_SECONDS} s"),
        }
    }
}

struct PostedWork {
    direction: Direction,
    len: usize,
    /// Work without one has the oldest bounce slot that is in use.
    pin: Option<Arc<Pin>>,
}

/// An RC queue pair. Open it, connect it with the peer's parameters, and then post, poll and take what has finished.
/// Dropping it ends all access through it.
pub(crate) struct ReliableQueue {
    /// It comes first, so that the adapter lets go of the memory before that is released.
    pair: QueuePair,
    posted: VecDeque<PostedWork>,
    /// So many of those have completed.
    finished: usize,
    bounce: Option<Slots>,
    /// The bounce slots are used in turn.
    oldest_slot: usize,
    used_slots: usize,
    /// Operations have been waiting for this long since one last completed.
    seconds_waited: u8,
    depth: usize,
    own: QueueParameters,
}

impl ReliableQueue {
    pub(crate) fn open(adapter: &Arc<Adapter>, membership: Membership, mtu: usize) -> io::Result<Self> {
        let depth = DEPTH.min(adapter.deepest_queue());
        let pair = QueuePair::for_rdma(adapter, depth)?;
        let access = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        let reads = adapter.limits.max_qp_rd_atom.min(MOST_READS) as u8;
        let own = connecting::prepare(&pair, membership, access, mtu, reads)?;
        // SAFETY: the request is plain data, and names no memory. It is there for `has_stopped_while_idle`.
        checked(unsafe { ibv_post_recv(pair.pair.as_ptr(), &mut zeroed(), &mut std::ptr::null_mut()) })?;
        Ok(Self {
            pair,
            posted: VecDeque::new(),
            finished: 0,
            bounce: None,
            oldest_slot: 0,
            used_slots: 0,
            seconds_waited: 0,
            depth,
            own,
        })
    }

    pub(crate) fn connect(&self, route: Route, peer: QueueParameters) -> io::Result<()> {
        let count = RETRIES - u8::from(self.adapter().limits.vendor_id == SOFT_ROCE_VENDOR);
        let retries = Retries { timeout: TIMEOUT, count, ..Retries::default() };
        connecting::connect(&self.pair, route, self.own, peer, retries)?;
        self.adapter().costs.connections.add(1);
        Ok(())
    }

    pub(crate) fn adapter(&self) -> &Arc<Adapter> {
        self.pair.adapter()
    }

    pub(crate) fn parameters(&self) -> QueueParameters {
        self.own
    }

    #[inline]
    pub(crate) fn has_room(&self, is_bounced: bool) -> bool {
        self.posted.len() < self.depth && !(is_bounced && self.used_slots == BOUNCE_SLOTS)
    }

    /// Pins [`BOUNCE_BYTES`] for the bounce buffers, unless that has been done.
    #[inline]
    pub(crate) fn prepare_bouncing(&mut self) -> io::Result<()> {
        if self.bounce.is_none() {
            self.bounce = Some(Slots::new(self.pair.adapter(), BOUNCE_SLOTS, BOUNCE_LEN)?);
        }
        Ok(())
    }

    /// There must be room, and work without a pin needs [`Self::prepare_bouncing`].
    pub(crate) fn post(&mut self, request: RdmaRequest<'_>) -> Result<(), QueueError> {
        let RdmaRequest { direction, local, pin, address, remote_key } = request;
        assert!(self.has_room(pin.is_none()));
        let mut piece = match (&pin, local) {
            (Some(pin), _) => pin.piece(local.address() - pin.address() as usize, local.len()),
            (None, Run::Host(bytes)) => self.take_slot(direction, bytes),
            (None, Run::Device(_)) => unreachable!("device memory is never bounced"),
        };
        let opcode = match direction {
            Direction::Write => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            Direction::Read => ibv_wr_opcode::IBV_WR_RDMA_READ,
        };
        // Most work ends an operation, whose application is waiting to hear of it.
        let is_signalled = true;
        let may_be_inline = direction == Direction::Write && matches!(local, Run::Host(_));
        let mut request = self.pair.request(opcode, &mut piece, may_be_inline, is_signalled);
        request.wr.rdma.remote_addr = address;
        request.wr.rdma.rkey = remote_key;
        // SAFETY: the pin and the slots are kept until the completion, or until the queue pair is gone.
        unsafe { self.pair.post_sends(&mut [request]) }.map_err(QueueError::NotPosted)?;
        self.posted.push_back(PostedWork { direction, len: local.len(), pin });
        Ok(())
    }

    fn take_slot(&mut self, direction: Direction, bytes: Span<'_>) -> ibv_sge {
        let slots = self.bounce.as_ref().expect("the caller has prepared them");
        let index = (self.oldest_slot + self.used_slots) % BOUNCE_SLOTS;
        self.used_slots += 1;
        if direction == Direction::Write {
            // SAFETY: the operation that last had the slot has completed.
            SpanMut::from(unsafe { slots.slot(index) }).fill(bytes);
        }
        slots.piece(index, 0, bytes.len())
    }

    /// Learns which operations have finished. After a failure, those can still be taken, but no others will finish.
    #[inline]
    pub(crate) fn poll(&mut self) -> Result<(), QueueError> {
        if !self.is_waiting() {
            return Ok(());
        }
        for completion in self.pair.sent.poll(&mut [MaybeUninit::uninit(); POLL_BATCH]) {
            if completion.status != ibv_wc_status::IBV_WC_SUCCESS {
                return Err(QueueError::Operation(completion.status));
            }
            self.finished += 1;
            self.seconds_waited = 0;
        }
        if self.seconds_waited > PATIENCE_SECONDS { Err(QueueError::Stalled) } else { Ok(()) }
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        self.finished < self.posted.len()
    }

    #[inline]
    pub(crate) fn has_finished(&self) -> bool {
        self.finished > 0
    }

    /// Lets go of the oldest operation, which must have finished. Returns the bytes of a bounced read.
    pub(crate) fn take_finished(&mut self) -> Span<'_> {
        assert!(self.has_finished());
        self.finished -= 1;
        let Some(PostedWork { direction, len, pin }) = self.posted.pop_front() else { return Span::EMPTY };
        let costs = &self.pair.adapter().costs;
        if direction == Direction::Write { &costs.rdma_sent_bytes } else { &costs.rdma_received_bytes }
            .add(len);
        let Some(slots) = self.bounce.as_ref().filter(|_| pin.is_none()) else { return Span::EMPTY };
        costs.bounced_bytes.add(len);
        let index = self.oldest_slot;
        self.oldest_slot = (index + 1) % BOUNCE_SLOTS;
        self.used_slots -= 1;
        // SAFETY: the operation that had the slot has completed, and no other is posted while `self` is borrowed.
        if direction == Direction::Read { unsafe { &slots.slot(index)[..len] }.into() } else { Span::EMPTY }
    }

    /// Call this about once a second while the process runs.
    pub(crate) fn count_second(&mut self) {
        self.seconds_waited = self.seconds_waited.saturating_add(self.is_waiting().into());
    }

    /// Whether the adapter has stopped the queue pair, as it does when the peer names memory that is no longer
    /// registered. Not every adapter raises an event for that, but all flush the one receive that is posted. With work
    /// of our own, [`Self::poll`] has the better reason.
    pub(crate) fn has_stopped_while_idle(&self) -> bool {
        !self.is_waiting() && !self.pair.received.poll(&mut [MaybeUninit::uninit()]).is_empty()
    }

    /// Has the next completion make [`Adapter::notifications`] readable.
    pub(crate) fn arm(&self) {
        self.pair.sent.arm();
    }
}
