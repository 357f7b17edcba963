//! Collection, damage and a full host disk, natively.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Stdio};

use serde_json::json;
use slipway_rig::{Fault, TestBucket};

use crate::assert_contains;
use crate::bucket::storage_on;
use crate::disks::{BLOCK, MIB, Served};
use crate::harness::{BINARY, Host, eventually, files_under, noise, text};

const MARK: &str = "only the doomed disk had this";

/// Noise is not compressed and a folder bucket is not encrypted, so a search of the home finds these blocks.
fn marked(seed: &str, len: usize) -> Vec<u8> {
    let mut bytes = noise(seed, len);
    bytes.chunks_mut(BLOCK).for_each(|block| block[..MARK.len()].copy_from_slice(MARK.as_bytes()));
    bytes
}

fn files_with_mark(host: &Host) -> String {
    let mut grep = host.program("grep", &["--recursive", "--files-with-matches", "--fixed-strings", MARK]);
    text(&grep.current_dir(&host.home).env("LC_ALL", "C").output().unwrap().stdout)
}

#[test]
fn after_a_delete_and_a_collection_no_block_of_that_disk_is_anywhere() {
    let host = Host::storage("disk_reserve = 0");
    let (common, imported) = (noise("common", 2 * MIB), marked("imported", BLOCK));
    // One pack has blocks of both disks, and just one that is private.
    host.import_disk("doomed", &[&common[..MIB], &imported, &common[MIB..]].concat());
    host.import_disk("kept", &common);
    let kept = Served::start(&host, "kept");
    assert!(kept.client().read(0, 2 * MIB).unwrap() == common);
    let mut doomed = Served::start(&host, "doomed");
    let mut client = doomed.client();
    client.read(0, 2 * MIB).unwrap();
    client.write(0, &marked("replaced", MIB)).unwrap();
    host.ok(&["disk", "snapshot", "doomed"]);
    client.write(0, &marked("unsaved", MIB)).unwrap();
    for place in ["bucket/packs/", "store/cache/", "store/overlays/"] {
        assert_contains!(files_with_mark(&host), place);
    }

    assert!(doomed.interrupt().success());
    host.ok(&["disk", "rm", "doomed"]);
    let collected = host.json(&["store", "gc"]);
    assert_eq!([&collected["thinnedPacks"], &collected["skippedPacks"]], [1, 0], "{collected}");
    assert!(kept.client().read(0, 2 * MIB).unwrap() == common);
    assert_eq!(files_with_mark(&host), "");
    eventually("no erased file is open", || host.holders("store/* (deleted)").is_empty());
    assert!(host.stat("storedBytes") < 2 * MIB + MIB / 8);
    host.ok(&["store", "check"]);
}

#[test]
fn collection_and_compaction_run_by_themselves_beside_a_served_disk() {
    let host = Host::storage(
        "collect_after = '0s'\nsave_every = '1s'\nkeep = { all = '1s', hourly = '1s', daily = '1s' }",
    );
    host.import_disk("doomed", &noise("doomed", 8 * MIB));
    host.ok(&["disk", "create", "busy", "1M"]);
    let (served, image) = (Served::start(&host, "busy"), noise("busy", MIB));
    let mut client = served.client();
    for (number, part) in image.chunks(MIB / 32).enumerate() {
        client.write(number * part.len(), part).unwrap();
        host.ok(&["disk", "snapshot", "busy"]);
        if number == 8 {
            host.ok(&["disk", "rm", "doomed"]);
        }
    }
    eventually("old snapshots and the deleted disk are collected", || host.stat("storedBytes") < 2 * MIB);
    // Each of the saves made a pack. The next routine one folds them.
    client.write(0, b"changed").unwrap();
    eventually("the scraps are folded and collected", || host.stat("packs") <= 17);
    host.ok(&["store", "evict"]);
    assert!(served.client().read(7, MIB - 7).unwrap() == image[7..]);
}

