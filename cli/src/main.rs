//! The `rsfab` command. Each subcommand is a module with a `run`.

mod check;
mod compare;
mod doctor;
mod exports;
mod findings;
mod gpu_proof;
mod kvs;
mod limits;
mod manual;
mod measure;
mod mpi;
mod output;
mod plugins;
mod probe;
mod process;
mod stat;
mod status_line;
mod sys;
mod this_host;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use output::{Format, Verdict};

const EXIT_STATUS: &str = "Exit status:
  0  All is well, though there may be warnings
  1  A fault was found
  2  The command line is wrong
  3  The command could not do its work";
const COULD_NOT_WORK: u8 = 3;

/// Check and diagnose rsfab, the libfabric provider and UCX transport
#[derive(Parser)]
#[command(name = "rsfab", version = rsfab::BUILD, after_help = EXIT_STATUS)]
struct Arguments {
    /// Print JSON instead of tables
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check this host: software, paths, devices, limits and settings
    ///
    /// Loads the plugins into each libfabric, UCX and MPI that PATH and LD_LIBRARY_PATH lead to, and moves verified
    /// data over each path. Each MPI makes the calls that are known to go wrong. Every finding comes with its cure. No
    /// other host is contacted.
    Doctor,
    /// Test the paths between hosts, and find the host that is unreachable, slow or different
    ///
    /// Start it with mpiexec or srun, one process on each host; a second one also tests shared memory. Without a
    /// launcher, run `rsfab check --server` on one host and `rsfab check HOST` on another.
    Check(check::Options),
    /// Measure rsfab and the other libfabric providers between two hosts, and write a report
    ///
    /// Start it with mpiexec or srun, one process on each of two hosts. Without a launcher, run `rsfab compare
    /// --server` on one host and `rsfab compare HOST` on the other. It times checked messages through each provider
    /// that both hosts have, and prints a report in Markdown. A provider that crashes or hangs is named there.
    Compare(compare::Options),
    /// Print the exports that make an MPI really use rsfab
    ///
    /// Use it as: eval "$(rsfab env)". A second run replaces the first, and --undo takes it back. If it cannot set
    /// the MPI up, it prints exports with which no MPI starts.
    Env(exports::Options),
    /// Show what a running or stuck job waits for, without stopping it
    Stat(stat::Options),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, rsfab(1)
    #[command(hide = true)]
    Man,
    /// Drive one provider for compare
    #[command(hide = true)]
    CompareWorker,
    /// Run one of doctor's experiments
    #[command(hide = true, subcommand)]
    Probe(probe::Experiment),
}

fn main() -> ExitCode {
    let arguments = Arguments::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() {
            // The usage error matters more than a closed pipe.
            exports::refuse_if_meant().ok();
        }
        error.exit()
    });
    let format = if arguments.json { Format::Json } else { Format::Text };
    let outcome = match arguments.command {
        Command::Doctor => doctor::run(format),
        Command::Check(options) => check::run(options, format),
        Command::Compare(options) => compare::run(options, format),
        Command::CompareWorker => compare::serve(),
        Command::Env(options) => exports::run(options, format),
        Command::Probe(experiment) => probe::run(experiment),
        Command::Stat(options) => stat::run(&options, format),
        Command::Completions { shell } => manual::print_completions(shell),
        Command::Man => manual::print_page(),
    };
    match outcome {
        Ok(Verdict::Healthy) => ExitCode::SUCCESS,
        Ok(Verdict::Faulty) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("rsfab: {}", output::printable(&format!("{error:#}")));
            ExitCode::from(COULD_NOT_WORK)
        }
    }
}
