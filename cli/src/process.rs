//! What /proc says of a process. The process may have ended or be another user's, so every answer is optional.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use procfs::FromRead;
use procfs::process::{MMapPath, MemoryMaps, Process, Stat, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Running,
    Stopped,
    Traced,
    Gone,
}

/// Parses one of the process's files. procfs rejects a whole file for a single name in it that is not UTF-8, so such
/// bytes are replaced first.
fn parse<T: FromRead>(pid: u32, file: &str) -> Option<T> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    T::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

pub(crate) fn state(pid: u32) -> State {
    let Some(stat) = parse::<Stat>(pid, "stat") else { return State::Gone };
    match stat.state {
        'T' => State::Stopped,
        't' => State::Traced,
        // The first thread of a living process is a zombie too, if it has ended before the others.
        'Z' if stat.num_threads == 1 => State::Gone,
        _ => State::Running,
    }
}

pub(crate) fn name(pid: u32) -> Option<String> {
    Some(parse::<Stat>(pid, "stat")?.comm)
}

/// Returns the PID that the process has in its own PID namespace.
pub(crate) fn inner_pid(pid: u32) -> u32 {
    let innermost = parse::<Status>(pid, "status").and_then(|status| status.nspid?.pop());
    innermost.map_or(pid, i32::cast_unsigned)
}

/// Returns whether the process runs as the caller's user.
pub(crate) fn is_own(pid: u32) -> bool {
    parse::<Status>(pid, "status").is_some_and(|status| status.euid == rustix::process::geteuid().as_raw())
}

pub(crate) fn is_in_other_network(pid: u32) -> bool {
    let namespaces = [format!("/proc/{pid}/ns/net"), "/proc/self/ns/net".to_owned()].map(fs::read_link);
    matches!(namespaces, [Ok(theirs), Ok(ours)] if theirs != ours)
}

/// Returns the environment that the program was started with. Later changes do not show.
pub(crate) fn environment(pid: u32) -> HashMap<OsString, OsString> {
    Process::new(pid.cast_signed()).and_then(|process| process.environ()).unwrap_or_default()
}

/// Returns the files that the process has mapped, which include its libraries.
pub(crate) fn mapped_files(pid: u32) -> Vec<PathBuf> {
    let maps = parse::<MemoryMaps>(pid, "maps").into_iter().flatten();
    let files = maps.filter_map(|map| match map.pathname {
        MMapPath::Path(path) => Some(path.to_str()?.trim_end_matches(" (deleted)").into()),
        _ => None,
    });
    files.collect()
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_program_whose_name_is_not_utf8_is_described() {
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join(OsStr::from_bytes(b"a:\xff) b"));
        std::os::unix::fs::symlink("/bin/sh", &program).unwrap();
        let mut shell = Command::new(program);
        shell.args(["-c", "echo; read line"]).env("PMI_RANK", "3");
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();

        let pid = child.id();
        assert_eq!(name(pid).unwrap(), "a:\u{fffd}) b");
        assert_eq!(state(pid), State::Running);
        assert!(is_own(pid));
        assert_eq!(environment(pid)[OsStr::new("PMI_RANK")], "3");
        assert!(mapped_files(pid).contains(&fs::canonicalize("/bin/sh").unwrap()));
        child.wait().unwrap();
        assert_eq!(state(pid), State::Gone);
    }
}
