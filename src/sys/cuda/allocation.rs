//! Asking the driver what a pointer is, and naming bytes of device memory.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::*;

use super::context::{Context, primary};
use super::driver::{self, Result, call, written};

/// Tells one allocation from every other that the process has had, at the same address too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AllocationId {
    pub start: usize,
    serial: u64,
}

impl AllocationId {
    /// Returns the id of whatever the driver has at an address now.
    pub(super) fn at(start: usize) -> Option<Self> {
        let mut serial = 0_u64;
        // SAFETY: only a loaded driver has addresses to ask about, and the attribute is such a number.
        unsafe { query(start, [(CU_POINTER_ATTRIBUTE_BUFFER_ID, (&raw mut serial).cast())]) }.ok()?;
        (serial != 0).then_some(Self { start, serial })
    }

    /// Returns false once it has been freed. This needs no context, so it is safe after that has been destroyed.
    pub(crate) fn is_live(self) -> bool {
        Self::at(self.start) == Some(self)
    }
}

/// Attributes that the driver does not have for the address come back as 0.
///
/// # Safety
/// The driver is loaded, and each place has the type of its attribute.
unsafe fn query<const N: usize>(
    address: usize,
    wanted: [(CUpointer_attribute, *mut c_void); N],
) -> Result<()> {
    let (mut names, mut places) = (wanted.map(|(name, _)| name), wanted.map(|(_, place)| place));
    // SAFETY: passed on from the caller.
    unsafe {
        call!(cuPointerGetAttributes(N as c_uint, names.as_mut_ptr(), places.as_mut_ptr(), address as u64))
    }
}

/// Memory that one call of the application has allocated on a GPU, or as managed memory.
#[derive(Clone, Debug)]
pub(crate) struct Allocation {
    pub context: Arc<Context>,
    pub id: AllocationId,
    pub len: usize,
    /// It is from `cuMemAlloc`. Only then has it an IPC handle, and the same pages until it is freed.
    pub is_shareable: bool,
}

impl Allocation {
    /// Whether the CPU would fault at an address. It can reach managed memory.
    pub(crate) fn is_out_of_reach(address: usize) -> bool {
        let (mut kind, mut is_managed): (c_uint, c_uint) = (0, 0);
        let wanted = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut kind).cast()),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut is_managed).cast()),
        ];
        // SAFETY: the driver has been loaded by then, and the places have those types.
        driver::load().and_then(|()| unsafe { query(address, wanted) }).is_ok()
            && kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint
            && is_managed == 0
    }

    /// Returns the allocation that holds an address, or `None` for host memory, pinned or not.
    pub(crate) fn holding(address: usize) -> Result<Option<Self>> {
        driver::load()?;
        let mut handle: CUcontext = null_mut();
        let [mut kind, mut is_shareable, mut is_synchronous]: [c_uint; 3] = [0; 3];
        let (mut ordinal, mut serial, mut start, mut len): (c_int, u64, u64, usize) = (0, 0, 0, 0);
        let wanted = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut kind).cast()),
            (CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut handle).cast()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut ordinal).cast()),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, (&raw mut serial).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut start).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut len).cast()),
            (CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, (&raw mut is_shareable).cast()),
            (CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, (&raw mut is_synchronous).cast()),
        ];
        // A driver that the application has not initialised refuses the question, and has given out no memory.
        // SAFETY: the driver is loaded, and the places have those types.
        if unsafe { query(address, wanted) }.is_err() || kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint
        {
            return Ok(None);
        }
        // SAFETY: the context has memory, so it exists. Memory from a pool or a mapping belongs to no context.
        let context = unsafe { Context::of(if handle.is_null() { primary(ordinal)? } else { handle }) }?;
        let is_shareable = is_shareable != 0;
        if handle.is_null() {
            context.make_synchronous();
        } else if is_synchronous == 0 {
            make_synchronous(&context, address);
        }
        // A reserved range may start with a gap, so the id of such memory goes by the address that was asked about.
        let start = if is_shareable { start as usize } else { address };
        Ok(Some(Self { context, id: AllocationId { start, serial }, len, is_shareable }))
    }

    /// Returns where some bytes start within the allocation, if it is shareable and holds them all.
    pub(crate) fn shareable_offset(&self, bytes: Range<usize>) -> Option<usize> {
        let offset = bytes.start.checked_sub(self.id.start)?;
        (self.is_shareable && bytes.len() <= self.len.checked_sub(offset)?).then_some(offset)
    }

    /// Returns a dma-buf of some whole pages of the allocation, through which an adapter can reach them.
    pub(crate) fn dmabuf(&self, pages: Range<usize>) -> Result<OwnedFd> {
        let _current = self.context.enter()?;
        let kind = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        let (start, len) = (pages.start as u64, pages.len());
        // SAFETY: the driver checks the range, and writes a descriptor that nothing else owns.
        unsafe {
            written(|fd: *mut c_int| call!(cuMemGetHandleForAddressRange(fd.cast(), start, len, kind, 0)))
                .map(|fd| OwnedFd::from_raw_fd(fd))
        }
    }
}

/// `cudaMemcpy` and `cudaMemset` may return before their bytes have landed. Programs count on the default stream to hide
/// that, which neither our streams nor an adapter follow. This waits for such calls, and has later ones wait themselves.
#[cold]
fn make_synchronous(context: &Context, address: usize) {
    let yes: c_uint = 1;
    let set = context.enter().and_then(|_current| {
        // SAFETY: the attribute is such a number.
        unsafe {
            call!(cuPointerSetAttribute(
                (&raw const yes).cast(),
                CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                address as u64
            ))
        }
    });
    if set.is_err() {
        context.make_synchronous();
    }
}

/// Lent bytes of device memory, which only the driver or an adapter can copy.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSpan<'a> {
    pub(crate) allocation: &'a Allocation,
    pub(super) start: usize,
    pub(super) len: usize,
}

impl<'a> DeviceSpan<'a> {
    /// # Safety
    /// The bytes are lent as [`Buffer::lent`](crate::sys::buffer::Buffer::lent) says, and start in the allocation.
    pub(crate) unsafe fn new(allocation: &'a Allocation, start: usize, len: usize) -> Self {
        Self { allocation, start, len }
    }

    pub(crate) fn addresses(self) -> Range<usize> {
        self.start..self.start.saturating_add(self.len)
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn take(self, count: usize) -> Self {
        Self { len: self.len.min(count), ..self }
    }

    pub(crate) fn skip(self, count: usize) -> Self {
        let count = self.len.min(count);
        Self { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }
}
