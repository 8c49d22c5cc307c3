//! Living in someone else's process: state that a fork resets, and a thread that takes no signals.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::{io, ptr, thread};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// From the kernel, so that a forked child draws differently.
pub fn random_word() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

/// A static of which each process gets its own, even after a fork. It needs no `pthread_atfork` hook: the pointer
/// lives in a page that the kernel wipes in the child.
pub struct PerProcess<T> {
    page: AtomicPtr<AtomicPtr<T>>,
    value: PhantomData<T>,
}

/// The value of the process that asked for it.
pub struct Instance<T: 'static> {
    slot: &'static AtomicPtr<T>,
    pub value: &'static T,
}

impl<T> Instance<T> {
    /// False in a forked child.
    #[inline(always)]
    pub fn is_current(&self) -> bool {
        ptr::eq(self.slot.load(Relaxed), self.value)
    }
}

impl<T: Default + Sync> PerProcess<T> {
    pub const fn empty() -> Self {
        Self { page: AtomicPtr::new(ptr::null_mut()), value: PhantomData }
    }

    pub fn get(&self) -> io::Result<Instance<T>> {
        let slot = install(&self.page, || {
            let (len, access) = (size_of::<AtomicPtr<T>>(), ProtFlags::READ | ProtFlags::WRITE);
            // SAFETY: a fresh private page, whose zeros are a null pointer.
            unsafe {
                let page = mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
                mm::madvise(page, len, Advice::LinuxWipeOnFork)?;
                Ok(&*page.cast::<AtomicPtr<T>>())
            }
        })?;
        Ok(Instance { slot, value: install(slot, || Ok(Box::leak(Box::default())))? })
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

/// Starts a thread with every signal blocked from its first instruction.
pub fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (mut all, mut previous) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `all` is filled before it is read, and the call fills `previous`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), previous.as_mut_ptr());
    }
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(body);
    // SAFETY: `previous` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), ptr::null_mut()) };
    spawned.map(drop)
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
