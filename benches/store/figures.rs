//! Rounds that take turns, and the rows that report them.

use std::time::Instant;

pub(crate) enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

/// Runs each contender once a round, starting with another each time, and gives each one's results.
pub(crate) fn rounds<const N: usize, T>(mut run: impl FnMut(usize, usize) -> T) -> [Vec<T>; N] {
    let count =
        std::env::var("SLIPWAY_BENCH_ROUNDS").map_or(3, |count| count.parse().expect("a number of rounds"));
    let mut results = std::array::from_fn::<Vec<T>, N, _>(|_| Vec::new());
    for round in 0..count {
        for who in (round..round + N).map(|turn| turn % N) {
            results[who].push(run(who, round));
        }
    }
    results
}

pub(crate) fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

pub(crate) fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}

fn short(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.abs().max(0.01).log10().floor()).max(0.0) as usize)
}

/// The median, and the range if there is one.
fn cell(values: &[f64], unit: &str) -> String {
    let [least, median, most] = [0.0, 0.5, 0.999_999].map(|share| short(quantile(values.into(), share)));
    if least == most { format!("{median} {unit}") } else { format!("{median} {unit} ({least} to {most})") }
}

fn verdict(value: f64, target: Target, unit: &str) -> String {
    let (words, bound, met) = match target {
        Target::AtLeast(bound) => ("at least", bound, value >= bound),
        Target::AtMost(bound) => ("at most", bound, value <= bound),
        Target::None => return String::new(),
    };
    format!("{words} {bound}{unit}: {}", if met { "met" } else { "MISSED" })
}

/// The ratio is the median of ours over theirs in each round.
pub(crate) fn compare<T>(
    work: &str,
    ours: &[T],
    (peer, theirs): (&str, &[T]),
    (unit, read): (&str, fn(&T) -> f64),
    target: Target,
) {
    let [ours, theirs] = [ours, theirs].map(|results| results.iter().map(read).collect::<Vec<_>>());
    let ratio = quantile(ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs).collect(), 0.5);
    let (ours, theirs) = (cell(&ours, unit), cell(&theirs, unit));
    println!("| {work} | {ours} | {peer}: {theirs} | {}x | {} |", short(ratio), verdict(ratio, target, "x"));
}

pub(crate) fn report(work: &str, values: &[f64], unit: &str, target: Target) {
    let verdict = verdict(quantile(values.into(), 0.5), target, &format!(" {unit}"));
    println!("| {work} | {} | | | {verdict} |", cell(values, unit));
}
