//! Taking a new kernel and images, and going back.

use std::fs::{self, File};
use std::path::Path;

use serde_json::json;

use crate::assert_contains;
use crate::harness::{Host, files_under, text};

const NEWER: &str = "99.0.0+test-cloud-amd64";

fn pack(manifest: serde_json::Value, from: &Path, entries: &[&str], file: &Path) {
    fs::write(from.join("manifest"), manifest.to_string()).unwrap();
    let mut compressor = zstd::Encoder::new(File::create(file).unwrap(), -5).unwrap();
    compressor.include_checksum(true).unwrap();
    let mut tar = tar::Builder::new(compressor.auto_finish());
    tar.append_path_with_name(from.join("manifest"), "manifest").unwrap();
    for entry in entries {
        tar.append_dir_all(entry, from.join(entry)).unwrap();
    }
    tar.finish().unwrap();
}

fn manifest(id: &str) -> serde_json::Value {
    json!({"magic": "slipway images", "version": 1, "id": id})
}

/// The bundle of what is in use, with a mark in the kernel's modules and one in the image, under a later release.
fn newer_bundle(host: &Host, release: &str) {
    host.ok(&["image", "bundle", "present", "--image", "minimal"]);
    let folder = host.folder.join("unpacked");
    let present = zstd::Decoder::new(File::open(host.folder.join("present")).unwrap()).unwrap();
    tar::Archive::new(present).unpack(&folder).unwrap();
    fs::write(folder.join("kernel/release"), NEWER).unwrap();
    fs::write(folder.join(format!("kernel/guest/lib/modules/{release}/newer")), "").unwrap();
    for request in ["mkdir /newer", "ssv uuid random"] {
        let mut debugfs = host.program(slipway_rig::tool("debugfs"), &["-w", "-R", request]);
        let output = debugfs.arg(folder.join("minimal/disk.ext4")).output().unwrap();
        assert_eq!(text(&output.stderr).lines().count(), 1, "{}", text(&output.stderr));
    }
    pack(manifest("newer"), &folder, &["kernel", "minimal"], &host.folder.join("newer"));
}

#[test]
fn an_update_reaches_each_start_flags_the_rest_and_can_be_undone() {
    const MARKS: &str =
        "for mark in /lib/modules/$(uname -r)/newer /newer; do [ -e $mark ] && echo new || echo old; done";
    let host = Host::new("spares = 0");
    let earlier = host.minimal();
    let release = earlier.sh("uname -r");
    assert_eq!(earlier.info()["kernel"], release);
    newer_bundle(&host, &release);

    let update = ["image", "update", "--from", "newer"];
    assert_eq!(host.json(&update), json!({"changed": true, "kernel": NEWER, "previousKernel": release}));
    assert_eq!(host.json(&update), json!({"changed": false, "kernel": NEWER, "previousKernel": release}));
    assert_contains!(host.ok(&["ls"]), "ready, old kernel");
    let metrics = host.api("GET", "/daemon/metrics").send().unwrap().text().unwrap();
    assert_contains!(metrics, "\nslipway_sandboxes_on_old_kernel 1\n");
    assert_contains!(metrics, "\nslipway_start_phase_seconds_count{phase=\"machine\"} 1\n");

    let later = host.minimal();
    assert_eq!(later.sh(MARKS), "new\nnew");
    assert_eq!(later.info()["kernelOutdated"], false);

    // Saved memory holds its kernel, and a disk does not.
    earlier.verb("pause", &[]);
    assert_contains!(host.ok(&["ls", "--all"]), "paused, old kernel");
    earlier.resume();
    assert_eq!((earlier.sh(MARKS), &earlier.info()["kernelOutdated"]), ("old\nold".into(), &json!(true)));
    earlier.stop();
    earlier.resume();
    assert_eq!(earlier.sh(MARKS), "new\nold");
    assert!(!host.ok(&["ls"]).contains("old kernel"));

    assert_eq!(host.ok(&["image", "rollback"]), release);
    assert_eq!(host.json(&["daemon", "status"])["kernel"], release);
    host.ok(&["store", "gc"]);
    host.ok(&["store", "evict"]);
    assert_eq!(host.minimal().sh(MARKS), "old\nold");
    assert_eq!(later.sh(&format!("perl -e 1 && {MARKS}")), "new\nnew");
}

#[test]
fn a_bad_bundle_changes_nothing_and_only_two_editions_are_kept() {
    let host = Host::storage("");
    assert_contains!(host.fails(1, &["image", "rollback"]), "never been updated");
    let (folder, file) = (host.folder.join("parts"), host.folder.join("bundle"));
    fs::create_dir_all(folder.join("kernel/guest")).unwrap();
    let update = ["image", "update", "--from", "bundle"];
    for release in ["1", "2", "3"] {
        fs::write(folder.join("kernel/release"), release).unwrap();
        pack(manifest(release), &folder, &["kernel"], &file);
        assert_eq!(host.ok(&update), release);
    }
    let kept = || {
        let files = files_under(&host.home.join("editions"));
        let releases = files.iter().filter(|file| file.ends_with("/release"));
        let read = |file: &String| fs::read_to_string(host.home.join("editions").join(file)).unwrap();
        let mut releases: Vec<_> = releases.map(read).collect();
        releases.sort();
        (releases, host.json(&["daemon", "status"])["kernel"].clone())
    };
    host.ok(&["daemon", "start"]);
    assert_eq!(kept(), (vec!["2".into(), "3".into()], json!("3")));

    fs::write(folder.join("kernel/vmlinux"), crate::harness::noise("kernel", 1 << 20)).unwrap();
    pack(manifest("4"), &folder, &["kernel"], &file);
    let whole = fs::read(&file).unwrap();
    let mut altered = whole.clone();
    altered[whole.len() / 2] ^= 1;
    for (bytes, error) in [
        (&altered[..], "checksum"),
        (&whole[..whole.len() - 2], "unpacking"),
        (b"text", "not a file of slipway images"),
    ] {
        fs::write(&file, bytes).unwrap();
        assert_contains!(host.fails(1, &update), error);
    }
    pack(manifest("4"), &folder, &[], &file);
    assert_contains!(host.fails(1, &update), "holds no kernel");
    pack(json!({"magic": "slipway images", "version": 2}), &folder, &["kernel"], &file);
    assert_contains!(host.fails(1, &update), "has format version 2, and this slipway reads version 1");
    assert_eq!(host.call("PUT", "/daemon/edition", json!({"name": ".."})).0, 404);
    assert_eq!(kept(), (vec!["2".into(), "3".into()], json!("3")));

    for release in ["2", "3"] {
        assert_eq!(host.ok(&["image", "rollback"]), release);
        assert_eq!(kept().1, release);
    }
}
