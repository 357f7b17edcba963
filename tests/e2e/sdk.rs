//! Boat's own Python client, against real guests. The tests are in `tests/sdk`, a file for each subject.

use crate::harness::{BINARY, Host, shared, text};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[track_caller]
pub(crate) fn pytest(host: &Host, subject: &str) {
    pytest_in(host, "sdk", subject);
}

#[track_caller]
pub(crate) fn pytest_in(host: &Host, folder: &str, subject: &str) {
    let file = format!("{ROOT}/tests/{folder}/test_{subject}.py");
    let arguments = ["-B", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", &file];
    let mut python = host.program(format!("{ROOT}/target/tools/python/bin/python"), &arguments);
    python.env("TESTED_BINARY", BINARY).env("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1").env("no_proxy", "*");
    let output = python.output().expect("`scripts/install-prerequisites test` installs Boat's client");
    assert!(output.status.success(), "{}\n{}\n{}", text(&output.stdout), text(&output.stderr), host.log());
}

#[test]
fn lifecycle() {
    pytest(&shared(), "lifecycle");
}

#[test]
fn commands() {
    pytest(&shared(), "commands");
}

#[test]
fn files() {
    pytest(&shared(), "files");
}

#[test]
fn snapshots() {
    pytest(&shared(), "snapshots");
}

#[test]
fn access() {
    pytest(&shared(), "access");
}

#[test]
fn environments() {
    pytest(&shared(), "environments");
}

#[test]
fn teams() {
    pytest(&shared(), "teams");
}

/// On PostgreSQL, which is the stricter of the two about what it is sent.
#[test]
fn openapi() {
    let database = slipway_rig::TestDatabase::new().url();
    pytest(
        &Host::with_env("", &[("SLIPWAY_HYPERVISOR", "none"), ("SLIPWAY_DATABASE", &database)]),
        "openapi",
    );
}
