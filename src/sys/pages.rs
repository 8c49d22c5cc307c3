//! Anonymous pages of our own, and what Linux does with pages that something else holds.

use std::io::{self, Read};
use std::ops::Range;
use std::ptr::null_mut;

use rustix::mm::{self, MapFlags, ProtFlags};

/// Programs seldom keep anything at these addresses, which lie between their heap and their other mappings.
pub(super) const LONELY_ADDRESSES: Range<usize> = 1 << 41..1 << 46;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[inline]
pub(crate) fn page_size() -> usize {
    // SAFETY: it has no precondition, and makes no system call.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Returns the whole pages that `bytes` touch.
#[inline]
pub(crate) fn pages_around(bytes: Range<usize>) -> Range<usize> {
    let mask = page_size() - 1;
    bytes.start & !mask..bytes.end.saturating_add(mask) & !mask
}

/// A private anonymous mapping, which is unmapped when it is dropped.
#[derive(Debug)]
pub(crate) struct Pages {
    pub(super) start: *mut u8,
    pub(super) len: usize,
}

// SAFETY: the pages belong to no thread, and this type gives out no reference to them.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub(crate) fn map(len: usize) -> io::Result<Self> {
        // SAFETY: the mapping is fresh.
        let start = unsafe { mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self { start: start.cast(), len })
    }

    pub(crate) fn range(&self) -> Range<usize> {
        pages_around(self.start.addr()..self.start.addr() + self.len)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}

/// Returns whether a pinned page stays the process's own after it has been write-protected, as by `mprotect`.
///
/// From Linux 5.9 to 5.18 the next write copies it instead, and tells nobody. The experiment finds older kernels that
/// have been given the fix. The version covers newer ones where the experiment is refused.
pub(crate) fn pinned_pages_stay() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|text| text.parse().ok());
    (numbers.next().flatten(), numbers.next().flatten()) >= (Some(5_u32), Some(19))
        || held_page_sees_a_later_write().unwrap_or(false)
}

/// Has a pipe hold a page, as an adapter would.
fn held_page_sees_a_later_write() -> io::Result<bool> {
    let page = Pages::map(1)?;
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: the page is ours, and writable at both writes. The pipe only reads it.
    unsafe {
        page.start.write_volatile(1);
        let held = rustix::pipe::IoSliceRaw::from_slice(std::slice::from_raw_parts(page.start, 1));
        rustix::pipe::vmsplice(&writer, &[held], rustix::pipe::SpliceFlags::NONBLOCK)?;
        mm::mprotect(page.start.cast(), 1, mm::MprotectFlags::READ)?;
        mm::mprotect(page.start.cast(), 1, mm::MprotectFlags::READ | mm::MprotectFlags::WRITE)?;
        page.start.write_volatile(2);
    }
    drop(writer);
    let mut seen = [0];
    reader.read_exact(&mut seen)?;
    Ok(seen == [2])
}

/// Reads the word at an address that may be garbage. Returns `None` if nothing can be read there.
///
/// # Safety
/// If the address is mapped, it stays so during the call.
pub unsafe fn read_if_mapped(word: *const usize) -> Option<usize> {
    if word.is_null() || !word.is_aligned() {
        return None;
    }
    let compare = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: this wakes and moves no waiter, so all it does is to have the kernel try to read the word.
    let status = unsafe { libc::syscall(libc::SYS_futex, word, compare, 0, 0_usize, word, 0) };
    let is_readable = status == 0 || io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock;
    // SAFETY: the kernel has just read it.
    is_readable.then(|| unsafe { word.read_volatile() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_read_only_where_it_can_be() {
        let page = Pages::map(1).unwrap();
        let word = page.start.cast::<usize>();
        // SAFETY: the page is ours.
        unsafe {
            assert_eq!(read_if_mapped(word), Some(0));
            word.write(7);
            assert_eq!(read_if_mapped(word), Some(7));
            assert_eq!(read_if_mapped(word.byte_add(1)), None);
            mm::mprotect(word.cast(), 1, mm::MprotectFlags::empty()).unwrap();
            assert_eq!(read_if_mapped(word), None);
            assert_eq!(read_if_mapped(std::ptr::without_provenance(usize::MAX - 7)), None);
        }
    }
}
