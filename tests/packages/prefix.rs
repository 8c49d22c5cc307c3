//! `make install` and `make uninstall`.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use rsfab_tests::{Job, plugin_dir, program, repo, tool};
use tempfile::{TempDir, tempdir};
use walkdir::WalkDir;

use crate::job::{OVER_LIBFABRIC, checker, is_carried};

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
fn with_module(home: &TempDir) -> Result<Job> {
    let script = r#"eval "$("$0" bash autoinit)" && module use "$1" && module load rsfab && exec "${@:2}""#;
    let modules = home.path().join(AWKWARD).join("share/modulefiles");
    Ok(Job::new("bash").args(["-c", script]).arg(program("modulecmd")?).arg(modules))
}

pub fn module_carries_a_job_without_the_checkout() -> Result<()> {
    let home = installed_from_a_clone()?;
    is_carried(with_module(&home)?, OVER_LIBFABRIC, &checker()?)?;
    let use_the_rest =
        "rsfab --version && man -w rsfab fi_rsfab && cc -E -include rdma/fi_ext_rsfab.h - </dev/null";
    program("man")?;
    with_module(&home)?.args(["sh", "-c", use_the_rest]).run()?.success().map(drop)
}

pub fn module_gives_ucx_the_transport() -> Result<()> {
    let ucx_info = tool("openmpi5/bin/ucx_info")?;
    let home = installed_from_a_clone()?;
    let listing = with_module(&home)?.arg(ucx_info).arg("-d").run()?.success()?;
    ensure!(listing.stdout.contains("Transport: rsfab"), "{listing}");
    Ok(())
}

pub fn destdir_stages_and_uninstall_clears() -> Result<()> {
    let scratch = tempdir()?;
    let (stage, prefix) = (scratch.path().join("a stage"), scratch.path().join("a prefix"));
    let paths = [assignment("DESTDIR", &stage), assignment("PREFIX", &prefix)];
    let staged = stage.join(prefix.strip_prefix("/")?);
    fs::create_dir_all(staged.join("bin"))?;
    fs::write(staged.join("bin/other"), "")?;

    make(repo(), "install")?.args(&paths).run()?.success()?;
    ensure!(!prefix.exists(), "DESTDIR was passed over");
    let module = fs::read_to_string(staged.join("share/modulefiles/rsfab"))?;
    ensure!(module.contains("a prefix/lib/libfabric") && !module.contains("a stage"), "{module}");

    make(repo(), "uninstall")?.args(&paths).run()?.success()?;
    ensure!(files(&staged) == ["bin", "bin/other"], "left: {:?}", files(&staged));
    Ok(())
}

pub fn a_bad_prefix_is_refused() -> Result<()> {
    let stage = tempdir()?;
    for (prefix, reason) in [("PREFIX=apps", "absolute"), ("PREFIX=/a:b", "colon")] {
        let job = make(repo(), "install")?.arg(prefix).arg(assignment("DESTDIR", stage.path())).run()?;
        ensure!(!job.status.success() && job.stderr.contains(reason), "{job}");
    }
    ensure!(files(stage.path()).is_empty(), "written: {:?}", files(stage.path()));
    Ok(())
}
