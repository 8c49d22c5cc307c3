//! Queue pairs and completion queues, as both UD and RC use them.

use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use super::abi::*;
use super::library::*;
use super::receiving::{ReceiveSlots, SharedReceiveQueue};
use super::{Adapter, checked, made};

/// No attribute tells how much a device takes inline, so these are tried in turn. More would lengthen every request.
const INLINE_SIZES: [u32; 5] = [188, 96, 64, 32, 0];

/// The port and the partition that a queue pair belongs to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Membership {
    pub port: u8,
    pub partition_index: u16,
}

/// A completion queue of the adapter's.
pub(super) struct WorkCompletionQueue {
    queue: NonNull<ibv_cq>,
    adapter: Arc<Adapter>,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for WorkCompletionQueue {}
// SAFETY: libibverbs is thread safe.
unsafe impl Sync for WorkCompletionQueue {}

impl WorkCompletionQueue {
    pub(super) fn new(adapter: &Arc<Adapter>, depth: usize) -> io::Result<Self> {
        // SAFETY: the context and the channel are open.
        let queue = unsafe {
            ibv_create_cq(
                adapter.device.context.0.as_ptr(),
                depth as _,
                null_mut(),
                adapter.device.channel,
                0,
            )
        };
        Ok(Self { queue: made(queue)?, adapter: adapter.clone() })
    }

    #[inline]
    pub(super) fn poll<'a>(&self, space: &'a mut [MaybeUninit<ibv_wc>]) -> &'a [ibv_wc] {
        // SAFETY: the call fills as many entries as it returns, in every field that is read.
        unsafe {
            let count = ibv_poll_cq(self.queue.as_ptr(), space.len() as _, space.as_mut_ptr().cast());
            match count {
                0 => {}
                1.. => self.adapter.costs.fruitful_polls.add(1),
                _ => self.adapter.note_failure(),
            }
            std::slice::from_raw_parts(space.as_ptr().cast(), count.max(0) as usize)
        }
    }

    /// Has the next entry make [`Adapter::notifications`] readable.
    pub(super) fn arm(&self) {
        // SAFETY: the queue is there.
        unsafe { ibv_req_notify_cq(self.queue.as_ptr(), 0) };
    }
}

impl Drop for WorkCompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pair has been destroyed, and each of its events was acknowledged when it was read.
        unsafe { ibv_destroy_cq(self.queue.as_ptr()) };
    }
}

/// The buffers that a queue pair receives into, which it keeps for as long as it lasts.
pub(super) enum Receives {
    Own(Arc<ReceiveSlots>),
    Shared(Arc<SharedReceiveQueue>),
}

/// A queue pair, with a completion queue of its own for its sends.
pub(super) struct QueuePair {
    pub(super) pair: NonNull<ibv_qp>,
    pub(super) sent: WorkCompletionQueue,
    pub(super) received: Arc<WorkCompletionQueue>,
    _receives: Option<Receives>,
    pub(super) inline_limit: usize,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for QueuePair {}
// SAFETY: libibverbs is thread safe.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// Makes an RC one that receives nothing.
    pub(super) fn for_rdma(adapter: &Arc<Adapter>, sends: usize) -> io::Result<Self> {
        Self::new(adapter, sends, Arc::new(WorkCompletionQueue::new(adapter, 1)?), None)
    }

