//! fi_rsfab(7) against the settings that the provider defines.

use std::fs;

use anyhow::{Context, Result, ensure};
use regex::Regex;
use rsfab_tests::{Job, program, repo};

pub(crate) fn lists_every_setting() -> Result<()> {
    let listing = Job::new(program("fi_info")?).arg("-e").over_rsfab()?.run()?.success()?.stdout;
    let entry = Regex::new(r"# (FI_RSFAB_\w+): .*\n# rsfab: (.*)")?;
    let expected: String = entry
        .captures_iter(&listing)
        .map(|found| format!(".TP\n.B {}\n{}\n", &found[1], found[2].replace('-', r"\-")))
        .collect();
    let page = fs::read_to_string(repo().join("packaging/fi_rsfab.7"))?;
    let section = page.split(".SH ").find(|text| text.starts_with("RUNTIME PARAMETERS"));
    let list = section.and_then(|text| Some(&text[text.find(".TP\n")?..])).context("no settings")?;
    ensure!(list == expected, "the settings in packaging/fi_rsfab.7 should read:\n{expected}");
    Ok(())
}
