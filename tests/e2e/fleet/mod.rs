//! Many hosts on PostgreSQL and S3. What is here needs no guest.

mod guests;
mod site;

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;
use slipway_rig::{Receiver, TestBucket};

use self::site::Site;
use crate::assert_contains;
use crate::disks::{BLOCK, MIB, Served};
use crate::harness::{Host, eventually, files_under, noise, text};

const NATIVE: (&str, &str) = ("SLIPWAY_HYPERVISOR", "none");
const SHORT_LEASE: &str = "save_every = '1h'\n[fleet]\nlease = '6s'";

#[test]
fn a_host_that_would_not_work_with_the_others_is_refused() {
    let (site, other_bucket) = (Site::new(), TestBucket::new());
    let first = site.storage("");
    let other_key = first.folder.join("other-key");
    std::fs::write(&other_key, "ab".repeat(32)).unwrap();
    for (setting, refusal) in [
        (("SLIPWAY_BUCKET", ""), "a bucket of its own"),
        (("SLIPWAY_BUCKET", other_bucket.url().as_str()), "set SLIPWAY_BUCKET to that"),
        (("SLIPWAY_KEY_FILE", ""), "it has no master key"),
        (("SLIPWAY_KEY_FILE", other_key.to_str().unwrap()), "another master key"),
    ] {
        let home = site.home("", &[NATIVE, setting]);
        assert_contains!(home.fails(1, &["ls"]), refusal);
        assert!(!home.home.join("key").exists());
    }
    let copy = site.home("[fleet]\nlisten = '127.0.0.2:0'", &[NATIVE]);
    std::fs::copy(first.home.join("host-id"), copy.home.join("host-id")).unwrap();
    assert_contains!(copy.fails(1, &["ls"]), "may be a copy");

    first.ok(&["daemon", "stop"]);
    let elsewhere = site.home("", &[NATIVE, ("SLIPWAY_BUCKET", &other_bucket.url())]);
    assert_contains!(elsewhere.fails(1, &["ls"]), "is not their bucket");
    site.database.sql("UPDATE hosts SET hypervisor = 'kvm'");
    let emulated = site.home("", &[("SLIPWAY_HYPERVISOR", "emulated")]);
    assert_contains!(emulated.fails(1, &["ls"]), "its hypervisor is emulated");
    assert!(other_bucket.list("").is_empty());
    assert_eq!(site.database.sql("SELECT id FROM hosts"), first.id);
}

#[test]
fn hosts_are_listed_and_one_that_has_gone_can_be_removed() {
    let alone = Host::storage("");
    let only = &alone.json(&["hosts"])[0];
    assert_eq!((&only["state"], &only["current"]), (&json!("up"), &json!(true)));
    assert_contains!(alone.fails(1, &["hosts", "drain", only["id"].as_str().unwrap()]), "the only one");

    let site = Site::new();
    let (a, b) = (site.storage(""), site.storage(""));
    assert_contains!(a.ok(&["hosts"]), b.id);
    assert_contains!(a.fails(1, &["hosts", "drain", "nobody"]), "there is no host");
    assert_contains!(a.fails(1, &["hosts", "rm", &b.id, "--yes"]), "is up");
    let (status, refusal) = a.call("POST", "/sandboxes", json!({}));
    assert_eq!((status, &refusal["code"]), (503, &json!("out_of_capacity")));

    a.ok(&["hosts", "drain", &b.id]);
    b.ok(&["daemon", "stop"]);
    a.until_sees(&b, "stopped");
    assert_eq!((&b.sees(&b)["state"], &b.sees(&b)["draining"]), (&json!("up"), &json!(true)));
    a.ok(&["hosts", "undrain", &b.id]);
    assert_eq!(b.sees(&b)["draining"], false);
    b.ok(&["daemon", "stop"]);
    a.ok(&["hosts", "rm", &b.id, "--yes"]);
    assert!(a.sees(&b).is_null());
}

#[test]
fn a_key_that_is_revoked_on_one_host_loses_its_stream_on_another() {
    let site = Site::new();
    let (a, b) = (site.storage(""), site.storage(""));
    a.ok(&["disk", "create", "d", "1M"]);
    let token = a.ok(&["token", "create"]);
    let key = site.database.sql("SELECT id FROM tokens WHERE name <> 'local'");
    let mut session = b.api("POST", "/disks/d/session").build_split();
    let request = session.1.as_mut().unwrap();
    request.headers_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    *request.timeout_mut() = Some(std::time::Duration::from_secs(120));
    let mut stream = session.0.execute(session.1.unwrap()).unwrap().error_for_status().unwrap();
    assert_eq!(a.sees(&b)["disks"], 1);

    a.ok(&["token", "revoke", &key]);
    eventually("the session has ended", || a.sees(&b)["disks"] == 0);
    assert!(stream.read_to_end(&mut Vec::new()).is_err());
}

