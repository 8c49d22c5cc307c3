//! The results of a check, as matrices for a few hosts and a line each for many.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Display};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::rank_info::Host;
use crate::findings::Findings;
use crate::measure::{Figures, median};
use crate::output::Table;

const WIDEST_MATRIX: usize = 16;

#[derive(Serialize)]
pub(super) struct Report {
    pub hosts: Vec<Host>,
    pub links: Vec<Link>,
    pub is_sampled: bool,
    pub findings: Findings,
}

/// The result of sending in one direction between two of [`Report::hosts`]. It has either figures or an error.
#[derive(Serialize, Deserialize)]
pub(super) struct Link {
    pub from: usize,
    pub to: usize,
    pub figures: Option<Figures>,
    pub error: Option<String>,
}

impl Link {
    pub(super) fn new(from: usize, to: usize, outcome: Result<Figures>) -> Self {
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        Self { from, to, figures: outcome.ok(), error }
    }
}

impl Report {
    fn matrix(&self, title: &str, cell: fn(&Figures) -> String) -> Table {
        let links: HashMap<_, _> = self.links.iter().map(|link| ((link.from, link.to), link)).collect();
        let columns = 0..self.hosts.len();
        let mut table =
            Table::new([title.to_owned()].into_iter().chain(columns.clone().map(|to| format!("to {to}"))));
        for (from, host) in self.hosts.iter().enumerate() {
            let cells = columns.clone().map(|to| match links.get(&(from, to)) {
                Some(link) => link.figures.as_ref().map_or("FAILED".into(), cell),
                None => "-".into(),
            });
            table.row([format!("{from} {}", host.name)].into_iter().chain(cells));
        }
        table
    }

    fn medians(&self) -> Table {
        let mut table = Table::new(["HOST", "PARTNERS", "FAILED", "PATH", "MEDIAN us", "MEDIAN MB/s"]);
        let mut links_of = vec![Vec::new(); self.hosts.len()];
        for link in self.links.iter().filter(|link| link.from != link.to) {
            links_of[link.from].push(link);
        }
        for (host, links) in self.hosts.iter().zip(links_of) {
            let figures: Vec<_> = links.iter().filter_map(|link| link.figures.as_ref()).collect();
            let paths: BTreeSet<_> = figures.iter().map(|figures| figures.path.as_str()).collect();
            let middle = |of: fn(&Figures) -> f64, digits: usize| {
                median(figures.iter().copied().map(of))
                    .map_or("-".into(), |value| format!("{value:.digits$}"))
            };
            table.row([
                host.name.clone(),
                links.len().to_string(),
                (links.len() - figures.len()).to_string(),
                Vec::from_iter(paths).join(","),
                middle(|figures| figures.latency_us, 2),
                middle(|figures| figures.bandwidth_mb_s, 0),
            ]);
        }
        table
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.hosts.len() <= WIDEST_MATRIX {
            writeln!(out, "{}", self.matrix("PATH", |figures| figures.path.clone()))?;
            writeln!(out, "{}", self.matrix("LATENCY us", |figures| format!("{:.2}", figures.latency_us)))?;
            writeln!(
                out,
                "{}",
                self.matrix("BANDWIDTH MB/s", |figures| format!("{:.0}", figures.bandwidth_mb_s))
            )?;
        } else {
            writeln!(out, "{}", self.medians())?;
        }
        if self.is_sampled {
            let tried = self.links.iter().filter(|link| link.from < link.to).count();
            let all = self.hosts.len() * (self.hosts.len() - 1) / 2;
            writeln!(
                out,
                "Sampled {tried} of {all} pairs; --partners {} tries them all.\n",
                self.hosts.len()
            )?;
        }
        self.findings.fmt(out)
    }
}
