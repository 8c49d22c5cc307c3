//! The problems that a subcommand finds, each with its cure.

use std::fmt::{self, Display};
use std::sync::Mutex;

use serde::Serialize;

use rsfab::api::locked;

use crate::output::{Verdict, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Severity {
    Fault,
    Warning,
}

#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    pub severity: Severity,
    pub problem: String,
    pub cure: String,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Findings(pub Vec<Finding>);

impl Findings {
    pub(crate) fn fault(&mut self, problem: impl Into<String>, cure: impl Into<String>) {
        self.0.push(Finding { severity: Severity::Fault, problem: problem.into(), cure: cure.into() });
    }

    pub(crate) fn warn(&mut self, problem: impl Into<String>, cure: impl Into<String>) {
        self.0.push(Finding { severity: Severity::Warning, problem: problem.into(), cure: cure.into() });
    }

    fn with(&self, severity: Severity) -> impl Iterator<Item = &Finding> {
        self.0.iter().filter(move |finding| finding.severity == severity)
    }

    pub(crate) fn verdict(&self) -> Verdict {
        if self.with(Severity::Fault).next().is_some() { Verdict::Faulty } else { Verdict::Healthy }
    }
}

/// Faults come last, so that they are still on the screen after a long report.
impl Display for Findings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (severity, label) in [(Severity::Warning, "warning"), (Severity::Fault, "FAULT")] {
            for Finding { problem, cure, .. } in self.with(severity) {
                writeln!(out, "{label:>7}: {}\n   cure: {}\n", printable(problem), printable(cure))?;
            }
        }
        let counted = |severity, noun| match self.with(severity).count() {
            0 => format!("no {noun}s"),
            1 => format!("1 {noun}"),
            count => format!("{count} {noun}s"),
        };
        let verdict = if self.verdict() == Verdict::Healthy { "Healthy" } else { "Not healthy" };
        writeln!(
            out,
            "{verdict}: {}, {}.",
            counted(Severity::Fault, "fault"),
            counted(Severity::Warning, "warning")
        )
    }
}

/// A logger that keeps the engine's warnings for the report, instead of printing them.
pub(crate) struct EngineWarnings(Mutex<Vec<String>>);

impl EngineWarnings {
    pub(crate) fn collect() -> &'static Self {
        static WARNINGS: EngineWarnings = EngineWarnings(Mutex::new(Vec::new()));
        if log::set_logger(&WARNINGS).is_ok() {
            log::set_max_level(log::LevelFilter::Warn);
        }
        &WARNINGS
    }

    pub(crate) fn take(&self) -> Vec<String> {
        std::mem::take(&mut locked(&self.0))
    }
}

impl log::Log for EngineWarnings {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        locked(&self.0).push(record.args().to_string());
    }

    fn flush(&self) {}
}
