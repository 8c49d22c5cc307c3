//! Real MPI jobs over the built plugins: by the default recipes of `rsfab env`, and with all traffic through rsfab.
//!
//! Ranks spin on the cores that they are bound to, so most jobs run alone. In a flood, one rank mostly sleeps.
//!
//! `RSFAB_ALL_MPI_JOBS=1`, which `make conformance` sets, adds the slow and the repetitive ones.

mod benchmarks;
mod floods;

use std::env;
use std::process::ExitCode;

use benchmarks::PAIR;
use libtest_mimic::Trial;
use rsfab_tests::mpi::{Layout, Mpi, Recipe, checker, failed_start};
use rsfab_tests::{run_suite, trial, trial_alone};

const DISTANT_PAIR: Layout = Layout::TwoHosts { ranks_on_each: 1, loss_percent: 0 };

fn checker_on(mpi: Mpi, name: &str, layout: Layout) -> Trial {
    trial_alone(format!("{mpi}::checker_on_{name}"), move || checker::all(mpi, layout).map(drop))
}

fn section(mpi: Mpi, name: &str, layout: Layout, section: &'static str) -> Trial {
    trial_alone(format!("{mpi}::{name}"), move || checker::section(mpi, layout, section))
}

fn benchmarks_on_one_host(mpi: Mpi) -> impl Iterator<Item = Trial> {
    let imb = benchmarks::IMB
        .map(|imb| trial_alone(format!("{mpi}::imb_{}", imb.name), move || imb.run(mpi, PAIR)));
    let osu =
        benchmarks::OSU.map(|osu| trial_alone(format!("{mpi}::osu_{}", osu.name), move || osu.run(mpi)));
    imb.into_iter().chain(osu)
}

fn two_hosts(loss_percent: u8) -> Layout {
    Layout::TwoHosts { ranks_on_each: 2, loss_percent }
}

fn recipe_trials(mpi: Mpi, all: bool) -> Vec<Trial> {
    let checker_by = |recipe, name: &str, layout| {
        trial_alone(format!("{mpi}::{name}"), move || checker::all_by(recipe, mpi, layout).map(drop))
    };
    let section = |name: &str, layout, section| {
        trial_alone(format!("{mpi}::{name}"), move || {
            checker::section_by(Recipe::Default, mpi, layout, section)
        })
    };
    let mut trials = vec![
        checker_by(Recipe::Default, "recipe", PAIR),
        checker_by(Recipe::Default, "recipe_on_two_hosts", two_hosts(0)),
    ];
    let mut recipes = vec![Recipe::Default, Recipe::AllTraffic];
    if !mpi.has_mpich_abi() {
        trials.push(checker_by(Recipe::Libfabric, "recipe_without_ucx_on_two_hosts", two_hosts(0)));
        recipes.push(Recipe::Libfabric);
    }
    if all {
        trials.extend([
            checker_by(Recipe::Default, "recipe_with_8_ranks", Layout::OneHost { ranks: 8 }),
            section("recipe_threads_on_two_hosts", DISTANT_PAIR, "threads"),
            section("recipe_transposes_on_two_hosts", two_hosts(0), "transposes"),
            trial_alone(format!("{mpi}::recipe_known_faults"), move || {
                recipes.into_iter().try_for_each(|recipe| checker::finds_the_known_faults(recipe, mpi))
            }),
        ]);
    }
    trials
}

fn all_traffic_trials(mpi: Mpi, all: bool) -> Vec<Trial> {
    let mut trials = vec![
        section(mpi, "threads", PAIR, "threads"),
        trial(format!("{mpi}::fails_without_the_plugin"), move || failed_start::without_the_plugin(mpi)),
        checker_on(mpi, "2_ranks", PAIR),
        checker_on(mpi, "two_hosts", two_hosts(0)),
    ];
    // Open MPI yields the processor while it waits, which MPICH does not.
    if all || mpi == Mpi::Open5 {
        trials.push(checker_on(mpi, "8_ranks", Layout::OneHost { ranks: 8 }));
    }
    // Loss is mended below the MPI, so one is enough. This one runs every section.
    if mpi == Mpi::Mpich {
        trials.push(checker_on(mpi, "two_hosts_with_loss", two_hosts(1)));
    }
    if mpi == Mpi::Mpich || all && mpi.has_mpich_abi() {
        trials.extend(benchmarks_on_one_host(mpi));
    }
    if all {
        trials.extend([
            section(mpi, "threads_on_two_hosts", DISTANT_PAIR, "threads"),
            section(mpi, "alltoallw", Layout::OneHost { ranks: 4 }, "transposes"),
            section(mpi, "alltoallw_on_two_hosts", two_hosts(0), "transposes"),
        ]);
    }
    if all && mpi == Mpi::Intel {
        trials.extend(benchmarks::IMB.map(|imb| {
            trial_alone(format!("{mpi}::imb_{}_on_two_hosts", imb.name), move || imb.run(mpi, DISTANT_PAIR))
        }));
    }
    trials
}

fn main() -> ExitCode {
    let all = env::var_os("RSFAB_ALL_MPI_JOBS").is_some_and(|value| value == "1");
    let trials = Mpi::ALL
        .into_iter()
        .flat_map(|mpi| [recipe_trials(mpi, all), all_traffic_trials(mpi, all), floods::trials(mpi, all)]);
    run_suite(trials.flatten().collect(), 1)
}
