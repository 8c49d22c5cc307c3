//! The stand-in for libibverbs and its adapters, in `tests/standin`.

use anyhow::Result;

use crate::{Job, repo};

/// The makes of adapter that can carry traffic. There is also `efa`, which is only listed.
pub const PROFILES: [&str; 5] = ["mlx5", "roce", "irdma", "bnxt_re", "hfi1"];

/// Builds the stand-in, and returns the compiler's arguments for linking the calls of `standin.h`.
pub fn link_with_controls() -> Result<[String; 2]> {
    let built = Job::new(repo().join("scripts/standin")).arg("--build").run()?.success()?.stdout;
    let folder = built.trim_end();
    Ok([format!("{folder}/libstandin.so"), format!("-Wl,-rpath,{folder}")])
}

/// Puts `scripts/standin` with these options around a job. The [`Hosts`](crate::Hosts) go around the result.
pub fn around(job: Job, options: &[&str]) -> Job {
    job.behind(options).behind([repo().join("scripts/standin")])
}
