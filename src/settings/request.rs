//! Whether a job has asked for rsfab. One that has not must neither get it nor hear of it.

use super::parse::switch;

/// How a job has asked for rsfab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Unasked,
    /// The job may take another transport if rsfab cannot serve it.
    AmongOthers,
    /// The job names no transport but rsfab.
    Alone,
}

impl Request {
    /// Reads a job's request. `transports` is the text of `FI_PROVIDER` or `UCX_TLS`, and `enable` that of
    /// `FI_RSFAB_ENABLE`.
    pub fn of(transports: Option<&str>, enable: Option<&str>) -> Self {
        let list = transports.unwrap_or_default().trim();
        let items = list.trim_start_matches('^').split(',').map(str::trim).filter(|item| !item.is_empty());
        let (ours, others): (Vec<_>, Vec<_>) = items.partition(|item| is_rsfab(item));
        let excludes = list.starts_with('^');
        // Whoever mistyped the value meant to ask, and is then told of the typo.
        let is_enabled =
            enable.is_some_and(|text| !text.trim().is_empty() && switch(text.trim()) != Some(false));
        let leaves_it_open = ours.is_empty() && (excludes || matches!(others[..], [] | ["all"]));
        if leaves_it_open {
            if is_enabled { Self::AmongOthers } else { Self::Unasked }
        } else if ours.is_empty() || excludes {
            Self::Unasked
        } else if others.is_empty() {
            Self::Alone
        } else {
            Self::AmongOthers
        }
    }

    /// Returns whether a list of transports keeps rsfab out even of a job that sets `FI_RSFAB_ENABLE`.
    pub fn is_ruled_out(transports: &str) -> bool {
        Self::of(Some(transports), Some("yes")) == Self::Unasked
    }
}

/// Returns whether an item of a list names rsfab. UCX also takes `\rsfab` and `rsfab:aux`.
fn is_rsfab(item: &str) -> bool {
    item.trim_start_matches('\\').split(':').next().is_some_and(|name| name.eq_ignore_ascii_case("rsfab"))
}

#[cfg(test)]
mod tests {
    use super::Request::{self, *};

    #[test]
    fn only_a_list_that_chooses_rsfab_names_it() {
        let cases = [
            ("", Unasked, AmongOthers),
            ("all", Unasked, AmongOthers),
            ("^tcp", Unasked, AmongOthers),
            ("^tcp,rsfab", Unasked, Unasked),
            ("tcp", Unasked, Unasked),
            ("rsfab2", Unasked, Unasked),
            ("RSFAB,", Alone, Alone),
            ("tcp,rsfab", AmongOthers, AmongOthers),
            (r"\rsfab,self", AmongOthers, AmongOthers),
            ("rc,rsfab:aux", AmongOthers, AmongOthers),
        ];
        for (list, plain, enabled) in cases {
            for off in [None, Some(" "), Some("No")] {
                assert_eq!(Request::of(Some(list), off), plain, "{list}");
            }
            for on in ["1", " Yes ", "ye"] {
                assert_eq!(Request::of(Some(list), Some(on)), enabled, "{list}");
            }
        }
    }
}
