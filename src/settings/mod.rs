//! The `FI_RSFAB_*` settings: one table gives their names, help, defaults and parsers.

mod misspelt;
mod parse;
mod request;
mod selection;

use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;

pub use misspelt::{Misspelt, full_names};
use parse::*;
pub use request::Request;
pub use selection::{DeviceChoice, InterfaceChoice, NamePattern, Selection};

pub const PREFIX: &str = "FI_RSFAB_";

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Paths: u8 {
        const SHM = 1;
        const UDP = 2;
        const VERBS = 4;
    }
}

impl Paths {
    pub const NETWORK: Self = Self::UDP.union(Self::VERBS);
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum GidChoice {
    #[default]
    Auto,
    Index(u8),
    Subnet(IpNet),
}

/// When CUDA device memory is carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CudaUse {
    #[default]
    Off,
    WhenAsked,
    /// Also for a program that passes device pointers without a word.
    Always,
}

/// What a sender takes as a sign of congestion over UDP, beside loss and ECN's marks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CongestionSignals {
    #[default]
    Delay,
    LossOnly,
}

/// When a way is taken that is faster only at times: the single copy on one host, or TCP between hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Shortcut {
    Off,
    #[default]
    WhereFaster,
    Always,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VerbsSettings {
    /// These are the devices that were named. If there are none, any that is not excluded may be used.
    pub devices: Vec<DeviceChoice>,
    pub excluded_devices: Vec<DeviceChoice>,
    pub gid: GidChoice,
    pub partition: Option<u16>,
    pub service_level: u8,
    pub traffic_class: Option<u8>,
    pub rails: usize,
    pub rc_limit: usize,
    /// This is `None` for `auto`.
    pub rdma_threshold: Option<usize>,
    /// This is `None` for `auto`.
    pub cache_limit: Option<usize>,
}

impl VerbsSettings {
    /// Returns whether a port may be used. Without a port, it returns whether any of the device's may.
    pub fn allows(&self, device: &str, port: Option<u8>) -> bool {
        let names = |choice: &DeviceChoice| {
            choice.pattern.matches(device) && choice.port.zip(port).is_none_or(|(one, other)| one == other)
        };
        // Excluding one port leaves the device's others.
        let excludes = |choice: &DeviceChoice| names(choice) && (choice.port.is_none() || port.is_some());
        (self.devices.is_empty() || self.devices.iter().any(names))
            && !self.excluded_devices.iter().any(excludes)
    }

    fn select(&mut self, selection: Selection<DeviceChoice>) {
        match selection {
            Selection::Any => {}
            Selection::Only(named) => self.devices = named,
            Selection::AllBut(excluded) => self.excluded_devices = excluded,
        }
    }
}

/// The value of every setting. It is made by [`Self::read`], since `default()` does not apply the table's defaults.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub congestion: CongestionSignals,
    pub cuda: CudaUse,
    pub interfaces: Selection<InterfaceChoice>,
    pub ports: Option<RangeInclusive<u16>>,
    pub verify: bool,
    pub paths: Paths,
    pub peer_timeout: Duration,
    pub single_copy: Shortcut,
    pub stats: bool,
    pub tcp: Shortcut,
    pub unexpected_limit: usize,
    pub verbs: VerbsSettings,
}

/// One row of [`TABLE`].
#[derive(Debug)]
pub struct Setting {
    /// The name lacks [`PREFIX`].
    pub name: &'static str,
    pub help: &'static str,
    pub accepts: &'static str,
    pub default: &'static str,
    /// This parses a value into its field, and returns `None` if the value is bad.
    apply: fn(&mut Settings, &str) -> Option<()>,
}

const SWITCH: &str = "1, 0, yes, no, on, off, true or false";
const SIZE: &str = "a size such as 65536, 64K, 64KiB or 1.5G (units are powers of 1024)";
const TIME: &str = "a time above zero such as 90 (seconds), 500ms, 90s, 10m or 2h";

