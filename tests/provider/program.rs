//! The scenario program.

use std::path::PathBuf;

use anyhow::Result;
use rsfab_tests::{Core, Job, compile_c, repo};

#[derive(Clone)]
pub(crate) struct Program(PathBuf);

impl Program {
    pub(crate) fn build() -> Result<Self> {
        // Fixed addresses let a failing rank turn its own stack into line numbers.
        let arguments = ["-no-pie", "-pthread", "-lfabric"];
        compile_c("provider", Job::new("cc"), &repo().join("tests/provider"), &arguments).map(Self)
    }

    /// The program with one argument, not yet tied to the plugin.
    pub(crate) fn job(&self, argument: &str) -> Job {
        // Debian's libfabric links a PSM library that would catch crashes and write reports into the tree.
        Job::new(&self.0).arg(argument).env("IPATH_NO_BACKTRACE", "1")
    }

    pub(crate) fn scenario(&self, name: &str, core: Core) -> Result<Job> {
        self.job(name).on_core(core)?.over_rsfab()
    }
}
