//! The `desc` argument of a call, which lets RDMA use the application's own registration, or declares device memory.
//!
//! rsfab does not ask for `FI_MR_LOCAL`, so the argument may be anything. A descriptor is therefore a number that the
//! engine looks up, and not a pointer.

use std::ffi::c_void;

use rsfab::api::{Buffer, DescriptorId, read_if_mapped};

use super::transfer::Descriptor;
use crate::abi::items;

/// The upper half of every descriptor, which tells most garbage from one at a glance.
const MARK: usize = 0x7273_6662 << DescriptorId::BITS;
/// Every region in device memory has this one. The driver knows the rest, and knows it of the memory as it is now.
pub(crate) const DEVICE_DESCRIPTOR: Descriptor =
    std::ptr::without_provenance_mut(0x7273_6664 << DescriptorId::BITS);
/// Up to this length the local memory is copied, so its descriptor is of no use.
const LONGEST_COPIED: usize = 8 << 10;

/// Returns what `fi_mr_desc` gives for a region.
pub(crate) fn descriptor_of(id: DescriptorId) -> Descriptor {
    std::ptr::without_provenance_mut(MARK | id as usize)
}

#[derive(Clone, Copy)]
pub(super) enum DescriptorArg {
    One(Descriptor),
    /// This points to one for each piece of a vector.
    ForEachPiece(*mut Descriptor),
}

impl DescriptorArg {
    pub(super) const NONE: Self = Self::One(std::ptr::null_mut());

    #[inline(always)]
    pub(super) fn may_matter(self, len: usize) -> bool {
        let pointer: *mut c_void = match self {
            Self::One(descriptor) => descriptor,
            Self::ForEachPiece(descriptors) => descriptors.cast(),
        };
        len > LONGEST_COPIED && !pointer.is_null() && rsfab::api::Descriptor::is_any_open()
    }

    /// Whether it says that some of a call's `pieces` are device memory.
    ///
    /// # Safety
    /// The argument is null or valid, as `FI_MR_HMEM` demands.
    #[inline(always)]
    pub(super) unsafe fn declares_device(self, pieces: usize) -> bool {
        match self {
            Self::One(descriptor) => descriptor == DEVICE_DESCRIPTOR,
            Self::ForEachPiece(descriptors) => {
                // SAFETY: passed on from the caller.
                unsafe { items(descriptors, pieces) }.contains(&DEVICE_DESCRIPTOR)
            }
        }
    }

    /// Has a long buffer in one piece carry the descriptor, if that looks like one.
    ///
    /// # Safety
    /// No other thread unmaps what the argument points to.
    #[inline]
    pub(super) unsafe fn describe(self, buffer: &mut Buffer) {
        if !self.may_matter(buffer.whole().map_or(0, |whole| whole.len())) {
            return;
        }
        let word = match self {
            Self::One(descriptor) => descriptor.addr(),
            // SAFETY: passed on from the caller.
            Self::ForEachPiece(descriptors) => unsafe { read_if_mapped(descriptors.cast()) }.unwrap_or(0),
        };
        if let Ok(id) = DescriptorId::try_from(word ^ MARK) {
            buffer.describe(id);
        }
    }
}
