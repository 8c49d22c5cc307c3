//! Experiments that can crash or hang. Each runs in a child, as the hidden `rsfab probe`, and answers in JSON.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail};
use clap::Subcommand;
use rsfab::settings::{Misspelt, Settings};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use wait_timeout::ChildExt;

use crate::findings::EngineWarnings;
use crate::measure::{self, Figures};
use crate::output::{self, Verdict};
use crate::plugins;
use crate::sys::endpoint::Endpoint;
use crate::sys::hosts::{self, Loaded};

const TIME_LIMIT: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(10);
/// Libraries print too.
const ANSWER_MARK: &str = "rsfab probe answer: ";
/// With these an MPI would join the job that the command itself was started in.
const LAUNCHER_VARIABLES: [&str; 4] = ["PMI_", "PMIX_", "SLURM_", "OMPI_MCA_ess"];

#[derive(Subcommand)]
pub enum Experiment {
    Plugin {
        file: PathBuf,
    },
    Libfabric {
        file: PathBuf,
    },
    Ucx {
        file: PathBuf,
    },
    Mpi {
        file: PathBuf,
    },
    /// The one in FI_RSFAB_PATHS
    Path,
}

#[derive(Serialize, Deserialize)]
pub struct PathProof {
    /// `None` if an endpoint does not get this path.
    pub figures: Option<Figures>,
    pub offered_addresses: Vec<IpAddr>,
    pub offered_gid: Option<IpAddr>,
    pub warnings: Vec<String>,
}

pub fn run(experiment: Experiment) -> Result<Verdict> {
    match experiment {
        Experiment::Plugin { file } => answer(hosts::plugin(&file)),
        Experiment::Libfabric { file } => answer(hosts::libfabric(&file)),
        Experiment::Ucx { file } => answer(hosts::ucx(&file)),
        Experiment::Mpi { file } => answer(crate::sys::mpi::wrong_results(&file)),
        Experiment::Path => answer(prove_path()),
    }
}

fn answer(outcome: Result<impl Serialize>) -> Result<Verdict> {
    let json = serde_json::to_string(&outcome.map_err(|error| format!("{error:#}")))?;
    output::print(&format!("\n{ANSWER_MARK}{json}\n"))?;
    Ok(Verdict::Healthy)
}

fn prove_path() -> Result<PathProof> {
    let warnings = EngineWarnings::collect();
    let settings = Settings::from_environment().map_err(|bad| anyhow!(bad[0].clone()))?;
    let (mut one, mut other) = (Endpoint::open(settings.clone())?, Endpoint::open(settings.clone())?);
    let (name, other_name) = (one.name, other.name);
    let figures = name.paths().contains(settings.paths).then(|| {
        thread::scope(|scope| {
            let served = scope.spawn(|| measure::meet(&mut other, name, false, PATIENCE));
            let figures = measure::meet(&mut one, other_name, true, PATIENCE)?;
            served.join().map_err(|_| anyhow!("the other end panicked"))?.map(|_| figures)
        })
    });
    Ok(PathProof {
        figures: figures.transpose()?,
        offered_addresses: name.addresses().map(|address| address.ip()).collect(),
        offered_gid: name.queue().map(|queue| queue.gid.to_canonical()),
        warnings: warnings.take(),
    })
}

/// Runs a command under the time limit, and gives all that it printed.
pub fn output_of(command: &mut Command) -> Result<String> {
    // A grandchild could hold a pipe open.
    let mut file = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
    let mut child =
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file.try_clone()?).spawn()?;
    let Some(status) = child.wait_timeout(TIME_LIMIT)? else {
        child.kill()?;
        bail!("it was still running after {} s", TIME_LIMIT.as_secs());
    };
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes).into_owned();
    if status.success() { Ok(text) } else { bail!("it ended with {status}{}", last_words(&text)) }
}

/// The line that best explains a failure, after a colon: rsfab's own if there is one.
pub fn last_words(output: &str) -> String {
    let mut lines = output.lines().map(str::trim).filter(|line| !line.starts_with(ANSWER_MARK));
    let own = lines.clone().find(|line| line.starts_with("rsfab: "));
    let line = own.or_else(|| lines.find(|line| line.contains(char::is_alphabetic)));
    line.map(|line| format!(": {:.300}", line.trim_start_matches("rsfab: "))).unwrap_or_default()
}

/// A child that runs an experiment.
pub struct Probe {
    command: Command,
}

impl Probe {
    /// Bad settings are left out, so that each is one finding and does not fail every experiment.
    pub fn new(experiment: &str, file: Option<&Path>) -> Self {
        let mut command = Command::new("/proc/self/exe");
        command
            .args(["probe", experiment])
            .args(file)
            .env_remove("FI_LOG_LEVEL")
            .env_remove("FI_RSFAB_STATS");
        for bad in Settings::from_environment().err().unwrap_or_default() {
            command.env_remove(format!("{}{}", rsfab::settings::PREFIX, bad.name));
        }
        for variable in Misspelt::all() {
            command.env_remove(variable.name);
        }
        // The transport keeps out of a UCX that has not asked for it.
        if experiment == "ucx" {
            command.env("UCX_TLS", "rsfab");
        }
        for (name, _) in env::vars_os() {
            if LAUNCHER_VARIABLES.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())) {
                command.env_remove(name);
            }
        }
        Self { command }
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// The answer, and all that was printed.
    pub fn run<T: DeserializeOwned>(mut self) -> Result<(T, String)> {
        let output = output_of(&mut self.command)?;
        let json = output.lines().find_map(|line| line.strip_prefix(ANSWER_MARK));
        let json = json.with_context(|| format!("it ended early{}", last_words(&output)))?;
        let answer = serde_json::from_str::<Result<T, String>>(json)?.map_err(|error| anyhow!(error))?;
        Ok((answer, output))
    }

    /// `None` unsets a variable.
    pub fn changed(
        mut self,
        changes: impl IntoIterator<Item = (impl AsRef<OsStr>, Option<impl AsRef<OsStr>>)>,
    ) -> Self {
        for (name, value) in changes {
            match value {
                Some(value) => self.command.env(name, value),
                None => self.command.env_remove(name),
            };
        }
        self
    }

    /// Has an MPI's launcher start the experiment, in the same environment.
    pub fn launched_by(mut self, mut launcher: Command) -> Result<Self> {
        launcher.arg(env::current_exe()?).args(self.command.get_args());
        let direct = std::mem::replace(&mut self.command, launcher);
        Ok(self.changed(direct.get_envs()))
    }
}

/// The variable that makes a library load a plugin.
pub type Way<'a> = (&'static str, &'a Path);

pub struct Loading<'a> {
    pub library: Loaded,
    /// `None` if the environment suffices as it is.
    pub way: Option<Way<'a>>,
    pub output: String,
}

/// Tries each way until one works. If none does, gives the last attempt.
pub fn try_loading<'a>(probe: impl Fn() -> Probe, ways: &[Option<Way<'a>>]) -> Result<Loading<'a>> {
    let mut last = None;
    for &way in ways {
        let probe = way.into_iter().fold(probe(), |probe, (name, value)| probe.env(name, value));
        let (library, output) = probe.run::<Loaded>()?;
        if last.insert(Loading { library, way, output }).library.offers_rsfab {
            break;
        }
    }
    last.context("there is no way to try")
}

/// UCX 1.13 has no plugin path.
pub fn ucx_ways(plugin: &Path) -> [Option<Way<'_>>; 2] {
    [Some(("UCX_PLUGIN_PATH", plugins::folder_of(plugin))), Some(("LD_PRELOAD", plugin))]
}
