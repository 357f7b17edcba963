//! Two hosts with real guests. One pair serves every case, because a host's first sandbox is what takes the time.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use slipway_rig::Fault;

use super::site::{Member, Site};
use crate::assert_contains;
use crate::harness::{SIZE, eventually, files_under, noise, text};

const LEASE: Duration = Duration::from_secs(20);
const SETTINGS: &str = "spares = 0\nsave_every = '1h'\ncollect_after = '1h'\n[fleet]\nlease = '20s'";

/// Answers each connection with the first line that it got.
const SERVER: &str = r#"$s = IO::Socket::INET->new(LocalPort => 8000, Listen => 5, ReuseAddr => 1) or die;
    open(F, ">/tmp/listening");
    while ($c = $s->accept) { $l = <$c>; 1 while <$c> =~ /\S/; print $c "HTTP/1.0 200 OK\r\n\r\n$l"; close $c }"#;

impl Member {
    #[track_caller]
    fn new_sandbox(&self, name: &str, more: &[&str]) {
        self.ok(&[&["new", "--image", "minimal", "--name", name], &SIZE[..], more].concat());
    }

    #[track_caller]
    fn sh(&self, sandbox: &str, line: &str) -> String {
        self.ok(&["exec", sandbox, "--", "bash", "-c", line])
    }

    #[track_caller]
    fn info(&self, sandbox: &str) -> Value {
        self.json(&["info", sandbox])
    }

    #[track_caller]
    fn until_state(&self, sandbox: &str, state: &str) {
        eventually(&format!("{sandbox} is {state}"), || self.info(sandbox)["state"] == state);
    }

    /// Changes whenever its processes are lost.
    #[track_caller]
    fn life_of(&self, sandbox: &str) -> String {
        self.sh(sandbox, "[ -e /dev/shm/life ] || echo $SRANDOM > /dev/shm/life; cat /dev/shm/life")
    }

    /// Runs `work` while nothing can start on this host, and nothing is moved off it.
    fn while_closed<T>(&self, site: &Site, others: &Member, work: impl FnOnce() -> T) -> T {
        let set = |draining: u8| {
            site.database.sql(&format!("UPDATE hosts SET draining = {draining} WHERE id = '{}'", self.id));
            [self, others].map(|host| host.ok(&["hosts"]))
        };
        set(1);
        let outcome = work();
        set(0);
        outcome
    }

    /// What a host that came back had not saved of `x`, by way of a fork.
    #[track_caller]
    fn rescued(&self, site: &Site, line: &str) -> String {
        eventually("the stray is settled", || site.database.sql("SELECT COUNT(*) FROM strays") == "0");
        let kept = site
            .database
            .sql("SELECT id FROM snapshots WHERE reason = 'stranded' ORDER BY created_at DESC LIMIT 1");
        assert_contains!(self.ok(&["snapshot", "ls", "x"]), kept);
        assert_ne!(self.call("GET", "/sandboxes/x/snapshots/latest", Value::Null).1["snapshot"]["id"], kept);
        self.sandbox(self.ok(&["fork", "x", "--at", &kept])).sh(line)
    }
}

#[test]
fn two_hosts_share_their_sandboxes_and_lose_no_disk() {
    let site = Site::new();
    let (a, b) = (&site.join(SETTINGS, &[]), &site.join(SETTINGS, &[]));
    a.ok(&["env", "create", "shared"]);
    b.while_closed(&site, a, || b.new_sandbox("x", &["--environment", "shared"]));
    assert_eq!(b.info("x")["host"], a.id);

    any_host_answers_any_call(a, b);
    a_sandbox_stops_on_one_host_and_resumes_on_the_other(&site, a, b);
    a_drain_moves_sandboxes_with_their_processes(&site, a, b);
    guests_outlive_the_database_and_their_daemon(a, b);
    a_host_that_is_cut_off_from_the_database_loses_only_what_was_moved(&site, a, b);
    a_host_that_is_cut_off_from_the_bucket_keeps_its_sandboxes(&site, a, b);
    a_killed_host_loses_its_sandboxes_and_nothing_that_they_had_flushed(&site, a, b);
    memory_of_another_format_is_left_for_the_disk(&site, a);

    for name in ["x", "y"] {
        b.ok(&["delete", name, "--yes"]);
    }
    b.ok(&["store", "gc"]);
    for host in [a, b] {
        eventually("no file of a sandbox is left", || {
            files_under(&host.home).iter().all(|file| !file.contains("bx_"))
        });
    }
}

