//! A sandbox's history: taking, reading and going back to snapshots, and what time does to them.

use serde_json::{Value, json};

use crate::assert_contains;
use crate::harness::{Host, Sandbox, eventually, noise, shared};

pub(crate) fn take(sandbox: &Sandbox) -> String {
    sandbox.host.ok(&["snapshot", "take", &sandbox.id])
}

pub(crate) fn history(sandbox: &Sandbox) -> Vec<Value> {
    sandbox.host.json(&["snapshot", "ls", &sandbox.id]).as_array().unwrap().clone()
}

pub(crate) fn newest(sandbox: &Sandbox) -> String {
    history(sandbox).last().unwrap()["id"].as_str().unwrap().into()
}

/// A file's text, with no machine.
pub(crate) fn pull(host: &Host, snapshot: &str, path: &str) -> String {
    host.ok(&["snapshot", "pull", snapshot, path, "/dev/stdout"])
}

fn seconds(time: &Value) -> u64 {
    let date =
        std::process::Command::new("date").args(["+%s", "-d", time.as_str().unwrap()]).output().unwrap();
    crate::harness::text(&date.stdout).parse().unwrap()
}

fn delete(host: &Host, path: &str, id: &str) -> Value {
    let response = host.api("DELETE", path).header("X-Ascii-Confirm-Delete", id).send().unwrap();
    assert_eq!(response.status(), 202);
    response.json().unwrap()
}

#[test]
fn snapshots_are_listed_pulled_and_compared_without_a_machine() {
    let host = shared();
    let (sandbox, big) = (host.minimal(), noise("history", 3_000_000));
    host.run_with_input(&["exec", &sandbox.id, "--", "dd", "of=big"], &big);
    sandbox.sh("mkdir -p app/src; echo one > app/src/main; echo old > gone; echo same > touched; ln -s src/main app/link");
    let before = take(&sandbox);
    sandbox.sh("echo two > app/src/main; rm gone; touch touched; echo new > 'new file'; chmod 700 big");
    let after = take(&sandbox);
    sandbox.stop();

    let diff = host.ok(&["snapshot", "diff", &before, &after]);
    let expected = "changed  /home/user/app/src/main\nchanged  /home/user/big\nremoved  /home/user/gone\nadded    /home/user/new file";
    assert_eq!(diff, expected);
    assert_contains!(
        host.ok(&["snapshot", "files", &before, "/home/user/app"]),
        "/home/user/app/link -> src/main"
    );
    assert_eq!(pull(&host, &before, "/home/user/app/link"), "one");
    host.ok(&["snapshot", "pull", &after, "/home/user", "history-home"]);
    assert!(std::fs::read(host.folder.join("history-home/big")).unwrap() == big);
    assert_eq!(std::fs::read(host.folder.join("history-home/app/link")).unwrap(), b"two\n");
    assert_contains!(
        host.fails(1, &["snapshot", "pull", &after, "home/user/gone", "x"]),
        "/home/user/gone: No such file"
    );
    assert_contains!(host.fails(1, &["snapshot", "files", "nothing"]), "there is no snapshot");

    let part = host
        .api("GET", &format!("/snapshots/{after}/files?path=home/user/big"))
        .header("Range", "bytes=5000-1200000");
    let part = part.send().unwrap();
    assert_eq!(
        (part.status().as_u16(), &part.headers()["x-snapshot-entry-kind"]),
        (206, &"file".parse().unwrap())
    );
    assert!(part.bytes().unwrap() == big[5000..=1_200_000]);
    let tree = host.call("GET", &format!("/snapshots/{after}/tree"), Value::Null).1;
    let entry =
        tree["entries"].as_array().unwrap().iter().find(|entry| entry["path"] == "home/user/big").unwrap();
    assert_eq!(
        (&entry["size"], &entry["mode"], &tree["truncated"]),
        (&json!(3_000_000), &json!("0700"), &json!(false))
    );
}

#[test]
fn a_hostile_file_system_is_refused_and_the_daemon_carries_on() {
    let host = Host::storage("");
    let tool =
        |program, args: &[&str]| assert!(host.program(program, args).output().unwrap().status.success());
    std::fs::create_dir_all(host.folder.join("tree/a/b")).unwrap();
    std::fs::write(host.folder.join("tree/a/f"), "sound").unwrap();
    let snapshot_after = |name, damage| {
        tool("mke2fs", &["-qt", "ext4", "-d", "tree", name, "8M"]);
        tool("debugfs", &["-wR", damage, name]);
        host.ok(&["disk", "import", name, name]);
        host.ok(&["disk", "snapshot", name])
    };
    let sound = snapshot_after("sound", "stats");
    let daemon = host.daemon_pid();

    let endless = snapshot_after("endless", "ln /a /a/b/up");
    for verb in [&["files", &endless, "-r"][..], &["diff", &sound, &endless], &["pull", &endless, "/", "out"]]
    {
        assert_contains!(host.fails(1, &[&["snapshot"], verb].concat()), "in two places, or in itself");
    }
    let huge = snapshot_after("huge", "sif /a/f size 0x10000000000");
    assert_contains!(host.fails(1, &["snapshot", "pull", &huge, "/a/f", "f"]), "larger than the whole disk");
    assert_eq!((pull(&host, &sound, "/a/f"), host.daemon_pid()), ("sound".into(), daemon));
}

