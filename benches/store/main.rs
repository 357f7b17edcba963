//! The block store beside qemu-nbd and restic, through the binary. docs/benchmarks-store.md gives the method.
//!
//! Arguments choose among the parts in [`PARTS`]. `SLIPWAY_BENCH_BINARY` measures another build,
//! `SLIPWAY_BENCH_ROUNDS` sets how often each pair runs, and `SLIPWAY_BENCH_IMAGE` names a system image.

mod backup;
mod figures;
mod import;
mod io;
#[path = "../../tests/e2e/nbd.rs"]
mod nbd;
mod rig;
mod scale;
mod shares;

type Part = (&'static str, fn());

const PARTS: [Part; 10] = [
    ("read", io::reads),
    ("write", io::writes),
    ("depth", io::depth),
    ("latency", io::latency),
    ("shares", shares::shares),
    ("import", backup::import),
    ("snapshot", backup::snapshot),
    ("install", backup::install),
    ("size", scale::size),
    ("memory", scale::memory),
];

fn main() {
    let asked: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if let Some(unknown) = asked.iter().find(|name| PARTS.iter().all(|(known, _)| known != name)) {
        eprintln!("{unknown} is not one of {}", PARTS.map(|(name, _)| name).join(", "));
        std::process::exit(2);
    }
    println!("| Work | slipway | Beside | Ratio | Target |\n|---|---|---|---|---|");
    for (_, run) in
        PARTS.iter().filter(|(name, _)| asked.is_empty() || asked.iter().any(|asked| asked == name))
    {
        run();
    }
}
