//! What a report says of the host that a rank runs on.

use std::collections::BTreeMap;
use std::fs;

use rsfab::settings::{PREFIX, TABLE, in_environment};
use rustix::system::uname;

use crate::limits::Limits;

pub(crate) fn name() -> String {
    uname().nodename().to_string_lossy().into_owned()
}

/// This is equal for the processes of one host, and differs between hosts even if their names do not.
pub(crate) fn identity() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {} {}", name(), boot.trim(), network.display())
}

/// Returns the versions, limits and settings that should be the same on every host.
pub(crate) fn traits() -> BTreeMap<String, String> {
    let mut traits = BTreeMap::from([
        ("rsfab".into(), rsfab::BUILD.into()),
        ("kernel".into(), uname().release().to_string_lossy().into_owned()),
    ]);
    traits.extend(Limits::read().described().map(|(name, value)| (name.into(), value)));
    let settings = TABLE.iter().filter_map(|setting| Some((setting.name, in_environment(setting.name)?)));
    traits.extend(settings.map(|(name, value)| (format!("{PREFIX}{name}"), value)));
    traits
}
