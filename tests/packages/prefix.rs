//! `make install` and `make uninstall`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use rsfab_tests::{Core, Job, plugin_dir, program, repo, tool};
use tempfile::{TempDir, tempdir};
use walkdir::WalkDir;

use crate::job::{Through, checker, is_carried};

/// Each of make, the shell and Tcl would act on some of these.
const AWKWARD: &str = r#"my "apps" $5 [pwd] {it's}"#;

fn make(checkout: &Path, target: &str) -> Result<Job> {
    Ok(Job::new(program("make")?).arg("-C").arg(checkout).arg(target).env("BUILT", plugin_dir()))
}

fn assignment(name: &str, path: &Path) -> String {
    format!("{name}={}", path.display())
}

fn files(folder: &Path) -> Vec<String> {
    let entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter().flatten();
    entries.map(|entry| entry.path().to_string_lossy()[folder.as_os_str().len() + 1..].to_owned()).collect()
}

/// Installs into [`AWKWARD`].
pub(crate) fn installed() -> Result<TempDir> {
    let home = tempdir()?;
    make(repo(), "install")?.arg(assignment("PREFIX", &home.path().join(AWKWARD))).run()?.success()?;
    Ok(home)
}

/// Installs into [`AWKWARD`] from a clone, which is then deleted.
fn installed_from_a_clone() -> Result<TempDir> {
    let (home, clone) = (tempdir()?, tempdir()?);
    let url = format!("file://{}", crate::checkout()?.display());
    Job::new(program("git")?).args(["clone", "--depth=1", &url]).arg(clone.path()).run()?.success()?;
    // Stands in for compiling it all again.
    let built = clone.path().join("target/release");
    fs::create_dir_all(&built)?;
    for file in ["rsfab", "librsfab_fi.so", "libuct_rsfab.so"] {
        fs::copy(plugin_dir().join(file), built.join(file))?;
    }
    let prefix = assignment("PREFIX", &home.path().join(AWKWARD));
    make(clone.path(), "install")?.env("BUILT", built).arg(prefix).run()?.success()?;
    clone.close()?;
    Ok(home)
}

/// Awaits a command to run with the module loaded.
pub(crate) fn with_module(home: &TempDir) -> Result<Job> {
    let script = r#"eval "$("$0" bash autoinit)" && module use "$1" && module load rsfab && exec "${@:2}""#;
    let modules = home.path().join(AWKWARD).join("share/modulefiles");
    Ok(Job::new("bash").args(["-c", script]).arg(program("modulecmd")?).arg(modules))
}

pub(crate) fn module_carries_a_job_without_the_checkout() -> Result<()> {
    let home = installed_from_a_clone()?;
    is_carried(with_module(&home)?, Through::Libfabric, &checker()?)?;
    let use_the_rest =
        "rsfab --version && man -w rsfab fi_rsfab && cc -E -include rdma/fi_ext_rsfab.h - </dev/null";
    program("man")?;
    with_module(&home)?.args(["sh", "-c", use_the_rest]).run()?.success().map(drop)
}

pub(crate) fn module_gives_ucx_the_transport() -> Result<()> {
    let ucx_info = tool("openmpi5/bin/ucx_info")?;
    let home = installed()?;
    let listing = with_module(&home)?.env("UCX_TLS", "rsfab").arg(ucx_info).arg("-d").run()?.success()?;
    ensure!(listing.stdout.contains("Transport: rsfab"), "{listing}");
    Ok(())
}

pub(crate) fn module_leaves_ucx_its_own() -> Result<()> {
    let home = installed()?;
    let show = "printenv UCX_MODULE_DIR && module unload rsfab && printenv UCX_MODULE_DIR";
    let job = with_module(&home)?.env("UCX_MODULE_DIR", "/site").args(["bash", "-c", show]).run()?;
    ensure!(job.stdout == "/site\n/site\n", "{job}");

    let transports = |job: Job| -> Result<BTreeSet<String>> {
        let listing = job.arg("-d").run()?.success()?.stdout;
        Ok(listing.lines().filter_map(|line| Some(line.split_once("Transport: ")?.1.to_owned())).collect())
    };
    for ucx_info in [program("ucx_info")?, tool("openmpi5/bin/ucx_info")?] {
        let (own, found) =
            (transports(Job::new(&ucx_info))?, transports(with_module(&home)?.arg(&ucx_info))?);
        // UCX loads cma as a module.
        ensure!(own.contains("cma") && found.is_superset(&own), "{found:?} lacks some of {own:?}");
    }
    Ok(())
}

