//! Loads libfabric and UCX, to see whether they take the plugins. That can crash or hang, so it runs in a child
//! process.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};
use libloading::os::unix::Library;
use serde::{Deserialize, Serialize};

use super::{load, mapped_file};

/// A library that has been loaded, and whether it lists rsfab among its providers or transports.
#[derive(Serialize, Deserialize)]
pub(crate) struct Loaded {
    pub file: PathBuf,
    pub version: String,
    pub lists_rsfab: bool,
    /// It is a UCX that can stage device memory on this host.
    pub lists_cuda: bool,
}

/// Loads a libfabric and asks it for any endpoint, so `FI_PROVIDER` must be `rsfab`.
pub(crate) fn libfabric(file: &Path) -> Result<Loaded> {
    type GetInfo = unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const c_void,
        *mut *mut c_void,
    ) -> c_int;
    let library = load(file)?;
    // SAFETY: the types are those of fabric.h, and every argument but the last may be null.
    let (version, status) = unsafe {
        let version = library.get::<unsafe extern "C" fn() -> u32>(b"fi_version")?();
        (version, library.get::<GetInfo>(b"fi_getinfo")?(version, null(), null(), 0, null(), &mut null_mut()))
    };
    Ok(Loaded {
        file: mapped_file(std::process::id(), "libfabric.so").unwrap_or_else(|| file.into()),
        version: format!("{}.{}", version >> 16, version & 0xffff),
        lists_rsfab: status == 0,
        lists_cuda: false,
    })
}

/// The start of `uct_component_attr_t`, with room for what later versions add.
#[repr(C)]
#[derive(Default)]
struct ComponentAttributes {
    field_mask: u64,
    name: [u8; 16],
    resource_count: c_uint,
    rest: [u64; 16],
}

/// Loads a UCX and looks for rsfab among its components. `file` must bring in libucp, and so libuct.
pub(crate) fn ucx(file: &Path) -> Result<Loaded> {
    const NAME_AND_RESOURCE_COUNT: u64 = 0b11;
    type List = unsafe extern "C" fn(*mut *mut *mut c_void, *mut c_uint) -> i8;
    type Query = unsafe extern "C" fn(*mut c_void, *mut ComponentAttributes) -> i8;
    let library = load(file)?;
    // SAFETY: the types are those of ucp.h and uct.h. The list holds `count` components, and is never released.
    unsafe {
        let version = library.get::<unsafe extern "C" fn() -> *const c_char>(b"ucp_get_version_string")?();
        let mut components = null_mut();
        let mut count = 0;
        // A preloaded plugin takes this function's place, but only in the global scope.
        let status = Library::this().get::<List>(b"uct_query_components")?(&mut components, &mut count);
        ensure!(status == 0, "uct_query_components failed with status {status}");
        let query = library.get::<Query>(b"uct_component_query")?;
        let lists = |name: &[u8]| {
            (0..count as usize).any(|index| {
                let mut found =
                    ComponentAttributes { field_mask: NAME_AND_RESOURCE_COUNT, ..Default::default() };
                query(*components.add(index), &mut found) == 0
                    && found.name.starts_with(name)
                    && found.resource_count > 0
            })
        };
        Ok(Loaded {
            file: mapped_file(std::process::id(), "libucp.so").unwrap_or_else(|| file.into()),
            version: CStr::from_ptr(version).to_string_lossy().into_owned(),
            lists_rsfab: lists(b"rsfab\0"),
            lists_cuda: lists(b"cuda_cpy\0"),
        })
    }
}

/// Loads a plugin by itself. An error has the loader's reason, which libfabric and UCX keep to themselves.
pub(crate) fn plugin(file: &Path) -> Result<()> {
    load(file).map(drop)
}
