//! Running the scenarios of the C program in `tests/provider`.

mod program;
pub mod scenarios;
mod warnings;

pub use program::{Program, without_crash_reports};
