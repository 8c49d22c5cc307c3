//! Hints for the compiler.

/// Moves the branch that calls this off the straight path, and keeps the registers for the other.
#[cold]
#[inline]
pub(crate) fn unlikely() {}
