//! Host memory through which device memory is staged.

use std::sync::Arc;

use cudarc::driver::sys::*;

use crate::sys::locked;
use crate::sys::pages::Pages;
use crate::sys::span::{Span, SpanMut};

use super::allocation::{AllocationId, DeviceSpan};
use super::context::{Context, Event, Stream};
use super::driver::{CudaError, Result, call};

/// Starting a copy takes some microseconds, which is a few percent of what a network needs for this much.
const PINNED_LEN: usize = 1 << 20;
/// A transfer uses two at a time.
const MOST_PINNED: usize = 32;
/// Further slots are ordinary memory, which the driver stages once more. There can be two for each peer.
const PAGEABLE_LEN: usize = 128 << 10;

/// The pinned slots of a context. The pages are ours, so they stay mapped when the context is destroyed.
#[derive(Debug, Default)]
pub(super) struct SlotPool {
    /// Each comes with the stream on which its last copy may still be under way.
    idle: Vec<(Pages, Option<Stream>)>,
    made: usize,
    first_pin: Option<AllocationId>,
}

impl SlotPool {
    /// Whether the context has been destroyed, as far as its pins show.
    pub(super) fn has_lost_its_pins(&self) -> bool {
        self.first_pin.is_some_and(|pin| !pin.is_live())
    }

    fn pin_another(&mut self, context: &Context) -> Option<Pages> {
        if self.made == MOST_PINNED {
            return None;
        }
        let pages = Pages::map(PINNED_LEN).ok()?;
        let pinned = context.enter().and_then(|_current| {
            // SAFETY: the pages are mapped, and stay so for as long as the context exists.
            unsafe { call!(cuMemHostRegister_v2(pages.start.cast(), pages.len, 0)) }
        });
        if let Err(error) = pinned {
            log::info!("device memory is staged through memory that is not pinned: {error}");
            self.made = MOST_PINNED;
            return None;
        }
        self.made += 1;
        self.first_pin = self.first_pin.or_else(|| AllocationId::at(pages.start.addr()));
        Some(pages)
    }
}

/// A buffer in host memory, with at most one copy under way to or from it.
#[derive(Debug)]
pub(crate) struct Slot {
    context: Arc<Context>,
    /// It is `None` only while the slot is dropped.
    pages: Option<Pages>,
    is_pinned: bool,
    copying: Option<(Stream, Event)>,
}

impl Slot {
    pub(crate) fn take(context: &Arc<Context>) -> Result<Self> {
        let mut pool = locked(&context.slots);
        let (pinned, busy_stream) = match pool.idle.pop() {
            Some((pages, busy_stream)) => (Some(pages), busy_stream),
            None => (pool.pin_another(context), None),
        };
        drop(pool);
        let is_pinned = pinned.is_some();
        let pages = pinned.map_or_else(|| Pages::map(PAGEABLE_LEN), Ok).map_err(|_| CudaError::NoMemory)?;
        let slot = Self { context: context.clone(), pages: Some(pages), is_pinned, copying: None };
        busy_stream.map_or(Ok(()), |stream| context.drain(stream))?;
        Ok(slot)
    }

    fn pages(&self) -> &Pages {
        self.pages.as_ref().expect("a slot has its pages until it is dropped")
    }

    pub(crate) fn capacity(&self) -> usize {
        self.pages().len
    }

    /// Waits for the copy that is under way, and returns all the slot's bytes.
    pub(crate) fn bytes(&mut self) -> Result<SpanMut<'_>> {
        if let Some((_, event)) = &self.copying {
            event.wait()?;
            self.copying = None;
        }
        // SAFETY: the pages are ours, and the driver has finished with them.
        Ok(unsafe { SpanMut::new(self.pages().start, self.capacity()) })
    }

    /// As [`Self::bytes`], for reading.
    pub(crate) fn span(&mut self) -> Result<Span<'_>> {
        self.bytes().map(SpanMut::into_span)
    }

    /// Starts to copy as much of `source` as fits to the start of the slot, and returns how much.
    pub(crate) fn fetch(&mut self, source: DeviceSpan<'_>) -> Result<usize> {
        let (start, len) = (self.pages().start.cast(), source.len.min(self.capacity()));
        // SAFETY: the slot has room, and the source is lent.
        self.start(Stream::ToHost, |stream| unsafe {
            call!(cuMemcpyDtoHAsync_v2(start, source.start as u64, len, stream))
        })?;
        Ok(len)
    }

    /// Starts to fill `target` from the start of the slot.
    pub(crate) fn store(&mut self, target: DeviceSpan<'_>) -> Result<()> {
        assert!(target.len <= self.capacity());
        let start = self.pages().start.cast();
        // SAFETY: the slot has that many bytes, and the target is lent.
        self.start(Stream::ToDevice, |stream| unsafe {
            call!(cuMemcpyHtoDAsync_v2(target.start as u64, start, target.len, stream))
        })
    }

    fn start(&mut self, stream: Stream, copy: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        self.bytes()?;
        let current = self.context.enter()?;
        copy(self.context.stream(stream))?;
        let marked = self.context.mark_while(&current, stream);
        // Without an event, this is the only way to know that the copy has ended.
        self.copying = Some((stream, marked.inspect_err(|_| _ = self.context.drain(stream))?));
        // Pageable memory is unmapped with its slot. Most drivers have waited for such a copy already.
        if self.is_pinned { Ok(()) } else { self.bytes().map(drop) }
    }
}

/// This makes no call of the driver's, since the context may be gone. The slot's next user waits for its copy.
impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(pages) = self.pages.take().filter(|_| self.is_pinned) {
            let busy_stream = self.copying.take().map(|(stream, _)| stream);
            locked(&self.context.slots).idle.push((pages, busy_stream));
        }
    }
}