#[test]
fn a_disk_has_one_writer_and_a_host_that_was_cut_off_keeps_its_last_writes() {
    let site = Site::new();
    let (a, b) = (site.storage(SHORT_LEASE), site.storage(SHORT_LEASE));
    let [first, saved, unsaved, later] = ["first", "saved", "unsaved", "later"].map(|seed| noise(seed, MIB));
    a.import_disk("d", &[&first[..], &first].concat());
    let served = Served::start(&a, "d");
    let mut client = served.client();
    client.write(0, &saved).unwrap();
    // Under load, so short a lease may lapse for a moment.
    eventually("the other host has it saved", || b.run(&["disk", "snapshot", "d"]).status.success());
    client.write(MIB, &unsaved).unwrap();
    client.flush().unwrap();

    a.cable.cut();
    b.until_sees(&a, "lost");
    assert_contains!(b.fails(1, &["hosts", "drain", &a.id]), "has its last writes");
    assert_contains!(b.fails(1, &["disk", "rm", "d"]), "which is not up");
    b.ok(&["disk", "stop", "d"]);
    let heir = Served::start(&b, "d");
    heir.client().write(0, &later).unwrap();
    heir.stop();
    // Only the overlay on the lost host still needs what was saved there.
    site.database.sql("DELETE FROM snapshots");
    b.ok(&["store", "gc"]);

    a.cable.mend();
    eventually("its writes are kept", || site.database.sql("SELECT COUNT(*) FROM strays") == "0");
    let kept = site.database.sql("SELECT id FROM snapshots WHERE reason = 'stranded'");
    b.ok(&["store", "evict"]);
    assert!(b.disk_bytes(&kept) == [saved, unsaved].concat());
    assert!(a.disk_bytes("d") == [later, first].concat());
    assert_eq!(files_under(&a.home.join("store/overlays")), [""; 0]);
    assert!(client.write(0, &[0; BLOCK]).is_err());
}

#[test]
fn collection_is_safe_beside_saves_on_every_host() {
    let site = Site::new();
    let settings = "collect_after = '1s'\n[keep]\nall = '1s'\nhourly = '1s'\ndaily = '1s'";
    let hosts = [(); 3].map(|()| site.storage(settings));
    let (contents, saving) =
        (|round: usize| noise(&format!("shared {}", round % 3), MIB / 4), AtomicBool::new(true));
    // Each writes what another has just dropped, so that saves reuse blocks which are about to be collected.
    let save = |at: usize| {
        let (host, name) = (&hosts[at], format!("d{at}"));
        host.ok(&["disk", "create", &name, "256K"]);
        for round in at..at + 8 {
            let served = Served::start(host, &name);
            served.client().write(0, &contents(round)).unwrap();
            served.stop();
            site.database.sql(&format!(
                "DELETE FROM snapshots USING disks WHERE sandbox = disks.id AND name = '{name}'"
            ));
            let next = &hosts[(at + 1) % 3];
            next.ok(&["store", "evict"]);
            assert!(next.disk_bytes(&name) == contents(round), "round {round}");
        }
    };
    let collections = std::thread::scope(|scope| {
        let collect = |turn: &usize| {
            saving.load(Ordering::SeqCst) && hosts[turn % 3].json(&["store", "gc"]).is_object()
        };
        let collector = scope.spawn(move || (0..).take_while(collect).count());
        let savers = [0, 1, 2].map(|at| scope.spawn(move || save(at))).map(|saver| saver.join());
        saving.store(false, Ordering::SeqCst);
        assert!(savers.iter().all(Result::is_ok));
        collector.join().unwrap()
    });
    assert!(collections > 1);
    assert_contains!(hosts[2].ok(&["store", "check"]), "all is sound");

    // The host that removes them is not the one that collects, and the third only has them cached.
    (0..3).for_each(|at| drop(hosts[2].disk_bytes(&format!("d{at}"))));
    (0..3).for_each(|at| drop(hosts[1].ok(&["disk", "rm", &format!("d{at}")])));
    eventually("the bucket has no packs", || site.bucket.list("packs").is_empty());
    for host in &hosts {
        eventually("its cache is empty", || host.json(&["store", "stats"])["cachedBytes"] == 0);
    }
}

#[test]
fn another_host_takes_over_what_a_dead_steward_did() {
    let site = Site::new();
    let settings = "collect_after = '1s'\n[keep]\nall = '1s'\nhourly = '1s'\ndaily = '1s'";
    let (a, b) = (
        site.storage(&format!("collect_after = '1h'\n{SHORT_LEASE}")),
        site.storage(&format!("{settings}\n[fleet]\nlease = '6s'")),
    );
    a.import_disk("erased", &noise("erased", MIB));
    a.ok(&["disk", "rm", "erased"]);
    a.ok(&["disk", "create", "d", "1M"]);
    (0..2).for_each(|_| drop(a.ok(&["disk", "snapshot", "d"])));
    a.kill_daemon();

    b.until_sees(&a, "lost");
    eventually("the packs are collected", || site.bucket.list("packs").is_empty());
    eventually("the history is thinned", || site.database.sql("SELECT COUNT(*) FROM snapshots") == "1");
    assert_eq!(text(&b.run(&["disk", "snapshot", "d"]).stderr), "");
}

#[test]
fn what_a_dead_host_had_yet_to_deliver_is_sent_by_another() {
    let (site, receiver) = (Site::new(), Receiver::start(200));
    let settings = format!("{SHORT_LEASE}\n[network]\nopen = ['127.0.0.1:{}']", receiver.port);
    let (a, _heir) = (site.storage(&settings), site.storage(&settings));
    a.ok(&["webhook", "create", &format!("http://127.0.0.1:{}/", receiver.port)]);
    // Nothing wakes a host for this row, so it is still there at the kill.
    site.database.sql(
        "INSERT INTO deliveries (id, webhook, event, body, attempts, due_at) \
         SELECT 'queued', id, 'sandbox.error', '{}', 0, 0 FROM webhooks",
    );
    a.kill_daemon();
    assert_eq!(receiver.wait_for("sandbox.error", 200).headers["x-ascii-delivery"], "queued");
}

#[test]
fn a_database_that_goes_back_in_time_under_a_daemon_writes_no_record() {
    let site = Site::new();
    let host = site.storage("");
    for name in ["a", "b", "c"] {
        host.ok(&["disk", "create", name, "1M"]);
    }
    site.database.sql("UPDATE recovery SET serial = 1");
    assert_contains!(host.fails(1, &["disk", "rm", "a"]), "older than the bucket");
    assert_eq!(site.bucket.list("records/disks").len(), 3);
}
