//! Importing and pulling images, and running sandboxes on them.

use std::fs;
use std::process::Command;

use crate::assert_contains;
use crate::harness::{Host, SIZE, files_under, noise, shared, text};
use crate::oci::{Image, Registry, Tar, gzip, tool};

/// It has one static program: no init, no bash, no C library, no `/etc` and no `/proc`.
pub(crate) fn busybox() -> Tar {
    Tar::new().file("bin/busybox", fs::read(tool("busybox")).unwrap()).link(
        tar::EntryType::Symlink,
        "bin/sh",
        "busybox",
    )
}

#[test]
fn a_pulled_image_runs_with_its_own_user_folder_and_variables() {
    let host = shared();
    let registry = Registry::start();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(registry.push(&Image::on(busybox(), "amd64")));
    let reference = format!("{}/team/app", registry.address);

    assert_contains!(host.fails(1, &["image", "pull", "app:1", &reference]), "give credentials");
    let pull = ["image", "pull", "app:1", &reference, "--username", "user", "--password-stdin"];
    let pulled = host.run_with_input(&pull, b"secret\n");
    assert_eq!(text(&pulled.stdout), "app:1", "{}", text(&pulled.stderr));

    let sandbox = host.create("app:1", &[]);
    let sh = |line: &str| sandbox.verb("exec", &["--", "sh", "-c", line]);
    assert_eq!(sh("busybox id -u; busybox id -g; pwd; echo $A $PATH"), "7\n8\n/srv/app\nb=c /bin");
    assert_eq!(sh("busybox ls /d; test ! -e /a && busybox cat /kept/file"), "new\nsub\nupper");
    let free_gib: u64 = sh("echo $(( $(busybox stat -fc '%a * %S' /) >> 30 ))").parse().unwrap();
    assert!(free_gib > 10, "the disk was not grown: {free_gib} GiB are free");
    host.ok(&["snapshot", "save", &sandbox.id, "pulled"]);
    let copy = host.sandbox(host.ok(&["new", "--from", &host.ok(&["snapshot", "share", "pulled"])]));
    assert_eq!(copy.verb("exec", &["--", "sh", "-c", "echo $A $PATH"]), "/bin");
    host.ok(&["snapshot", "rm", "pulled"]);

    // The sandbox does not depend on the image.
    sh("echo kept >/tmp/note");
    host.ok(&["image", "rm", "app:1"]);
    sandbox.stop();
    sandbox.resume();
    assert_eq!(sh("busybox cat /tmp/note; pwd"), "kept\n/srv/app");
    assert_contains!(host.fails(1, &[&["new", "--image", "app:1"], &SIZE[..]].concat()), "there is no image");
}

#[test]
fn an_oci_layout_and_the_output_of_docker_save_run_alike() {
    let (host, image) = (shared(), Image::on(busybox(), "amd64"));
    for (name, archive) in [("laid-out", image.layout()), ("docker-saved", image.docker_save())] {
        let imported = host.run_with_input(&["image", "import", name, "-"], &archive.bytes());
        assert_eq!(text(&imported.stdout), name, "{}", text(&imported.stderr));
        let line = "busybox id -u; pwd; echo $A; busybox cat /kept/file";
        let run = [&["run", "--image", name, "--disk", "1G"], &SIZE[..], &["--", "sh", "-c", line]];
        assert_eq!(host.ok(&run.concat()), "7\n/srv/app\nb=c\nupper");
        host.ok(&["image", "rm", name]);
    }
}

