//! Records the build's identity for logs and diagnostics, and switches to loom.

use std::path::Path;
use std::process::Command;

fn main() {
    // A source archive has no history, and the folder around it may belong to another repository.
    let commit = Path::new(".git")
        .exists()
        .then(|| Command::new("git").args(["rev-parse", "--short=12", "HEAD"]).output().ok())
        .flatten()
        .filter(|output| output.status.success())
        .map_or("archive".to_owned(), |output| String::from_utf8_lossy(&output.stdout).trim().to_owned());
    println!("cargo::rustc-env=RSFAB_COMMIT={commit}");
    if std::env::var_os("CARGO_FEATURE_LOOM").is_some() {
        println!("cargo::rustc-cfg=loom");
    }
    println!("cargo::rerun-if-changed=build.rs");
    if Path::new(".git/logs/HEAD").exists() {
        println!("cargo::rerun-if-changed=.git/logs/HEAD");
    }
}
