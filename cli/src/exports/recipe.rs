//! What each MPI is told. docs/mpi.md has the reason for every variable, and `bench/recipes/compare` measures them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use rsfab::api::host::has_verbs_device;
use rsfab::settings::Settings;

use super::forwarding;
use super::open_mpi::{self, Build};
use super::shell::Shell;
use crate::mpi::{Kind, Mpi};
use crate::{output, plugins};

pub(super) type Variables = BTreeMap<String, String>;
type Lines = &'static [(&'static str, &'static str)];

const PML: &str = "OMPI_MCA_pml";
const BTL: &str = "OMPI_MCA_btl";
const OSC: &str = "OMPI_MCA_osc";
const OFI_MTL: (&str, &str) = ("OMPI_MCA_mtl", "ofi");
const OFI_NETMOD: (&str, &str) = ("MPIR_CVAR_CH4_NETMOD", "ofi");
const EAGER_SEND_LIMIT: (&str, &str) = ("UCX_RNDV_SEND_NBR_THRESH", "32769");

const UCX_MESSAGES: Lines = &[
    (PML, "ucx"),
    ("OMPI_MCA_pml_ucx_tls", "any"),
    ("OMPI_MCA_pml_ucx_devices", "any"),
    ("UCX_TLS", "rsfab,self"),
];
const UCX_WINDOWS: Lines = &[(BTL, "self"), (OSC, "sm,ucx")];
/// Within a host Open MPI 4 keeps its own `rdma`, whose atomics take half the time of those of `ucx`.
const OPEN_MPI_4_WINDOWS: Lines = &[
    (BTL, "self,vader"),
    (OSC, "sm,rdma,ucx"),
    // This ranks `rdma` above `ucx`, and below `sm`, since it crashes in the windows that `sm` can serve.
    ("OMPI_MCA_osc_rdma_priority", "90"),
    // `rdma` declines a window between hosts, and would print that as an error.
    ("OMPI_MCA_bml_r2_show_unreach_errors", "0"),
];
const LIBFABRIC_WINDOWS: Lines = &[(BTL, "self,ofi"), (OSC, "sm,rdma")];
const ALL_UCX_WINDOWS: Lines = &[(BTL, "self"), (OSC, "ucx")];

/// Returns the recipe in which the MPI keeps its own shared memory, and rsfab joins the hosts.
fn between_hosts(kind: Kind) -> Lines {
    const OB1: (&str, &str) = (PML, "ob1");
    const MESSAGES_TOO: (&str, &str) = ("OMPI_MCA_btl_ofi_mode", "2");
    match kind {
        Kind::Openmpi4 => &[
            OB1,
            MESSAGES_TOO,
            (BTL, "self,vader,ofi"),
            (OSC, "sm,pt2pt"),
            ("OMPI_MCA_osc_pt2pt_receive_count", "1"),
        ],
        Kind::Openmpi5 => &[OB1, MESSAGES_TOO, (BTL, "self,sm,ofi"), (OSC, "sm,rdma")],
        Kind::Impi => &[
            ("I_MPI_FABRICS", "shm:ofi"),
            ("I_MPI_SHM_SPIN_RATIO", "8"),
            ("MPIR_CVAR_CH4_OFI_ENABLE_RMA", "0"),
        ],
        Kind::Mpich | Kind::Mvapich => &[OFI_NETMOD, ("MPIR_CVAR_CH4_RMA_AM_PROGRESS_INTERVAL", "100")],
    }
}

/// Returns the recipe in which rsfab carries the traffic within a host too.
fn all_traffic(kind: Kind) -> Lines {
    const CM: (&str, &str) = (PML, "cm");
    match kind {
        Kind::Openmpi4 => &[CM, OFI_MTL, (BTL, "self"), (OSC, "pt2pt")],
        Kind::Openmpi5 => &[CM, OFI_MTL, (BTL, "self,ofi"), (OSC, "rdma")],
        Kind::Impi => &[("I_MPI_FABRICS", "ofi"), ("I_MPI_COLL_INTRANODE", "pt2pt")],
        Kind::Mpich | Kind::Mvapich => &[OFI_NETMOD, ("MPIR_CVAR_NOLOCAL", "1")],
    }
}

/// Returns variables with which no MPI starts, and whose values show in its complaint.
pub(super) fn refusal() -> Variables {
    const ABSENT: &str = "rsfab-env-failed";
    let lines = [(PML, ABSENT), ("FI_PROVIDER", ABSENT), ("I_MPI_OFI_PROVIDER", ABSENT), OFI_NETMOD];
    lines.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}

#[derive(Args, Clone, Copy, Default)]
pub(crate) struct Choice {
    /// Take Open MPI through UCX, or fail. By default it goes that way if its UCX can load rsfab
    #[arg(long)]
    ucx: bool,
    /// Take Open MPI through libfabric alone, as the other MPIs go
    #[arg(long, conflicts_with = "ucx")]
    libfabric: bool,
    /// Give rsfab all traffic, for tests and benchmarks. Some MPI calls then fail or give wrong results
    #[arg(long)]
    all_traffic: bool,
}

impl Choice {
    /// Returns whether the recipe depends on how the MPI was built, which takes a slow run of `ompi_info` to learn.
    fn depends_on_build(self, kind: Kind) -> bool {
        match kind {
            // The site's own parameters decide how variables are passed to other hosts.
            Kind::Openmpi4 => true,
            Kind::Openmpi5 => self.ucx || !self.all_traffic,
            Kind::Impi | Kind::Mpich | Kind::Mvapich => false,
        }
    }
}

