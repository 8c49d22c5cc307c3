//! What each path has carried for an endpoint, and the lines that `FI_RSFAB_STATS` prints.
//!
//! Some counts belong to no one endpoint: those of datagrams that name none, and the costs of the UD queue pair. The
//! transport's [lead endpoint](super::directory::Directory::lead_endpoint) reports them, and they restart when it is
//! removed. So the lines of a process add up, and no endpoint's count ever falls.

use std::fmt;
use std::io::Write;
use std::ops::AddAssign;

use crate::stat::DeviceBytes;
use crate::sys::verbs::Costs;

use super::SystemTransport;
use super::datagram::Counts;
use super::fingerprint::Fingerprint;
use super::frame::{COUNTED, EndpointIndex};
use super::network::{UDP, VERBS};

/// What has gone one way.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub messages: u64,
    pub bytes: u64,
}

impl Tally {
    #[inline(always)]
    pub fn count(&mut self, kind: u16, payload_len: usize) {
        self.messages += u64::from(kind & COUNTED != 0);
        self.bytes += payload_len as u64;
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        // A peer writes some of the counts, so they can be anything.
        self.messages = self.messages.wrapping_add(other.messages);
        self.bytes = self.bytes.wrapping_add(other.bytes);
    }
}

/// What has gone both ways.
#[derive(Clone, Copy, Debug, Default)]
pub struct Carried {
    pub sent: Tally,
    pub received: Tally,
}

impl AddAssign for Carried {
    fn add_assign(&mut self, other: Self) {
        self.sent += other.sent;
        self.received += other.received;
    }
}

impl fmt::Display for Carried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sent, received } = self;
        write!(f, "sent_messages={} sent_bytes={} ", sent.messages, sent.bytes)?;
        write!(f, "received_messages={} received_bytes={}", received.messages, received.bytes)
    }
}

/// The part of the bytes on one host that has gone by the single copy.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SingleCopied {
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl AddAssign for SingleCopied {
    fn add_assign(&mut self, other: Self) {
        self.sent_bytes = self.sent_bytes.wrapping_add(other.sent_bytes);
        self.received_bytes = self.received_bytes.wrapping_add(other.received_bytes);
    }
}

impl fmt::Display for SingleCopied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "single_copy_sent_bytes={} single_copy_received_bytes={}",
            self.sent_bytes, self.received_bytes
        )
    }
}

/// Whom an endpoint talks to on its own host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Company {
    Itself,
    Others,
}

/// One endpoint's counts on every path.
#[derive(Debug, Default)]
pub(super) struct PathCounts {
    /// These two include the bytes that went by IPC.
    pub own: Carried,
    pub shm: Carried,
    pub single_copied: SingleCopied,
    pub udp: Counts,
    /// It includes the bytes that went by RDMA.
    pub verbs: Counts,
    pub verbs_costs: Costs,
}

impl SystemTransport {
    pub(super) fn path_counts(&self, endpoint: EndpointIndex) -> PathCounts {
        let shm = self.shm.totals(endpoint, &self.directory);
        let mut counts = PathCounts {
            own: shm.with_itself,
            shm: shm.with_others,
            single_copied: shm.single_copied,
            ..PathCounts::default()
        };
        for (company, carried) in [(Company::Itself, &mut counts.own), (Company::Others, &mut counts.shm)] {
            if let Some(moved) = self.ipc_bytes.get(&(endpoint, company)) {
                carried.sent += Tally { messages: 0, bytes: moved.sent.get() };
                carried.received += Tally { messages: 0, bytes: moved.received.get() };
            }
        }
        if let Some(network) = &self.network {
            let datagrams = network.engine.counts(endpoint, &self.directory);
            counts.udp = datagrams[UDP];
            counts.verbs = datagrams[VERBS];
            counts.verbs_costs = network.verbs_costs(endpoint, &self.directory);
            counts.verbs.carried.sent.bytes += counts.verbs_costs.rdma_sent_bytes.get();
            counts.verbs.carried.received.bytes += counts.verbs_costs.rdma_received_bytes.get();
        }
        counts
    }

    pub(super) fn print_stats(&self, endpoint: EndpointIndex) {
        let id = Fingerprint::of(self.directory.endpoint(endpoint).name.id());
        let prefix = format!("rsfab: stats endpoint={id} pid={}", std::process::id());
        let PathCounts { own, shm, single_copied, udp, verbs, verbs_costs } = self.path_counts(endpoint);
        let by_tcp = udp.by_circuit;
        let mut lines = format!(
            "{prefix} path=self {own}\n{prefix} path=shm {shm} {single_copied}\n{prefix} path=udp {udp} {by_tcp}\n\
             {prefix} path=verbs {verbs} {verbs_costs}\n"
        );
        lines.extend(DeviceBytes::take_unreported().map(|bytes| format!("{prefix} memory=cuda {bytes}\n")));
        // One write keeps the ranks of a job from mixing their lines.
        _ = std::io::stderr().write_all(lines.as_bytes());
    }
}
