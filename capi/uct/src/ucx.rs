//! The UCX that is running, found at run time so that we link none.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use crate::abi::*;

/// Each minor version changes the private interface, so only these are accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1_13,
    V1_22,
}

pub struct Ucx {
    pub version: Version,
    library: Library,
    pub base_iface_init: unsafe extern "C" fn(
        iface: *mut BaseIface,
        class: *const Class,
        init_count: *mut c_int,
        ops: *const IfaceOps,
        internal_ops: *const InternalOps,
        md: *mut Md,
        worker: *mut c_void,
        params: *const IfaceParams,
        config: *const c_void,
    ) -> Status,
    pub base_iface_query: unsafe extern "C" fn(*const c_void, *mut IfaceAttr),
    pub progress_disable: unsafe extern "C" fn(*const c_void, c_uint),
    pub handle_ep_err: unsafe extern "C" fn(*const c_void, *const c_void, Status) -> Status,
    pub calloc: unsafe extern "C" fn(usize, usize, *const c_char) -> *mut c_void,
    pub component_register: unsafe extern "C" fn(*mut c_void),
    pub tl_register: unsafe extern "C" fn(*mut c_void, *mut c_void),
}

/// A handle that is never closed.
#[derive(Clone, Copy)]
pub struct Library(*mut c_void);

// SAFETY: any thread may use a handle.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

static UCX: OnceLock<Ucx> = OnceLock::new();

/// For the entry points, which UCX knows of only once it has been accepted.
pub fn ucx() -> &'static Ucx {
    UCX.get().expect("UCX was accepted")
}

impl Library {
    fn open(name: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: UCX's libraries are safe to load.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | flags) };
        (!handle.is_null()).then_some(Self(handle))
    }

    /// `RTLD_DEFAULT` would miss one that was opened `RTLD_LOCAL`, as Open MPI 4 does.
    pub fn uct() -> Option<Self> {
        Self::open(c"libuct.so.0", libc::RTLD_NOLOAD)
    }

    /// Looks in the libraries that this one needs too.
    pub fn symbol(self, name: &CStr) -> Result<Function, String> {
        // SAFETY: the handle is open.
        let symbol = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        if symbol.is_null() { Err(format!("this UCX has no {name:?}")) } else { Ok(symbol) }
    }

    /// # Safety
    /// `F` is the function's type.
    pub unsafe fn function<F>(self, name: &CStr) -> Result<F, String> {
        // SAFETY: a function pointer has the size of a pointer.
        self.symbol(name).map(|symbol| unsafe { std::mem::transmute_copy(&symbol) })
    }

    /// libuct does not tell its version, but the libucp beside it does.
    fn version(self) -> Result<[c_uint; 3], String> {
        let (mut found, inside) = (MaybeUninit::uninit(), self.symbol(c"uct_components_list")?);
        // SAFETY: the address lies in a loaded library, so the call fills in that library's path.
        let path = unsafe {
            libc::dladdr(inside, found.as_mut_ptr());
            Path::new(OsStr::from_bytes(CStr::from_ptr(found.assume_init().dli_fname).to_bytes()))
        };
        let beside = path.with_file_name("libucp.so.0");
        let ucp = CString::new(beside.as_os_str().as_bytes()).ok().and_then(|path| Self::open(&path, 0));
        let ucp = ucp.ok_or_else(|| format!("cannot load {} to learn UCX's version", beside.display()))?;
        let [mut major, mut minor, mut release] = [0; 3];
        // SAFETY: the type is that of ucp.h.
        unsafe {
            let get: unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint) =
                ucp.function(c"ucp_get_version")?;
            get(&mut major, &mut minor, &mut release);
        }
        Ok([major, minor, release])
    }

    /// Catches builds with statistics, and patched ones, as far as UCX's own records allow.
    fn has_our_layouts<const MORE: usize>(self) -> Result<bool, String> {
        // SAFETY: both symbols are classes.
        let size = |name| self.symbol(name).map(|class| unsafe { (*class.cast::<Class>()).size });
        let sizes = (size(c"uct_base_iface_t_class")?, size(c"uct_base_ep_t_class")?);
        let components = self.symbol(c"uct_components_list")?.cast::<ListLink>();
        // SAFETY: libuct's constructor has put `self` first. If the offset is wrong, this reads its static neighbours.
        let name = unsafe {
            (*components).next.byte_sub(offset_of!(Component<MORE>, list)).cast::<[u8; 5]>().read()
        };
        Ok(sizes == (size_of::<BaseIface>(), size_of::<usize>()) && name == *b"self\0")
    }
}

impl Ucx {
    /// Gives the reason for a refusal.
    pub fn accept() -> Result<&'static Self, String> {
        let library = Library::uct().ok_or("libuct.so.0 is not loaded")?;
        let [major, minor, release] = library.version()?;
        let (version, has_our_layouts) = match (major, minor) {
            (1, 13) => (Version::V1_13, library.has_our_layouts::<0>()?),
            (1, 22) => (Version::V1_22, library.has_our_layouts::<1>()?),
            _ => {
                return Err(format!(
                    "UCX {major}.{minor}.{release} is not supported, only 1.13 and 1.22 are"
                ));
            }
        };
        if !has_our_layouts {
            return Err(format!(
                "this build of UCX {major}.{minor}.{release} has other layouts than a release's; was it configured with --enable-stats?"
            ));
        }
        // SAFETY: the types are those of both versions' sources.
        let ucx = unsafe {
            Self {
                version,
                library,
                base_iface_init: library.function(c"uct_base_iface_t_init")?,
                base_iface_query: library.function(c"uct_base_iface_query")?,
                progress_disable: library.function(c"uct_base_iface_progress_disable")?,
                handle_ep_err: library.function(c"uct_iface_handle_ep_err")?,
                calloc: library.function(c"ucs_calloc")?,
                component_register: library.function(c"uct_component_register")?,
                tl_register: library.function(c"uct_tl_register")?,
            }
        };
        Ok(UCX.get_or_init(|| ucx))
    }

    /// For what every release of the accepted version exports.
    pub fn symbol(&self, name: &CStr) -> Function {
        self.library.symbol(name).expect("a release exports it")
    }

    /// Takes any arguments.
    pub fn unsupported(&self) -> Function {
        self.symbol(c"ucs_empty_function_return_unsupported")
    }

    /// Takes any arguments, and may stand for a function without a result.
    pub fn succeeding(&self) -> Function {
        self.symbol(c"ucs_empty_function_return_success")
    }

    pub fn logs_info() -> bool {
        // SAFETY: the options start with the log level.
        UCX.get()
            .is_some_and(|ucx| unsafe { *ucx.symbol(c"ucs_global_opts").cast::<c_uint>() } >= LOG_LEVEL_INFO)
    }

    /// # Safety
    /// `worker` is a `uct_priv_worker_t`.
    pub unsafe fn thread_mode(&self, worker: *const c_void) -> c_uint {
        let public = if self.version == Version::V1_13 { WORKER_SIZE_1_13 } else { WORKER_SIZE_1_22 };
        // The async context lies between.
        let offset = public + size_of::<usize>();
        // SAFETY: passed on from the caller.
        unsafe { worker.byte_add(offset).cast::<c_uint>().read() }
    }
}
