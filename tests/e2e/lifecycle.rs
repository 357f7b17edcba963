//! Stop, resume, fork and delete, and the ways in which a machine ends by itself.

use serde_json::json;

use crate::assert_contains;
use crate::harness::{SIZE, eventually, shared, text};

#[test]
fn run_prints_the_guests_uname_and_leaves_nothing() {
    let host = shared();
    let uname =
        host.ok(&[&["run", "--image", "minimal", "--label", "test=run"], &SIZE[..], &["--", "uname", "-a"]]
            .concat());
    assert!(uname.starts_with("Linux bx-") && uname.contains("cloud-amd64"), "{uname}");
    assert_eq!(host.json(&["ls", "--all", "--label", "test=run"]), json!([]));
}

#[test]
fn unsynced_writes_survive_a_stop_and_reach_a_fork() {
    let host = shared();
    let sandbox = host.minimal();
    sandbox.root("echo last > /root/f; echo tmp > /tmp/f");
    sandbox.stop();
    assert_eq!((sandbox.state().as_str(), sandbox.vmms()), ("archived", vec![]));
    assert_contains!(host.fails(125, &["exec", &sandbox.id, "--", "true"]), "resume it first");

    let fork = sandbox.fork();
    sandbox.resume();
    for copy in [&sandbox, &fork] {
        assert_eq!(copy.root("cat /root/f /tmp/f"), "last\ntmp");
    }
}

#[test]
fn a_fork_and_its_source_never_see_each_others_later_writes() {
    let host = shared();
    let source = host.create("minimal", &["--label", "kind=source", "--env", "COLOUR=blue"]);
    source.sh("echo before > shared");
    let fork = source.fork();
    source.sh("echo source >> shared; touch only-source");
    fork.sh("echo fork >> shared; touch only-fork");
    assert_eq!(fork.info()["labels"], json!({}));

    source.stop();
    source.resume();
    assert_eq!(source.sh("cat shared; ls -d only-*"), "before\nsource\nonly-source");
    drop(source);
    fork.stop();
    fork.resume();
    assert_eq!(fork.sh("cat shared; ls -d only-*; echo $COLOUR"), "before\nfork\nonly-fork\nblue");
}

#[test]
fn reboot_restarts_and_poweroff_stops_with_the_disk_kept() {
    let host = shared();
    let sandbox = host.minimal();
    sandbox.root("echo one > /f; touch /run/this-boot");
    host.run(&["exec", &sandbox.id, "--user", "root", "--", "reboot"]);
    eventually("it has restarted", || {
        host.run(&["exec", &sandbox.id, "--", "test", "!", "-e", "/run/this-boot"]).status.success()
    });

    sandbox.root("echo two >> /f");
    host.run(&["exec", &sandbox.id, "--user", "root", "--", "poweroff"]);
    sandbox.verb("wait", &["--for", "stopped"]);
    assert_eq!(sandbox.info()["stop"]["error"], json!(null));
    sandbox.resume();
    assert_eq!(sandbox.sh("cat /f"), "one\ntwo");
}

#[test]
fn a_killed_vmm_is_an_error_and_resume_has_every_flushed_write() {
    let host = shared();
    let sandbox = host.minimal();
    let sum = sandbox.sh("head -c 3000000 /dev/urandom > f; sync; sha256sum f");
    sandbox.kill_vmm();
    eventually("the loss is noticed", || sandbox.state() == "error");
    assert_contains!(sandbox.verb("info", &[]), "machine was lost");

    sandbox.resume();
    assert_eq!(sandbox.sh("sha256sum f"), sum);
}

#[test]
fn overlapping_stops_and_resumes_each_take_effect_or_are_refused() {
    let host = shared();
    let sandbox = host.minimal();
    sandbox.sh("echo kept > f");
    for _ in 0..20 {
        std::thread::scope(|scope| {
            let calls = ["stop", "resume"].map(|verb| scope.spawn(|| host.run(&[verb, &sandbox.id])));
            assert!(sandbox.vmms().len() <= 1);
            for output in calls.map(|call| call.join().unwrap()) {
                let why = text(&output.stderr);
                assert!(
                    output.status.success()
                        || why.contains("was resumed before")
                        || why.contains("resume it first"),
                    "{why}"
                );
            }
        });
    }
    sandbox.resume();
    assert_eq!((sandbox.sh("cat f").as_str(), sandbox.vmms().len()), ("kept", 1));
    sandbox.verb("delete", &["--yes"]);
    assert!(sandbox.vmms().is_empty());
}