/// `x` is on `a`.
fn any_host_answers_any_call(a: &Member, b: &Member) {
    let bytes = noise("through", 300 << 10);
    assert!(b.run_with_input(&["exec", "x", "--", "tee", "f"], &bytes).stdout == bytes);
    b.fails(3, &["exec", "x", "--", "sh", "-c", "exit 3"]);
    b.ok(&["cp", "x:f", "copy"]);
    b.ok(&["cp", "copy", "x:g"]);
    let (_, grant) = b.call("POST", "/sandboxes/x/files/download-url", json!({ "path": "g" }));
    let download = b.program("curl", &["-fsS", "--noproxy", "*", grant["url"].as_str().unwrap()]).output();
    assert!(download.unwrap().stdout == bytes);
    assert_eq!(b.ok(&["logs", "x"]), a.ok(&["logs", "x"]));

    let reply = b.api("POST", "/sandboxes/x/commands").json(&json!({ "command": "true" })).send().unwrap();
    let request = reply.headers()["x-request-id"].to_str().unwrap().to_owned();
    assert_eq!(a.call("GET", "/audit", Value::Null).1.to_string().matches(&request).count(), 1);

    b.ok(&["env", "set", "shared", "GREETING=hello"]);
    b.ok(&["env", "upgrade", "shared"]);
    assert_eq!(b.sh("x", "echo unsynced > f; echo $GREETING"), "hello");
    b.ok(&["snapshot", "save", "x", "named"]);
    b.ok(&["snapshot", "pull", "named", "/home/user/f", "pulled"]);
    assert_eq!(std::fs::read(b.folder.join("pulled")).unwrap(), b"unsynced\n");

    b.ok(&["exec", "x", "--detach", "--", "perl", "-MIO::Socket::INET", "-e", SERVER]);
    b.sh("x", "until [ -e /tmp/listening ]; do sleep 0.2; done");
    let mut forward = b.command(&["forward", "x", "0:8000"]).stdout(Stdio::piped()).spawn().unwrap();
    let address = BufReader::new(forward.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (mut stream, mut reply) = (std::net::TcpStream::connect(address).unwrap(), String::new());
    let answered = stream.write_all(b"forwarded\n\n").and_then(|()| stream.read_to_string(&mut reply));
    forward.kill().and_then(|()| forward.wait()).and(answered).unwrap();
    assert_contains!(reply, "forwarded");

    let url = b.ok(&["host", "x", "8000"]);
    assert_eq!(visit(b, &url), "GET / HTTP/1.1\r\n200");
    assert!(visit(b, url.split_once('?').unwrap().0).ends_with("401"));
}

/// The body and the status of a public URL, asked of one host.
fn visit(host: &Member, url: &str) -> String {
    let port = std::fs::read_to_string(host.home.join("hosting-port")).unwrap();
    let (authority, to) = ("home/authority-slipway.localhost.pem", format!("::127.0.0.1:{port}"));
    let options =
        ["-s", "-w", "%{http_code}", "--noproxy", "*", "--cacert", authority, "--connect-to", &to, url];
    text(&host.program("curl", &options).output().unwrap().stdout)
}

/// `x` goes from `a` to `b`.
fn a_sandbox_stops_on_one_host_and_resumes_on_the_other(site: &Site, a: &Member, b: &Member) {
    a.sh("x", "echo fresh > f");
    let fork = a.while_closed(site, b, || a.sandbox(a.ok(&["fork", "x"])));
    assert_eq!((fork.sh("cat f"), &fork.info()["host"]), ("fresh".into(), &json!(b.id)));
    drop(fork);

    b.sh("x", "echo last > f");
    b.ok(&["stop", "x"]);
    a.while_closed(site, b, || a.ok(&["resume", "x"]));
    assert_eq!((a.sh("x", "cat f"), &a.info("x")["host"]), ("last".into(), &json!(b.id)));
    a.ok(&["stop", "x"]);
    a.ok(&["resume", "x"]);
    assert_eq!(a.info("x")["host"], b.id, "it is the one with the blocks");
}

/// `x` goes from `b` to `a`.
fn a_drain_moves_sandboxes_with_their_processes(site: &Site, a: &Member, b: &Member) {
    let (life, auto_stop) = (a.life_of("x"), a.info("x")["archiveAfter"].clone());
    a.while_closed(site, b, || {
        assert_contains!(a.fails(1, &["hosts", "drain", &b.id]), "no host has room");
        assert_eq!(a.call("POST", "/sandboxes", json!({ "image": "minimal" })).1["code"], "out_of_capacity");
    });
    a.sh("x", "echo drained > f");
    assert_eq!(a.ok(&["hosts", "drain", &b.id]), a.info("x")["id"]);
    assert_eq!((&b.info("x")["host"], &b.info("x")["archiveAfter"]), (&json!(a.id), &auto_stop));
    assert_eq!((b.life_of("x"), b.sh("x", "cat f")), (life, "drained".into()));
    assert_eq!(a.sees(b)["sandboxes"], 0);
    b.new_sandbox("y", &["--no-auto-stop"]);
    a.ok(&["hosts", "undrain", &b.id]);
}

/// `x` and `y` are on `a`.
fn guests_outlive_the_database_and_their_daemon(a: &Member, b: &Member) {
    let life = b.life_of("x");
    let mut command = b.command(&["exec", "x", "--", "cat"]);
    let mut command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) = (command.stdin.take().unwrap(), command.stdout.take().unwrap());
    let mut echo = || input.write_all(b"!").and_then(|()| output.read_exact(&mut [0])).unwrap();
    echo();
    let changed = b.info("x")["updatedAt"].clone();
    [a, b].iter().for_each(|host| host.cable.cut());
    std::thread::sleep(LEASE + LEASE / 10);
    echo();
    // The first to be back sees that the other's lease has run out.
    b.cable.mend();
    eventually("it has renewed its own", || b.run(&["hosts"]).status.success());
    a.cable.mend();
    drop(input);
    assert!(command.wait().unwrap().success());
    eventually("calls work again", || b.run(&["exec", "x", "--", "true"]).status.success());
    assert_eq!(b.info("x")["updatedAt"], changed);

    a.kill_daemon();
    assert_contains!(b.fails(125, &["exec", "x", "--", "true"]), "does not answer");
    assert_eq!(b.info("x")["host"], a.id);
    a.ok(&["daemon", "start"]);
    b.until_state("x", "idle");
    b.until_state("y", "idle");
    assert_eq!(b.life_of("x"), life);
}

