//! Disks on a real S3 server, natively: faults, encryption, restores, takeovers and moves.

use std::process::Command;

use serde_json::Value;
use slipway_rig::{Fault, Proxy, TestBucket};

use crate::assert_contains;
use crate::bucket::{exported_key, host_on, storage_on};
use crate::disks::{BLOCK, MIB, Served};
use crate::harness::{Host, eventually, files_under, noise, text};

fn names(host: &Host) -> Vec<String> {
    let disks = host.json(&["disk", "ls"]);
    disks.as_array().unwrap().iter().map(|disk| disk["name"].as_str().unwrap().into()).collect()
}

/// An empty home that reaches the bucket by a proxy of its own, so that faults stay with the old one.
fn successor(bucket: &TestBucket) -> (Proxy, Host) {
    let proxy = Proxy::start(bucket.server.address);
    let host = host_on(bucket, "", &[("AWS_ENDPOINT_URL", &proxy.url()), ("SLIPWAY_HYPERVISOR", "none")]);
    (proxy, host)
}

fn restore(host: &Host, key: &str) -> Value {
    host.json(&["store", "restore", "--key", key])
}

#[test]
fn reads_and_saves_outlast_every_kind_of_fault() {
    let bucket = TestBucket::new();
    let host = storage_on(&bucket, "");
    let mut bytes = noise("faults", 2 * MIB);
    host.import_disk("d", &bytes);
    use Fault::*;
    for fault in [NotFound, SlowDown, Reset, Truncated, Empty, Altered] {
        host.ok(&["store", "evict"]);
        // More in a row than one request is retried.
        let mut left = 7_u32;
        bucket.proxy.inject(move |request| {
            left = left.checked_sub(request.target.contains("/packs/").into())?;
            request.target.contains("/packs/").then_some(fault)
        });
        let served = Served::start(&host, "d");
        assert!(served.client().read(0, bytes.len()).unwrap() == bytes, "{fault:?}");
        assert!(bucket.proxy.take().iter().any(|seen| seen.fault == Some(fault)));
        served.stop();
    }
    for (at, fault) in [SlowDown, Reset, ReplyLost].into_iter().enumerate() {
        let mut served = Served::start(&host, "d");
        bytes[at * BLOCK..][..BLOCK].fill(at as u8 + 1);
        served.client().write(at * BLOCK, &bytes[at * BLOCK..][..BLOCK]).unwrap();
        bucket.proxy.inject(move |request| (request.method == "PUT").then_some(fault));
        assert!(!served.interrupt().success(), "a save was reported despite {fault:?}");
        bucket.proxy.mend();
        host.ok(&["disk", "stop", "d"]);
    }
    host.ok(&["store", "gc"]);
    host.ok(&["store", "evict"]);
    assert!(host.disk_bytes("d") == bytes);
    host.ok(&["store", "check"]);
}

#[test]
fn a_disk_larger_than_the_cache_works_and_unsaved_writes_stay() {
    let bucket = TestBucket::new();
    let host = storage_on(&bucket, "cache_size = '4M'");
    let mut bytes = noise("large", 24 * MIB);
    host.import_disk("d", &bytes);
    let served = Served::start(&host, "d");
    let mut client = served.client();
    bucket.proxy.inject(|request| (request.method == "PUT").then_some(Fault::SlowDown));
    bytes[MIB..7 * MIB].copy_from_slice(&noise("written", 6 * MIB));
    client.write(MIB, &bytes[MIB..7 * MIB]).unwrap();
    host.ok(&["store", "evict"]);
    for offset in (0..bytes.len()).step_by(MIB) {
        assert!(client.read(offset, MIB).unwrap() == bytes[offset..][..MIB]);
    }
    bucket.proxy.mend();
    served.stop();
    assert!(host.disk_bytes("d") == bytes);
}

