//! What `rsfab doctor` says of GPUs.

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rsfab_tests::{Finished, Job, cuda, plugin_dir, trial};
use serde_json::Value;

/// It is given no MPI to try.
fn doctor() -> Job {
    Job::new(plugin_dir().join("rsfab")).arg("doctor").behind(["env", "PATH=/nonexistent"])
}

fn gpus_of(job: Job) -> Result<(Vec<Value>, Finished)> {
    let finished = job.arg("--json").run()?;
    let report: Value = serde_json::from_str(&finished.stdout).with_context(|| finished.to_string())?;
    Ok((report["gpus"].as_array().context("the report has no GPUs")?.clone(), finished))
}

fn proves_each_gpu() -> Result<()> {
    let (gpus, finished) = gpus_of(cuda::with_driver(doctor())?)?;
    let works = |gpu: &Value| gpu["state"] == "works" && gpu["uses_ipc"] == true;
    ensure!(!gpus.is_empty() && gpus.iter().all(works), "{finished}");
    let text = cuda::with_driver(doctor())?.env("FI_HMEM_DISABLE_P2P", "1").run()?;
    ensure!(
        text.stdout.contains("works, staged") && text.stdout.contains("passes through the host"),
        "{text}"
    );
    Ok(())
}

fn names_what_is_wrong() -> Result<()> {
    for (oddity, phrase) in [
        ("old", "the CUDA driver is for CUDA 11.8"),
        ("cuMemAlloc_v2", "no transfer was tried on GPU 1: cannot allocate on GPU 1"),
        ("cuMemcpyDtoHAsync_v2", "FAULT: a transfer from GPU 0 failed: cannot copy device memory"),
    ] {
        let finished = cuda::with_standin(doctor())?.env("RSFAB_STANDIN_CUDA", oddity).run()?;
        ensure!(finished.stdout.contains(phrase), "expected {phrase:?}: {finished}");
    }
    Ok(())
}

pub(crate) fn trials() -> Vec<Trial> {
    vec![
        trial("doctor::proves_each_gpu", proves_each_gpu),
        trial("doctor::names_what_is_wrong", names_what_is_wrong),
    ]
}
