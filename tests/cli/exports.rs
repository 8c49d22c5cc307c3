//! `rsfab env`.

use std::fs;

use anyhow::{Result, ensure};
use rsfab_tests::mpi::{Mpi, judged};
use rsfab_tests::{Job, compile_c, plugin, repo, split_stats};

use crate::rig;

/// The MPI is detected, and gets nothing but the exports. Two ranks share each host, where it would rather use its
/// own shared memory, and the second host inherits no environment.
pub fn suffice(mpi: Mpi, options: &str) -> Result<()> {
    let program = compile_c(&format!("exchange-{mpi}"), mpi.compiler()?, &repo().join("tests/cli/c"), &[])?;
    let launcher = rig::launcher(mpi, &["host-a", "host-b"], 2);
    let line = format!(r#"eval "$("$RSFAB" env {options})" && {launcher} "$PROGRAM""#);
    let job = rig::with_module(rig::on_three_hosts("true", &line)?, mpi)?
        .env("PROGRAM", program)
        .env("FI_RSFAB_STATS", "1")
        // Only because ranks may outnumber cores.
        .env("OMPI_MCA_mpi_yield_when_idle", "1")
        .env("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1");
    judged(job.run()?, |job| {
        let counts = job.stdout.lines().filter_map(|line| line.split_once(" verified_bytes="));
        let verified = counts.map(|(_, bytes)| bytes.parse::<u64>()).sum::<Result<u64, _>>()?;
        ensure!(verified > 0, "nothing was verified");
        let (stats, _) = split_stats(&job.stderr)?;
        let received =
            |path| stats.iter().filter(|line| line.path == path).map(|line| line.received_bytes).sum::<u64>();
        let (shm, udp) = (received("shm"), received("udp"));
        ensure!(
            shm.min(udp) > 0 && shm + udp >= verified,
            "{verified} bytes arrived, {shm} by shm and {udp} by udp"
        );
        Ok(())
    })
}

pub fn finds_and_quotes_an_installed_plugin() -> Result<()> {
    let root = tempfile::tempdir()?;
    let prefix = root.path().join("it's $(echo a) \"prefix\"");
    let (command, folder) = (prefix.join("bin/rsfab"), prefix.join("lib/libfabric"));
    fs::create_dir_all(prefix.join("bin"))?;
    fs::copy(rig::command()?, &command)?;
    rig::expect(&Job::new(&command).args(["env", "mpich"]).run()?, 3, &["librsfab-fi.so is in none of"])?;

    fs::create_dir_all(&folder)?;
    std::os::unix::fs::symlink(plugin()?, folder.join("librsfab-fi.so"))?;
    let twice = r#"eval "$("$0" env mpich)" && eval "$("$0" env mpich)" && printf %s "$FI_PROVIDER_PATH""#;
    let job = Job::new("sh")
        .args(["-c", twice])
        .arg(&command)
        .env("FI_PROVIDER_PATH", "/other")
        .run()?
        .success()?;
    ensure!(job.stdout == format!("{}:/other", folder.display()), "{job}");
    Ok(())
}
