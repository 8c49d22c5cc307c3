//! `rdma/fi_ext_rsfab.h`, from C.

use std::time::Duration;

use anyhow::{Result, ensure};
use rsfab_tests::{Core, Job};

use crate::stage::{Subject, compile};

const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn example(core: Core) -> Result<()> {
    let example = Job::new(compile("counters", "examples/counters.c")?).over_rsfab()?.on_core(core)?;
    for path in ["shm", "udp"] {
        let job = example.clone().env("FI_RSFAB_PATHS", path).timeout(TIMEOUT).run()?.success()?;
        ensure!(job.stdout == format!("path=none\npath={path} sent_messages=1 sent_bytes=1000\n"), "{job}");
    }
    Ok(())
}

pub(crate) fn edges() -> Result<()> {
    Subject::Own("extension").job()?.timeout(TIMEOUT).run()?.success().map(drop)
}
