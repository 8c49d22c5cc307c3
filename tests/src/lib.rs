//! The rig shared by the test suites: where things are, how to run them safely, and how to read what they print.

mod compile;
mod cores;
pub mod cuda;
pub mod guest;
mod hosts;
pub mod mpi;
mod places;
pub mod provider;
mod run;
pub mod standin;
mod stats;
mod trial;
mod wrapper;

pub use compile::compile_c;
pub use cores::Core;
pub use hosts::Hosts;
pub use places::{plugin, plugin_dir, repo, tool, tools_dir};
pub use run::{Finished, Job, namespaces};
pub use stats::{Link, PathStats, Stderr, check_paths};
pub use trial::{Missing, is_exhaustive, program, run_suite, trial, trial_alone};
pub use wrapper::wrapped;