pub const TABLE: &[Setting] = &[
    Setting {
        name: "CACHE_LIMIT",
        help: "How much of a process's memory may stay registered for RDMA between transfers; 0 turns the cache off",
        accepts: "auto, or a size such as 65536, 64K, 64KiB or 1.5G (units are powers of 1024)",
        default: "auto",
        apply: |settings, text| size_or_auto(text).map(|value| settings.verbs.cache_limit = value),
    },
    Setting {
        name: "CONGESTION",
        help: "Whether UDP slows down as soon as queues delay it, or only for loss and ECN's marks",
        accepts: "delay or loss",
        default: "delay",
        apply: |settings, text| congestion(text).map(|value| settings.congestion = value),
    },
    Setting {
        name: "CUDA",
        help: "Offer FI_HMEM for CUDA device memory; with always, also carry it for a program that does not ask",
        accepts: "always, or 1, 0, yes, no, on, off, true or false",
        default: "no",
        apply: |settings, text| cuda_use(text).map(|value| settings.cuda = value),
    },
    Setting {
        name: "DEVICE",
        help: "The RDMA ports that verbs may use; each process takes the nearest",
        accepts: "any, or a comma-separated list such as mlx5_0, mlx5_1:2 or hfi*; one ^ at the front excludes the whole list",
        default: "any",
        apply: |settings, text| devices(text).map(|value| settings.verbs.select(value)),
    },
    Setting {
        name: "ENABLE",
        help: "Offer rsfab to a job that does not name it in FI_PROVIDER, UCX_TLS or its hints",
        accepts: SWITCH,
        default: "no",
        // The value is only checked here. `Request` reads it, before any other setting.
        apply: |_, text| switch(text).map(drop),
    },
    Setting {
        name: "GID",
        help: "The GID that verbs uses",
        accepts: "auto, an index from 0 to 255, or a subnet such as 10.1.0.0/16",
        default: "auto",
        apply: |settings, text| gid(text).map(|value| settings.verbs.gid = value),
    },
    Setting {
        name: "IFACE",
        help: "The network interfaces that UDP may use and listens on, best first",
        accepts: "any, or a comma-separated list of names and subnets such as eth0, ib* or 10.1.0.0/16; one ^ at the front excludes the whole list",
        default: "any",
        apply: |settings, text| interfaces(text).map(|value| settings.interfaces = value),
    },
    Setting {
        name: "PATHS",
        help: "The paths that may carry traffic",
        accepts: "all, or a comma-separated list of: shm, verbs, udp; one ^ at the front excludes the whole list",
        default: "all",
        apply: |settings, text| paths(text).map(|value| settings.paths = value),
    },
    Setting {
        name: "PEER_TIMEOUT",
        help: "How long a peer may stay silent before operations that wait for it fail, or a close gives up on it",
        accepts: TIME,
        default: "10m",
        apply: |settings, text| time(text).map(|value| settings.peer_timeout = value),
    },
    Setting {
        name: "PKEY",
        help: "The InfiniBand partition that verbs uses",
        accepts: "auto, or a partition key such as 0x8012",
        default: "auto",
        apply: |settings, text| partition(text).map(|value| settings.verbs.partition = value),
    },
    Setting {
        name: "PORTS",
        help: "The UDP ports that may be taken, one for each domain or socket address",
        accepts: "any, a port such as 5000, or a range such as 5000-5100",
        default: "any",
        apply: |settings, text| ports(text).map(|value| settings.ports = value),
    },
    Setting {
        name: "RAILS",
        help: "How many RDMA ports a process keeps open, and stripes long transfers over",
        accepts: "1 or 2",
        default: "2",
        apply: |settings, text| {
            number(text).filter(|count| (1..=2).contains(count)).map(|value| settings.verbs.rails = value)
        },
    },
    Setting {
        name: "RC_LIMIT",
        help: "With how many peers a transport may have RC queue pairs for RDMA, and with how many for short messages; 0 keeps to UD",
        accepts: "a whole number",
        default: "64",
        apply: |settings, text| number(text).map(|value| settings.verbs.rc_limit = value),
    },
    Setting {
        name: "RDMA_THRESHOLD",
        help: "The length from which a transfer over verbs goes by RDMA",
        accepts: "auto, or a size such as 65536, 64K, 64KiB or 1.5G (units are powers of 1024)",
        default: "auto",
        apply: |settings, text| size_or_auto(text).map(|value| settings.verbs.rdma_threshold = value),
    },
    Setting {
        name: "SERVICE_LEVEL",
        help: "The InfiniBand service level",
        accepts: "a number from 0 to 15",
        default: "0",
        apply: |settings, text| {
            number(text).filter(|&level| level < 16).map(|value| settings.verbs.service_level = value)
        },
    },
    Setting {
        name: "SINGLE_COPY",
        help: "Let the kernel copy long transfers straight between the processes of a host; with auto, where that is faster",
        accepts: "auto, always, or 1, 0, yes, no, on, off, true or false",
        default: "auto",
        apply: |settings, text| shortcut(text).map(|value| settings.single_copy = value),
    },
    Setting {
        name: "STATS",
        help: "Print messages and bytes per path on standard error when an endpoint closes",
        accepts: SWITCH,
        default: "no",
        apply: |settings, text| switch(text).map(|value| settings.stats = value),
    },
    Setting {
        name: "TCP",
        help: "Let TCP carry bulk data in place of UDP; with auto, where that is faster and the network is clear",
        accepts: "auto, always, or 1, 0, yes, no, on, off, true or false",
        default: "auto",
        apply: |settings, text| shortcut(text).map(|value| settings.tcp = value),
    },
    Setting {
        name: "TRAFFIC_CLASS",
        help: "The traffic class of routed verbs packets; on RoCE, four times the DSCP plus the ECN bits",
        accepts: "auto, or a number from 0 to 255",
        default: "auto",
        apply: |settings, text| traffic_class(text).map(|value| settings.verbs.traffic_class = value),
    },
    Setting {
        name: "UNEXPECTED_LIMIT",
        help: "Memory an endpoint takes for messages without a receive, before senders keep the data or wait",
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

/// Returns the text of a setting in the environment. `name` lacks [`PREFIX`].
pub fn in_environment(name: &str) -> Option<String> {
    std::env::var_os(format!("{PREFIX}{name}")).map(|value| value.to_string_lossy().into_owned())
}

/// Returns false if libfabric's own `FI_HMEM_DISABLE_P2P` says that device memory must pass through the host.
pub fn allows_peer_to_peer() -> bool {
    std::env::var("FI_HMEM_DISABLE_P2P").ok().and_then(|text| switch(text.trim())) != Some(true)
}

impl Settings {
    pub fn from_environment() -> Result<Self, Vec<BadSetting>> {
        Self::read(in_environment)
    }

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

    /// As [`Self::read`], for when a job first asks for rsfab. It warns of misspelt and bad settings, and returns
    /// `None` if any is bad.
    pub fn read_or_warn(lookup: impl FnMut(&str) -> Option<String>) -> Option<Self> {
        log::info!("rsfab {}", crate::BUILD);
        for variable in Misspelt::all() {
            log::warn!("{variable}");
        }
        let settings = Self::read(lookup);
        for bad in settings.as_ref().err().into_iter().flatten() {
            log::warn!("{bad}");
        }
        settings.ok()
    }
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
        for (text, wanted) in [("", CudaUse::Off), ("Yes", CudaUse::WhenAsked), (" ALWAYS", CudaUse::Always)]
        {
            assert_eq!(with("CUDA", text).unwrap().cuda, wanted);
        }
        assert!(with("STATS", " On\r").unwrap().stats);
        assert_eq!(with("PATHS", " Shm, ").unwrap().paths, Paths::SHM);
        assert_eq!(with("PEER_TIMEOUT", " ").unwrap().peer_timeout, Duration::from_secs(600));
    }

    #[test]
    fn paths_can_be_excluded() {
        for text in ["^udp", "^ UDP,", "^=udp", "shm,verbs,"] {
            assert_eq!(with("PATHS", text).unwrap().paths, Paths::SHM | Paths::VERBS, "{text}");
        }
        assert_eq!(with("PATHS", "^udp,verbs").unwrap().paths, Paths::SHM);
        assert_eq!(with("PATHS", "all,").unwrap().paths, Paths::all());
    }

    #[test]
    fn devices_can_be_excluded() {
        let ports = [("mlx5_0", 1), ("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("hfi1_0", 1)];
        let cases = [
            ("^mlx5_0,hfi1_0", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
            ("^mlx5", "hfi1_0:1"),
            ("^=mlx5,hfi1_0", "mlx5_0:1 mlx5_1:1 mlx5_1:2 mlx5_10:1"),
            ("^mlx5_1", "mlx5_0:1 mlx5_10:1 hfi1_0:1"),
            ("^mlx5_1*", "mlx5_0:1 hfi1_0:1"),
            ("^mlx5_1:1,hfi,", "mlx5_0:1 mlx5_1:2 mlx5_10:1"),
            ("=mlx5_1:2,mlx5_0", "mlx5_0:1 mlx5_1:2"),
            ("mlx5,hfi*", "hfi1_0:1"),
        ];
        for (text, expected) in cases {
            let verbs = with("DEVICE", text).unwrap().verbs;
            let allowed: Vec<String> = ports
                .iter()
                .filter(|&&(device, port)| verbs.allows(device, None) && verbs.allows(device, Some(port)))
                .map(|(device, port)| format!("{device}:{port}"))
                .collect();
            assert_eq!(allowed.join(" "), expected, "{text}");
        }
    }

    #[test]
    fn a_bad_value_is_named_with_the_accepted_forms() {
        let cases = [
            ("STATS", "2"),
            ("DEVICE", "mlx5_0:0"),
            ("GID", "256"),
            ("PKEY", "0x8000"),
            ("SERVICE_LEVEL", "16"),
            ("RAILS", "0"),
            ("RAILS", "3"),
            ("TRAFFIC_CLASS", "256"),
            ("PORTS", "9-8"),
            ("PORTS", "70000"),
            ("IFACE", "10.0.0.0/33"),
            ("IFACE", "eth0,^lo"),
            ("IFACE", "^docker0,eth0,^lo"),
            ("IFACE", "!docker0,lo"),
            ("IFACE", "=^eth0"),
            ("IFACE", "eth0,=eth1"),
            ("IFACE", "any,eth0"),
            ("IFACE", "^"),
            ("IFACE", "^any"),
            ("DEVICE", "mlx5_0,^mlx5_1"),
            ("PATHS", "shm,^udp"),
            ("PATHS", "^shm,udp,verbs"),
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
