//! Return codes, and the guards that catch a panic before it reaches C.
//!
//! An entry point runs its body in the guard for its return type. The body returns a [`Status`], and the guard negates
//! the code as libfabric expects.

use std::ffi::c_int;
use std::fmt::Display;

pub(crate) use rsfab::error::catch_panic;
use rsfab::error::{Error, Fault};

use crate::abi::*;

/// A positive `FI_E*` code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) type Status<T = ()> = Result<T, Errno>;

pub(crate) const AGAIN: Errno = Errno(FI_EAGAIN);
pub(crate) const BAD_FLAGS: Errno = Errno(FI_EBADFLAGS as c_int);
pub(crate) const BAD_STATE: Errno = Errno(FI_EOPBADSTATE as c_int);
pub(crate) const FAILURE_AVAILABLE: Errno = Errno(FI_EAVAIL as c_int);
pub(crate) const INVALID: Errno = Errno(FI_EINVAL);
pub(crate) const TOO_SMALL: Errno = Errno(FI_ETOOSMALL as c_int);
pub(crate) const UNSUPPORTED: Errno = Errno(FI_ENOSYS);

impl Errno {
    /// Prints the cause, because the code alone is all that most callers show.
    #[cold]
    pub(crate) fn because(self, cause: impl Display) -> Self {
        log::warn!("{cause}");
        self
    }
}

impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Self {
        match &error {
            Error::Again => AGAIN,
            Error::NotConnected => Self(FI_ENOTCONN).because(error),
            Error::KeyInUse(_) => Self(FI_ENOKEY as c_int),
            Error::Invalid(_) => INVALID.because(error),
            Error::Unsupported(_) => Self(FI_EOPNOTSUPP).because(error),
            Error::BadState(_) => BAD_STATE.because(error),
            Error::System { source, .. } => Self(source.raw_os_error().unwrap_or(FI_EIO)).because(error),
        }
    }
}

impl From<Fault> for Errno {
    fn from(fault: Fault) -> Self {
        Self(match fault {
            Fault::Truncated => FI_ETRUNC as c_int,
            Fault::Canceled => FI_ECANCELED,
            Fault::NoMessage => FI_ENOMSG,
            Fault::UnknownKey => FI_ENOKEY as c_int,
            Fault::AccessDenied => FI_EACCES,
            Fault::Unreachable | Fault::Refused => FI_EHOSTUNREACH,
            Fault::PeerDied => FI_ECONNRESET,
            Fault::PeerClosed => FI_ESHUTDOWN,
            Fault::PeerSilent => FI_ETIMEDOUT,
            Fault::Corrupt | Fault::Device => FI_EIO,
            Fault::UnknownSender => FI_EADDRNOTAVAIL,
            Fault::Mismatch => FI_EINVAL,
        })
    }
}

/// Runs the body of an entry point that returns a count.
#[inline(always)]
pub(crate) fn guard_count(body: impl FnOnce() -> Status<usize>) -> isize {
    catch_panic(
        -(FI_EOTHER as isize),
        #[inline(always)]
        move || match body() {
            Ok(count) => count as isize,
            Err(Errno(code)) => -(code as isize),
        },
    )
}

/// Runs the body of an entry point that returns an `ssize_t` of 0 on success.
#[inline(always)]
pub(crate) fn guard_transfer(body: impl FnOnce() -> Status) -> isize {
    guard_count(
        #[inline(always)]
        move || body().map(|()| 0),
    )
}

/// Runs the body of an entry point that returns an `int` of 0 on success.
pub(crate) fn guard(body: impl FnOnce() -> Status) -> c_int {
    guard_transfer(body) as c_int
}

/// Borrows the argument called `name`, or fails with a message if it is null.
///
/// # Safety
/// `pointer` is null, or valid for `'a`.
#[inline(always)]
pub(crate) unsafe fn required<'a, T>(pointer: *const T, name: &str) -> Status<&'a T> {
    // SAFETY: passed on from the caller.
    unsafe { pointer.as_ref() }.ok_or_else(|| INVALID.because(format_args!("the argument {name} is NULL")))
}

/// Defines table entries that return `FI_ENOSYS`, one for each number of arguments.
macro_rules! unsupported {
    ($($name:ident($($argument:ident),*) -> $result:ty;)*) => {$(
        pub(crate) extern "C" fn $name<$($argument),*>($(_: $argument),*) -> $result {
            -UNSUPPORTED.0 as $result
        }
    )*};
}

unsupported! {
    unsupported1(A) -> c_int;
    unsupported2(A, B) -> c_int;
    unsupported3(A, B, C) -> c_int;
    unsupported4(A, B, C, D) -> c_int;
    unsupported5(A, B, C, D, E) -> c_int;
    unsupported_transfer1(A) -> isize;
    unsupported_transfer2(A, B) -> isize;
}
