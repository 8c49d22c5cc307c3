//! Why a call was refused ([`Error`]), and why an accepted operation failed ([`Failure`]).

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, io};

pub type Result<T> = std::result::Result<T, Error>;

/// Why a call was refused. The call has then started nothing.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no room for now; poll and try again")]
    Again,
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    BadState(&'static str),
    #[error("the endpoint is not connected")]
    NotConnected,
    #[error("{0}")]
    Unsupported(String),
    #[error("memory key {0:#x} is already in use")]
    KeyInUse(u64),
    #[error("cannot {action}: {source}")]
    System { action: Cow<'static, str>, source: io::Error },
}

/// Turns the error of a system call into an [`Error`] that says what the call was for.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T> {
        self.map_err(|source| Error::System { action: action.into(), source: source.into() })
    }
}

/// The kind of a [`Failure`], which each face turns into its own error code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Truncated,
    Canceled,
    NoMessage,
    UnknownKey,
    AccessDenied,
    Unreachable,
    /// Nothing listens at the address, or what does will not connect.
    Refused,
    PeerDied,
    PeerClosed,
    PeerSilent,
    Corrupt,
    UnknownSender,
    /// The members of a group made different calls.
    Mismatch,
    /// Device memory could not be copied.
    Device,
}

/// Why an operation that was accepted has failed. It is reported in the operation's completion.
#[derive(Clone, Debug)]
pub struct Failure {
    pub fault: Fault,
    /// This names the peer, if there is one, and the cause.
    pub text: Cow<'static, str>,
}

impl Failure {
    pub(crate) fn cancelled() -> Self {
        Self::new(Fault::Canceled, "cancelled")
    }

    pub fn new(fault: Fault, text: impl Into<Cow<'static, str>>) -> Self {
        Self { fault, text: text.into() }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Runs `body`, and returns `on_panic` if it panics. Every C entry point that does more than return a constant goes
/// through this. A panic has printed its message already, and has poisoned any lock that it held.
#[inline(always)]
pub fn catch_panic<T>(on_panic: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(on_panic)
}
