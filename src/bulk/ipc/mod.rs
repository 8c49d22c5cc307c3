//! The bulk layer of one host: copies from device to device, by CUDA IPC.
//!
//! The lender *exports* an allocation, which sends its handle to the peer in a notice, and names it by a number from then
//! on. The mover *imports* it at its first copy. Both keep it until the lender finds that it has been freed.

mod exports;
mod imports;
mod notice;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::progress::HelperHandle;
use crate::stat::DeviceMeans;
use crate::sys::buffer::Buffer;
use crate::sys::cuda::{Allocation, CudaError, Event, Mapping, Stream};
use crate::sys::device_buffer::Run;
use crate::sys::span::Span;
use crate::sys::verbs::Count;
use crate::transport::frame::Violation;

use super::interface::{
    Access, Alert, Bulk, BulkError, Direction, Part, RegionScope, Registration, RemoteMemory, Usage,
    WorkRequest,
};
use super::pinning::KeptScope;
use super::route::MOST_ROUTES;
use exports::{Export, Exports};
use imports::Imports;
use notice::Notice;

/// Starting a copy blocks once the driver's own queue is full.
const DEPTH: usize = 128;

/// The payload that IPC has moved for an endpoint's path, which counts as that path's.
#[derive(Debug, Default)]
pub(crate) struct IpcBytes {
    pub sent: Count,
    pub received: Count,
}

/// A copy that has been started.
struct DeviceCopy {
    mapping: Arc<Mapping>,
    direction: Direction,
    len: usize,
    /// An event costs nearly as much as a copy, so of those that are started together only the last has one.
    end: Option<Event>,
}

/// A connection with one peer. Opening it asks nothing of the driver.
pub(crate) struct Ipc {
    exports: RefCell<Exports>,
    imports: Imports,
    copies: VecDeque<DeviceCopy>,
    moved: Arc<IpcBytes>,
    helper: Arc<HelperHandle>,
}

impl Ipc {
    pub(crate) fn new(moved: Arc<IpcBytes>, helper: Arc<HelperHandle>) -> Self {
        Self {
            exports: RefCell::default(),
            imports: Imports::default(),
            copies: VecDeque::new(),
            moved,
            helper,
        }
    }

    /// `export` is asked for the allocation of a part that the peer is to reach.
    fn chunk(
        &self,
        part: Part<'_>,
        export: impl FnOnce(&mut Exports, &Allocation) -> Option<Arc<Export>>,
    ) -> Option<Registration> {
        let Part { buffer, offset, end, usage } = part;
        let run = buffer.shareable_run_at(offset)?.take(end - offset);
        let address = run.allocation.shareable_offset(run.addresses())? as u64;
        let mut registration = Registration {
            remote: RemoteMemory { address, remote_key: 0 },
            len: run.len(),
            is_on_device: true,
            pins: ArrayVec::new(),
        };
        if !matches!(usage, Usage::Local(_)) {
            let export = export(&mut self.exports.borrow_mut(), run.allocation)?;
            registration.remote.remote_key = export.number;
            registration.pins.push(export);
        }
        Some(registration)
    }

    /// Gives the newest copy an event, unless it has one.
    fn mark_end(&mut self) -> Result<(), CudaError> {
        if let Some(DeviceCopy { mapping, end: end @ None, .. }) = self.copies.back_mut() {
            *end = Some(mapping.context().mark(Stream::BetweenDevices)?);
        }
        Ok(())
    }

    fn count(&self, is_sent: bool, len: usize) {
        DeviceMeans::Ipc.count(len);
        if is_sent { self.moved.sent.add(len) } else { self.moved.received.add(len) }
    }
}

/// GPUs without a way between them are common, and staging either works or fails the operation with the cause.
fn unusable(cause: impl std::fmt::Display) -> BulkError {
    log::info!("device memory is staged for a peer on this host, because CUDA IPC does not work: {cause}");
    BulkError::Unusable
}