/// `x` goes from `a` to `b`, and `y` stays.
fn a_host_that_is_cut_off_from_the_database_loses_only_what_was_moved(site: &Site, a: &Member, b: &Member) {
    let life = b.life_of("y");
    b.sh("x", "head -c 1M /dev/urandom > big; sha1sum big > sum; echo saved > f");
    b.ok(&["snapshot", "take", "x"]);
    b.sh("x", "echo unsaved > f");
    let old_machine = format!("consoles/{}*", a.info("x")["id"].as_str().unwrap());
    a.cable.cut();
    b.until_state("x", "error");
    b.until_state("y", "error");
    assert_contains!(b.fails(125, &["exec", "x", "--", "true"]), "has not been heard from");
    for verb in [&["stop", "x"][..], &["snapshot", "take", "x"], &["snapshot", "save", "x", "old"]] {
        assert_contains!(b.fails(1, verb), "has its last writes");
    }

    b.ok(&["resume", "x"]);
    assert_eq!(b.sh("x", "cat f; echo moved > f; rm big; sync"), "saved");
    b.ok(&["exec", "x", "--user", "root", "--", "fstrim", "/"]);
    b.ok(&["snapshot", "take", "x"]);
    // Now only the overlay on the lost host needs the big file.
    let id = b.info("x")["id"].as_str().unwrap().to_owned();
    b.api("DELETE", "/sandboxes/x/snapshots").header("X-Ascii-Confirm-Delete", "x").send().unwrap();
    assert_eq!(site.database.sql(&format!("SELECT COUNT(*) FROM snapshots WHERE sandbox = '{id}'")), "0");
    b.ok(&["store", "gc"]);

    a.cable.mend();
    b.until_state("y", "idle");
    assert_eq!(b.life_of("y"), life);
    let unmetered =
        "SELECT MAX(ended_at) FILTER (WHERE ended_at < 9e18) < MAX(began_at) FROM stretches WHERE name = 'y'";
    assert_eq!(site.database.sql(unmetered), "f");
    assert_eq!(b.rescued(site, "sha1sum --quiet -c sum && cat f"), "unsaved");
    assert!(a.holders(&old_machine).is_empty());
    assert_eq!((a.sh("x", "cat f"), &a.info("x")["host"]), ("moved".into(), &json!(b.id)));
}

