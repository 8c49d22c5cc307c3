//! The `FI_RSFAB_*` settings: one table gives their names, help, defaults and parsers.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;

pub const PREFIX: &str = "FI_RSFAB_";

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Paths: u8 {
        const SHM = 1;
        const UDP = 2;
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum InterfaceChoice {
    /// It may end in a `*`.
    Name(String),
    Subnet(IpNet),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// Best first; empty for any.
    pub interfaces: Vec<InterfaceChoice>,
    pub ports: Option<RangeInclusive<u16>>,
    pub verify: bool,
    pub paths: Paths,
    pub peer_timeout: Duration,
    pub stats: bool,
    pub unexpected_limit: usize,
}

#[derive(Debug)]
pub struct Setting {
    /// Without [`PREFIX`].
    pub name: &'static str,
    pub help: &'static str,
    pub accepts: &'static str,
    pub default: &'static str,
    apply: fn(&mut Settings, &str) -> Option<()>,
}

const SWITCH: &str = "1, 0, yes, no, on, off, true or false";
const SIZE: &str = "a size such as 65536, 64K, 64KiB or 1.5G (units are powers of 1024)";
const TIME: &str = "a time above zero such as 90 (seconds), 500ms, 90s, 10m or 2h";

pub const TABLE: &[Setting] = &[
    Setting {
        name: "IFACE",
        help: "The network interfaces that UDP may use, best first",
        accepts: "any, or a comma-separated list of names and subnets such as eth0, ib* or 10.1.0.0/16",
        default: "any",
        apply: |settings, text| interfaces(text).map(|value| settings.interfaces = value),
    },
    Setting {
        name: "PATHS",
        help: "The paths that may carry traffic",
        accepts: "all, or a comma-separated list of: shm, udp",
        default: "all",
        apply: |settings, text| paths(text).map(|value| settings.paths = value),
    },
    Setting {
        name: "PEER_TIMEOUT",
        help: "How long a peer may stay silent before operations that wait for it fail",
        accepts: TIME,
        default: "10m",
        apply: |settings, text| time(text).map(|value| settings.peer_timeout = value),
    },
    Setting {
        name: "PORTS",
        help: "The UDP ports that endpoints may take, one each",
        accepts: "any, a port such as 5000, or a range such as 5000-5100",
        default: "any",
        apply: |settings, text| ports(text).map(|value| settings.ports = value),
    },
    Setting {
        name: "STATS",
        help: "Print messages and bytes per path on standard error when an endpoint closes",
        accepts: SWITCH,
        default: "no",
        apply: |settings, text| switch(text).map(|value| settings.stats = value),
    },
    Setting {
        name: "UNEXPECTED_LIMIT",
        help: "Payload an endpoint holds for messages without a receive, before senders keep the data instead",
        accepts: SIZE,
        default: "64MiB",
        apply: |settings, text| size(text).map(|value| settings.unexpected_limit = value),
    },
    Setting {
        name: "VERIFY",
        help: "Add a checksum to all traffic, to tell damage in the fabric from faults above it. Set it on every host",
        accepts: SWITCH,
        default: "no",
        apply: |settings, text| switch(text).map(|value| settings.verify = value),
    },
];

#[derive(Clone, Debug, thiserror::Error)]
#[error("{PREFIX}{name}={value:?} is not valid: expected {accepts}")]
pub struct BadSetting {
    pub name: &'static str,
    pub value: String,
    pub accepts: &'static str,
}

impl Settings {
    /// Reads each setting through `lookup`, which is given its name. A blank value means the default.
    pub fn read(mut lookup: impl FnMut(&str) -> Option<String>) -> Result<Self, Vec<BadSetting>> {
        let mut settings = Self::default();
        let mut bad = Vec::new();
        for setting in TABLE {
            let given = lookup(setting.name).filter(|value| !value.trim().is_empty());
            let value = given.unwrap_or_else(|| setting.default.to_owned());
            if (setting.apply)(&mut settings, value.trim()).is_none() {
                bad.push(BadSetting { name: setting.name, value, accepts: setting.accepts });
            }
        }
        if bad.is_empty() { Ok(settings) } else { Err(bad) }
    }
}

fn switch(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "1" | "y" | "yes" | "on" | "true" => Some(true),
        "0" | "n" | "no" | "off" | "false" => Some(false),
        _ => None,
    }
}

