//! The UCX that is running, which is found at run time so that the plugin links none.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::mem::{ManuallyDrop, MaybeUninit, offset_of};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::os::unix::{self, RTLD_NOW};

use crate::abi::*;

/// What the plugin uses of UCX's libraries. [`Ucx::accept`] looks it all up once, and [`ucx`] returns it after that.
pub(crate) struct Ucx {
    pub version: Version,
    pub base_iface_init: unsafe extern "C" fn(
        iface: *mut BaseIface,
        class: *const Class,
        init_count: *mut c_int,
        ops: *const IfaceOps<c_void, c_void>,
        internal_ops: *const c_void,
        md: *mut Md,
        worker: *mut c_void,
        params: *const IfaceParams,
        config: *const IfaceConfig,
    ) -> Status,
    pub base_iface_query: unsafe extern "C" fn(iface: *const c_void, *mut IfaceAttr),
    pub estimate_perf: unsafe extern "C" fn(iface: *const c_void, *mut PerfAttr) -> Status,
    /// It is there if the version has a slot for it.
    pub base_iface_query_v2: Option<AnyFunction>,
    pub progress_enable: unsafe extern "C" fn(iface: *const c_void, flags: c_uint),
    pub progress_disable: unsafe extern "C" fn(iface: *const c_void, flags: c_uint),
    pub handle_ep_err: unsafe extern "C" fn(iface: *const c_void, ep: *const c_void, Status) -> Status,
    pub calloc: unsafe extern "C" fn(count: usize, size: usize, name: *const c_char) -> *mut c_void,
    pub component_register: unsafe extern "C" fn(component: *mut c_void),
    pub tl_register: unsafe extern "C" fn(component: *mut c_void, tl: *mut c_void),
    pub query_single_md_resource: QueryMdResources,
    pub return_unsupported: Stub,
    /// This one may also stand for a function without a result.
    pub return_success: Stub,
    pub base_iface_class: *const Class,
    pub md_config_table: *const c_void,
    pub iface_config_table: *const c_void,
    /// This is the first field of `ucs_global_opts`.
    log_level: *const c_uint,
}

// SAFETY: the pointers are to statics of a library that stays loaded, and the plugin only reads through them.
unsafe impl Send for Ucx {}
// SAFETY: the same holds for shared references.
unsafe impl Sync for Ucx {}

static UCX: OnceLock<Ucx> = OnceLock::new();

/// Returns the accepted UCX. The entry points may call this, since UCX learns of them only once it has been accepted.
pub(crate) fn ucx() -> &'static Ucx {
    UCX.get().expect("UCX was accepted")
}

impl Ucx {
    /// Checks the version and the layouts of the UCX in this process, and returns the reason if it is refused.
    pub(crate) fn accept() -> Result<&'static Self, String> {
        let library = Library::uct().ok_or("libuct.so.0 is not loaded")?;
        let version = library.supported_version()?;
        // SAFETY: each field has the type that the source of every supported version gives its symbol.
        let ucx = unsafe {
            Self {
                version,
                base_iface_init: library.get("uct_base_iface_t_init")?,
                base_iface_query: library.get("uct_base_iface_query")?,
                estimate_perf: library.get("uct_base_iface_estimate_perf")?,
                base_iface_query_v2: (version.internal_ops().contains(&InternalOp::Query))
                    .then(|| library.get("uct_iface_base_query_v2"))
                    .transpose()?,
                progress_enable: library.get("uct_base_iface_progress_enable")?,
                progress_disable: library.get("uct_base_iface_progress_disable")?,
                handle_ep_err: library.get("uct_iface_handle_ep_err")?,
                calloc: library.get("ucs_calloc")?,
                component_register: library.get("uct_component_register")?,
                tl_register: library.get("uct_tl_register")?,
                query_single_md_resource: library.get("uct_md_query_single_md_resource")?,
                return_unsupported: library.get("ucs_empty_function_return_unsupported")?,
                return_success: library.get("ucs_empty_function_return_success")?,
                base_iface_class: library.get("uct_base_iface_t_class")?,
                md_config_table: library.get("uct_md_config_table")?,
                iface_config_table: library.get("uct_iface_config_table")?,
                log_level: library.get("ucs_global_opts")?,
            }
        };
        Ok(UCX.get_or_init(|| ucx))
    }

    /// Returns whether `UCX_LOG_LEVEL` is `info` or more verbose.
    pub(crate) fn logs_info() -> bool {
        // SAFETY: the pointer is to a static of UCX's.
        UCX.get().is_some_and(|ucx| unsafe { *ucx.log_level } >= LOG_LEVEL_INFO)
    }

    /// # Safety
    /// `worker` is a `uct_priv_worker_t`.
    pub(crate) unsafe fn thread_mode(&self, worker: *const c_void) -> c_uint {
        // SAFETY: the worker has the layout of the running version.
        unsafe { with_layout!(self.version, L => (*worker.cast::<PrivWorker<L>>()).thread_mode) }
    }
}

