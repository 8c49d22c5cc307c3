//! The `FI_RSFAB_*` variables, and those that were meant to be.

use std::collections::BTreeMap;
use std::env;

use rsfab::settings::{self, PREFIX, TABLE};

use crate::findings::Findings;

/// Those that are set, by their full names.
pub type Settings = BTreeMap<String, String>;

fn known_names() -> impl Iterator<Item = String> {
    TABLE.iter().map(|setting| format!("{PREFIX}{}", setting.name))
}

/// The setting that an unknown name was probably meant to be.
fn meant(name: &str) -> Option<String> {
    let name = name.to_uppercase();
    let slips = |known: &String| strsim::damerau_levenshtein(&name, known);
    // Other providers' names can be close, as FI_PSM3_GID is, so outside the prefix one slip is the most.
    let Some(rest) = name.strip_prefix(PREFIX) else {
        return known_names().find(|known| slips(known) <= 1 || known.strip_prefix("FI_") == Some(&name));
    };
    let overlaps = |known: &String| {
        rest.len() > 2 && (known[PREFIX.len()..].contains(rest) || rest.contains(&known[PREFIX.len()..]))
    };
    let is_close = |known: &String| slips(known) <= rest.len().div_ceil(2).min(4) || overlaps(known);
    known_names().filter(is_close).min_by_key(|known| (!overlaps(known), slips(known)))
}

pub fn examine(findings: &mut Findings) -> Settings {
    let mut found = Settings::new();
    for (name, value) in env::vars_os() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        let problem = format!("{name} is not a setting, and has no effect");
        if known_names().any(|known| known == name) {
            found.insert(name.into(), value.into());
        } else if let Some(meant) = meant(&name) {
            findings.fault(problem, format!("did you mean {meant}?"));
        } else if name.starts_with(PREFIX) {
            findings.fault(
                problem,
                format!("unset it; the settings are {}", Vec::from_iter(known_names()).join(", ")),
            );
        }
    }
    for bad in settings::Settings::from_environment().err().unwrap_or_default() {
        findings.fault(
            format!("{PREFIX}{}={:?} is not valid, so no job can use rsfab", bad.name, bad.value),
            format!("unset it, or give {}", bad.accepts),
        );
    }
    if let Some(providers) = env::var("FI_PROVIDER").ok().filter(|providers| !admits_rsfab(providers)) {
        findings.warn(format!("FI_PROVIDER={providers} rules rsfab out"), "eval \"$(rsfab env)\"");
    }
    found
}

/// A `^` at the front turns the list into one of exclusions.
fn admits_rsfab(providers: &str) -> bool {
    let is_listed =
        providers.trim_start_matches('^').split(',').any(|name| name.eq_ignore_ascii_case("rsfab"));
    providers.is_empty() || is_listed != providers.starts_with('^')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_get_a_suggestion_and_strangers_none() {
        let slips = [
            ("FI_RSFAB_PATH", "PATHS"),
            ("FI_RSFAB_PORT", "PORTS"),
            ("FI_RSFAB_TIMEOUT", "PEER_TIMEOUT"),
            ("FI_RSFAB_INTERFACE", "IFACE"),
            ("FI_RSFBA_STATS", "STATS"),
            ("fi_rsfab_verify", "VERIFY"),
            ("RSFAB_DEVICE", "DEVICE"),
        ];
        for (name, setting) in slips {
            assert_eq!(meant(name), Some(format!("{PREFIX}{setting}")), "{name}");
        }
        for name in
            ["FI_RSFAB_COLOUR", "FI_RSFAB_", "FI_VERBS_IFACE", "RSFAB_TOOLS", "RSFAB_PLUGIN_DIR", "PATH"]
        {
            assert_eq!(meant(name), None, "{name}");
        }
    }

    #[test]
    fn provider_lists_include_or_exclude() {
        assert!(["", "rsfab", "tcp,RSFAB", "^tcp"].into_iter().all(admits_rsfab));
        assert!(!["tcp", "^tcp,rsfab"].into_iter().any(admits_rsfab));
    }
}
