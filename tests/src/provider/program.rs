//! The scenario program.

use std::path::PathBuf;

use crate::{Core, Job, compile_c, repo, standin, wrapped};
use anyhow::Result;

#[derive(Clone)]
pub struct Program(PathBuf);

impl Program {
    pub fn build() -> Result<Self> {
        let [controls, path] = standin::link_with_controls()?;
        // Fixed addresses let a failing rank turn its own stack into line numbers.
        let arguments = ["-no-pie", "-pthread", "-lfabric", &controls, &path];
        compile_c("provider", Job::new("cc"), &repo().join("tests/provider"), &arguments).map(Self)
    }

    /// The program with one argument, not yet tied to the plugin.
    pub fn job(&self, argument: &str) -> Job {
        without_crash_reports(Job::new(&self.0).arg(argument))
    }

    pub fn scenario(&self, name: &str, core: Core) -> Result<Job> {
        without_crash_reports(wrapped(&self.0)?.arg(name)).on_core(core)?.over_rsfab()
    }
}

/// Debian's libfabric links a PSM library that would catch crashes and write reports into the tree.
pub fn without_crash_reports(job: Job) -> Job {
    job.env("IPATH_NO_BACKTRACE", "1")
}
