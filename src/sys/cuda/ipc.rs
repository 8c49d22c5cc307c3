//! Reaching the device memory of another process on the same host.

use std::sync::Arc;

use cudarc::driver::sys::*;

use super::allocation::{Allocation, AllocationId, DeviceSpan};
use super::context::{Context, Stream};
use super::driver::{CudaError, Result, call, written};

/// Any process of the same user that has this can read and write the whole allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IpcHandle(pub [u8; CU_IPC_HANDLE_SIZE as usize]);

impl Allocation {
    pub(crate) fn ipc_handle(&self) -> Result<IpcHandle> {
        let _current = self.context.enter()?;
        // SAFETY: the driver checks the address, and writes the handle.
        let handle = unsafe { written(|handle| call!(cuIpcGetMemHandle(handle, self.id.start as u64))) }?;
        Ok(IpcHandle(handle.reserved.map(|byte| byte as u8)))
    }
}

/// A peer's allocation, as one of our contexts sees it. It keeps the memory from being given back to the GPU.
#[derive(Debug)]
pub(crate) struct Mapping {
    context: Arc<Context>,
    id: AllocationId,
    len: usize,
    /// The driver does not open a process's own handles, and has no need to.
    is_own_memory: bool,
}

impl Mapping {
    pub(crate) fn open(context: &Arc<Context>, handle: IpcHandle) -> Result<Self> {
        let _current = context.enter()?;
        let handle = CUipcMemHandle { reserved: handle.0.map(|byte| byte as _) };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle, and writes the address.
        let start = unsafe { written(|start| call!(cuIpcOpenMemHandle_v2(start, handle, flags))) }?;
        let mut base = 0;
        // SAFETY: the call writes both.
        let size = unsafe { written(|size| call!(cuMemGetAddressRange_v2(&mut base, size, start))) };
        let found =
            size.and_then(|size| Ok((size, AllocationId::at(start as usize).ok_or(CudaError::Freed)?)));
        // SAFETY: it has just been opened.
        let (size, id) = found.inspect_err(|_| _ = unsafe { cuIpcCloseMemHandle(start) })?;
        let len = size - (start - base) as usize;
        Ok(Self { context: context.clone(), id, len, is_own_memory: false })
    }

    /// For a peer in this process.
    pub(crate) fn of_own(context: &Arc<Context>, own: &Allocation) -> Self {
        Self { context: context.clone(), id: own.id, len: own.len, is_own_memory: true }
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Whether the allocation holds `len` bytes at `offset`.
    pub(crate) fn holds(&self, offset: usize, len: usize) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len)
    }

    /// Starts to fill `local` with the bytes at `offset`. Both must stay until the copy has finished.
    pub(crate) fn start_read(&self, offset: usize, local: DeviceSpan<'_>) -> Result<()> {
        self.start_copy(local.start, self.address_of(offset, local.len), local.len)
    }

    /// The same the other way.
    pub(crate) fn start_write(&self, offset: usize, local: DeviceSpan<'_>) -> Result<()> {
        self.start_copy(self.address_of(offset, local.len), local.start, local.len)
    }

    fn address_of(&self, offset: usize, len: usize) -> usize {
        assert!(self.holds(offset, len));
        self.id.start + offset
    }

    fn start_copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        let _current = self.context.enter()?;
        let stream = self.context.stream(Stream::BetweenDevices);
        // SAFETY: both are device memory, which no Rust reference covers.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to as u64, from as u64, len, stream)) }
    }

    /// Waits for the copies that have been started, unless their context has been destroyed and they with it.
    pub(crate) fn drain(&self) {
        if self.id.is_live() {
            _ = self.context.drain(Stream::BetweenDevices);
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A context that is destroyed takes its mappings with it.
        if !self.is_own_memory
            && self.id.is_live()
            && let Ok(_current) = self.context.enter()
        {
            // SAFETY: the mapping is ours, and is still there.
            unsafe { cuIpcCloseMemHandle(self.id.start as u64) };
        }
    }
}