impl Drop for Ipc {
    fn drop(&mut self) {
        // A copy cannot be taken back.
        self.copies.iter().for_each(|copy| copy.mapping.drain());
    }
}

impl Bulk for Ipc {
    fn parameters(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, _: Span<'_>) -> Result<(), BulkError> {
        Ok(())
    }

    fn begin_batch(&mut self) {}

    fn find(&self, part: Part<'_>) -> Option<Registration> {
        self.chunk(part, Exports::find)
    }

    fn register(&self, part: Part<'_>, _: bool) -> Option<Registration> {
        self.chunk(part, Exports::find_or_add)
    }

    /// A key could not be taken back when its region is closed.
    fn register_region(&self, _: &Buffer, _: u64, _: Access) -> Option<Registration> {
        None
    }

    fn new_region_scope(&self) -> Box<dyn RegionScope> {
        Box::new(KeptScope::new())
    }

    fn domains(&self) -> [usize; MOST_ROUTES] {
        [0; MOST_ROUTES]
    }

    fn take_notice(&self) -> Option<Vec<u8>> {
        self.exports.borrow_mut().notices.pop_front().map(Notice::encode)
    }

    fn on_notice(&mut self, notice: Span<'_>) -> Result<(), Violation> {
        self.imports.on_notice(Notice::decode(notice)?)
    }

    fn post(&mut self, work: WorkRequest<'_>) -> Result<Option<usize>, BulkError> {
        let WorkRequest { direction, local, remote, .. } = work;
        let Run::Device(local) = local else { return Err(unusable("our buffer is in host memory")) };
        if self.copies.len() == DEPTH {
            return Ok(None);
        }
        let context = &local.allocation.context;
        let (offset, len) = (remote.address as usize, local.len());
        let mapping = self.imports.mapping(remote.remote_key, context).map_err(unusable)?;
        let mapping = mapping.filter(|mapping| mapping.holds(offset, len));
        let mapping = mapping.ok_or_else(|| unusable("the peer names memory that it has not shared"))?;
        // An event tells only of its own context's copies.
        if self.copies.back().is_some_and(|last| last.mapping.context().id() != context.id()) {
            self.mark_end().map_err(unusable)?;
        }
        match direction {
            Direction::Read => mapping.start_read(offset, local).map_err(unusable)?,
            Direction::Write => mapping.start_write(offset, local).map_err(unusable)?,
        }
        self.copies.push_back(DeviceCopy { mapping, direction, len, end: None });
        Ok(Some(len))
    }

    fn poll(&mut self, finished: &mut dyn FnMut(Span<'_>)) -> Result<(), BulkError> {
        self.mark_end().map_err(unusable)?;
        while let Some((last, end)) =
            self.copies.iter().zip(0..).find_map(|(copy, at)| Some((at, copy.end.as_ref()?)))
            && end.has_happened().map_err(unusable)?
        {
            for _ in 0..=last {
                let DeviceCopy { direction, len, .. } =
                    self.copies.pop_front().expect("it has just been seen");
                self.count(direction == Direction::Write, len);
                finished(Span::EMPTY);
            }
        }
        Ok(())
    }

    fn alert(&self) -> Option<Alert> {
        None
    }

    /// The end of a copy wakes nobody, so the helper thread keeps coming back.
    fn arm(&self) {
        if !self.copies.is_empty() {
            self.helper.wake_soon();
        }
    }

    fn count_second(&mut self) {
        self.exports.get_mut().retire_freed();
    }

    fn has_notices(&self) -> bool {
        !self.exports.borrow().notices.is_empty()
    }

    fn is_access_revocable(&self) -> bool {
        false
    }

    fn note_peer_draining(&self) {}

    fn expect_unseen_use(&self) {}

    fn count_served(&self, peers_direction: Direction, len: usize, _: bool) {
        self.count(peers_direction == Direction::Read, len);
    }

    fn count_frame(&self) {}
}
