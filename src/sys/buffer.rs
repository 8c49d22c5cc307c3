//! The memory of one operation: lent by the application, in one piece or several, or a private copy.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use std::sync::{LazyLock, Mutex, MutexGuard};

pub use super::cuda::CudaError;
use super::cuda::{Allocation, DeviceSpan};
pub use super::device_buffer::Run;
use super::device_buffer::{DeviceBuffer, PlacedPiece};
use super::locked;
use super::process::PerProcess;
use super::span::{Span, SpanMut};
use super::staging::Reader;
use super::sync::Isolated;

/// The widest datatype of an atomic is a complex long double.
pub(crate) const WIDEST_ELEMENT: usize = 32;

/// The number of a [`Descriptor`](crate::api::Descriptor). It fits beside a buffer's tag.
pub type DescriptorId = u32;

#[derive(Clone, Copy, Debug)]
struct Piece {
    start: *mut u8,
    len: usize,
}

#[derive(Debug)]
enum Memory {
    Plain(Piece),
    /// It follows `Plain`, so that one comparison finds either.
    Described(DescriptorId, Piece),
    Vector(Box<[Piece]>),
    Owned(Box<[u8]>),
    Device(Box<DeviceBuffer>),
}

/// The locks of the updates that take more than one instruction. Engines share them, since they share regions.
#[derive(Default)]
struct UpdateLocks {
    /// An element's address chooses among these.
    host: [Isolated<Mutex<()>>; 16],
    /// An update of device memory covers a range, which may overlap any other.
    device: Mutex<()>,
}

impl UpdateLocks {
    /// A forked child gets new locks, since it may inherit one that is held by a thread which it lacks.
    fn of_process() -> &'static Self {
        static OWN: PerProcess<UpdateLocks> = PerProcess::empty();
        static IF_OUT_OF_MEMORY: LazyLock<UpdateLocks> = LazyLock::new(UpdateLocks::default);
        OWN.get().map_or_else(|_| &*IF_OUT_OF_MEMORY, |own| own.value)
    }

    #[inline(never)]
    fn lock_element(address: usize) -> MutexGuard<'static, ()> {
        let stripes = &Self::of_process().host;
        locked(&stripes[address / 64 % stripes.len()].0)
    }
}

/// The bytes that an operation sends or fills, or that a region offers.
///
/// A face makes one from the application's pointer, and the engine keeps it until the operation ends. Lent memory is
/// never a Rust reference, since the application or an adapter may touch it too: it is read as [`Span`]s, and changed
/// only by [`Self::write`], [`Self::room_at`] and [`Self::update`]. It is taken for host memory until [`Self::locate`]
/// has found otherwise.
#[derive(Debug)]
pub struct Buffer(Memory);

const _: () = assert!(size_of::<Buffer>() == 3 * size_of::<usize>());

// SAFETY: lent memory belongs to the operation, whichever thread advances it.
unsafe impl Send for Buffer {}

impl Buffer {
    pub const EMPTY: Self = Self(Memory::Plain(Piece { start: std::ptr::null_mut(), len: 0 }));

    /// # Safety
    /// The memory stays readable until its operation completes or its endpoint or region is closed. It is also
    /// writable if the buffer is given as a destination. With a length of 0, `start` may be anything.
    #[inline(always)]
    pub unsafe fn lent(start: *mut u8, len: usize) -> Self {
        Self(Memory::Plain(Piece { start, len }))
    }

    /// # Safety
    /// As for [`Self::lent`], for each start and length.
    #[inline(always)]
    pub unsafe fn lent_pieces(mut pieces: impl ExactSizeIterator<Item = (*mut u8, usize)>) -> Self {
        if pieces.len() > 1 {
            return Self(Memory::Vector(pieces.map(|(start, len)| Piece { start, len }).collect()));
        }
        pieces.next().map_or(Self::EMPTY, |(start, len)| Self(Memory::Plain(Piece { start, len })))
    }

