//! `rsfab compare`: measures rsfab and the other libfabric providers between two hosts, and writes a report.
//!
//! The two ranks never load a provider themselves. Each starts a `worker` for that, and they stay in step as a `pair`.

mod child;
mod figures;
mod host;
mod pair;
mod provider;
mod report;
mod traffic;
mod worker;

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, value_parser};
use serde::{Deserialize, Serialize};

use crate::kvs::Meeting;
use crate::output::{Format, Verdict};
use crate::status_line::StatusLine;
use child::Worker;
use host::Host;
use pair::{Pair, StepFailed, survive};
use report::Report;
use traffic::{Measurement, Pattern};
use worker::Request;
pub(crate) use worker::serve;

const RSFAB: &str = "rsfab";
const LARGEST_SIZE: u64 = 1 << 30;

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    meeting: Meeting,
    /// Also write the report to this file, in Markdown
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    plan: Plan,
}

/// What is measured, which must be the same on both hosts.
#[derive(Args, Clone, PartialEq, Serialize, Deserialize)]
struct Plan {
    /// Compare with only these providers, such as psm3,'verbs;ofi_rxm'
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = provider_name)]
    providers: Vec<String>,
    /// The sizes of the messages, up to 1G
    #[arg(long, value_name = "BYTES,...", value_delimiter = ',', value_parser = size)]
    #[arg(default_value = "8,256,4K,16K,64K,256K,1M,4M")]
    sizes: Vec<usize>,
    /// How often each provider is measured
    #[arg(long, value_name = "COUNT", default_value_t = 5, value_parser = value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The least time, in seconds, over which each figure of a round is taken
    #[arg(long, value_name = "SECONDS", default_value = "0.1", value_parser = seconds)]
    time: Duration,
    /// How many seconds a step may overrun before its provider has failed
    #[arg(long, value_name = "SECONDS", default_value = "20", value_parser = seconds)]
    timeout: Duration,
}

fn provider_name(text: &str) -> Result<String> {
    // libfabric would take a leading ^ as "all but".
    let is_name = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-;".contains(c));
    ensure!(is_name, "give a name that `fi_info -l` lists, or two joined by a semicolon");
    Ok(text.to_owned())
}

fn size(text: &str) -> Result<usize> {
    let size = parse_size::Config::new().with_binary().parse_size(text).ok();
    let size = size.filter(|size| (1..=LARGEST_SIZE).contains(size));
    Ok(size.context("give a size from 1 to 1G, such as 8 or 64K")? as usize)
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).context("give a number from 0.001 to 3600")
}

impl Plan {
    fn measurements(&self) -> impl Iterator<Item = Measurement> {
        let over_sizes = |pattern| self.sizes.iter().map(move |&size| Measurement { pattern, size });
        [Pattern::PingPong, Pattern::Stream].into_iter().flat_map(over_sizes)
    }

    /// A measurement's last batch can fall short of the time more than once, and is then repeated.
    fn longest_step(&self) -> Duration {
        self.timeout + 8 * self.time
    }
}

pub(crate) fn run(options: Options, format: Format) -> Result<Verdict> {
    let store = options.meeting.join("compare", options.plan.longest_step())?;
    let is_reporter = options.meeting.is_reporter(&store);
    let mut pair = Pair::new(store);
    let verdict = match survive(compare(&mut pair, &options, is_reporter))? {
        _ if !is_reporter => Ok(Verdict::Healthy),
        Ok(report) => deliver(&report, &options, format),
        Err(reason) => Err(anyhow!(reason)),
    };
    // No rank may exit before the report is out, because a launcher ends the whole job when any rank fails.
    pair.store.finalize()?;
    verdict
}

fn compare(pair: &mut Pair, options: &Options, is_reporter: bool) -> Result<Report> {
    let plan = &options.plan;
    let refuse = |reason: String| Err(StepFailed(reason).into());
    if pair.store.size != 2 {
        return refuse(format!("compare needs two processes, one on each host, but has {}", pair.store.size));
    }
    let [one, other] = pair.exchange(Ok(rsfab::BUILD.to_owned()))?;
    if one != other {
        return refuse(format!("one host has rsfab {one}, and the other {other}"));
    }
    if pair.exchange(Ok(plan.clone()))?.iter().any(|theirs| theirs != plan) {
        return refuse(
            "the two hosts were given different options; only --output and --json may differ".into(),
        );
    }
    // A file that cannot be written should not cost the minutes of measuring.
    let file = options.output.as_ref().filter(|_| is_reporter);
    pair.exchange(file.map_or(Ok(()), |file| {
        let opened = File::options().append(true).create(true).open(file);
        opened.map(drop).with_context(|| format!("cannot write {}", file.display()))
    }))?;

    let library = Worker::start(None).and_then(|mut worker| worker.ask(&Request::Describe, plan.timeout));
    let hosts = pair.exchange(library.context("cannot use libfabric").and_then(Host::describe))?;
    let mut providers = provider::find(pair, plan, &hosts)?;
    let status_line = is_reporter.then(|| StatusLine);
    let count = providers.len();
    for round in 0..plan.rounds as usize {
        // Each round starts with another provider, so that none always has the same place.
        for index in (round..round + count).map(|turn| turn % count) {
            let provider = &mut providers[index];
            if provider.failure.is_none() {
                if let Some(line) = &status_line {
                    line.show(format_args!("round {} of {}: {}", round + 1, plan.rounds, provider.name));
                }
                provider.take_turn(pair, plan)?;
            }
        }
    }
    Ok(Report::new(plan, hosts, providers))
}

fn deliver(report: &Report, options: &Options, format: Format) -> Result<Verdict> {
    format.print(report)?;
    if let Some(file) = &options.output {
        fs::write(file, report.to_string()).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(report.findings.verdict())
}
