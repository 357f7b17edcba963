//! How two disks share the host's, when one of them asks for far more at once. Each uses its own half of the base.

use serde_json::Value;

use crate::figures::{Target, compare, rounds};
use crate::io::{QEMU, discard, fork, warm, with_base};
use crate::rig::{Rig, Server, output, settle};

const READS: [&str; 2] = ["--rw=randread --bs=256k --iodepth=8", "--rw=randread --bs=256k --iodepth=256"];
const WRITES: [&str; 2] =
    ["--rw=write --bs=256k --iodepth=8 --fsync=64", "--rw=write --bs=256k --iodepth=256 --fsync=512"];

/// The first one's percentage of the bytes that both have moved when either is done.
fn share(rig: &Rig, servers: &[Server; 2], jobs: [&str; 2]) -> f64 {
    let common = ["--ioengine=nbd", "--size=512m", "--exitall", "--output-format=json", "--output=fio.json"];
    let mut fio = rig.tool("fio", &common);
    for ((server, job), offset) in servers.iter().zip(jobs).zip(["--offset=0", "--offset=512m"]) {
        fio.args(["--name=job", offset]).arg(format!("--uri={}", server.uri())).args(job.split(' '));
    }
    output(&mut fio);
    let report: Value = serde_json::from_slice(&std::fs::read(rig.path("fio.json")).unwrap()).unwrap();
    let [modest, greedy] = [0, 1].map(|job| {
        ["read", "write"]
            .map(|way| report["jobs"][job][way]["io_bytes"].as_f64().unwrap())
            .iter()
            .sum::<f64>()
    });
    100.0 * modest / (modest + greedy)
}

fn drop_from_page_cache(rig: &Rig) {
    settle();
    let each = ["-type", "f", "-exec", "dd", "if={}", "iflag=nocache", "count=0", ";"];
    output(rig.tool("find", &["base.raw", "home/store/cache"]).args(each));
}

pub(crate) fn shares() {
    let rig = with_base();
    warm(&rig, rig.serve("base"));
    for (kind, jobs) in [("reads", READS), ("writes", WRITES)] {
        let [ours, theirs] = rounds(|who, round| {
            let servers = [0, 1].map(|disk| fork(&rig, who, &format!("{kind}-{round}-{disk}")));
            drop_from_page_cache(&rig);
            rig.level();
            let share = share(&rig, &servers, jobs);
            servers.iter().for_each(|server| discard(&rig, server));
            share
        });
        let work = format!("A disk's share of {kind}, beside one with 32 times its depth");
        compare(&work, &ours, (QEMU, &theirs), ("%", |share| *share), Target::None);
    }
}
