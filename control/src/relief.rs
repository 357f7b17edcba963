//! Saves a disk whose writes wait at the bound on unsaved bytes, whatever its sandbox is doing.
//!
//! Every other save first has the guest sync or freeze, which such a guest cannot finish.

use std::sync::Arc;
use std::time::Duration;

use slipway_blockstore::{Stall, Volume};

use crate::save::Reason;
use crate::slot::Slot;
use crate::{Control, describe};

const RETRY: Duration = Duration::from_secs(5);

impl Control {
    /// Does all the saving of a disk that nobody asks for.
    pub(crate) async fn tend(self: Arc<Self>, slot: Slot, volume: Volume, epoch: u32) {
        let id = slot.record().id;
        tokio::join!(
            self.make_room_for_writes(&id, &volume, epoch),
            self.clone().keep_saving(slot, volume.clone())
        );
    }

    async fn make_room_for_writes(self: &Arc<Self>, id: &str, volume: &Volume, epoch: u32) {
        let mut status = volume.status();
        let waits = |stalled| stalled == Some(Stall::Unsaved);
        while status.wait_for(|now| waits(now.stalled)).await.is_ok() {
            // A save that is under way may make the room.
            drop(volume.turn().await);
            if !waits(status.borrow_and_update().stalled) {
                continue;
            }
            match self.store_volume(id, volume, epoch, Reason::Minute, |_| {}).await {
                // The status still shows the wait until the disk has heard of the save.
                Ok(()) => drop(tokio::time::timeout(RETRY, status.changed()).await),
                Err(error) => {
                    tracing::debug!(sandbox = id, "its writes wait on: {}", describe(&error));
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    }
}
