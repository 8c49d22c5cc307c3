//! Safe wrappers around C libraries, system calls, and memory lent to the engine.
#![allow(unsafe_code)]

pub(crate) mod endpoint;
pub(crate) mod fabric;
pub(crate) mod gpu;
pub(crate) mod interfaces;
pub(crate) mod libraries;
pub(crate) mod mpi;
pub(crate) mod pmix;

use std::ffi::OsStr;
use std::fs;
use std::os::fd::{FromRawFd, RawFd};
use std::path::PathBuf;

use anyhow::{Context, Result};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

/// Loads a library for good, since it may start threads.
fn load(library: impl AsRef<OsStr>) -> Result<&'static Library> {
    // SAFETY: these are the libraries that a job would load, and so have constructors that are safe to run.
    Ok(Box::leak(Box::new(unsafe { Library::open(Some(library), RTLD_NOW | RTLD_GLOBAL) }?)))
}

/// Finds the file of a library that process `pid` has loaded, by the start of its name.
fn mapped_file(pid: u32, name_start: &str) -> Option<PathBuf> {
    let mut files = crate::process::mapped_files(pid).into_iter();
    files.find(|file| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(name_start)))
}

/// Returns a copy of a descriptor that the parent has left open.
pub(crate) fn inherited(descriptor: RawFd) -> Result<fs::File> {
    // SAFETY: the call checks the descriptor, and gives a new one that nothing else owns.
    match unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) } {
        -1 => Err(std::io::Error::last_os_error()).with_context(|| format!("descriptor {descriptor}")),
        // SAFETY: the descriptor is new, so nothing else owns it.
        copy => Ok(unsafe { fs::File::from_raw_fd(copy) }),
    }
}
