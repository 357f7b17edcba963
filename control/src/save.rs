//! Saving a disk: sync the guest, take the instant, store it, commit the row, and only then drop the overlay.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use slipway_blockstore::{Frozen, SaveOptions, Stall, Ticket, Turn, Volume};

use crate::database::now;
use crate::slot::{Held, Slot};
use crate::{Control, Error, Guest, Result, Sandbox, Snapshot, State, StopStatus, catalog, describe};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reason {
    Minute,
    Taken,
    Named,
    Fork,
    Stop,
    Rollback,
    /// What a lost machine had flushed.
    Salvage,
}

impl Reason {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Minute => "minute",
            Self::Taken => "taken",
            Self::Rollback => "rollback",
            Self::Named => "named",
            Self::Fork => "fork",
            Self::Stop => "stop",
            Self::Salvage => "salvage",
        }
    }

    fn options(self) -> SaveOptions {
        match self {
            Self::Minute => SaveOptions::ROUTINE,
            Self::Taken | Self::Rollback | Self::Fork => SaveOptions::NOW,
            Self::Named | Self::Stop | Self::Salvage => SaveOptions::LAST,
        }
    }

    /// How long the guest has to write out what it holds in memory. A hung guest is saved all the same.
    fn patience(self) -> Duration {
        Duration::from_secs(if self == Self::Minute { 5 } else { 120 })
    }
}

/// A disk as it was at one moment, not yet stored.
pub(crate) struct Instant {
    frozen: Frozen,
    epoch: u32,
    asked_at: Timestamp,
}

impl Instant {
    pub(crate) async fn of(volume: &Volume, epoch: u32) -> Result<Self> {
        Self::in_turn(volume.turn().await, epoch).await
    }

    pub(crate) async fn in_turn(turn: Turn, epoch: u32) -> Result<Self> {
        let asked_at = now();
        Ok(Self { frozen: turn.freeze().await?, epoch, asked_at })
    }
}

/// How much of a sandbox's disk would survive the loss of its host.
pub struct Safety {
    /// Every write that reached the disk before this is in the bucket.
    pub stored_up_to: Option<Timestamp>,
    /// Why later ones are not getting there.
    pub problem: Option<String>,
}

impl Control {
    pub fn safety(&self, sandbox: &Sandbox) -> Safety {
        let volume = self.slot(&sandbox.id).and_then(|slot| slot.read(|held| held.volume.clone()));
        let status = volume.map(|(volume, _)| *volume.status().borrow());
        let idle = status.is_some_and(|status| status.linked && !status.changed);
        let stall = status.and_then(|status| status.stalled).map(|stall| match stall {
            Stall::NoSpace => "its writes are waiting, since the host's disk is full",
            Stall::Unsaved => "its writes are waiting until earlier ones have been saved",
        });
        let problems: Vec<&str> = sandbox.save_error.as_deref().into_iter().chain(stall).collect();
        Safety {
            stored_up_to: if idle { Some(now()) } else { sandbox.saved_at }.filter(|_| !sandbox.ephemeral),
            problem: (!problems.is_empty()).then(|| problems.join("; ")),
        }
    }

