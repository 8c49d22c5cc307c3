//! The `FI_RSFAB_*` settings: their documentation, their spellings, and the stats that one of them prints.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use regex::Regex;
use rsfab_tests::provider::Program;
use rsfab_tests::{Core, Stderr, repo, trial};

use crate::loading::fi_info;

struct Setting {
    name: &'static str,
    good: &'static [&'static str],
    bad: &'static [&'static str],
}

const SETTINGS: [Setting; 21] = [
    Setting { name: "FI_RSFAB_CONGESTION", good: &["delay", " Loss "], bad: &["cubic", "1"] },
    Setting { name: "FI_RSFAB_CACHE_LIMIT", good: &["0", "512M", " Auto"], bad: &["all of it", "-1"] },
    Setting { name: "FI_RSFAB_CUDA", good: &["1", "Off", " Always"], bad: &["cuda", "2"] },
    Setting { name: "FI_RSFAB_RAILS", good: &["1", " 2"], bad: &["0", "3"] },
    Setting {
        name: "FI_RSFAB_DEVICE",
        good: &["mlx5_0", "MLX5_0:1, hfi*", "Any", "^mlx5_1:2,hfi,"],
        bad: &["mlx5_0,^mlx5_1", ",", "mlx5_0:", "mlx5_0:0", ":1"],
    },
    Setting { name: "FI_RSFAB_ENABLE", good: &["0", " Yes "], bad: &["ye"] },
    Setting {
        name: "FI_RSFAB_GID",
        good: &["3", " Auto", "10.1.0.0/16", "fe80::/64"],
        bad: &["256", "roce"],
    },
    Setting {
        name: "FI_RSFAB_PKEY",
        good: &["0x8012", "0XFFFF", "18", "auto"],
        bad: &["0", "0x10000", "ffff"],
    },
    Setting { name: "FI_RSFAB_RC_LIMIT", good: &["0", " 1000 "], bad: &["-1", "many"] },
    Setting { name: "FI_RSFAB_RDMA_THRESHOLD", good: &["64K", "1 MiB", "auto"], bad: &["big"] },
    Setting { name: "FI_RSFAB_SERVICE_LEVEL", good: &["0", "15"], bad: &["16"] },
    Setting {
        name: "FI_RSFAB_SINGLE_COPY",
        good: &["auto", " Always", "0", "off", "yes"],
        bad: &["cma", "2"],
    },
    Setting { name: "FI_RSFAB_TCP", good: &["auto", "Always", "no"], bad: &["16", "udp"] },
    Setting { name: "FI_RSFAB_TRAFFIC_CLASS", good: &["106", "0x6a"], bad: &["256"] },
    Setting { name: "FI_RSFAB_STATS", good: &["0", "1", "TRUE", " no ", "On"], bad: &["maybe", "2", "%s%n"] },
    Setting {
        name: "FI_RSFAB_PATHS",
        good: &["shm", " SHM ", "shm, Shm", "udp", "UDP, Verbs, shm", "^udp,verbs,"],
        bad: &["pigeon", "shm,pigeon", "shm,^udp", ","],
    },
    Setting {
        name: "FI_RSFAB_PEER_TIMEOUT",
        good: &["90", "90s", "10m", " 90 S ", "10M"],
        bad: &["soon", "-1", "5 parsecs", "99999999999999999999999"],
    },
    Setting {
        name: "FI_RSFAB_UNEXPECTED_LIMIT",
        good: &["65536", "64K", "64KiB", " 64 mib ", "1g"],
        bad: &["lots", "-1", "64Q", "K"],
    },
    Setting {
        name: "FI_RSFAB_IFACE",
        good: &[
            "lo",
            " eth0 , lo ",
            "l*",
            "127.0.0.0/8",
            "2001:db8::/32,lo",
            "^docker,virbr0,",
            "^=docker0",
            "=lo",
        ],
        bad: &[",", "127.0.0.0/33", "127.0.0/8", "::1/129", "eth0,^lo", "!docker0,lo", "^"],
    },
    Setting {
        name: "FI_RSFAB_PORTS",
        good: &["5000", "5000-5100", " 5000 - 5100 ", "65535"],
        bad: &["http", "65536", "5100-5000", "5000-", "-1"],
    },
    Setting { name: "FI_RSFAB_VERIFY", good: &["0", "1", " Yes "], bad: &["crc"] },
];

/// A scenario whose traffic [`stats_count_exactly`] knows.
const KNOWN_TRAFFIC: &str = "messages::known_traffic";

