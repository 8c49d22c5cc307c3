//! The memory of one operation: lent by the application, in one piece or several, or a private copy.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::locked;
use super::span::{Span, SpanMut};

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
}

/// The bytes that an operation sends or fills, or that a region offers.
///
/// A face makes one from the application's pointer, and the engine keeps it until the operation ends. Lent memory is
/// never a Rust reference, since the application or an adapter may touch it too: it is read as [`Span`]s, and changed
/// only by [`Self::write`] and [`Self::update`].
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

    /// Returns where each piece of lent memory lies.
    pub(crate) fn addresses(&self) -> Vec<Range<usize>> {
        let pieces = match &self.0 {
            Memory::Plain(piece) | Memory::Described(_, piece) => std::slice::from_ref(piece),
            Memory::Vector(pieces) => pieces,
            Memory::Owned(_) => &[],
        };
        pieces.iter().map(|piece| piece.start.addr()..piece.start.addr().saturating_add(piece.len)).collect()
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
            _ => 0,
        }
    }

    /// Returns all the bytes, if they are in one piece.
    #[inline(always)]
    pub fn whole(&self) -> Option<Span<'_>> {
        match &self.0 {
            Memory::Plain(piece) | Memory::Described(_, piece) => {
                // SAFETY: lent memory is readable while its buffer is in use.
                Some(unsafe { Span::new(piece.start, piece.len) })
            }
            Memory::Vector(_) => None,
            Memory::Owned(bytes) => Some(Span::from(&**bytes)),
        }
    }

    /// Returns the bytes from `offset` to the end of the piece that holds it.
    #[inline]
    pub fn run_at(&self, mut offset: usize) -> Span<'_> {
        let Memory::Vector(pieces) = &self.0 else {
            return self.whole().unwrap_or(Span::EMPTY).skip(offset);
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

    pub fn to_vec(&self) -> Vec<u8> {
        let len = self.len();
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            self.run_at(bytes.len()).append_to(&mut bytes);
        }
        bytes
    }

    /// Copies `source` to `offset`. What does not fit is dropped.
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
        };
        for piece in pieces {
            // SAFETY: a destination's lent memory is writable.
            source = source.skip(unsafe { SpanMut::new(piece.start, piece.len) }.skip(offset).fill(source));
            offset = offset.saturating_sub(piece.len);
        }
    }

    /// Changes the `size` bytes at `offset` in one step, and returns what they were. Up to eight aligned bytes are
    /// changed by the processor's atomic instructions. Others are safe only from the updates of this process.
    #[inline(always)]
    pub fn update(&mut self, offset: usize, size: usize, change: impl Fn(&mut [u8])) -> [u8; WIDEST_ELEMENT] {
        static WIDE: Mutex<()> = Mutex::new(());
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
                let _alone = locked(&WIDE);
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

    /// Splits off up to `count` leading bytes of lent memory in one piece; other buffers yield nothing.
    pub fn split_front(&mut self, count: usize) -> Self {
        let (piece, id) = match &mut self.0 {
            Memory::Plain(piece) => (piece, None),
            Memory::Described(id, piece) => (piece, Some(*id)),
            _ => return Self::EMPTY,
        };
        let front = Piece { start: piece.start, len: piece.len.min(count) };
        *piece = Piece { start: piece.start.wrapping_add(front.len), len: piece.len - front.len };
        Self(id.map_or(Memory::Plain(front), |id| Memory::Described(id, front)))
    }
}