    /// Saves a sandbox's disk as it is now, if this host has it open.
    pub(crate) async fn save(self: &Arc<Self>, slot: &Slot, reason: Reason) -> Result<()> {
        // A guest that is being stopped, or woken from a stop, cannot be asked to sync and may not have flushed.
        let settled = |held: &Held| {
            let stopping = held.record.stop().is_some_and(|stop| stop.status == StopStatus::Pending);
            let waking = held.record.state.is_starting() && held.volume.is_some() && held.guest.is_none();
            (!stopping && !waking).then(|| (held.record.id.clone(), held.volume.clone(), held.guest.clone()))
        };
        let (id, volume, guest) = slot.until(settled).await;
        let (volume, epoch) = match (volume, &guest) {
            (Some(open), _) => open,
            (None, None) => return Ok(()),
            (None, Some(_)) => {
                let why = slot.record().save_error.unwrap_or_default();
                return Err(Error::conflict(
                    "save_failing",
                    format!("the disk of {id} cannot be saved: {why}"),
                ));
            }
        };
        if let Some(guest) = guest {
            self.sync(&id, &guest, reason).await;
        }
        match self.store_volume(&id, &volume, epoch, reason, |_| {}).await {
            // A stop or a salvage that ended meanwhile has saved all of it.
            Err(_)
                if slot.read(|held| {
                    let ended = held.record.state == State::Archived
                        || held.record.epoch != epoch
                        || held.volume.is_none();
                    ended && !held.evicted
                }) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// A guest that does not sync in time is saved as it is.
    pub(crate) async fn sync(&self, id: &str, guest: &Guest, reason: Reason) {
        if let Err(error) = guest.ask("sync", reason.patience(), |agent| agent.sync()).await {
            tracing::warn!(sandbox = id, "saving without a sync: {}", describe(&error));
        }
    }

    /// Stores a volume and commits it as the sandbox's disk, together with whatever `also` changes.
    pub(crate) async fn store_volume(
        self: &Arc<Self>,
        id: &str,
        volume: &Volume,
        epoch: u32,
        reason: Reason,
        also: impl FnOnce(&mut Sandbox),
    ) -> Result<()> {
        self.store_instant(id, Instant::of(volume, epoch).await?, reason, None, also).await
    }

    /// `memory` is the ticket of a root that `also` puts in the record.
    pub(crate) async fn store_instant(
        self: &Arc<Self>,
        id: &str,
        Instant { frozen, epoch, asked_at }: Instant,
        reason: Reason,
        memory: Option<&Ticket>,
        also: impl FnOnce(&mut Sandbox),
    ) -> Result<()> {
        let saved = frozen.store(reason.options()).await?;
        let mut change = self.edit_held(id, epoch).await?;
        if matches!(change.state, State::Archived | State::Deleted) {
            return Err(Error::Fenced { id: id.into() });
        }
        if change.ephemeral {
            catalog::commit(&mut change.transaction, saved.ticket()).await?;
        } else if saved.changed() || change.snapshot.is_none() {
            catalog::commit(&mut change.transaction, saved.ticket()).await?;
            let snapshot = change.next_snapshot(saved.root(), reason);
            let snapshot =
                Snapshot { created_at: asked_at, stored_bytes: saved.figures().stored_bytes, ..snapshot };
            self.add_snapshot(&mut change.transaction, &snapshot).await?;
        }
        if let Some(ticket) = memory {
            catalog::commit(&mut change.transaction, ticket).await?;
        }
        change.root = Some(saved.root());
        change.saved_at = Some(asked_at);
        change.save_error = None;
        also(&mut change);
        change.commit().await?;
        self.metrics.saved(reason, now().duration_since(asked_at).unsigned_abs());
        Ok(saved.committed().await?)
    }

    /// Saves a disk each minute in which it changed, and sooner if much is unsaved. An idle disk has no timer.
    pub(crate) async fn keep_saving(self: Arc<Self>, slot: Slot, volume: Volume) {
        let every = self.config.settings.save_every;
        let mut due = tokio::time::Instant::now() + every;
        let mut status = volume.status();
        loop {
            volume.changed().await;
            if slot.read(|held| held.record.ephemeral) {
                // Its overlay is bounded like any other, so what does not fit goes to the store until the stop.
                drop(status.wait_for(|status| status.wants_save).await);
            }
            let _ = tokio::time::timeout_at(due, status.wait_for(|status| status.wants_save)).await;
            // A stop makes a save of its own, and a machine that is starting has nothing to lose yet.
            slot.until_record(|record| record.state == State::Ready).await;
            due = tokio::time::Instant::now() + every;
            if let Err(error) = self.save(&slot, Reason::Minute).await {
                self.note_failed_save(&slot.record().id, &error).await;
                tokio::time::sleep(every.min(Duration::from_secs(5))).await;
                due = tokio::time::Instant::now();
            }
        }
    }

    pub(crate) async fn note_failed_save(self: &Arc<Self>, id: &str, error: &Error) {
        let why = describe(error);
        self.metrics.failed_saves.inc();
        tracing::error!(sandbox = id, "the disk was not saved: {why}");
        let known = self.slot(id).map(|slot| slot.record());
        let Some(record) = known.filter(|record| record.save_error.as_ref() != Some(&why)) else { return };
        if let Err(error) = self.apply_held(id, record.epoch, |sandbox| sandbox.save_error = Some(why)).await
        {
            tracing::error!(sandbox = id, "nor could that be recorded: {}", describe(&error));
        }
    }
}
