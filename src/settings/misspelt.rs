//! Variables that were meant to be settings.

use std::fmt;

use super::{PREFIX, TABLE};

/// An environment variable that looks like a setting, but is none.
#[derive(Clone, Debug, PartialEq)]
pub struct Misspelt {
    pub name: String,
    /// This is the full name of the nearest setting, if any is near.
    pub meant: Option<String>,
}

impl Misspelt {
    /// Finds those in this process's environment.
    pub fn all() -> impl Iterator<Item = Self> {
        std::env::vars_os().filter_map(|(name, _)| Self::of(&name.to_string_lossy()))
    }

    fn of(name: &str) -> Option<Self> {
        if full_names().any(|known| known == name) {
            return None;
        }
        let meant = meant(name);
        (meant.is_some() || name.starts_with(PREFIX)).then(|| Self { name: name.to_owned(), meant })
    }

    pub fn problem(&self) -> String {
        format!("{} is not a setting, and has no effect", self.name.escape_debug())
    }

    pub fn cure(&self) -> String {
        match &self.meant {
            Some(meant) => format!("did you mean {meant}?"),
            None => format!("unset it; the settings are {}", Vec::from_iter(full_names()).join(", ")),
        }
    }
}

impl fmt::Display for Misspelt {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.problem(), self.cure())
    }
}

pub fn full_names() -> impl Iterator<Item = String> {
    TABLE.iter().map(|setting| format!("{PREFIX}{}", setting.name))
}

/// Returns the setting that an unknown name was probably meant to be.
fn meant(name: &str) -> Option<String> {
    let name = name.to_uppercase();
    let typos = |known: &String| strsim::damerau_levenshtein(&name, known);
    // Other providers' names can be close, as FI_PSM3_GID is, so outside the prefix one typo is the most.
    let Some(rest) = name.strip_prefix(PREFIX) else {
        // A job has hundreds of variables, and counting the typos of each would slow its start.
        let is_near = |known: &String| known.len().abs_diff(name.len()) <= 1 && typos(known) <= 1;
        return full_names().find(|known| is_near(known) || known.strip_prefix("FI_") == Some(&name));
    };
    let overlaps = |known: &String| {
        rest.len() > 2 && (known[PREFIX.len()..].contains(rest) || rest.contains(&known[PREFIX.len()..]))
    };
    let is_close = |known: &String| typos(known) <= rest.len().div_ceil(2).min(4) || overlaps(known);
    full_names().filter(is_close).min_by_key(|known| (!overlaps(known), typos(known)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn typos_get_a_suggestion_and_other_names_none() {
        let typos = [
            ("FI_RSFAB_PATH", "PATHS"),
            ("FI_RSFAB_PORT", "PORTS"),
            ("FI_RSFAB_TIMEOUT", "PEER_TIMEOUT"),
            ("FI_RSFAB_INTERFACE", "IFACE"),
            ("FI_RSFAB_ENABLED", "ENABLE"),
            ("FI_RSFBA_STATS", "STATS"),
            ("IF_RSFAB_STATS", "STATS"),
            ("fi_rsfab_verify", "VERIFY"),
            ("RSFAB_DEVICE", "DEVICE"),
        ];
        for (name, setting) in typos {
            assert_eq!(Misspelt::of(name).unwrap().meant, Some(format!("{PREFIX}{setting}")), "{name}");
        }
        for name in ["FI_RSFAB_COLOUR", "FI_RSFAB_"] {
            assert_eq!(Misspelt::of(name).unwrap().meant, None, "{name}");
        }
        for name in ["FI_RSFAB_IFACE", "FI_VERBS_IFACE", "RSFAB_TOOLS", "RSFAB_PLUGIN_DIR", "PATH"] {
            assert_eq!(Misspelt::of(name), None, "{name}");
        }
    }
}
