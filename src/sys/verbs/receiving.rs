//! Receive buffers, which are posted to a UD queue pair or to the queue that RC queue pairs share.

use std::io;
use std::mem::zeroed;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::abi::*;
use super::library::*;
use super::memory::Slots;
use super::sending::MOST_CHAINED;
use super::{Adapter, checked, made};

const REPOST_BATCH: usize = 16;

/// Equal slots for arrivals. A request's id is its slot's index, with the pool's mark.
pub(super) struct ReceiveSlots {
    slots: Slots,
    count: usize,
    /// What is received starts at this offset in its slot.
    offset: usize,
    len: usize,
    mark: u64,
}

impl ReceiveSlots {
    pub(super) fn new(
        adapter: &Arc<Adapter>,
        count: usize,
        offset: usize,
        len: usize,
        mark: u64,
    ) -> io::Result<Self> {
        Ok(Self { slots: Slots::new(adapter, count, offset + len)?, count, offset, len, mark })
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn all(&self) -> Vec<usize> {
        (0..self.count).collect()
    }

    /// Returns the index of the slot that a completion is for.
    #[inline]
    pub(super) fn index(&self, completion: &ibv_wc) -> usize {
        (completion.wr_id & !self.mark) as usize
    }

    /// # Safety
    /// The completion is a success for one of these slots, which has not been posted again.
    #[inline]
    pub(super) unsafe fn arrival(&self, completion: &ibv_wc) -> Option<&[u8]> {
        // SAFETY: the adapter has finished with the slot.
        let slot = unsafe { self.slots.slot(self.index(completion)) };
        slot[self.offset..].get(..completion.byte_len as usize)
    }

    /// Whether `spent` slots are enough to post. If possible that is left to a poll that has found nothing, so that no
    /// message waits for it.
    #[inline]
    pub(super) fn are_due(&self, spent: usize, is_idle: bool) -> bool {
        spent >= if is_idle { REPOST_BATCH } else { MOST_CHAINED }.min(self.count.div_ceil(4))
    }

    /// Has `post` post the slots in `spent`, a chain at a time.
    pub(super) fn post(
        &self,
        adapter: &Adapter,
        spent: &mut Vec<usize>,
        post: impl Fn(*mut ibv_recv_wr) -> std::ffi::c_int,
    ) -> io::Result<()> {
        for indices in spent.drain(..).as_slice().chunks(MOST_CHAINED) {
            let mut pieces: ArrayVec<ibv_sge, MOST_CHAINED> =
                indices.iter().map(|&index| self.slots.piece(index, self.offset, self.len)).collect();
            let mut requests: ArrayVec<ibv_recv_wr, MOST_CHAINED> = (indices.iter().zip(&mut pieces))
                .map(|(&index, piece)| ibv_recv_wr {
                    wr_id: index as u64 | self.mark,
                    next: null_mut(),
                    sg_list: piece,
                    num_sge: 1,
                })
                .collect();
            let first = requests.as_mut_ptr();
            for index in 1..indices.len() {
                // SAFETY: both requests lie inside the array.
                unsafe { (*first.add(index - 1)).next = first.add(index) };
            }
            adapter.costs.receive_posts.add(1);
            checked(post(first))?;
        }
        Ok(())
    }
}

/// The one receive queue of a port's RC queue pairs, so that their buffers do not grow with their number.
pub(super) struct SharedReceiveQueue {
    pub(super) queue: NonNull<ibv_srq>,
    pub(super) slots: ReceiveSlots,
    adapter: Arc<Adapter>,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for SharedReceiveQueue {}
// SAFETY: libibverbs is thread safe.
unsafe impl Sync for SharedReceiveQueue {}

impl SharedReceiveQueue {
    /// The ids of its requests have this bit.
    pub(super) const MARK: u64 = 1 << 32;

    /// Opens it with `count` receives of `len` bytes posted.
    pub(super) fn open(adapter: &Arc<Adapter>, count: usize, len: usize) -> io::Result<Self> {
        let slots = ReceiveSlots::new(adapter, count, 0, len, Self::MARK)?;
        // SAFETY: the attributes are plain data, and the domain is there.
        let queue = made(unsafe {
            let attr = ibv_srq_attr { max_wr: count as u32, max_sge: 1, srq_limit: 0 };
            ibv_create_srq(adapter.domain.as_ptr(), &mut ibv_srq_init_attr { attr, ..zeroed() })
        })?;
        let shared = Self { queue, slots, adapter: adapter.clone() };
        shared.post(&mut shared.slots.all())?;
        Ok(shared)
    }

    pub(super) fn post(&self, spent: &mut Vec<usize>) -> io::Result<()> {
        // SAFETY: the slots outlive the queue, and nothing refers to these.
        self.slots.post(&self.adapter, spent, |first| unsafe {
            ibv_post_srq_recv(self.queue.as_ptr(), first, &mut null_mut())
        })
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: each of its queue pairs holds it, and so is gone.
        unsafe { ibv_destroy_srq(self.queue.as_ptr()) };
    }
}
