//! `rsfab compare`, between network namespaces, with libfabric's socket providers as the others.

use std::fs;

use anyhow::{Context, Result, ensure};
use rsfab_tests::mpi::Mpi;
use rsfab_tests::{Core, Finished, Job, compile_c, repo};
use serde_json::{Value, json};

use crate::rig::{self, entries, expect, on_three_hosts, report};

const BRIEF: &str = "--sizes 8,5001 --time 0.001";

/// The server runs on host-b with its own settings, and leads. Only the client's report is kept.
fn without_launcher(servers_settings: &str, servers_options: &str, clients_options: &str) -> Result<Job> {
    let line = format!(
        r#""$AGENT" host-b {servers_settings} "$RSFAB" compare --server {servers_options} >/dev/null &
           "$RSFAB" compare host-b {clients_options}; status=$?; wait $!; [ $? = $status ] && exit $status"#
    );
    on_three_hosts("true", &line)
}

fn under_launcher(hosts: &[&str], options: &str) -> Result<Finished> {
    let line = format!(r#"{} "$RSFAB" compare {options}"#, rig::launcher(Mpi::Mpich, hosts, 1));
    rig::with_module(on_three_hosts("true", &line)?, Mpi::Mpich)?.on_core(Core::Conda)?.run()
}

fn provider<'a>(report: &'a Value, name: &str) -> Result<&'a Value> {
    entries(report, "providers")
        .find(|one| one["name"] == name)
        .with_context(|| format!("no {name}: {report}"))
}

pub(crate) fn writes_a_report_under_a_launcher() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("report.md");
    let options = format!("{BRIEF} --rounds 2 --timeout 60 --json --output {}", file.display());
    let job = under_launcher(&["host-a", "host-b"], &options)?;
    expect(&job, 0, &[])?;
    let report = report(&job)?;
    ensure!(provider(&report, "rsfab")?["paths"] == json!(["udp"]), "{job}");
    ensure!(provider(&report, "tcp")?["domains"] == json!(["eth0", "eth0"]), "{job}");
    ensure!(provider(&report, "shm").is_err(), "shm does not reach another host: {job}");
    ensure!(entries(&report, "rows").count() == 4, "{job}");
    for row in entries(&report, "rows") {
        for name in ["rsfab", "tcp", "udp;ofi_rxd"] {
            let rounds = entries(&row["figures"][name], "rounds");
            ensure!(rounds.filter(|figure| figure.as_f64() > Some(0.0)).count() == 2, "{name}: {job}");
        }
    }
    let markdown = fs::read_to_string(file)?;
    let ratio = format!("| {:.2} ", report["rows"][0]["ratio"]["of_medians"].as_f64().context("no ratio")?);
    for phrase in ["between host-a and host-b", "measured over udp", "## Bandwidth", "MTU 1500", &ratio] {
        ensure!(markdown.contains(phrase), "no {phrase:?} in:\n{markdown}");
    }
    Ok(())
}

pub(crate) fn outlives_broken_providers() -> Result<()> {
    let sources = repo().join("tests/cli/faults");
    let faults = compile_c("faults.so", Job::new("cc"), &sources, &["-shared", "-fPIC"])?;
    let settings = format!("LD_PRELOAD={} CRASHES_AT_START=sockets HANGS=udp DAMAGES=tcp", faults.display());
    let options = format!("{BRIEF} --rounds 1 --timeout 8 --providers sockets,udp,tcp,absent --json");
    let job = without_launcher(&settings, &options, &options)?.run()?;
    expect(&job, 0, &["no other provider was measured"])?;
    let report = report(&job)?;
    for (name, failure) in [
        ("sockets", "while it looked for devices: on host-b, it ended with signal: 6"),
        ("udp;ofi_rxd", "in the ping-pong of 4.9 KiB: on both hosts, it did not finish in 8 s"),
        ("tcp;ofi_rxm", "on host-a, a message arrived damaged"),
        ("absent", "it offers no endpoint"),
    ] {
        let said = provider(&report, name)?["failure"].as_str().unwrap_or_default();
        ensure!(said.contains(failure), "{name} should have failed with {failure:?}: {job}");
    }
    let measured = report["rows"][3]["figures"].as_object().context("no figures")?;
    ensure!(measured.keys().eq(["rsfab"]), "{job}");
    Ok(())
}

pub(crate) fn fails_if_rsfab_does() -> Result<()> {
    let options = format!("{BRIEF} --rounds 1 --timeout 60 --providers tcp");
    let job = without_launcher("FI_RSFAB_IFACE=absent0 FI_OPX_JOB_KEY=hush", &options, &options)?.run()?;
    ensure!(!job.stdout.contains("hush") && !job.stdout.contains("Ratio"), "{job}");
    expect(&job, 1, &["**Fault:** rsfab failed", "FI_RSFAB_IFACE", "FI_OPX_JOB_KEY", "## Latency"])
}

pub(crate) fn names_hosts_with_different_libraries() -> Result<()> {
    let folder = Core::Conda.library_dir()?.context("this core has no folder")?;
    let options = format!("{BRIEF} --rounds 1 --timeout 60 --providers tcp");
    let job =
        without_launcher(&format!("LD_LIBRARY_PATH={}", folder.display()), &options, &options)?.run()?;
    expect(&job, 0, &["different copies of libfabric", "it is tcp on one host, but tcp;ofi_rxm on the other"])
}

pub(crate) fn refuses_bad_usage() -> Result<()> {
    expect(&rig::rsfab()?.arg("compare").run()?, 3, &["start `rsfab compare` with mpiexec or srun"])?;
    for (option, advice) in [
        ("--sizes=8,0", "from 1 to 1G"),
        ("--sizes=2G", "from 1 to 1G"),
        ("--time=nan", "from 0.001"),
        ("--rounds=0", "1..=1000"),
        ("--providers=^tcp", "fi_info -l"),
    ] {
        expect(&rig::rsfab()?.args(["compare", option]).run()?, 2, &[advice])?;
    }
    expect(&under_launcher(&["host-a", "host-b", "host-c"], "")?, 3, &["needs two processes", "but has 3"])?;
    expect(&without_launcher("", "--rounds 2", "")?.run()?, 3, &["different options"])?;
    expect(&without_launcher("", "", "--output /absent/a.md")?.run()?, 3, &["cannot write /absent/a.md"])
}
