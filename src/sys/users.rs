//! User ids, as this process's user namespace shows them.
#![deny(unsafe_code)]

/// Returns whether `uid` names one user. It does not if it is the id that stands for every user whom the namespace does
/// not map.
pub(crate) fn is_mapped(uid: u32) -> bool {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    uid != read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534)
        || read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}