/// Returns the file of the library that holds `address`. UCX's libraries are never unloaded.
fn file_of(address: *const c_void) -> Option<&'static Path> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: if the call finds the address, it fills in the path of its library.
    unsafe {
        (libc::dladdr(address, found.as_mut_ptr()) != 0)
            .then(|| Path::new(OsStr::from_bytes(CStr::from_ptr(found.assume_init().dli_fname).to_bytes())))
    }
}

/// Lists the loaded files with names like `libuct-1141f529.so.0.0.0`. A wheel that bundles UCX, as NIXL's does, adds a
/// different digest to each library's name.
fn renamed_copies(library: &str) -> Vec<PathBuf> {
    renamed_copies_in(&std::fs::read("/proc/self/maps").unwrap_or_default(), library)
}

fn renamed_copies_in(maps: &[u8], library: &str) -> Vec<PathBuf> {
    let prefix = format!("{library}-");
    let files = maps.split(|&byte| byte == b'\n').filter_map(|line| {
        let start = line.iter().position(|&byte| byte == b'/')?;
        Some(Path::new(OsStr::from_bytes(&line[start..])))
    });
    let is_copy =
        |file: &&Path| file.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()));
    files.filter(is_copy).map(Path::to_owned).collect()
}

/// UCP's record of an interface that it has opened.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UcpInterface {
    record: *mut c_void,
    activate: unsafe extern "C" fn(record: *mut c_void),
}

impl UcpInterface {
    /// Returns `None` for a program that calls UCT itself. UCP passes its record along with a callback of its own.
    ///
    /// # Safety
    /// `params` are those of an interface that is being opened.
    pub(crate) unsafe fn of(params: *const IfaceParams) -> Option<Self> {
        // SAFETY: the mask says which fields are set, and the type is that of every supported version's source.
        unsafe {
            let has_callback = (*params).field_mask & IFACE_PARAM_ASYNC_EVENT == IFACE_PARAM_ASYNC_EVENT;
            let file = has_callback.then(|| file_of((*params).async_event_cb))??;
            let library = Library::open(file, libc::RTLD_NOLOAD)?;
            let ucp = Self {
                record: (*params).async_event_arg,
                activate: library.get("ucp_worker_iface_progress_ep").ok()?,
            };
            // A library that only links UCP finds the function too.
            (file_of(ucp.activate as AnyFunction) == Some(file)).then_some(ucp)
        }
    }

    /// Has UCP poll the interface from now on, as it does once that has received an active message.
    ///
    /// # Safety
    /// The interface is open.
    pub(crate) unsafe fn activate(self) {
        // SAFETY: the record lasts as long as the interface.
        unsafe { (self.activate)(self.record) }
    }
}

/// One of UCX's libraries. It is never closed, so what is found in it stays valid.
pub(crate) struct Library(ManuallyDrop<unix::Library>);

impl Library {
    fn open(file: &Path, flags: c_int) -> Option<Self> {
        // SAFETY: the constructors of UCX's libraries are safe to run.
        let library = unsafe { unix::Library::open(Some(file), RTLD_NOW | flags) }.ok()?;
        Some(Self(ManuallyDrop::new(library)))
    }

    /// Finds the libuct that is loaded already. `RTLD_DEFAULT` would miss one that was opened `RTLD_LOCAL`, as Open
    /// MPI 4 does.
    pub(crate) fn uct() -> Option<Self> {
        Self::open(Path::new("libuct.so.0"), libc::RTLD_NOLOAD)
            .or_else(|| Self::open(renamed_copies("libuct").first()?, libc::RTLD_NOLOAD))
    }

