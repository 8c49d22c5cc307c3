//! The bulk layer of the verbs path: RDMA on an RC queue pair.

use std::io;
use std::sync::Arc;

use crate::sys::buffer::Buffer;
use crate::sys::span::Span;
use crate::sys::verbs::{self, BOUNCE_LEN, LocalMemory, Pin, QueueParameters, ReliableQueue, Route};
use crate::warn_once;

use super::interface::{
    Access, Bulk, BulkError, ConnectionParameters, Direction, Registration, RemoteMemory, WorkRequest,
};
use super::status::Status;

/// An RC queue pair to one peer.
pub(crate) struct Rdma {
    pub(crate) queue: ReliableQueue,
    pub(crate) route: Route,
    /// The port moves at most this many bytes for one work request.
    pub(crate) longest_transfer: usize,
    pub(super) status: Arc<Status>,
}

impl Rdma {
    fn pin(&self, buffer: &Buffer, offset: usize, max_len: usize, access: verbs::Access) -> Option<Pin> {
        Pin::lent(self.queue.adapter(), buffer, offset, max_len, access).inspect_err(explain).ok()
    }
}

/// Says why memory could not be pinned. Some never can be, such as a mapped file's.
fn explain(error: &io::Error) {
    if matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied) {
        warn_once!(
            "process {} copies large transfers, because it cannot pin them for RDMA: {}",
            std::process::id(),
            verbs::memory_limit()
        );
    } else {
        log::info!("a transfer is copied, because its memory cannot be used for RDMA: {error}");
    }
}

impl Bulk for Rdma {
    fn parameters(&self) -> ConnectionParameters {
        let QueueParameters { number, first_sequence, mtu, reads } = self.queue.parameters();
        ConnectionParameters { id: number.into(), opaque: [first_sequence.into(), mtu.into(), reads.into()] }
    }

    fn connect(&mut self, peer: ConnectionParameters) -> io::Result<()> {
        let [first_sequence, mtu, reads] = peer.opaque;
        let peer = QueueParameters {
            number: peer.id as u32,
            first_sequence: first_sequence as u32,
            mtu: mtu as u32,
            reads: reads as u8,
        };
        self.queue.connect(self.route, peer)
    }

    fn adapter(&self) -> usize {
        Arc::as_ptr(self.queue.adapter()).addr()
    }

    fn register(
        &self,
        buffer: &Buffer,
        offset: usize,
        max_len: usize,
        access: Access,
    ) -> Option<Arc<dyn Registration>> {
        let mut granted = verbs::Access::empty();
        if access.contains(Access::READ) {
            granted |= verbs::Access::REMOTE_READ;
        }
        if access.contains(Access::WRITE) {
            granted |= verbs::Access::REMOTE_WRITE;
        }
        Some(Arc::new(self.pin(buffer, offset, max_len, granted)?))
    }

    fn has_room(&self) -> bool {
        !self.queue.is_full()
    }

    fn post(&mut self, work: WorkRequest<'_>) -> Option<usize> {
        let WorkRequest { direction, buffer, offset, max_len, remote } = work;
        let run = buffer.run_at(offset).take(max_len.min(self.longest_transfer));
        let (operation, access) = match direction {
            Direction::Read => (verbs::Direction::Read, verbs::Access::LOCAL_WRITE),
            Direction::Write => (verbs::Direction::Write, verbs::Access::empty()),
        };
        let local = match run.len() {
            ..=BOUNCE_LEN => LocalMemory::Bounced(run),
            len => LocalMemory::Pinned(self.pin(buffer, offset, len, access)?),
        };
        self.queue.post(operation, local, remote.address, remote.remote_key).inspect_err(explain).ok()?;
        Some(run.len())
    }

    fn poll(&mut self, finished: &mut dyn FnMut(Span<'_>)) -> Result<(), BulkError> {
        self.queue.poll(finished).map_err(|error| {
            if error.is_withdrawal() {
                BulkError::MemoryWithdrawn
            } else {
                BulkError::Broken(error.to_string())
            }
        })
    }

    fn alert(&self) -> Option<BulkError> {
        let error =
            if self.status.is_retired.get() { BulkError::Retired } else { BulkError::MemoryWithdrawn };
        self.status.is_ending().then_some(error)
    }

    fn arm(&self) {
        self.queue.arm();
    }

    fn count_second(&mut self) {
        self.queue.count_second();
    }
}

impl Registration for Pin {
    fn remote_memory(&self) -> RemoteMemory {
        RemoteMemory { address: self.address(), remote_key: self.remote_key() }
    }

    fn size(&self) -> usize {
        Self::size(self)
    }

    fn adapter(&self) -> usize {
        Arc::as_ptr(&self.adapter).addr()
    }

    fn count_transfer(&self, peers_direction: Direction) {
        let costs = &self.adapter.costs;
        match peers_direction {
            Direction::Read => costs.rdma_sent_bytes.add(self.size()),
            Direction::Write => costs.rdma_received_bytes.add(self.size()),
        }
    }
}
