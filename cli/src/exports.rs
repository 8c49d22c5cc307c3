//! `rsfab env`: the variables that make an MPI really use rsfab.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::fmt::{self, Display};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use serde::Serialize;

use crate::mpi::{self, Kind, Mpi};
use crate::output::{Format, Verdict};
use crate::plugins;
use crate::probe::{self, Probe};

/// Open MPI 5 passes other hosts only the variables that match a pattern in this.
const HARVESTED: &str = "PMIX_MCA_pmdl_ompi_include_envars";
/// Open MPI 4 has only this, which takes no patterns and rules out `mpiexec -x`.
const FORWARDED: &str = "OMPI_MCA_mca_base_env_list";
const UCX_RECIPE: [(&str, &str); 6] = [
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_osc", "ucx"),
    ("OMPI_MCA_btl", "self"),
    ("OMPI_MCA_pml_ucx_tls", "any"),
    ("OMPI_MCA_pml_ucx_devices", "any"),
    ("UCX_TLS", "rsfab,self"),
];

#[derive(Args)]
pub struct Options {
    /// By default, the MPI of the first mpiexec on PATH
    #[arg(ignore_case = true)]
    mpi: Option<Kind>,
    /// Reach rsfab through UCX instead of libfabric (Open MPI only)
    #[arg(long)]
    ucx: bool,
}

#[derive(Serialize)]
struct Exports {
    mpi: Kind,
    variables: Variables,
}

type Variables = BTreeMap<&'static str, String>;

/// No comments: an unquoted `eval $(rsfab env)` joins the lines.
impl Display for Exports {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.variables
            .iter()
            .try_for_each(|(name, value)| writeln!(out, "export {name}={}", shell_words::quote(value)))
    }
}

pub fn run(options: Options, format: Format) -> Result<Verdict> {
    let kind = match options.mpi {
        Some(kind) => kind,
        None => {
            Mpi::detect().context("cannot tell which MPI to set up; name it, as in `rsfab env mpich`")?.kind
        }
    };
    let not_found = |error| anyhow!("{error}; {}", plugins::CURE);
    let mut variables = if options.ucx {
        through_ucx(kind, &plugins::ucx_transport().map_err(not_found)?)?
    } else {
        through_libfabric(kind, &plugins::provider().map_err(not_found)?)?
    };
    let passing_on = match kind {
        Kind::Openmpi4 => Some((FORWARDED, forwarded(&variables))),
        Kind::Openmpi5 => Some((HARVESTED, harvested(&variables))),
        _ => None,
    };
    variables.extend(passing_on);
    format.print(&Exports { mpi: kind, variables })?;
    Ok(Verdict::Healthy)
}

fn owned(recipe: &[(&'static str, &str)]) -> Variables {
    recipe.iter().map(|&(name, value)| (name, value.to_owned())).collect()
}

pub fn through_libfabric(kind: Kind, plugin: &Path) -> Result<Variables> {
    let mut variables = owned(kind.libfabric_recipe());
    variables.insert("FI_PROVIDER", "rsfab".into());
    variables.insert("FI_PROVIDER_PATH", prepended("FI_PROVIDER_PATH", plugins::folder_of(plugin))?);
    // It would overrule FI_PROVIDER.
    if kind == Kind::Impi && env::var_os("I_MPI_OFI_PROVIDER").is_some() {
        variables.insert("I_MPI_OFI_PROVIDER", "rsfab".into());
    }
    Ok(variables)
}

/// How a UCX takes the plugin depends on its version, so it is tried.
fn through_ucx(kind: Kind, plugin: &Path) -> Result<Variables> {
    ensure!(kind.is_open_mpi(), "--ucx is for Open MPI; {} reaches rsfab through libfabric", kind.title());
    let installed =
        mpi::launchers().iter().filter_map(|file| Mpi::behind(file).ok()).find(|mpi| mpi.kind == kind);
    let file = installed.and_then(|mpi| mpi.library("libucp.so.0")).unwrap_or("libucp.so.0".into());
    let probe = || Probe::new("ucx", Some(&file)).env("LD_PRELOAD", "");
    let loading = probe::try_loading(probe, &probe::ucx_ways(plugin)).context("cannot load UCX")?;
    let (name, value) = loading.way.filter(|_| loading.library.offers_rsfab).with_context(|| {
        format!(
            "UCX {} does not take the plugin{}",
            loading.library.version,
            probe::last_words(&loading.output)
        )
    })?;
    let is_split = name == "LD_PRELOAD" && value.to_string_lossy().contains(' ');
    ensure!(!is_split, "LD_PRELOAD cannot hold a path with a space: {}", value.display());
    let mut variables = owned(&UCX_RECIPE);
    variables.insert(name, prepended(name, value)?);
    Ok(variables)
}

/// The list in `variable`, with `entry` at its front and nowhere else.
fn prepended(variable: &str, entry: &Path) -> Result<String> {
    let entry = entry.to_str().filter(|text| !text.contains(':')).with_context(|| {
        format!("{variable} cannot hold {}, which has a colon or is not UTF-8", entry.display())
    })?;
    let former = env::var(variable).unwrap_or_default();
    let others = former.split(':').filter(|other| !other.is_empty() && *other != entry);
    Ok([entry].into_iter().chain(others).collect::<Vec<_>>().join(":"))
}

fn harvested(variables: &Variables) -> String {
    let former = env::var(HARVESTED).unwrap_or_default();
    let exported =
        variables.keys().copied().filter(|name| !name.starts_with("OMPI_") && !name.starts_with("FI_"));
    let patterns = ["OMPI_*", "OPAL_*", "FI_*"].into_iter().chain(exported).chain(former.split(','));
    let patterns: BTreeSet<_> = patterns.filter(|pattern| !pattern.is_empty()).collect();
    Vec::from_iter(patterns).join(",")
}

/// What the user has listed, what is exported now, and the settings that are set.
fn forwarded(variables: &Variables) -> String {
    let former = env::var(FORWARDED).unwrap_or_default();
    let listed = former.split(';').filter(|name| !name.is_empty());
    let exported = variables.keys().copied().filter(|name| !name.starts_with("OMPI_"));
    let settings =
        rsfab::settings::TABLE.iter().map(|setting| format!("{}{}", rsfab::settings::PREFIX, setting.name));
    let set = settings.filter(|name| env::var_os(name).is_some());
    let names: BTreeSet<_> = listed.chain(exported).map(str::to_owned).chain(set).collect();
    Vec::from_iter(names).join(";")
}
