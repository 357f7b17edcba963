//! How much of a running sandbox's disk its host has, and waiting for the rest.

use slipway_blockstore::{Hydration, HydrationState, Volume};
use slipway_images::Step;

use crate::slot::{Held, Slot};
use crate::units::format_size;
use crate::{Caller, Control, Error, Guest, Result, Sandbox};

/// Kept while a command runs. What a disk has read by the end of its first is what its next start fetches first.
pub struct Commanded(pub(crate) Option<Slot>);

impl Drop for Commanded {
    fn drop(&mut self) {
        if let Some((volume, _)) = self.0.as_ref().and_then(|slot| slot.read(|held| held.volume.clone())) {
            volume.started();
        }
    }
}

impl Control {
    /// As [`Control::guest`], to run a command.
    pub async fn guest_for_command(&self, caller: &Caller, id: &str) -> Result<(Guest, Commanded)> {
        let sandbox = self.find(caller, id).await?;
        Ok((self.guest_of(&sandbox).await?, Commanded(self.slot(&sandbox.id))))
    }
}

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
        let hurried = |(volume, _): &(Volume, u32)| {
            volume.hurry();
            volume.hydration()
        };
        let mut changes = self.until(|held| held.volume.as_ref().map(hurried)).await;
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
