//! Runs each scenario over each core and network, and checks what the provider printed meanwhile.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;
use std::{env, fmt};

use crate::standin::{self, PROFILES};
use crate::{
    Core, Hosts, Job, Link, Missing, Stderr, check_paths, cuda, is_exhaustive, plugin, program, trial,
    trial_alone,
};
use anyhow::{Context, Result};
use libtest_mimic::Trial;
use serde::Deserialize;
use tempfile::TempDir;

use super::program::Program;
use super::warnings::Warnings;

const EXIT_SKIP: i32 = 77;
/// A scenario gets this long past its own deadline, at which it reports where it is stuck.
const WATCHDOG_MARGIN: Duration = Duration::from_secs(10);
/// As in `harness/main.c`.
const GUEST_SLOWNESS: u64 = 3;

/// These depend on the libfabric core, and run on each. The others take turns, unless `RSFAB_EXHAUSTIVE=1`.
const CORE_TOPICS: [&str; 6] =
    ["completion_queue", "newer_api", "endpoint", "event_queue", "footprint", "getinfo"];
/// These depend on the kernel's part of verbs, which the stand-in lacks. The others run in the slow guest under loss, or with `RSFAB_EXHAUSTIVE=1`.
const VERBS_TOPICS: [&str; 9] = [
    "changing_memory",
    "closing",
    "connected_traffic",
    "event_loops",
    "fork",
    "killed_peers",
    "rma",
    "siblings",
    "verbs_",
];

/// These runs are slow, and reach no code of their path that others do not. What they add is the protocol's logic,
/// which the simulator covers, and which the same scenario tries on another path or the stand-in. They need `RSFAB_EXHAUSTIVE=1`.
const REPETITIONS: &[&str] = &[
    "atomics::agree_with_c::lossy-verbs",
    "atomics::keep_all_four_orders::lossy-verbs",
    "closing::a_reopened_endpoint_is_a_new_peer::verbs",
    "closing::many_injects_then_close::verbs",
    "collectives::on_three_ranks::lossy-verbs",
    "delivery::an_exit_resends::lossy-verbs",
    "matching::random_traffic_follows_the_model::lossy",
    "messages::tagged_forms::lossy",
    "messages::tagged_forms::lossy-verbs",
    "messages::truncation::lossy-verbs",
    "rma::a_refused_inject_is_reported::verbs",
    "rma::many_in_flight_both_ways::lossy-verbs",
    "rma::targets_count_what_is_done_to_them::verbs",
    "siblings::all_talk_to_all::lossy-verbs",
    "siblings::all_talk_to_all::verbs",
    "siblings::each_counts_its_own_traffic::verbs",
    "siblings::each_has_its_own_key::verbs",
    "siblings::many_make_first_contact_at_once::verbs",
    "siblings::one_closes_under_the_traffic_of_the_others::lossy-verbs",
    "threads::control_calls_beside_a_thread_domain::udp",
    "threads::share_an_endpoint_and_its_queue::udp",
    "verify::finds_nothing_in_sound_traffic::lossy-verbs",
];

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
    /// The same, and every long transfer goes by the single copy.
    #[serde(rename = "single-copy")]
    SingleCopy,
    /// They take turns at the devices of the RDMA guest.
    Verbs,
    /// The same, and the link loses packets.
    #[serde(rename = "lossy-verbs")]
    LossyVerbs,
    /// Each rank has a host of its own, with stand-in adapters.
    Standin,
    /// The same, and the adapters lose datagrams.
    #[serde(rename = "lossy-standin")]
    LossyStandin,
}

impl Network {
    /// The path that the ranks must choose.
    fn path(self) -> &'static str {
        match self {
            Self::Shm | Self::SingleCopy => "shm",
            Self::Udp | Self::Lossy => "udp",
            Self::Verbs | Self::LossyVerbs | Self::Standin | Self::LossyStandin => "verbs",
        }
    }

    fn is_in_guest(self) -> bool {
        matches!(self, Self::Verbs | Self::LossyVerbs)
    }

    fn is_on_standin(self) -> bool {
        matches!(self, Self::Standin | Self::LossyStandin)
    }

    /// On verbs a short scenario may lose nothing that needs a resend, so that is not demanded.
    fn link(self) -> Link {
        if self == Self::Lossy { Link::Lossy } else { Link::Lossless }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Lossy => "lossy",
            Self::SingleCopy => "single-copy",
            Self::LossyVerbs => "lossy-verbs",
            Self::Standin => "standin",
            Self::LossyStandin => "lossy-standin",
            _ => self.path(),
        })
    }
}

