//! What each process tells the others before any data moves.

use std::collections::BTreeMap;

use anyhow::Result;
use rsfab::api::Name;
use serde::{Deserialize, Serialize};

use crate::measure::path_names;
use crate::sys::endpoint::Endpoint;
use crate::sys::interfaces;
use crate::this_host;

/// One rank's description of its host and its endpoint.
#[derive(Serialize, Deserialize)]
pub(super) struct RankInfo {
    /// This is [`this_host::identity`].
    pub machine: String,
    pub host: Host,
    /// This is the endpoint's name in hexadecimal, unless no endpoint could be opened.
    endpoint: Option<String>,
}

/// A host as the report lists it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Host {
    pub name: String,
    /// These are the versions, limits and settings that should be the same on every host.
    pub traits: BTreeMap<String, String>,
    /// This says why no endpoint could be opened.
    pub error: Option<String>,
    pub warnings: Vec<String>,
}

impl RankInfo {
    pub(super) fn new(endpoint: &Result<Endpoint>, warnings: Vec<String>) -> Self {
        let mut traits = this_host::traits();
        if let Ok(Endpoint { name, .. }) = endpoint {
            traits.insert("paths".into(), path_names(name.paths()));
            traits.extend(best_mtu(name).map(|mtu| ("MTU".into(), mtu.to_string())));
        }

        let error = endpoint.as_ref().err().map(|error| format!("{error:#}"));
        Self {
            machine: this_host::identity(),
            host: Host { name: this_host::name(), traits, error, warnings },
            endpoint: endpoint.as_ref().ok().map(|endpoint| hex::encode(endpoint.name.bytes())),
        }
    }

    /// Returns the name of the rank's endpoint, or `None` if it could not open one.
    pub(super) fn endpoint(&self) -> Option<Result<Name>> {
        self.endpoint.as_ref().map(|name| Ok(Name::parse(&hex::decode(name)?)?))
    }
}

/// Returns the MTU of the interface that has the endpoint's preferred address.
fn best_mtu(name: &Name) -> Option<u32> {
    let best = name.addresses().next()?.ip();
    interfaces::list().ok()?.into_iter().find(|interface| interface.address == best)?.mtu
}
