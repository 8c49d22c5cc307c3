//! Runs each scenario over each core, and checks what the provider printed meanwhile.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use regex::Regex;
use rsfab_tests::{Core, Missing, PathStats, plugin, split_stats, trial};
use serde::Deserialize;
use tempfile::TempDir;

use crate::program::Program;

/// The path that ranks on one host must choose.
const PATH_BETWEEN_RANKS: &str = "shm";
const EXIT_SKIP: i32 = 77;
/// A scenario gets this long past its own deadline, at which it reports where it is stuck.
const WATCHDOG_MARGIN: Duration = Duration::from_secs(10);

/// A line of `--list`; `harness/scenario.h` explains the fields.
#[derive(Clone, Deserialize)]
struct Scenario {
    name: String,
    seconds: u64,
    heavy: bool,
    unprivileged: bool,
    path: Option<String>,
    warns: Option<String>,
    may_warn: Option<String>,
}

pub(crate) fn trials(program: &Program) -> Result<Vec<Trial>> {
    let mut trials = Vec::new();
    for line in program.job("--list").run()?.success()?.stdout.lines() {
        let scenario: Scenario = serde_json::from_str(line)?;
        let cores = if scenario.heavy { &[Core::Debian][..] } else { &Core::ALL };
        for &core in cores {
            let (scenario, program) = (scenario.clone(), program.clone());
            trials.push(trial(format!("{}::{core}", scenario.name), move || scenario.run(&program, core)));
        }
    }
    Ok(trials)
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

impl Scenario {
    fn run(&self, program: &Program, core: Core) -> Result<()> {
        let mut job = program.scenario(&self.name, core)?;
        let copy = self.unprivileged.then(plugin_for_anyone).transpose()?;
        if let Some(dir) = &copy {
            job = job.env("FI_PROVIDER_PATH", dir.path());
        }
        let finished = job.timeout(Duration::from_secs(self.seconds) + WATCHDOG_MARGIN).run()?;
        if finished.status.code() == Some(EXIT_SKIP) {
            return Err(Missing(finished.stderr.trim().to_owned()).into());
        }
        let finished = finished.success()?;
        let (stats, warnings) = split_stats(&finished.stderr)?;
        self.check_path(&stats).and_then(|()| self.check_warnings(warnings)).context(finished)
    }

    fn check_path(&self, stats: &[PathStats]) -> Result<()> {
        let mut used: Vec<_> = stats
            .iter()
            .filter(|line| line.sent_messages + line.received_messages > 0)
            .map(|line| line.path.as_str())
            .collect();
        used.dedup();
        let as_expected = match self.path.as_deref().unwrap_or(PATH_BETWEEN_RANKS) {
            "any" => true,
            "none" => used.is_empty(),
            path => used == [path],
        };
        ensure!(as_expected, "the paths that carried traffic were {used:?}");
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
        ensure!(lines.is_empty(), "unexpected output: {lines:?}");
        Ok(())
    }
}
