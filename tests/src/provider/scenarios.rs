//! Runs each scenario over each core and network, and checks what the provider printed meanwhile.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::RwLock;
use std::time::Duration;
use std::{env, fmt};

use crate::{Core, Missing, PathStats, guest, namespaces, plugin, program, split_stats, trial};
use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use regex::Regex;
use serde::Deserialize;
use tempfile::TempDir;

use super::program::Program;

const EXIT_SKIP: i32 = 77;
/// A scenario gets this long past its own deadline, at which it reports where it is stuck.
const WATCHDOG_MARGIN: Duration = Duration::from_secs(10);
/// As in `harness/main.c`.
const GUEST_SLOWNESS: u64 = 3;

/// These depend on the libfabric core, and run on each. The others take turns, unless `RSFAB_EXHAUSTIVE=1`.
const CORE_TOPICS: [&str; 5] = ["completion_queue", "endpoint", "event_queue", "footprint", "getinfo"];
/// These reach code that only verbs runs. The others run in the slow guest under loss, or with `RSFAB_EXHAUSTIVE=1`.
const VERBS_TOPICS: [&str; 9] = [
    "changing_memory",
    "closing",
    "contexts",
    "event_loops",
    "fork",
    "killed_peers",
    "region_attributes",
    "rma",
    "verbs_",
];

/// Scenarios share it, and a greedy one has it to itself.
static MACHINE: RwLock<()> = RwLock::new(());

/// What lies between the ranks.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Network {
    /// Each rank has a host of its own.
    Udp,
    /// The same, and the hosts lose packets.
    Lossy,
    /// They share a host.
    Shm,
    /// They take turns at the devices of the RDMA guest.
    Verbs,
    /// The same, and the link loses packets.
    #[serde(rename = "lossy-verbs")]
    LossyVerbs,
}

impl Network {
    /// The path that the ranks must choose.
    fn path(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Udp | Self::Lossy => "udp",
            Self::Verbs | Self::LossyVerbs => "verbs",
        }
    }

    fn is_in_guest(self) -> bool {
        self.path() == "verbs"
    }

    fn check_needs(self) -> Result<(), Missing> {
        if self.path() == "udp" {
            namespaces()?;
            program("ip")?;
            program("nft")?;
        }
        Ok(())
    }
}

impl fmt::Display for Network {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Lossy => "lossy",
            Self::LossyVerbs => "lossy-verbs",
            _ => self.path(),
        })
    }
}

/// A line of `--list`; `harness/scenario.h` explains the fields.
#[derive(Clone, Deserialize)]
struct Scenario {
    name: String,
    seconds: u64,
    heavy: bool,
    greedy: bool,
    unprivileged: bool,
    networks: Vec<Network>,
    path: Option<String>,
    warns: Option<String>,
    may_warn: Option<String>,
}

/// Those that need the RDMA guest, or all the others.
pub fn trials(program: &Program, in_guest: bool) -> Result<Vec<Trial>> {
    let mut trials = Vec::new();
    let is_exhaustive = std::env::var_os("RSFAB_EXHAUSTIVE").is_some_and(|value| value == "1");
    for (index, line) in program.job("--list").run()?.success()?.stdout.lines().enumerate() {
        let scenario: Scenario = serde_json::from_str(line)?;
        for &network in scenario.networks.iter().filter(|network| network.is_in_guest() == in_guest) {
            let topic = scenario.name.split("::").next().unwrap_or_default();
            let cores = match network {
                Network::Shm if scenario.heavy => &[Core::Debian],
                Network::Shm if is_exhaustive || CORE_TOPICS.contains(&topic) => &Core::ALL[..],
                Network::Shm => &Core::ALL[index % Core::ALL.len()..][..1],
                Network::Verbs
                    if !is_exhaustive && !VERBS_TOPICS.iter().any(|start| topic.starts_with(start)) =>
                {
                    &[]
                }
                // Debian's takes half a second longer to start.
                _ => &[Core::Conda],
            };
            for &core in cores {
                let (scenario, program) = (scenario.clone(), program.clone());
                let name = format!("{}::{network}::{core}", scenario.name);
                let place = (scenario.greedy, !scenario.heavy);
                trials.push((place, trial(name, move || scenario.run(&program, network, core))));
            }
        }
    }
    // The slow first and the greedy last, so that few wait with the machine idle.
    trials.sort_by_key(|(place, _)| *place);
    Ok(trials.into_iter().map(|(_, trial)| trial).collect())
}

