//! Lent memory of which some is on a GPU.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::cuda::{Allocation, CudaError, DeviceSpan, Slot, Stream};
use super::span::{Span, SpanMut};
use crate::stat::DeviceMeans;

/// Bytes that lie together, wherever they are.
#[derive(Clone, Copy, Debug)]
pub enum Run<'a> {
    Host(Span<'a>),
    Device(DeviceSpan<'a>),
}

impl Run<'_> {
    #[inline]
    pub fn len(self) -> usize {
        match self {
            Self::Host(span) => span.len(),
            Self::Device(span) => span.len(),
        }
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub(crate) fn address(self) -> usize {
        match self {
            Self::Host(span) => span.start().addr(),
            Self::Device(span) => span.addresses().start,
        }
    }

    #[inline]
    pub(crate) fn take(self, count: usize) -> Self {
        match self {
            Self::Host(span) => Self::Host(span.take(count)),
            Self::Device(span) => Self::Device(span.take(count)),
        }
    }

    #[inline]
    pub(crate) fn skip(self, count: usize) -> Self {
        match self {
            Self::Host(span) => Self::Host(span.skip(count)),
            Self::Device(span) => Self::Device(span.skip(count)),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct PlacedPiece {
    pub start: *mut u8,
    pub len: usize,
    /// It is `None` for host memory.
    pub allocation: Option<Allocation>,
}

impl PlacedPiece {
    fn run(&self) -> Run<'_> {
        // SAFETY: the piece is lent while its buffer is in use.
        unsafe {
            match &self.allocation {
                Some(allocation) => Run::Device(DeviceSpan::new(allocation, self.start.addr(), self.len)),
                None => Run::Host(Span::new(self.start, self.len)),
            }
        }
    }
}

fn run_in(pieces: &[PlacedPiece], mut offset: usize) -> Run<'_> {
    for piece in pieces {
        if offset < piece.len {
            return piece.run().skip(offset);
        }
        offset -= piece.len;
    }
    Run::Host(Span::EMPTY)
}

/// Bytes that have been gathered in a slot, and belong at `offset`.
#[derive(Debug)]
struct Gathered {
    slot: Slot,
    offset: usize,
    len: usize,
}

/// What is written to it gathers in a slot, and is copied to the device while the next slot fills. So it is there only
/// after [`Self::settle`]. Once this has been dropped, no copy touches the memory.
#[derive(Debug)]
pub(crate) struct DeviceBuffer {
    pub(super) pieces: Box<[PlacedPiece]>,
    /// No other buffer of the process has had this number.
    pub(super) serial: u64,
    /// IPC and RDMA may move it. Otherwise it is always staged.
    allows_direct: bool,
    gathered: Option<Gathered>,
    /// This slot's bytes are on their way to the device.
    landing: Option<Slot>,
    /// This counts the copies from it that no [`Reader`](super::staging::Reader) has waited for.
    pub(super) fetches_under_way: AtomicUsize,
    /// It stays, since a region's later writes could not know whose bytes were lost.
    error: Option<CudaError>,
}

impl DeviceBuffer {
    pub(super) fn new(pieces: Box<[PlacedPiece]>, allows_direct: bool) -> Self {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        Self {
            pieces,
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
            allows_direct,
            gathered: None,
            landing: None,
            fetches_under_way: 0.into(),
            error: None,
        }
    }

    #[inline(never)]
    pub(super) fn len(&self) -> usize {
        self.pieces.iter().fold(0, |sum, piece| sum.saturating_add(piece.len))
    }

    /// Returns the bytes from `offset` to the end of the piece that holds it.
    pub(super) fn run_at(&self, offset: usize) -> Run<'_> {
        run_in(&self.pieces, offset)
    }

    #[cold]
    pub(super) fn host_run_at(&self, offset: usize) -> Span<'_> {
        let Run::Host(span) = self.run_at(offset) else { unreachable!("the CPU cannot read device memory") };
        span
    }

    /// Splits off up to `count` bytes of the first piece, before anything has been written.
    pub(super) fn split_front(&mut self, count: usize) -> Self {
        let piece = &mut self.pieces[0];
        let front = PlacedPiece { len: piece.len.min(count), ..piece.clone() };
        (piece.start, piece.len) = (piece.start.wrapping_add(front.len), piece.len - front.len);
        Self::new([front].into(), self.allows_direct)
    }

    #[inline(never)]
    pub(super) fn relocate(&mut self) -> Result<(), Box<CudaError>> {
        for PlacedPiece { start, allocation, .. } in &mut self.pieces {
            if allocation.as_ref().is_some_and(|held| !held.id.is_live()) {
                *allocation = Some(Allocation::holding(start.addr())?.ok_or(CudaError::Freed)?);
            }
        }
        Ok(())
    }

    /// Whether all of it is device memory that a peer or an adapter can be given.
    pub(super) fn is_shareable(&self) -> bool {
        let is_shareable =
            |piece: &PlacedPiece| piece.allocation.as_ref().is_some_and(|held| held.is_shareable);
        self.allows_direct && self.pieces.iter().all(|piece| piece.len == 0 || is_shareable(piece))
    }

    /// What does not fit is dropped.
    pub(super) fn write(&mut self, mut offset: usize, mut source: Span<'_>) {
        while !source.is_empty() && self.error.is_none() {
            match self.write_some(offset, source) {
                Ok(0) => return,
                Ok(count) => (offset, source) = (offset + count, source.skip(count)),
                Err(error) => self.error = Some(error),
            }
        }
    }

    fn write_some(&mut self, offset: usize, source: Span<'_>) -> Result<usize, CudaError> {
        if self.gathered.as_ref().is_some_and(|gathered| gathered.offset + gathered.len != offset) {
            self.send_gathered()?;
        }
        let target = match run_in(&self.pieces, offset) {
            Run::Device(target) => target,
            Run::Host(target) => {
                // SAFETY: a destination's lent memory is writable.
                return Ok(unsafe { SpanMut::new(target.start().cast_mut(), target.len()) }.fill(source));
            }
        };
        let gathered = match &mut self.gathered {
            Some(gathered) => gathered,
            none => none.insert(Gathered { slot: Slot::take(&target.allocation.context)?, offset, len: 0 }),
        };
        let count = gathered.slot.bytes()?.skip(gathered.len).fill(source.take(target.len()));
        gathered.len += count;
        if gathered.len == gathered.slot.capacity() || count == target.len() {
            self.send_gathered()?;
        }
        Ok(count)
    }

    fn send_gathered(&mut self) -> Result<(), CudaError> {
        let Some(Gathered { mut slot, offset, len }) = self.gathered.take() else { return Ok(()) };
        let Run::Device(target) = run_in(&self.pieces, offset) else {
            unreachable!("host memory is not gathered")
        };
        slot.store(target.take(len))?;
        DeviceMeans::Staging.count(len);
        // The copy before has had a whole slot's time, so this seldom waits.
        self.landing.replace(slot).map_or(Ok(()), |mut previous| previous.bytes().map(drop))
    }

    /// Waits until all that has been written is on the device.
    #[inline(never)]
    pub(super) fn settle(&mut self) -> Result<(), Box<CudaError>> {
        let sent = self.send_gathered();
        let landed = self.landing.take().map_or(Ok(()), |mut slot| slot.bytes().map(drop));
        self.error = self.error.take().or(sent.and(landed).err());
        self.error.clone().map(Box::new).map_or(Ok(()), Err)
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        let streams = [
            (Stream::ToDevice, self.landing.is_some()),
            (Stream::ToHost, *self.fetches_under_way.get_mut() > 0),
        ];
        for (stream, _) in streams.into_iter().filter(|&(_, is_busy)| is_busy) {
            // Freeing memory waits for its copies, and a region may be closed after that.
            let allocations = self.pieces.iter().filter_map(|piece| piece.allocation.as_ref());
            allocations.filter(|held| held.id.is_live()).for_each(|held| _ = held.context.drain(stream));
        }
    }
}
