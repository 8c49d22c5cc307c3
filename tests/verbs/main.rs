//! The verbs path on a real stack: the provider's scenarios, MPI jobs and `rsfab compare`, between soft-RoCE devices in
//! one guest.

mod compare;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rsfab_tests::mpi::{Layout, Mpi, checker};
use rsfab_tests::provider::{Program, scenarios};
use rsfab_tests::{Job, guest, is_exhaustive, run_suite, trial};

/// The most that soft-RoCE puts in a packet.
const MTU: u64 = 4096;
/// These take each way that data can travel on verbs. The checker's other sections try the MPI's matching and
/// collectives, which do not depend on the path.
const SECTIONS: [&str; 3] = ["blocking", "one_sided", "allocated_window"];

fn packets_received() -> Result<Vec<u64>> {
    let counters = ["rxe0", "rxe1"]
        .map(|device| format!("/sys/class/infiniband/{device}/ports/1/hw_counters/rcvd_pkts"));
    let finished = Job::new("cat").args(counters).in_guest().run()?.success()?;
    finished.stdout.lines().map(|line| line.parse().context("a counter is not a number")).collect()
}

/// The devices' own counters must bear out rsfab's.
fn check_mpi(mpi: Mpi) -> Result<()> {
    let before = packets_received()?;
    let bytes = if is_exhaustive() {
        checker::all(mpi, Layout::RdmaGuest)?
    } else {
        checker::sections(mpi, Layout::RdmaGuest, &SECTIONS)?
    };
    let packets: Vec<u64> =
        packets_received()?.iter().zip(before).map(|(after, before)| after - before).collect();
    let is_enough = packets.iter().all(|&count| count > 0) && packets.iter().sum::<u64>() * MTU >= bytes;
    ensure!(is_enough, "the job verified {bytes} bytes, but the devices received {packets:?} packets");
    Ok(())
}

fn main() -> Result<ExitCode> {
    let mut trials = scenarios::in_the_guest(&Program::build()?)?;
    trials.extend(
        [
            ("openmpi4", Mpi::Open4),
            ("openmpi5", Mpi::Open5),
            ("impi", Mpi::Intel),
            ("mpich", Mpi::Mpich),
            ("ucx", Mpi::Open4OnUcx),
        ]
        .map(|(name, mpi)| trial(format!("{name}::checker_on_verbs"), move || check_mpi(mpi))),
    );
    trials.push(trial("compare::with_verbs_under_rxm", compare::with_verbs_under_rxm));
    // The jobs share the guest's links.
    let exit_code = run_suite(trials, 1);
    guest::stop()?;
    Ok(exit_code)
}
