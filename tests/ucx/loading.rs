//! What `ucx_info` makes of the plugin.

use anyhow::{Result, ensure};
use rsfab_tests::{Finished, Job, tool};

use crate::versions::Ucx;

fn devices(job: Job) -> Result<Finished> {
    job.arg("-d").without_env("FI_RSFAB_STATS").run()?.success()
}

fn listings(job: &Finished) -> usize {
    job.stdout.matches("Transport: rsfab").count()
}

pub fn is_listed(ucx: Ucx) -> Result<()> {
    let info = ucx.load(Job::new(ucx.program("ucx_info")?))?;
    for (paths, count) in [("all", 2), ("shm", 1), ("udp", 1)] {
        let job = devices(info.clone().env("FI_RSFAB_PATHS", paths))?;
        ensure!(
            listings(&job) == count && job.stderr.is_empty(),
            "expected {count} devices and no message: {job}"
        );
    }
    // This walks the configuration tables that the plugin has added to.
    let job = info.arg("-c").run()?.success()?;
    ensure!(job.stdout.contains("UCX_RSFAB_MAX_NUM_EPS"), "rsfab's table is missing: {job}");
    Ok(())
}

fn is_left_out_in_one_line(job: &Finished, start: &str) -> Result<()> {
    let has_said_why = job.stderr.lines().count() == 1 && job.stderr.starts_with(start);
    ensure!(has_said_why && listings(job) == 0 && job.stdout.contains("Transport: self"), "{job}");
    Ok(())
}

pub fn a_bad_setting_is_named(ucx: Ucx) -> Result<()> {
    let job = devices(ucx.load(Job::new(ucx.program("ucx_info")?))?.env("FI_RSFAB_PORTS", "many"))?;
    is_left_out_in_one_line(&job, "rsfab: FI_RSFAB_PORTS=\"many\" is not valid")
}

pub fn another_version_is_refused() -> Result<()> {
    let job = devices(Ucx::Debian.load(Job::new(tool("unsupported-ucx/bin/ucx_info")?))?)?;
    is_left_out_in_one_line(&job, "rsfab: UCX 1.20.")
}
