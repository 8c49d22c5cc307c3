//! What every subcommand prints: tables for people, JSON for programs.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Text,
    Json,
}

/// What a subcommand found, which decides the exit status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Healthy,
    Faulty,
}

impl Format {
    pub(crate) fn print(self, report: &(impl Display + Serialize)) -> Result<()> {
        match self {
            Self::Text => print(&report.to_string()),
            Self::Json => print(&(serde_json::to_string_pretty(report)? + "\n")),
        }
    }
}

/// Writes to standard output. A reader that has seen enough, like `head`, is no error.
pub(crate) fn print(text: &str) -> Result<()> {
    let mut output = io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write the report"),
    }
}

/// Escapes control characters, so that text from a peer or the environment cannot steer the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// Formats a byte count, such as `1.5 MiB`.
pub(crate) fn bytes(count: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = count.max(1).ilog(1024);
    let number = format!("{:.1}", count as f64 / 1024f64.powi(power as i32));
    format!("{} {}", number.trim_end_matches(".0"), UNITS[power as usize])
}

/// A table with left-aligned columns. Every cell goes through [`printable`].
#[derive(Default)]
pub(crate) struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    pub(crate) fn new(headings: impl IntoIterator<Item = impl Display>) -> Self {
        let mut table = Self::default();
        table.row(headings);
        table
    }

    pub(crate) fn row(&mut self, cells: impl IntoIterator<Item = impl Display>) {
        self.rows.push(cells.into_iter().map(|cell| printable(&cell.to_string())).collect());
    }

    fn widths(&self) -> Vec<usize> {
        let columns = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let width_of =
            |column| self.rows.iter().filter_map(|row| Some(row.get::<usize>(column)?.chars().count())).max();
        (0..columns).filter_map(width_of).collect()
    }

    /// Returns the table in Markdown, with its columns still aligned.
    pub(crate) fn markdown(mut self) -> String {
        self.rows.iter_mut().flatten().for_each(|cell| *cell = cell.replace('|', "\\|"));
        let widths = self.widths();
        self.rows.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).map(|(cell, &width)| format!(" {cell:width$} |"));
            format!("|{}\n", cells.collect::<String>())
        };
        self.rows.iter().map(line).collect()
    }
}

impl Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let widths = self.widths();
        for row in &self.rows {
            let line: String =
                row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  ")).collect();
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
