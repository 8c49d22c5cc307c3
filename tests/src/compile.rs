//! Builds the suites' C programs.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::Result;
use walkdir::WalkDir;

use crate::{Job, repo};

const FLAGS: [&str; 7] = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g", "-Wall", "-Wextra", "-Werror"];
/// A program may include headers from these folders, besides its own.
const SHARED_HEADERS: [&str; 4] = ["tests/c", "tests/cuda", "tests/standin", "capi/ofi/include"];

/// Compiles every `.c` file under `sources` into one program, unless some suite has done so since the last change.
///
/// `compiler` is a job such as `Job::new("cc")`; `arguments` follow the sources, as libraries must.
pub fn compile_c(name: &str, compiler: Job, sources: &Path, arguments: &[&str]) -> Result<PathBuf> {
    let dir = std::env::current_exe()?.with_file_name("c-programs");
    fs::create_dir_all(&dir)?;
    let program = dir.join(name);
    let fresh = dir.join(format!("{name}.new"));
    let stamp = dir.join(format!("{name}.stamp"));
    let job = compiler.args(FLAGS).args(files_under(sources, "c")?).arg("-o").arg(&fresh).args(arguments);
    let digest = digest_of(&job, sources)?;

    // Tests and suites run side by side, and all but the first wait here.
    let lock = File::create(dir.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !program.exists() || !fs::read_to_string(&stamp).is_ok_and(|stamped| stamped == digest) {
        job.run()?.success()?;
        // The previous build may be executing, so it is replaced and not overwritten.
        fs::rename(fresh, &program)?;
        fs::write(stamp, digest)?;
    }
    Ok(program)
}

/// Changes with the command line, and with every file of this repository that the compiler can read.
fn digest_of(job: &Job, sources: &Path) -> Result<String> {
    let mut inputs = [files_under(sources, "c")?, files_under(sources, "h")?].concat();
    for folder in SHARED_HEADERS {
        inputs.extend(files_under(&repo().join(folder), "h")?);
    }
    let mut hasher = DefaultHasher::new();
    job.to_string().hash(&mut hasher);
    for input in inputs {
        fs::read(input)?.hash(&mut hasher);
    }
    Ok(hasher.finish().to_string())
}

fn files_under(root: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let entries = WalkDir::new(root).sort_by_file_name().into_iter();
    let mut files = entries.map(|entry| Ok(entry?.into_path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension() == Some(OsStr::new(extension)));
    Ok(files)
}
