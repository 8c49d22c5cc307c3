//! The stand-in for libibverbs and its adapters, in `tests/standin`.

use std::path::PathBuf;

use anyhow::Result;

use crate::{Job, repo};

/// The makes of adapter that can carry traffic. There is also `efa`, which is only listed.
pub const PROFILES: [&str; 5] = ["mlx5", "roce", "irdma", "bnxt_re", "hfi1"];

/// Returns the folder that it has been built in.
fn build() -> Result<String> {
    Ok(Job::new(repo().join("scripts/standin")).arg("--build").run()?.success()?.stdout.trim_end().to_owned())
}

/// Builds the stand-in, and returns its libibverbs.
pub fn library() -> Result<PathBuf> {
    Ok(PathBuf::from(build()?).join("lib/libibverbs.so.1"))
}

/// Builds the stand-in, and returns the compiler's arguments for linking the calls of `standin.h`.
pub fn link_with_controls() -> Result<[String; 2]> {
    let folder = build()?;
    Ok([format!("{folder}/libstandin.so"), format!("-Wl,-rpath,{folder}")])
}

/// Puts `scripts/standin` with these options around a job. The [`Hosts`](crate::Hosts) go around the result.
pub fn around(job: Job, options: &[&str]) -> Job {
    job.behind(options).behind([repo().join("scripts/standin")])
}
