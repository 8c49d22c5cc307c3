//! The deb and the RPM.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use rsfab_tests::{Job, Missing, plugin_dir, program, repo};

use crate::job::{Through, checker, is_carried};
use crate::root::Root;

/// Relative to `/usr`. The plugins' places differ, and the jobs prove those.
const CONTENTS: [&str; 8] = [
    "include/rdma/fi_ext_rsfab.h",
    "share/man/man1/rsfab.1.gz",
    "share/man/man7/fi_rsfab.7.gz",
    "share/bash-completion/completions/rsfab",
    "share/fish/vendor_completions.d/rsfab.fish",
    "share/licenses/rsfab/CRATE-LICENSES",
    "share/licenses/rsfab/LICENSE-APACHE",
    "share/licenses/rsfab/LICENSE-MIT",
];
const PATIENCE: Duration = Duration::from_secs(600);

/// `RSFAB_PACKAGES`, or else a folder of packages that are made once from the binaries under test.
fn folder() -> Result<PathBuf> {
    static MADE: LazyLock<Result<PathBuf, String>> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("packages");
        let build = Job::new(repo().join("packaging/build")).arg(&folder).env("BUILT", plugin_dir());
        let outcome = build.timeout(PATIENCE).run().and_then(|job| job.success());
        outcome.map(|_| folder).map_err(|error| format!("{error:#}"))
    });
    if let Some(folder) = env::var_os("RSFAB_PACKAGES") {
        return Ok(folder.into());
    }
    for tool in ["dh", "dpkg-buildpackage", "git", "python3", "rpmbuild"] {
        program(tool)?;
    }
    crate::checkout()?;
    MADE.clone().map_err(|error| anyhow!(error))
}

pub(crate) fn package(extension: &str) -> Result<PathBuf> {
    let mut files = fs::read_dir(folder()?)?.flatten().map(|entry| entry.path());
    files.find(|file| file.extension() == Some(extension.as_ref())).context("no such package was written")
}

/// Debian's.
pub(crate) fn library_folder() -> Result<String> {
    let multiarch = Job::new(program("cc")?).arg("-print-multiarch").run()?.success()?.stdout;
    Ok(format!("/usr/lib/{}", multiarch.trim()))
}

fn expect_contents(root: &Root, zsh_folder: &str) -> Result<()> {
    for file in CONTENTS.into_iter().chain([&*format!("share/zsh/{zsh_folder}/_rsfab")]) {
        root.unprivileged_job().args(["test", "-s", &format!("/usr/{file}")]).run()?.success()?;
    }
    root.unprivileged_job().args(["rsfab", "--version"]).run()?.success().map(drop)
}

fn ucx_carries_a_job(root: &Root, libdir: &str, checker: &Path) -> Result<()> {
    let start = root.unprivileged_job().arg(format!("LD_PRELOAD={libdir}/ucx/libuct_rsfab.so.0"));
    is_carried(start, Through::Ucx, checker)
}

pub(crate) fn deb_carries_a_job_and_leaves_nothing() -> Result<()> {
    let root = Root::new()?;
    let (deb, checker) = (root.bring(&package("deb")?)?, root.bring(&checker()?)?);
    let before = root.files()?;

    root.job().args(["dpkg", "--log=/dev/null", "--install"]).arg(deb).run()?.success()?;
    expect_contents(&root, "vendor-completions")?;
    is_carried(root.unprivileged_job(), Through::Libfabric, &checker)?;
    ucx_carries_a_job(&root, &library_folder()?, &checker)?;

    root.job().args(["dpkg", "--log=/dev/null", "--remove", "rsfab"]).run()?.success()?;
    let after = root.files()?;
    let changed: Vec<_> = before.symmetric_difference(&after).collect();
    ensure!(changed.is_empty(), "these files came or went: {changed:?}");
    Ok(())
}

/// The root is Debian's, so its libfabric must be told of the folder that an RPM system's searches.
pub(crate) fn rpm_carries_a_job() -> Result<()> {
    let root = Root::new()?;
    let install = Job::new(program("rpm")?).args(["--install", "--nodeps", "--dbpath=/mnt/rpm", "--root"]);
    install.arg(root.changes()).arg(package("rpm")?).run()?.success()?;
    expect_contents(&root, "site-functions")?;
    let checker = root.bring(&checker()?)?;
    let start = root.unprivileged_job().arg("FI_PROVIDER_PATH=/usr/lib64/libfabric");
    is_carried(start, Through::Libfabric, &checker)?;
    ucx_carries_a_job(&root, "/usr/lib64", &checker)
}

fn linter(name: &str) -> Result<Job, Missing> {
    Ok(Job::new(program(name)?).timeout(PATIENCE))
}

pub(crate) fn lintian_finds_no_error() -> Result<()> {
    linter("lintian")?.args(["--fail-on", "error"]).arg(package("deb")?).run()?.success().map(drop)
}

pub(crate) fn rpmlint_finds_no_error() -> Result<()> {
    let [filters, spec] = ["rpmlintrc", "spec"].map(|kind| repo().join(format!("packaging/rsfab.{kind}")));
    let report = linter("rpmlint")?.arg("--rpmlintrc").args([filters, spec, package("rpm")?]).run()?;
    ensure!(report.status.success() && report.stdout.contains(" 0 errors"), "{report}");
    Ok(())
}
