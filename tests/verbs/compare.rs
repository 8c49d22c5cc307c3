//! `rsfab compare` on RDMA devices, beside a provider that demands registered memory.

use anyhow::{Result, ensure};
use rsfab_tests::{Core, Job, plugin_dir};
use serde_json::{Value, json};

const BOTH_ENDS: &str = r#"
    options='--providers verbs --sizes 8,256K --rounds 1 --time 0.001 --timeout 100 --json'
    FI_RSFAB_DEVICE=rxe0 FI_VERBS_IFACE=veth0 "$0" compare --server 127.0.0.1:7463 $options >/dev/null &
    FI_RSFAB_DEVICE=rxe1 FI_VERBS_IFACE=veth1 "$0" compare 127.0.0.1 $options && wait $!"#;

pub(crate) fn with_verbs_under_rxm() -> Result<()> {
    let job = Job::new("sh").args(["-c", BOTH_ENDS]).arg(plugin_dir().join("rsfab")).on_core(Core::Conda)?;
    // By default ofi_rxm sizes a queue for more peers than soft-RoCE has room for.
    let job = job.env("FI_UNIVERSE_SIZE", "2").env("FI_RSFAB_PATHS", "verbs").in_guest().run()?.success()?;
    let report: Value = serde_json::from_str(&job.stdout)?;
    let [rsfab, other] = [0, 1].map(|index| &report["providers"][index]);
    ensure!(rsfab["paths"] == json!(["verbs"]) && rsfab["warnings"] == json!([]), "{job}");
    ensure!(other["domains"] == json!(["rxe0", "rxe1"]), "{job}");
    ensure!((0..4).all(|row| report["rows"][row]["ratio"]["to"] == "verbs;ofi_rxm"), "{job}");
    let ports = report["hosts"][0]["traits"]["RDMA ports"].as_str().unwrap_or_default();
    ensure!(ports.contains("rxe0:1 (Ethernet"), "{job}");
    ensure!(job.stdout.contains("both processes ran on one host"), "{job}");
    Ok(())
}
