//! `rsfab check`, between network namespaces.

use anyhow::{Result, ensure};
use rsfab_tests::mpi::Mpi;
use rsfab_tests::{Finished, program};

use crate::rig::{self, entries, expect, on_three_hosts, report};

const HOSTS: [&str; 3] = ["host-a", "host-b", "host-c"];
/// Long enough for a busy machine, where no pair is meant to fail.
const PATIENT: &str = "--timeout 30";

fn on_every_host(setup: &str, options: &str) -> Result<Finished> {
    let line = format!(r#"{} "$RSFAB" check {options}"#, rig::launcher(Mpi::Mpich, &HOSTS, 1));
    rig::with_module(on_three_hosts(setup, &line)?, Mpi::Mpich)?.run()
}

pub(crate) fn under(mpi: Mpi) -> Result<()> {
    let line = format!(r#"{} "$RSFAB" check --json {PATIENT}"#, rig::launcher(mpi, &HOSTS[..2], 2));
    let job = rig::with_module(on_three_hosts("true", &line)?, mpi)?.run()?;
    let report = report(&job)?;
    for (from, to, path) in [(0, 0, "shm"), (0, 1, "udp"), (1, 0, "udp"), (1, 1, "shm")] {
        let mut links = entries(&report, "links");
        let is_there =
            links.any(|link| link["from"] == from && link["to"] == to && link["figures"]["path"] == path);
        ensure!(is_there, "no {path} from host {from} to {to}: {job}");
    }
    expect(&job, 0, &["host-b"])
}

pub(crate) fn as_server_and_client() -> Result<()> {
    // A stray caller comes first, and must not end the server.
    let line = format!(
        r#""$AGENT" host-b "$RSFAB" check --server {PATIENT} &
           until bash -c 'echo hello >/dev/tcp/host-b/7463' 2>/dev/null; do sleep 0.1; done
           "$RSFAB" check host-b {PATIENT} && wait $!"#
    );
    let job = on_three_hosts("true", &line)?.run()?;
    ensure!(job.stdout.matches("BANDWIDTH").count() == 2, "both ends should report: {job}");
    expect(&job, 0, &["ignoring", "udp", "1 host-a"])
}

pub(crate) fn says_what_it_lacks() -> Result<()> {
    expect(&rig::rsfab()?.arg("check").run()?, 3, &["mpiexec or srun"])?;
    let job = on_three_hosts("true", r#""$RSFAB" check host-b:7000 --timeout 1"#)?.run()?;
    expect(&job, 3, &["cannot connect to host-b:7000", "--server"])
}

pub(crate) fn names_a_firewalled_host() -> Result<()> {
    program("nft")?;
    let firewall =
        "nft 'table inet wall { chain in { type filter hook input priority 0; meta l4proto udp drop; }; }'";
    let job = on_every_host(firewall, "--timeout 4")?;
    expect(&job, 1, &["FAILED", "host-c cannot be reached", "1 fault,"])
}

pub(crate) fn names_a_slow_host_that_differs() -> Result<()> {
    program("tc")?;
    let throttle =
        "ip link set eth0 mtu 1400 && tc qdisc add dev eth0 root tbf rate 50mbit burst 128k latency 200ms";
    let job = on_every_host(throttle, PATIENT)?;
    expect(&job, 1, &["host-c is slow: bandwidth", "MTU differs: 1400 on host-c, but 1500 on host-a, host-b"])
}

pub(crate) fn names_a_host_without_an_endpoint() -> Result<()> {
    let line = format!(r#"{} "$RSFAB" check {PATIENT}"#, rig::launcher(Mpi::Mpich, &HOSTS, 1));
    let job = on_three_hosts("ip link set eth0 down && ip link set eth0 name odd0 up", &line)?;
    let job = rig::with_module(job, Mpi::Mpich)?.env("FI_RSFAB_IFACE", "eth0").run()?;
    expect(&job, 1, &["host-c cannot open an endpoint: FI_RSFAB_IFACE", "udp", "1 fault,"])
}
