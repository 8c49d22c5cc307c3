//! Why a call was refused ([`Error`]), and why an accepted operation failed ([`Failure`]).

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, io};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no room for now; poll and try again")]
    Again,
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    BadState(&'static str),
    #[error("memory key {0:#x} is already in use")]
    KeyInUse(u64),
    #[error("cannot {action}: {source}")]
    System { action: Cow<'static, str>, source: io::Error },
}

/// Says what a system call was for.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T> {
        self.map_err(|source| Error::System { action: action.into(), source: source.into() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Truncated,
    Canceled,
    NoMessage,
    UnknownKey,
    AccessDenied,
    Unreachable,
    PeerDied,
    PeerClosed,
    PeerSilent,
    Corrupt,
    UnknownSender,
    /// The members of a group made different calls.
    Mismatch,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub fault: Fault,
    /// Names the peer, if there is one, and the cause.
    pub text: Cow<'static, str>,
}

impl Failure {
    pub fn new(fault: Fault, text: impl Into<Cow<'static, str>>) -> Self {
        Self { fault, text: text.into() }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The body of every C entry point that does more than return a constant. A panic has printed its message already, and
/// has poisoned any lock that it held.
#[inline(always)]
pub fn catch_panic<T>(on_panic: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(on_panic)
}