    /// Lends memory that is never freed, as the simulator does, which has no `unsafe`.
    pub fn of_cells(pieces: impl ExactSizeIterator<Item = &'static [AtomicU8]>) -> Self {
        // SAFETY: the cells last for ever, and may be written through a shared reference. They are only ever copied, as
        // any lent memory is, so no reference to plain bytes covers them.
        unsafe { Self::lent_pieces(pieces.map(|cells| (cells.as_ptr().cast_mut().cast(), cells.len()))) }
    }

    /// Returns another buffer for the same lent piece. It must be out of use by the time that this one is dropped.
    pub(crate) fn lend_again(&self) -> Option<Self> {
        if let Memory::Plain(piece) = self.0 { Some(Self(Memory::Plain(piece))) } else { None }
    }

    /// As [`Self::lend_again`], for lent memory of any shape and in any place. A private copy yields nothing.
    pub(crate) fn lend_all_again(&self) -> Self {
        Self(match &self.0 {
            &Memory::Plain(piece) => Memory::Plain(piece),
            &Memory::Described(id, piece) => Memory::Described(id, piece),
            Memory::Vector(pieces) => Memory::Vector(pieces.clone()),
            Memory::Device(buffer) => {
                Memory::Device(Box::new(DeviceBuffer::new(buffer.pieces.clone(), buffer.is_shareable())))
            }
            Memory::Owned(_) => return Self::EMPTY,
        })
    }

    pub fn owned(bytes: Vec<u8>) -> Self {
        Self(Memory::Owned(bytes.into()))
    }

    /// Notes that the application says this lies in a region. That is only a claim, and only one piece can carry it.
    pub fn describe(&mut self, id: DescriptorId) {
        if let Memory::Plain(piece) = self.0 {
            self.0 = Memory::Described(id, piece);
        }
    }

    #[inline]
    pub(crate) fn descriptor(&self) -> Option<DescriptorId> {
        if let Memory::Described(id, _) = self.0 { Some(id) } else { None }
    }

    /// Returns the pieces of lent memory that is taken for host memory.
    fn pieces(&self) -> &[Piece] {
        match &self.0 {
            Memory::Plain(piece) | Memory::Described(_, piece) => std::slice::from_ref(piece),
            Memory::Vector(pieces) => pieces,
            Memory::Owned(_) | Memory::Device(_) => &[],
        }
    }

    /// Returns where each of those lies.
    pub(crate) fn addresses(&self) -> Vec<Range<usize>> {
        self.pieces()
            .iter()
            .map(|piece| piece.start.addr()..piece.start.addr().saturating_add(piece.len))
            .collect()
    }

    /// Asks the CUDA driver where each piece is. Without `allows_direct`, those on a GPU are always staged.
    pub fn locate(&mut self, allows_direct: bool) -> Result<(), CudaError> {
        let place = |&Piece { start, len }| {
            let allocation = if len == 0 { None } else { Allocation::holding(start.addr())? };
            Ok(PlacedPiece { start, len, allocation })
        };
        let pieces: Box<[PlacedPiece]> = self.pieces().iter().map(place).collect::<Result<_, CudaError>>()?;
        if pieces.iter().any(|piece| piece.allocation.is_some()) {
            self.0 = Memory::Device(Box::new(DeviceBuffer::new(pieces, allows_direct)));
        }
        Ok(())
    }

    /// A region can outlast its device memory. This finds what has been allocated at its addresses since.
    #[inline(always)]
    pub(crate) fn relocate(&mut self) -> Result<(), Box<CudaError>> {
        if let Memory::Device(buffer) = &mut self.0 { buffer.relocate() } else { Ok(()) }
    }

    /// Asks the CUDA driver whether the CPU would fault on a piece, and returns the address of the first such.
    pub fn address_out_of_reach(&self) -> Option<usize> {
        let mut starts = self.pieces().iter().filter(|piece| piece.len > 0).map(|piece| piece.start.addr());
        starts.find(|&start| Allocation::is_out_of_reach(start))
    }

    #[inline(always)]
    pub(super) fn on_device(&self) -> Option<&DeviceBuffer> {
        if let Memory::Device(buffer) = &self.0 { Some(buffer) } else { None }
    }

