//! Finds the providers that both hosts have, and gives each its turns.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::child::Worker;
use super::host::Host;
use super::pair::{Pair, StepFailed, survive};
use super::worker::{Offer, Request};
use super::{Plan, RSFAB};
use crate::probe::{STATS_MARK, explanation};

/// Providers whose names start so have no transport of their own, and serve only on top of another.
const UTILITIES: [&str; 2] = ["ofi_", "off_"];

/// One provider's part in the comparison.
#[derive(Default, Serialize)]
pub(super) struct Provider {
    pub name: String,
    pub version: String,
    /// These are the devices or interfaces that it took, one for each host.
    pub domains: Vec<String>,
    /// These two are only for rsfab: the paths that carried its messages, and what it warned of.
    pub paths: BTreeSet<String>,
    pub warnings: BTreeSet<String>,
    /// A provider that has failed has no figures, and takes no more turns.
    pub failure: Option<String>,
    /// For each round, these are the seconds that a message took in each of the plan's measurements.
    #[serde(skip)]
    pub rounds: Vec<Vec<f64>>,
}

/// Returns rsfab, and then those that the plan names, or else all that offer an endpoint on either host.
pub(super) fn find(pair: &mut Pair, plan: &Plan, hosts: &[Host; 2]) -> Result<Vec<Provider>> {
    let loaded = hosts.iter().flat_map(|host| &host.providers);
    let cores = loaded.filter(|name| !UTILITIES.iter().any(|start| name.starts_with(start)));
    let mut names: BTreeSet<&str> = if plan.providers.is_empty() {
        cores.map(String::as_str).collect()
    } else {
        plan.providers.iter().map(String::as_str).collect()
    };
    names.remove(RSFAB);

    let mut providers: Vec<Provider> = Vec::new();
    for name in [RSFAB].into_iter().chain(names) {
        let request = Request::Offer { provider: name.to_owned() };
        let offer = Worker::start(Some(name)).and_then(|mut worker| {
            let offer: Option<Offer> = worker.ask(&request, plan.timeout)?;
            Ok((offer, explanation(&worker.printed()?)))
        });
        let failed =
            |reason| Provider { name: name.to_owned(), failure: Some(reason), ..Provider::default() };
        let provider = match survive(pair.exchange(offer).context("while it looked for devices"))? {
            Ok([(Some(one), _), (Some(other), _)]) if one.provider == other.provider => Provider {
                name: one.provider,
                version: one.version,
                domains: vec![one.domain, other.domain],
                ..Provider::default()
            },
            Ok([(Some(one), _), (Some(other), _)]) => {
                failed(format!("it is {} on one host, but {} on the other", one.provider, other.provider))
            }
            Ok([(None, _), (None, _)]) if plan.providers.is_empty() && name != RSFAB => continue,
            Ok(offers) => {
                let (host, (_, why)) = hosts
                    .iter()
                    .zip(offers)
                    .find(|(_, (offer, _))| offer.is_none())
                    .context("no offer is missing")?;
                failed(format!(
                    "it offers no endpoint for tagged messages between hosts on {}{why}",
                    host.name
                ))
            }
            Err(reason) => failed(reason),
        };
        if providers.iter().all(|earlier| earlier.name != provider.name) {
            providers.push(provider);
        }
    }
    Ok(providers)
}

impl Provider {
    /// Runs one round's measurements in a fresh process on each host.
    pub(super) fn take_turn(&mut self, pair: &mut Pair, plan: &Plan) -> Result<()> {
        match survive(self.measure(pair, plan))? {
            Ok(round) => self.rounds.push(round),
            Err(reason) => (self.failure, self.rounds) = (Some(reason), Vec::new()),
        }
        Ok(())
    }

    fn measure(&mut self, pair: &mut Pair, plan: &Plan) -> Result<Vec<f64>> {
        let memory_len = plan.measurements().map(|measurement| measurement.memory_len()).max().unwrap_or(0);
        let open = Request::Open { provider: self.name.clone(), memory_len, is_leader: pair.is_leader() };
        let mut slot = None;
        let name =
            Worker::start(Some(&self.name)).and_then(|worker| slot.insert(worker).ask(&open, plan.timeout));
        let [leaders, followers] = pair.exchange(name).context("while it opened an endpoint")?;
        let mut worker = slot.context("no worker was started")?;
        let insert = Request::Insert { peer: if pair.is_leader() { followers } else { leaders } };
        pair.exchange::<()>(worker.ask(&insert, plan.timeout)).context("while it inserted its peer")?;

        let mut round = Vec::new();
        for measurement in plan.measurements() {
            let outcome = worker.ask(&Request::Measure { measurement, time: plan.time }, plan.longest_step());
            let [seconds, _]: [Option<f64>; 2] =
                pair.exchange(outcome).with_context(|| format!("in {measurement}"))?;
            round.push(seconds.ok_or(StepFailed("the leader has no figure".into()))?);
        }
        if self.name == RSFAB {
            let printed = close(&mut worker, plan.timeout);
            pair.exchange(printed)
                .context("while it closed")?
                .iter()
                .flatten()
                .for_each(|line| self.note(line));
        }
        Ok(round)
    }

    /// Takes a path or a warning from a line that rsfab has printed.
    fn note(&mut self, line: &str) {
        let Some(stats) = line.strip_prefix(STATS_MARK) else {
            return self.warnings.extend(line.strip_prefix("rsfab: ").map(str::to_owned));
        };
        let field = |key| stats.split(' ').find_map(|field| field.strip_prefix(key));
        if field("sent_messages=").is_some_and(|count| count != "0") {
            self.paths.extend(field("path=").map(str::to_owned));
        }
    }
}

/// Returns rsfab's own lines, among which are the counts that it prints as an endpoint closes.
fn close(worker: &mut Worker, timeout: Duration) -> Result<Vec<String>> {
    worker.ask::<()>(&Request::Close, timeout)?;
    Ok(worker.printed()?.lines().filter(|line| line.starts_with("rsfab: ")).map(str::to_owned).collect())
}
