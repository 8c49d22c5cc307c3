//! `rsfab doctor`: checks this host, by doing what a job would do.

mod environment;
mod job;
mod network;
mod software;

use std::fmt::{self, Display};

use anyhow::Result;
use serde::Serialize;

use crate::findings::Findings;
use crate::output::{Format, Table, Verdict};
use crate::progress::Progress;

#[derive(Serialize)]
struct Report {
    host: String,
    build: &'static str,
    settings: environment::Settings,
    #[serde(flatten)]
    software: software::Software,
    #[serde(flatten)]
    network: network::Network,
    findings: Findings,
}

pub fn run(format: Format) -> Result<Verdict> {
    let (progress, mut findings) = (Progress, Findings::default());
    let report = Report {
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        build: rsfab::BUILD,
        settings: environment::examine(&mut findings),
        software: software::examine(&mut findings, &progress),
        network: network::examine(&mut findings, &progress)?,
        findings,
    };
    drop(progress);
    format.print(&report)?;
    Ok(report.findings.verdict())
}

/// A table and a blank line, or nothing if there are no rows.
fn section<const COLUMNS: usize>(
    out: &mut fmt::Formatter,
    headings: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> fmt::Result {
    let (mut table, mut rows) = (Table::new(headings), rows.into_iter().peekable());
    if rows.peek().is_none() {
        return Ok(());
    }
    rows.for_each(|row| table.row(row));
    writeln!(out, "{table}")
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        section(out, ["HOST", "RSFAB"], [[self.host.clone(), self.build.into()]])?;
        write!(out, "{}{}", self.software, self.network)?;
        section(
            out,
            ["SETTING", "VALUE"],
            self.settings.iter().map(|(name, value)| [name.clone(), value.clone()]),
        )?;
        self.findings.fmt(out)
    }
}
