//! One host on PostgreSQL: moving there, restoring there, and losing it for a moment.

use slipway_rig::{TestBucket, TestDatabase};

use crate::assert_contains;
use crate::bucket::{exported_key, host_on, storage_on};
use crate::disks::MIB;
use crate::harness::{Host, eventually, noise};

fn point_at(host: &mut Host, url: &str) {
    host.env.retain(|(name, _)| name != "SLIPWAY_DATABASE");
    host.env.push(("SLIPWAY_DATABASE".into(), url.into()));
}

fn storage_with(database: &TestDatabase, bucket: &TestBucket) -> Host {
    host_on(bucket, "", &[("SLIPWAY_HYPERVISOR", "none"), ("SLIPWAY_DATABASE", &database.url())])
}

#[test]
fn a_database_that_cannot_be_used_is_named_without_its_password() {
    let (database, mut host) = (TestDatabase::new(), Host::storage(""));
    point_at(&mut host, "mysql://me:hunter2@127.0.0.1/x");
    assert_contains!(host.fails(1, &["ls"]), "like postgres://");
    point_at(&mut host, &format!("postgres://slipway:hunter2@{}/postgres", database.address()));
    let refusal = host.fails(1, &["ls"]);
    assert_contains!(refusal, "password authentication failed");
    assert!(!refusal.contains("hunter2") && !host.log().contains("hunter2"));
}

#[test]
fn a_home_moves_from_sqlite_with_all_that_it_has() {
    let (database, taken, bucket) = (TestDatabase::new(), TestDatabase::new(), TestBucket::new());
    let mut host = Host::storage("");
    let bytes = noise("moved", MIB);
    host.import_disk("d", &bytes);
    host.ok(&["disk", "snapshot", "d"]);
    host.ok(&["account", "create", "ada"]);
    host.ok(&["org", "create", "Ünïcode's team"]);
    let listings = |host: &Host| ["disk", "account", "org"].map(|noun| host.ok(&[noun, "ls", "--json"]));
    let before = listings(&host);

    let other = storage_with(&taken, &bucket);
    other.ok(&["ls"]);
    point_at(&mut host, &taken.url());
    assert_contains!(host.fails(1, &["store", "move-database"]), "is in use by host_");
    other.ok(&["daemon", "stop"]);
    eventually("its connections are gone", || {
        host.fails(1, &["store", "move-database"]).contains("holds a store already")
    });
    // Neither refusal stopped the daemon.
    host.ok(&["daemon", "status"]);

    point_at(&mut host, &database.url());
    host.ok(&["store", "move-database"]);
    assert_eq!(listings(&host), before);
    host.ok(&["store", "gc"]);
    host.ok(&["store", "evict"]);
    assert!(host.disk_bytes("d") == bytes);
    host.ok(&["disk", "fork", "d", "copy"]);
    assert_eq!(database.sql("SELECT name FROM disks ORDER BY name"), "copy\nd");

    host.ok(&["daemon", "stop"]);
    point_at(&mut host, "");
    assert_contains!(host.fails(1, &["ls"]), "this home keeps its state in postgres://slipway@127.0.0.1");
    assert!(!host.home.join("slipway.db").exists());
}

#[test]
fn a_restore_fills_an_empty_database_and_sets_a_full_one_aside() {
    let (database, bucket) = (TestDatabase::new(), TestBucket::new());
    let old = storage_on(&bucket, "");
    let bytes = noise("restored", MIB);
    old.import_disk("d", &bytes);
    old.ok(&["disk", "snapshot", "d"]);
    let key = exported_key(&old);
    old.ok(&["daemon", "stop"]);

    let first = storage_with(&database, &bucket);
    assert_eq!(first.json(&["store", "restore", "--key", &key])["recovered"]["disks"], 1);
    first.ok(&["disk", "fork", "d", "copy"]);
    first.ok(&["disk", "rm", "d"]);
    first.ok(&["store", "gc"]);

    let second = storage_with(&database, &bucket);
    assert_contains!(second.fails(1, &["store", "restore", "--key", &key, "--replace"]), "is in use by");
    first.ok(&["daemon", "stop"]);
    eventually("its connections are gone", || {
        second.fails(1, &["store", "restore", "--key", &key]).contains("pass --replace")
    });
    let restored = second.json(&["store", "restore", "--key", &key, "--replace"]);
    let aside = restored["setAsideSchema"].as_str().unwrap();
    assert_eq!(database.sql(&format!("SELECT name FROM \"{aside}\".disks")), "copy");
    assert_eq!(database.sql("SELECT name FROM disks"), "copy");
    assert!(second.disk_bytes("copy") == bytes);
}

#[test]
fn a_daemon_outlasts_the_loss_of_its_connections() {
    let database = TestDatabase::new();
    let host = Host::with_env("", &[("SLIPWAY_HYPERVISOR", "none"), ("SLIPWAY_DATABASE", &database.url())]);
    host.import_disk("d", &noise("kept", MIB));
    let pid = host.json(&["daemon", "status"])["pid"].clone();
    database.sql(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity \
         WHERE datname = current_database() AND application_name LIKE 'slipway %'",
    );
    host.ok(&["disk", "fork", "d", "copy"]);
    assert_eq!(host.json(&["daemon", "status"])["pid"], pid);
}
