//! Registrations of the application's memory.
#![allow(dead_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::buffer::Buffer;
use crate::sys::verbs::{Access, Adapter, Pin};

/// The part of a buffer that an adapter is to reach.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub buffer: &'a Buffer,
    pub offset: usize,
    /// These bytes lie within one piece of the buffer.
    pub len: usize,
    pub access: Access,
    pub scope: Scope,
}

/// What a registration serves. It is never found for another scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    /// The local buffers of messages and of RMA.
    Messages,
    /// One region, by its number from [`new_scope`].
    Region(u64),
}

/// Returns a number for [`Scope::Region`] that no other region of the process has had.
pub(crate) fn new_scope() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// Never registers. The pin covers at least what is wanted, and may cover more.
pub(crate) fn find(_adapter: &Arc<Adapter>, _wanted: Wanted<'_>) -> Option<Arc<Pin>> {
    None
}

/// As [`find`], or else registers and keeps. Memory that cannot be kept is registered for this one use if
/// `may_pin_once`, and otherwise gives `None`.
pub(crate) fn register(
    adapter: &Arc<Adapter>,
    wanted: Wanted<'_>,
    may_pin_once: bool,
) -> io::Result<Option<Arc<Pin>>> {
    let Wanted { buffer, offset, len, access, .. } = wanted;
    may_pin_once.then(|| Pin::lent(adapter, buffer, offset, len, access).map(Arc::new)).transpose()
}

/// Returns whether a registration of this buffer is likely to be kept.
pub(crate) fn may_keep(_buffer: &Buffer) -> bool {
    false
}

/// Drops every kept registration of a scope, so that a closed region is out of its peers' reach.
pub(crate) fn forget_scope(_scope: u64) {}

/// Drops every kept registration of an adapter.
pub(crate) fn forget_adapter(_adapter: &Arc<Adapter>) {}

/// Releases what has gone stale. The helper thread calls this on each tick.
pub(crate) fn collect() {}