#[test]
fn writes_snapshots_forks_and_stops_download_no_data() {
    let bucket = TestBucket::new();
    let host = storage_on(&bucket, "");
    let mut bytes = noise("cold", 8 * MIB);
    host.import_disk("d", &bytes);
    host.ok(&["store", "evict"]);
    // A pack's index and a frame of the tree are smaller than this.
    bucket.proxy.inject(|request| {
        let (first, last) = request.range.as_deref()?.strip_prefix("bytes=")?.split_once('-')?;
        (last.parse::<usize>().ok()? - first.parse::<usize>().ok()? > MIB / 4).then_some(Fault::Held)
    });
    let served = Served::start(&host, "d");
    bytes[..BLOCK].fill(7);
    served.client().write(0, &bytes[..BLOCK]).unwrap();
    host.ok(&["disk", "snapshot", "d"]);
    host.ok(&["disk", "fork", "d", "copy"]);
    assert!(host.json(&["disk", "ls"])[0]["hydrationPercent"].as_u64().unwrap() < 50);
    served.stop();

    bucket.proxy.mend();
    let served = Served::start(&host, "copy");
    eventually("it is hydrated", || host.json(&["disk", "ls"])[1]["hydrationPercent"] == 100);
    bucket.proxy.inject(|request| request.target.contains("/packs/").then_some(Fault::Reset));
    assert!(served.client().read(0, bytes.len()).unwrap() == bytes);
    bucket.proxy.mend();
}

#[test]
fn a_bucket_shows_neither_contents_nor_names() {
    let bucket = TestBucket::new();
    let host = storage_on(&bucket, "");
    // Noise is stored uncompressed, so without encryption it would be there as it is.
    let bytes = noise("secret", MIB);
    host.import_disk("payroll", &bytes);
    let key = host.ok(&["store", "key", "export"]);
    host.ok(&["daemon", "stop"]);
    let hash = blake3::hash(&bytes[..BLOCK]);
    let secrets = [&bytes[100..132], b"payroll", b"operator", key.as_bytes(), hash.as_bytes()];
    let objects = bucket.list("");
    assert!(
        ["keys/", "packs/", "records/disks/"]
            .iter()
            .all(|folder| objects.iter().any(|(name, _)| name.starts_with(folder)))
    );
    for (name, _) in objects {
        let all = [name.as_bytes(), &bucket.get(&name)].concat();
        assert!(
            !secrets.iter().any(|secret| all.windows(secret.len()).any(|found| found == *secret)),
            "{name}"
        );
    }
}

#[test]
fn a_restore_has_all_that_was_acknowledged_and_takes_the_bucket_over() {
    let bucket = TestBucket::new();
    let old = storage_on(&bucket, "");
    let (first, other) = (noise("first", MIB), noise("other", MIB));
    old.import_disk("kept", &first);
    let snapshot = old.ok(&["disk", "snapshot", "kept"]);
    let served = Served::start(&old, "kept");
    served.client().write(0, &other).unwrap();
    served.stop();
    old.import_disk("gone", &noise("gone", MIB));
    old.ok(&["disk", "fork", &snapshot, "fork"]);
    let key = exported_key(&old);
    let mut stale = Served::start(&old, "fork");
    old.ok(&["disk", "rm", "gone"]);
    bucket.proxy.inject(|_| Some(Fault::Reset));

    let (_proxy, new) = successor(&bucket);
    std::fs::write(new.folder.join("wrong"), "ab".repeat(32)).unwrap();
    assert_contains!(
        new.fails(1, &["store", "restore", "--key", "wrong"]),
        "is not the one that this bucket"
    );
    assert_contains!(new.fails(1, &["store", "restore", "--key", "absent"]), "absent");
    assert_eq!(bucket.list("owner").len(), 1);
    assert_eq!(restore(&new, &key)["recovered"]["disks"], 2);
    assert_eq!(names(&new), ["kept", "fork"]);

    bucket.proxy.mend();
    let objects = bucket.list("packs");
    stale.client().write(0, &noise("stale", BLOCK)).unwrap();
    assert!(!stale.interrupt().success());
    assert_contains!(stale.notices(), "has taken it over");
    assert_contains!(old.fails(1, &["disk", "rm", "kept"]), "has taken it over");
    assert_contains!(old.fails(1, &["store", "gc"]), "has taken it over");
    old.kill_daemon();
    assert_contains!(old.fails(1, &["ls"]), "has taken it over");
    assert_eq!(bucket.list("packs"), objects);

    assert!(new.json(&["store", "gc"])["freedBytes"].as_u64().unwrap() >= MIB as u64);
    new.ok(&["store", "evict"]);
    assert!(
        new.disk_bytes("kept") == other
            && new.disk_bytes("fork") == first
            && new.disk_bytes(&snapshot) == first
    );
    assert_contains!(new.fails(1, &["store", "restore"]), "daemon is running");
    new.ok(&["daemon", "stop"]);
    assert_contains!(new.fails(1, &["store", "restore"]), "--replace");
}