pub(crate) fn trials(program: &Program) -> Vec<Trial> {
    let mut trials = Vec::new();
    for core in Core::ALL {
        trials.push(trial(format!("settings::are_documented::{core}"), move || are_documented(core)));
    }
    trials.push(trial("settings::are_in_the_manual", are_in_the_manual));
    for setting in &SETTINGS {
        let name = setting.name;
        trials.push(trial(format!("settings::good_values::{name}"), || good_values_pass(setting)));
        trials.push(trial(format!("settings::bad_values::{name}"), || bad_values_are_named(setting)));
    }
    for path in ["shm", "udp"] {
        let program = program.clone();
        trials.push(trial(format!("settings::stats_count_exactly::{path}"), move || {
            stats_count_exactly(&program, path)
        }));
    }
    let program = program.clone();
    trials.push(trial("settings::stats_are_off_unless_asked_for", move || {
        stats_are_off_unless_asked_for(&program)
    }));
    trials
}

/// `fi_info -e` gives each a line `# NAME: Type` and then a line `# provider: help`.
fn are_documented(core: Core) -> Result<()> {
    let finished = fi_info(core)?.arg("-e").run()?.success()?;
    let lines: Vec<_> = finished.stdout.lines().collect();
    let mut documented: Vec<_> = lines
        .windows(2)
        .filter(|pair| pair[1].strip_prefix("# rsfab: ").is_some_and(|help| help.len() > 20))
        .filter_map(|pair| Some(pair[0].strip_prefix("# ")?.split_once(':')?.0))
        .collect();
    let mut expected = SETTINGS.map(|setting| setting.name);
    documented.sort_unstable();
    expected.sort_unstable();
    ensure!(documented == expected, "documented: {documented:?}");
    Ok(())
}

/// Each with the default that the provider has.
fn are_in_the_manual() -> Result<()> {
    let pairs = |pattern: &str, text: &str| -> Result<BTreeSet<[String; 2]>> {
        Ok(Regex::new(pattern)?
            .captures_iter(text)
            .map(|found| found.extract().1.map(String::from))
            .collect())
    };
    let listing = fi_info(Core::Debian)?.arg("-e").run()?.success()?.stdout;
    let defined = pairs(r"# (FI_RSFAB_\w+): .*\n# rsfab: .*\(default: (.*)\)", &listing)?;
    let page = fs::read_to_string(repo().join("docs/settings.md"))?;
    let listed = pairs(r"(?m)^\| `(FI_RSFAB_\w+)` \| `(.*?)` \|", &page)?;
    let differences: Vec<_> = defined.symmetric_difference(&listed).collect();
    ensure!(defined.len() == SETTINGS.len(), "fi_info shows {defined:?}");
    ensure!(differences.is_empty(), "docs/settings.md and the provider differ in {differences:?}");
    Ok(())
}

fn good_values_pass(setting: &Setting) -> Result<()> {
    for value in setting.good {
        let finished = fi_info(Core::Debian)?.env(setting.name, value).run()?.success()?;
        ensure!(finished.stderr.is_empty(), "{finished}");
    }
    Ok(())
}

fn bad_values_are_named(setting: &Setting) -> Result<()> {
    for value in setting.bad {
        let finished = fi_info(Core::Debian)?.env(setting.name, value).run()?;
        let complaint = format!("rsfab: {}=\"{value}\" is not valid: expected ", setting.name);
        let complaints = finished.stderr.lines().filter(|line| line.starts_with(&complaint)).count();
        ensure!(finished.status.code().is_some_and(|code| code != 0) && complaints == 1, "{finished}");
    }
    Ok(())
}

fn stats_count_exactly(program: &Program, path: &str) -> Result<()> {
    let job = program.scenario(KNOWN_TRAFFIC, Core::Debian)?.env("FI_RSFAB_PATHS", path);
    let finished = job.env("FI_RSFAB_STATS", " Yes ").run()?.success()?;
    let stats = Stderr::parse(&finished.stderr)?.stats;
    let mut counts: Vec<_> = stats
        .iter()
        .map(|s| (s.path.as_str(), [s.sent_messages, s.sent_bytes, s.received_messages, s.received_bytes]))
        .filter(|(_, counts)| *counts != [0; 4])
        .collect();
    counts.sort_unstable();
    let expected = [("self", [1, 42, 1, 42]), (path, [0, 0, 7, 1_111_111]), (path, [7, 1_111_111, 0, 0])];
    ensure!(counts == expected, "{finished}");
    Ok(())
}

fn stats_are_off_unless_asked_for(program: &Program) -> Result<()> {
    let job = program.scenario(KNOWN_TRAFFIC, Core::Debian)?;
    for job in [job.clone().env("FI_RSFAB_STATS", "OFF"), job.without_env("FI_RSFAB_STATS")] {
        let finished = job.run()?.success()?;
        ensure!(finished.stdout.is_empty() && finished.stderr.is_empty(), "{finished}");
    }
    Ok(())
}
