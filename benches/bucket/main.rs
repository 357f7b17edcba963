//! Cold starts and hydration from a real S3 server, with 20 ms added to each request, beside qemu-nbd and restic.
//!
//!     make bench-bucket [CASES="replay hydration"]
//!
//! `guest` runs `base` on real guests, and records the boot and the disk that the other cases use natively.
//! `SLIPWAY_BENCH_BINARY` names another build to measure, and `SLIPWAY_BENCH_REQUESTS` lists a replay's requests.

mod guest;
mod home;
mod hydration;
#[path = "../store/import.rs"]
mod import;
#[path = "../../tests/e2e/nbd.rs"]
#[allow(dead_code, unreachable_pub, reason = "it is shared with the tests")]
mod nbd;
mod replay;

use std::time::Duration;

use slipway_rig::Exchange;

const DELAY: Duration = Duration::from_millis(20);
const MIB: u64 = 1 << 20;
/// Each time is the median of this many runs.
const RUNS: usize = 3;

const CASES: [(&str, fn()); 6] = [
    ("guest", guest::cold_resume),
    ("replay", replay::beside_qemu),
    ("size", replay::by_size),
    ("history", replay::by_history),
    ("hydration", hydration::beside_restic),
    ("demand", hydration::demand_reads),
];

fn main() {
    let asked: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let names = CASES.map(|(name, _)| name);
    assert!(asked.iter().all(|name| names.contains(&name.as_str())), "the cases are {names:?}");
    for (name, case) in CASES.iter().filter(|(name, _)| asked.is_empty() || asked.contains(&name.to_string()))
    {
        println!("\n{name}");
        case();
    }
}

/// What one run took, and asked of the bucket.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    time: Duration,
    requests: usize,
    bytes: u64,
}

impl Cost {
    /// Counts the reads among `seen`. Nothing that is measured waits for a write.
    fn new(time: Duration, seen: &[Exchange]) -> Self {
        let reads = seen.iter().filter(|seen| ["GET", "HEAD"].contains(&seen.request.method.as_str()));
        let reads = reads.filter(|seen| !seen.request.target.contains("/owner/"));
        Self { time, requests: reads.clone().count(), bytes: reads.map(|seen| seen.downloaded).sum() }
    }

    fn median(mut run: impl FnMut() -> Self) -> Self {
        let mut costs: [Self; RUNS] = std::array::from_fn(|_| run());
        costs.sort();
        costs[RUNS / 2]
    }

    fn show(self, what: &str) -> Self {
        let (milliseconds, fetched) = (self.time.as_millis(), mebibytes(self.bytes));
        println!("  {what:<52} {milliseconds:>6} ms {:>5} requests {fetched:>7.1} MiB", self.requests);
        self
    }
}

fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}

enum Target {
    AtLeast(f64),
    AtMost(f64),
}

fn verdict(what: &str, figure: f64, target: Target) {
    let (met, words, bound) = match target {
        Target::AtLeast(bound) => (figure >= bound, "at least", bound),
        Target::AtMost(bound) => (figure <= bound, "at most", bound),
    };
    println!("  => {what}: {figure:.2} ({words} {bound}: {})", if met { "met" } else { "MISSED" });
}

/// The same numbers in each run.
fn random(seed: &str) -> impl FnMut() -> u64 + use<> {
    let mut stream = blake3::Hasher::new().update(seed.as_bytes()).finalize_xof();
    move || {
        let mut bytes = [0; 8];
        stream.fill(&mut bytes);
        u64::from_le_bytes(bytes)
    }
}
