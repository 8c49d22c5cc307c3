//! The CUDA driver under a job: the stand-in in `tests/cuda/standin`, or with `RSFAB_TEST_GPU=1` the host's own.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::{Job, compile_c, repo};

pub fn is_on_a_real_gpu() -> bool {
    env::var_os("RSFAB_TEST_GPU").is_some_and(|value| value == "1")
}

/// Builds the stand-in, and returns a folder in which it has the driver's names.
fn standin_folder() -> Result<PathBuf> {
    let arguments =
        ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wl,-z,defs,-soname,libcuda.so.1"];
    let library = compile_c("cuda-standin", Job::new("cc"), &repo().join("tests/cuda/standin"), &arguments)?;
    let folder = library.with_file_name("cuda");
    fs::create_dir_all(&folder)?;
    for name in ["libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"] {
        match symlink("../cuda-standin", folder.join(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            linked => linked.context("cannot name the stand-in driver")?,
        }
    }
    Ok(folder)
}

/// Returns what `LD_LIBRARY_PATH` needs for the driver under test. In a container that may be the only way to a real one.
pub fn driver_path() -> Result<OsString> {
    Ok(if is_on_a_real_gpu() {
        env::var_os("LD_LIBRARY_PATH").unwrap_or_default()
    } else {
        standin_folder()?.into()
    })
}

pub fn with_standin(job: Job) -> Result<Job> {
    Ok(job.with_libraries_from(standin_folder()?))
}

/// Gives a job the driver that is under test, and has rsfab offer `FI_HMEM`.
pub fn with_driver(job: Job) -> Result<Job> {
    let (job, path) = (job.env("FI_RSFAB_CUDA", "1"), driver_path()?);
    Ok(if path.is_empty() { job } else { job.with_libraries_from(path) })
}
