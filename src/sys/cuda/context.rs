//! What rsfab keeps in each of the application's contexts: streams, events and pinned memory.
//!
//! The application may destroy a context at any time that it has no operation there, as `cudaDeviceReset` does, and all
//! of these go with it. So they are never destroyed here, and are used only on behalf of memory that is still lent.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Once};

use cudarc::driver::sys::*;

use crate::sys::locked;

use super::driver::{CudaError, Result, call, check, has_dmabuf, written};
use super::slot::SlotPool;

static CONTEXTS: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());

/// Each kind of copy has a stream of its own, so that none waits for another kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    ToHost,
    ToDevice,
    BetweenDevices,
}

#[derive(Debug)]
pub(crate) struct Context {
    handle: CUcontext,
    /// Unlike the handle, this is never reused.
    id: u64,
    streams: [CUstream; 3],
    has_dmabuf: bool,
    made_synchronous: Once,
    idle_events: Mutex<Vec<CUevent>>,
    pub(super) slots: Mutex<SlotPool>,
}

// SAFETY: the driver is thread safe, and any thread may make a context current.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// While this lasts, the thread's current context is ours to use. Dropping it gives the application its own back.
pub(super) struct Current {
    capture_mode: CUstreamCaptureMode,
    thread: PhantomData<*mut ()>,
}

impl Current {
    /// # Safety
    /// The context has not been destroyed.
    unsafe fn push(handle: CUcontext) -> Result<Self> {
        // In the default mode, waiting for an event spoils a graph that any thread of the application is capturing.
        let mut capture_mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: passed on from the caller, and the mode is writable.
        unsafe {
            call!(cuCtxPushCurrent_v2(handle))?;
            cuThreadExchangeStreamCaptureMode(&mut capture_mode);
        }
        Ok(Self { capture_mode, thread: PhantomData })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes `push` on the same thread.
        unsafe {
            cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
            cuCtxPopCurrent_v2(&mut null_mut());
        }
    }
}

/// # Safety
/// The handle has come from the driver.
unsafe fn id_of(handle: CUcontext) -> Result<u64> {
    // SAFETY: passed on from the caller, and the call writes the id.
    unsafe { written(|id| call!(cuCtxGetId(handle, id))) }
}

/// Returns a GPU's primary context, in which the runtime does all its work. We keep one reference to it.
///
/// # Safety
/// The driver is initialised.
pub(super) unsafe fn primary(ordinal: c_int) -> Result<CUcontext> {
    static RETAINED: Mutex<BTreeSet<c_int>> = Mutex::new(BTreeSet::new());
    // SAFETY: passed on from the caller, and each call writes its value.
    unsafe {
        let device = written(|device| call!(cuDeviceGet(device, ordinal)))?;
        let handle = written(|handle| call!(cuDevicePrimaryCtxRetain(handle, device)))?;
        if !locked(&RETAINED).insert(ordinal) {
            call!(cuDevicePrimaryCtxRelease_v2(device))?;
        }
        Ok(handle)
    }
}

impl Context {
    /// Finds or sets up our part of a context.
    ///
    /// # Safety
    /// The context has not been destroyed.
    pub(super) unsafe fn of(handle: CUcontext) -> Result<Arc<Self>> {
        // SAFETY: passed on from the caller.
        let id = unsafe { id_of(handle) }?;
        let mut contexts = locked(&CONTEXTS);
        if let Some(known) = contexts.iter().find(|known| known.id == id) {
            return Ok(known.clone());
        }
        contexts.retain(|known| known.handle != handle && !locked(&known.slots).has_lost_its_pins());
        // SAFETY: as above.
        let context = Arc::new(unsafe { Self::set_up(handle, id) }?);
        contexts.push(context.clone());
        Ok(context)
    }

    /// # Safety
    /// As for [`Self::of`].
    unsafe fn set_up(handle: CUcontext, id: u64) -> Result<Self> {
        // SAFETY: passed on from the caller, and each call writes its value.
        unsafe {
            let _current = Current::push(handle)?;
            // A copy within one GPU may run as a kernel, which should not queue behind the application's.
            let priority = written(|greatest| call!(cuCtxGetStreamPriorityRange(&mut 0, greatest)))?;
            // Such a stream neither waits for the default stream nor holds it up.
            let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            let stream = || written(|stream| call!(cuStreamCreateWithPriority(stream, flags, priority)));
            Ok(Self {
                handle,
                id,
                streams: [stream()?, stream()?, stream()?],
                has_dmabuf: has_dmabuf(written(|device| call!(cuCtxGetDevice(device)))?),
                made_synchronous: Once::new(),
                idle_events: Mutex::default(),
                slots: Mutex::default(),
            })
        }
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn has_dmabuf(&self) -> bool {
        self.has_dmabuf
    }

    pub(super) fn stream(&self, stream: Stream) -> CUstream {
        self.streams[stream as usize]
    }

    /// Makes the context current. It fails after a reset, which keeps the handle and destroys our streams.
    pub(super) fn enter(&self) -> Result<Current> {
        // SAFETY: the caller has memory of the context in hand, and the id shows that it is the same context.
        unsafe {
            if id_of(self.handle)? != self.id {
                return Err(CudaError::ContextGone);
            }
            Current::push(self.handle)
        }
    }

    /// Has each later `cudaMemcpy` and `cudaMemset` of the context wait for its bytes to land. Memory from a pool or a
    /// mapping has no such flag of its own.
    pub(super) fn make_synchronous(&self) {
        self.made_synchronous.call_once(|| {
            // SAFETY: the context is current, and the first call writes the flags.
            let set = self.enter().and_then(|_current| unsafe {
                let flags = written(|flags| call!(cuCtxGetFlags(flags)))?;
                call!(cuCtxSetFlags(flags | CUctx_flags::CU_CTX_SYNC_MEMOPS as u32))
            });
            if let Err(error) = set {
                log::warn!("call cudaDeviceSynchronize between cudaMemcpy and a send, because {error}");
            }
        });
    }

    /// Waits until all that has been started on a stream has finished.
    pub(crate) fn drain(&self, stream: Stream) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: the stream lasts as long as its context.
        unsafe { call!(cuStreamSynchronize(self.stream(stream))) }
    }

    /// Returns an event that happens once all that has been started on a stream has finished.
    pub(crate) fn mark(self: &Arc<Self>, stream: Stream) -> Result<Event> {
        self.mark_while(&self.enter()?, stream)
    }

    pub(super) fn mark_while(self: &Arc<Self>, _: &Current, stream: Stream) -> Result<Event> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let idle = locked(&self.idle_events).pop();
        // SAFETY: the context is current, and the call writes the event.
        let handle =
            idle.map_or_else(|| unsafe { written(|event| call!(cuEventCreate(event, flags))) }, Ok)?;
        let event = Event { context: self.clone(), handle };
        // SAFETY: both belong to the current context.
        unsafe { call!(cuEventRecord(handle, self.stream(stream))) }?;
        Ok(event)
    }
}

/// A point in a stream.
#[derive(Debug)]
pub(crate) struct Event {
    context: Arc<Context>,
    handle: CUevent,
}

// SAFETY: the driver is thread safe.
unsafe impl Send for Event {}

impl Event {
    pub(crate) fn has_happened(&self) -> Result<bool> {
        let _current = self.context.enter()?;
        // SAFETY: the event lasts as long as its context.
        match unsafe { cuEventQuery(self.handle) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        }
    }

    pub(super) fn wait(&self) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the event lasts as long as its context.
        unsafe { call!(cuEventSynchronize(self.handle)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        locked(&self.context.idle_events).push(self.handle);
    }
}
