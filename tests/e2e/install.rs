//! The installed program needs nothing of the checkout.

use std::path::Path;
use std::process::Command;

use crate::harness::{Host, SIZE, text};

fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", text(&output.stderr));
}

#[test]
fn cargo_install_from_git_gives_a_program_that_runs_a_sandbox() {
    let host = Host::new("");
    let name = format!("slipway-{}", std::process::id());
    let (checkout, root) = (host.folder.join(&name), host.folder.join("installed"));
    succeed(Command::new("git").args(["clone", "--quiet", env!("CARGO_MANIFEST_DIR")]).arg(&checkout));
    succeed(Command::new("git").args(["checkout", "--quiet", "-B", "installed"]).current_dir(&checkout));

    // A build folder of its own, which starts as a copy so that the dependencies need not be built again.
    let build = host.folder.join("build");
    std::fs::create_dir_all(build.join("release")).unwrap();
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("release");
    succeed(
        Command::new("cp")
            .arg("-a")
            .args([".fingerprint", "build", "deps", "embedded"].map(|part| built.join(part)))
            .arg(build.join("release")),
    );
    let mut install = Command::new(env!("CARGO"));
    install.args(["install", "--locked", "--git", &format!("file://{}", checkout.display()), "slipway"]);
    // Optimising slipway's own crates a second time would only make the test longer.
    for package in ["api", "cli", "control", "blockstore", "ext4", "vmm", "net", "images", "emulated-host"] {
        install.args(["--config", &format!("profile.release.package.slipway-{package}.opt-level=0")]);
    }
    succeed(install.arg("--root").arg(&root).arg("--target-dir").arg(&build));
    // Cargo keeps copies of the checkout too.
    let cargo_git = Path::new(env!("CARGO_HOME")).join("git");
    let copies = ["db", "checkouts"].into_iter().flat_map(|kept| cargo_git.join(kept).read_dir().unwrap());
    let copies = copies
        .map(|entry| entry.unwrap())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(&format!("{name}-")));
    for gone in copies.map(|entry| entry.path()).chain([checkout, build]) {
        std::fs::remove_dir_all(gone).unwrap();
    }

    let mut run = host.program(
        root.join("bin/slipway"),
        &[&["run", "--image", "minimal"], &SIZE[..], &["--", "uname"]].concat(),
    );
    let output = run.current_dir("/").output().unwrap();
    assert_eq!(text(&output.stdout), "Linux", "{}", text(&output.stderr));
}
