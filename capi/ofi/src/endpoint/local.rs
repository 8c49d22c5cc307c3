//! A call's local memory: one piece, or a vector of them.

use std::ffi::c_void;

use rsfab::api::Buffer;

use crate::abi::*;
use crate::info::offer::IOV_LIMIT;
use crate::status::*;

pub(crate) trait Piece {
    /// The start, and how many units lie there.
    fn extent(&self) -> (*mut u8, usize);
}

impl Piece for iovec {
    #[inline(always)]
    fn extent(&self) -> (*mut u8, usize) {
        (self.iov_base.cast(), self.iov_len)
    }
}

impl Piece for fi_ioc {
    #[inline(always)]
    fn extent(&self) -> (*mut u8, usize) {
        (self.addr.cast(), self.count)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Local<P> {
    Plain(*const c_void, usize),
    Vector(*const P, usize),
}

pub(super) type Bytes = Local<iovec>;
pub(super) type Elements = Local<fi_ioc>;

impl<P: Piece> Local<P> {
    /// The start and the number of units, unless there are several pieces.
    ///
    /// # Safety
    /// A vector has as many pieces as it says.
    #[inline(always)]
    pub(super) unsafe fn whole(self) -> Option<(*mut u8, usize)> {
        match self {
            Self::Plain(start, count) => Some((start.cast_mut().cast(), count)),
            // SAFETY: passed on from the caller.
            Self::Vector(pieces, 1) => unsafe { pieces.as_ref() }.map(P::extent),
            Self::Vector(..) => None,
        }
    }

    /// Each unit has `size` bytes.
    ///
    /// # Safety
    /// A vector has as many pieces as it says, and the memory is lent as [`Buffer::lent`] requires.
    #[inline(always)]
    pub(crate) unsafe fn lend(self, size: usize) -> Status<Buffer> {
        let in_bytes = |(start, count): (*mut u8, usize)| (start, count.saturating_mul(size));
        match self {
            Self::Plain(start, count) => {
                // SAFETY: passed on from the caller.
                Ok(unsafe { Buffer::lent(start.cast_mut().cast(), count.saturating_mul(size)) })
            }
            Self::Vector(_, count) if count > IOV_LIMIT => {
                Err(INVALID
                    .because(format_args!("a vector of {count} pieces is over the limit of {IOV_LIMIT}")))
            }
            Self::Vector(pieces, count) => {
                // SAFETY: passed on from the caller.
                Ok(unsafe { Buffer::lent_pieces(items(pieces, count).iter().map(P::extent).map(in_bytes)) })
            }
        }
    }
}
