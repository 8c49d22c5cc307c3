//! The send queue of a queue pair that carries datagrams, whether UD or RC.

use std::collections::VecDeque;
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::abi::*;
use super::arena::{Hold, PinnedArena};
use super::memory::Slots;
use super::queue::QueuePair;
use super::{Adapter, POLL_BATCH};

pub(super) const MOST_CHAINED: usize = 64;
const LONGEST_SIGNAL_PERIOD: usize = 64;

/// A datagram's header and its body.
pub(crate) type Parts<'a> = [&'a [u8]; 2];

/// Posts datagrams in one of three ways. A short one goes inline. A body in the arena is sent from there, behind a
/// header in a slot. Any other is copied into its slot whole.
pub(super) struct SendQueue {
    /// It comes first, so that the adapter lets go of the memory before that is released.
    pub(super) pair: Arc<QueuePair>,
    slots: Slots,
    slot_len: usize,
    /// The arena's holds, each with the number of the request that ends it.
    holds: Holds,
    /// Request `n` uses slot `n % depth`. The depth is a power of two.
    depth: usize,
    /// One request in this many is signalled. It is a power of two too.
    signal_period: usize,
    posted: usize,
    completed: usize,
    /// An error has stopped the queue pair.
    pub has_failed: bool,
}

#[derive(Default)]
struct Holds {
    arena: Option<Arc<PinnedArena>>,
    until: VecDeque<(usize, Hold)>,
}

impl Holds {
    fn add(&mut self, arena: &Arc<PinnedArena>, request: usize, hold: Hold) {
        self.arena.get_or_insert_with(|| arena.clone()).arena.hold(hold);
        self.until.push_back((request, hold));
    }

    fn release(&mut self, completed: usize) {
        while let Some(pinned) = &self.arena
            && let Some((_, hold)) = self.until.pop_front_if(|(request, _)| *request <= completed)
        {
            pinned.arena.release(hold);
        }
    }
}

impl Drop for Holds {
    fn drop(&mut self) {
        self.release(usize::MAX);
    }
}

impl SendQueue {
    /// `depth` is that of the pair's send queue, and a power of two.
    pub(super) fn new(pair: Arc<QueuePair>, depth: usize, slot_len: usize) -> io::Result<Self> {
        Ok(Self {
            // With a stride of whole pages, every header would compete for one set of the cache.
            slots: Slots::new(pair.adapter(), depth, slot_len.next_multiple_of(128) + 64)?,
            pair,
            slot_len,
            holds: Holds::default(),
            depth,
            signal_period: (depth / 4).clamp(1, LONGEST_SIGNAL_PERIOD),
            posted: 0,
            completed: 0,
            has_failed: false,
        })
    }

    pub(super) fn adapter(&self) -> &Arc<Adapter> {
        self.pair.adapter()
    }

    /// Forgets what was posted. The pair must have been reset, and its completions dropped.
    pub(super) fn restart(&mut self) {
        self.holds.release(usize::MAX);
        self.posted = 0;
        self.completed = 0;
        self.has_failed = false;
    }

    /// Whether a datagram can be posted, which a long one that is not in the arena cannot.
    #[inline]
    pub(super) fn takes(&self, [head, body]: Parts<'_>, arena: Option<&Arc<PinnedArena>>) -> bool {
        head.len() + body.len() <= self.slot_len || arena.is_some_and(|pinned| pinned.contains(body))
    }

