//! What is reported of a process in a known state.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::stage::{column, processes_once, run, same, says, start, stat};

/// The sending endpoint and the receiving one, once all messages have arrived.
fn stuck_pair(subject: &str) -> Result<[Value; 2]> {
    let [pid] = start(subject)?;
    let found = processes_once(&format!("{pid} --limit 3"), |all| {
        all[0]["endpoints"][1]["unexpected"]["total"] == 35
    })?;
    Ok([0, 1].map(|index| found[0]["endpoints"][index].clone()))
}

pub(crate) fn are_listed(subject: &str) -> Result<()> {
    let [sender, receiver] = stuck_pair(subject)?;
    for (list, total, tags) in [
        (&receiver["receives"], 5000, ["0x10000", "0x10001", "0x10002"]),
        (&receiver["unexpected"], 35, ["0x200", "0x201", "0x202"]),
        (&sender["sends"], 5, ["0x300", "0x301", "0x302"]),
    ] {
        same(&list["total"], json!(total))?;
        same(&column(&list["oldest"], "tag"), json!(tags))?;
    }
    let bytes = json!([130 * 100 + 3 * 300_000]);
    same(&column(&sender["peers"], "sent_bytes"), bytes.clone())?;
    same(&column(&receiver["peers"], "received_bytes"), bytes)?;
    says(
        stat(""),
        0,
        &[
            r"fi_addr 1 \d+ on \S+ shm 891.6 KiB 0 B",
            r"Posted receives: 5000 \(the oldest 16",
            "tagged fi_addr 0 100 B 0x10000 0xf00000 a matching send",
            "tagged fi_addr 1 293 KiB 0x304 - a matching receive",
        ],
    )
}

pub(crate) fn a_lossy_peer(subject: &str) -> Result<()> {
    let mut lose = Command::new(rsfab_tests::program("nft")?);
    lose.arg(
        "table inet loss { chain in { type filter hook input priority 0; numgen random mod 5 0 drop; }; }",
    );
    run(lose, 0)?;
    let [sender, receiver] = stuck_pair(&format!("FI_RSFAB_PATHS=udp {subject}"))?;
    let (peer, totals) = (&sender["peers"][0], &sender["totals"]["udp"]);
    same(&peer["path"], json!("udp"))?;
    same(&peer["resent_packets"], totals["resent_packets"].clone())?;
    same(&totals["sent_bytes"], json!(913_000))?;
    ensure!(peer["resent_packets"].as_u64() > Some(0) && peer["round_trip_ns"].as_u64() > Some(0), "{peer}");
    for bytes in [&peer["sent_bytes"], &receiver["peers"][0]["received_bytes"]] {
        ensure!((Some(913_000)..Some(940_000)).contains(&bytes.as_u64()), "{bytes} bytes");
    }
    Ok(())
}

pub(crate) fn a_held_lock(subject: &str) -> Result<()> {
    let [pid] = start(subject)?;
    says(stat(&pid.to_string()), 1, &["busy: the application kept the lock of 1 "])
}
