//! Tells whoever shows an owner's sandboxes when to look again.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Caller;
use crate::Control;

/// Some of what a sandbox shows, such as how far its disk is saved, moves without a change to its record.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// When each owner's sandboxes last changed. Only owners that somebody has asked about are here.
#[derive(Default)]
pub(super) struct Changes(Mutex<HashMap<String, watch::Sender<Timestamp>>>);

impl Control {
    pub(crate) fn announce_change(&self, owner: &str) {
        if let Some(latest) = self.teams.changes.0.lock().get(owner) {
            latest.send_replace(Timestamp::now());
        }
    }

    /// Waits until one of the caller's sandboxes may have changed since `after`. Gives the next `after`.
    pub async fn changed(&self, caller: &Caller, after: Option<Timestamp>) -> Timestamp {
        self.watch_everywhere(&caller.account);
        let first = || watch::Sender::new(Timestamp::now());
        let mut latest =
            self.teams.changes.0.lock().entry(caller.account.clone()).or_insert_with(first).subscribe();
        if let Some(after) = after.filter(|&after| after <= Timestamp::now()) {
            let _ = tokio::time::timeout(LONGEST_WAIT, latest.wait_for(|&at| at > after)).await;
        }
        Timestamp::now()
    }
}
