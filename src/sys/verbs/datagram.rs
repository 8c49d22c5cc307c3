//! A UD queue pair with its buffers, in two halves, so that a datagram can be answered while it is being read.

use std::io;
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ptr::null_mut;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::abi::*;
use super::memory::Slots;
use super::queue::QueuePair;
use super::{Adapter, AddressHandle, Membership};

/// Every receive starts with room for a global route header.
pub(crate) const GRH_LEN: usize = 40;
/// The header starts at this offset in its slot, so that the datagram after it starts on a cache line.
const GRH_OFFSET: usize = 64 - GRH_LEN;
/// The Q_Key has its top bit clear, since a key with that bit set needs privileges.
const QUEUE_KEY: u32 = u32::from_be_bytes(*b"rsfb");
const MOST_CHAINED: usize = 64;
pub(crate) const POLL_BATCH: usize = 16;
const REPOST_BATCH: usize = 16;
const LONGEST_SIGNAL_PERIOD: usize = 64;

struct Shared {
    /// This field is dropped first, so that the adapter lets go of the slots before they are unmapped.
    pair: QueuePair,
    outgoing: Slots,
    incoming: Slots,
    membership: Membership,
    mtu: usize,
}

/// The sending half of a UD queue pair. It copies each datagram into a registered slot, and posts it from there.
pub(crate) struct DatagramSender {
    shared: Arc<Shared>,
    /// Request `n` uses slot `n % depth`. The depth is a power of two.
    depth: usize,
    /// One request in this many is signalled. It is a power of two too.
    signal_period: usize,
    posted: usize,
    completed: usize,
    /// An error has stopped the queue pair until [`restart_datagrams`].
    pub has_failed: bool,
}

/// The receiving half of a UD queue pair. It lends out each datagram in its slot, and posts the slots again in batches.
pub(crate) struct DatagramReceiver {
    shared: Arc<Shared>,
    depth: usize,
    /// These slots have been read, and wait to be posted again.
    spent: Vec<usize>,
    is_ipv4: bool,
    pub has_failed: bool,
}

/// Where a datagram came from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source {
    /// This is unspecified if the datagram had no global route header.
    pub gid: Ipv6Addr,
    /// This is 0 on Ethernet.
    pub lid: u16,
    pub queue: u32,
}

/// What a UD queue pair is opened with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DatagramConfig {
    pub membership: Membership,
    pub mtu: usize,
    /// Peers will address a RoCE v2 GID that stands for an IPv4 address.
    pub is_ipv4: bool,
    /// The send queue gets this many entries, rounded down to a power of two.
    pub sends: usize,
    pub receives: usize,
}

/// Opens a UD queue pair, with all its receives posted.
pub(crate) fn open_datagrams(
    adapter: &Arc<Adapter>,
    config: DatagramConfig,
) -> io::Result<(DatagramSender, DatagramReceiver)> {
    let DatagramConfig { membership, mtu, is_ipv4, sends, receives } = config;
    let sends = 1 << sends.ilog2();
    let outgoing = Slots::new(adapter, sends, mtu)?;
    let incoming = Slots::new(adapter, receives, GRH_OFFSET + GRH_LEN + mtu)?;
    let pair = QueuePair::new(adapter, ibv_qp_type::IBV_QPT_UD, sends, receives)?;
    let shared = Arc::new(Shared { pair, outgoing, incoming, membership, mtu });
    let signal_period = (sends / 4).clamp(1, LONGEST_SIGNAL_PERIOD);
    let mut sender = DatagramSender {
        shared: shared.clone(),
        depth: sends,
        signal_period,
        posted: 0,
        completed: 0,
        has_failed: false,
    };
    let mut receiver =
        DatagramReceiver { shared, depth: receives, spent: Vec::new(), is_ipv4, has_failed: false };
    start(&mut sender, &mut receiver)?;
    Ok((sender, receiver))
}

/// Takes the queue pair from any state to a working one. It keeps its number, so peers notice only the loss.
pub(crate) fn restart_datagrams(
    sender: &mut DatagramSender,
    receiver: &mut DatagramReceiver,
) -> io::Result<()> {
    let pair = &sender.shared.pair;
    pair.enter(ibv_qp_state::IBV_QPS_RESET, ibv_qp_attr_mask(0), |_| {})?;
    let mut space = [MaybeUninit::uninit(); POLL_BATCH];
    while !(pair.sent.poll(&mut space).is_empty() && pair.received.poll(&mut space).is_empty()) {}
    start(sender, receiver)
}

/// Takes a queue pair from the reset state to a working one. A new one is not reset first, since on Intel's adapters
/// that would be its end.
fn start(sender: &mut DatagramSender, receiver: &mut DatagramReceiver) -> io::Result<()> {
    use ibv_qp_attr_mask as Mask;
    let Shared { pair, membership, .. } = &*sender.shared;
    pair.enter(
        ibv_qp_state::IBV_QPS_INIT,
        Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY,
        |to| {
            to.pkey_index = membership.partition_index;
            to.port_num = membership.port;
            to.qkey = QUEUE_KEY;
        },
    )?;
    receiver.spent = (0..receiver.depth).collect();
    receiver.repost()?;
    pair.enter(ibv_qp_state::IBV_QPS_RTR, Mask(0), |_| {})?;
    pair.enter(ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN, |_| {})?;
    sender.posted = 0;
    sender.completed = 0;
    sender.has_failed = false;
    receiver.has_failed = false;
    Ok(())
}

impl DatagramSender {
    pub(crate) fn queue_number(&self) -> u32 {
        self.shared.pair.number()
    }

