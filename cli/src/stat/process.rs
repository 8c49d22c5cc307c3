//! What /proc says of a process. It may have ended or be another user's, so every answer is optional.

use std::collections::HashMap;
use std::fs;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    Stopped,
    Traced,
    Gone,
}

fn read(pid: u32, file: &str) -> Option<String> {
    fs::read(format!("/proc/{pid}/{file}")).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

fn status(pid: u32, field: &str) -> Option<String> {
    let status = read(pid, "status")?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

pub fn state(pid: u32) -> State {
    match status(pid, "State").and_then(|state| state.chars().next()) {
        Some('T') => State::Stopped,
        Some('t') => State::Traced,
        // The first thread of a living process is a zombie too, if it has ended before the others.
        Some('Z') if status(pid, "Threads").as_deref() == Some("1") => State::Gone,
        Some(_) => State::Running,
        None => State::Gone,
    }
}

pub fn name(pid: u32) -> Option<String> {
    status(pid, "Name")
}

/// What the process calls itself, in its own PID namespace.
pub fn inner_pid(pid: u32) -> u32 {
    status(pid, "NSpid").and_then(|pids| pids.split_whitespace().last()?.parse().ok()).unwrap_or(pid)
}

/// Whether the caller's user runs it.
pub fn is_own(pid: u32) -> bool {
    let user = |pid| Some(status(pid, "Uid")?.split_whitespace().nth(1)?.to_owned());
    user(pid).is_some_and(|theirs| Some(theirs) == user(std::process::id()))
}

pub fn is_in_other_network(pid: u32) -> bool {
    let namespaces = [format!("/proc/{pid}/ns/net"), "/proc/self/ns/net".to_owned()].map(fs::read_link);
    matches!(namespaces, [Ok(theirs), Ok(ours)] if theirs != ours)
}

/// As it was when the program started.
pub fn environment(pid: u32) -> HashMap<String, String> {
    let all = read(pid, "environ").unwrap_or_default();
    all.split('\0')
        .filter_map(|entry| entry.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// The names of the mapped files, without their folders.
pub fn mapped_files(pid: u32) -> Vec<String> {
    let maps = read(pid, "maps").unwrap_or_default();
    maps.lines()
        .filter_map(|line| Some(line.rsplit_once('/')?.1.trim_end_matches(" (deleted)").to_owned()))
        .collect()
}
