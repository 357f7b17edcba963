//! `base` on real guests: cold resumes, an idle sandbox, and the recording of a boot.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::home::Home;
use crate::{Cost, DELAY, Target, mebibytes, verdict};

/// The guest's kernel writes dirty pages back after 30 s.
const SETTLE: Duration = Duration::from_secs(45);
const IDLE: Duration = Duration::from_secs(60);

/// A sandbox's disk, and the reads with which it booted, as offsets and lengths.
pub(crate) struct Boot {
    pub(crate) image: PathBuf,
    pub(crate) reads: Vec<(usize, usize)>,
}

fn kept(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

impl Boot {
    /// The one that `guest` last recorded.
    pub(crate) fn recorded() -> Self {
        let reads =
            std::fs::read(kept("boot.json")).expect("run the case `guest` first: it records the boot");
        let reads: Vec<(usize, usize)> = serde_json::from_slice(&reads).unwrap();
        let reads = reads.into_iter().map(|(block, count)| (block * 4096, count * 4096)).collect();
        Self { image: kept("boot.raw"), reads }
    }
}

pub(crate) fn cold_resume() {
    let home = Home::new("auto");
    std::fs::create_dir(home.path("home")).unwrap();
    std::fs::write(home.path("home/config.toml"), "spares = 0").unwrap();
    let id = home.ok(&["new", "--image", "base", "--cpus", "1", "--memory", "1G", "--disk", "4G"]);
    println!("  hypervisor: {}", home.json(&["daemon", "status"])["hypervisor"]);
    home.ok(&["exec", &id, "--", "sh", "-c", "echo work > file"]);
    home.bucket.proxy.delay(DELAY);
    for which in ["first", "second", "third"] {
        home.ok(&["stop", &id]);
        home.ok(&["store", "evict"]);
        home.bucket.proxy.take();
        let began = Instant::now();
        home.ok(&["resume", &id]);
        let counters = home.ok(&["exec", &id, "--", "cat", "/sys/block/vda/stat"]);
        let (time, mut seen) = (began.elapsed(), home.bucket.proxy.take());
        // A request that had not been answered was not waited for.
        seen.retain(|seen| seen.ended.is_some());
        let cost = Cost::new(time, &seen).show(&format!("{which} cold resume, to the end of a command"));
        let read = counters.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap() * 512;
        verdict("requests", cost.requests as f64, Target::AtMost(12.0));
        let what = format!("bytes fetched for each of the {:.1} MiB read", mebibytes(read));
        verdict(&what, cost.bytes as f64 / read as f64, Target::AtMost(2.0));
    }
    home.bucket.proxy.delay(Duration::ZERO);
    home.ok(&["wait", &id, "--for", "hydrated"]);
    record_boot(&home, &id);
    idle(&home, &id);
}

/// With no command, a disk records its reads until its first save.
fn record_boot(home: &Home, id: &str) {
    home.ok(&["stop", id]);
    home.ok(&["resume", id]);
    home.ok(&["wait", id, "--for", "services"]);
    let snapshot = home.ok(&["snapshot", "take", id]);
    let log = std::fs::read_to_string(home.path("home/daemon.log")).unwrap();
    let (_, reads) =
        log.lines().rev().find_map(|line| line.split_once(" reads=")).expect("the reads are logged");
    let _absent_or_removed = std::fs::remove_file(kept("boot.raw"));
    home.ok(&["disk", "export", &snapshot, kept("boot.raw").to_str().unwrap()]);
    std::fs::write(kept("boot.json"), reads.replace('(', "[").replace(')', "]")).unwrap();
}

fn idle(home: &Home, id: &str) {
    std::thread::sleep(SETTLE);
    home.ok(&["snapshot", "take", id]);
    home.bucket.proxy.take();
    // One whole interval between saves, and the time for a save to reach the bucket.
    std::thread::sleep(IDLE + IDLE / 4);
    let uploaded: u64 = home.bucket.proxy.take().iter().map(|seen| seen.uploaded).sum();
    verdict("bytes uploaded by an idle sandbox", uploaded as f64, Target::AtMost(0.0));
}