#[test]
fn a_collection_that_is_held_spares_what_a_snapshot_reuses_meanwhile() {
    // First when it has read the roots and not yet chosen its packs, then when it has and is about to delete.
    for condemned in [false, true] {
        let (bucket, data) = (TestBucket::new(), noise("x", 2 * MIB));
        let host = storage_on(&bucket, "");
        host.import_disk("a", &data);
        host.ok(&["disk", "create", "b", "2M"]);
        let served = Served::start(&host, "b");
        host.ok(&["disk", "rm", "a"]);

        let (mut listed, mut held) = (false, false);
        bucket.proxy.inject(move |request| {
            listed |= request.target.contains("prefix=") && request.target.contains("packs");
            let now = listed
                && if condemned { request.method == "DELETE" } else { request.target.contains("owner") };
            (now && !std::mem::replace(&mut held, true)).then_some(Fault::Held)
        });
        let collector = host.command(&["store", "gc", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
        eventually("it is held", || bucket.proxy.seen().iter().any(|exchange| exchange.fault.is_some()));
        served.client().write(0, &data).unwrap();
        let saved = host.json(&["disk", "snapshot", "b"])["storedBytes"].as_u64().unwrap();
        assert_eq!(saved > MIB as u64, condemned, "only a pack that is not condemned may be reused");
        served.stop();
        bucket.proxy.mend();
        let collected = collector.wait_with_output().unwrap();
        assert_contains!(
            text(&collected.stdout),
            if condemned { "\"deletedPacks\": 1" } else { "\"skippedPacks\": 1" }
        );

        host.ok(&["store", "gc"]);
        host.ok(&["store", "evict"]);
        assert!(host.disk_bytes("b") == data);
        host.ok(&["store", "check"]);
    }
}

fn packs(host: &Host) -> Vec<PathBuf> {
    let folder = host.home.join("bucket/packs");
    files_under(&folder).iter().map(|file| folder.join(file)).collect()
}

#[test]
fn damage_is_never_served_and_a_check_names_what_it_touches() {
    let host = Host::storage("");
    let (image, extra) = (noise("image", MIB), noise("extra", MIB));
    host.import_disk("disk", &[&image[..], &[0; MIB]].concat());
    let sound = host.ok(&["disk", "snapshot", "disk"]);
    let served = Served::start(&host, "disk");
    served.client().write(MIB, &extra).unwrap();
    let before = packs(&host);
    let touched = host.ok(&["disk", "snapshot", "disk"]);
    served.stop();
    assert_contains!(host.ok(&["store", "check"]), "all is sound");
    let pack = packs(&host)
        .into_iter()
        .filter(|pack| !before.contains(pack))
        .max_by_key(|pack| pack.metadata().unwrap().len())
        .unwrap();
    let original = std::fs::read(&pack).unwrap();
    let mut altered = original.clone();
    altered[original.len() / 2] ^= 1;

    for damaged in [None, Some(&[][..]), Some(&altered)] {
        damaged.map_or_else(|| std::fs::remove_file(&pack), |bytes| std::fs::write(&pack, bytes)).unwrap();
        host.ok(&["store", "evict"]);
        let check = host.run(&["store", "check"]);
        let report = text(&check.stdout);
        assert_eq!(check.status.code(), Some(1), "{report}");
        for named in [pack.file_name().unwrap().to_str().unwrap(), &touched, "disk disk (dk_"] {
            assert_contains!(report, named);
        }
        assert!(!report.contains(&sound) && host.disk_bytes(&sound)[..MIB] == image, "{report}");
    }
    let served = Served::start(&host, "disk");
    std::thread::scope(|scope| {
        scope.spawn(|| assert_contains!(host.fails(1, &["disk", "export", &touched, "out.raw"]), "damaged"));
        assert_eq!(served.client().read(MIB, MIB).unwrap_err().raw_os_error(), Some(5));
    });
    assert!(!host.folder.join("out.raw").exists());
    assert!(served.client().read(0, MIB).unwrap() == image);

    std::fs::write(&pack, original).unwrap();
    assert!(served.client().read(MIB, MIB).unwrap() == extra);
    assert_eq!(host.json(&["store", "check"])["damaged"], json!([]));
}

/// A daemon whose home is a small file system, mounted in a namespace of its own.
struct SmallHome {
    host: Host,
    namespace: Child,
}

impl SmallHome {
    fn new(mib: usize, settings: &str) -> Self {
        let mut host = Host::storage(settings);
        // The shell keeps the mount until its input closes, and starts a daemon for each line.
        let script = r#"settings=$(cat "$SLIPWAY_HOME/config.toml")
            mount -t tmpfs -o "size=$1m" small "$SLIPWAY_HOME" || exit
            echo "$settings" > "$SLIPWAY_HOME/config.toml"
            while read -r _; do "$0" daemon start >/dev/null; echo $?; done
            "$0" daemon stop"#;
        let mut command = host.program(
            "unshare",
            &["--map-root-user", "--mount", "sh", "-c", script, BINARY, &mib.to_string()],
        );
        let namespace = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        host.home = format!("/proc/{}/root{}", namespace.id(), host.home.display()).into();
        host.env[0].1 = host.home.to_str().unwrap().into();
        let mut home = Self { host, namespace };
        home.start_daemon();
        home
    }

    fn start_daemon(&mut self) {
        writeln!(self.namespace.stdin.as_ref().unwrap()).unwrap();
        let status = BufReader::new(self.namespace.stdout.as_mut().unwrap()).lines().next();
        assert_eq!(status.expect("user namespaces are needed").unwrap(), "0", "{}", self.host.log());
    }

    fn fill(&self) {
        let mut filler =
            std::fs::File::options().create(true).append(true).open(self.host.home.join("filler")).unwrap();
        while filler.write_all(&[1; 64 << 10]).is_ok() {}
    }

    fn free(&self) {
        std::fs::remove_file(self.host.home.join("filler")).unwrap();
    }
}

impl Drop for SmallHome {
    fn drop(&mut self) {
        drop(self.namespace.stdin.take());
        self.namespace.wait().unwrap();
    }
}

#[test]
fn a_full_host_disk_stalls_writes_with_the_reason_and_loses_nothing() {
    let small = SmallHome::new(128, "disk_reserve = '8M'");
    let (host, data) = (&small.host, noise("data", 4 * MIB));
    host.ok(&["disk", "create", "disk", "4M"]);
    let served = Served::start(host, "disk");
    let mut client = served.client();
    client.write(0, &data[..MIB]).and_then(|()| client.flush()).unwrap();
    small.fill();
    std::thread::scope(|scope| {
        let stalled = scope.spawn(|| client.write(MIB, &data[MIB..]));
        eventually("the server says why", || served.notices().contains("disk is full"));
        assert!(served.client().read(0, MIB).unwrap() == data[..MIB] && !stalled.is_finished());
        small.free();
        stalled.join().unwrap().unwrap();
    });

    // The reserve is enough for this save, and a delete always works.
    small.fill();
    served.stop();
    assert!(host.disk_bytes("disk") == data);
    small.fill();
    host.ok(&["disk", "rm", "disk"]);
    host.ok(&["store", "gc"]);
    for place in ["bucket/packs", "store/overlays", "store/cache"] {
        assert_eq!(files_under(&host.home.join(place)), [""; 0], "{place}");
    }
}

#[test]
fn a_save_that_does_not_fit_says_so_and_is_made_once_there_is_room() {
    let mut small = SmallHome::new(128, "disk_reserve = '1M'");
    let data = noise("data", 24 * MIB);
    small.host.ok(&["disk", "create", "disk", "24M"]);
    let mut served = Served::start(&small.host, "disk");
    served.client().write(0, &data).unwrap();
    small.fill();
    assert!(!served.interrupt().success());
    assert_contains!(served.notices(), "No space left");
    assert_eq!(small.host.json(&["disk", "ls"])[0]["state"], "saving");
    std::fs::write(small.host.folder.join("big.raw"), noise("big", 24 * MIB)).unwrap();
    assert_contains!(small.host.fails(1, &["disk", "import", "big.raw", "big"]), "No space left");

    small.host.kill_daemon();
    small.start_daemon();
    small.free();
    eventually("it is saved", || small.host.json(&["disk", "ls"])[0]["state"] == "idle");
    assert!(small.host.disk_bytes("disk") == data);
    small.host.ok(&["disk", "rm", "disk"]);
    small.host.ok(&["store", "gc"]);
    assert_eq!(packs(&small.host), [""; 0].map(PathBuf::from));
}
