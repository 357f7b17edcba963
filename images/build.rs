//! Compiles the static programs that slipway embeds: the guests' agent, the emulated host's bridge, and the
//! runner for a benchmark's peer.
//!
//! They need other compiler flags than the rest of the workspace, which only a second cargo can give them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";
const FLAGS: [&str; 3] = ["-Ctarget-feature=+crt-static", "-Crelocation-model=static", "-Cstrip=symbols"];
const SOURCES: [&str; 7] = [
    "Cargo.toml",
    "Cargo.lock",
    "guest-agent/Cargo.toml",
    "guest-agent/src",
    "emulated-host/bridge/Cargo.toml",
    "emulated-host/bridge/src",
    "images/runner",
];

fn main() {
    let variable = |name| PathBuf::from(env::var_os(name).expect("cargo sets this for build scripts"));
    let workspace = variable("CARGO_MANIFEST_DIR").join("..");
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }

    // Builds, checks and each set of features have an OUT_DIR of their own, but can share this work.
    let out = variable("OUT_DIR");
    let target_dir = out.ancestors().find(|folder| folder.ends_with("build")).and_then(Path::parent);
    let target_dir = target_dir.unwrap_or(&out).join("embedded");

    let status = Command::new(variable("CARGO"))
        .current_dir(&workspace)
        .args(["build", "--release", "--bins", "--no-default-features", "--target", TARGET])
        .args(["--package", "slipway-guest-agent", "--package", "slipway-bridge"])
        .args(["--package", "slipway-runner", "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", FLAGS.join("\x1f"))
        // Clippy puts itself here.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("starting cargo");
    assert!(status.success(), "compiling the static programs failed");
    println!("cargo::rustc-env=EMBEDDED={}", target_dir.join(TARGET).join("release").display());
}