    /// Whether some of it is on a GPU.
    #[inline(always)]
    pub fn is_on_device(&self) -> bool {
        self.on_device().is_some()
    }

    /// Whether all of it is device memory that IPC or RDMA can move.
    pub(crate) fn is_shareable_device_memory(&self) -> bool {
        self.on_device().is_some_and(DeviceBuffer::is_shareable)
    }

    /// Returns the bytes from `offset` to the end of their piece, if the buffer is such memory.
    pub(crate) fn shareable_run_at(&self, offset: usize) -> Option<DeviceSpan<'_>> {
        match self.on_device().filter(|buffer| buffer.is_shareable())?.run_at(offset) {
            Run::Device(run) => Some(run),
            Run::Host(_) => None,
        }
    }

    /// Whether it is lent as one piece, as a multi-receive buffer must be.
    pub fn is_one_piece(&self) -> bool {
        self.on_device().map_or(self.pieces().len(), |buffer| buffer.pieces.len()) == 1
    }

    pub fn is_owned(&self) -> bool {
        matches!(self.0, Memory::Owned(_))
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        match &self.0 {
            Memory::Plain(piece) | Memory::Described(_, piece) => piece.len,
            Memory::Vector(pieces) => pieces.iter().fold(0, |sum, piece| sum.saturating_add(piece.len)),
            Memory::Owned(bytes) => bytes.len(),
            Memory::Device(buffer) => buffer.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns where lent memory in one piece starts, and 0 for any other buffer.
    #[inline(always)]
    pub fn address(&self) -> u64 {
        match &self.0 {
            Memory::Plain(piece) | Memory::Described(_, piece) => piece.start as u64,
            Memory::Device(buffer) if buffer.pieces.len() == 1 => buffer.pieces[0].start as u64,
            _ => 0,
        }
    }

    /// Returns all the bytes, if they are in one piece of host memory.
    #[inline(always)]
    pub fn whole(&self) -> Option<Span<'_>> {
        match &self.0 {
            Memory::Plain(piece) | Memory::Described(_, piece) => {
                // SAFETY: lent memory is readable while its buffer is in use.
                Some(unsafe { Span::new(piece.start, piece.len) })
            }
            Memory::Vector(_) | Memory::Device(_) => None,
            Memory::Owned(bytes) => Some(Span::from(&**bytes)),
        }
    }

    /// Returns the bytes from `offset` to the end of the piece that holds it, wherever they are.
    #[inline]
    pub(crate) fn place_at(&self, offset: usize) -> Run<'_> {
        self.on_device().map_or_else(|| Run::Host(self.run_at(offset)), |buffer| buffer.run_at(offset))
    }

    /// Does the same where they are in host memory. A [`Reader`] gets those on a GPU.
    #[inline]
    pub fn run_at(&self, mut offset: usize) -> Span<'_> {
        let pieces = match &self.0 {
            Memory::Vector(pieces) => pieces,
            Memory::Device(buffer) => return buffer.host_run_at(offset),
            _ => return self.whole().unwrap_or(Span::EMPTY).skip(offset),
        };
        for piece in pieces {
            if offset < piece.len {
                // SAFETY: lent memory is readable while its buffer is in use.
                return unsafe { Span::new(piece.start, piece.len) }.skip(offset);
            }
            offset -= piece.len;
        }
        Span::EMPTY
    }

    /// Returns a private copy, wherever the bytes are.
    pub fn copy_to_host(&self) -> Result<Self, CudaError> {
        self.fetch(0..self.len()).map(Self::owned)
    }

    fn fetch(&self, wanted: Range<usize>) -> Result<Vec<u8>, CudaError> {
        let (mut bytes, mut reader) = (Vec::with_capacity(wanted.len()), Reader::default());
        while bytes.len() < wanted.len() {
            reader.read(self, wanted.start + bytes.len()..wanted.end)?.append_to(&mut bytes);
        }
        Ok(bytes)
    }

    /// It must be in host memory.
    pub fn to_vec(&self) -> Vec<u8> {
        let len = self.len();
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            self.run_at(bytes.len()).append_to(&mut bytes);
        }
        bytes
    }

    /// Copies `source` to `offset`. What does not fit is dropped. Call [`Self::settle`] before anyone is told.
    #[inline(always)]
    pub fn write(&mut self, offset: usize, source: Span<'_>) {
        match &self.0 {
            Memory::Plain(piece) | Memory::Described(_, piece) => {
                // SAFETY: a destination's lent memory is writable.
                _ = unsafe { SpanMut::new(piece.start, piece.len) }.skip(offset).fill(source)
            }
            _ => self.scatter(offset, source),
        }
    }

    /// Returns the bytes from `offset` to the end of their piece, to be written in place. Only lent host memory has any.
    #[inline]
    pub(crate) fn room_at(&mut self, offset: usize) -> SpanMut<'_> {
        if self.pieces().is_empty() {
            return SpanMut::EMPTY;
        }
        let run = self.run_at(offset);
        // SAFETY: a destination's lent memory is writable.
        unsafe { SpanMut::new(run.start().cast_mut(), run.len()) }
    }

    /// Waits until all that has been written is in place, which host memory is at once.
    #[inline(always)]
    pub(crate) fn settle(&mut self) -> Result<(), Box<CudaError>> {
        if let Memory::Device(buffer) = &mut self.0 { buffer.settle() } else { Ok(()) }
    }

    /// Copies `source` to the start, if this is lent memory in one piece with room for it, and has no descriptor.
    #[inline(always)]
    pub fn write_if_plain(&mut self, source: Span<'_>) -> bool {
        match self.0 {
            Memory::Plain(piece) if source.len() <= piece.len => {
                // SAFETY: a destination's lent memory is writable.
                unsafe { SpanMut::new(piece.start, source.len()) }.fill(source);
                true
            }
            _ => false,
        }
    }

    #[inline(never)]
    fn scatter(&mut self, mut offset: usize, mut source: Span<'_>) {
        let pieces = match &mut self.0 {
            Memory::Plain(piece) | Memory::Described(_, piece) => std::slice::from_mut(piece),
            Memory::Vector(pieces) => pieces,
            Memory::Owned(bytes) => {
                SpanMut::from(&mut **bytes).skip(offset).fill(source);
                return;
            }
            Memory::Device(buffer) => return buffer.write(offset, source),
        };
        for piece in pieces {
            // SAFETY: a destination's lent memory is writable.
            source = source.skip(unsafe { SpanMut::new(piece.start, piece.len) }.skip(offset).fill(source));
            offset = offset.saturating_sub(piece.len);
        }
    }

    /// Changes the `size` bytes at `offset` in one step, and returns what they were. Up to eight aligned bytes are
    /// changed by the processor's atomic instructions. Others are safe only from the updates of this process. They must
    /// be in host memory.
    #[inline(always)]
    pub fn update(&mut self, offset: usize, size: usize, change: impl Fn(&mut [u8])) -> [u8; WIDEST_ELEMENT] {
        let run = self.run_at(offset).take(size);
        let mut old = [0; WIDEST_ELEMENT];
        macro_rules! exchange {
            ($atomic:ty, $integer:ty) => {{
                // SAFETY: a region's lent memory is writable, and these bytes are aligned.
                let cell = unsafe { <$atomic>::from_ptr(run.start().cast_mut().cast()) };
                let (Ok(was) | Err(was)) = cell.fetch_update(SeqCst, SeqCst, |was| {
                    let mut bytes = was.to_ne_bytes();
                    change(&mut bytes);
                    // A read must not write: its region may be mapped read-only.
                    Some(<$integer>::from_ne_bytes(bytes)).filter(|&new| new != was)
                });
                old[..size_of::<$integer>()].copy_from_slice(&was.to_ne_bytes());
            }};
        }
        let is_plain = !self.is_owned() && run.len() == size;
        // With a constant for each size, this needs no division.
        let is_aligned = |size: usize| run.start().addr().is_multiple_of(size);
        match size {
            1 if is_plain => exchange!(AtomicU8, u8),
            2 if is_plain && is_aligned(2) => exchange!(AtomicU16, u16),
            4 if is_plain && is_aligned(4) => exchange!(AtomicU32, u32),
            8 if is_plain && is_aligned(8) => exchange!(AtomicU64, u64),
            _ => {
                let _alone = (!self.is_owned()).then(|| UpdateLocks::lock_element(run.start().addr()));
                let mut done = 0;
                while let count @ 1.. = SpanMut::from(&mut old[done..size]).fill(self.run_at(offset + done)) {
                    done += count;
                }
                let mut new = old;
                change(&mut new[..size]);
                if new != old {
                    self.write(offset, new[..size].into());
                }
            }
        }
        old
    }

    /// Has `change` work on a copy of some bytes of device memory, and puts that back. It is one step for this process's
    /// other such updates, but not for the GPU's kernels.
    pub(crate) fn update_through_host(
        &mut self,
        bytes: Range<usize>,
        change: impl FnOnce(&mut Self),
    ) -> Result<(), CudaError> {
        let _alone = locked(&UpdateLocks::of_process().device);
        let old = self.fetch(bytes.clone())?;
        let mut copy = Self::owned(old.clone());
        change(&mut copy);
        let new = copy.to_vec();
        if new != old {
            self.write(bytes.start, new[..].into());
        }
        self.settle().map_err(|error| *error)
    }

    /// Splits off up to `count` leading bytes of lent memory in one piece; other buffers yield nothing.
    pub fn split_front(&mut self, count: usize) -> Self {
        let (piece, id) = match &mut self.0 {
            Memory::Plain(piece) => (piece, None),
            Memory::Described(id, piece) => (piece, Some(*id)),
            Memory::Device(buffer) if buffer.pieces.len() == 1 => {
                return Self(Memory::Device(Box::new(buffer.split_front(count))));
            }
            _ => return Self::EMPTY,
        };
        let front = Piece { start: piece.start, len: piece.len.min(count) };
        *piece = Piece { start: piece.start.wrapping_add(front.len), len: piece.len - front.len };
        Self(id.map_or(Memory::Plain(front), |id| Memory::Described(id, front)))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn cells(len: usize) -> &'static [AtomicU8] {
        Vec::leak((0..len).map(|_| AtomicU8::new(0)).collect())
    }

    /// Adds one to a little-endian number of at least four bytes.
    fn increment(element: &mut [u8]) {
        let count = u32::from_le_bytes(element[..4].try_into().unwrap());
        // This lets threads overlap even on one core.
        if count.is_multiple_of(1000) {
            std::thread::yield_now();
        }
        element[..4].copy_from_slice(&(count + 1).to_le_bytes());
    }

    #[test]
    fn threads_update_wide_unaligned_and_split_elements_in_one_step() {
        const ROUNDS: u32 = 10_000;
        let elements = [(0, 16), (17, 8), (30, 4)];
        let region = Buffer::of_cells([cells(32), cells(32)].into_iter());
        std::thread::scope(|scope| {
            for mut memory in [(); 4].map(|()| region.lend_all_again()) {
                scope.spawn(move || {
                    for (offset, size) in (0..ROUNDS).flat_map(|_| elements) {
                        memory.update(offset, size, increment);
                    }
                });
            }
        });
        let bytes = region.to_vec();
        assert_eq!(elements.map(|(offset, _)| &bytes[offset..offset + 4]), [(4 * ROUNDS).to_le_bytes(); 3]);
    }

    #[test]
    fn a_child_forked_during_an_update_can_update() {
        let mut memory = Buffer::of_cells([cells(16)].into_iter());
        let _held = UpdateLocks::lock_element(memory.address() as usize);
        let mut status = -1;
        // SAFETY: the child only updates its own memory, which the C library lets it allocate, and never returns.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(5);
                memory.update(0, 16, increment);
                libc::_exit(0);
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    }
}