#[test]
fn a_rollback_can_be_undone_and_a_fork_can_start_from_the_past() {
    let host = shared();
    let sandbox = host.minimal();
    sandbox.sh("echo one > f");
    let first = take(&sandbox);
    sandbox.sh("echo two > f");
    let copy = host.sandbox(sandbox.verb("fork", &["--at", &first]));
    assert_eq!(copy.sh("cat f"), "one");
    assert_contains!(host.fails(1, &["rollback", &copy.id, &first]), "is a snapshot of");
    assert!(copy.is_up());

    let deadline = sandbox.info()["archiveAfter"].clone();
    let undo = sandbox.verb("rollback", &[&first]);
    assert_eq!(sandbox.sh("cat f; echo three > f"), "one");
    assert_eq!(sandbox.info()["archiveAfter"], deadline);

    sandbox.stop();
    let redo = sandbox.verb("rollback", &[&undo]);
    assert_eq!((sandbox.state(), pull(&host, &redo, "/home/user/f")), ("archived".into(), "three".into()));
    sandbox.resume();
    assert_eq!(sandbox.sh("cat f"), "two");
}

#[test]
fn a_stopped_sandbox_whose_snapshots_are_deleted_goes_back_and_then_has_no_disk() {
    let host = shared();
    let sandbox = host.minimal();
    let path = format!("/sandboxes/{}/snapshots", sandbox.id);
    sandbox.sh("echo one > f");
    let first = take(&sandbox);
    sandbox.sh("echo two > f");
    sandbox.stop();
    assert_eq!(take(&sandbox), newest(&sandbox));
    assert_eq!(
        host.call("GET", &format!("{path}/latest"), Value::Null).1["snapshot"]["id"],
        newest(&sandbox)
    );
    let listed = |id: &str| host.call("GET", "/snapshots?limit=200", Value::Null).1.to_string().contains(id);
    assert!(listed(&first));

    while let last = newest(&sandbox)
        && last != first
    {
        assert_eq!(delete(&host, &format!("/snapshots/{last}"), &last)["operation"]["kind"], "snapshot");
    }
    assert_eq!(sandbox.fork().sh("cat f"), "one");

    assert!(delete(&host, &path, &sandbox.id).to_string().contains(&first) && !listed(&first));
    let (status, refusal) = host.call("POST", &format!("/sandboxes/{}/resume", sandbox.id), Value::Null);
    assert_eq!((status, &refusal["code"]), (409, &json!("snapshot_data_expired")));
}

/// One home, since each costs a boot.
#[test]
fn time_thins_history_frees_space_and_expires_what_is_stopped() {
    let thin = "save_every = '2s'\nspares = 0\n[keep]\nall = '2s'\nhourly = '2s'\ndaily = '2s'\n";
    let host = Host::new(&format!("{thin}error = '1s'"));
    let sandbox = host.minimal();
    deleted_files_give_their_space_back(&sandbox);
    an_idle_disk_is_stored_up_to_the_present(&sandbox);
    a_hung_guest_is_saved(&sandbox);

    sandbox.kill_vmm();
    eventually("the error has become a stop", || sandbox.state() == "archived");
    let info = sandbox.info();
    assert_eq!(seconds(&info["dataExpiresAt"]) - seconds(&info["stoppedAt"]), 14 * 24 * 3600);
    for shown in [sandbox.verb("info", &[]), host.ok(&["ls", "--all"])] {
        assert_contains!(shown, info["dataExpiresAt"].as_str().unwrap()[..10]);
    }

    host.ok(&["daemon", "stop"]);
    host.configure(&format!("{thin}stopped = '1s'"));
    eventually("its disk has expired", || !sandbox.info()["dataExpiredAt"].is_null());
    assert!(history(&sandbox).is_empty());
    for verb in ["resume", "fork"] {
        let (status, refusal) = host.call("POST", &format!("/sandboxes/{}/{verb}", sandbox.id), Value::Null);
        assert_eq!((status, &refusal["code"]), (409, &json!("snapshot_data_expired")));
    }
    let count = |query| host.call("GET", query, Value::Null).1["sandboxes"].as_array().unwrap().len();
    assert_eq!([count("/sandboxes?dataExpired=true"), count("/sandboxes?dataExpired=false")], [1, 0]);
}

fn deleted_files_give_their_space_back(sandbox: &Sandbox) {
    let host = sandbox.host;
    let stored = || host.json(&["store", "stats"])["storedBytes"].as_u64().unwrap();
    take(sandbox);
    let empty = stored();
    host.run_with_input(&["exec", &sandbox.id, "--", "dd", "of=big", "bs=1M"], &noise("space", 8 << 20));
    let full = take(sandbox);
    assert!(stored() > empty + (8 << 20));

    sandbox.sh("rm big");
    eventually("the space is back", || {
        host.ok(&["store", "gc"]);
        stored() < empty + (1 << 20)
    });
    assert_contains!(host.fails(1, &["snapshot", "files", &full]), "there is no snapshot");
}

fn an_idle_disk_is_stored_up_to_the_present(sandbox: &Sandbox) {
    eventually("only the newest snapshot is left, and it has everything", || {
        let info = sandbox.info();
        seconds(&info["storedUpTo"]) > seconds(&info["snapshotCompletedAt"]) + 2
            && history(sandbox).len() == 1
    });
}

fn a_hung_guest_is_saved(sandbox: &Sandbox) {
    let hang = "kill -STOP $PPID; sleep 1; echo flushed > /home/user/f; sync";
    sandbox.host.ok(&[
        "exec",
        &sandbox.id,
        "--user",
        "root",
        "--detach",
        "--",
        "sh",
        "-c",
        &format!("sleep 2; {hang}"),
    ]);
    eventually("its write is in a snapshot", || {
        sandbox.host.run(&["snapshot", "pull", &newest(sandbox), "/home/user/f", "/dev/stdout"]).stdout
            == b"flushed\n"
    });
    assert_contains!(sandbox.host.log(), "saving without a sync");
}
