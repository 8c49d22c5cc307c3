//! `rsfab doctor`.

use std::fs;
use std::io::ErrorKind;

use anyhow::{Result, ensure};
use rsfab_tests::mpi::Mpi;
use rsfab_tests::{Job, program};

use crate::rig::{self, entries, expect, report};

/// With no MPI in sight.
fn doctor() -> Result<Job> {
    Ok(rig::rsfab()?.arg("doctor").env("PATH", without_mpi()?))
}

/// A folder with only what the rig itself runs.
fn without_mpi() -> Result<std::path::PathBuf> {
    let folder = std::env::current_exe()?.with_file_name("only-sh");
    fs::create_dir_all(&folder)?;
    match std::os::unix::fs::symlink("/bin/sh", folder.join("sh")) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(folder),
    }
}

pub(crate) fn proves_a_healthy_host() -> Result<()> {
    program("ucx_info")?;
    let job = doctor()?.arg("--json").run()?.success()?;
    let report = report(&job)?;
    for name in ["shm", "udp"] {
        let works =
            entries(&report, "paths").any(|path| path["name"] == name && path["figures"]["path"] == name);
        ensure!(works, "no data went over {name}: {job}");
    }
    for name in ["libfabric", "UCX"] {
        let loads =
            entries(&report, "software").any(|entry| entry["name"] == name && entry["loads_rsfab"] == true);
        ensure!(loads, "{name} did not load its plugin: {job}");
    }
    ensure!(
        entries(&report, "interfaces").any(|entry| entry["name"] == "lo" && entry["mtu"] == 65536),
        "{job}"
    );
    ensure!(job.stderr.is_empty(), "progress is only for a terminal: {job}");
    Ok(())
}

pub(crate) fn starts(mpi: Mpi) -> Result<()> {
    let path = format!("{}:{}", rig::mpi_folder(mpi)?.display(), without_mpi()?.display());
    let job = rig::with_module(doctor()?, mpi)?.env("PATH", path).arg("--json").run()?.success()?;
    let report = report(&job)?;
    let name = match mpi {
        Mpi::Intel => "Intel MPI",
        Mpi::Mpich => "MPICH",
        Mpi::Mvapich => "MVAPICH",
        _ => "Open MPI",
    };
    ensure!(entries(&report, "software").any(|entry| entry["name"] == name), "no {name}: {job}");
    ensure!(
        entries(&report, "software").all(|entry| entry["loads_rsfab"] == true || entry["name"] == "UCX"),
        "{job}"
    );
    Ok(())
}

/// The same MPI is faulty or healthy by how it is set up.
pub(crate) fn finds_wrong_results(mpi: Mpi) -> Result<()> {
    let path = format!("{}:{}", rig::mpi_folder(mpi)?.display(), without_mpi()?.display());
    let after = |options| -> Result<_> {
        let line = format!(r#"eval "$("$0" env {options})" && "$0" doctor"#);
        Job::new("/bin/sh").args(["-c", &line]).arg(rig::command()?).env("PATH", &path).run()
    };
    let matched = "MPI_Mrecv into a strided type gives [0, 0, 0, 0, 0] instead of [1, 0, 0, 0, 2]";
    let window = "MPI_Win_allocate_shared failed";
    let faults: &[_] = match mpi {
        Mpi::Open4 => &[matched, window, "MPI_Alltoallw from types at an offset gives", "3 faults"],
        Mpi::Open5 => &[matched, window, "2 faults"],
        _ => &["MPI_Comm_split_type gives 1 of the 2 ranks on this host", "1 fault,"],
    };
    expect(&after("--all-traffic")?, 1, faults)?;
    let healthy = after("")?;
    ensure!(!healthy.stdout.contains("rsfab env"), "it was not tried as it is set up: {healthy}");
    expect(&healthy, 0, &["no faults"])
}

pub(crate) fn names_bad_and_misspelt_settings() -> Result<()> {
    let job = doctor()?.env("FI_RSFAB_PORTS", "many\x1b[2J").env("FI_RSFAB_VERFY", "1").run()?;
    ensure!(!job.stdout.contains('\x1b'), "a control character got through: {job}");
    expect(
        &job,
        1,
        &["FI_RSFAB_PORTS=\"many", "a range such as", "did you mean FI_RSFAB_VERIFY?", "2 faults"],
    )
}

pub(crate) fn names_a_broken_plugin_and_path() -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("librsfab-fi.so"), "cut short")?;
    let job = doctor()?.env("FI_PROVIDER_PATH", folder.path()).env("FI_RSFAB_IFACE", "absent0").run()?;
    expect(
        &job,
        1,
        &["librsfab-fi.so does not load", "the udp path does not work: FI_RSFAB_IFACE matches no"],
    )
}
