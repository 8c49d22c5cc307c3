//! Loading the driver, its errors, and the GPUs that it lists.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::LazyLock;

use cudarc::driver::sys::*;

/// CUDA 12.1 brought `cuCtxSetFlags`, the newest call that is made here.
const OLDEST_VERSION: c_int = 12_010;
const LIBRARY_NAME: &[u8] = b"/libcuda.so";
/// The kernel's part of the driver makes this once it has found a GPU.
const CONTROL_DEVICE: &str = "/dev/nvidiactl";

pub(super) type Result<T> = std::result::Result<T, CudaError>;

/// Why the driver cannot do something.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CudaError {
    #[error("the CUDA driver, libcuda.so.1, cannot be loaded")]
    NoDriver,
    #[error("the CUDA driver is for CUDA {}.{}, and rsfab needs 12.1 or newer", .0 / 1000, .0 % 1000 / 10)]
    OldDriver(c_int),
    #[error("{call} failed with {name}")]
    Call { call: &'static str, name: String },
    #[error("its CUDA context has been destroyed")]
    ContextGone,
    #[error("it has been freed")]
    Freed,
    #[error("no memory to stage it in")]
    NoMemory,
}

/// Makes a call of the driver's, and turns its status into a `Result` that names it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::sys::cuda::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(super) use call;

#[inline]
pub(super) fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(call, status)) }
}

#[cold]
fn failure(call: &'static str, status: CUresult) -> CudaError {
    CudaError::Call { call: call.trim_end_matches("_v2"), name: format!("{status:?}") }
}

/// Returns the value that `fill` writes.
///
/// # Safety
/// It writes one whenever it succeeds.
pub(super) unsafe fn written<T>(fill: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: passed on from the caller.
    fill(value.as_mut_ptr()).map(|()| unsafe { value.assume_init() })
}

/// Loads the driver for good, without initialising it. No other call may come before this has succeeded.
pub(super) fn load() -> Result<()> {
    // SAFETY: the library's constructors are safe to run, and asking its version needs no initialisation.
    static OUTCOME: LazyLock<Result<()>> = LazyLock::new(|| unsafe {
        if !is_culib_present() {
            return Err(CudaError::NoDriver);
        }
        match written(|version| call!(cuDriverGetVersion(version)))? {
            version @ ..OLDEST_VERSION => Err(CudaError::OldDriver(version)),
            _ => Ok(()),
        }
    });
    OUTCOME.clone()
}

/// Returns whether something in this process has loaded the driver. It opens no file.
pub fn is_loaded() -> bool {
    unsafe extern "C" fn is_driver(library: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the C library passes a valid entry, whose name is a string.
        let path = unsafe { CStr::from_ptr((*library).dlpi_name) }.to_bytes();
        path.windows(LIBRARY_NAME.len()).any(|part| part == LIBRARY_NAME).into()
    }
    // SAFETY: the callback only reads its entry.
    unsafe { libc::dl_iterate_phdr(Some(is_driver), std::ptr::null_mut()) != 0 }
}

/// Loads the driver, and fails unless it has a GPU.
///
/// `cuInit` would fix `CUDA_VISIBLE_DEVICES`, which many programs set only once they know their rank. So it is asked only
/// where the usual sign of a GPU is missing.
pub fn check_for_gpu() -> Result<()> {
    static OUTCOME: LazyLock<Result<()>> = LazyLock::new(|| {
        load()?;
        // SAFETY: the driver is loaded.
        if Path::new(CONTROL_DEVICE).exists() { Ok(()) } else { unsafe { call!(cuInit(0)) } }
    });
    OUTCOME.clone()
}

/// What the driver says of one GPU.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub ordinal: i32,
    pub name: String,
    pub pci_address: String,
    pub memory_bytes: usize,
    /// An RDMA adapter can be given its memory.
    pub has_dmabuf: bool,
}

/// Initialises the driver, and lists the GPUs that this process may use.
pub fn gpus() -> Result<Vec<Gpu>> {
    load()?;
    // SAFETY: the driver is loaded, and the call writes the count.
    let count = unsafe { call!(cuInit(0)).and_then(|()| written(|count| call!(cuDeviceGetCount(count)))) }?;
    (0..count).map(describe).collect()
}

fn describe(ordinal: c_int) -> Result<Gpu> {
    let text = |fill: &dyn Fn(*mut c_char, c_int) -> Result<()>| {
        let mut bytes = [0_u8; 256];
        fill(bytes.as_mut_ptr().cast(), bytes.len() as c_int)?;
        Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned())
    };
    // SAFETY: the driver is initialised, each call writes its value, and each text has the stated room.
    unsafe {
        let device = written(|device| call!(cuDeviceGet(device, ordinal)))?;
        Ok(Gpu {
            ordinal,
            name: text(&|start, room| call!(cuDeviceGetName(start, room, device)))?,
            pci_address: text(&|start, room| call!(cuDeviceGetPCIBusId(start, room, device)))?,
            memory_bytes: written(|bytes| call!(cuDeviceTotalMem_v2(bytes, device)))?,
            has_dmabuf: has_dmabuf(device),
        })
    }
}

/// The driver must be initialised.
pub(super) fn has_dmabuf(device: CUdevice) -> bool {
    let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;
    // SAFETY: the call writes the value.
    unsafe { written(|value| call!(cuDeviceGetAttribute(value, attribute, device))) }
        .is_ok_and(|value| value != 0)
}
