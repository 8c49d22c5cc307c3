//! Each libfabric, UCX and MPI that can be found, and whether it really loads its plugin.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use super::job::{self, Needs};
use super::section;
use crate::findings::Findings;
use crate::mpi::{self, Mpi};
use crate::plugins;
use crate::probe::{self, LoadMethod, Loading, Probe};
use crate::status_line::StatusLine;

#[derive(Serialize)]
pub(super) struct Software {
    provider: Option<PathBuf>,
    ucx_transport: Option<PathBuf>,
    software: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    name: &'static str,
    version: String,
    file: PathBuf,
    loads_rsfab: bool,
    /// This names what had to be added to the environment before it loaded rsfab.
    needs: Option<&'static str>,
}

pub(super) fn examine(findings: &mut Findings, status_line: &StatusLine) -> Software {
    let provider = plugins::provider().and_then(loadable);
    let provider = provider.map_err(|error| findings.fault(format!("{error:#}"), plugins::CURE)).ok();
    let ucx_transport = plugins::ucx_transport().and_then(loadable);

    status_line.show("looking for MPIs");
    let mut mpis = Vec::new();
    for launcher in mpi::launchers() {
        match Mpi::behind(&launcher) {
            Ok(mpi) => mpis.push(mpi),
            Err(error) => findings.warn(
                format!("{} --version: {error:#}", launcher.display()),
                "load that MPI's environment, or take it off PATH",
            ),
        }
    }

    let mut inventory = Inventory { findings, status_line, mpis: &mpis, entries: Vec::new() };
    inventory.libfabrics(provider.as_deref());
    inventory.ucxs(&ucx_transport);
    for (index, mpi) in mpis.iter().enumerate() {
        let is_default = index == 0;
        let needs = if provider.is_some() { inventory.start_job(mpi, is_default) } else { None };
        inventory.add_mpi(mpi, needs);
    }
    let software = inventory.entries;
    if software.is_empty() {
        findings.warn(
            "there is no libfabric, UCX or MPI here to load rsfab",
            "load your MPI's module, or put it on PATH, and run this again",
        );
    }
    Software { provider, ucx_transport: ucx_transport.ok(), software }
}

fn loadable(plugin: PathBuf) -> Result<PathBuf> {
    Probe::new("plugin", Some(&plugin))
        .run::<()>()
        .with_context(|| format!("{} does not load", plugin.display()))?;
    Ok(plugin)
}

/// The software that has been tried so far.
struct Inventory<'a> {
    findings: &'a mut Findings,
    status_line: &'a StatusLine,
    mpis: &'a [Mpi],
    entries: Vec<Entry>,
}

impl Inventory<'_> {
    /// Tries each copy of a library: the one that the loader finds by itself, those on `LD_LIBRARY_PATH`, and each
    /// MPI's own. It returns those that did not take the plugin.
    fn try_each<'a>(
        &mut self,
        name: &'static str,
        file_name: &str,
        load: impl Fn(&Path) -> Result<Loading<'a>>,
    ) -> Vec<Loading<'a>> {
        let listed = plugins::folders_in("LD_LIBRARY_PATH").into_iter().map(|folder| folder.join(file_name));
        let files = listed.chain(self.mpis.iter().filter_map(|mpi| mpi.library(file_name)));
        let mut seen = HashSet::new();
        let mut refusals = Vec::new();
        for file in [file_name.into()].into_iter().chain(files.filter_map(|file| file.canonicalize().ok())) {
            if !seen.insert(file.clone()) {
                continue;
            }
            self.status_line.show(format_args!("loading {}", file.display()));
            match load(&file) {
                Ok(loading) => {
                    let library = &loading.library;
                    seen.insert(library.file.clone());
                    self.entries.push(Entry {
                        name,
                        version: library.version.clone(),
                        file: library.file.clone(),
                        loads_rsfab: library.lists_rsfab,
                        needs: loading.method.filter(|_| library.lists_rsfab).map(|method| method.variable),
                    });
                    if !library.lists_rsfab {
                        refusals.push(loading);
                    }
                }
                Err(error) if error.to_string().starts_with(&format!("{file_name}: cannot open")) => {}
                Err(error) => self.findings.warn(
                    format!("{} cannot be used: {error:#}", file.display()),
                    format!("reinstall that {name}, or put what it needs on LD_LIBRARY_PATH"),
                ),
            }
        }
        refusals
    }

    fn libfabrics(&mut self, plugin: Option<&Path>) {
        let methods = [
            None,
            plugin
                .map(|plugin| LoadMethod { variable: "FI_PROVIDER_PATH", path: plugins::folder_of(plugin) }),
        ];
        let refusals = self.try_each("libfabric", "libfabric.so.1", |file| {
            probe::try_loading(|| Probe::new("libfabric", Some(file)).env("FI_PROVIDER", "rsfab"), &methods)
        });
        for Loading { library, output, .. } in refusals.into_iter().filter(|_| plugin.is_some()) {
            self.findings.fault(
                format!("{} does not offer rsfab{}", library.file.display(), probe::explanation(&output)),
                "use libfabric 1.17 or later; `FI_LOG_LEVEL=debug fi_info -p rsfab` gives its reason",
            );
        }
    }

    /// Tries each UCX. A failure is only a warning, since every MPI can take libfabric instead.
    fn ucxs(&mut self, plugin: &Result<PathBuf>) {
        let mut methods = vec![None];
        methods.extend(plugin.iter().flat_map(|plugin| probe::ucx_methods(plugin)));
        let refusals = self.try_each("UCX", "libucp.so.0", |file| {
            probe::try_loading(|| Probe::new("ucx", Some(file)), &methods)
        });
        match plugin {
            Err(error) if !refusals.is_empty() => self.findings.warn(format!("{error:#}"), plugins::CURE),
            _ => {
                for Loading { library, output, .. } in &refusals {
                    self.findings.warn(
                        format!(
                            "{} does not offer rsfab{}",
                            library.file.display(),
                            probe::explanation(output)
                        ),
                        "use UCX 1.13 to 1.22; with another, `rsfab env` goes through libfabric",
                    );
                }
            }
        }
    }

    fn start_job(&mut self, mpi: &Mpi, is_default: bool) -> Option<Needs> {
        self.status_line.show(format_args!("starting {} {}", mpi.kind.title(), mpi.version));
        job::examine(mpi, is_default, self.findings)
    }

    fn add_mpi(&mut self, mpi: &Mpi, needs: Option<Needs>) {
        self.entries.push(Entry {
            name: mpi.kind.title(),
            version: mpi.version.clone(),
            file: mpi.launcher.clone(),
            loads_rsfab: needs.is_some(),
            needs: (needs == Some(Needs::Recipe)).then_some("rsfab env"),
        });
    }
}

impl Display for Software {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let plugins = [("libfabric provider", &self.provider), ("UCX transport", &self.ucx_transport)];
        let place =
            |file: &Option<PathBuf>| file.as_ref().map_or("none".into(), |file| file.display().to_string());
        section(out, ["PLUGIN", "FILE"], plugins.map(|(name, file)| [name.into(), place(file)]))?;
        let rows = self.software.iter().map(|entry| {
            let loads = match (entry.loads_rsfab, entry.needs) {
                (false, _) => "no".into(),
                (true, None) => "yes".into(),
                (true, Some(needs)) => format!("with {needs}"),
            };
            [entry.name.into(), entry.version.clone(), loads, entry.file.display().to_string()]
        });
        section(out, ["SOFTWARE", "VERSION", "LOADS RSFAB", "FILE"], rows)
    }
}
