//! `slipway bench` works, and clears up after itself. Nothing here judges a time.

use serde_json::{Value, json};

use crate::assert_contains;
use crate::harness::alone;

#[test]
fn bench_writes_its_samples_and_a_chart() {
    let host = alone();
    let before = host.json(&["ls", "--all"]);
    let table =
        host.ok(&["bench", "--samples", "2", "--only", "create,exec", "--memory", "1G", "--output", "timed"]);
    assert_contains!(table, "create, no spares");
    assert!(!table.contains("FAILED"), "{table}");

    let report: Value =
        serde_json::from_slice(&std::fs::read(host.folder.join("timed.json")).unwrap()).unwrap();
    let machine = |row: &str| report["series"][row]["starts"][1]["machine"].clone();
    assert_eq!(json!([machine("create"), machine("create-no-spares")]), json!(["spare", "restore"]));
    assert_eq!(report["series"]["exec"]["samples"].as_array().unwrap().len(), 2);
    let chart = std::fs::read_to_string(host.folder.join("timed.svg")).unwrap();
    assert_eq!(chart.matches("<circle").count(), 6);
    assert_eq!(table.contains("emulated host"), host.json(&["daemon", "status"])["hypervisor"] == "emulated");
    assert_eq!(host.json(&["ls", "--all"]), before);
}
