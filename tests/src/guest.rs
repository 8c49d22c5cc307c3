//! The emulated guest with soft-RoCE devices. It boots for the first job, and takes jobs through a shared folder.

use std::env;
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tempfile::TempDir;
use wait_timeout::ChildExt;

use crate::{Missing, program, repo, tool};

/// For booting, and for what the guest does around a job.
const MARGIN: Duration = Duration::from_secs(180);
const LIFETIME_SECONDS: &str = "1800";
/// With more, each spins in the guest's kernel whenever the host has descheduled another, and soft-RoCE resends packets
/// that were not lost. `GUEST_CPUS` overrides it.
const CPUS: &str = "1";

static GUEST: Mutex<Option<Guest>> = Mutex::new(None);

struct Guest {
    emulator: Child,
    folder: TempDir,
    jobs: usize,
}

pub fn check_needs() -> Result<(), Missing> {
    program("qemu-system-x86_64")?;
    tool("rdma-guest/initrd.cpio").map(drop)
}

impl Guest {
    fn boot() -> Result<Self> {
        check_needs()?;
        let folder = tempfile::tempdir()?;
        let console = File::create(folder.path().join("console"))?;
        let emulator = Command::new(repo().join("scripts/rdma-guest"))
            .arg(repo().join("tests/verbs/serve"))
            .env_remove("LD_LIBRARY_PATH")
            .env("GUEST_SHARE", folder.path())
            .env("GUEST_SECONDS", LIFETIME_SECONDS)
            .env("GUEST_CPUS", env::var_os("GUEST_CPUS").unwrap_or(CPUS.into()))
            .stdin(Stdio::null())
            .stdout(console.try_clone()?)
            .stderr(console)
            .spawn()?;
        Ok(Self { emulator, folder, jobs: 0 })
    }

    fn submit(&mut self, script: &str) -> Result<()> {
        self.jobs += 1;
        let draft = self.folder.path().join("draft");
        fs::write(&draft, script)?;
        Ok(fs::rename(draft, self.folder.path().join(self.jobs.to_string()))?)
    }

    fn read(&self, name: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(self.folder.path().join(name)).ok()?).into_owned())
    }
}

/// Runs a shell command, one at a time since they share the links. Returns its status, output and errors.
pub(crate) fn run(command: &str, timeout: Duration) -> Result<(ExitStatus, String, String)> {
    let mut slot = GUEST.lock().unwrap_or_else(PoisonError::into_inner);
    let guest = match &mut *slot {
        Some(guest) => guest,
        none => none.insert(Guest::boot()?),
    };
    guest.submit(&format!("exec timeout -k 3 {} env {command}", timeout.as_secs()))?;
    let (start, job) = (Instant::now(), guest.jobs);
    loop {
        if let Some(code) =
            guest.read(&format!("{job}.status")).and_then(|text| text.trim().parse::<i32>().ok())
        {
            let [stdout, stderr] =
                ["out", "err"].map(|part| guest.read(&format!("{job}.{part}")).unwrap_or_default());
            return Ok((ExitStatus::from_raw(code << 8), stdout, stderr));
        } else if guest.emulator.try_wait()?.is_some() || start.elapsed() > timeout + MARGIN {
            bail!("the guest has stopped: {}", guest.read("console").unwrap_or_default());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Shuts the guest down, if it was booted.
pub fn stop() -> Result<()> {
    if let Some(mut guest) = GUEST.lock().unwrap_or_else(PoisonError::into_inner).take() {
        guest.submit("")?;
        guest.emulator.wait_timeout(MARGIN)?;
    }
    Ok(())
}
