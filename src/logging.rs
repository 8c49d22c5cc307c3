//! Warnings go to standard error whatever the host library's log level: the user who needs them has not set it.

use std::fmt::Arguments;
use std::io::Write;

/// A plugin's logger, which it installs once. It prints warnings and errors itself.
pub struct Logger {
    /// This takes the messages that healthy jobs have too, and passes them to the host library's log.
    pub log_info: fn(Arguments<'_>),
}

impl Logger {
    pub fn install(&'static self) {
        if log::set_logger(self).is_ok() {
            log::set_max_level(log::LevelFilter::Info);
        }
    }
}

/// Prints a line on standard error. It takes one write, so that the ranks of a job do not mix their lines.
pub fn print(message: Arguments<'_>) {
    _ = std::io::stderr().write_all(format!("rsfab: {message}\n").as_bytes());
}

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        if record.level() <= log::Level::Warn {
            print(*record.args())
        } else {
            (self.log_info)(*record.args())
        }
    }

    fn flush(&self) {}
}

/// Warns the first time that a process comes here, and logs at info level after that.
#[macro_export]
macro_rules! warn_once {
    ($($message:tt)*) => {{
        static SAID: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        let was_said = SAID.swap(true, std::sync::atomic::Ordering::Relaxed);
        log::log!(if was_said { log::Level::Info } else { log::Level::Warn }, $($message)*)
    }};
}