/// Intel's providers are all plugins, so a careless `FI_PROVIDER_PATH` leaves its MPI with none.
pub(crate) fn module_hides_no_provider() -> Result<()> {
    let (home, fi_info, own) = (installed()?, program("fi_info")?, tool("impi/lib")?);
    let as_intel_sets_it = format!("{}:/usr/lib64/libfabric", own.display());
    let in_order = format!("@{}", own.display());
    for (core, path) in
        [(Core::Intel, None), (Core::Intel, Some(&as_intel_sets_it)), (Core::Conda, Some(&in_order))]
    {
        let output = |job: Job| -> Result<String> {
            let job = path.iter().fold(job, |job, path| job.env("FI_PROVIDER_PATH", path));
            Ok(job.on_core(core)?.run()?.success()?.stdout)
        };
        let providers = |job: Job| -> Result<BTreeSet<String>> {
            Ok(output(job.arg("-l"))?
                .lines()
                .filter_map(|line| line.strip_suffix(':'))
                .map(String::from)
                .collect())
        };
        let mut expected = providers(Job::new(&fi_info))?;
        ensure!(expected.contains("tcp") && expected.insert("rsfab".into()), "{core} has {expected:?}");
        let found = providers(with_module(&home)?.arg(&fi_info))?;
        ensure!(found.is_superset(&expected), "with {path:?} {core} has {found:?}, not {expected:?}");

        let unload = "module unload rsfab && env | sed -nE '/^(FI_|UCX_MODULE|RSFAB_APPENDED)/p'";
        let left = output(with_module(&home)?.args(["bash", "-c", unload]))?;
        ensure!(
            left == path.map(|path| format!("FI_PROVIDER_PATH={path}\n")).unwrap_or_default(),
            "left: {left}"
        );
    }
    Ok(())
}

pub(crate) fn destdir_stages_and_uninstall_clears() -> Result<()> {
    let scratch = tempdir()?;
    let (stage, prefix) = (scratch.path().join("a stage"), scratch.path().join("a prefix"));
    let paths = [assignment("DESTDIR", &stage), assignment("PREFIX", &prefix)];
    let staged = stage.join(prefix.strip_prefix("/")?);
    fs::create_dir_all(staged.join("bin"))?;
    fs::write(staged.join("bin/other"), "")?;

    make(repo(), "install")?.args(&paths).run()?.success()?;
    ensure!(!prefix.exists(), "DESTDIR was passed over");
    let notices = fs::read_to_string(staged.join("share/licenses/rsfab/CRATE-LICENSES"))?;
    ensure!(notices.contains("hashbrown: LICENSE-MIT"), "a linked crate's notice is missing");
    let module = fs::read_to_string(staged.join("share/modulefiles/rsfab"))?;
    ensure!(module.contains("a prefix/lib/libfabric") && !module.contains("a stage"), "{module}");

    make(repo(), "uninstall")?.args(&paths).run()?.success()?;
    ensure!(files(&staged) == ["bin", "bin/other"], "left: {:?}", files(&staged));
    Ok(())
}

pub(crate) fn a_bad_prefix_is_refused() -> Result<()> {
    let stage = tempdir()?;
    for (prefix, reason) in [("PREFIX=apps", "absolute"), ("PREFIX=/a:b", "colon")] {
        let job = make(repo(), "install")?.arg(prefix).arg(assignment("DESTDIR", stage.path())).run()?;
        ensure!(!job.status.success() && job.stderr.contains(reason), "{job}");
    }
    ensure!(files(stage.path()).is_empty(), "written: {:?}", files(stage.path()));
    Ok(())
}
