//! A UD queue pair with its buffers, in two halves, so that a datagram can be answered while it is being read.

use std::io;
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use super::abi::*;
use super::arena::PinnedArena;
use super::circuit::Circuit;
use super::library::*;
use super::queue::{QueuePair, Receives, WorkCompletionQueue};
use super::receiving::{ReceiveSlots, SharedReceiveQueue};
use super::sending::{Parts, SendQueue};
use super::{Adapter, AddressHandle, Membership};

/// Every receive starts with room for a global route header.
pub(crate) const GRH_LEN: usize = 40;
/// The header starts at this offset in its slot, so that the datagram after it starts on a cache line.
const GRH_OFFSET: usize = 64 - GRH_LEN;
/// The Q_Key has its top bit clear, since a key with that bit set needs privileges.
const QUEUE_KEY: u32 = u32::from_be_bytes(*b"rsfb");
pub(crate) const POLL_BATCH: usize = 16;

/// What both halves use.
struct Shared {
    pair: Arc<QueuePair>,
    incoming: Arc<ReceiveSlots>,
    /// It is opened with the first circuit.
    circuit_receives: OnceLock<Arc<SharedReceiveQueue>>,
    config: DatagramConfig,
}

/// The sending half of a UD queue pair. Drop the receiving half before it.
pub(crate) struct DatagramSender {
    /// It comes first, so that the send queue is the last to hold the queue pair, and ends it before its slots.
    shared: Arc<Shared>,
    queue: SendQueue,
}

/// The receiving half, which takes what comes by the port's circuits too: one completion queue serves all, so a poll
/// costs the same however many there are. It lends out each datagram in its slot, and posts the slots again in batches.
pub(crate) struct DatagramReceiver {
    shared: Arc<Shared>,
    /// These slots have been read, and wait to be posted again.
    spent: Vec<usize>,
    spent_by_circuits: Vec<usize>,
    /// An error has stopped the queue pair until [`restart_datagrams`].
    pub has_failed: bool,
}

/// Where a datagram came from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    Queue {
        /// This is unspecified if the datagram had no global route header.
        gid: Ipv6Addr,
        /// This is 0 on Ethernet.
        lid: u16,
        queue: u32,
    },
    /// It came by our circuit with this number.
    Circuit(u32),
}

/// What a UD queue pair is opened with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DatagramConfig {
    pub port: u8,
    pub is_ethernet: bool,
    pub mtu: usize,
    /// Peers will address a RoCE v2 GID that stands for an IPv4 address.
    pub is_ipv4: bool,
    /// The send queue gets this many entries, rounded down to a power of two.
    pub sends: usize,
    pub receives: usize,
    /// The port's circuits share so many receives.
    pub circuit_receives: usize,
}

/// Opens a UD queue pair whose number is none of those `taken`, with all its receives posted.
pub(crate) fn open_datagrams(
    adapter: &Arc<Adapter>,
    config: DatagramConfig,
    partition_index: u16,
    taken: &[u32],
) -> io::Result<(DatagramSender, DatagramReceiver)> {
    let DatagramConfig { mtu, sends, receives, circuit_receives, .. } = config;
    let sends = 1 << sends.ilog2();
    let incoming = Arc::new(ReceiveSlots::new(adapter, receives, GRH_OFFSET, GRH_LEN + mtu, 0)?);
    let completions = Arc::new(WorkCompletionQueue::new(adapter, receives + circuit_receives)?);
    // Those that will not do are kept meanwhile, or the adapter could hand out their numbers again.
    let mut rejected = Vec::<QueuePair>::new();
    let pair = loop {
        let pair =
            QueuePair::new(adapter, sends, completions.clone(), Some(Receives::Own(incoming.clone())))?;
        if !taken.contains(&pair.number()) {
            break Arc::new(pair);
        }
        rejected.push(pair);
    };
    let queue = SendQueue::new(pair.clone(), sends, mtu)?;
    let shared = Arc::new(Shared { pair, incoming, circuit_receives: OnceLock::new(), config });
    let sender = DatagramSender { shared: shared.clone(), queue };
    let mut receiver =
        DatagramReceiver { shared, spent: Vec::new(), spent_by_circuits: Vec::new(), has_failed: false };
    receiver.start(partition_index)?;
    Ok((sender, receiver))
}

/// Takes the queue pair from any state to a working one. It keeps its number, so peers notice only the loss, and no
/// earlier send is left in it. Intel's adapters refuse this.
pub(crate) fn restart_datagrams(
    sender: &mut DatagramSender,
    receiver: &mut DatagramReceiver,
    partition_index: u16,
) -> io::Result<()> {
    let pair = &sender.shared.pair;
    pair.enter(ibv_qp_state::IBV_QPS_RESET, ibv_qp_attr_mask(0), |_| {})?;
    let mut space = [MaybeUninit::uninit(); POLL_BATCH];
    while !pair.sent.poll(&mut space).is_empty() {}
    while let completions @ [_, ..] = pair.received.poll(&mut space) {
        if let Some(shared) = sender.shared.circuit_receives.get() {
            let of_circuits = completions.iter().filter(|completion| is_of_circuit(completion));
            receiver.spent_by_circuits.extend(of_circuits.map(|completion| shared.slots.index(completion)));
        }
    }
    sender.queue.restart();
    receiver.start(partition_index)
}

#[inline]
fn is_of_circuit(completion: &ibv_wc) -> bool {
    completion.wr_id & SharedReceiveQueue::MARK != 0
}

