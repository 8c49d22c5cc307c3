//! A line on a terminal's standard error that says what is being done.

use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr};

use crate::output::printable;

const ERASE_LINE: &str = "\r\x1b[K";
/// The line is cut to this width, because one that wraps could not be erased.
const WIDTH: usize = 78;

/// The status line, which is erased when this is dropped.
pub(crate) struct StatusLine;

impl StatusLine {
    pub(crate) fn show(&self, step: impl Display) {
        replace_line(&printable(&step.to_string()));
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        replace_line("");
    }
}

fn replace_line(text: &str) {
    if stderr().is_terminal() {
        _ = write!(stderr(), "{ERASE_LINE}{text:.WIDTH$}");
    }
}
