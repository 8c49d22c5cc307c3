//! rsfab is offered to those who ask for it, and nobody else hears of it.

use std::fs;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rsfab_tests::{Core, Finished, Job, namespaces, tool, trial};

use crate::loading::fi_info;

/// Left behind in a user's profile.
const STALE: [(&str, &str); 2] = [("FI_RSFAB_PORTS", "many"), ("FI_RSFAB_IFCE", "eth0")];

pub(crate) fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("asking::the_configuration_file_counts", the_configuration_file_counts),
        trial("asking::a_misspelt_variable_is_named", a_misspelt_variable_is_named),
        trial("asking::a_bad_setting_leads_to_no_other_provider", a_bad_setting_leads_to_no_other_provider),
    ];
    for core in Core::ALL {
        trials
            .push(trial(format!("asking::unasked_it_is_silent::{core}"), move || unasked_it_is_silent(core)));
        trials.push(trial(format!("asking::each_way_works::{core}"), move || each_way_works(core)));
    }
    trials
}

fn unasked(core: Core) -> Result<Job> {
    Ok(fi_info(core)?.without_env("FI_PROVIDER"))
}

fn is_offered(job: &Finished) -> bool {
    job.stdout.contains("provider: rsfab")
}

fn unasked_it_is_silent(core: Core) -> Result<()> {
    let stale = STALE.into_iter().fold(unasked(core)?, |job, (name, value)| job.env(name, value));
    for job in [
        unasked(core)?,
        unasked(core)?.env("FI_PROVIDER", "^tcp").env("FI_RSFAB_ENABLE", "no"),
        unasked(core)?.args(["-p", "^tcp"]),
        stale.clone(),
        stale.clone().env("FI_PROVIDER", "tcp").env("FI_RSFAB_ENABLE", "yes"),
    ] {
        // Intel's core has no other provider here, so `fi_info` may fail.
        let job = job.run()?;
        ensure!(!job.stdout.contains("rsfab") && !job.stderr.contains("rsfab"), "{job}");
    }
    // `-e` lists nothing unless some provider makes an offer.
    let flags = [("-l", "rsfab:\n"), (if core == Core::Intel { "-le" } else { "-e" }, "# FI_RSFAB_ENABLE:")];
    for (flag, expected) in flags {
        let job = stale.clone().arg(flag).run()?.success()?;
        ensure!(job.stdout.contains(expected) && job.stderr.is_empty(), "{job}");
    }
    Ok(())
}

fn each_way_works(core: Core) -> Result<()> {
    for job in [
        unasked(core)?.args(["-p", "rsfab"]),
        unasked(core)?.args(["-f", "rsfab"]),
        unasked(core)?.env("FI_PROVIDER", "tcp,RSFAB"),
        unasked(core)?.env("FI_PROVIDER", "^tcp").env("FI_RSFAB_ENABLE", "1"),
    ] {
        let job = job.run()?.success()?;
        ensure!(is_offered(&job) && job.stderr.is_empty(), "{job}");
    }
    Ok(())
}

/// libfabric 1.17 has none.
fn the_configuration_file_counts() -> Result<()> {
    let (folder, etc) = (tempfile::tempdir()?, tool("libfabric/etc")?);
    let bind = ["--mount", "sh", "-c", r#"mount --bind "$0" "$1" && exec "$2""#];
    let job = unasked(Core::Conda)?.behind([folder.path(), &etc]).behind(bind).behind(namespaces()?);
    for (line, expected) in
        [("FI_PROVIDER=rsfab", true), ("FI_RSFAB_ENABLE=1", true), ("FI_PROVIDER=^tcp", false)]
    {
        fs::write(folder.path().join("libfabric.conf"), format!("{line}\n"))?;
        let job = job.run()?.success()?;
        ensure!(is_offered(&job) == expected, "with {line}: {job}");
    }
    Ok(())
}

fn a_misspelt_variable_is_named() -> Result<()> {
    let job = fi_info(Core::Conda)?.env("FI_RSFAB_IFCE", "eth0").run()?.success()?;
    let expected = "rsfab: FI_RSFAB_IFCE is not a setting, and has no effect: did you mean FI_RSFAB_IFACE?\n";
    ensure!(is_offered(&job) && job.stderr == expected, "{job}");
    Ok(())
}

/// A program that would have taken rsfab must still take it, and fail. `getinfo.c` has the failure.
fn a_bad_setting_leads_to_no_other_provider() -> Result<()> {
    for (name, value) in [("FI_RSFAB_ENABLE", "1"), ("FI_PROVIDER", "rsfab,tcp")] {
        let job = unasked(Core::Conda)?.env(name, value).env("FI_RSFAB_PORTS", "many").run()?.success()?;
        ensure!(is_offered(&job) && job.stderr.starts_with("rsfab: FI_RSFAB_PORTS=\"many\""), "{job}");
    }
    Ok(())
}
