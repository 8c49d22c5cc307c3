//! `rsfab doctor`: checks this host, by doing what a job would do.

mod environment;
mod gpus;
mod job;
mod network;
mod software;

use std::fmt::{self, Display};

use anyhow::Result;
use serde::Serialize;

use crate::findings::Findings;
use crate::output::{Format, Table, Verdict};
use crate::status_line::StatusLine;

#[derive(Serialize)]
struct Report {
    host: String,
    build: &'static str,
    settings: environment::Settings,
    #[serde(flatten)]
    software: software::Software,
    #[serde(flatten)]
    network: network::Network,
    gpus: gpus::Gpus,
    findings: Findings,
}

pub(crate) fn run(format: Format) -> Result<Verdict> {
    let status_line = StatusLine;
    let mut findings = Findings::default();
    let report = Report {
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        build: rsfab::BUILD,
        settings: environment::examine(&mut findings),
        software: software::examine(&mut findings, &status_line),
        network: network::examine(&mut findings, &status_line)?,
        gpus: gpus::examine(&mut findings, &status_line),
        findings,
    };
    drop(status_line);
    format.print(&report)?;
    Ok(report.findings.verdict())
}

/// Writes a table and a blank line, or nothing if there are no rows.
fn section<const COLUMNS: usize>(
    out: &mut fmt::Formatter,
    headings: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> fmt::Result {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_none() {
        return Ok(());
    }
    let mut table = Table::new(headings);
    for row in rows {
        table.row(row);
    }
    writeln!(out, "{table}")
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        section(out, ["HOST", "RSFAB"], [[self.host.clone(), self.build.into()]])?;
        write!(out, "{}{}{}", self.software, self.network, self.gpus)?;
        section(
            out,
            ["SETTING", "VALUE"],
            self.settings.iter().map(|(name, value)| [name.clone(), value.clone()]),
        )?;
        self.findings.fmt(out)
    }
}
