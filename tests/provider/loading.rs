//! One binary loads into every core, links none of them, and is listed by `fi_info`.

use std::path::Path;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rsfab_tests::provider::{Program, without_crash_reports};
use rsfab_tests::{Core, Job, compile_c, plugin, program, repo, trial};

pub(crate) fn trials(scenarios: &Program) -> Vec<Trial> {
    let mut trials = vec![
        trial("loading::links_no_fabric_library", links_no_fabric_library),
        trial("loading::exports_only_its_entry_point", exports_only_its_entry_point),
        trial("loading::libibverbs_is_loaded_only_for_verbs", libibverbs_is_loaded_only_for_verbs),
    ];
    for core in Core::ALL {
        let scenarios = scenarios.clone();
        trials.push(trial(format!("loading::the_chosen_core_is_used::{core}"), move || {
            the_chosen_core_is_used(&scenarios, core)
        }));
        trials.push(trial(format!("loading::fi_info_lists_it::{core}"), move || fi_info_lists_it(core)));
        trials.push(trial(format!("loading::a_core_can_be_reloaded::{core}"), move || reload(core)));
    }
    trials
}

/// Debian's `fi_info`, which runs on any core.
pub(crate) fn fi_info(core: Core) -> Result<Job> {
    Job::new(program("fi_info")?).on_core(core)?.over_rsfab()
}

fn inspect_plugin(tool: &str, options: &[&str]) -> Result<String> {
    Ok(Job::new(program(tool)?).args(options).arg(plugin()?).run()?.success()?.stdout)
}

fn links_no_fabric_library() -> Result<()> {
    let dynamic = inspect_plugin("readelf", &["--dynamic", "--wide"])?;
    let needed: Vec<_> = dynamic.lines().filter(|line| line.contains("(NEEDED)")).collect();
    let is_runtime = |line: &&str| {
        ["[libc.so", "[libm.so", "[libgcc_s.so", "[ld-linux"].iter().any(|name| line.contains(name))
    };
    ensure!(
        !needed.is_empty() && needed.iter().all(is_runtime),
        "it needs more than the C runtime:\n{dynamic}"
    );
    // The core unloads providers at exit, while the helper thread may still be running.
    ensure!(dynamic.contains("NODELETE"), "it can be unloaded:\n{dynamic}");

    let imports = inspect_plugin("nm", &["--dynamic", "--undefined-only", "--just-symbols"])?;
    let foreign =
        imports.lines().find(|name| ["fi_", "ofi_", "ibv_"].iter().any(|prefix| name.starts_with(prefix)));
    ensure!(foreign.is_none(), "it imports {foreign:?}");
    Ok(())
}

fn exports_only_its_entry_point() -> Result<()> {
    let exports = inspect_plugin("nm", &["--dynamic", "--defined-only", "--just-symbols"])?;
    ensure!(exports.trim() == "fi_prov_ini", "it exports:\n{exports}");
    Ok(())
}

/// Intel's core is the one that does not link it.
fn libibverbs_is_loaded_only_for_verbs() -> Result<()> {
    let asked = fi_info(Core::Intel)?.args(["-t", "FI_EP_RDM"]).env("LD_DEBUG", "files");
    for (job, expected) in [
        (asked.clone(), true),
        (asked.clone().env("FI_RSFAB_PATHS", "^verbs"), false),
        (asked.without_env("FI_PROVIDER"), false),
    ] {
        let job = job.run()?;
        ensure!(job.stderr.contains("rsfab") && job.stderr.contains("libibverbs") == expected, "{job}");
    }
    Ok(())
}

/// Without this, every scenario could be testing the system's core three times.
fn the_chosen_core_is_used(scenarios: &Program, core: Core) -> Result<()> {
    let finished = scenarios.job("--core").on_core(core)?.run()?.success()?;
    let loaded = Path::new(finished.stdout.trim()).canonicalize()?;
    let dir = core.library_dir()?.unwrap_or_else(|| "/usr".into()).canonicalize()?;
    ensure!(loaded.starts_with(dir), "{finished}");
    Ok(())
}

fn fi_info_lists_it(core: Core) -> Result<()> {
    let finished = fi_info(core)?.args(["-p", "rsfab"]).run()?.success()?;
    let values_of = |key| finished.stdout.lines().filter_map(move |line| line.trim().strip_prefix(key));
    ensure!(values_of("provider: ").eq(["rsfab"]), "{finished}");
    ensure!(values_of("type: ").eq(["FI_EP_RDM"]), "{finished}");
    ensure!(finished.stderr.is_empty(), "{finished}");
    Ok(())
}

fn reload(core: Core) -> Result<()> {
    let program = compile_c("reload", Job::new("cc"), &repo().join("tests/reload"), &["-ldl"])?;
    let job = without_crash_reports(Job::new(program)).on_core(core)?.over_rsfab()?;
    let finished = job.run()?.success()?;
    ensure!(finished.stdout == "rsfab\nrsfab\n", "{finished}");
    Ok(())
}
