//! A circuit: an RC queue pair that carries datagrams to and from one peer, and allows it no RDMA.

use std::io;
use std::sync::Arc;

use super::abi::*;
use super::arena::PinnedArena;
use super::connecting::{self, QueueParameters, Retries};
use super::queue::{QueuePair, Receives, WorkCompletionQueue};
use super::receiving::SharedReceiveQueue;
use super::sending::{Parts, SendQueue};
use super::{Adapter, Membership, Route};

const DEPTH: usize = 128;
/// A slot holds a header and the smallest resend copy. Larger copies lie in the arena.
const SLOT_LEN: usize = 576;
/// Each try waits 4.096 µs × 2^16, or 268 ms. The datagram protocol repairs what a circuit loses, so it may give up soon.
const TIMEOUT: u8 = 16;
const RETRIES: u8 = 6;
/// A receiver that has no buffer posted is tried again for ever, every 0.64 ms.
const RNR_RETRIES: u8 = 7;
const RNR_TIMER: u8 = 12;

/// Open it, connect it with the peer's end, and then send. It ends with [`Self::stop`], and is dropped some time later.
pub(crate) struct Circuit {
    queue: SendQueue,
    own: QueueParameters,
}

impl Circuit {
    /// The longest datagram. It holds the longest frame with all its headers.
    pub(crate) const MTU: usize = (8 << 10) + 128;

    pub(super) fn open(
        adapter: &Arc<Adapter>,
        membership: Membership,
        mtu: usize,
        received: Arc<WorkCompletionQueue>,
        receives: Arc<SharedReceiveQueue>,
    ) -> io::Result<Self> {
        let depth = 1 << DEPTH.min(adapter.deepest_queue()).ilog2();
        let pair = QueuePair::new(adapter, depth, received, Some(Receives::Shared(receives)))?;
        let own = connecting::prepare(&pair, membership, ibv_access_flags(0), mtu, 0)?;
        Ok(Self { queue: SendQueue::new(Arc::new(pair), depth, SLOT_LEN)?, own })
    }

    pub(crate) fn own_end(&self) -> QueueParameters {
        self.own
    }

    pub(crate) fn connect(&self, route: Route, peer: QueueParameters) -> io::Result<()> {
        let pair = &self.queue.pair;
        let retries =
            Retries { timeout: TIMEOUT, count: RETRIES, rnr_count: RNR_RETRIES, rnr_timer: RNR_TIMER };
        connecting::connect(pair, route, self.own, peer, retries)?;
        pair.adapter().costs.circuits.add(1);
        Ok(())
    }

    /// Whether a datagram can be posted, which a long one that is not in the arena cannot.
    #[inline]
    pub(crate) fn takes(&self, datagram: Parts<'_>, arena: Option<&Arc<PinnedArena>>) -> bool {
        self.queue.takes(datagram, arena)
    }

    /// Sends datagrams that it [`Self::takes`] with one call, and returns false if there is no room for them all.
    #[inline]
    pub(crate) fn send<'a>(
        &mut self,
        datagrams: impl ExactSizeIterator<Item = Parts<'a>>,
        arena: Option<&Arc<PinnedArena>>,
    ) -> bool {
        self.queue.send(datagrams, arena, |_| {})
    }

    /// Frees what completed sends have used, and notices a failure.
    pub(crate) fn reap(&mut self) {
        self.queue.reap();
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.queue.has_failed
    }

    /// Has the adapter give back the shared receives that the circuit has taken, as completions. Dropping the circuit
    /// before those are polled would lose their slots for good.
    pub(crate) fn stop(&self) {
        _ = self.queue.pair.enter(ibv_qp_state::IBV_QPS_ERR, ibv_qp_attr_mask(0), |_| {});
    }
}
