//! The bulk layer for host memory on one host: the kernel copies straight from one process to the other.
//!
//! A key is just an address, so nothing is registered. What ends a peer's access is the connection's
//! [gate](crate::sys::gate).

pub(crate) mod ledger;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use rustix::process::Pid;
use zerocopy::IntoBytes;

use crate::progress::HelperHandle;
use crate::sys::cross_memory::{self, Landmark, Neighbour};
use crate::sys::liveness_page::LivenessPage;
use crate::sys::segment::Mapping;
use crate::sys::span::Span;

use super::interface::{BulkError, Direction, Registration, RemoteMemory, Usage};
use ledger::{Ledger, SizeClass};

/// A remote key with this bit names host memory. The rest is the [`SizeClass`] of a message, or [`IN_REGION`].
const ON_HOST: u64 = 1 << 63;
const IN_REGION: u64 = ON_HOST | 1 << 8;
/// A turn of the scheduler copies this much, which bounds the wait of other peers and of a lender that closes. The system
/// call's own cost is then under 3%.
const BYTES_PER_TURN: usize = 1 << 20;
/// A shorter copy says more of the system call than of the bytes.
const LEAST_TIMED: usize = 16 << 10;
const NAP: Duration = Duration::from_micros(50);
const WARNING_DELAY: Duration = Duration::from_secs(10);
/// A thread that is killed in the kernel finishes the pages that it has pinned, which is at most a turn's worth.
const DYING_TIME: Duration = Duration::from_secs(1);

/// What a session in shared memory gives a connection.
pub(crate) struct Neighbourhood {
    /// This one is about our memory.
    pub own: Mapping<Ledger>,
    pub theirs: Mapping<Ledger>,
    pub life: Mapping<LivenessPage>,
    /// It is the kernel's word, and `None` for a peer that our PID namespace does not show.
    pub pid: Option<Pid>,
}

/// The single copy with one peer, as one part of a [`Local`](super::Local) connection.
pub(crate) struct SingleCopy {
    shared: Neighbourhood,
    helper: Arc<HelperHandle>,
    landmark: Option<Landmark>,
    pass: u64,
    /// The peer and the pass of its gate, once we are connected and can name it.
    neighbour: Option<(Neighbour, u64)>,
    /// These copies have been made since the last poll.
    finished: usize,
    finished_bytes: usize,
}

impl SingleCopy {
    /// `random` must not repeat within a session.
    pub(crate) fn new(shared: Neighbourhood, helper: Arc<HelperHandle>, random: u64) -> Self {
        let landmark = if shared.own.is_ruled_out() { None } else { Landmark::own() };
        if landmark.is_none() {
            shared.own.rule_out();
        }
        Self { shared, helper, landmark, pass: random | 1, neighbour: None, finished: 0, finished_bytes: 0 }
    }

    pub(super) fn is_its_key(remote: RemoteMemory) -> bool {
        remote.remote_key & ON_HOST != 0
    }

    pub(super) fn parameters(&self) -> Vec<u8> {
        let Some(Landmark { address, token }) = self.landmark else { return Vec::new() };
        [address, token, cross_memory::address_of(&self.shared.own.gate), self.pass]
            .map(u64::to_le)
            .as_bytes()
            .to_vec()
    }

    pub(super) fn connect(&mut self, parameters: Span<'_>) {
        let [address, token, gate_address, pass] = std::array::from_fn(|index| parameters.word(index));
        let neighbour = |pid| (Neighbour { pid, landmark: Landmark { address, token }, gate_address }, pass);
        self.neighbour = self.shared.pid.filter(|_| pass != 0).map(neighbour);
        self.shared.own.gate.open(self.pass);
    }

    /// Names some bytes of a transfer of `transfer_len`, unless the peer could not copy them.
    pub(super) fn name(&self, bytes: Span<'_>, usage: Usage, transfer_len: usize) -> Option<Registration> {
        let remote_key = match usage {
            Usage::Local(_) => 0,
            _ if self.shared.own.is_ruled_out() => return None,
            Usage::Send => ON_HOST | SizeClass::of(transfer_len).index() as u64,
            Usage::Region { .. } => IN_REGION,
        };
        let remote = RemoteMemory { address: bytes.start().expose_provenance() as u64, remote_key };
        Some(Registration { remote, len: bytes.len(), is_on_device: false, pins: ArrayVec::new() })
    }

    /// Copies the first of some bytes, and returns how many. Returns `None` if the turn has had its share.
    pub(super) fn copy(
        &mut self,
        direction: Direction,
        local: Span<'_>,
        remote: RemoteMemory,
    ) -> Result<Option<usize>, BulkError> {
        if self.finished_bytes >= BYTES_PER_TURN {
            return Ok(None);
        }
        let local = local.take(BYTES_PER_TURN);
        let start = Instant::now();
        self.copy_inside_gate(direction, local, remote.address)?;
        let ledger = &self.shared.theirs;
        if remote.remote_key != IN_REGION && local.len() >= LEAST_TIMED {
            let class = SizeClass::with_index((remote.remote_key & !ON_HOST) as usize);
            ledger.single_copy().note(class, start.elapsed(), local.len());
        }
        ledger.bytes(direction).add(local.len());
        self.finished += 1;
        self.finished_bytes += local.len();
        Ok(Some(local.len()))
    }

    fn copy_inside_gate(&self, direction: Direction, local: Span<'_>, address: u64) -> Result<(), BulkError> {
        let Neighbourhood { theirs: ledger, life, .. } = &self.shared;
        // A pid can pass to another process only after this check fails.
        let Some((neighbour, pass)) = self.neighbour.filter(|_| !ledger.is_ruled_out() && !life.has_ended())
        else {
            ledger.rule_out();
            return Err(BulkError::Interrupted);
        };
        let copied = ledger.gate.enter(pass).then(|| match direction {
            Direction::Read => neighbour.read(address, local, &ledger.gate),
            Direction::Write => neighbour.write(local, address),
        });
        ledger.gate.leave();
        copied.ok_or(BulkError::Interrupted)?.map_err(|error| {
            log::info!(
                "the kernel does not copy the memory of process {}, so shared memory carries it: {error}",
                neighbour.pid
            );
            // The peer lends nothing on the next connection, which still serves device memory.
            ledger.rule_out();
            BulkError::Interrupted
        })
    }

    /// Returns how many copies have been made since the last call.
    pub(super) fn take_finished(&mut self) -> usize {
        self.finished_bytes = 0;
        std::mem::take(&mut self.finished)
    }

    pub(super) fn count_operation_by_key(&self) {
        self.shared.theirs.operations_by_key.add(1);
    }

    pub(super) fn is_peer_copying(&self) -> bool {
        self.shared.own.gate.is_entered(self.pass)
    }
}

impl Drop for SingleCopy {
    /// Ends the peer's access, and waits for the one copy that it may have begun.
    fn drop(&mut self) {
        self.shared.own.gate.close(self.pass);
        let start = Instant::now();
        while self.is_peer_copying() {
            if self.shared.life.has_ended() {
                return cross_memory::await_end(self.shared.pid, DYING_TIME);
            }
            if start.elapsed() >= WARNING_DELAY {
                crate::warn_once!(
                    "a peer on this host has stopped just as it was to copy the memory of process {}, which waits \
                     until that goes on or dies. Is it in a debugger?",
                    std::process::id()
                );
            }
            self.helper.beat();
            std::thread::sleep(NAP);
        }
    }
}
