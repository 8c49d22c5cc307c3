//! How much may stay pinned.

use std::sync::OnceLock;

use crate::sys::verbs::pinning_limit;

use super::store::Bounds;

/// With the longest chunks this is 16 GiB. Each is one of the adapter's memory regions, which a host's ranks share.
const MOST_ENTRIES: usize = 4096;
/// The cache and the descriptors each take this part of the locked-memory limit. The datagram pools take up to half of
/// it, but far less of a generous one, which leaves the rest to other libraries.
const PARTS_OF_THE_LIMIT: usize = 4;
/// Without a limit the cache takes this part of the host's memory.
const PARTS_OF_THE_HOST: usize = 8;

/// Device memory is pinned already, and the GPU says when its window for adapters is full.
pub(super) const DEVICE_BOUNDS: Bounds = Bounds { entries: MOST_ENTRIES, bytes: usize::MAX / 2 };

static SETTING: OnceLock<Option<usize>> = OnceLock::new();

/// Takes `FI_RSFAB_CACHE_LIMIT`, where `None` is `auto`. Only the first call counts.
pub(crate) fn set_cache_limit(bytes: Option<usize>) {
    _ = SETTING.set(bytes);
}

pub(super) fn cache_bounds() -> Bounds {
    let limit = pinning_limit().unwrap_or(usize::MAX);
    let bytes = SETTING.get().copied().flatten().unwrap_or_else(|| {
        let host = nix::sys::sysinfo::sysinfo().map_or(0, |host| host.ram_total() as usize);
        (limit / PARTS_OF_THE_LIMIT).min(host / PARTS_OF_THE_HOST)
    });
    Bounds { entries: MOST_ENTRIES, bytes: bytes.min(limit) }
}

/// Returns how many bytes of the regions that descriptors name may be pinned.
pub(super) fn descriptor_bytes() -> usize {
    pinning_limit().map_or(usize::MAX, |limit| limit / PARTS_OF_THE_LIMIT)
}
