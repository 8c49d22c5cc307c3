//! Experiments that can crash or hang. Each runs in a child, as the hidden `rsfab probe`, and answers in JSON.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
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
use crate::gpu_proof;
use crate::measure::{self, Figures, Order};
use crate::output::{self, Verdict};
use crate::plugins;
use crate::sys::endpoint::Endpoint;
use crate::sys::libraries::{self, Loaded};

const TIME_LIMIT: Duration = Duration::from_secs(30);
const PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// A process that is stuck in a driver outlasts even `SIGKILL`, and is left behind after this long.
pub(crate) const TIME_TO_END: Duration = Duration::from_secs(5);
/// This starts the line of the answer, since the libraries that an experiment loads may print lines too.
pub(crate) const ANSWER_MARK: &str = "rsfab probe answer: ";
/// This starts each line that `FI_RSFAB_STATS` asks for.
pub(crate) const STATS_MARK: &str = "rsfab: stats ";
/// With these an MPI would join the job that the command itself was started in.
const LAUNCHER_VARIABLES: [&str; 4] = ["PMI_", "PMIX_", "SLURM_", "OMPI_MCA_ess"];

#[derive(Subcommand)]
pub(crate) enum Experiment {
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
    /// Move data over the path in FI_RSFAB_PATHS
    Path,
    Gpus,
    /// The second process of the last
    GpuEcho {
        ordinal: usize,
        peer: String,
    },
}

/// The answer of [`Experiment::Path`].
#[derive(Serialize, Deserialize)]
pub(crate) struct PathProof {
    /// This is `None` if an endpoint does not get the path at all.
    pub figures: Option<Figures>,
    pub offered_addresses: Vec<IpAddr>,
    pub offered_gid: Option<IpAddr>,
    pub warnings: Vec<String>,
}

pub(crate) fn run(experiment: Experiment) -> Result<Verdict> {
    match experiment {
        Experiment::Plugin { file } => answer(libraries::plugin(&file)),
        Experiment::Libfabric { file } => answer(libraries::libfabric(&file)),
        Experiment::Ucx { file } => answer(libraries::ucx(&file)),
        Experiment::Mpi { file } => answer(crate::sys::mpi::wrong_results(&file)),
        Experiment::Path => answer(prove_path()),
        Experiment::Gpus => answer(gpu_proof::prove()),
        Experiment::GpuEcho { ordinal, peer } => gpu_proof::echo(ordinal, &peer).map(|()| Verdict::Healthy),
    }
}

/// Prints an outcome for the parent to read.
pub(crate) fn answer(outcome: Result<impl Serialize>) -> Result<Verdict> {
    let json = serde_json::to_string(&outcome.map_err(|error| format!("{error:#}")))?;
    output::print(&format!("\n{ANSWER_MARK}{json}\n"))?;
    Ok(Verdict::Healthy)
}

/// Reads what [`answer`] has printed after its mark.
pub(crate) fn parse_answer<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str::<Result<T, String>>(json)?.map_err(|error| anyhow!(error))
}

/// A child process, which is killed when this is dropped.
pub(crate) struct OwnedChild(pub Child);

impl Drop for OwnedChild {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait_timeout(TIME_TO_END);
    }
}

