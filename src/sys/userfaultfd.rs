//! A userfaultfd that only reports changes to mappings. It needs no privilege.
//!
//! Pages are registered in write-protect mode and never protected, so no page fault comes here. A thread that unmaps,
//! moves or discards watched pages sleeps in the kernel until its event has been read.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER, UFFDIO_UNREGISTER};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

/// The last is of no use here. It shows that the kernel's userfaultfd is that of Linux 5.18 or later: before 5.15 the
/// end of one change hid another that was still under way from [`Userfaultfd::status`].
const FEATURES: u32 = UFFD_FEATURE_EVENT_UNMAP
    | UFFD_FEATURE_EVENT_REMOVE
    | UFFD_FEATURE_EVENT_REMAP
    | UFFD_FEATURE_EXACT_ADDRESS;

/// Something that the process does to watched pages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// They are gone, by `munmap`, `brk`, `mremap` or a mapping on top. Their addresses may be in use again already.
    Unmapped(Range<usize>),
    /// They are about to be discarded by `madvise`. That happens only after the event has been read.
    Discarding(Range<usize>),
    /// `mremap` has moved them, and they are watched in their new place.
    Moved { from: Range<usize>, to: Range<usize> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    /// The pages lie in one anonymous mapping that a userfaultfd watches, and no event is unread.
    Watched,
    /// They do not, or the kernel will not say.
    Unwatched,
    /// Some watched pages of the process are changing, and the event may be unread.
    Changing,
}

pub(crate) struct Userfaultfd(OwnedFd);

impl Userfaultfd {
    pub(crate) fn open() -> io::Result<Self> {
        let user_mode_only = UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        // SAFETY: this module never fills or protects a page, so it cannot change what the process sees.
        let opened = Self(unsafe {
            userfaultfd(UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | user_mode_only)
        }?);
        let mut handshake = uffdio_api { api: UFFD_API.into(), features: FEATURES.into(), ioctls: 0 };
        // SAFETY: the request takes this structure.
        unsafe { opened.request::<{ UFFDIO_API as Opcode }, _>(&mut handshake) }?;
        Ok(opened)
    }

    /// # Safety
    /// `T` is the structure that the request takes.
    #[inline]
    unsafe fn request<const CODE: Opcode, T>(&self, argument: &mut T) -> rustix::io::Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { ioctl(&self.0, Updater::<CODE, T>::new(argument)) }
    }

    /// Watches whatever is mapped in `pages`. This splits a mapping that lies partly outside them.
    pub(crate) fn watch(&self, pages: &Range<usize>) -> io::Result<()> {
        let mut wanted =
            uffdio_register { range: range(pages), mode: UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 };
        // SAFETY: the request takes this structure.
        Ok(unsafe { self.request::<{ UFFDIO_REGISTER as Opcode }, _>(&mut wanted) }?)
    }

    /// Undoes [`Self::watch`]. Older kernels let it undo another userfaultfd's too.
    pub(crate) fn unwatch(&self, pages: &Range<usize>) -> io::Result<()> {
        // SAFETY: the request takes this structure.
        Ok(unsafe { self.request::<{ UFFDIO_UNREGISTER as Opcode }, _>(&mut range(pages)) }?)
    }

    /// Learns the status from how `UFFDIO_CONTINUE` fails, which takes the same time for any number of pages.
    ///
    /// The kernel first answers `EAGAIN` from the start of a change until after its event has been read. Then it answers
    /// `ENOENT` unless the pages lie in one watched mapping. Only then does it find that the request does not apply to
    /// anonymous memory, and leave that `EINVAL` in the structure, where no filter of system calls puts it.
    #[inline]
    pub(crate) fn status(&self, pages: &Range<usize>) -> Status {
        let mut asked = uffdio_continue { range: range(pages), mode: 0, mapped: 0 };
        // SAFETY: the request takes this structure.
        match unsafe { self.request::<{ UFFDIO_CONTINUE as Opcode }, _>(&mut asked) } {
            Err(Errno::AGAIN) => Status::Changing,
            Err(Errno::INVAL) if asked.mapped == -i64::from(libc::EINVAL) => Status::Watched,
            _ => Status::Unwatched,
        }
    }

    /// Sleeps until there may be an event. Where `poll` is refused, that is for a millisecond.
    pub(crate) fn wait(&self) {
        if poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None).is_err() {
            _ = rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: 1_000_000 });
        }
    }

    /// Reads an event if there is one, which lets its thread go on.
    pub(crate) fn read(&self) -> io::Result<Option<Change>> {
        let mut bytes = [MaybeUninit::uninit(); size_of::<uffd_msg>()];
        let message = match rustix::io::read(&self.0, &mut bytes) {
            // SAFETY: the bytes are all there, and any make a message.
            Ok((bytes, [])) => unsafe { bytes.as_ptr().cast::<uffd_msg>().read_unaligned() },
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(error) => return Err(error.into()),
            Ok(_) => return Err(io::ErrorKind::UnexpectedEof.into()),
        };
        // SAFETY: both members are plain numbers.
        let (removed, moved) = unsafe { (message.arg.remove, message.arg.remap) };
        let removed = removed.start as usize..removed.end as usize;
        let from = |start: u64| start as usize..(start + moved.len) as usize;
        Ok(Some(match message.event.into() {
            UFFD_EVENT_UNMAP => Change::Unmapped(removed),
            UFFD_EVENT_REMOVE => Change::Discarding(removed),
            UFFD_EVENT_REMAP => Change::Moved { from: from(moved.from), to: from(moved.to) },
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }))
    }
}

fn range(pages: &Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}