/// A copy of the plugin for a user who may not enter the repository.
fn plugin_for_anyone() -> Result<TempDir> {
    let (dir, plugin) = (tempfile::tempdir()?, plugin()?);
    let copy = dir.path().join(plugin.file_name().context("the plugin has no name")?);
    fs::copy(&plugin, &copy)?;
    for path in [dir.path(), &copy] {
        fs::set_permissions(path, Permissions::from_mode(0o755))?;
    }
    Ok(dir)
}

/// The length asked of `scenarios/soak.c`, which reads the same variable, or 0.
fn soak_seconds() -> Result<u64> {
    env::var("RSFAB_TEST_SECONDS")
        .map_or(Ok(0), |text| text.parse().context("RSFAB_TEST_SECONDS is no count"))
}

impl Scenario {
    fn run(&self, program: &Program, network: Network, core: Core) -> Result<()> {
        network.check_needs()?;
        let _turn = (self.greedy.then(|| MACHINE.write()), (!self.greedy).then(|| MACHINE.read()));
        let mut job = program.scenario(&self.name, core)?.arg(network.to_string());
        let copy = self.unprivileged.then(plugin_for_anyone).transpose()?;
        if let Some(dir) = &copy {
            job = job.env("FI_PROVIDER_PATH", dir.path());
        }
        let slowness = if network.is_in_guest() { GUEST_SLOWNESS } else { 1 };
        let job = if network.is_in_guest() { job.in_guest() } else { job };
        let seconds = self.seconds * slowness + soak_seconds()?;
        let finished = job.timeout(Duration::from_secs(seconds) + WATCHDOG_MARGIN).run()?;
        if finished.status.code() == Some(EXIT_SKIP) {
            return Err(Missing(finished.stderr.trim().to_owned()).into());
        }
        let finished = finished.success()?;
        if soak_seconds()? > 0 {
            print!("{}", finished.stdout);
        }
        let (stats, warnings) = split_stats(&finished.stderr)?;
        self.check_path(network, &stats).and_then(|()| self.check_warnings(warnings)).context(finished)
    }

    fn check_path(&self, network: Network, stats: &[PathStats]) -> Result<()> {
        let mut used: Vec<_> = stats
            .iter()
            .filter(|line| line.sent_messages + line.received_messages > 0)
            .map(|line| line.path.as_str())
            .collect();
        used.sort_unstable();
        used.dedup();
        let as_expected = match self.path.as_deref().unwrap_or(network.path()) {
            "any" => true,
            "none" => used.is_empty(),
            paths => used.join(",") == paths,
        };
        ensure!(as_expected, "the paths that carried traffic were {used:?}");
        let has_resent = stats.iter().any(|line| line.resent_packets > Some(0));
        ensure!(network != Network::Lossy || has_resent, "nothing was resent, so nothing was lost");
        Ok(())
    }

    fn check_warnings(&self, mut lines: Vec<&str>) -> Result<()> {
        if let Some(pattern) = &self.warns {
            let (required, before) = (Regex::new(pattern)?, lines.len());
            lines.retain(|line| !required.is_match(line));
            ensure!(before - lines.len() == 1, "expected exactly one warning like {pattern}");
        }
        if let Some(pattern) = &self.may_warn {
            let allowed = Regex::new(pattern)?;
            lines.retain(|line| !allowed.is_match(line));
        }
        lines.retain(|line| !guest::excuses(line));
        ensure!(lines.is_empty(), "unexpected output: {lines:?}");
        Ok(())
    }
}
