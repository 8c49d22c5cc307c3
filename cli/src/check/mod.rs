//! `rsfab check`: moves verified data between hosts, and finds the odd one out.

mod diagnosis;
mod rank_info;
mod rank_map;
mod report;
mod schedule;

use std::time::Duration;

use anyhow::Result;
use clap::Args;

use crate::findings::EngineWarnings;
use crate::kvs::{KeyValueStore, Meeting};
use crate::measure::{self, Order};
use crate::output::{Format, Verdict};
use crate::status_line::StatusLine;
use crate::sys::endpoint::Endpoint;
use rank_info::RankInfo;
use rank_map::RankMap;
use report::{Link, Report};
use schedule::Schedule;

/// Each rank publishes its [`RankInfo`] under this topic. The names of the topics stay the same in every release, so
/// that a check can report the hosts that run another.
const RANK_INFO_TOPIC: &str = "card";
/// Each rank publishes the links that it has measured under this topic, with the engine's warnings.
const RESULTS_TOPIC: &str = "links";

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    meeting: Meeting,
    /// The most hosts that each host meets; with more hosts than that, pairs are sampled
    #[arg(long, value_name = "COUNT", default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    partners: u32,
    /// How many seconds to wait for an answer before a pair has failed
    #[arg(long, value_name = "SECONDS", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

pub(crate) fn run(options: Options, format: Format) -> Result<Verdict> {
    let timeout = Duration::from_secs(options.timeout.into());
    let mut store = options.meeting.join("check", timeout)?;
    let is_reporter = options.meeting.is_reporter(&store);

    let warnings = EngineWarnings::collect();
    let mut endpoint = Endpoint::from_environment();
    store.publish(RANK_INFO_TOPIC, &RankInfo::new(&endpoint, warnings.take()))?;
    store.barrier()?;
    let infos =
        (0..store.size).map(|rank| store.lookup(RANK_INFO_TOPIC, rank)).collect::<Result<Vec<RankInfo>>>()?;
    let rank_map = RankMap::new(&infos);
    let schedule = Schedule::new(rank_map.working.len(), options.partners as usize);

    let status_line = is_reporter.then(|| StatusLine);
    let mut links = Vec::new();
    for round in 0..=schedule.rounds {
        if let Some(line) = &status_line {
            line.show(format_args!("round {} of {}", round + 1, schedule.rounds + 1));
        }
        if let (Ok(endpoint), Some(partner)) = (&mut endpoint, rank_map.partner(store.rank, &schedule, round))
            && let Some(name) = infos[partner].endpoint()
        {
            let order = if store.rank < partner { Order::SendFirst } else { Order::ReceiveFirst };
            let outcome = name.and_then(|name| measure::both_ways(endpoint, name, order, timeout));
            links.push(Link::new(rank_map.host_of[store.rank], rank_map.host_of[partner], outcome));
        }
        store.barrier()?;
    }
    drop(status_line);
    store.publish(RESULTS_TOPIC, &(links, warnings.take()))?;
    store.barrier()?;

    let mut verdict = Verdict::Healthy;
    if is_reporter {
        let report = gather(&mut store, &infos, &rank_map, &schedule)?;
        format.print(&report)?;
        verdict = report.findings.verdict();
    }
    // No rank may exit before the report is out, because a launcher ends the whole job when any rank fails.
    store.finalize()?;
    Ok(verdict)
}

/// Collects every host's results into one report.
fn gather(
    store: &mut KeyValueStore,
    infos: &[RankInfo],
    rank_map: &RankMap,
    schedule: &Schedule,
) -> Result<Report> {
    let mut hosts = Vec::new();
    let mut links = Vec::new();
    for ranks in &rank_map.ranks_of {
        let mut host = infos[ranks[0]].host.clone();
        host.error = ranks.iter().find_map(|&rank| infos[rank].host.error.clone());
        let (own, warnings): (Vec<Link>, Vec<String>) = store.lookup(RESULTS_TOPIC, ranks[0])?;
        // After a failure, the engine's warnings would only repeat it.
        if own.iter().all(|link| link.error.is_none()) {
            host.warnings.extend(warnings);
        }
        hosts.push(host);
        links.extend(own.into_iter().filter(|link| link.from.max(link.to) < rank_map.ranks_of.len()));
    }
    Ok(Report {
        findings: diagnosis::diagnose(&hosts, &links),
        is_sampled: schedule.is_sampled(),
        hosts,
        links,
    })
}
