//! Installing changes nothing for a job that did not ask for rsfab.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rsfab_tests::mpi::{Layout, Mpi, checker, judged};
use rsfab_tests::{Job, namespaces, program, trial};
use tempfile::{TempDir, tempdir};

use crate::{prefix, system};

/// Left behind in a user's profile: one that cannot be met, one that cannot be read, and one that does not exist.
const STALE: [&str; 3] = ["FI_RSFAB_IFACE=nosuch0", "FI_RSFAB_VERIFY=ye", "FI_RSFAB_IFCE=eth0"];
/// Runs a command, on rank 0 with the provider path in `$0` and no UCX plugin.
const HIDE_FROM_RANK_0: &str = r#"[ "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" != 0 ] ||
    export FI_PROVIDER_PATH="$0" UCX_MODULES=^rsfab; exec "$@""#;
/// Lays the folder `$0` over the folder `$1`, and runs a command.
const OVERLAY: &str = r#"mount -t overlay overlay -o "lowerdir=$0:$1" "$1" && shift && exec "$@""#;

/// How an MPI comes to find the plugins.
struct Installation {
    /// Words to put before the launcher.
    around: Vec<String>,
    /// `NAME=VALUE` words for each rank.
    variables: Vec<String>,
    _files: TempDir,
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

/// Makes an MPI that would never load a plugin as it is built here into one that does.
fn site_settings(mpi: Mpi) -> Option<&'static str> {
    match mpi {
        // Debian turns off its use of libfabric, which its makers have on.
        Mpi::Open4 => Some("OMPI_MCA_mtl=^psm,psm2"),
        Mpi::Mvapich => Some("MPIR_CVAR_CH4_NETMOD=ofi"),
        _ => None,
    }
}

/// Where the MPI has its libfabric and UCX, if those are not the system's.
fn own_libraries(mpi: Mpi) -> Result<Option<String>> {
    Ok(if mpi == Mpi::Open4 { None } else { Some(text(&mpi.file("lib")?)) })
}

/// The deb's plugins lie where the MPI's libraries look by themselves, as if those were the system's.
fn package(mpi: Mpi) -> Result<Installation> {
    let (files, libdir) = (tempdir()?, system::library_folder()?);
    let unpack = Job::new(program("dpkg-deb")?).arg("--extract").arg(system::package("deb")?);
    unpack.arg(files.path()).run()?.success()?;
    let (folder, variables) = match own_libraries(mpi)? {
        // Intel's scripts name the system's folder, from which this release takes only providers that it knows.
        Some(own) if mpi == Mpi::Intel => {
            (libdir.clone(), vec![format!("FI_PROVIDER_PATH={own}:+{libdir}/libfabric/librsfab-fi.so")])
        }
        own => (own.unwrap_or(libdir.clone()), Vec::new()),
    };
    let mut around: Vec<String> = namespaces()?.iter().map(|word| text(word.as_ref())).collect();
    around.extend(["--mount", "sh", "-c", OVERLAY].map(String::from));
    around.extend([text(files.path()) + &libdir, folder]);
    Ok(Installation { around, variables, _files: files })
}

/// The module is loaded after the MPI's.
fn module(mpi: Mpi) -> Result<Installation> {
    let files = prefix::installed()?;
    let shell = prefix::with_module(&files)?.env("LD_LIBRARY_PATH", own_libraries(mpi)?.unwrap_or_default());
    let listing = shell.arg("env").run()?.success()?.stdout;
    let variables = listing.lines().filter(|line| line.starts_with("FI_") || line.starts_with("UCX_"));
    Ok(Installation { around: Vec::new(), variables: variables.map(String::from).collect(), _files: files })
}

/// Runs the checker behind the words of `before`. Returns how many ranks loaded a plugin.
fn run(mpi: Mpi, layout: Layout, installation: &Installation, before: &[&str]) -> Result<usize> {
    let checker = checker::program(mpi)?;
    let logs = tempdir()?;
    let job = layout.launcher(&mpi.to_string())?.env("MPI_TRANSPORT", "native").behind(&installation.around);
    let job = job.arg("env").args(&installation.variables).args(site_settings(mpi)).arg("FI_RSFAB_STATS=1");
    let job = job.args(before).args(["env", "LD_DEBUG=files"]);
    let job =
        job.arg(format!("LD_DEBUG_OUTPUT={}/rank", logs.path().display())).arg(checker).arg("nonblocking");
    // With the stats on, any endpoint of rsfab's would print a line.
    judged(job.run()?, |job| {
        ensure!(job.stdout.matches("passed pid=").count() == layout.ranks(), "a rank did not pass");
        ensure!(!job.stdout.contains("rsfab:") && !job.stderr.contains("rsfab:"), "rsfab took part");
        Ok(())
    })?;
    let mut loaded = 0;
    for log in fs::read_dir(logs.path())? {
        let is_plugin =
            |line: &str| line.ends_with("/librsfab-fi.so") || line.ends_with("/libuct_rsfab.so.0");
        let log = fs::read_to_string(log?.path())?;
        loaded += usize::from(log.lines().any(|line| line.contains("calling init") && is_plugin(line)));
    }
    Ok(loaded)
}

fn changes_nothing(mpi: Mpi, installation: &Installation) -> Result<()> {
    let own_providers = own_libraries(mpi)?.filter(|_| mpi == Mpi::Intel).unwrap_or("/nowhere".into());
    let (one_host, two_hosts) =
        (Layout::OneHost { ranks: 2 }, Layout::TwoHosts { ranks_on_each: 1, loss_percent: 0 });
    let cases = [(&[][..], 2), (&STALE[..], 2), (&["sh", "-c", HIDE_FROM_RANK_0, &own_providers][..], 1)];
    for (before, expected) in cases {
        // On one host, an MPI may load no network library at all.
        run(mpi, one_host, installation, before)?;
        let loaded = run(mpi, two_hosts, installation, before)?;
        ensure!(loaded == expected, "{loaded} ranks loaded a plugin, not {expected}, with {before:?}");
    }
    Ok(())
}

pub(crate) fn trials() -> impl Iterator<Item = Trial> {
    Mpi::ALL.into_iter().flat_map(|mpi| {
        [
            trial(format!("unasked::package::{mpi}"), move || changes_nothing(mpi, &package(mpi)?)),
            trial(format!("unasked::module::{mpi}"), move || changes_nothing(mpi, &module(mpi)?)),
        ]
    })
}
