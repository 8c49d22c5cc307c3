//! As much of a PMIx client as it takes to exchange strings. Its layouts have been fixed since PMIx 2.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::process::parent_id;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::Library;

use super::{load, mapped_file};

const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;
const SCOPE_GLOBAL: u8 = 3;
const EVERY_RANK: u32 = u32::MAX - 1;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

#[repr(C)]
union Data {
    flag: bool,
    string: *const c_char,
    uint32: u32,
    widest: [u64; 3],
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// A connection to the launcher's PMIx server, from [`Self::connect`] until [`Self::finalize`].
pub(crate) struct Pmix {
    library: &'static Library,
    own: Process,
}

fn checked(call: &str, status: c_int) -> Result<()> {
    ensure!(status == 0, "{call} failed with status {status}");
    Ok(())
}

impl Pmix {
    pub(crate) fn connect() -> Result<Self> {
        type Init = unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int;
        // The launcher's own library is sure to speak its protocol, and may be the only one on the host.
        let file = mapped_file(parent_id(), "libpmix.so").unwrap_or("libpmix.so.2".into());
        let library = load(file).context("this launcher speaks PMIx; name its library in LD_LIBRARY_PATH")?;
        let mut own = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: the type is that of pmix.h, and `own` is writable.
        checked("PMIx_Init", unsafe { library.get::<Init>(b"PMIx_Init")?(&mut own, null(), 0) })?;
        Ok(Self { library, own })
    }

    pub(crate) fn rank(&self) -> usize {
        self.own.rank as usize
    }

    pub(crate) fn size(&self) -> Result<usize> {
        // SAFETY: the kind names the member.
        self.read(EVERY_RANK, "pmix.job.size", UINT32, |data| unsafe { data.uint32 } as usize)
    }

    pub(crate) fn get(&self, rank: usize, key: &str) -> Result<String> {
        // SAFETY: the kind names the member, and the string is ours to free.
        self.read(rank as u32, key, STRING, |data| unsafe {
            let text = CStr::from_ptr(data.string).to_string_lossy().into_owned();
            libc::free(data.string.cast_mut().cast());
            text
        })
    }

    fn read<T>(&self, rank: u32, key: &str, kind: u16, take: impl FnOnce(&Data) -> T) -> Result<T> {
        type Get =
            unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int;
        let process = Process { rank, ..self.own };
        let name = CString::new(key)?;
        let mut value = null_mut();
        // SAFETY: the type is that of pmix.h. On success `value` points to a value from malloc.
        unsafe {
            let get = self.library.get::<Get>(b"PMIx_Get")?;
            checked("PMIx_Get", get(&process, name.as_ptr(), null(), 0, &mut value))?;
            ensure!((*value).kind == kind, "PMIx gave {key} the type {}", (*value).kind);
            let taken = take(&(*value).data);
            libc::free(value.cast());
            Ok(taken)
        }
    }

    pub(crate) fn put(&self, key: &str, text: &str) -> Result<()> {
        type Put = unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int;
        let key = CString::new(key)?;
        let text = CString::new(text)?;
        let mut value = Value { kind: STRING, data: Data { string: text.as_ptr() } };
        // SAFETY: the type is that of pmix.h, and the call copies both strings.
        checked("PMIx_Put", unsafe {
            self.library.get::<Put>(b"PMIx_Put")?(SCOPE_GLOBAL, key.as_ptr(), &mut value)
        })
    }

    /// Calls `PMIx_Fence`, which is PMIx's barrier. After it, [`Self::get`] finds all that the ranks have put.
    pub(crate) fn fence(&self) -> Result<()> {
        type Fence = unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int;
        const COLLECT: &[u8] = b"pmix.collect";
        let mut info =
            Info { key: [0; 512], flags: 0, value: Value { kind: BOOL, data: Data { flag: true } } };
        info.key[..COLLECT.len()].copy_from_slice(COLLECT);
        let everyone = Process { rank: EVERY_RANK, ..self.own };
        // SAFETY: the types are those of pmix.h, and each array has one element.
        unsafe {
            checked("PMIx_Commit", self.library.get::<unsafe extern "C" fn() -> c_int>(b"PMIx_Commit")?())?;
            checked("PMIx_Fence", self.library.get::<Fence>(b"PMIx_Fence")?(&everyone, 1, &info, 1))
        }
    }

    pub(crate) fn finalize(&self) -> Result<()> {
        type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;
        // SAFETY: the type is that of pmix.h.
        checked("PMIx_Finalize", unsafe { self.library.get::<Finalize>(b"PMIx_Finalize")?(null(), 0) })
    }
}