/// Returns the variables that make an MPI use rsfab in the way that `choice` asks for.
pub(super) fn choose(
    kind: Kind,
    installed: Option<&Mpi>,
    choice: Choice,
    shell: &Shell,
) -> Result<Variables> {
    ensure!(
        !choice.ucx || kind.is_open_mpi(),
        "--ucx is for Open MPI; {} reaches rsfab through libfabric",
        kind.title()
    );
    let build = installed.filter(|_| choice.depends_on_build(kind)).and_then(|mpi| Build::of(mpi, shell));
    let mut recipe = Recipe { kind, build: build.as_ref(), shell, variables: Variables::new() };
    if choice.ucx {
        recipe.through_ucx(choice)?;
    } else if choice.all_traffic {
        recipe.through_libfabric(all_traffic(kind))?;
    } else if choice.libfabric || !kind.is_open_mpi() {
        recipe.through_libfabric(between_hosts(kind))?;
    } else {
        recipe.through_ucx_if_possible(choice)?;
    }
    forwarding::add(&mut recipe.variables, kind, recipe.build, shell)?;
    Ok(recipe.variables)
}

/// The variables of a recipe while they are being gathered.
struct Recipe<'a> {
    kind: Kind,
    /// This is `None` unless the recipe depends on Open MPI's build, and its `ompi_info` was found.
    build: Option<&'a Build>,
    shell: &'a Shell,
    variables: Variables,
}

impl Recipe<'_> {
    fn through_ucx_if_possible(&mut self, choice: Choice) -> Result<()> {
        let attempt = self
            .build
            .context("that Open MPI's ompi_info is not on PATH")
            .and_then(|_| self.through_ucx(choice));
        let Err(obstacle) = attempt else { return Ok(()) };
        self.variables.clear();
        self.through_libfabric(between_hosts(self.kind))
            .map_err(|error| anyhow!("{obstacle:#}; and {error:#}"))?;
        eprintln!("rsfab: going through libfabric, since {}", output::printable(&format!("{obstacle:#}")));
        Ok(())
    }

    fn through_ucx(&mut self, choice: Choice) -> Result<()> {
        let plugin = plugins::ucx_transport().map_err(with_cure)?;
        let ucx = self.build.map_or(Ok("libucp.so.0".into()), Build::ucx)?;
        let open_mpi::Ucx { method, has_cuda } = open_mpi::examine_ucx(&ucx, &plugin)?;
        self.prepend(method.variable, method.path)?;
        self.set(UCX_MESSAGES);
        // Without these UCX takes a device pointer for host memory. Where it lacks them, naming them draws a warning.
        if has_cuda {
            self.set(&[("UCX_TLS", "rsfab,self,cuda")]);
        }
        // UCP sends up to 256 KiB of an `MPI_Send` eagerly. That is fastest within a host and by UDP, but forgoes RDMA.
        if self.shell.get(EAGER_SEND_LIMIT.0)?.is_none()
            && Settings::from_environment().is_ok_and(|settings| has_verbs_device(&settings))
        {
            self.set(&[EAGER_SEND_LIMIT]);
        }
        // A list that was made for other transports could leave out rsfab's shared memory, or all but one of its links.
        self.overrule("UCX_NET_DEVICES", "all")?;
        self.overrule("UCX_SHM_DEVICES", "all")?;
        // Whatever else in the job uses libfabric then takes rsfab too.
        if let Ok(provider) = plugins::provider() {
            self.select(&provider)?;
        }
        if choice.all_traffic {
            self.set(ALL_UCX_WINDOWS);
        } else if self.kind == Kind::Openmpi4 {
            self.set(OPEN_MPI_4_WINDOWS);
        } else if self.build.is_some_and(|build| build.has("btl:ofi")) {
            self.through_libfabric(LIBFABRIC_WINDOWS)?;
        } else {
            self.set(UCX_WINDOWS);
        }
        Ok(())
    }

    fn through_libfabric(&mut self, lines: Lines) -> Result<()> {
        let component = if lines.contains(&OFI_MTL) { "mtl:ofi" } else { "btl:ofi" };
        ensure!(
            self.build.is_none_or(|build| build.has(component)),
            "this Open MPI was built without libfabric"
        );
        self.select(&plugins::provider().map_err(with_cure)?)?;
        self.set(lines);
        // Open MPI 4's `mtl ofi` passes device pointers on without a word.
        if self.kind == Kind::Openmpi4
            && lines.contains(&OFI_MTL)
            && self.build.is_some_and(Build::is_cuda_aware)
        {
            self.set(&[("FI_RSFAB_CUDA", "always")]);
        }
        if self.kind == Kind::Impi {
            self.overrule("I_MPI_OFI_PROVIDER", "rsfab")?;
        }
        Ok(())
    }

    fn select(&mut self, provider: &Path) -> Result<()> {
        self.set(&[("FI_PROVIDER", "rsfab")]);
        self.prepend("FI_PROVIDER_PATH", plugins::folder_of(provider))
    }

    fn set(&mut self, lines: &[(&str, &str)]) {
        self.variables.extend(lines.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
    }

    /// Sets a variable only if the user has set it, since it does no harm while unset.
    fn overrule(&mut self, name: &str, value: &str) -> Result<()> {
        if self.shell.get(name)?.is_some() {
            self.set(&[(name, value)]);
        }
        Ok(())
    }

    fn prepend(&mut self, list: &str, path: &Path) -> Result<()> {
        let item = path.to_str().filter(|text| !text.contains(':')).with_context(|| {
            format!("{list} cannot hold {}, which has a colon or is not UTF-8", path.display())
        })?;
        self.variables.insert(list.to_owned(), self.shell.prepended(list, &[item.to_owned()])?);
        Ok(())
    }
}

fn with_cure(error: anyhow::Error) -> anyhow::Error {
    anyhow!("{error}; {}", plugins::CURE)
}
