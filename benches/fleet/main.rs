//! Two hosts with real guests, on a real PostgreSQL and a real S3 server.
//!
//!     make bench-fleet [CASES="command resume load"]
//!     make soak [SEED=1] [STEPS=200]
//!
//! `SLIPWAY_BENCH_BINARY` names another build for the daemons of the first.

#[path = "../../tests/e2e/cache.rs"]
mod cache;
#[path = "../../tests/e2e/harness.rs"]
#[allow(dead_code, reason = "it is shared with the tests")]
mod harness;
mod measure;
#[path = "../../tests/e2e/fleet/site.rs"]
#[allow(dead_code, reason = "it is shared with the tests")]
mod site;
mod soak;

fn main() {
    let asked: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    match asked.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["soak", seed, steps] => soak::run(seed.parse().unwrap(), steps.parse().unwrap()),
        ref cases => measure::run(cases),
    }
}
