//! What differs between the supported versions of UCX. `tests/ucx/layouts.rs` holds it to their headers.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::RangeInclusive;

use super::api::{Rkey, Status};

/// A release of UCX 1, by its minor number. Nearly every one changes the private interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub c_uint);

/// The first version that has each change.
pub(crate) mod since {
    use super::Version;

    /// A memory domain fills in `uct_md_attr_v2_t`, and takes a registration's flags in a structure.
    pub(crate) const MD_V2: Version = Version(14);
    pub(crate) const CONFIG_FLAGS: Version = Version(15);
    pub(crate) const INVALIDATE_RMA: Version = Version(15);
    /// The component compares keys, and the worker's queue of callbacks is shorter.
    pub(crate) const RKEY_COMPARE: Version = Version(16);
    pub(crate) const MKEY_PACK_RANGE: Version = Version(16);
    pub(crate) const REG_ALIGNMENT: Version = Version(16);
    /// By default, UCP chooses protocols by the estimate for each operation.
    pub(crate) const PROTOCOLS_V2: Version = Version(16);
    pub(crate) const INTER_NODE: Version = Version(18);
    pub(crate) const PATH_BANDWIDTH: Version = Version(19);
    pub(crate) const RKEY_UNPACK_PARAMS: Version = Version(19);
    pub(crate) const REQUIRED_MEM_FLAGS: Version = Version(22);
}

/// A slot of `uct_iface_internal_ops_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InternalOp {
    Query,
    Estimate,
    Refresh,
    Reachable,
    Connected,
    /// rsfab does not implement it.
    Other,
}

/// A mask of memory types in `uct_md_attr_v2_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryTypes {
    Reg,
    RegNonblock,
    Cache,
    Gva,
    Detect,
    Alloc,
    Access,
    Dmabuf,
}

impl Version {
    pub(crate) const SUPPORTED: RangeInclusive<c_uint> = 13..=22;

    pub(crate) fn internal_ops(self) -> &'static [InternalOp] {
        use InternalOp::*;
        match self.0 {
            ..=13 => &[Estimate, Refresh, Other, Other],
            14 => &[Estimate, Refresh, Other, Other, Other],
            15 => &[Estimate, Refresh, Other, Other, Other, Reachable],
            16..=19 => &[Estimate, Refresh, Other, Other, Other, Reachable, Connected],
            20 => &[Query, Estimate, Refresh, Other, Other, Other, Other, Reachable, Connected, Other],
            21 => &[Estimate, Refresh, Other, Other, Other, Reachable, Connected, Other],
            22.. => &[Query, Estimate, Refresh, Other, Other, Other, Reachable, Connected, Other, Other],
        }
    }

    pub(crate) fn memory_types(self) -> &'static [MemoryTypes] {
        use MemoryTypes::*;
        match self.0 {
            ..=13 => &[],
            14 => &[Reg, Cache, Detect, Alloc, Access, Dmabuf],
            15..=17 => &[Reg, RegNonblock, Cache, Detect, Alloc, Access, Dmabuf],
            18.. => &[Reg, RegNonblock, Cache, Gva, Detect, Alloc, Access, Dmabuf],
        }
    }
}

/// `uct_component_rkey_compare_func_t`.
pub(crate) type RkeyCompare = unsafe extern "C" fn(
    component: *mut c_void,
    Rkey,
    Rkey,
    params: *const c_void,
    result: *mut c_int,
) -> Status;

/// The fields of UCX's structures that move others. A field that a version lacks is `()`.
pub(crate) trait Layout {
    /// The type of `ucs_config_global_list_entry_t::flags`.
    type ConfigFlags: Default;
    /// The type of `uct_component_t::rkey_compare`.
    type RkeyCompare;
    /// A stand-in for `uct_worker_t`, of which only the size matters.
    type Worker;

    fn rkey_compare(function: RkeyCompare) -> Self::RkeyCompare;
}

/// The layout before [`since::RKEY_COMPARE`]. `F` is `u8` from [`since::CONFIG_FLAGS`], and `()` before.
pub(crate) struct Early<F>(F);

impl<F: Default> Layout for Early<F> {
    type ConfigFlags = F;
    type RkeyCompare = ();
    type Worker = [u64; 33];

    fn rkey_compare(_: RkeyCompare) {}
}

pub(crate) enum Late {}

impl Layout for Late {
    type ConfigFlags = u8;
    type RkeyCompare = RkeyCompare;
    type Worker = [u64; 17];

    fn rkey_compare(function: RkeyCompare) -> RkeyCompare {
        function
    }
}

/// Evaluates an expression in which `$layout` is the [`Layout`] of a version.
macro_rules! with_layout {
    ($version:expr, $layout:ident => $body:expr) => {
        if $version >= since::RKEY_COMPARE {
            type $layout = Late;
            $body
        } else if $version >= since::CONFIG_FLAGS {
            type $layout = Early<u8>;
            $body
        } else {
            type $layout = Early<()>;
            $body
        }
    };
}
pub(crate) use with_layout;
