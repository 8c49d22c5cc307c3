//! Living in someone else's process: state that a fork resets, and a thread that takes no signals.

use std::fs::File;
use std::io::Read;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::{io, ptr, thread};

pub(crate) use nix::sys::resource::Resource;
use nix::sys::resource::{RLIM_INFINITY, getrlimit};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// Returns random bits. They come from the kernel, so that a forked child draws differently.
pub(crate) fn random_word() -> io::Result<u64> {
    let mut bytes = [0; 8];
    if rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).is_err() {
        File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    }
    Ok(u64::from_ne_bytes(bytes))
}

/// The start of a page that is wiped in a forked child. It holds the pointer to a [`PerProcess`] value.
#[repr(C)]
struct Page<T> {
    value: AtomicPtr<T>,
    /// This links the pages of [`UNWIPED`].
    next: AtomicPtr<Page<()>>,
}

/// This lists the pages that the kernel has refused to wipe, which [`wipe_in_child`] wipes instead.
static UNWIPED: AtomicPtr<Page<()>> = AtomicPtr::new(ptr::null_mut());

extern "C" fn wipe_in_child() {
    let mut next = UNWIPED.load(Acquire);
    // SAFETY: the pages are never unmapped, and all kinds have one layout.
    while let Some(page) = unsafe { next.as_ref() } {
        page.value.store(ptr::null_mut(), Relaxed);
        next = page.next.load(Relaxed);
    }
}

/// A static of which each process gets its own, even after a fork. The kernel wipes it in the child, which also covers
/// a raw `clone`. Only where that is refused does it take a `pthread_atfork` handler.
pub(crate) struct PerProcess<T> {
    page: AtomicPtr<Page<T>>,
    value: PhantomData<T>,
}

/// The value of a [`PerProcess`], which knows whether it is still in the process that asked for it.
pub(crate) struct Instance<T: 'static> {
    slot: &'static AtomicPtr<T>,
    pub value: &'static T,
}

impl<T> Instance<T> {
    /// Returns false in a forked child.
    #[inline(always)]
    pub(crate) fn is_current(&self) -> bool {
        ptr::eq(self.slot.load(Relaxed), self.value)
    }
}

impl<T: Default + Sync> PerProcess<T> {
    pub(crate) const fn empty() -> Self {
        Self { page: AtomicPtr::new(ptr::null_mut()), value: PhantomData }
    }

    /// Returns this process's value, which the first call makes.
    pub(crate) fn get(&self) -> io::Result<Instance<T>> {
        let slot = &install(&self.page, Self::map_page)?.value;
        Ok(Instance { slot, value: install(slot, || Ok(Box::leak(Box::default())))? })
    }

    /// As [`Self::get`], if this process has made its value already.
    pub(crate) fn existing(&self) -> Option<&'static T> {
        // SAFETY: each pointer is null or a `&'static`.
        unsafe { self.page.load(Acquire).as_ref()?.value.load(Acquire).as_ref() }
    }

    fn map_page() -> io::Result<&'static Page<T>> {
        let len = size_of::<Page<T>>();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a fresh private page, whose zeros are null pointers. The handler's library is never unloaded.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
            let page = &*start.cast::<Page<T>>();
            if mm::madvise(start, len, Advice::LinuxWipeOnFork).is_err() {
                page.next.store(UNWIPED.swap(start.cast(), AcqRel), Relaxed);
                libc::pthread_atfork(None, None, Some(wipe_in_child));
            }
            Ok(page)
        }
    }
}

/// Fills `slot` once. It takes no lock, which a fork could leave held; the loser of a race leaks its value.
fn install<T>(slot: &AtomicPtr<T>, make: impl FnOnce() -> io::Result<&'static T>) -> io::Result<&'static T> {
    if slot.load(Acquire).is_null() {
        _ = slot.compare_exchange(ptr::null_mut(), ptr::from_ref(make()?).cast_mut(), AcqRel, Acquire);
    }
    // SAFETY: the slot now holds a `&'static T`.
    Ok(unsafe { &*slot.load(Acquire) })
}

/// The signals that a thread raises by what it executes. Blocking one only makes it kill the process, whereas the
/// application may have a handler for it, such as one that unprotects a buffer which the thread writes.
const FAULTS: [libc::c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS];

/// Starts a thread with every signal but the [`FAULTS`] blocked from its first instruction.
pub(crate) fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let mut all = MaybeUninit::uninit();
    let mut previous = MaybeUninit::uninit();
    // SAFETY: `all` is filled before it is read, and the call fills `previous`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        for fault in FAULTS {
            libc::sigdelset(all.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), previous.as_mut_ptr());
    }
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(body);
    // SAFETY: `previous` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), ptr::null_mut()) };
    spawned.map(drop)
}

/// Returns a soft limit, or `None` if there is none or the call is refused. It is nix's call, because rustix's would
/// read uninitialised memory after a refusal.
pub(crate) fn soft_limit(resource: Resource) -> Option<u64> {
    getrlimit(resource).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY)
}

pub(crate) fn host_name() -> String {
    nix::unistd::gethostname()
        .map_or_else(|_| "an unknown host".into(), |name| name.to_string_lossy().into_owned())
}

/// Has the C library give its free pages back to the kernel. By itself it keeps those below any that is in use.
pub(crate) fn return_free_memory() {
    // SAFETY: it has no precondition.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// What this process has had of the processors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub time: std::time::Duration,
    /// So many times a thread has left its core while it could still run.
    pub forced_switches: u64,
}

pub(crate) fn usage() -> Option<Usage> {
    use nix::sys::resource::{UsageWho, getrusage};
    use nix::sys::time::TimeValLike;
    let usage = getrusage(UsageWho::RUSAGE_SELF).ok()?;
    let time =
        std::time::Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64);
    Some(Usage { time, forced_switches: usage.involuntary_context_switches() as u64 })
}
