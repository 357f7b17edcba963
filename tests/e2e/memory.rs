//! Memory that is kept: `pause` and `fork --live`. And memory that is given back.

use std::collections::HashSet;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::assert_contains;
use crate::harness::{Sandbox, alone, eventually, shared, text};

/// Starts a process that holds a value in its memory alone, and gives it to whoever asks.
fn remember(sandbox: &Sandbox, value: &str) {
    let line = format!("cd /dev/shm; mkfifo ask; v={value}; while :; do echo $v > ask; sleep 0.2; done");
    sandbox.verb("exec", &["--detach", "--", "bash", "-c", &line]);
    sandbox.sh("until [ -p /dev/shm/ask ]; do sleep 0.1; done");
}

fn recall(sandbox: &Sandbox) -> String {
    sandbox.sh("head -1 /dev/shm/ask")
}

#[test]
fn a_paused_sandbox_carries_on_even_from_an_empty_host() {
    let host = alone();
    let sandbox = host.minimal();
    let secret = "a-secret-that-only-memory-holds";
    remember(&sandbox, secret);
    sandbox.sh("echo one > f");
    sandbox.verb("pause", &[]);
    assert_contains!(host.ok(&["ls", "--all"]), "paused");
    assert!(sandbox.vmms().is_empty());
    sandbox.resume();
    assert_eq!(recall(&sandbox), secret);

    let stored = || host.json(&["store", "stats"])["storedBytes"].as_u64().unwrap();
    let before = stored();
    sandbox.sh("echo two >> f");
    sandbox.verb("pause", &[]);
    assert!(stored().saturating_sub(before) < 8 << 20, "the second pause stored {} bytes", stored() - before);
    let found = host
        .program("grep", &["-rlF", "--devices=skip", secret, "home/bucket", "home/store"])
        .output()
        .unwrap();
    assert_eq!(text(&found.stdout), "");

    host.ok(&["store", "gc"]);
    host.ok(&["store", "evict"]);
    host.kill_daemon();
    sandbox.resume();
    assert_eq!((recall(&sandbox).as_str(), sandbox.sh("cat f").as_str()), (secret, "one\ntwo"));
    let before = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    assert!(sandbox.sh("date +%s").parse::<u64>().unwrap() + 1 >= before);
}

#[test]
fn memory_that_cannot_be_used_falls_back_to_the_disk_and_says_so() {
    let host = shared();
    let sandbox = host.create("minimal", &["--env", "TOKEN=secret"]);
    sandbox.sh("echo kept > f; touch /dev/shm/alive");
    sandbox.verb("pause", &[]);
    assert_contains!(host.fails(1, &["resume", &sandbox.id, "--no-env"]), "holds variables or secrets");
    assert_contains!(
        host.fails(1, &["fork", &sandbox.id, "--live", "--no-env"]),
        "holds variables or secrets"
    );
    assert_eq!(host.sandbox(sandbox.verb("fork", &["--live"])).sh("ls /dev/shm"), "alive");

    assert_contains!(
        text(&host.run(&["resume", &sandbox.id, "--disk", "52G"]).stderr),
        "from its disk alone"
    );
    assert_eq!(sandbox.sh("cat f; ls /dev/shm"), "kept");
    sandbox.verb("pause", &[]);
    sandbox.stop();
    assert_eq!(sandbox.info()["memorySaved"], false);
    assert_contains!(host.fails(1, &["pause", &sandbox.id]), "no memory to keep");
}

#[test]
fn live_copies_keep_the_processes_and_get_an_identity_of_their_own() {
    let host = shared();
    let source = host.minimal();
    remember(&source, "alive");
    source.sh("echo before > f");
    let copies: Vec<_> =
        source.verb("fork", &["--live", "--count", "3"]).lines().map(|id| host.sandbox(id)).collect();

    let probe = "head -c 16 /dev/urandom | od -An -tx1; cat /etc/machine-id /proc/sys/kernel/hostname; \
                 grep -B1 'host LOCAL' /proc/net/fib_trie | grep -m1 198.19; echo $SLIPWAY_SANDBOX | tee -a f";
    let all: Vec<_> = copies.iter().chain([&source]).collect();
    let values: Vec<String> = all.iter().map(|one| one.sh(probe)).collect();
    assert_eq!(
        values.iter().flat_map(|lines| lines.lines()).collect::<HashSet<_>>().len(),
        4 * 5,
        "{values:#?}"
    );
    for one in &all {
        assert_eq!(recall(one), "alive");
    }
    copies[0].stop();
    copies[0].resume();
    assert_eq!(copies[0].sh("cat f"), format!("before\n{}", copies[0].id));
}

#[test]
fn a_live_named_snapshot_starts_with_its_processes_up_and_outlives_its_source() {
    let host = shared();
    let source = host.minimal();
    remember(&source, "served");
    host.ok(&["snapshot", "save", &source.id, "served-live", "--live"]);
    drop(source);
    assert_eq!(recall(&host.sandbox(host.ok(&["new", "--from", "served-live"]))), "served");

    let code = host.ok(&["snapshot", "share", "served-live"]);
    assert_eq!(host.sandbox(host.ok(&["new", "--from", &code])).sh("ls /dev/shm"), "");
    host.ok(&["snapshot", "rm", "served-live"]);
}

#[test]
fn memory_saved_among_commands_always_answers() {
    let host = shared();
    let source = host.minimal();
    let done = std::sync::atomic::AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(std::sync::atomic::Ordering::SeqCst) {
                assert_eq!(source.sh("seq 2000 | tee f | tail -1"), "2000");
            }
        });
        let copies = scope.spawn(|| {
            (0..20).map(|_| host.sandbox(source.verb("fork", &["--live"])).sh("echo ok")).collect::<Vec<_>>()
        });
        let answers = copies.join();
        done.store(true, std::sync::atomic::Ordering::SeqCst);
        assert_eq!(answers.unwrap(), ["ok"; 20]);
    });
}

#[test]
fn memory_that_a_guest_frees_goes_back_to_the_host() {
    let host = shared();
    let sandbox = host.minimal();
    let status = format!("/proc/{}/status", sandbox.vmms()[0]);
    let mib = |field: &str| {
        host.on_machine(&format!("grep {field}: {status} | tr -dc 0-9")).parse::<u64>().unwrap() >> 10
    };
    let before = mib("VmRSS");
    sandbox.sh("dd if=/dev/zero of=/dev/null bs=512M count=1 iflag=fullblock");
    assert!(mib("VmHWM") > 400);
    eventually("the memory is back", || mib("VmRSS") < before + 128);
}