fn prove_path() -> Result<PathProof> {
    let warnings = EngineWarnings::collect();
    let settings = Settings::from_environment().map_err(|bad| anyhow!(bad[0].clone()))?;
    let mut one = Endpoint::open(settings.clone())?;
    let mut other = Endpoint::open(settings.clone())?;
    let name = one.name;
    let other_name = other.name;
    let figures = name.paths().contains(settings.paths).then(|| {
        thread::scope(|scope| {
            let served =
                scope.spawn(|| measure::both_ways(&mut other, name, Order::ReceiveFirst, PEER_TIMEOUT));
            let figures = measure::both_ways(&mut one, other_name, Order::SendFirst, PEER_TIMEOUT)?;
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
pub(crate) fn output_of(command: &mut Command) -> Result<String> {
    // The output goes to a file, because a grandchild could hold a pipe open for ever.
    let file = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
    let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file.try_clone()?).spawn()?;
    wait_for_output(child, file, TIME_LIMIT)
}

/// Waits for a child that prints to `file`. An MPI's launcher can hang after a rank has said why it failed, so the
/// output also explains a timeout.
fn wait_for_output(mut child: Child, mut file: File, time_limit: Duration) -> Result<String> {
    let status = child.wait_timeout(time_limit)?;
    if status.is_none() {
        child.kill()?;
    }
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes).into_owned();
    match status {
        Some(status) if status.success() => Ok(text),
        Some(status) => bail!("it ended with {status}{}", explanation(&text)),
        None => bail!("it was still running after {} s{}", time_limit.as_secs(), explanation(&text)),
    }
}

/// Returns a colon and the line of `output` that best explains a failure, which is rsfab's own if there is one. It
/// returns nothing if no line has words.
pub(crate) fn explanation(output: &str) -> String {
    let is_routine = |line: &str| line.starts_with(ANSWER_MARK) || line.starts_with(STATS_MARK);
    let mut lines = output.lines().map(str::trim).filter(|line| !is_routine(line));
    let own = lines.clone().find(|line| line.starts_with("rsfab: "));
    let line = own.or_else(|| lines.find(|line| line.contains(char::is_alphabetic)));
    line.map(|line| format!(": {:.300}", line.trim_start_matches("rsfab: "))).unwrap_or_default()
}

/// A child process that will run an experiment. It is built like a `Command`, and started by [`Self::run`].
pub(crate) struct Probe {
    command: Command,
}

impl Probe {
    /// Prepares an experiment. Bad settings are left out, so that each is one finding and does not fail every
    /// experiment.
    pub(crate) fn new(experiment: &str, file: Option<&Path>) -> Self {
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

    pub(crate) fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Runs the experiment, and returns its answer and all that it printed.
    pub(crate) fn run<T: DeserializeOwned>(mut self) -> Result<(T, String)> {
        let output = output_of(&mut self.command)?;
        let json = output.lines().find_map(|line| line.strip_prefix(ANSWER_MARK));
        let json = json.with_context(|| format!("it ended early{}", explanation(&output)))?;
        Ok((parse_answer(json)?, output))
    }

    /// Changes the child's environment. A value of `None` unsets its variable.
    pub(crate) fn changed(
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
    pub(crate) fn launched_by(mut self, mut launcher: Command) -> Result<Self> {
        launcher.arg(env::current_exe()?).args(self.command.get_args());
        let direct = std::mem::replace(&mut self.command, launcher);
        Ok(self.changed(direct.get_envs()))
    }
}

/// A way to make a library load a plugin: an environment variable, and the path to put in it.
#[derive(Clone, Copy)]
pub(crate) struct LoadMethod<'a> {
    pub variable: &'static str,
    pub path: &'a Path,
}

/// The outcome of one attempt to make a library load a plugin.
pub(crate) struct Loading<'a> {
    pub library: Loaded,
    /// This is `None` if the environment was left as it is.
    pub method: Option<LoadMethod<'a>>,
    pub output: String,
}

/// Tries each method until one works. If none does, it returns the last attempt.
pub(crate) fn try_loading<'a>(
    new_probe: impl Fn() -> Probe,
    methods: &[Option<LoadMethod<'a>>],
) -> Result<Loading<'a>> {
    let mut last = None;
    for &method in methods {
        let mut probe = new_probe();
        if let Some(LoadMethod { variable, path }) = method {
            probe = probe.env(variable, path);
        }
        let (library, output) = probe.run::<Loaded>()?;
        let loading = Loading { library, method, output };
        if loading.library.lists_rsfab {
            return Ok(loading);
        }
        last = Some(loading);
    }
    last.context("there is no way to try")
}

/// Returns the ways to load the UCX transport. Before 1.22 UCX has no plugin path, so the plugin is preloaded there.
pub(crate) fn ucx_methods(plugin: &Path) -> [Option<LoadMethod<'_>>; 2] {
    [
        Some(LoadMethod { variable: "UCX_PLUGIN_PATH", path: plugins::folder_of(plugin) }),
        Some(LoadMethod { variable: "LD_PRELOAD", path: plugin }),
    ]
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_timeout_names_the_cause_that_was_printed() {
        let mut file = tempfile::tempfile().unwrap();
        writeln!(file, "starting\nrsfab: stats pid=1\nrsfab: no interface matches").unwrap();
        let child = Command::new("sleep").arg("60").spawn().unwrap();
        let error = wait_for_output(child, file, Duration::ZERO).unwrap_err();
        assert_eq!(error.to_string(), "it was still running after 0 s: no interface matches");
    }
}
