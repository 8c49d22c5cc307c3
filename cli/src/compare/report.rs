//! The report of a comparison, in Markdown that a terminal shows well too.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::time::SystemTime;

use serde::Serialize;

use super::figures::{Quantity, Row};
use super::host::{Host, LIBFABRIC};
use super::provider::Provider;
use super::traffic::{WINDOW, WINDOW_BYTES};
use super::{Plan, RSFAB};
use crate::findings::{Finding, Findings, Severity};
use crate::output::{self, Table, printable};

#[derive(Serialize)]
pub(super) struct Report {
    date: String,
    rounds: u32,
    seconds_per_figure: f64,
    hosts: [Host; 2],
    providers: Vec<Provider>,
    rows: Vec<Row>,
    pub findings: Findings,
}

impl Report {
    pub(super) fn new(plan: &Plan, hosts: [Host; 2], providers: Vec<Provider>) -> Self {
        let rows = plan.measurements().enumerate().map(|(index, one)| Row::new(index, one, &providers));
        Self {
            date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            rounds: plan.rounds,
            seconds_per_figure: plan.time.as_secs_f64(),
            rows: rows.collect(),
            findings: findings(&hosts, &providers),
            hosts,
            providers,
        }
    }

    fn measured(&self) -> impl Iterator<Item = &Provider> + Clone {
        self.providers.iter().filter(|provider| provider.failure.is_none())
    }

    fn figures(&self, quantity: Quantity) -> Option<Table> {
        let mut rows = self.rows.iter().filter(|row| row.quantity == quantity).peekable();
        let has_ratios = rows.peek().filter(|row| !row.figures.is_empty())?.ratio.is_some();
        let names = self.measured().map(|provider| provider.name.as_str());
        let for_ratios = ["Best other", "Ratio", "Range of ratios"].into_iter().filter(|_| has_ratios);
        let mut table = Table::new(["Size"].into_iter().chain(names.clone()).chain(for_ratios));
        for row in rows {
            let figures = names.clone().map(|name| three_digits(row.figures[name].median));
            let ratio = row.ratio.iter().flat_map(|ratio| {
                let range = format!("{:.2} to {:.2}", ratio.lowest, ratio.highest);
                [ratio.to.clone(), format!("{:.2}", ratio.of_medians), range]
            });
            table.row([output::bytes(row.size as u64)].into_iter().chain(figures).chain(ratio));
        }
        Some(table)
    }

    fn providers(&self) -> Table {
        let [one, other] = self.hosts.each_ref().map(|host| format!("Domain on {}", host.name));
        let mut table = Table::new(["Provider", "Version", &one, &other, "Result"]);
        for provider in &self.providers {
            let result = match &provider.failure {
                Some(_) => "failed".into(),
                None if provider.paths.is_empty() => "measured".into(),
                None => format!("measured over {}", Vec::from_iter(provider.paths.clone()).join(" and ")),
            };
            let domain = |host: usize| provider.domains.get(host).map_or("", String::as_str);
            table.row([provider.name.as_str(), &provider.version, domain(0), domain(1), &result]);
        }
        table
    }

    fn hosts(&self) -> Table {
        let [one, other] = &self.hosts;
        let mut table = Table::new(["", &one.name, &other.name]);
        for name in BTreeSet::from_iter(one.traits.keys().chain(other.traits.keys())) {
            let [first, second] = [one, other].map(|host| host.traits.get(name).map_or("-", String::as_str));
            table.row([name.as_str(), first, if first == second { "the same" } else { second }]);
        }
        table
    }
}

fn findings([one, other]: &[Host; 2], providers: &[Provider]) -> Findings {
    let mut findings = Findings::default();
    for Provider { name, failure, warnings, .. } in providers {
        let problem = failure.as_ref().map(|failure| format!("{name} failed: {failure}"));
        match problem {
            Some(problem) if name == RSFAB => findings.fault(problem, "run `rsfab doctor` and `rsfab check`"),
            Some(problem) => findings.warn(
                problem,
                "try it with fi_pingpong, choose its device with its own FI_* settings, or raise --timeout",
            ),
            None => {}
        }
        for warning in warnings {
            findings.warn(format!("rsfab warned: {warning}"), "cure that, since it may have slowed rsfab");
        }
    }
    if providers.iter().all(|provider| provider.name == RSFAB || provider.failure.is_some()) {
        findings.warn(
            "no other provider was measured",
            "put a libfabric that has the fabric's provider on LD_LIBRARY_PATH, on both hosts",
        );
    }
    if one.traits.get(LIBFABRIC) != other.traits.get(LIBFABRIC) {
        findings.warn(
            "the two hosts loaded different copies of libfabric",
            "give both the same LD_LIBRARY_PATH; Open MPI's mpiexec may change it on only one",
        );
    }
    if one.identity == other.identity {
        findings.warn(
            "both processes ran on one host, so no message crossed the network",
            "start one on each of two hosts, as `srun -N2 --ntasks-per-node 1` does",
        );
    }
    findings
}

/// Gives three significant digits, or every digit of a larger whole number.
fn three_digits(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 9.0) as usize)
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [leader, follower] = self.hosts.each_ref().map(|host| printable(&host.name));
        writeln!(out, "# rsfab and other libfabric providers between {leader} and {follower}\n")?;
        writeln!(out, "Measured by `rsfab compare` at {}.\n", self.date)?;
        writeln!(out, "## Providers\n\n{}", self.providers().markdown())?;
        for Finding { severity, problem, cure } in &self.findings.0 {
            let label = if *severity == Severity::Fault { "Fault" } else { "Warning" };
            writeln!(out, "**{label}:** {}. Cure: {cure}.\n", printable(problem))?;
        }
        for (quantity, title) in [
            (Quantity::Latency, "Latency, in microseconds"),
            (Quantity::Rate, "Message rate, in millions a second"),
            (Quantity::Bandwidth, "Bandwidth, in GB/s"),
        ] {
            if let Some(table) = self.figures(quantity) {
                writeln!(out, "## {title}\n\n{}", table.markdown())?;
            }
        }
        writeln!(out, "## Hosts\n\n{}", self.hosts().markdown())?;
        let (rounds, seconds) = (self.rounds, self.seconds_per_figure);
        let window_bytes = output::bytes(WINDOW_BYTES as u64);
        writeln!(
            out,
            "## Method

- A figure is the median over the rounds, of which there were {rounds}. In each round the providers took turns, in fresh
  processes, and each figure was timed over at least {seconds} s after a warm-up.
- A ratio over 1 means that rsfab is faster than the best other provider. The range is that of the single rounds.
- Latency is half the mean round trip of a ping-pong.
- Rate and bandwidth are those of a stream from {leader} to {follower}. It has {WINDOW} messages in flight, or as many as
  make {window_bytes} but at least 2, and waits for an answer to each such window. A GB is 10^9 bytes.
- Messages are tagged, on reliable datagram endpoints, with one thread at each end. Receives are posted first, and
  messages within a provider's inject size are injected.
- Buffers are reused, and are registered beforehand for a provider that demands it.
- Every message's length is checked. Each batch has new payloads, and every byte of its last round trip or window is
  checked, outside the timing."
        )
    }
}
