//! The local memory that a call names: one piece, or a vector of them.

use std::ffi::c_void;

use rsfab::api::Buffer;

use crate::abi::*;
use crate::info::supported::IOV_LIMIT;
use crate::status::*;

/// One contiguous run of bytes or of atomic elements.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(super) start: *mut u8,
    pub(super) count: usize,
}

/// An entry of one of libfabric's two kinds of vector: `iovec` counts bytes, and `fi_ioc` counts elements.
pub(crate) trait Piece {
    fn extent(&self) -> Extent;
}

impl Piece for iovec {
    #[inline(always)]
    fn extent(&self) -> Extent {
        Extent { start: self.iov_base.cast(), count: self.iov_len }
    }
}

impl Piece for fi_ioc {
    #[inline(always)]
    fn extent(&self) -> Extent {
        Extent { start: self.addr.cast(), count: self.count }
    }
}

/// Local memory as the application's arguments state it, before anything is checked or read.
///
/// A fast path asks for its [`single_piece`](Self::single_piece). Everything else turns it into a [`Buffer`] with
/// [`lend`](Self::lend).
#[derive(Clone, Copy)]
pub(crate) enum LocalMemory<P> {
    /// There are `count` bytes or elements at `start`.
    Contiguous { start: *const c_void, count: usize },
    /// There are `count` pieces at `pieces`.
    Vector { pieces: *const P, count: usize },
}

pub(super) type Bytes = LocalMemory<iovec>;
pub(super) type Elements = LocalMemory<fi_ioc>;

impl<P: Piece> LocalMemory<P> {
    /// Returns the memory if it is exactly one piece.
    ///
    /// # Safety
    /// A vector has as many pieces as it says.
    #[inline(always)]
    pub(super) unsafe fn single_piece(self) -> Option<Extent> {
        match self {
            Self::Contiguous { start, count } => Some(Extent { start: start.cast_mut().cast(), count }),
            // SAFETY: passed on from the caller.
            Self::Vector { pieces, count: 1 } => unsafe { pieces.as_ref() }.map(P::extent),
            Self::Vector { .. } => None,
        }
    }

    #[inline(always)]
    pub(super) fn piece_count(self) -> usize {
        match self {
            Self::Contiguous { .. } => 1,
            Self::Vector { count, .. } => count.min(IOV_LIMIT),
        }
    }

    /// Returns the memory as a buffer that the engine may use. `element_size` is 1 for [`Bytes`].
    ///
    /// # Safety
    /// A vector has as many pieces as it says, and the memory is lent as [`Buffer::lent`] requires.
    #[inline(always)]
    pub(crate) unsafe fn lend(self, element_size: usize) -> Status<Buffer> {
        let in_bytes = |extent: Extent| (extent.start, extent.count.saturating_mul(element_size));
        match self {
            Self::Contiguous { start, count } => {
                // SAFETY: passed on from the caller.
                Ok(unsafe { Buffer::lent(start.cast_mut().cast(), count.saturating_mul(element_size)) })
            }
            Self::Vector { count, .. } if count > IOV_LIMIT => {
                Err(INVALID
                    .because(format_args!("a vector of {count} pieces is over the limit of {IOV_LIMIT}")))
            }
            Self::Vector { pieces, count } => {
                // SAFETY: passed on from the caller.
                Ok(unsafe { Buffer::lent_pieces(items(pieces, count).iter().map(P::extent).map(in_bytes)) })
            }
        }
    }
}

/// Returns how many bytes or elements the pieces hold together.
pub(super) fn total_count<P: Piece>(pieces: &[P]) -> usize {
    pieces.iter().fold(0, |sum, piece| sum.saturating_add(piece.extent().count))
}
