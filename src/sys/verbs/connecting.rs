//! The steps that connect an RC queue pair, whether for RDMA or as a circuit.

use std::io;

use super::abi::{ibv_access_flags, ibv_qp_attr_mask as Mask, ibv_qp_state};
use super::queue::QueuePair;
use super::{Membership, Route};

const SEQUENCE_MASK: u32 = (1 << 24) - 1;

/// What each end must know of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueParameters {
    pub number: u32,
    pub first_sequence: u32,
    pub mtu: u32,
    /// It serves so many reads at once.
    pub reads: u8,
}

/// How long a queue pair keeps trying. The fields are those of `ibv_modify_qp`, in its encodings.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Retries {
    pub timeout: u8,
    pub count: u8,
    pub rnr_count: u8,
    pub rnr_timer: u8,
}

/// Takes a new queue pair to INIT, and returns what its peer must be told.
pub(super) fn prepare(
    pair: &QueuePair,
    membership: Membership,
    access: ibv_access_flags,
    mtu: usize,
    reads: u8,
) -> io::Result<QueueParameters> {
    let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
    pair.enter(ibv_qp_state::IBV_QPS_INIT, mask, |to| {
        to.pkey_index = membership.partition_index;
        to.port_num = membership.port;
        to.qp_access_flags = access.0;
    })?;
    // The sequence is random, so that a packet for an earlier pair with this number is not taken for a new one.
    let first_sequence = fastrand::u32(..) & SEQUENCE_MASK;
    Ok(QueueParameters { number: pair.number(), first_sequence, mtu: mtu as u32, reads })
}

/// Takes a prepared queue pair through RTR to RTS.
pub(super) fn connect(
    pair: &QueuePair,
    route: Route,
    own: QueueParameters,
    peer: QueueParameters,
    retries: Retries,
) -> io::Result<()> {
    let mask = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
    let mask = mask | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
    pair.enter(ibv_qp_state::IBV_QPS_RTR, mask, |to| {
        to.ah_attr = route.attributes();
        to.path_mtu = (own.mtu.min(peer.mtu).max(256) / 128).ilog2();
        to.dest_qp_num = peer.number;
        to.rq_psn = peer.first_sequence & SEQUENCE_MASK;
        to.max_dest_rd_atomic = own.reads;
        to.min_rnr_timer = retries.rnr_timer;
    })?;
    let mask = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
    let mask = mask | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
    pair.enter(ibv_qp_state::IBV_QPS_RTS, mask, |to| {
        to.timeout = retries.timeout;
        to.retry_cnt = retries.count;
        to.rnr_retry = retries.rnr_count;
        to.sq_psn = own.first_sequence;
        to.max_rd_atomic = pair.adapter().limits.max_qp_init_rd_atom.min(peer.reads.into()) as u8;
    })
}
