//! The `FI_RSFAB_*` variables, and those that were meant to be.

use std::collections::BTreeMap;
use std::env;

use rsfab::settings::{self, Misspelt, PREFIX, Request};

use crate::findings::Findings;

/// The values of the settings that are set, by their full names.
pub(super) type Settings = BTreeMap<String, String>;

pub(super) fn examine(findings: &mut Findings) -> Settings {
    let value_of = |name: String| Some((name.clone(), env::var_os(name)?.to_string_lossy().into_owned()));
    let found = settings::full_names().filter_map(value_of).collect();
    for variable in Misspelt::all() {
        findings.fault(variable.problem(), variable.cure());
    }
    for bad in settings::Settings::from_environment().err().unwrap_or_default() {
        findings.fault(
            format!("{PREFIX}{}={:?} is not valid, so no job can use rsfab", bad.name, bad.value),
            format!("unset it, or give {}", bad.accepts),
        );
    }
    if let Some(providers) = env::var("FI_PROVIDER").ok().filter(|providers| Request::is_ruled_out(providers))
    {
        findings.warn(format!("FI_PROVIDER={providers} rules rsfab out"), "eval \"$(rsfab env)\"");
    }
    found
}