/// `x` is on `b`, and `y` on `a`.
fn a_host_that_is_cut_off_from_the_bucket_keeps_its_sandboxes(site: &Site, a: &Member, b: &Member) {
    b.ok(&["wait", "x", "--for", "hydrated"]);
    a.sh("x", "echo kept > f");
    b.proxy.inject(|_| Some(Fault::Reset));
    assert_contains!(a.fails(1, &["stop", "x"]), "has not stopped");
    b.ok(&["stop", "y"]);
    b.proxy.mend();
    a.until_state("x", "archived");
    a.while_closed(site, b, || ["x", "y"].map(|name| a.ok(&["resume", name])));
    assert_eq!(a.sh("x", "cat f"), "kept");
}

/// `x` and `y` are on `b`.
fn a_killed_host_loses_its_sandboxes_and_nothing_that_they_had_flushed(site: &Site, a: &Member, b: &Member) {
    for name in ["x", "y"] {
        a.sh(name, "echo flushed > f; sync");
    }
    b.crash();
    a.until_state("x", "error");
    let lost = site.database.sql("SELECT (extract(epoch FROM now()) * 1000)::bigint");
    a.ok(&["recover", "x"]);
    assert_eq!((a.sh("x", "cat f"), &a.info("x")["host"]), ("kept".into(), &json!(a.id)));

    b.ok(&["daemon", "start"]);
    eventually("the always-on one is back", || a.run(&["exec", "y", "--", "true"]).status.success());
    assert_eq!(a.sh("y", "cat f"), "flushed");
    let billed =
        format!("SELECT COUNT(*) FROM stretches WHERE name = 'y' AND {lost} BETWEEN began_at AND ended_at");
    assert_eq!(site.database.sql(&billed), "0");
    assert_eq!(a.rescued(site, "cat f"), "flushed");
    assert_eq!(b.sh("x", "cat f"), "kept");
}

fn memory_of_another_format_is_left_for_the_disk(site: &Site, host: &Member) {
    let life = host.life_of("x");
    host.ok(&["pause", "x"]);
    let other = "record::jsonb->'memory' || jsonb_build_object('id', 'other', 'root', record::jsonb->'root')";
    site.database.sql(&format!(
        "UPDATE sandboxes SET record = jsonb_set(record::jsonb, '{{memory}}', {other}) WHERE name = 'x'"
    ));
    let said = text(&host.run(&["resume", "x"]).stderr);
    assert!(said.contains("from its disk alone") && said.contains("format version"), "{said}");
    assert_ne!(host.life_of("x"), life);
    assert_eq!(host.sh("x", "cat f"), "kept");
}
