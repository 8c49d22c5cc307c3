//! `rsfab stat`: what running processes wait for.

mod client;
mod mpi;
mod report;
mod text;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use rsfab::stat::socket::MOST_LISTED;

use crate::output::{Format, Verdict};
use client::NotFound;
use report::Report;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The process to ask [default: all of yours that use rsfab on this host]
    pid: Option<u32>,
    /// How many receives, unexpected messages and sends to list for each endpoint
    #[arg(short = 'n', long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(..=MOST_LISTED as i64))]
    limit: u16,
    /// Ask again and again, until the processes have ended
    #[arg(short, long)]
    watch: bool,
    /// The pause between reports, such as 500ms or 10s
    #[arg(long, default_value = "2s", requires = "watch", value_parser = humantime::parse_duration)]
    interval: Duration,
}

pub(crate) fn run(options: &Options, format: Format) -> Result<Verdict> {
    let take_report = || client::query(options.pid, options.limit.into()).map(Report::new);
    let mut report = take_report()?;
    if !options.watch {
        format.print(&report)?;
        return Ok(report.verdict());
    }
    loop {
        let page = match format {
            Format::Json => serde_json::to_string(&report)? + "\n",
            Format::Text if io::stdout().is_terminal() => format!("{CLEAR_SCREEN}{report}"),
            Format::Text => format!("{report}\n"),
        };
        // `output::print` would hide that the reader has gone, and so this loop would never end.
        match io::stdout().write_all(page.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(report.verdict()),
            written => written?,
        }
        std::thread::sleep(options.interval);
        report = match take_report() {
            Err(error) if error.is::<NotFound>() => return Ok(Verdict::Healthy),
            next => next?,
        };
    }
}
