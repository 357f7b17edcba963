//! Nothing is lost to a kill under load, a full host disk or a format from another version.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::assert_contains;
use crate::harness::{Host, Sandbox, alone, eventually, files_under, noise, text};
use crate::history::{history, pull, take};

/// Writes numbered files until `kill` has been called, while snapshots are taken. Gives the numbers of those that
/// the guest said it had flushed.
fn write_until(sandbox: &Sandbox, folder: &str, kill: impl FnOnce()) -> Vec<String> {
    let script = format!(
        "mkdir {folder}; for n in $(seq 1 9999); do printf '%020000d' $n > {folder}/$n; sync {folder}/$n; echo $n; done"
    );
    let quietly = |args: &[&str]| {
        sandbox.host.command(args).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
    };
    let mut writer = quietly(&["exec", &sandbox.id, "--", "bash", "-c", &script]);
    let mut lines = BufReader::new(writer.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut flushed: Vec<String> = lines.by_ref().take(5).collect();
    let mut saver = quietly(&["snapshot", "take", &sandbox.id]);
    flushed.extend(lines.by_ref().take(2));
    kill();
    flushed.extend(lines);
    assert!(!writer.wait().unwrap().success() && flushed.len() >= 7);
    saver.wait().unwrap();
    flushed
}

#[test]
fn what_was_flushed_survives_a_kill_of_the_daemon_or_the_vmm_under_load() {
    let host = alone();
    let sandbox = host.minimal();
    let first = write_until(&sandbox, "first", || host.kill_daemon());
    assert!(sandbox.is_up());
    let second = write_until(&sandbox, "second", || sandbox.kill_vmm());
    eventually("it is lost", || sandbox.state() == "error");

    // This snapshot was cut off mid-write: the last files are known only to its journal.
    host.ok(&["snapshot", "pull", &take(&sandbox), "/home/user", "killed"]);
    sandbox.resume();
    host.ok(&["cp", &format!("{}:/home/user", sandbox.id), "resumed"]);
    for (folder, numbers) in [("first", first), ("second", second)] {
        for number in numbers {
            let path = host.folder.join("resumed").join(folder).join(&number);
            assert!(fs::read_to_string(&path).unwrap() == format!("{number:0>20000}"), "{path:?}");
        }
    }
    let compared = host.program("diff", &["-r", "killed", "resumed"]).output().unwrap();
    assert!(compared.status.success(), "{}", text(&compared.stdout));
}

#[track_caller]
fn mount(options: &str, folder: &Path) {
    assert!(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", options, "small"])
            .arg(folder)
            .status()
            .unwrap()
            .success()
    );
}

/// Shrinks the file system to what it holds, and takes up what little is left.
fn fill(home: &Path) {
    let used = text(&Command::new("df").args(["-k", "--output=used"]).arg(home).output().unwrap().stdout);
    mount(
        &format!("remount,size={}k", used.lines().last().unwrap().trim().parse::<u64>().unwrap() + 4096),
        home,
    );
    let mut filler = File::options().create(true).append(true).open(home.join("filler")).unwrap();
    std::io::copy(&mut std::io::repeat(1), &mut filler).unwrap_err();
}

#[test]
fn a_full_host_disk_loses_nothing_and_leaves_stop_and_delete_working() {
    // The test mounts a file system, so it runs again in a namespace of its own.
    if std::env::var_os("TEST_IN_NAMESPACE").is_none() {
        let mut again = Command::new("unshare");
        again.args(["--map-root-user", "--mount"]).arg(std::env::current_exe().unwrap());
        let output = again
            .args(["--exact", std::thread::current().name().unwrap()])
            .env("TEST_IN_NAMESPACE", "1")
            .output()
            .unwrap();
        return assert_contains!(text(&[output.stdout, output.stderr].concat()), " 1 passed");
    }
    let host = Host::new("");
    mount("size=2g,mode=700", &host.home);
    host.configure("spares = 0");
    let sandbox = host.minimal();
    let write = |name: &str| {
        host.run_with_input(&["exec", &sandbox.id, "--", "dd", &format!("of={name}")], &noise(name, 2 << 20))
    };

    // The reserve pays for a stop, with writes that are still in the guest's memory.
    write("first");
    sandbox.verb("wait", &["--for", "hydrated"]);
    fill(&host.home);
    sandbox.stop();
    mount("remount,size=2g", &host.home);
    sandbox.resume();

    // With the reserve used up, saves fail and say why.
    write("second");
    sandbox.sh("sync");
    fs::remove_file(host.home.join("store/reserve")).unwrap();
    host.ok(&["store", "evict"]);
    fill(&host.home);
    let stop = host.run(&["stop", &sandbox.id]);
    if !stop.status.success() {
        let why = text(&stop.stderr);
        assert!(why.contains("No space left") || why.contains("disk is full"), "{why}");
        assert_contains!(sandbox.verb("info", &[]), "save failing");
    }
    mount("remount,size=2g", &host.home);
    sandbox.stop();
    sandbox.resume();
    for name in ["first", "second"] {
        assert!(host.run(&["exec", &sandbox.id, "--", "cat", name]).stdout == noise(name, 2 << 20), "{name}");
    }

    sandbox.verb("wait", &["--for", "hydrated"]);
    let _ = fs::remove_file(host.home.join("store/reserve"));
    fill(&host.home);
    sandbox.verb("delete", &["--yes"]);
    host.ok(&["store", "gc"]);
    let public = format!("bucket/packs/{}/", "0".repeat(32));
    let is_left = |file: &String| {
        file.contains("bx_") || (file.starts_with("bucket/packs") && !file.starts_with(&public))
    };
    assert_eq!(files_under(&host.home).into_iter().filter(is_left).collect::<Vec<_>>(), [""; 0]);
    host.ok(&["daemon", "stop"]);
    assert!(Command::new("umount").arg("--lazy").arg(&host.home).status().unwrap().success());
}

fn set_version(files: &[std::path::PathBuf], offset: u64, version: u8) {
    assert!(!files.is_empty());
    files.iter().for_each(|file| {
        File::options().write(true).open(file).unwrap().write_all_at(&[version], offset).unwrap()
    });
}

#[test]
fn a_snapshot_from_another_version_is_refused_untouched_and_a_template_is_made_again() {
    let host = Host::new("spares = 0");
    let under = |folder: &str| {
        let folder = host.home.join(folder);
        files_under(&folder).into_iter().map(|file| folder.join(file)).collect::<Vec<_>>()
    };
    let sandbox = host.minimal();
    let image = under("bucket/packs");
    sandbox.sh("echo kept > f");
    sandbox.stop();
    let (snapshots, mut packs, mut states) = (history(&sandbox), under("bucket/packs"), under("templates"));
    packs.retain(|pack| !image.contains(pack));
    states.retain(|file| file.ends_with("state"));
    host.ok(&["store", "evict"]);
    host.ok(&["daemon", "stop"]);

    set_version(&packs, 6, 2);
    assert_contains!(
        host.fails(1, &["resume", &sandbox.id]),
        "format version 2, and this release reads version 1"
    );
    sandbox.stop();
    assert_eq!(history(&sandbox), snapshots);
    set_version(&packs, 6, 1);
    assert_eq!(pull(&host, &take(&sandbox), "/home/user/f"), "kept");

    set_version(&states, 8, 2);
    assert_eq!(host.minimal().sh("echo started"), "started");
    sandbox.resume();
    assert_eq!(sandbox.sh("cat f"), "kept");
}