    /// Finds a function or a static, in this library or in those that it needs.
    ///
    /// # Safety
    /// `T` is the function's type, or a pointer to the static's.
    pub(crate) unsafe fn get<T: Copy>(&self, name: &str) -> Result<T, String> {
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.0.get::<T>(name.as_bytes()) };
        symbol.map(|symbol| *symbol).map_err(|_| format!("this UCX has no {name:?}"))
    }

    /// Returns the version of this libuct, or the reason why the plugin cannot work with it.
    fn supported_version(&self) -> Result<Version, String> {
        let [major, minor, release] = self.version_number()?;
        let name = format!("UCX {major}.{minor}.{release}");
        if major != 1 || !Version::SUPPORTED.contains(&minor) {
            let (first, last) = Version::SUPPORTED.into_inner();
            return Err(format!("{name} is not supported, only 1.{first} to 1.{last} are"));
        }
        let version = Version(minor);
        if !with_layout!(version, L => self.has_layout::<L>())? {
            return Err(format!(
                "this build of {name} has other layouts than a release's; was it configured with --enable-stats?"
            ));
        }
        Ok(version)
    }

    /// Asks the libucp beside this libuct for the version, since libuct has no call for it.
    fn version_number(&self) -> Result<[c_uint; 3], String> {
        type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
        // SAFETY: the symbol is a static.
        let path = file_of(unsafe { self.get("uct_components_list")? }).ok_or("cannot find libuct's file")?;
        // Python's wheels have a copy under each name, so another name would load a second libucp.
        let name = path.file_name().unwrap_or_default().to_string_lossy().replace("libuct", "libucp");
        let beside = path.with_file_name(name);
        let renamed = || {
            let folder = path.parent()?.canonicalize().ok()?;
            let file = renamed_copies("libucp").into_iter().find(|file| file.parent() == Some(&folder))?;
            Self::open(&file, libc::RTLD_NOLOAD)
        };
        let ucp = Self::open(&beside, 0)
            .or_else(renamed)
            .ok_or_else(|| format!("cannot load {} to learn UCX's version", beside.display()))?;
        let [mut major, mut minor, mut release] = [0; 3];
        // SAFETY: the type is that of ucp.h.
        unsafe { ucp.get::<GetVersion>("ucp_get_version")?(&mut major, &mut minor, &mut release) };
        Ok([major, minor, release])
    }

    /// Compares the plugin's layouts with UCX's own records of them, as far as those go. That catches a build with
    /// statistics, and many a patched one.
    fn has_layout<L: Layout>(&self) -> Result<bool, String> {
        // SAFETY: the symbols are two classes and a list. libuct's constructor has put the component `self` first in
        // that list. If the offset is wrong, this reads that component's static neighbours instead of its name.
        unsafe {
            let iface_size = (*self.get::<*const Class>("uct_base_iface_t_class")?).size;
            let ep_size = (*self.get::<*const Class>("uct_base_ep_t_class")?).size;
            let first_link = (*self.get::<*const ListLink>("uct_components_list")?).next;
            let first_name = first_link.byte_sub(offset_of!(Component<L>, list)).cast::<[u8; 5]>().read();
            Ok(iface_size == size_of::<BaseIface>()
                && ep_size == size_of::<usize>()
                && first_name == *b"self\0")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renamed_library_is_told_from_its_modules_and_its_namesakes() {
        let maps = b"7f00-7f01 r-xp 00000000 fe:00 11   /env/my nixl.libs/libuct-1141f529.so.0.0.0
7f01-7f02 r-xp 00000000 fe:00 12   /env/my nixl.libs/ucx/libuct_cma.so.0
7f02-7f03 r-xp 00000000 fe:00 13   /env/libuct-old/libucp-77aa.so.0
7f03-7f04 rw-p 00000000 00:00 0    [heap]
";
        assert_eq!(
            renamed_copies_in(maps, "libuct"),
            [Path::new("/env/my nixl.libs/libuct-1141f529.so.0.0.0")]
        );
    }
}