impl DatagramSender {
    pub(crate) fn queue_number(&self) -> u32 {
        self.shared.pair.number()
    }

    /// Sends the datagrams with one call, and returns false if there is no room for them all. `handle` must last until
    /// the queue pair is restarted or dropped.
    #[inline]
    pub(crate) fn send<'a>(
        &mut self,
        handle: &AddressHandle,
        queue: u32,
        datagrams: impl ExactSizeIterator<Item = Parts<'a>>,
        arena: Option<&Arc<PinnedArena>>,
    ) -> bool {
        self.queue.send(datagrams, arena, |request| {
            request.wr.ud.ah = handle.handle.as_ptr();
            request.wr.ud.remote_qpn = queue;
            request.wr.ud.remote_qkey = QUEUE_KEY;
        })
    }

    /// Frees what completed sends have used, and notices a failure.
    pub(crate) fn reap(&mut self) {
        self.queue.reap();
    }

    /// Whether an error has stopped the queue pair until [`restart_datagrams`].
    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.queue.has_failed
    }

    /// Opens a circuit on the same port, whose arrivals go to the receiving half.
    pub(crate) fn open_circuit(&self, membership: Membership) -> io::Result<Circuit> {
        let Shared { pair, circuit_receives, config, .. } = &*self.shared;
        let shared = match circuit_receives.get() {
            Some(shared) => shared,
            None => {
                let opened = SharedReceiveQueue::open(pair.adapter(), config.circuit_receives, Circuit::MTU)?;
                circuit_receives.get_or_init(|| Arc::new(opened))
            }
        };
        Circuit::open(self.queue.adapter(), membership, config.mtu, pair.received.clone(), shared.clone())
    }
}

impl DatagramReceiver {
    /// Takes a queue pair from the reset state to a working one.
    fn start(&mut self, partition_index: u16) -> io::Result<()> {
        use ibv_qp_attr_mask as Mask;
        let shared = self.shared.clone();
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY;
        shared.pair.enter(ibv_qp_state::IBV_QPS_INIT, mask, |to| {
            to.pkey_index = partition_index;
            to.port_num = shared.config.port;
            to.qkey = QUEUE_KEY;
        })?;
        self.spent = shared.incoming.all();
        self.repost()?;
        shared.pair.enter(ibv_qp_state::IBV_QPS_RTR, Mask(0), |_| {})?;
        shared.pair.enter(ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN, |_| {})?;
        self.has_failed = false;
        Ok(())
    }

    /// Gives a batch of datagrams to `take`, and returns true if there were any.
    #[inline]
    pub(crate) fn receive(&mut self, mut take: impl FnMut(Source, &[u8])) -> bool {
        let Shared { pair, incoming, circuit_receives, config } = &*self.shared;
        let mut space = [MaybeUninit::uninit(); POLL_BATCH];
        let completions = pair.received.poll(&mut space);
        for completion in completions {
            let is_success = completion.status == ibv_wc_status::IBV_WC_SUCCESS;
            let (slots, spent) = match circuit_receives.get().filter(|_| is_of_circuit(completion)) {
                // A circuit's failure shows on its sending side.
                Some(shared) => (&shared.slots, &mut self.spent_by_circuits),
                None if is_success => (&**incoming, &mut self.spent),
                None => {
                    self.has_failed = true;
                    continue;
                }
            };
            // SAFETY: the completion is of these slots, and its slot is posted again only below.
            let arrival = if is_success { unsafe { slots.arrival(completion) } } else { None };
            if let Some((source, datagram)) =
                arrival.and_then(|arrival| split_source(completion, arrival, config))
            {
                take(source, datagram);
            }
            spent.push(slots.index(completion));
        }
        let is_idle = completions.is_empty();
        if let Some(shared) = circuit_receives.get()
            && shared.slots.are_due(self.spent_by_circuits.len(), is_idle)
            && shared.post(&mut self.spent_by_circuits).is_err()
        {
            pair.adapter().note_failure();
        }
        if incoming.are_due(self.spent.len(), is_idle) {
            self.has_failed |= self.repost().is_err();
        }
        !is_idle
    }

    fn repost(&mut self) -> io::Result<()> {
        let Shared { pair, incoming, .. } = &*self.shared;
        // SAFETY: the slots outlive the queue pair, and nothing refers to these.
        incoming.post(pair.adapter(), &mut self.spent, |first| unsafe {
            ibv_post_recv(pair.pair.as_ptr(), first, &mut null_mut())
        })
    }

    /// Has the next datagram make [`Adapter::notifications`] readable.
    pub(crate) fn arm(&self) {
        self.shared.pair.received.arm();
    }
}

/// Returns the sender of what has arrived, and the datagram itself.
#[inline(always)]
fn split_source<'a>(
    completion: &ibv_wc,
    arrival: &'a [u8],
    config: &DatagramConfig,
) -> Option<(Source, &'a [u8])> {
    if is_of_circuit(completion) {
        return Some((Source::Circuit(completion.qp_num), arrival));
    }
    let (header, datagram) = arrival.split_first_chunk()?;
    let has_header = completion.wc_flags & ibv_wc_flags::IBV_WC_GRH.0 != 0;
    let source = Source::Queue {
        gid: if has_header { source_gid(header, config.is_ipv4) } else { Ipv6Addr::UNSPECIFIED },
        lid: if config.is_ethernet { 0 } else { completion.slid },
        queue: completion.src_qp,
    };
    Some((source, datagram))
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
