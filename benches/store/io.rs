//! Reads and writes over NBD, beside qemu-nbd. Both serve the same gibibyte of noise through the page cache.

use std::io::Write;
use std::time::Instant;

use serde_json::Value;

use crate::figures::Target::{self, AtLeast, AtMost};
use crate::figures::{compare, quantile, rounds, seconds};
use crate::rig::{BLOCK, GIB, MIB, Rig, Server, noise, output, scatter, settle};

pub(crate) const QEMU: &str = "qemu-nbd";
const RANDOM_READS: &str = "--rw=randread --bs=4k --iodepth=32 --time_based --runtime=2";

struct Run {
    per_second: f64,
    /// The server's, in microseconds a request.
    cpu: f64,
}

const THOUSANDS: (&str, fn(&Run) -> f64) = ("k/s", |run| run.per_second / 1000.0);
const MEBIBYTES: (&str, fn(&Run) -> f64) = ("MiB/s", |run| run.per_second);
const CPU: (&str, fn(&Run) -> f64) = ("µs", |run| run.cpu);

/// The disk `base`, and `base.raw`.
pub(crate) fn with_base() -> Rig {
    let rig = Rig::new();
    let mut file = std::fs::File::create(rig.path("base.raw")).unwrap();
    (0..GIB / MIB).for_each(|part| file.write_all(&noise(&part.to_string(), MIB)).unwrap());
    rig.slipway(&["disk", "import", "base.raw", "base"]);
    rig
}

/// A new fork of the base: ours for contender 0, and otherwise qemu's.
pub(crate) fn fork(rig: &Rig, who: usize, name: &str) -> Server {
    if who == 0 {
        rig.slipway(&["disk", "fork", "base", name]);
        return rig.serve(name);
    }
    rig.overlay(&format!("{name}.qcow2"), "base.raw");
    rig.qemu(&format!("{name}.qcow2"))
}

fn fio(rig: &Rig, server: &Server, job: &str) -> Run {
    let mut fio =
        rig.tool("fio", &["--name=job", "--ioengine=nbd", "--output-format=json", "--output=fio.json"]);
    let before = server.cpu();
    output(fio.arg(format!("--uri={}", server.uri())).arg(format!("--size={GIB}")).args(job.split(' ')));
    let cpu = server.cpu() - before;
    let report: Value = serde_json::from_slice(&std::fs::read(rig.path("fio.json")).unwrap()).unwrap();
    let total = |field| {
        ["read", "write"].map(|way| report["jobs"][0][way][field].as_f64().unwrap()).iter().sum::<f64>()
    };
    Run { per_second: total("iops"), cpu: cpu * 1e6 / total("total_ios") }
}

pub(crate) fn warm(rig: &Rig, server: Server) -> Server {
    fio(rig, &server, "--rw=read --bs=1m --iodepth=8");
    settle();
    server
}

/// So that the end of serving has nothing to save.
pub(crate) fn discard(rig: &Rig, server: &Server) {
    output(&mut rig.tool("qemu-io", &["-f", "raw", "-c", "discard 0 1G", &server.uri()]));
}

fn rows(work: &str, [ours, theirs]: &[Vec<Run>; 2], unit: (&str, fn(&Run) -> f64), targets: [Target; 2]) {
    let [speed, cpu] = targets;
    compare(work, ours, (QEMU, theirs), unit, speed);
    compare("the server's CPU for each", ours, (QEMU, theirs), CPU, cpu);
}

pub(crate) fn reads() {
    let rig = with_base();
    let servers = [0, 1].map(|who| warm(&rig, fork(&rig, who, "fork")));
    let run = |job| rounds(|who, _| fio(&rig, &servers[who], job));
    rows("4 KiB random reads, depth 32", &run(RANDOM_READS), THOUSANDS, [AtLeast(1.3), AtMost(0.5)]);
    let sequential = run("--rw=read --bs=1m --iodepth=8 --time_based --runtime=1");
    rows("1 MiB sequential reads, depth 8", &sequential, MEBIBYTES, [AtLeast(1.0), Target::None]);
}