fn size(text: &str) -> Option<usize> {
    parse_size::Config::new().with_binary().parse_size(text).ok()?.try_into().ok()
}

fn time(text: &str) -> Option<Duration> {
    let unit = if text.ends_with(|last: char| last.is_ascii_digit()) { "s" } else { "" };
    humantime::parse_duration(&(text.to_lowercase() + unit)).ok().filter(|time| !time.is_zero())
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ' ', '\t']).filter(|item| !item.is_empty())
}

fn paths(text: &str) -> Option<Paths> {
    let named = |name| if name == "ALL" { Some(Paths::all()) } else { Paths::from_name(name) };
    list(&text.to_uppercase()).map(named).collect::<Option<Paths>>().filter(|paths| !paths.is_empty())
}

fn interfaces(text: &str) -> Option<Vec<InterfaceChoice>> {
    let choice = |item: &str| match item.parse().or(item.parse::<IpAddr>().map(IpNet::from)) {
        Ok(subnet) => Some(InterfaceChoice::Subnet(subnet)),
        Err(_) if item.contains('/') || item.trim_end_matches('*').contains('*') => None,
        Err(_) => Some(InterfaceChoice::Name(item.to_owned())),
    };
    if text.eq_ignore_ascii_case("any") {
        return Some(Vec::new());
    }
    list(text).map(choice).collect::<Option<Vec<_>>>().filter(|choices| !choices.is_empty())
}

fn ports(text: &str) -> Option<Option<RangeInclusive<u16>>> {
    if text.eq_ignore_ascii_case("any") {
        return Some(None);
    }
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let ports = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    (*ports.start() > 0 && !ports.is_empty()).then_some(Some(ports))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, Vec<BadSetting>> {
        Settings::read(|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        for text in ["64K", "64k", " 64 KiB ", "64kb", "65536", "0.0625M"] {
            assert_eq!(with("UNEXPECTED_LIMIT", text).unwrap().unexpected_limit, 65536, "{text}");
        }
        for text in ["90", "90s", "90 S", "1m 30s", "1M30S", "1.5min"] {
            assert_eq!(with("PEER_TIMEOUT", text).unwrap().peer_timeout, Duration::from_secs(90), "{text}");
        }
        assert_eq!(with("PORTS", "5000 - 5100").unwrap().ports, Some(5000..=5100));
        let chosen =
            [InterfaceChoice::Name("ib*".into()), InterfaceChoice::Subnet("10.0.0.0/8".parse().unwrap())];
        assert_eq!(with("IFACE", "ib*, 10.0.0.0/8").unwrap().interfaces, chosen);
        assert!(with("STATS", " On\r").unwrap().stats);
        assert_eq!(with("PATHS", " Shm, ").unwrap().paths, Paths::SHM);
        assert_eq!(with("PEER_TIMEOUT", " ").unwrap().peer_timeout, Duration::from_secs(600));
    }

    #[test]
    fn a_bad_value_is_named_with_the_accepted_forms() {
        let cases = [
            ("STATS", "2"),
            ("PORTS", "9-8"),
            ("PORTS", "70000"),
            ("IFACE", "10.0.0.0/33"),
            ("PATHS", ","),
            ("PATHS", "tcp"),
            ("PEER_TIMEOUT", "0"),
            ("UNEXPECTED_LIMIT", "-1"),
        ];
        for (name, value) in cases {
            let message = with(name, value).unwrap_err()[0].to_string();
            assert!(message.starts_with(&format!("FI_RSFAB_{name}=\"{value}\" is not valid: expected ")));
        }
    }
}
