//! `pause` and `fork --live`: the requests that keep a guest's processes alive.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;

use crate::change::lock_record;
use crate::lifecycle::{commit_new, describe};
use crate::memory_image::{Capture, Captured};
use crate::save::{Instant, Reason};
use crate::{Caller, Control, Error, NewSandbox, Result, Sandbox, Snapshot, State};

fn not_running(sandbox: &Sandbox) -> Error {
    Error::conflict(
        "machine_not_running",
        format!("{} stopped or restarted while its memory was being kept", sandbox.id),
    )
}

impl Control {
    /// A stop that saves the memory too.
    pub async fn pause(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<Sandbox> {
        let sandbox = self.find(caller, id).await?;
        sandbox.ensure_snapshots()?;
        if sandbox.state.is_active() {
            self.room_to_capture(&self.guest(caller, &sandbox.id).await?)?;
        }
        let mut change = self.edit_for(caller, &sandbox.id).await?;
        if !change.stop().is_some_and(|stop| stop.memory) {
            change.ensure_has_memory()?;
        }
        change.request_pause();
        change.commit().await
    }

    /// Copies a running or paused sandbox, processes and all. A running one stands still once.
    pub async fn fork_live(
        self: &Arc<Self>,
        caller: &Caller,
        source: &str,
        copies: Vec<NewSandbox>,
    ) -> Result<Vec<Sandbox>> {
        let source = self.find(caller, source).await?;
        source.ensure_has_memory()?;
        let mut planned = Vec::new();
        for new in copies {
            let mut copy = source.fork(&caller.account, &self.host)?;
            if new.at.is_some() || new.launch.size.for_disk_of(source.size)? != source.size {
                return Err(Error::invalid(
                    "invalid_request",
                    "a live copy has its source's size and its present disk",
                ));
            }
            copy.memory = source.root.map(|disk| source.memory_with("", None, disk));
            describe(&mut copy, &new)?;
            planned.push((copy, new, self.admit()?));
        }
        let running = match source.state {
            State::Archived => None,
            _ => Some(self.capture_running(caller, &source.id).await?),
        };
        let image_id = running.as_ref().map(|(_, captured)| self.memories.add(&captured.image));
        let mut made = Vec::new();
        for (copy, new, _admitted) in planned {
            let add = async {
                let mut change = self.add(caller, copy).await?;
                if let (Some((snapshot, _)), Some(id)) = (&running, &image_id) {
                    snapshot.hold(&mut change.transaction).await?;
                    let disk = snapshot.root.grown(source.size.disk_bytes())?;
                    (change.root, change.memory) = (Some(disk), Some(source.memory_with(id, None, disk)));
                } else {
                    let source = lock_record(&mut change.transaction, &source.id).await?;
                    (change.root, change.memory) = (source.root, Some(source.paused_memory()?.clone()));
                }
                commit_new(change, &new).await
            };
            match add.await {
                Ok(copy) => made.push(copy),
                Err(error) => {
                    join_all(made.iter().map(|copy| self.delete(caller, &copy.id))).await;
                    return Err(error);
                }
            }
        }
        let slots: Vec<_> = made.iter().filter_map(|copy| self.slot(&copy.id)).collect();
        tokio::spawn(async move {
            join_all(slots.iter().map(|slot| slot.until_record(|copy| !copy.state.is_starting()))).await;
            // Each copy now holds the image itself.
            drop(running);
        });
        Ok(made)
    }

    /// A running sandbox's disk and memory at one instant.
    pub(crate) async fn capture_running(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
    ) -> Result<(Snapshot, Captured)> {
        let guest = self.guest(caller, id).await?;
        self.room_to_capture(&guest)?;
        let slot = self.slot(id).ok_or_else(|| Error::not_found("sandbox", id))?;
        let (record, volume) = slot.read(|held| (held.record.clone(), held.volume.clone()));
        let (volume, epoch) = volume.ok_or_else(|| not_running(&record))?;
        self.sync(id, &guest, Reason::Fork).await;
        let (instant, capture) = {
            let _still = slot.hold_still().await;
            // A stop that began meanwhile has the guest paused, and wants it to stay so.
            let (guest, base) = slot
                .read(|held| Some((held.guest.clone()?, held.base.clone())))
                .ok_or_else(|| not_running(&slot.record()))?;
            // The guest must not stand still while an earlier save uploads.
            let turn = tokio::select! {
                turn = volume.turn() => turn,
                // That save may be waiting for a hung machine, which only a stop can end.
                () = slot.until_record(|now| now.state != State::Ready) => return Err(not_running(&record)),
            };
            let held = guest.hold().await;
            guest.pause().await.inspect_err(|_| drop(guest.machine.resume()))?;
            let taken = tokio::try_join!(Instant::in_turn(turn, epoch), Capture::take(&guest.machine, base));
            guest.machine.resume().await?;
            drop(held.map(|held| tokio::spawn(tokio::time::timeout(Duration::from_secs(60), held.thaw()))));
            taken?
        };
        let mut snapshot = None;
        let disk = self
            .store_instant(id, instant, Reason::Fork, None, |sandbox| snapshot = sandbox.snapshot.clone());
        let ((), captured) = tokio::try_join!(disk, self.complete(capture, record.size.memory_bytes()))?;
        Ok((self.snapshot(caller, &snapshot.unwrap_or_default()).await?, captured))
    }
}