pub(crate) fn writes() {
    let rig = with_base();
    // So that no round has the base's first hydration going on behind it.
    warm(&rig, rig.serve("base"));
    let jobs = [
        (
            "4 KiB random first writes, depth 32",
            "--rw=randwrite --bs=4k --iodepth=32 --io_size=256m",
            THOUSANDS,
            2.0,
        ),
        ("1 MiB sequential writes, depth 8", "--rw=write --bs=1m --iodepth=8 --io_size=512m", MEBIBYTES, 1.0),
        (
            "4 KiB writes, each flushed",
            "--rw=randwrite --bs=4k --fsync=1 --time_based --runtime=1",
            THOUSANDS,
            1.0,
        ),
    ];
    for (number, (work, job, unit, target)) in jobs.into_iter().enumerate() {
        let runs = rounds(|who, round| {
            let server = fork(&rig, who, &format!("fork-{number}-{round}"));
            rig.level();
            let run = fio(&rig, &server, job);
            discard(&rig, &server);
            run
        });
        rows(work, &runs, unit, [AtLeast(target), Target::None]);
    }
}

/// Each of 100 snapshots changes 512 random blocks, which in all is a sixth of the disk.
pub(crate) fn depth() {
    let rig = with_base();
    let (deep, mut top) = (fork(&rig, 0, "deep"), "base.raw".to_owned());
    for layer in 0..100 {
        let (blocks, name) = (scatter(&format!("layer {layer}"), 512, GIB), format!("{layer}.qcow2"));
        deep.write(&blocks);
        rig.slipway(&["disk", "snapshot", "deep"]);
        rig.overlay(&name, &top);
        rig.qemu(&name).write(&blocks);
        top = name;
    }
    let servers = [deep, rig.qemu(&top), fork(&rig, 0, "fresh")].map(|server| warm(&rig, server));
    let [deep, chain, fresh] = rounds(|who, _| fio(&rig, &servers[who], RANDOM_READS));
    compare("Random reads after 100 snapshots", &deep, ("a qcow2 chain", &chain), THOUSANDS, AtLeast(2.0));
    compare("the same", &deep, ("a fresh disk", &fresh), THOUSANDS, AtLeast(0.9));
    compare("the server's CPU for each", &deep, ("a fresh disk", &fresh), CPU, Target::None);
}

/// One 4 KiB write after another: for a second, or from the start of a snapshot of 256 MiB to its end.
pub(crate) fn latency() {
    let rig = Rig::new();
    rig.slipway(&["disk", "create", "base", "1G"]);
    let [during, without] = rounds(|who, round| {
        let name = format!("fork-{who}-{round}");
        let server = fork(&rig, 0, &name);
        let (mut client, blocks) = (server.client(), scatter(&name, 1 << 16, GIB));
        (0..256).for_each(|part| client.write(part * MIB, &noise(&format!("{name} {part}"), MIB)).unwrap());
        rig.level();
        let times = std::thread::scope(|scope| {
            let (snapshot, began) = (
                (who == 0).then(|| scope.spawn(|| rig.slipway(&["disk", "snapshot", &name]))),
                Instant::now(),
            );
            let going = |_: &_| {
                snapshot.as_ref().map_or(began.elapsed().as_secs() < 1, |snapshot| !snapshot.is_finished())
            };
            let write = |(offset, bytes): &(usize, Vec<u8>)| {
                seconds(|| client.write(*offset, &bytes[..BLOCK]).unwrap()) * 1e6
            };
            blocks.iter().cycle().take_while(going).map(write).collect::<Vec<_>>()
        });
        discard(&rig, &server);
        times
    });
    let p99: fn(&Vec<f64>) -> f64 = |times| quantile(times.clone(), 0.99);
    let p999: fn(&Vec<f64>) -> f64 = |times| quantile(times.clone(), 0.999);
    compare("p99 of a write during a snapshot", &during, ("without one", &without), ("µs", p99), AtMost(2.0));
    compare("p99.9", &during, ("without one", &without), ("µs", p999), Target::None);
}
