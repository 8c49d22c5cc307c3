//! Copies between this process and another, by `process_vm_readv` and `process_vm_writev`.
//!
//! The kernel looks a pid up once for each call, takes the call's pieces in order, and stops at the first that fails. So
//! each call here has further pieces beside its payload, which cost about 0.4 µs each:
//!
//! - One touches the other process's [`Landmark`], where a process that has inherited the pid has nothing. A write does
//!   that first. A read does it last, and is then known to be worthless.
//! - The last word leaves the [`Gate`]. A stop signal takes effect as the call returns, and the process must not stand
//!   still inside the gate.

use std::io;
use std::ptr;
use std::sync::OnceLock;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::gate::Gate;
use super::pages::{LONELY_ADDRESSES, page_size};
use super::process::{PerProcess, random_word};
use super::span::Span;

const WORD: usize = size_of::<u64>();

/// A landmark holds its token, then a zero, and at this offset a word that peers overwrite.
const SCRATCH: u64 = 16;

/// A page at a random address, by which peers tell this process from any that has its pid later.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Landmark {
    pub address: u64,
    /// The page starts with this random word.
    pub token: u64,
}

impl Landmark {
    /// Returns this process's own, which the first call makes. A forked child does not inherit it.
    pub(crate) fn own() -> Option<Self> {
        static OWN: PerProcess<OnceLock<Option<Landmark>>> = PerProcess::empty();
        *OWN.get().ok()?.value.get_or_init(|| Self::map().ok())
    }

    fn map() -> io::Result<Self> {
        let (token, len) = (random_word()?, page_size());
        let wanted = fastrand::Rng::with_seed(random_word()?).usize(LONELY_ADDRESSES) & !(len - 1);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the address is only a hint, so the mapping is a fresh one. It is never unmapped.
        unsafe {
            let page =
                mm::mmap_anonymous(ptr::without_provenance_mut(wanted), len, access, MapFlags::PRIVATE)?;
            page.cast::<u64>().write(token);
            mm::madvise(page, len, Advice::LinuxDontFork)?;
            Ok(Self { address: page.addr() as u64, token })
        }
    }
}

/// Another process, whose memory this one copies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Neighbour {
    pub pid: Pid,
    pub landmark: Landmark,
    /// Its own [`address_of`] the gate that it shares with us.
    pub gate_address: u64,
}

/// Returns where a peer that writes our memory must write to leave the gate.
pub(crate) fn address_of(gate: &Gate) -> u64 {
    ptr::from_ref(&gate.entered_with).addr() as u64
}

fn local<T>(start: *const T, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len }
}

fn remote(address: u64, len: usize) -> libc::iovec {
    libc::iovec { iov_base: ptr::without_provenance_mut(address as usize), iov_len: len }
}

fn check(copied: isize, payload_len: usize) -> io::Result<()> {
    match usize::try_from(copied) {
        Ok(copied) if copied == payload_len + 2 * WORD => Ok(()),
        Ok(_) => Err(Errno::FAULT.into()),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

impl Neighbour {
    /// Fills `into`, which is the memory of a receive or a read, and leaves the gate if that succeeds.
    pub(crate) fn read(&self, from: u64, into: Span<'_>, gate: &Gate) -> io::Result<()> {
        let mut token = !self.landmark.token;
        let ours =
            [local(into.start(), into.len()), local(&raw mut token, WORD), local(&gate.entered_with, WORD)];
        let theirs = [remote(from, into.len()), remote(self.landmark.address, 2 * WORD)];
        // SAFETY: the kernel writes a destination's lent memory, which no reference covers, a variable and an atomic.
        let copied =
            unsafe { libc::process_vm_readv(self.pid.as_raw_pid(), ours.as_ptr(), 3, theirs.as_ptr(), 2, 0) };
        check(copied, into.len())?;
        if token == self.landmark.token { Ok(()) } else { Err(Errno::SRCH.into()) }
    }

    /// Leaves the gate if it succeeds.
    pub(crate) fn write(&self, from: Span<'_>, to: u64) -> io::Result<()> {
        let zero = local(&0_u64, WORD);
        let ours = [zero, local(from.start(), from.len()), zero];
        let theirs = [
            remote(self.landmark.address.wrapping_add(SCRATCH), WORD),
            remote(to, from.len()),
            remote(self.gate_address, WORD),
        ];
        // SAFETY: of this process's memory the kernel only reads a constant and the span. If the neighbour is this very
        // process, it writes what another endpoint has lent for that.
        let copied = unsafe {
            libc::process_vm_writev(self.pid.as_raw_pid(), ours.as_ptr(), 3, theirs.as_ptr(), 3, 0)
        };
        check(copied, from.len())
    }
}

/// Waits until all the threads of a dying process have ended, or for `limit`.
pub(crate) fn await_end(pid: Option<Pid>, limit: Duration) {
    let process = pid.ok_or(Errno::INVAL).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()));
    let timeout = limit.try_into().ok();
    let waited =
        process.and_then(|process| poll(&mut [PollFd::new(&process, PollFlags::IN)], timeout.as_ref()));
    if waited.is_err_and(|error| error != Errno::SRCH) {
        std::thread::sleep(limit);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::super::span::SpanMut;
    use super::*;

    const PASS: u64 = 7;

    fn ourselves(gate: &Gate) -> Neighbour {
        let landmark = Landmark::own().unwrap();
        gate.open(PASS);
        assert!(gate.enter(PASS));
        Neighbour { pid: rustix::process::getpid(), landmark, gate_address: address_of(gate) }
    }

    #[test]
    fn a_copy_leaves_the_gate_before_its_call_returns() {
        let (gate, source, mut target) = (Gate::default(), [5_u8; 9000], [0_u8; 9000]);
        let into = SpanMut::from(&mut target[..]).into_span();
        ourselves(&gate).read(source.as_ptr().expose_provenance() as u64, into, &gate).unwrap();
        assert!(!gate.is_entered(PASS) && target == source);
        let to = target.as_mut_ptr().expose_provenance() as u64;
        ourselves(&gate).write([6; 9000][..].into(), to).unwrap();
        assert!(!gate.is_entered(PASS) && target == [6; 9000]);
    }

    /// A forked child stands for the worst heir to a pid: it has the same user, and the same memory at the same places.
    #[test]
    fn another_process_with_the_pid_fails_a_read_and_is_not_written() {
        let (gate, mut bytes) = (Gate::default(), [5_u8; 100]);
        let address = bytes.as_mut_ptr().expose_provenance() as u64;
        let mut heir = ourselves(&gate);
        // SAFETY: the child only sleeps.
        heir.pid = Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| unsafe {
            libc::sleep(60);
            libc::_exit(0)
        });
        let mut seen = [0_u8; 100];
        let written = heir.write([6; 100][..].into(), address);
        let read = heir.read(address, SpanMut::from(&mut seen[..]).into_span(), &gate);
        seen.fill(0);
        // SAFETY: the kernel fills an array of that length.
        unsafe {
            libc::process_vm_readv(
                heir.pid.as_raw_pid(),
                &local(seen.as_mut_ptr(), 100),
                1,
                &remote(address, 100),
                1,
                0,
            )
        };
        rustix::process::kill_process(heir.pid, rustix::process::Signal::KILL).unwrap();
        await_end(Some(heir.pid), Duration::from_secs(60));
        rustix::process::waitpid(Some(heir.pid), rustix::process::WaitOptions::empty()).unwrap();
        assert!(written.is_err() && read.is_err());
        assert_eq!(seen, [5; 100]);
    }
}
