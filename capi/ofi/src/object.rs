//! Ties each libfabric handle to one Rust type. A handle is an `Arc`: whatever depends on an object holds a clone, and
//! closing it is refused until those are gone.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use crate::abi::*;
use crate::endpoint::extension::open_ops;
use crate::status::*;

/// The Rust side of one class of libfabric object, such as `fid_cq`.
///
/// To add a class, implement this for its state, and have its open call fill in [`new_fid`] and call [`publish`].
/// `fi_close`, `fi_bind` and `fi_control` then arrive at the methods here. The class's own calls get at the state with
/// [`body`], or with [`clone_handle`] if they keep it.
pub(crate) trait FidClass: Sized + Send + Sync + 'static {
    /// This is the structure that the application sees, which starts with a `fid`.
    type Fid;
    const CLASS: u32;
    /// The same Rust type also stands for these `FI_CLASS_*` values.
    const OTHER_CLASSES: &[u32] = &[];
    const OPS: fi_ops = table!(fi_ops {
        close: close::<Self>, bind: bind::<Self>, control: control::<Self>, ops_open: open_ops
    } up to ops_open);

    /// Returns false in a forked child, if the object has peers that the child must not reach.
    fn is_in_own_process(&self) -> bool;

    /// Releases what the engine holds for the object. It is called once nothing else depends on the object.
    fn close(&self) -> Status {
        Ok(())
    }

    fn bind(&self, _other: AnyHandle, _flags: u64) -> Status {
        Err(UNSUPPORTED)
    }

    /// # Safety
    /// `argument` is what `command` takes.
    unsafe fn control(&self, _command: u32, _argument: *mut c_void) -> Status {
        Err(UNSUPPORTED)
    }
}

/// What a handle points to: libfabric's public structure, and after it the state that only Rust sees.
#[repr(C)]
pub(crate) struct Object<T: FidClass> {
    /// This is in a cell because the application and libfabric's core may write it.
    fid: UnsafeCell<T::Fid>,
    body: T,
}

// SAFETY: Rust does not touch `fid` once it is shared.
unsafe impl<T: FidClass> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T: FidClass> Sync for Object<T> {}

/// A reference that keeps an object open: `fi_close` returns `FI_EBUSY` while one exists.
pub(crate) type Handle<T> = Arc<Object<T>>;

impl<T: FidClass> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.body
    }
}

/// Returns the `fid` that a new object's public structure starts with.
pub(crate) fn new_fid<T: FidClass>(context: *mut c_void) -> fid {
    fid { fclass: T::CLASS as usize, context, ops: table_pointer(const { &T::OPS }) }
}

/// Hands a new object to the application.
///
/// # Safety
/// `out` is writable.
pub(crate) unsafe fn publish<T: FidClass>(body: T, fid: T::Fid, out: *mut *mut T::Fid) -> Status {
    let object = Arc::into_raw(Arc::new(Object { fid: fid.into(), body }));
    // SAFETY: passed on from the caller.
    unsafe { out.write(object.cast_mut().cast()) };
    Ok(())
}

/// Borrows the state behind one of the application's handles, without checking its class.
///
/// # Safety
/// `fid` is an open object of this class, for `'a`.
#[inline(always)]
pub(crate) unsafe fn body<'a, T: FidClass>(fid: *mut T::Fid) -> &'a T {
    // SAFETY: passed on from the caller.
    unsafe { &(*fid.cast::<Object<T>>()).body }
}

/// Takes a reference of our own to the object behind one of the application's handles.
///
/// # Safety
/// `fid` is an open object of this class.
pub(crate) unsafe fn clone_handle<T: FidClass>(fid: *mut T::Fid) -> Handle<T> {
    // SAFETY: the pointer came from `publish`, and the application's count is left as it is.
    Arc::clone(&ManuallyDrop::new(unsafe { Arc::from_raw(fid.cast::<Object<T>>()) }))
}

/// Returns the application's handle for an object's state. It is the inverse of [`body`].
///
/// # Safety
/// `body` is that of an open object.
pub(crate) unsafe fn fid_of<T: FidClass>(body: &T) -> *mut T::Fid {
    // The handle has been given to C, so its address can be made a pointer again.
    std::ptr::with_exposed_provenance_mut(
        std::ptr::from_ref(body).addr() - std::mem::offset_of!(Object<T>, body),
    )
}

/// Takes back an object that the application has not seen.
///
/// # Safety
/// `fid` came from [`publish`], and is not used again.
pub(crate) unsafe fn unpublish<T: FidClass>(fid: *mut T::Fid) {
    // SAFETY: passed on from the caller.
    drop(unsafe { Arc::from_raw(fid.cast::<Object<T>>()) });
}

/// An open object of a class yet to be checked, perhaps another provider's.
#[derive(Clone, Copy)]
pub(crate) struct AnyHandle(*mut fid);

impl AnyHandle {
    /// # Safety
    /// `fid` is null or an open object, for as long as this is used.
    pub(crate) unsafe fn new(fid: *mut fid) -> Self {
        Self(fid)
    }

    /// Returns the object if it is rsfab's and of the class `T`.
    pub(crate) fn get<T: FidClass>(self) -> Option<Handle<T>> {
        // SAFETY: an open object starts with a `fid`, whose table is one of `fi_ops`.
        let fid = unsafe { self.0.as_ref() }?;
        // SAFETY: as above.
        let ops = unsafe { fid.ops.as_ref() }?;
        let is_ours = ops.ops_open.map(|open| open as usize) == T::OPS.ops_open.map(|open| open as usize);
        let is_of_class =
            T::OTHER_CLASSES.iter().chain([&T::CLASS]).any(|&class| class as usize == fid.fclass);
        // SAFETY: it is this provider's, and of this class.
        (is_ours && is_of_class).then(|| unsafe { clone_handle(self.0.cast()) })
    }
}

unsafe extern "C" fn close<T: FidClass>(fid: *mut fid) -> c_int {
    guard(|| {
        // SAFETY: this table belongs to objects of this class.
        let object = ManuallyDrop::new(unsafe { Arc::from_raw(fid.cast::<Object<T>>()) });
        // A forked child's exit handlers may close what it inherited, which must not reach the parent's peers.
        if !object.is_in_own_process() {
            return Ok(());
        }
        if Arc::strong_count(&object) > 1 {
            return Err(Errno(FI_EBUSY));
        }
        object.close()?;
        drop(ManuallyDrop::into_inner(object));
        Ok(())
    })
}

unsafe extern "C" fn bind<T: FidClass>(fid: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: this table belongs to objects of this class, and `other` is open.
    guard(|| unsafe { body::<T>(fid.cast()).bind(AnyHandle::new(other), flags) })
}

unsafe extern "C" fn control<T: FidClass>(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: this table belongs to objects of this class, and the caller matches the argument to the command.
    guard(|| unsafe { body::<T>(fid.cast()).control(command as u32, argument) })
}