    /// Sends datagrams that it [`Self::takes`] with one call, and returns false if there is no room for them all.
    /// Their bodies come from one allocation. `address` completes each request.
    #[inline]
    pub(super) fn send<'a>(
        &mut self,
        datagrams: impl ExactSizeIterator<Item = Parts<'a>>,
        arena: Option<&Arc<PinnedArena>>,
        address: impl Fn(&mut ibv_send_wr),
    ) -> bool {
        // Requests after the last signalled one hold their slots, so a burst could otherwise never fit.
        let count = datagrams.len().min(MOST_CHAINED).min(self.depth + 1 - self.signal_period);
        if self.posted + count > self.completed + self.depth {
            self.reap();
            if self.posted + count > self.completed + self.depth {
                return false;
            }
        }
        let mut pieces = ArrayVec::<ArrayVec<ibv_sge, 2>, MOST_CHAINED>::new();
        let mut hold = None;
        for (number, datagram) in (self.posted..).zip(datagrams.take(count)) {
            pieces.push(self.lay_out(number & (self.depth - 1), datagram, arena, &mut hold));
        }
        let last = self.posted + count;
        let costs = &self.pair.adapter().costs;
        let mut requests = ArrayVec::<ibv_send_wr, MOST_CHAINED>::new();
        for pieces in &mut pieces {
            self.posted += 1;
            let len: usize = pieces.iter().map(|piece| piece.length as usize).sum();
            let is_inline = len <= self.pair.inline_limit;
            // The arena must hear soon that it has been read, even if nothing follows.
            let is_signalled =
                self.posted & (self.signal_period - 1) == 0 || self.posted == last && hold.is_some();
            costs.datagram_bytes.add(len);
            costs.work_requests.add(1);
            costs.inline_requests.add(is_inline.into());
            costs.signalled_requests.add(is_signalled.into());
            let mut request = ibv_send_wr {
                wr_id: self.posted as u64,
                sg_list: pieces.as_mut_ptr(),
                num_sge: pieces.len() as _,
                opcode: ibv_wr_opcode::IBV_WR_SEND,
                send_flags: u32::from(is_inline) * ibv_send_flags::IBV_SEND_INLINE.0
                    + u32::from(is_signalled) * ibv_send_flags::IBV_SEND_SIGNALED.0,
                // SAFETY: a request is plain data.
                ..unsafe { zeroed() }
            };
            address(&mut request);
            requests.push(request);
        }
        if let Some((arena, hold)) = arena.zip(hold) {
            self.holds.add(arena, last, hold);
        }
        // SAFETY: inline pieces are read during the call. The slots and the arena outlive the queue pair.
        self.has_failed |= unsafe { self.pair.post_sends(&mut requests) }.is_err();
        true
    }

    /// Returns the pieces of one request. It sets `hold` if the adapter will read the arena.
    #[inline(always)]
    fn lay_out(
        &self,
        index: usize,
        [head, body]: Parts<'_>,
        arena: Option<&Arc<PinnedArena>>,
        hold: &mut Option<Hold>,
    ) -> ArrayVec<ibv_sge, 2> {
        let len = head.len() + body.len();
        let mut pieces = ArrayVec::new();
        if len <= self.pair.inline_limit {
            // An inline piece needs no key. One of no bytes would stand for 2 GiB on some adapters.
            for part in [head, body].into_iter().filter(|part| !part.is_empty()) {
                pieces.push(ibv_sge { addr: part.as_ptr() as u64, length: part.len() as u32, lkey: 0 });
            }
            return pieces;
        }
        // SAFETY: the request that last used the slot has completed.
        let slot = unsafe { self.slots.slot(index) };
        slot[..head.len()].copy_from_slice(head);
        match arena.filter(|_| !body.is_empty()).and_then(|arena| arena.piece(body)) {
            Some((piece, held)) => {
                pieces.extend([self.slots.piece(index, 0, head.len()), piece]);
                *hold = Some(held);
            }
            None => {
                slot[head.len()..len].copy_from_slice(body);
                pieces.push(self.slots.piece(index, 0, len));
                self.pair.adapter().costs.staged_bytes.add(body.len());
            }
        }
        pieces
    }

    /// Frees what completed sends have used, and notices a failure.
    pub(super) fn reap(&mut self) {
        let mut space = [MaybeUninit::uninit(); POLL_BATCH];
        loop {
            let completions = self.pair.sent.poll(&mut space);
            for completion in completions {
                match completion.status {
                    ibv_wc_status::IBV_WC_SUCCESS => self.completed = completion.wr_id as usize,
                    _ => self.has_failed = true,
                }
            }
            if completions.len() < POLL_BATCH {
                return self.holds.release(self.completed);
            }
        }
    }
}