#[test]
fn records_catch_up_after_an_outage_and_a_crash() {
    let bucket = TestBucket::new();
    let old = storage_on(&bucket, "");
    old.import_disk("gone", &noise("gone", BLOCK));
    let key = exported_key(&old);
    bucket.proxy.inject(|_| Some(Fault::SlowDown));
    assert_contains!(old.fails(1, &["disk", "rm", "gone"]), "would not know it yet");
    assert_contains!(old.fails(1, &["disk", "create", "made", "1M"]), "would not know it yet");
    let before = bucket.list("records/disks");
    old.kill_daemon();
    assert_eq!(names(&old), ["made"]);
    bucket.proxy.mend();
    eventually("the records change", || {
        let now = bucket.list("records/disks");
        now.len() == 1 && now[0].0 != before[0].0
    });

    let (_proxy, new) = successor(&bucket);
    restore(&new, &key);
    assert_eq!(names(&new), ["made"]);
}

#[test]
fn an_unrelated_home_and_an_old_database_are_refused() {
    let bucket = TestBucket::new();
    let host = storage_on(&bucket, "");
    let bytes = noise("old", MIB);
    host.import_disk("source", &bytes);
    host.ok(&["daemon", "stop"]);
    let (database, backup) = (host.home.join("slipway.db"), host.folder.join("backup.db"));
    std::fs::copy(&database, &backup).unwrap();
    // A fork adds no pack, so only the records show that the backup is behind.
    host.ok(&["disk", "fork", "source", "fork"]);
    host.ok(&["daemon", "stop"]);
    let (key, objects) = (exported_key(&host), bucket.list(""));

    let unrelated = host_on(&bucket, "", &[("SLIPWAY_HYPERVISOR", "none"), ("SLIPWAY_KEY_FILE", &key)]);
    assert_contains!(unrelated.fails(1, &["store", "gc"]), "another home made it");
    std::fs::copy(&backup, &database).unwrap();
    assert_contains!(host.fails(1, &["store", "gc"]), "older than the bucket");

    // With the bucket down it cannot know at once, and finds out before it changes anything.
    bucket.proxy.inject(|_| Some(Fault::SlowDown));
    host.fails(1, &["disk", "rm", "source"]);
    bucket.proxy.mend();
    assert_contains!(host.fails(1, &["store", "gc"]), "older than the bucket");
    host.ok(&["daemon", "stop"]);
    assert_eq!(bucket.list(""), objects);

    host.ok(&["store", "restore", "--replace"]);
    host.ok(&["store", "gc"]);
    assert!(host.disk_bytes("fork") == bytes);
}

