//! A host as the report describes it.

use std::collections::BTreeMap;
use std::{env, fs};

use anyhow::Result;
use rsfab::api::host;
use serde::{Deserialize, Serialize};

use super::worker::Library;
use crate::sys::interfaces;
use crate::{plugins, this_host};

/// This trait gives the version and the file of the libfabric that the workers load.
pub(super) const LIBFABRIC: &str = "libfabric";
/// Variables that start so steer a provider.
const SETTINGS: [&str; 3] = ["FI_", "PSM2_", "PSM3_"];
/// A report is meant to be passed on, and a variable with one of these in its name may hold a job's secret.
const SECRETS: [&str; 2] = ["_KEY", "UUID"];

#[derive(Serialize, Deserialize)]
pub(super) struct Host {
    pub name: String,
    pub identity: String,
    /// These are its hardware, versions, limits and settings.
    pub traits: BTreeMap<String, String>,
    /// These are the providers that its libfabric has loaded, whether or not they have a device.
    pub providers: Vec<String>,
}

impl Host {
    pub(super) fn describe(library: Library) -> Result<Self> {
        let mut traits = this_host::traits();
        let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let interfaces =
            interfaces::list()?.into_iter().filter(|one| one.is_up && !one.address.is_loopback());
        let mtus: BTreeMap<_, _> = interfaces.filter_map(|one| Some((one.name, one.mtu?))).collect();
        let described = [
            ("processor", model.map_or(env::consts::ARCH, |(_, model)| model.trim()).to_owned()),
            (LIBFABRIC, format!("{} ({})", library.version, library.file.display())),
            ("rsfab plugin", plugins::provider()?.display().to_string()),
            ("RDMA ports", listed(rdma_ports())),
            ("interfaces", listed(mtus.iter().map(|(name, mtu)| format!("{name} (MTU {mtu})")).collect())),
        ];
        traits.extend(described.map(|(name, value)| (name.to_owned(), value)));
        let variables = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        for (name, value) in
            variables.filter(|(name, _)| SETTINGS.iter().any(|start| name.starts_with(start)))
        {
            let is_secret = SECRETS.iter().any(|part| name.contains(part));
            traits
                .insert(name, if is_secret { "(set)".into() } else { value.to_string_lossy().into_owned() });
        }
        // Each worker has its own.
        traits.remove("FI_PROVIDER");
        Ok(Self {
            name: this_host::name(),
            identity: this_host::identity(),
            traits,
            providers: library.providers,
        })
    }
}

fn listed(items: Vec<String>) -> String {
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

fn rdma_ports() -> Vec<String> {
    let devices = host::verbs_device_names().unwrap_or_default();
    let ports = devices.iter().flat_map(|device| host::verbs_ports(device).unwrap_or_default());
    let described = ports.filter(|port| port.is_active).map(|port| {
        let link = if port.is_ethernet { "Ethernet" } else { "InfiniBand" };
        let from_kernel = ["hca_type", "fw_ver"].iter().filter_map(|file| {
            let text = fs::read_to_string(format!("/sys/class/infiniband/{}/{file}", port.device)).ok()?;
            Some(format!(", {}", text.trim())).filter(|_| !text.trim().is_empty())
        });
        let model: String = from_kernel.collect();
        format!("{}:{} ({link}, {} Gb/s, MTU {}{model})", port.device, port.number, port.gigabits, port.mtu)
    });
    described.collect()
}
