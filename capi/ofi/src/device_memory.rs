//! `FI_HMEM`: whether it is offered, and how a domain learns which buffers are on a GPU.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rsfab::api::host::{check_for_gpu, is_cuda_loaded};
use rsfab::api::{Buffer, CudaError, MAX_PAYLOAD};
use rsfab::error::Error;
use rsfab::settings::{CudaUse, Settings};

use crate::abi::*;
use crate::status::*;

/// Asking the driver about a pointer takes as long as a short send, so an undeclared one is caught only above this.
const LONGEST_UNCHECKED: usize = MAX_PAYLOAD;

/// Fails with the reason if `FI_HMEM` cannot be had. This is what loads the driver.
pub(crate) fn check_offer(settings: &Settings) -> Result<(), String> {
    if settings.cuda == CudaUse::Off {
        return Err("that is offered only with FI_RSFAB_CUDA=1".to_owned());
    }
    check_for_gpu().map_err(|error| error.to_string())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Policy {
    /// The process had no CUDA driver when the domain was opened, and has not asked for one.
    Absent,
    /// It has one, but has not asked for device memory to be carried.
    Unasked,
    /// Under `FI_MR_HMEM`, a device buffer comes with the descriptor of its region.
    Declared,
    /// The driver is asked about every buffer.
    Detected,
}

/// What one domain does about device memory.
pub(crate) struct DeviceMemory {
    policy: Policy,
    /// Without this, device memory is always staged.
    pub(crate) allows_direct: bool,
    may_call_driver: AtomicBool,
}

impl DeviceMemory {
    pub(crate) fn new(settings: &Settings, caps: u64, mr_mode: i32) -> Status<Self> {
        let is_asked = caps & FI_HMEM != 0;
        if is_asked {
            check_offer(settings)
                .map_err(|reason| UNSUPPORTED.because(format_args!("no FI_HMEM: {reason}")))?;
        }
        let policy = match settings.cuda {
            // The same job script may also run on hosts without a GPU.
            CudaUse::Always if check_offer(settings).is_ok() => Policy::Detected,
            _ if is_asked && mr_mode & FI_MR_HMEM != 0 => Policy::Declared,
            _ if is_asked => Policy::Detected,
            _ if is_cuda_loaded() => Policy::Unasked,
            _ => Policy::Absent,
        };
        Ok(Self {
            policy,
            allows_direct: rsfab::settings::allows_peer_to_peer(),
            may_call_driver: true.into(),
        })
    }

    /// Whether the entry points need not think of device memory at all.
    #[inline(always)]
    pub(crate) fn is_absent(&self) -> bool {
        self.policy == Policy::Absent
    }

    #[inline(always)]
    pub(crate) fn is_carried(&self) -> bool {
        matches!(self.policy, Policy::Declared | Policy::Detected)
    }

    /// Whether the driver must be asked where a buffer is. `is_declared` reads the call's descriptors.
    #[inline(always)]
    fn must_locate(&self, is_declared: impl FnOnce() -> bool) -> bool {
        self.policy == Policy::Detected || self.policy == Policy::Declared && is_declared()
    }

    /// Whether a fast path may take a buffer for host memory.
    #[inline(always)]
    pub(crate) fn allows_fast_path(&self, len: usize, is_declared: impl FnOnce() -> bool) -> bool {
        len <= LONGEST_UNCHECKED && !self.must_locate(is_declared)
    }

    /// Has the buffer of a send, receive, read or write know where it is, or else says why it cannot be used.
    #[inline(always)]
    pub(crate) fn locate(&self, buffer: &mut Buffer, is_declared: impl FnOnce() -> bool) -> Status {
        if self.is_absent() {
            Ok(())
        } else if self.must_locate(is_declared) {
            buffer.locate(self.allows_direct).map_err(unusable)
        } else if buffer.len() > LONGEST_UNCHECKED {
            self.refuse_undeclared(buffer)
        } else {
            Ok(())
        }
    }

    /// Fails if regions of that `iface` cannot be had. It says why only once, since Open MPI retries for ever.
    pub(crate) fn check_iface(&self, iface: fi_hmem_iface) -> Status {
        match iface {
            FI_HMEM_SYSTEM => return Ok(()),
            FI_HMEM_CUDA if self.is_carried() => return Ok(()),
            FI_HMEM_CUDA => rsfab::warn_once!(
                "a region with iface FI_HMEM_CUDA is device memory, which needs a domain with FI_HMEM; \
                 set FI_RSFAB_CUDA=1 if the program asks for that, and otherwise FI_RSFAB_CUDA=always"
            ),
            _ => rsfab::warn_once!(
                "a region with iface {iface} is device memory of another kind than CUDA's, which rsfab cannot reach; \
                 copy the data to host memory"
            ),
        }
        Err(UNSUPPORTED)
    }

    /// As [`Self::locate`] for a region, which `iface` declares.
    pub(crate) fn locate_region(&self, memory: &mut Buffer, iface: fi_hmem_iface) -> Status {
        if self.must_locate(|| iface == FI_HMEM_CUDA) {
            memory.locate(self.allows_direct).map_err(unusable)
        } else {
            self.refuse_undeclared(memory)
        }
    }

    fn address_out_of_reach(&self, buffer: &Buffer) -> Option<usize> {
        (!self.is_absent() && self.may_call_driver.load(Relaxed)).then(|| buffer.address_out_of_reach())?
    }

    #[inline(never)]
    fn refuse_undeclared(&self, buffer: &Buffer) -> Status {
        let Some(address) = self.address_out_of_reach(buffer) else { return Ok(()) };
        let remedy = match self.policy {
            Policy::Declared => "register it with iface FI_HMEM_CUDA and pass that descriptor",
            _ => "ask for FI_HMEM under FI_RSFAB_CUDA=1",
        };
        Err(INVALID.because(format_args!(
            "the buffer at {address:#x} is CUDA device memory that was not declared; {remedy}, or set FI_RSFAB_CUDA=always"
        )))
    }

    /// Fails if a buffer of an operation that only the CPU can do is out of its reach.
    pub(crate) fn refuse_for(&self, operation: &str, buffer: &Buffer) -> Result<(), Error> {
        let Some(address) = self.address_out_of_reach(buffer) else { return Ok(()) };
        Err(Error::Unsupported(format!(
            "the buffer at {address:#x} is CUDA device memory, on which rsfab offers no {operation}; use host memory"
        )))
    }

    /// Takes `FI_OPT_CUDA_API_PERMITTED`.
    pub(crate) fn permit_driver_calls(&self, is_permitted: bool) -> Status {
        match self.policy {
            Policy::Absent => Err(INVALID),
            _ if is_permitted => Ok(()),
            // A caller tries this to learn what it can have, so it is no cause for a warning.
            Policy::Declared | Policy::Detected => Err(Errno(FI_EOPNOTSUPP)),
            Policy::Unasked => {
                self.may_call_driver.store(false, Relaxed);
                Ok(())
            }
        }
    }
}

pub(crate) fn unusable(error: CudaError) -> Errno {
    Errno(FI_EIO).because(format_args!("cannot use device memory: {error}"))
}