/// What one run of a scenario has around it.
#[derive(Clone)]
struct Setup {
    network: Network,
    /// The make of the stand-in's adapters. It is `None` on the other networks.
    profile: Option<String>,
    core: Core,
}

impl fmt::Display for Setup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let network = self.network.to_string();
        let network = self.profile.as_ref().map_or(network.clone(), |name| network.replace("standin", name));
        write!(formatter, "{network}::{}", self.core)
    }
}

/// The CUDA driver that a scenario needs.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Driver {
    Any,
    Standin,
}

/// A line of `--list`; `harness/scenario.h` explains the fields.
#[derive(Clone, Deserialize)]
struct Scenario {
    name: String,
    seconds: u64,
    hosts: usize,
    profiles: Option<String>,
    driver: Option<Driver>,
    heavy: bool,
    greedy: bool,
    unprivileged: bool,
    networks: Vec<Network>,
    path: Option<String>,
    #[serde(flatten)]
    warnings: Warnings,
}

/// The scenarios on shared memory and UDP, and the audit of every scenario's warnings.
pub fn on_this_host(program: &Program) -> Result<Vec<Trial>> {
    let networks = [Network::Shm, Network::SingleCopy, Network::Udp, Network::Lossy];
    let mut trials = trials_on(&networks, &without_driver(program)?, program);
    let scenarios = list(program)?;
    trials.push(trial("warnings::no_scenario_allows_a_fault_that_it_does_not_provoke", move || {
        scenarios.iter().try_for_each(|scenario| scenario.warnings.audit().context(scenario.name.clone()))
    }));
    Ok(trials)
}

/// The scenarios on the stand-in adapters.
pub fn on_the_standin(program: &Program) -> Result<Vec<Trial>> {
    Ok(trials_on(&[Network::Standin, Network::LossyStandin], &without_driver(program)?, program))
}

/// The scenarios on soft-RoCE.
pub fn in_the_guest(program: &Program) -> Result<Vec<Trial>> {
    Ok(trials_on(&[Network::Verbs, Network::LossyVerbs], &without_driver(program)?, program))
}

/// The scenarios with device memory. The stand-in adapters can reach only the stand-in driver's.
pub fn with_device_memory(program: &Program) -> Result<Vec<Trial>> {
    let is_real = cuda::is_on_a_real_gpu();
    let mut scenarios = list(program)?;
    scenarios.retain(|scenario| scenario.driver.is_some_and(|driver| driver == Driver::Any || !is_real));
    let mut networks = vec![Network::Shm, Network::SingleCopy, Network::Udp, Network::Lossy];
    networks.extend((!is_real).then_some(Network::Standin));
    Ok(trials_on(&networks, &scenarios, program))
}

fn without_driver(program: &Program) -> Result<Vec<Scenario>> {
    Ok(list(program)?.into_iter().filter(|scenario| scenario.driver.is_none()).collect())
}

