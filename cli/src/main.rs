//! The `rsfab` command. Each subcommand is a module with an `Options` and a `run`.

mod manual;
#[expect(dead_code)]
mod output;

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
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, rsfab(1)
    #[command(hide = true)]
    Man,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    #[expect(unused_variables)]
    let format = if arguments.json { Format::Json } else { Format::Text };
    let outcome = match arguments.command {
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
