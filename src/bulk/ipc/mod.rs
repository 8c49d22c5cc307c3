//! The bulk layer for device memory on one host: copies from device to device, by CUDA IPC.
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
use crate::sys::cuda::{Allocation, CudaError, DeviceSpan, Event, Mapping, Stream};
use crate::sys::span::Span;
use crate::sys::verbs::Count;
use crate::transport::frame::Violation;

use super::interface::{BulkError, Direction, Part, Registration, RemoteMemory, Usage};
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

/// IPC with one peer, as one part of a [`Local`](super::Local) connection. Opening it asks nothing of the driver.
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

    pub(super) fn count(&self, is_sent: bool, len: usize) {
        DeviceMeans::Ipc.count(len);
        if is_sent { self.moved.sent.add(len) } else { self.moved.received.add(len) }
    }

    pub(super) fn find(&self, part: Part<'_>) -> Option<Registration> {
        self.chunk(part, Exports::find)
    }

    pub(super) fn register(&self, part: Part<'_>) -> Option<Registration> {
        self.chunk(part, Exports::find_or_add)
    }

    pub(super) fn take_notice(&self) -> Option<Vec<u8>> {
        self.exports.borrow_mut().notices.pop_front().map(Notice::encode)
    }

    pub(super) fn has_notices(&self) -> bool {
        !self.exports.borrow().notices.is_empty()
    }

    pub(super) fn on_notice(&mut self, notice: Span<'_>) -> Result<(), Violation> {
        self.imports.on_notice(Notice::decode(notice)?)
    }

    pub(super) fn post(
        &mut self,
        direction: Direction,
        local: DeviceSpan<'_>,
        remote: RemoteMemory,
    ) -> Result<Option<usize>, BulkError> {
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

    pub(super) fn poll(&mut self, finished: &mut dyn FnMut(Span<'_>)) -> Result<(), BulkError> {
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

    pub(super) fn has_copies(&self) -> bool {
        !self.copies.is_empty()
    }

    /// The end of a copy wakes nobody, so the helper thread keeps coming back.
    pub(super) fn arm(&self) {
        if self.has_copies() {
            self.helper.wake_soon();
        }
    }

    pub(super) fn count_second(&mut self) {
        self.exports.get_mut().retire_freed();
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
