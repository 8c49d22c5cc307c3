//! What /proc says of a process. The process may have ended or be another user's, so every answer is optional.
//!
//! The `procfs` crate would do this, but its source holds GPL text, and the source archive ships every crate.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Running,
    Stopped,
    Traced,
    Gone,
}

/// Reads one of the process's files as text. Names in it need not be UTF-8, so such bytes are replaced.
fn read(pid: u32, file: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns the values on one line of the process's status. The kernel escapes a newline in the name there.
fn status(pid: u32, field: &str) -> Vec<String> {
    let text = read(pid, "status").unwrap_or_default();
    let values = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    values.unwrap_or_default().split_whitespace().map(str::to_owned).collect()
}

pub(crate) fn state(pid: u32) -> State {
    match status(pid, "State").first().map(String::as_str) {
        None => State::Gone,
        Some("T") => State::Stopped,
        Some("t") => State::Traced,
        // The first thread of a living process is a zombie too, if it has ended before the others.
        Some("Z") if status(pid, "Threads") == ["1"] => State::Gone,
        Some(_) => State::Running,
    }
}

pub(crate) fn name(pid: u32) -> Option<String> {
    Some(read(pid, "comm")?.strip_suffix('\n')?.to_owned())
}

/// Returns the PID that the process has in its own PID namespace.
pub(crate) fn inner_pid(pid: u32) -> u32 {
    status(pid, "NSpid").last().and_then(|innermost| innermost.parse().ok()).unwrap_or(pid)
}

/// Returns whether the process runs as the caller's user.
pub(crate) fn is_own(pid: u32) -> bool {
    // The effective user follows the real one.
    status(pid, "Uid").get(1) == Some(&rustix::process::geteuid().as_raw().to_string())
}

pub(crate) fn is_in_other_network(pid: u32) -> bool {
    let namespaces = [format!("/proc/{pid}/ns/net"), "/proc/self/ns/net".to_owned()].map(fs::read_link);
    matches!(namespaces, [Ok(theirs), Ok(ours)] if theirs != ours)
}

/// Returns the environment that the program was started with. Later changes do not show.
pub(crate) fn environment(pid: u32) -> HashMap<OsString, OsString> {
    let bytes = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let variables = bytes.split(|&byte| byte == 0).filter_map(|variable| {
        let mut parts =
            variable.splitn(2, |&byte| byte == b'=').map(|part| OsStr::from_bytes(part).to_owned());
        Some((parts.next()?, parts.next()?))
    });
    variables.collect()
}

/// Returns the files that the process has mapped, which include its libraries.
pub(crate) fn mapped_files(pid: u32) -> Vec<PathBuf> {
    let maps = read(pid, "maps").unwrap_or_default();
    // The path is the last column, and the only one with a slash.
    let paths = maps.lines().filter_map(|line| Some(&line[line.find(" /")? + 1..]));
    paths.map(|path| path.trim_end_matches(" (deleted)").into()).collect()
}

#[cfg(test)]
mod tests {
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
        assert_eq!(inner_pid(pid), pid);
        assert_eq!(environment(pid)[OsStr::new("PMI_RANK")], "3");
        assert!(mapped_files(pid).contains(&fs::canonicalize("/bin/sh").unwrap()));
        child.wait().unwrap();
        assert_eq!(state(pid), State::Gone);
    }
}
