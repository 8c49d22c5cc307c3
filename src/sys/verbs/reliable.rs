//! An RC queue pair that does only RDMA, and so needs no receive buffers.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::{fmt, io};

use crate::sys::span::{Span, SpanMut};

use super::abi::*;
use super::library::*;
use super::memory::Slots;
use super::queue::QueuePair;
use super::{Adapter, Membership, Pin, Route};

/// Up to here a copy costs less than a registration.
pub(crate) const BOUNCE_LEN: usize = 8 << 10;
const DEPTH: usize = 32;
const POLL_BATCH: usize = 16;
const MOST_READS: i32 = 16;
/// Each of seven tries waits 4.096 µs × 2^15, or 134 ms.
const TIMEOUT: u8 = 15;
/// Soft-RoCE takes 7 to mean for ever, and so would never report a peer that has failed.
const RETRIES: u8 = 6;
/// This is far longer than the retries take, so only an adapter that has forgotten its work stays silent for so long.
const PATIENCE_SECONDS: u8 = 10;
const SEQUENCE_MASK: u32 = (1 << 24) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Write,
    Read,
}

/// What each end must know of the other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueParameters {
    pub number: u32,
    pub first_sequence: u32,
    pub mtu: u32,
    /// It serves so many reads at once.
    pub reads: u8,
}

/// Our side of an operation.
pub(crate) enum LocalMemory<'a> {
    Pinned(Pin),
    /// At most [`BOUNCE_LEN`] bytes to write, which are copied now. For a read, only their number counts.
    Bounced(Span<'a>),
}

/// What has broken the connection.
#[derive(Clone, Copy, Debug)]
pub(crate) enum QueueError {
    Operation(ibv_wc_status::Type),
    /// The peer has stopped answering just after a read.
    ///
    /// An adapter repeats a read whose response is late. If the read has completed meanwhile, the peer may have
    /// withdrawn the memory, and the repeat then stops its queue pair without a word to this side. A broken link looks
    /// the same, but it also fails the next queue pair, on which nothing has been read.
    UnansweredAfterRead,
    Stalled,
}

impl QueueError {
    /// Whether the likely cause is that one side had withdrawn its memory, which stops both.
    pub(crate) fn is_withdrawal(self) -> bool {
        use ibv_wc_status::{IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR};
        matches!(
            self,
            Self::Operation(IBV_WC_REM_ACCESS_ERR | IBV_WC_WR_FLUSH_ERR) | Self::UnansweredAfterRead
        )
    }
}

impl fmt::Display for QueueError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Operation(status) => {
                // SAFETY: libibverbs is loaded, and has a static text for any status.
                f.write_str(&unsafe { CStr::from_ptr(ibv_wc_status_str(status)) }.to_string_lossy())
            }
            Self::UnansweredAfterRead => f.write_str("the peer has stopped answering after a read"),
            Self::Stalled => write!(f, "the adapter has completed nothing for {PATIENCE_SECONDS} s"),
        }
    }
}

struct PostedWork {
    direction: Direction,
    len: usize,
    pin: Option<Pin>,
}

/// An RC queue pair. Open it, connect it with the peer's parameters, and then post and poll. Dropping it ends all the
/// access that was posted.
pub(crate) struct ReliableQueue {
    /// It comes first, so that the adapter lets go of the memory before that is released.
    pair: QueuePair,
    posted: VecDeque<PostedWork>,
    /// Operation `n` has slot `n % depth`.
    bounce: Option<Slots>,
    completed: usize,
    /// The number of the last read that has completed.
    last_read: Option<usize>,
    /// Operations have been waiting for this long since one last completed.
    seconds_waited: u8,
    depth: usize,
    own: QueueParameters,
}

impl ReliableQueue {
    pub(crate) fn open(adapter: &Arc<Adapter>, membership: Membership, mtu: usize) -> io::Result<Self> {
        use ibv_qp_attr_mask as Mask;
        let depth = DEPTH.min(adapter.deepest_queue());
        let pair = QueuePair::new(adapter, ibv_qp_type::IBV_QPT_RC, depth, 1)?;
        let access = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        pair.enter(ibv_qp_state::IBV_QPS_INIT, mask, |to| {
            to.pkey_index = membership.partition_index;
            to.port_num = membership.port;
            to.qp_access_flags = access.0;
        })?;
        let own = QueueParameters {
            number: pair.number(),
            // Random, so that a packet for an earlier pair with this number is not taken for a new one.
            first_sequence: fastrand::u32(..) & SEQUENCE_MASK,
            mtu: mtu as u32,
            reads: adapter.limits.max_qp_rd_atom.min(MOST_READS) as u8,
        };
        Ok(Self {
            pair,
            posted: VecDeque::new(),
            bounce: None,
            completed: 0,
            last_read: None,
            seconds_waited: 0,
            depth,
            own,
        })
    }

