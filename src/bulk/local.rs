//! The connection with a peer on the same host, which moves host memory by the single copy and device memory by IPC.

use crate::sys::buffer::Buffer;
use crate::sys::device_buffer::Run;
use crate::sys::span::Span;
use crate::transport::frame::Violation;

use super::interface::{
    Access, AccessEnd, Alert, Bulk, BulkError, Direction, Part, RegionScope, Registration, RemoteMemory,
    Usage, WorkRequest,
};
use super::ipc::Ipc;
use super::pinning::KeptScope;
use super::route::MOST_ROUTES;
use super::single_copy::SingleCopy;

pub(crate) struct Local {
    /// It is `None` in an endpoint's session with itself.
    pub host: Option<SingleCopy>,
    pub device: Ipc,
}

impl Local {
    fn name_host_part(&self, Part { buffer, offset, end, usage }: Part<'_>) -> Option<Registration> {
        self.host.as_ref()?.name(buffer.run_at(offset).take(end - offset), usage, end)
    }
}

impl Bulk for Local {
    fn parameters(&self) -> Vec<u8> {
        self.host.as_ref().map(SingleCopy::parameters).unwrap_or_default()
    }

    fn connect(&mut self, parameters: Span<'_>) -> Result<(), BulkError> {
        if let Some(host) = &mut self.host {
            host.connect(parameters);
        }
        Ok(())
    }

    fn begin_batch(&mut self) {}

    fn find(&self, part: Part<'_>) -> Option<Registration> {
        if part.buffer.is_on_device() { self.device.find(part) } else { self.name_host_part(part) }
    }

    fn register(&self, part: Part<'_>, _: bool) -> Option<Registration> {
        if part.buffer.is_on_device() { self.device.register(part) } else { self.name_host_part(part) }
    }

    fn register_region(&self, memory: &Buffer, scope: u64, access: Access) -> Option<Registration> {
        self.host.as_ref()?.name(memory.whole()?, Usage::Region { scope, access }, memory.len())
    }

    fn new_region_scope(&self) -> Box<dyn RegionScope> {
        Box::new(KeptScope::new())
    }

    fn domains(&self) -> [usize; MOST_ROUTES] {
        [0; MOST_ROUTES]
    }

    fn take_notice(&self) -> Option<Vec<u8>> {
        self.device.take_notice()
    }

    fn has_notices(&self) -> bool {
        self.device.has_notices()
    }

    fn on_notice(&mut self, notice: Span<'_>) -> Result<(), Violation> {
        self.device.on_notice(notice)
    }

    fn access_end(&self, is_on_device: bool) -> AccessEnd {
        if is_on_device { AccessEnd::PeersEnd } else { AccessEnd::OwnEnd }
    }

    fn is_peer_copying(&self) -> bool {
        self.host.as_ref().is_some_and(SingleCopy::is_peer_copying)
    }

    fn can_move(&self, local: &Buffer, remote: RemoteMemory) -> bool {
        local.is_on_device() != SingleCopy::is_its_key(remote)
    }

    fn uses_processor(&self, remote: RemoteMemory) -> bool {
        SingleCopy::is_its_key(remote)
    }

    fn post(&mut self, work: WorkRequest<'_>) -> Result<Option<usize>, BulkError> {
        match (work.local, &mut self.host) {
            (Run::Device(local), _) => self.device.post(work.direction, local, work.remote),
            // It would finish ahead of work that was posted before it.
            (Run::Host(_), _) if self.device.has_copies() => Ok(None),
            (Run::Host(local), Some(host)) => host.copy(work.direction, local, work.remote),
            (Run::Host(_), None) => Err(BulkError::Unusable),
        }
    }

    fn poll(&mut self, finished: &mut dyn FnMut(Span<'_>)) -> Result<(), BulkError> {
        for _ in 0..self.host.as_mut().map_or(0, SingleCopy::take_finished) {
            finished(Span::EMPTY);
        }
        self.device.poll(finished)
    }

    fn alert(&self) -> Option<Alert> {
        None
    }

    fn arm(&self) {
        self.device.arm();
    }

    fn count_second(&mut self) {
        self.device.count_second();
    }

    fn note_peer_draining(&self) {}

    fn expect_unseen_use(&self) {}

    /// The mover of a single copy counts it for both sides.
    fn count_served(&self, peers_direction: Direction, len: usize, is_on_device: bool) {
        if is_on_device {
            self.device.count(peers_direction == Direction::Read, len);
        }
    }

    fn count_operation_by_key(&self) {
        self.host.iter().for_each(SingleCopy::count_operation_by_key);
    }

    fn count_frame(&self) {}
}
