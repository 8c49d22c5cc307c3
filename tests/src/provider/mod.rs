//! Running the scenarios of the C program in `tests/provider`.

mod program;
pub mod scenarios;

pub use program::{Program, without_crash_reports};
