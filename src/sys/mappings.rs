//! The process's mappings, as `/proc/self/maps` lists them.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;

/// Addresses from here on are the kernel's, such as those of `[vsyscall]`.
const KERNEL_HALF: usize = 1 << (usize::BITS - 1);
const USUAL_MAX_MAP_COUNT: usize = 65530;

/// One of the kernel's virtual memory areas. It may hold several that the application made side by side.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub pages: Range<usize>,
    /// These are its pages and the holes on both sides.
    pub room: Range<usize>,
    pub is_private_anonymous: bool,
}

impl Mapping {
    /// A line has the addresses, the permissions, an offset, a device, an inode and perhaps a name.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ').map(|field| str::from_utf8(field).ok());
        let (start, end) = fields.next()??.split_once('-')?;
        let pages = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let is_private = fields.next()??.ends_with('p');
        let has_no_file = (fields.nth(1)??, fields.next()??) == ("00:00", "0");
        Some(Self { room: pages.clone(), pages, is_private_anonymous: is_private && has_no_file })
    }
}

/// Returns the mappings that overlap `pages`, in order. The time that this takes grows with the number below them.
pub(crate) fn overlapping(pages: &Range<usize>) -> io::Result<Vec<Mapping>> {
    let mut found = Vec::<Mapping>::new();
    let mut previous_end = usize::MAX;
    for line in BufReader::new(File::open("/proc/self/maps")?).split(b'\n') {
        let mut mapping = Mapping::parse(&line?).ok_or(io::ErrorKind::InvalidData)?;
        if mapping.pages.start >= KERNEL_HALF {
            break;
        }
        // A list that changes as it is read may go back a little.
        if let Some(previous) = found.last_mut() {
            previous.room.end = previous.pages.end.max(mapping.pages.start);
        }
        mapping.room.start = std::mem::replace(&mut previous_end, mapping.pages.end).min(mapping.pages.start);
        if mapping.pages.start >= pages.end {
            break;
        } else if mapping.pages.end > pages.start {
            found.push(mapping);
        }
    }
    Ok(found)
}

/// Returns whether the process has used up half of the mappings that `vm.max_map_count` allows it.
pub(crate) fn are_scarce() -> bool {
    let setting = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    let most = setting.trim().parse().unwrap_or(USUAL_MAX_MAP_COUNT);
    overlapping(&(0..usize::MAX)).map_or(true, |all| all.len() > most / 2)
}
