//! Tells threads apart in one instruction. A `thread_local!` would cost a shared library a call of `__tls_get_addr`.

/// No two running threads have the same id. A new thread may get that of one which has ended, and the C library then
/// orders all that the old one did before it. A forked child keeps the id of the thread that forked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThreadId(usize);

impl ThreadId {
    #[inline(always)]
    pub(crate) fn current() -> Self {
        Self(thread_pointer())
    }

    /// It is never 0.
    #[inline(always)]
    pub(crate) fn to_bits(self) -> usize {
        self.0
    }
}

#[cfg(all(not(loom), target_arch = "x86_64"))]
#[inline(always)]
fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ABI keeps the thread pointer in the first word of `fs`, and it is constant for the thread's life.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags))
    };
    pointer
}

#[cfg(all(not(loom), target_arch = "aarch64"))]
#[inline(always)]
fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: any thread may read this register, and it is constant for the thread's life.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags))
    };
    pointer
}

#[cfg(not(any(loom, target_arch = "x86_64", target_arch = "aarch64")))]
#[inline(always)]
fn thread_pointer() -> usize {
    std::thread_local!(static PLACE: u8 = const { 0 });
    PLACE.with(|place| std::ptr::from_ref(place).addr())
}

/// The ids are never reused, since loom would not know what orders a thread after one that has ended.
#[cfg(loom)]
fn thread_pointer() -> usize {
    use std::sync::atomic::{AtomicUsize, Ordering};
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    loom::thread_local!(static ID: usize = NEXT.fetch_add(1, Ordering::Relaxed));
    ID.with(|id| *id)
}
