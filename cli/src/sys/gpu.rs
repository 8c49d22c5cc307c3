//! Device memory of the command's own. It is never freed, so the engine may be lent it for as long as it likes.

use anyhow::{Context, Result};
use cudarc::driver::result::{self, ctx, device, primary_ctx};
use cudarc::driver::sys::{CUcontext, CUdeviceptr};
use rsfab::api::Buffer;
use rsfab::api::host::Gpu;

pub(crate) struct DeviceMemory {
    context: CUcontext,
    start: CUdeviceptr,
    len: usize,
}

impl DeviceMemory {
    /// Having a [`Gpu`] shows that the driver is loaded and initialised.
    pub(crate) fn new(gpu: &Gpu, bytes: &[u8]) -> Result<Self> {
        // SAFETY: the context is never released, and the allocation has room for the bytes.
        let allocate = || unsafe {
            let context = primary_ctx::retain(device::get(gpu.ordinal)?)?;
            ctx::set_current(context)?;
            let start = result::malloc_sync(bytes.len())?;
            result::memcpy_htod_sync(start, bytes).map(|()| Self { context, start, len: bytes.len() })
        };
        allocate().map_err(describe).with_context(|| format!("cannot allocate on GPU {}", gpu.ordinal))
    }

    /// Lends the first `len` bytes.
    pub(crate) fn lend(&self, len: usize) -> Result<Buffer> {
        // SAFETY: the memory lasts for ever, and no Rust reference covers it.
        let mut buffer = unsafe { Buffer::lent(self.start as *mut u8, len.min(self.len)) };
        buffer.locate(rsfab::settings::allows_peer_to_peer())?;
        Ok(buffer)
    }

    pub(crate) fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        // SAFETY: the context exists, and the allocation has that many bytes.
        unsafe {
            ctx::set_current(self.context).and_then(|()| result::memcpy_dtoh_sync(&mut bytes, self.start))
        }
        .map_err(describe)?;
        Ok(bytes)
    }
}

fn describe(error: result::DriverError) -> anyhow::Error {
    anyhow::anyhow!("{:?}", error.0)
}