#[test]
fn a_restore_names_what_it_cannot_recover_and_collects_none_of_it() {
    let bucket = TestBucket::new();
    let old = storage_on(&bucket, "");
    let import = |name: &str| {
        let before = bucket.list("packs");
        old.import_disk(name, &noise(name, MIB));
        let id =
            old.json(&["disk", "ls"]).as_array().unwrap().last().unwrap()["id"].as_str().unwrap().to_owned();
        (id, bucket.list("packs").into_iter().find(|pack| !before.contains(pack)).unwrap().0)
    };
    let [_, (garbled, _), (hollow, pack)] = ["whole", "garbled", "hollow"].map(import);
    let key = exported_key(&old);
    old.ok(&["daemon", "stop"]);
    let name = format!("records/disks/{garbled}");
    let record = bucket.get(&name);
    bucket.put(&name, record[..record.len() - 1].into());
    bucket.delete(&pack);

    let (_proxy, new) = successor(&bucket);
    let output = new.run(&["store", "restore", "--key", &key]);
    let report = text(&output.stdout);
    assert_eq!(output.status.code(), Some(1));
    assert_contains!(report, format!("NOT RECOVERED  disks/{garbled}"));
    assert_contains!(report, format!("part of the disk of disks/{hollow}"));
    assert!(new.disk_bytes("whole") == noise("whole", MIB));
    new.ok(&["disk", "rm", "hollow"]);
    assert_contains!(new.fails(1, &["store", "gc"]), garbled);

    new.ok(&["daemon", "stop"]);
    bucket.put(&name, record);
    new.ok(&["store", "restore", "--replace"]);
    assert!(new.disk_bytes("garbled") == noise("garbled", MIB));

    new.ok(&["daemon", "stop"]);
    bucket.put(&name, b"nonsense".into());
    new.fails(1, &["store", "restore", "--replace", "--forget-lost"]);
    assert!(new.json(&["store", "gc"])["freedBytes"].as_u64().unwrap() >= MIB as u64);
}

#[test]
fn a_restore_names_an_older_snapshot_that_lacks_a_pack() {
    let host = Host::storage("");
    host.import_disk("d", &noise("old", MIB));
    let (older, packs) = (host.ok(&["disk", "snapshot", "d"]), files_under(&host.home.join("bucket/packs")));
    let served = Served::start(&host, "d");
    served.client().write(0, &noise("new", MIB)).unwrap();
    served.stop();
    host.ok(&["daemon", "stop"]);
    std::fs::remove_file(host.home.join("bucket/packs").join(&packs[0])).unwrap();

    let output = host.run(&["store", "restore", "--replace", "--json"]);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), report["lost"].as_array().unwrap().len()), (Some(1), 1), "{report}");
    assert_contains!(report["lost"][0]["what"].as_str().unwrap(), format!("part of snapshot {older}"));
    assert!(host.disk_bytes("d") == noise("new", MIB));
}

#[test]
fn one_command_moves_a_folder_store_to_s3() {
    let bucket = TestBucket::new();
    let mut host = host_on(&bucket, "", &[("SLIPWAY_HYPERVISOR", "none"), ("SLIPWAY_BUCKET", "")]);
    let bytes = noise("moved", 2 * MIB);
    host.import_disk("d", &bytes);
    bucket.proxy.inject(|request| request.target.contains("/records/").then_some(Fault::SlowDown));
    host.fails(1, &["store", "move", &bucket.url()]);
    assert!(host.disk_bytes("d") == bytes);
    bucket.proxy.mend();
    host.ok(&["store", "move", &bucket.url()]);
    assert_contains!(host.fails(1, &["ls"]), format!("moved to {}", bucket.url()));

    host.env.push(("SLIPWAY_BUCKET".into(), bucket.url()));
    assert!(Command::new("rm").arg("-r").arg(host.home.join("bucket")).status().unwrap().success());
    host.ok(&["store", "evict"]);
    assert!(host.disk_bytes("d") == bytes);
    let key = exported_key(&host);
    host.ok(&["daemon", "stop"]);

    let (_proxy, new) = successor(&bucket);
    restore(&new, &key);
    assert!(new.disk_bytes("d") == bytes);
}

#[test]
fn a_folder_bucket_outlives_its_database_too() {
    let host = Host::storage("");
    let bytes = noise("folder", MIB);
    host.import_disk("d", &bytes);
    host.ok(&["daemon", "stop"]);
    std::fs::remove_file(host.home.join("slipway.db")).unwrap();
    assert_contains!(host.fails(1, &["ls"]), "restore");
    host.ok(&["store", "restore"]);
    assert!(host.disk_bytes("d") == bytes);
}