    /// Makes a UD one if its `receives` are its own, and otherwise an RC one. They complete on `received`.
    pub(super) fn new(
        adapter: &Arc<Adapter>,
        sends: usize,
        received: Arc<WorkCompletionQueue>,
        receives: Option<Receives>,
    ) -> io::Result<Self> {
        let (kind, depth, shared) = match &receives {
            Some(Receives::Own(slots)) => (ibv_qp_type::IBV_QPT_UD, slots.count(), null_mut()),
            Some(Receives::Shared(shared)) => (ibv_qp_type::IBV_QPT_RC, 0, shared.queue.as_ptr()),
            None => (ibv_qp_type::IBV_QPT_RC, 1, null_mut()),
        };
        // A datagram's header and its body can be in different places.
        let max_send_sge = if receives.is_some() { 2 } else { 1 };
        let sent = WorkCompletionQueue::new(adapter, sends)?;
        let create = |max_inline_data| {
            // SAFETY: the attributes are plain data, and the queues outlive the pair.
            unsafe {
                let mut wanted = ibv_qp_init_attr {
                    send_cq: sent.queue.as_ptr(),
                    recv_cq: received.queue.as_ptr(),
                    srq: shared,
                    cap: ibv_qp_cap {
                        max_send_wr: sends as u32,
                        max_recv_wr: depth as u32,
                        max_send_sge,
                        max_recv_sge: shared.is_null().into(),
                        max_inline_data,
                    },
                    qp_type: kind,
                    ..zeroed()
                };
                made(ibv_create_qp(adapter.domain.as_ptr(), &mut wanted))
                    .map(|pair| (pair, wanted.cap.max_inline_data))
            }
        };
        let [first, others @ ..] = INLINE_SIZES;
        let (pair, inline_limit) =
            others.into_iter().fold(create(first), |made, size| made.or_else(|_| create(size)))?;
        Ok(Self { pair, sent, received, _receives: receives, inline_limit: inline_limit as usize })
    }

    #[inline]
    pub(super) fn adapter(&self) -> &Arc<Adapter> {
        &self.sent.adapter
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: the pair is there.
        unsafe { self.pair.as_ref() }.qp_num
    }

    /// Moves the queue pair to `state`. `set` fills in the attributes that `mask` names.
    pub(super) fn enter(
        &self,
        state: ibv_qp_state::Type,
        mask: ibv_qp_attr_mask,
        set: impl FnOnce(&mut ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: the attributes are plain data.
        unsafe {
            let mut attributes = ibv_qp_attr { qp_state: state, ..zeroed() };
            set(&mut attributes);
            checked(ibv_modify_qp(
                self.pair.as_ptr(),
                &mut attributes,
                (mask | ibv_qp_attr_mask::IBV_QP_STATE).0 as _,
            ))
        }
    }

    /// Makes a work request for one piece, and counts it as posted. An inline one is copied by the CPU.
    #[inline]
    pub(super) fn request(
        &self,
        opcode: ibv_wr_opcode::Type,
        piece: &mut ibv_sge,
        may_be_inline: bool,
        is_signalled: bool,
    ) -> ibv_send_wr {
        let is_inline = may_be_inline && piece.length as usize <= self.inline_limit;
        let costs = &self.adapter().costs;
        costs.work_requests.add(1);
        costs.inline_requests.add(is_inline.into());
        costs.signalled_requests.add(is_signalled.into());
        let send_flags = u32::from(is_inline) * ibv_send_flags::IBV_SEND_INLINE.0
            + u32::from(is_signalled) * ibv_send_flags::IBV_SEND_SIGNALED.0;
        // SAFETY: a request is plain data.
        ibv_send_wr { sg_list: piece, num_sge: 1, opcode, send_flags, ..unsafe { zeroed() } }
    }

    /// Posts all the requests with one call.
    ///
    /// # Safety
    /// Their pieces are valid now, and what those name until the requests complete.
    #[inline]
    pub(super) unsafe fn post_sends(&self, requests: &mut [ibv_send_wr]) -> io::Result<()> {
        self.adapter().costs.send_posts.add(1);
        let first = requests.as_mut_ptr();
        // SAFETY: each link stays inside the slice; the rest is passed on from the caller.
        unsafe {
            for index in 1..requests.len() {
                (*first.add(index - 1)).next = first.add(index);
            }
            checked(ibv_post_send(self.pair.as_ptr(), first, &mut null_mut()))
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it is ours. Once this returns, the adapter has let go of every request.
        unsafe { ibv_destroy_qp(self.pair.as_ptr()) };
    }
}
