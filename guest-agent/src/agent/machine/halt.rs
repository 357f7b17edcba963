//! Holds every command and service still. During a stop they would compete with the flush, and one that is
//! filling memory could run the host out of it. In a copy of saved memory they would draw the same random bytes
//! as in every other copy.

use std::fs;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use super::CGROUP;
use crate::agent::lock;

/// Counts halts and releases, so that a halt which is dropped late does not end a newer one.
static CHANGES: Mutex<u64> = Mutex::new(0);
static CHANGED: Condvar = Condvar::new();

/// Lets them run again when it is dropped.
pub(super) struct Halt(u64);

impl Halt {
    pub(super) fn all() -> Self {
        Self(set(&mut lock(&CHANGES), "1"))
    }

    /// Ends it after `limit`, unless something else does sooner.
    pub(super) fn keep_for(self, limit: Duration) {
        drop(CHANGED.wait_timeout_while(lock(&CHANGES), limit, |changes| *changes == self.0));
    }
}

impl Drop for Halt {
    fn drop(&mut self) {
        let mut changes = lock(&CHANGES);
        if *changes == self.0 {
            set(&mut changes, "0");
        }
    }
}

pub(super) fn release() {
    set(&mut lock(&CHANGES), "0");
}

fn set(changes: &mut u64, frozen: &str) -> u64 {
    let slices = ["system", "user", "machine"].map(|name| format!("/sys/fs/cgroup/{name}.slice"));
    for cgroup in slices.into_iter().chain([format!("{CGROUP}/commands")]) {
        // An image without systemd has no slices.
        let _ = fs::write(format!("{cgroup}/cgroup.freeze"), frozen);
    }
    *changes += 1;
    CHANGED.notify_all();
    *changes
}
