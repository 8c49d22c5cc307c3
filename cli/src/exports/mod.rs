//! `rsfab env`: the variables that make an MPI really use rsfab, as lines for a shell.

mod forwarding;
mod open_mpi;
mod param_file;
mod recipe;
mod shell;

use std::env;
use std::fmt::{self, Display};
use std::io::{self, IsTerminal};

use anyhow::{Context, Result, bail};
use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Args, ValueEnum};
use rsfab::settings::Settings;
use serde::Serialize;

use crate::mpi::{self, Kind, Mpi};
use crate::output::{self, Format, Verdict};
pub(crate) use recipe::Choice;
pub(crate) use shell::{Changes, Shell};

#[derive(Args)]
pub(crate) struct Options {
    /// By default, the MPI of the first mpiexec on PATH
    #[arg(ignore_case = true, value_parser = mpi_names())]
    mpi: Option<String>,
    #[command(flatten)]
    choice: Choice,
    /// Give the shell back the variables that it had before
    #[arg(long, conflicts_with_all = ["ucx", "libfabric", "all_traffic"])]
    undo: bool,
}

fn mpi_names() -> PossibleValuesParser {
    let either = PossibleValue::new("openmpi").help("The first Open MPI on PATH");
    Kind::value_variants().iter().filter_map(Kind::to_possible_value).chain([either]).into()
}

#[derive(Serialize)]
struct Exports {
    #[serde(skip_serializing_if = "Option::is_none")]
    mpi: Option<Kind>,
    variables: recipe::Variables,
    unset: Vec<String>,
}

impl Exports {
    fn new(mpi: Option<Kind>, changes: Changes) -> Self {
        let unset =
            changes.iter().filter(|(_, value)| value.is_none()).map(|(name, _)| name.clone()).collect();
        let variables = changes.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        Self { mpi, variables, unset }
    }
}

/// An unquoted `eval $(rsfab env)` joins the lines, so there are no comments, and `unset` ends with a semicolon.
impl Display for Exports {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if !self.unset.is_empty() {
            writeln!(out, "unset {};", self.unset.join(" "))?;
        }
        self.variables
            .iter()
            .try_for_each(|(name, value)| writeln!(out, "export {name}={}", shell_words::quote(value)))
    }
}

pub(crate) fn run(options: Options, format: Format) -> Result<Verdict> {
    let exports = Shell::read().and_then(|shell| exports_for(&options, &shell));
    if exports.is_err() && !options.undo && format == Format::Text {
        print_refusal()?;
    }
    format.print(&exports?)?;
    Ok(Verdict::Healthy)
}

fn exports_for(options: &Options, shell: &Shell) -> Result<Exports> {
    if options.undo {
        return Ok(Exports::new(None, shell.undoing()));
    }
    if let Err(bad) = Settings::from_environment() {
        bail!("{}", Vec::from_iter(bad.iter().map(ToString::to_string)).join("; "));
    }
    let ignore_case = true;
    let (kind, installed) = match options.mpi.as_deref().map(|name| Kind::from_str(name, ignore_case)) {
        Some(Ok(kind)) => (kind, kind.is_open_mpi().then(|| mpi::find(|other| other == kind)).flatten()),
        // `openmpi` is the one name that stands for more than one kind.
        Some(Err(_)) => {
            let mpi = mpi::find(Kind::is_open_mpi)
                .context("no Open MPI is on PATH; load its module, or name openmpi4 or openmpi5")?;
            (mpi.kind, Some(mpi))
        }
        None => {
            let mpi =
                Mpi::detect().context("cannot tell which MPI to set up; name it, as in `rsfab env mpich`")?;
            (mpi.kind, Some(mpi))
        }
    };
    Ok(Exports::new(Some(kind), changes_for(kind, installed.as_ref(), options.choice, shell)?))
}

/// Returns the changes that take `shell` from where it is to the recipe for an MPI.
pub(crate) fn changes_for(
    kind: Kind,
    installed: Option<&Mpi>,
    choice: Choice,
    shell: &Shell,
) -> Result<Changes> {
    shell.setting(recipe::choose(kind, installed, choice, shell)?)
}

/// Prints the refusal if a command line that did not parse looks like one of `rsfab env`.
pub(crate) fn refuse_if_meant() -> Result<()> {
    let words = Vec::from_iter(env::args_os().skip(1));
    let subcommand = words.iter().find(|word| !word.as_encoded_bytes().starts_with(b"-"));
    if subcommand.is_some_and(|word| word == "env") && !words.iter().any(|word| word == "--json") {
        print_refusal()?;
    }
    Ok(())
}

/// Prints exports with which no MPI starts. `eval` does not see this command's status, so a job script would otherwise
/// go on, over the MPI's own transport.
fn print_refusal() -> Result<()> {
    if io::stdout().is_terminal() {
        return Ok(());
    }
    let changes = Shell::read().and_then(|shell| shell.setting(recipe::refusal()));
    let changes = changes
        .unwrap_or_else(|_| recipe::refusal().into_iter().map(|(name, value)| (name, Some(value))).collect());
    output::print(&format!("{}; false\n", Exports::new(None, changes).to_string().trim_end()))
}