#[test]
fn a_root_tar_keeps_its_owners_and_a_reused_name_means_the_new_image() {
    let host = shared();
    for edition in ["first", "second"] {
        let archive = busybox()
            .file("edition", edition)
            .entry(tar::EntryType::Regular, "owned", b"", |header| {
                header.set_uid(1234);
                header.set_gid(5678);
                header.set_mode(0o4755);
            })
            .link(tar::EntryType::Link, "twin", "owned");
        let imported = host.run_with_input(&["image", "import", "plain", "-"], &gzip(&archive.bytes()));
        assert_eq!(text(&imported.stdout), "plain", "{}", text(&imported.stderr));
        let line = "busybox id -u; busybox stat -c '%u:%g %a %h' /twin; busybox cat /edition";
        let said =
            host.ok(&[&["run", "--image", "plain", "--disk", "1G"], &SIZE[..], &["--", "sh", "-c", line]]
                .concat());
        assert_eq!(said, format!("0\n1234:5678 4755 2\n{edition}"));
        host.ok(&["image", "rm", "plain"]);
    }
}

#[test]
fn a_share_code_starts_an_image_that_has_no_shell_without_its_logins() {
    let host = shared();
    let archive = Tar::new()
        .file("bin/busybox", fs::read(tool("busybox")).unwrap())
        .file("root/.netrc", "password")
        .file("home/app/.aws/credentials", "password")
        .file("home/app/.aws/config", "region\n")
        .file("home/app/.config", "a file\n")
        .file("home/app/.npmrc", "//r/:_authToken = password\nkept=_auth\n");
    host.run_with_input(&["image", "import", "no-shell", "-"], &archive.bytes());
    let source = host.create("no-shell", &["--disk", "1G"]);
    host.ok(&["snapshot", "save", &source.id, "no-shell"]);
    let copy = host.sandbox(host.ok(&["new", "--from", &host.ok(&["snapshot", "share", "no-shell"])]));
    let left = copy.verb("exec", &["--", "/bin/busybox", "grep", "-rh", ".", "/root", "/home/app"]);
    assert_eq!(
        left.lines().collect::<std::collections::BTreeSet<_>>(),
        ["a file", "kept=_auth", "region"].into()
    );
    host.ok(&["snapshot", "rm", "no-shell"]);
    host.ok(&["image", "rm", "no-shell"]);
}

#[test]
fn images_are_listed_and_bad_ones_leave_nothing() {
    let host = Host::storage("");
    let image = Image::new("amd64");
    fs::write(host.folder.join("saved.tar"), image.docker_save().bytes()).unwrap();
    fs::write(host.folder.join("layout.tar"), image.layout().bytes()).unwrap();
    fs::write(host.folder.join("noise"), noise("image", 20 << 20)).unwrap();
    fs::create_dir(host.folder.join("layout")).unwrap();
    assert_contains!(host.fails(2, &["image", "import", "x", "layout"]), "not an OCI layout");
    let unpacked =
        Command::new("tar").args(["-xf", "layout.tar", "-C", "layout"]).current_dir(&host.folder).status();
    assert!(unpacked.unwrap().success());

    assert_eq!(host.ok(&["image", "import", "team/saved", "saved.tar"]), "team/saved");
    assert_eq!(host.json(&["image", "import", "layout", "layout"])["user"], "7:8");
    for (args, reason) in [
        (["import", "x", "noise"], "not a tar"),
        (["import", "x", "missing"], "reading missing"),
        (["import", "layout", "noise"], "already"),
        (["import", "base", "noise"], "already"),
        (["import", "no spaces", "noise"], "letters, digits"),
        (["pull", "x", "Not A Reference"], "not an image reference"),
    ] {
        assert_contains!(host.fails(1, &[&["image"], &args[..]].concat()), reason);
    }
    assert_contains!(host.fails(1, &["image", "rm", "base"]), "built in");
    assert_contains!(host.fails(1, &["image", "rm", "x"]), "there is no image");
    assert_eq!(files_under(&host.home.join("imports")), [""; 0]);

    host.ok(&["image", "rm", "layout"]);
    host.ok(&["daemon", "stop"]);
    let listed = host.json(&["image", "ls"]);
    let names: Vec<_> = listed.as_array().unwrap().iter().map(|image| &image["name"]).collect();
    assert_eq!(names, ["base", "minimal", "team/saved"]);
}
