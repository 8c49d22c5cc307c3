//! Warnings go to standard error whatever the host library's log level: the user who needs them has not set it.

use std::fmt::Arguments;
use std::io::Write;

/// Takes the messages that healthy jobs have too.
pub struct Logger(pub fn(Arguments<'_>));

impl Logger {
    pub fn install(&'static self) {
        if log::set_logger(self).is_ok() {
            log::set_max_level(log::LevelFilter::Info);
        }
    }
}

/// In one write, so that the ranks of a job do not mix their lines.
pub fn print(message: Arguments<'_>) {
    _ = std::io::stderr().write_all(format!("rsfab: {message}\n").as_bytes());
}

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        if record.level() <= log::Level::Warn { print(*record.args()) } else { self.0(*record.args()) }
    }

    fn flush(&self) {}
}