#[test]
fn auto_stop_comes_after_an_hour_unless_it_is_moved_or_turned_off() {
    let host = shared();
    let sandbox = host.minimal();
    assert_eq!(sandbox.info()["ttlSeconds"], 3600);
    sandbox.verb("extend", &["--no-auto-stop"]);
    assert_eq!(sandbox.info()["archiveAfter"], json!(null));

    sandbox.sh("echo kept > f");
    sandbox.verb("extend", &["--ttl", "1s"]);
    sandbox.verb("wait", &["--for", "stopped"]);
    assert_eq!(sandbox.info()["stop"]["reason"], "auto-stop");
    sandbox.verb("resume", &["--ttl", "10 minutes"]);
    assert_eq!((sandbox.sh("cat f").as_str(), &sandbox.info()["ttlSeconds"]), ("kept", &json!(600)));
}

#[test]
fn the_largest_size_has_its_cpus_memory_and_whole_disk() {
    let host = shared();
    let sandbox = host.minimal();
    let figures = || -> Vec<u64> {
        let line = "nproc; grep MemTotal /proc/meminfo | tr -dc '0-9\n'; df --output=size -BG / | tail -1 | tr -dc 0-9";
        sandbox.sh(line).lines().map(|figure| figure.parse().unwrap()).collect()
    };
    assert!(matches!(figures()[..], [1, 900_000..1_048_576, 49..=51]), "{:?}", figures());
    sandbox.sh("echo kept > f");
    assert_contains!(host.fails(1, &["resume", &sandbox.id, "--type", "xlarge"]), "once it has stopped");
    assert_contains!(host.fails(1, &["resume", &sandbox.id, "--env", "A=b"]), "once it has stopped");
    sandbox.verb("resume", &["--no-auto-stop", "--network", "deny"]);
    assert!(sandbox.info()["archiveAfter"].is_null());
    assert_contains!(sandbox.verb("network", &[]), "deny");

    sandbox.stop();
    sandbox.verb("resume", &["--type", "xlarge"]);
    assert!(matches!(figures()[..], [16, 32_000_000..33_554_432, 245..=251]), "{:?}", figures());
    assert_eq!(sandbox.sh("cat f"), "kept");
}

#[test]
fn names_and_labels_stand_for_ids() {
    let host = shared();
    let name = "naïve box/100% 'x'";
    let sandbox = host.create("minimal", &["--name", name, "--label", "test=names"]);
    assert_eq!(host.ok(&["exec", name, "--", "printenv", "SLIPWAY_SANDBOX"]), sandbox.id);
    assert_contains!(host.ok(&["ls"]), name);
    assert_contains!(host.fails(1, &["new", "--name", name]), "already named");

    assert_contains!(host.fails(2, &["delete", name]), "--yes");
    host.ok(&["delete", "--label", "test=names", "--yes"]);
    assert_contains!(host.fails(1, &["info", &sandbox.id]), "there is no sandbox");
}

#[test]
fn a_stop_that_is_under_way_loses_nothing_to_a_fork_or_a_resume() {
    let host = shared();
    let sandbox = host.minimal();
    let begin_shutdown = |marker: &str| {
        sandbox.sh(&format!("(trap '' TERM HUP; sleep 4) >/dev/null 2>&1 & echo {marker} > {marker}"));
        let (status, _) =
            host.call("POST", &format!("/sandboxes/{}/stop", sandbox.id), json!({"shutdown": true}));
        assert_eq!(status, 202);
    };
    begin_shutdown("resumed");
    sandbox.resume();
    assert_eq!(sandbox.sh("cat resumed"), "resumed");
    begin_shutdown("forked");
    assert_eq!(sandbox.fork().sh("cat forked"), "forked");
}