    /// Sends the datagrams, each of which is given in two parts, with one call. It returns false if there is no room
    /// for them all.
    #[inline]
    pub(crate) fn send<'a>(
        &mut self,
        handle: &AddressHandle,
        queue: u32,
        datagrams: impl ExactSizeIterator<Item = [&'a [u8]; 2]>,
    ) -> bool {
        // Requests after the last signalled one hold their slots, so a burst could otherwise never fit.
        let count = datagrams.len().min(MOST_CHAINED).min(self.depth + 1 - self.signal_period);
        if self.posted + count > self.completed + self.depth {
            self.reap();
            if self.posted + count > self.completed + self.depth {
                return false;
            }
        }
        let Shared { pair, outgoing, .. } = &*self.shared;
        let mut pieces = ArrayVec::<ibv_sge, MOST_CHAINED>::new();
        for (sequence, [head, body]) in (self.posted..).zip(datagrams.take(count)) {
            let index = sequence & (self.depth - 1);
            let len = head.len() + body.len();
            // SAFETY: the request that last used the slot has completed.
            let slot = unsafe { outgoing.slot(index) };
            slot[..head.len()].copy_from_slice(head);
            slot[head.len()..len].copy_from_slice(body);
            pieces.push(outgoing.piece(index, 0, len));
            pair.adapter().costs.datagram_bytes.add(len);
        }
        let mut requests = ArrayVec::<ibv_send_wr, MOST_CHAINED>::new();
        for piece in &mut pieces {
            self.posted += 1;
            let is_signalled = self.posted & (self.signal_period - 1) == 0;
            let mut request = pair.request(ibv_wr_opcode::IBV_WR_SEND, piece, is_signalled);
            request.wr_id = self.posted as u64;
            request.wr.ud.ah = handle.handle.as_ptr();
            request.wr.ud.remote_qpn = queue;
            request.wr.ud.remote_qkey = QUEUE_KEY;
            requests.push(request);
        }
        // SAFETY: the slots outlive the queue pair.
        self.has_failed |= unsafe { pair.post_sends(&mut requests) }.is_err();
        true
    }

    /// Frees the slots of completed sends, and notices a failure.
    pub(crate) fn reap(&mut self) {
        for completion in self.shared.pair.sent.poll(&mut [MaybeUninit::uninit(); POLL_BATCH]) {
            match completion.status {
                ibv_wc_status::IBV_WC_SUCCESS => self.completed = completion.wr_id as usize,
                _ => self.has_failed = true,
            }
        }
    }
}

impl DatagramReceiver {
    /// Gives a batch of datagrams to `take`, and returns true if there were any.
    #[inline]
    pub(crate) fn receive(&mut self, mut take: impl FnMut(Source, &[u8])) -> bool {
        let Shared { pair, incoming, membership, .. } = &*self.shared;
        let mut space = [MaybeUninit::uninit(); POLL_BATCH];
        let completions = pair.received.poll(&mut space);
        for completion in completions {
            if completion.status != ibv_wc_status::IBV_WC_SUCCESS {
                self.has_failed = true;
                continue;
            }
            // SAFETY: the adapter has finished with the slot, until it is posted again.
            let slot = unsafe { &incoming.slot(completion.wr_id as usize)[GRH_OFFSET..] };
            if let Some((header, datagram)) =
                slot.get(..completion.byte_len as usize).and_then(<[u8]>::split_first_chunk)
            {
                let has_header = completion.wc_flags & ibv_wc_flags::IBV_WC_GRH.0 != 0;
                let gid = if has_header { source_gid(header, self.is_ipv4) } else { Ipv6Addr::UNSPECIFIED };
                take(
                    Source {
                        gid,
                        lid: if membership.is_ethernet { 0 } else { completion.slid },
                        queue: completion.src_qp,
                    },
                    datagram,
                );
            }
            self.spent.push(completion.wr_id as usize);
        }
        // If possible, slots are posted again in a poll that finds nothing, so that no message waits for that.
        let batch = if completions.is_empty() { REPOST_BATCH } else { MOST_CHAINED };
        if self.spent.len() >= batch.min(self.depth / 4) {
            self.has_failed |= self.repost().is_err();
        }
        !completions.is_empty()
    }

    fn repost(&mut self) -> io::Result<()> {
        let Shared { pair, incoming, mtu, .. } = &*self.shared;
        for indices in self.spent.drain(..).as_slice().chunks(MOST_CHAINED) {
            let mut pieces: ArrayVec<ibv_sge, MOST_CHAINED> =
                indices.iter().map(|&index| incoming.piece(index, GRH_OFFSET, GRH_LEN + mtu)).collect();
            let mut requests: ArrayVec<ibv_recv_wr, MOST_CHAINED> = (indices.iter().zip(&mut pieces))
                .map(|(&index, piece)| ibv_recv_wr {
                    wr_id: index as u64,
                    next: null_mut(),
                    sg_list: piece,
                    num_sge: 1,
                })
                .collect();
            // SAFETY: the slots outlive the queue pair, and nothing refers to these.
            unsafe { pair.post_receives(&mut requests) }?;
        }
        Ok(())
    }

    /// Has the next datagram make [`Adapter::notifications`] readable.
    pub(crate) fn arm(&self) {
        self.shared.pair.received.arm();
    }
}

/// Reads the sender's GID from a global route header. For IPv4, RoCE v2 puts an IP header in the last 20 bytes instead,
/// and leaves the others undefined.
#[inline]
fn source_gid(header: &[u8; GRH_LEN], is_ipv4: bool) -> Ipv6Addr {
    if is_ipv4 {
        Ipv4Addr::from(std::array::from_fn::<u8, 4, _>(|index| header[32 + index])).to_ipv6_mapped()
    } else {
        Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|index| header[8 + index]))
    }
}
