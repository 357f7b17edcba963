//! Holds every command and service still while a stop flushes the disk. Otherwise they would compete with the
//! flush, and one that is filling memory could run the host out of it before the disk is safe.

use std::fs;

use super::CGROUP;

/// Lets them run again when it is dropped.
pub(super) struct Halt;

impl Halt {
    pub(super) fn all() -> Self {
        set("1");
        Self
    }
}

impl Drop for Halt {
    fn drop(&mut self) {
        set("0");
    }
}

fn set(frozen: &str) {
    let slices = ["system", "user", "machine"].map(|name| format!("/sys/fs/cgroup/{name}.slice"));
    for cgroup in slices.into_iter().chain([format!("{CGROUP}/commands")]) {
        // An image without systemd has no slices.
        let _ = fs::write(format!("{cgroup}/cgroup.freeze"), frozen);
    }
}
