//! How much of a running sandbox's disk its host has, and waiting for the rest.

use slipway_blockstore::{Hydration, HydrationState};
use slipway_images::Step;

use crate::slot::{Held, Slot};
use crate::units::format_size;
use crate::{Error, Result, Sandbox};

impl Held {
    /// The record, with what only this host knows.
    pub(crate) fn live_record(&self) -> Sandbox {
        let hydration = self.volume.as_ref().map(|(volume, _)| *volume.hydration().borrow());
        Sandbox { hydration: hydration.filter(|_| self.record.state.is_active()), ..self.record.clone() }
    }
}

impl Slot {
    /// Waits until the whole disk is in the cache, or cannot be. It never returns for a disk that is closed.
    pub(crate) async fn hydrated(&self, mut progress: impl FnMut(Step)) -> Result<()> {
        let mut changes = self.until(|held| held.volume.as_ref().map(|(volume, _)| volume.hydration())).await;
        let id = self.read(|held| held.record.id.clone());
        loop {
            let now: Hydration = *changes.borrow_and_update();
            let (code, why) = match now.state {
                HydrationState::Complete => return Ok(()),
                HydrationState::CacheFull => {
                    ("cache_full", "the cache is too small for the rest, or was emptied")
                }
                HydrationState::Failed => {
                    ("store_damaged", "the rest is missing or damaged: see `slipway store check`")
                }
                HydrationState::Running => {
                    if now.total_bytes > 0 {
                        let doing = format!("fetching {}", format_size(now.total_bytes));
                        progress(Step { what: format!("disk of {id}"), doing, percent: now.percent() });
                    }
                    if changes.changed().await.is_err() {
                        std::future::pending::<()>().await;
                    }
                    continue;
                }
            };
            let message = format!("{id} runs with {}% of its disk on this host, since {why}", now.percent());
            return Err(Error::conflict(code, message));
        }
    }
}
