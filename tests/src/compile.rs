//! Builds the suites' C programs.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{env, fs};

use anyhow::{Result, anyhow};
use walkdir::WalkDir;

use crate::Job;

const FLAGS: [&str; 7] = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g", "-Wall", "-Wextra", "-Werror"];

/// Compiles every `.c` file under `sources` into one program, once per run for each `name`.
///
/// `compiler` is a job such as `Job::new("cc")`; `arguments` follow the sources, as libraries must.
pub fn compile_c(name: &str, compiler: Job, sources: &Path, arguments: &[&str]) -> Result<PathBuf> {
    static BUILT: LazyLock<Mutex<HashMap<String, Result<PathBuf, String>>>> = LazyLock::new(Mutex::default);
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    let outcome = built
        .entry(name.to_owned())
        .or_insert_with(|| build(name, compiler, sources, arguments).map_err(|error| format!("{error:#}")));
    outcome.clone().map_err(|error| anyhow!(error))
}

fn build(name: &str, compiler: Job, sources: &Path, arguments: &[&str]) -> Result<PathBuf> {
    let dir = env::current_exe()?.with_file_name("c-programs");
    fs::create_dir_all(&dir)?;
    let entries = WalkDir::new(sources).sort_by_file_name().into_iter();
    let mut files = entries.map(|entry| Ok(entry?.into_path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension() == Some(OsStr::new("c")));

    // Renamed into place, because another run may be executing the previous build.
    let scratch = tempfile::tempdir_in(&dir)?;
    let (fresh, program) = (scratch.path().join(name), dir.join(name));
    compiler.args(FLAGS).args(files).arg("-o").arg(&fresh).args(arguments).run()?.success()?;
    fs::rename(fresh, &program)?;
    Ok(program)
}