    pub(crate) fn connect(&self, route: Route, peer: QueueParameters) -> io::Result<()> {
        use ibv_qp_attr_mask as Mask;
        let mask = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        let mask = mask | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        self.pair.enter(ibv_qp_state::IBV_QPS_RTR, mask, |to| {
            to.ah_attr = route.attributes();
            to.path_mtu = (self.own.mtu.min(peer.mtu).max(256) / 128).ilog2();
            to.dest_qp_num = peer.number;
            to.rq_psn = peer.first_sequence & SEQUENCE_MASK;
            to.max_dest_rd_atomic = self.own.reads;
        })?;
        let mask = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.pair.enter(
            ibv_qp_state::IBV_QPS_RTS,
            mask | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC,
            |to| {
                to.timeout = TIMEOUT;
                to.retry_cnt = RETRIES;
                to.sq_psn = self.own.first_sequence;
                to.max_rd_atomic = self.adapter().limits.max_qp_init_rd_atom.min(peer.reads.into()) as u8;
            },
        )?;
        self.adapter().costs.connections.add(1);
        Ok(())
    }

    pub(crate) fn adapter(&self) -> &Arc<Adapter> {
        self.pair.adapter()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.posted.len() == self.depth
    }

    fn is_idle(&self) -> bool {
        self.posted.is_empty()
    }

    pub(crate) fn parameters(&self) -> QueueParameters {
        self.own
    }

    /// The queue must not be full.
    pub(crate) fn post(
        &mut self,
        direction: Direction,
        local: LocalMemory<'_>,
        address: u64,
        remote_key: u32,
    ) -> io::Result<()> {
        assert!(!self.is_full());
        let (mut piece, pin) = match local {
            LocalMemory::Pinned(pin) => (pin.piece(0, pin.size()), Some(pin)),
            LocalMemory::Bounced(bytes) => {
                let index = (self.completed + self.posted.len()) % self.depth;
                let slots = match &mut self.bounce {
                    Some(slots) => slots,
                    none => none.insert(Slots::new(self.pair.adapter(), self.depth, BOUNCE_LEN)?),
                };
                if direction == Direction::Write {
                    // SAFETY: the operation that last had the slot has completed.
                    SpanMut::from(unsafe { slots.slot(index) }).fill(bytes);
                }
                (slots.piece(index, 0, bytes.len()), None)
            }
        };
        let (len, opcode) = match direction {
            Direction::Write => (piece.length as usize, ibv_wr_opcode::IBV_WR_RDMA_WRITE),
            Direction::Read => (piece.length as usize, ibv_wr_opcode::IBV_WR_RDMA_READ),
        };
        // Every operation gets a completion, since that is when its memory is unpinned.
        let is_signalled = true;
        let mut request = self.pair.request(opcode, &mut piece, is_signalled);
        request.wr.rdma.remote_addr = address;
        request.wr.rdma.rkey = remote_key;
        // SAFETY: the pin and the slots are kept until the completion, or until the queue pair is gone.
        unsafe { self.pair.post_sends(&mut [request]) }?;
        self.posted.push_back(PostedWork { direction, len, pin });
        Ok(())
    }

    /// Reports finished operations in the order of posting, each once its memory is unpinned. A bounced read comes
    /// with its bytes. After a failure the queue is of no more use.
    pub(crate) fn poll(&mut self, mut finished: impl FnMut(Span<'_>)) -> Result<(), QueueError> {
        for completion in self.pair.sent.poll(&mut [MaybeUninit::uninit(); POLL_BATCH]) {
            if completion.status != ibv_wc_status::IBV_WC_SUCCESS {
                return Err(self.error_for(completion.status));
            }
            let Some(PostedWork { direction, len, pin }) = self.posted.pop_front() else { break };
            let costs = &self.pair.adapter().costs;
            if direction == Direction::Write { &costs.rdma_sent_bytes } else { &costs.rdma_received_bytes }
                .add(len);
            let slots = self.bounce.as_ref().filter(|_| pin.is_none() && direction == Direction::Read);
            drop(pin);
            let bytes = slots.map_or(Span::EMPTY, |slots| {
                // SAFETY: the operation that had the slot has just completed.
                unsafe { &slots.slot(self.completed % self.depth)[..len] }.into()
            });
            if direction == Direction::Read {
                self.last_read = Some(self.completed);
            }
            self.completed += 1;
            self.seconds_waited = 0;
            finished(bytes);
        }
        if self.seconds_waited > PATIENCE_SECONDS { Err(QueueError::Stalled) } else { Ok(()) }
    }

    fn error_for(&self, status: ibv_wc_status::Type) -> QueueError {
        // Only the operations that were in flight beside a read can overtake its repeat.
        let follows_a_read = self.last_read.is_some_and(|number| self.completed - number <= self.depth);
        if status == ibv_wc_status::IBV_WC_RETRY_EXC_ERR && follows_a_read {
            QueueError::UnansweredAfterRead
        } else {
            QueueError::Operation(status)
        }
    }

    /// Call this about once a second while the process runs.
    pub(crate) fn count_second(&mut self) {
        self.seconds_waited = self.seconds_waited.saturating_add((!self.is_idle()).into());
    }

    /// Has the next completion make [`Adapter::notifications`] readable.
    pub(crate) fn arm(&self) {
        self.pair.sent.arm();
    }
}
