//! Reading device memory through host memory, a slot ahead of whoever sends it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::buffer::Buffer;
use super::cuda::{CudaError, Slot};
use super::device_buffer::{DeviceBuffer, Run};
use super::span::Span;
use crate::stat::DeviceMeans;

/// Nothing can be sent until the first copy has finished, so it is short. Sending it takes about as long as the second.
const FIRST_LEN: usize = 256 << 10;

#[derive(Debug)]
struct Fetched {
    slot: Slot,
    bytes: Range<usize>,
    has_landed: bool,
}

/// The state of one transfer from a buffer that is not all in host memory. Drop it when the transfer ends, since what it
/// has fetched may be stale for the next.
#[derive(Debug, Default)]
pub(crate) struct Reader {
    /// The serial number of the buffer. A transfer that is withdrawn leaves its reader behind.
    source: u64,
    current: Option<Fetched>,
    next: Option<Fetched>,
}

impl Reader {
    /// Returns the first of some bytes of a buffer, in host memory. It waits for the device if they are not there yet.
    pub(crate) fn read<'a>(
        &'a mut self,
        buffer: &'a Buffer,
        wanted: Range<usize>,
    ) -> Result<Span<'a>, CudaError> {
        let (Some(source), Run::Device(_)) = (buffer.on_device(), buffer.place_at(wanted.start)) else {
            return Ok(buffer.run_at(wanted.start).take(wanted.len()));
        };
        if std::mem::replace(&mut self.source, source.serial) != source.serial {
            (self.current, self.next) = (None, None);
        }
        let has_start = |fetched: &Fetched| fetched.bytes.contains(&wanted.start);
        if !self.current.as_ref().is_some_and(has_start) {
            self.current = None;
            self.current = match self.next.take().filter(has_start) {
                None => fetch(source, wanted.start..wanted.end.min(wanted.start + FIRST_LEN))?,
                prefetched => prefetched,
            };
            let fetched_end = self.current.as_ref().map_or(wanted.end, |current| current.bytes.end);
            self.next = fetch(source, fetched_end..wanted.end)?;
        }
        let Some(Fetched { slot, bytes, has_landed }) = &mut self.current else { return Ok(Span::EMPTY) };
        let span = slot.span()?.take(bytes.len()).skip(wanted.start - bytes.start);
        if !std::mem::replace(has_landed, true) {
            source.fetches_under_way.fetch_sub(1, Relaxed);
        }
        Ok(span)
    }
}

/// Starts to copy the first of some bytes, unless there are none or they are in host memory.
fn fetch(source: &DeviceBuffer, wanted: Range<usize>) -> Result<Option<Fetched>, CudaError> {
    let Run::Device(run) = source.run_at(wanted.start).take(wanted.len()) else { return Ok(None) };
    if wanted.is_empty() {
        return Ok(None);
    }
    let mut slot = Slot::take(&run.allocation.context)?;
    let len = slot.fetch(run)?;
    source.fetches_under_way.fetch_add(1, Relaxed);
    DeviceMeans::Staging.count(len);
    Ok(Some(Fetched { slot, bytes: wanted.start..wanted.start + len, has_landed: false }))
}
