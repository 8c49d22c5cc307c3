//! Safe wrappers over the CUDA driver, which is loaded only when it is first needed.
//!
//! Nothing here initialises the driver on a host with a GPU: the application has done so by the time that it has device
//! memory. Every copy runs on streams of our own, in the context that owns the memory or else its GPU's primary one.

mod allocation;
mod context;
mod driver;
mod ipc;
mod slot;

pub(crate) use allocation::{Allocation, AllocationId, DeviceSpan};
pub(crate) use context::{Context, Event, Stream};
pub use driver::{CudaError, Gpu, check_for_gpu, gpus, is_loaded};
pub(crate) use ipc::{IpcHandle, Mapping};
pub(crate) use slot::Slot;
