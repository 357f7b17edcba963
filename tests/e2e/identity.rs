//! What a restored machine must not share with its copies, or keep from the past.

use std::collections::HashSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::harness::{alone, shared};

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

#[test]
fn the_clock_is_right_however_old_the_template() {
    let host = alone();
    drop(host.minimal());
    let templates = host.home.join("templates").read_dir().unwrap();
    let newest = templates.map(|entry| entry.unwrap().metadata().unwrap().modified().unwrap()).max().unwrap();
    std::thread::sleep(Duration::from_secs(30).saturating_sub(newest.elapsed().unwrap()));

    let sandbox = host.minimal();
    let (before, guest, after) = (now(), sandbox.sh("echo $EPOCHREALTIME").parse::<f64>().unwrap(), now());
    assert_ne!(sandbox.info()["lastStart"]["machine"], "boot");
    assert!((before - 1.0..after + 1.0).contains(&guest), "{guest} is not within {before}..{after}");

    // The best of three, since a busy machine can only lengthen a sleep.
    let slept = sandbox
        .sh("for _ in 1 2 3; do a=$EPOCHREALTIME; sleep 1; echo $((${EPOCHREALTIME/.} - ${a/.})); done");
    let slept = slept.lines().map(|micros| micros.parse::<u32>().unwrap()).min().unwrap();
    assert!((1_000_000..1_500_000).contains(&slept) && now() - after >= 3.0, "sleep 1 took {slept} µs");
}

#[test]
fn copies_of_one_snapshot_differ_from_their_first_command_on() {
    let host = shared();
    let source = host.minimal();
    let probe = "head -c 16 /dev/urandom | od -An -tx1; cat /etc/machine-id /proc/sys/kernel/hostname";
    let own = source.sh("cat /etc/machine-id");
    source.stop();

    let forks: Vec<_> = source.verb("fork", &["--count", "8"]).lines().map(|id| host.sandbox(id)).collect();
    let values: HashSet<String> =
        forks.iter().flat_map(|fork| fork.sh(probe).lines().map(String::from).collect::<Vec<_>>()).collect();
    assert_eq!(values.len(), 8 * 3, "{values:#?}");
    assert!(!values.contains(&own));
    source.resume();
    assert_eq!(source.sh("cat /etc/machine-id"), own);
}
