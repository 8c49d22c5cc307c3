//! Cutting buffers into chunks, and getting their registrations on each rail from [`memory`].

use std::io;
use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::memory::{self, Checked, Scope, Wanted};
use crate::sys::verbs::{self, Adapter, Pin};
use crate::warn_once;

use super::interface::{Access, Direction, Part, RegionScope, Registration, RemoteMemory, Usage};
use super::rails::{self, Rail};

/// Chunks end at multiples of this from the start of their buffer, so that a later use finds the same ones. Pinning
/// one takes about as long as moving it, so a longer one would hold up a first transfer.
const CHUNK_LEN: usize = 4 << 20;

/// Says why memory could not be pinned. Some never can be, such as a mapped file's.
pub(super) fn explain(error: &io::Error) {
    if matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied) {
        warn_once!(
            "process {} copies large transfers, because it cannot pin them for RDMA: {}",
            std::process::id(),
            verbs::memory_limit()
        );
    } else {
        log::info!("a transfer is copied, because its memory cannot be used for RDMA: {error}");
    }
}

/// Returns the most that the first chunk of a part needs to cover.
pub(super) fn chunk_len(part: Part<'_>) -> usize {
    CHUNK_LEN - part.offset % CHUNK_LEN
}

pub(super) fn find(rails: &[Rail], checked: &Checked, part: Part<'_>) -> Option<Registration> {
    gather(rails, checked, part, chunk_len(part), memory::find)
}

pub(super) fn register(
    rails: &[Rail],
    checked: &Checked,
    part: Part<'_>,
    most: usize,
    may_pin_once: bool,
) -> Option<Registration> {
    gather(rails, checked, part, most, |adapter, wanted| {
        memory::register(adapter, wanted, may_pin_once).inspect_err(explain).ok()?
    })
}

/// Gets a pin of up to `most` bytes for each rail that will move them. The chunk is longer if the pins are.
#[inline]
fn gather(
    rails: &[Rail],
    checked: &Checked,
    part: Part<'_>,
    most: usize,
    get: impl Fn(&Arc<Adapter>, Wanted<'_>) -> Option<Arc<Pin>>,
) -> Option<Registration> {
    let Part { buffer, offset, end, usage } = part;
    let run = buffer.place_at(offset).take(end - offset);
    let (access, scope) = rights(usage);
    let wanted = Wanted { buffer, offset, len: run.len().min(most), access, scope, checked };
    let used = rails::for_len(rails, wanted.len);
    let address = run.address() as u64;
    let mut registration = Registration {
        remote: RemoteMemory { address, remote_key: 0 },
        // The peer tells by a chunk's length how many keys it has.
        len: if used.len() < rails.len() { wanted.len } else { run.len() },
        is_on_device: buffer.is_on_device(),
        pins: ArrayVec::new(),
    };
    for (index, rail) in used.iter().enumerate() {
        let pin = get(rail.queue.adapter(), wanted)?;
        registration.len = registration.len.min(pin.size() - (address - pin.address()) as usize);
        registration.remote.remote_key |= u64::from(pin.remote_key()) << (u32::BITS as usize * index);
        registration.pins.push(pin);
    }
    Some(registration)
}

/// Returns the peer's key for one rail.
#[inline]
pub(super) fn key_on_rail(remote: RemoteMemory, index: usize) -> u32 {
    (remote.remote_key >> (u32::BITS as usize * index)) as u32
}

#[inline]
pub(super) fn pin_on_rail(registration: &Registration, index: usize) -> Arc<Pin> {
    registration.pins[index].clone().downcast().expect("a connection is given only its own registrations")
}

fn rights(usage: Usage) -> (verbs::Access, Scope) {
    match usage {
        Usage::Local(Direction::Write) => (verbs::Access::empty(), Scope::Messages),
        Usage::Local(Direction::Read) => (verbs::Access::LOCAL_WRITE, Scope::Messages),
        Usage::Send => (verbs::Access::REMOTE_READ, Scope::Messages),
        Usage::Region { scope, access } => {
            let mut granted = verbs::Access::empty();
            granted.set(verbs::Access::REMOTE_READ, access.contains(Access::READ));
            granted.set(verbs::Access::REMOTE_WRITE, access.contains(Access::WRITE));
            (granted, Scope::Region(scope))
        }
    }
}

/// The registrations that [`memory`] keeps of one region.
pub(super) struct KeptScope(u64);

impl KeptScope {
    pub(super) fn new() -> Self {
        Self(memory::new_scope())
    }
}

impl RegionScope for KeptScope {
    fn id(&self) -> u64 {
        self.0
    }
}

impl Drop for KeptScope {
    fn drop(&mut self) {
        memory::forget_scope(self.0);
    }
}
