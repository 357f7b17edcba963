//! The daemon's own life: restarts, leaks, timed saves and a host that is short of memory.

use std::process::Stdio;
use std::time::Duration;

use serde_json::json;

use crate::assert_contains;
use crate::harness::{Host, SIZE, alone, eventually, files_under, text};

#[test]
fn a_killed_daemon_finds_every_sandbox_as_it_was() {
    let host = alone();
    let [running, lost, stopped] = ["running", "lost", "stopped"].map(|marker| {
        let sandbox = host.minimal();
        sandbox.sh(&format!("echo {marker} > marker; sync"));
        sandbox
    });
    running.root("touch /run/this-boot");
    stopped.stop();
    let url = host.json(&["daemon", "status"])["url"].clone();

    host.kill_daemon();
    lost.kill_vmm();
    assert!(running.is_up());
    assert_eq!([lost.state(), stopped.state()], ["error", "archived"]);
    assert_eq!(host.json(&["daemon", "status"])["url"], url);
    assert_eq!(host.holders("consoles/*"), running.vmms());

    assert_eq!(running.sh("ls /run/this-boot; cat marker; echo more >> marker"), "/run/this-boot\nrunning");
    running.stop();
    for (sandbox, marker) in [(&running, "running\nmore"), (&lost, "lost"), (&stopped, "stopped")] {
        sandbox.resume();
        assert_eq!(sandbox.sh("cat marker"), marker);
    }
}

#[test]
fn fifty_creates_and_deletes_leak_nothing() {
    let host = Host::new("spares = 0");
    host.minimal().sh("true");
    let census = || {
        let descriptors = host.on_machine(&format!("ls /proc/{}/fd | wc -l", host.daemon_pid()));
        let files = ["machines", "consoles"].map(|folder| files_under(&host.home.join(folder)));
        (host.holders("*").len(), files, descriptors.parse::<u32>().unwrap())
    };
    let (processes, files, descriptors) = census();

    for cycle in 0..50 {
        if cycle % 5 != 0 {
            host.minimal().verb("delete", &["--yes"]);
            continue;
        }
        let create = [&["new", "--image", "minimal", "--label", "test=leak"], &SIZE[..]].concat();
        let mut client = host.command(&create).stdout(Stdio::null()).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(5 + cycle * 4));
        client.kill().unwrap();
        client.wait().unwrap();
        host.ok(&["delete", "--label", "test=leak", "--yes"]);
    }
    eventually("nothing is listed", || host.json(&["delete", "--label", "test=leak", "--yes"]) == json!([]));
    assert_eq!(host.json(&["ls", "--all"]), json!([]));
    eventually(&format!("there are {processes} processes and {descriptors} descriptors again"), || {
        let now = census();
        now.0 == processes && now.1 == files && now.2 <= descriptors
    });
    assert!(
        files_under(&host.home).iter().all(|file| !file.contains("bx_")),
        "{:#?}",
        files_under(&host.home)
    );
}

#[test]
fn a_changed_disk_is_saved_on_time_and_stopping_the_daemon_saves_the_rest() {
    let host = Host::new("save_every = '2s'\nspares = 0");
    let sandbox = host.minimal();
    let saved = || sandbox.info()["snapshotCompletedAt"].clone();
    eventually("the first save", || !saved().is_null());
    let first = saved();
    sandbox.sh("echo one > f; sync");
    eventually("the next save", || saved() != first);

    sandbox.sh("echo two >> f");
    let always_on = host.create("minimal", &["--no-auto-stop"]);
    always_on.sh("echo unsynced > f");
    host.ok(&["daemon", "stop"]);
    assert_contains!(host.fails(1, &["daemon", "status"]), "no daemon");
    eventually("nothing holds the home", || host.holders("*").is_empty());

    let output = host.run(&["resume", &sandbox.id]);
    let notices = text(&output.stderr).lines().filter(|line| line.contains("emulated host, about")).count();
    assert_eq!(notices, usize::from(host.json(&["daemon", "status"])["hypervisor"] == "emulated"));
    assert_eq!(sandbox.sh("cat f"), "one\ntwo");
    assert_ne!(sandbox.info()["lastStart"]["machine"], "boot");
    eventually("the always-on one is back", || always_on.is_up());
    assert_eq!(always_on.sh("cat f"), "unsynced");
}

#[test]
fn a_host_short_of_memory_refuses_starts_and_saves_a_guest_that_outgrows_it() {
    // The host is an emulated one even where there is KVM, so that its memory is the test's to set.
    let host = Host::with_env(
        "emulated_memory = '1G'\nmemory_reserve = '2G'\nspares = 0",
        &[("SLIPWAY_HYPERVISOR", "emulated")],
    );
    assert_contains!(host.fails(1, &["new", "--image", "minimal"]), "too little memory");
    assert_eq!(host.json(&["ls", "--all"]), json!([]));
    host.ok(&["daemon", "stop"]);

    host.configure("emulated_memory = '1G'\nmemory_reserve = '600M'\nspares = 0");
    let sandbox = host.sandbox(host.ok(&["new", "--image", "minimal", "--cpus", "1", "--memory", "4G"]));
    sandbox.sh("echo unsynced > f");
    host.run(&[
        "exec",
        &sandbox.id,
        "--",
        "dd",
        "if=/dev/zero",
        "of=/dev/null",
        "bs=2G",
        "count=1",
        "iflag=fullblock",
    ]);
    sandbox.verb("wait", &["--for", "stopped"]);
    assert_contains!(sandbox.verb("info", &[]), "running out of memory");
    sandbox.resume();
    assert_eq!(sandbox.sh("cat f"), "unsynced");
}

#[test]
fn doctor_says_which_layers_of_the_jail_are_in_force() {
    let host = crate::harness::shared();
    host.ok(&["daemon", "start"]);
    let checks = host.json(&["doctor"]);
    let seccomp = checks
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["name"].as_str().unwrap().starts_with("jail: seccomp"));
    assert_eq!(seccomp.map(|check| &check["status"]), Some(&json!("ok")), "{checks:#}");
}
