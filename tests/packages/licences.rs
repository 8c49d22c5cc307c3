//! The check that keeps copyleft out of the binaries, on made-up projects. `scripts/lint` runs it on this one.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use rsfab_tests::{Finished, Job, program, repo};

fn write_crate(folder: &Path, name: &str, terms: &str, more: &str) -> Result<()> {
    fs::create_dir_all(folder.join("src"))?;
    fs::write(folder.join("src/lib.rs"), "")?;
    let manifest = format!("[package]\nname = {name:?}\nversion = \"1.0.0\"\nlicense = {terms:?}\n{more}");
    Ok(fs::write(folder.join("Cargo.toml"), manifest)?)
}

/// Checks a project whose one dependency, of this `kind`, declares `terms` and bundles a file with `text`.
fn check(kind: &str, terms: &str, text: &str) -> Result<Finished> {
    let scratch = tempfile::tempdir()?;
    let (project, dependency) = (scratch.path().join("project"), scratch.path().join("loader"));
    write_crate(&project, "project", "MIT", &format!("[{kind}]\nloader.path = \"../loader\""))?;
    write_crate(&dependency, "loader", terms, "")?;
    fs::create_dir(dependency.join("bundled"))?;
    fs::write(dependency.join("bundled/file"), text)?;
    Job::new(program("git")?).arg("init").arg(&project).run()?.success()?;
    let lock = Job::new(program("cargo")?).args(["generate-lockfile", "--offline", "--manifest-path"]);
    lock.arg(project.join("Cargo.toml")).run()?.success()?;
    Job::new(program("python3")?)
        .arg(repo().join("packaging/crate_licenses.py"))
        .arg("check")
        .arg(project)
        .run()
}

pub(crate) fn copyleft_is_refused() -> Result<()> {
    // In pieces, or the check would refuse this file.
    let title = concat!("GNU LESSER GENERAL\n *  PUBLIC", " LICENSE");
    let tag = |terms: &str| format!("/* SPDX-License-{}: {terms} */", "Identifier");
    let (bundled, declared) =
        (Some("bundles copyleft source: bundled/file"), Some("not known to be permissive"));
    let cases = [
        ("dependencies", "MIT", title, bundled),
        ("build-dependencies", "MIT", &tag("GPL-2.0-only"), bundled),
        ("dependencies", "GPL-2.0-only", "", declared),
        ("dependencies", "(MIT OR Apache-2.0) AND MPL-2.0", "", declared),
        ("dependencies", "BSD-2-Clause", "", Some("declare that in rsfab.spec")),
        ("dependencies", "LGPL-2.1-or-later OR MIT", &tag("(GPL-2.0 OR MIT)"), None),
        ("dev-dependencies", "MPL-2.0", title, None),
    ];
    for (kind, terms, text, refusal) in cases {
        let job = check(kind, terms, text)?;
        let is_as_expected =
            job.status.success() == refusal.is_none() && job.stderr.contains(refusal.unwrap_or(""));
        ensure!(is_as_expected, "expected the refusal {refusal:?} for {terms} and {text:?}: {job}");
    }
    Ok(())
}