fn list(program: &Program) -> Result<Vec<Scenario>> {
    let listing = program.job("--list").run()?.success()?.stdout;
    listing.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

fn trials_on(networks: &[Network], scenarios: &[Scenario], program: &Program) -> Vec<Trial> {
    let mut numbered: Vec<_> = scenarios.iter().enumerate().collect();
    // The slow ones start first, so that the run does not end with one of them on an idle machine.
    numbered.sort_by_key(|(_, scenario)| !scenario.heavy);
    let mut trials = Vec::new();
    for (number, scenario) in numbered {
        for &network in scenario.networks.iter().filter(|network| networks.contains(network)) {
            for &core in scenario.cores(network, number) {
                for profile in scenario.profiles(network, number) {
                    let setup = Setup { network, profile: profile.map(str::to_owned), core };
                    trials.push(scenario.clone().into_trial(program.clone(), setup));
                }
            }
        }
    }
    trials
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
    /// Returns the cores to run it over on a network, which may be none. `number` is its place in the list.
    fn cores(&self, network: Network, number: usize) -> &'static [Core] {
        let is_exhaustive = is_exhaustive();
        let topic = self.name.split("::").next().unwrap_or_default();
        let bears_on_verbs = VERBS_TOPICS.iter().any(|start| topic.starts_with(start));
        let is_repetition = REPETITIONS.contains(&format!("{}::{network}", self.name).as_str());
        match network {
            _ if is_repetition && !is_exhaustive => &[],
            _ if self.driver.is_some() && cuda::is_on_a_real_gpu() => &[Core::Conda],
            Network::Shm if self.heavy => &[Core::Debian],
            Network::Shm if is_exhaustive || CORE_TOPICS.contains(&topic) => &Core::ALL,
            Network::Shm => &Core::ALL[number % Core::ALL.len()..][..1],
            Network::Verbs if !is_exhaustive && !bears_on_verbs => &[],
            Network::Standin if self.heavy && self.networks.contains(&Network::Shm) && !is_exhaustive => &[],
            // The others link the real libibverbs, and want more of it than the stand-in has.
            Network::Standin | Network::LossyStandin => &[Core::Intel],
            // Debian's core comes with a libibverbs that is old enough to hide pinned pages from a child needlessly.
            Network::Verbs if self.name == "changing_memory::across_a_fork" => &[Core::Debian],
            // Debian's core takes half a second longer to start.
            _ => &[Core::Conda],
        }
    }

    /// Returns the profiles to run it with on a network. `number` is its place in the list.
    fn profiles(&self, network: Network, number: usize) -> Vec<Option<&str>> {
        let turn = number + usize::from(network == Network::LossyStandin);
        match self.profiles.as_deref() {
            _ if !network.is_on_standin() => vec![None],
            None if !is_exhaustive() => vec![Some(PROFILES[turn % PROFILES.len()])],
            None | Some("all") => PROFILES.map(Some).into(),
            Some(names) => names.split(',').map(Some).collect(),
        }
    }

    fn into_trial(self, program: Program, setup: Setup) -> Trial {
        let name = format!("{}::{setup}", self.name);
        let is_greedy = self.greedy;
        let body = move || self.run(&program, &setup);
        if is_greedy { trial_alone(name, body) } else { trial(name, body) }
    }

    /// Puts the network around the scenario's job, and the watchdog.
    fn place(&self, job: Job, setup: &Setup) -> Result<Job> {
        let network = setup.network;
        let job = match &setup.profile {
            Some(profile) => standin::around(job, &["--profile", profile]),
            None => job,
        };
        let slowness = if network.is_in_guest() { GUEST_SLOWNESS } else { 1 };
        let job =
            job.timeout(Duration::from_secs(self.seconds * slowness + soak_seconds()?) + WATCHDOG_MARGIN);
        let hosts = Hosts::on_a_switch(self.hosts);
        // A scenario that runs only between hosts is about the network, and may filter single packets.
        let may_filter = network == Network::Lossy || !self.networks.contains(&Network::Shm);
        Ok(match network {
            Network::Shm | Network::SingleCopy => job,
            Network::Verbs | Network::LossyVerbs => job.in_guest(),
            Network::Standin | Network::LossyStandin => hosts.around(job)?,
            Network::Udp | Network::Lossy if may_filter => {
                program("nft")?;
                hosts.without_offload().around(job)?
            }
            Network::Udp | Network::Lossy => hosts.around(job)?,
        })
    }

    fn run(&self, program: &Program, setup: &Setup) -> Result<()> {
        let Setup { network, core, .. } = *setup;
        let mut job = program.scenario(&self.name, core)?.arg(network.to_string());
        if self.driver.is_some() {
            job = cuda::with_driver(job)?;
        }
        let copy = self.unprivileged.then(plugin_for_anyone).transpose()?;
        if let Some(dir) = &copy {
            job = job.env("FI_PROVIDER_PATH", dir.path());
        }
        let finished = self.place(job, setup)?.run()?;
        if finished.status.code() == Some(EXIT_SKIP) {
            return Err(Missing(finished.stderr.trim().to_owned()).into());
        }
        let finished = finished.success()?;
        if soak_seconds()? > 0 {
            print!("{}", finished.stdout);
        }
        self.judge(&finished.stderr, network).context(finished)
    }

    fn judge(&self, stderr: &str, network: Network) -> Result<()> {
        check_paths(stderr, self.path.as_deref().unwrap_or(network.path()), network.link())?;
        self.warnings.check(Stderr::parse(stderr)?.other_lines)
    }
}
