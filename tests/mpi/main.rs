//! Real MPI jobs over the built plugin, with each MPI's own shared memory off.

mod benchmarks;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use rsfab_tests::mpi::{Layout, Mpi, checker};
use rsfab_tests::trial;

fn trials(mpi: Mpi) -> Vec<Trial> {
    let mut trials = vec![
        trial(format!("{mpi}::threads"), move || checker::threads(mpi)),
        trial(format!("{mpi}::fails_without_the_plugin"), move || checker::fails_without_the_plugin(mpi)),
    ];
    let mut layouts = vec![
        ("2_ranks", Layout::OneHost { ranks: 2 }),
        ("8_ranks", Layout::OneHost { ranks: 8 }),
        ("two_hosts", Layout::TwoHosts { ranks_on_each: 2, loss_percent: 0 }),
    ];
    // Loss is mended below the MPI, so one is enough. This one runs every section.
    if mpi == Mpi::Mpich {
        layouts.push(("two_hosts_with_loss", Layout::TwoHosts { ranks_on_each: 2, loss_percent: 1 }));
    }
    for (name, layout) in layouts {
        trials.push(trial(format!("{mpi}::checker_on_{name}"), move || checker::all(mpi, layout).map(drop)));
    }
    if mpi.has_mpich_abi() {
        trials.push(trial(format!("{mpi}::imb_mpi1"), move || benchmarks::imb(mpi)));
        for osu in benchmarks::OSU {
            trials.push(trial(format!("{mpi}::osu_{}", osu.name), move || osu.run(mpi)));
        }
    }
    trials
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Ranks spin on the cores they are bound to, so jobs side by side would starve each other.
    arguments.test_threads.get_or_insert(1);
    libtest_mimic::run(&arguments, Mpi::ALL.into_iter().flat_map(trials).collect()).exit_code()
}
