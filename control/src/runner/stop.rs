//! A stop: freeze the guest's file system, pause it, and save. The stop ends once that save is recorded in
//! the bucket; if it fails, the guest is thawed and runs on.

use std::time::Duration;

use futures::FutureExt;
use slipway_blockstore::{Stall, Volume};
use slipway_guest_agent::client::Frozen;
use slipway_vmm::Exit;

use super::Runner;
use crate::admission::PRESSURE;
use crate::guest::{Guest, PAUSE_LIMIT};
use crate::memory_image::Capture;
use crate::save::{Instant, Reason};
use crate::{Error, Hypervisor, Result, Sandbox, Stop, describe};

/// For commands and services to end by themselves.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(20);
const EMULATED_GRACE: Duration = Duration::from_secs(120);
/// A guest that neither answers nor writes for this long is taken to be hung.
const QUIET_LIMIT: Duration = Duration::from_secs(30);
/// For one that keeps writing, as a guest with gigabytes in its page cache does.
const FREEZE_LIMIT: Duration = Duration::from_secs(600);
/// For the store to find room for writes that wait.
const ROOM_LIMIT: Duration = Duration::from_secs(5);

/// Returns once writes wait for space that the reserve cannot give.
async fn out_of_space(volume: &Volume) {
    let mut status = volume.status();
    let waits = |stalled| stalled == Some(Stall::NoSpace);
    while status.wait_for(|now| waits(now.stalled)).await.is_ok() {
        volume.use_reserve().await;
        if tokio::time::timeout(ROOM_LIMIT, status.wait_for(|now| !waits(now.stalled))).await.is_err() {
            return;
        }
    }
}

/// Returns once a disk has done nothing for [`QUIET_LIMIT`]. A flush may be waiting for room, or for blocks to arrive.
async fn gone_quiet(volume: &Volume) {
    let (mut status, mut hydration) = (volume.status(), volume.hydration());
    loop {
        tokio::select! {
            Ok(()) = status.changed() => {}
            Ok(()) = hydration.changed() => {}
            () = tokio::time::sleep(QUIET_LIMIT) => if status.borrow().stalled.is_none() {
                return;
            },
        }
    }
}

impl Runner {
    pub(super) async fn stop(&mut self, record: &Sandbox) -> Result<()> {
        let Some(stop) = record.stop() else { return Ok(()) };
        let slot = self.slot.clone();
        let same = |now: &Stop| now.id == stop.id && (now.forced, now.memory) == (stop.forced, stop.memory);
        let outcome = tokio::select! {
            biased;
            outcome = self.save_last(record, stop) => outcome,
            // The stop's own end gets here too. A resume lets the next start wake the guest.
            () = slot.until_record(|now| !now.stop().is_some_and(same)) => return Ok(()),
        };
        let Err(error) = outcome else { return Ok(()) };
        let why = describe(&error);
        if stop.forced {
            let lacking = format!("the last save failed, so the disk is as it was at the one before: {why}");
            return self.apply(|sandbox| sandbox.stopped(&stop.id, Some(lacking))).await.map(drop);
        }
        // One that is stopped for filling the host's memory must not fill more between attempts.
        if let Some(guest) = self.guest().filter(|_| stop.reason != PRESSURE)
            && let Ok(Ok(())) = tokio::time::timeout(PAUSE_LIMIT, guest.machine.resume()).await
        {
            self.slot.set(|held| held.guest = Some(guest));
        }
        let failing = |sandbox: &mut Sandbox| {
            sandbox.save_error = Some(why.clone());
            sandbox.stop_failed(&stop.id, why);
        };
        self.apply(failing).await?;
        Err(error)
    }

    async fn save_last(&mut self, record: &Sandbox, stop: &Stop) -> Result<()> {
        let _still = self.slot.hold_still().await;
        self.relink(record).await?;
        self.slot.set(|held| held.guest = None);
        let Some(volume) = self.open_disk(record).await? else {
            return self.apply(|sandbox| sandbox.stopped(&stop.id, None)).await.map(drop);
        };
        if record.ephemeral {
            if let Some(guest) = self.guest().filter(|_| stop.shutdown) {
                drop(self.quieten(&guest, &volume, stop).await);
            }
            self.control.upkeep.expect(crate::upkeep::Garbage::Erased);
            return self.apply(|sandbox| sandbox.stopped(&stop.id, None)).await.map(drop);
        }
        let alive = self.guest().filter(|guest| guest.machine.exited().now_or_never().is_none());
        if let Some(guest) = alive.filter(|_| stop.memory) {
            return self.save_with_memory(record, stop, &guest, &volume).await;
        }
        // The file system stays frozen for as long as this is kept.
        let quiet = match self.guest() {
            Some(guest) => self.quieten(&guest, &volume, stop).await,
            None => Ok(None),
        };
        // The guest still has those writes, so it runs on.
        if matches!(quiet, Err(Error::HostFull)) && !stop.forced {
            return Err(Error::HostFull);
        }
        let lacking = quiet
            .as_ref()
            .err()
            .map(|error| format!("writes that the guest had not flushed are lost: {}", describe(error)));
        self.control.store_volume(&self.id, &volume, self.epoch, Reason::Stop, |_| {}).await?;
        // Nobody is told that it has stopped until the bucket alone could bring it back.
        self.control.recorded().await?;
        self.apply(|sandbox| sandbox.stopped(&stop.id, lacking)).await.map(drop)
    }

    async fn save_with_memory(
        &self,
        record: &Sandbox,
        stop: &Stop,
        guest: &Guest,
        volume: &Volume,
    ) -> Result<()> {
        let control = &self.control;
        drop(guest.machine.resume());
        // For the day when the memory cannot be loaded, and the disk has to stand alone.
        control.sync(&self.id, guest, Reason::Stop).await;
        let _held = guest.hold().await;
        guest.pause_or_kill().await?;
        let memory = async {
            let capture = Capture::take(&guest.machine, self.slot.read(|held| held.base.clone())).await?;
            let captured = control.complete(capture, record.size.memory_bytes()).await?;
            Ok((captured.store(&control.store, record.domain(), record.memory_root()).await?, captured))
        };
        let (stored, captured) = match memory.await {
            Ok(memory) => memory,
            // The guest runs on, and while its pause is tried again nothing else saves its disk.
            Err(error) => {
                return control
                    .store_volume(&self.id, volume, self.epoch, Reason::Stop, |_| {})
                    .await
                    .and(Err(error));
            }
        };
        let id = control.memories.add(&captured.image);
        let paused = |sandbox: &mut Sandbox| {
            let disk = sandbox.root.expect("the save has just set it");
            sandbox.paused(&stop.id, sandbox.memory_with(&id, Some(stored.root), disk));
            control.keep_image(&sandbox.id, captured.image.clone());
        };
        let instant = Instant::of(volume, self.epoch).await?;
        control.store_instant(&self.id, instant, Reason::Stop, Some(&stored.ticket), paused).await
    }

    /// Gets all that the guest has written onto the disk, and keeps it from writing more.
    async fn quieten(&mut self, guest: &Guest, volume: &Volume, stop: &Stop) -> Result<Option<Frozen>> {
        if let Some(Exit::PowerOff | Exit::Reboot) = guest.machine.exited().now_or_never() {
            return Ok(None);
        }
        // A shortage of memory, or an attempt that was cut short, may have left it paused.
        drop(guest.machine.resume());
        if stop.shutdown && !self.spent {
            self.spent = true;
            let is_emulated = self.control.config.hypervisor == Hypervisor::Emulated;
            let grace = if is_emulated { EMULATED_GRACE } else { SHUTDOWN_GRACE };
            let limit = grace + QUIET_LIMIT;
            if let Err(error) = guest.ask("shut down", limit, |agent| agent.shutdown(grace)).await {
                tracing::warn!(sandbox = self.id, "stopping it as it is: {}", describe(&error));
            }
        }
        let frozen = tokio::select! {
            frozen = guest.ask("freeze its file system", FREEZE_LIMIT, |agent| agent.freeze()) => frozen,
            () = gone_quiet(volume) => Err(Error::Silent { task: "answer", seconds: QUIET_LIMIT.as_secs() }),
            () = self.control.memory_runs_out(), if stop.reason == PRESSURE => Err(Error::Insatiable),
            () = out_of_space(volume) => match stop.forced {
                true => Err(Error::HostFull),
                false => return Err(Error::HostFull),
            },
        };
        let paused = guest.pause_or_kill().await;
        match frozen {
            Err(Error::Ended(Exit::PowerOff | Exit::Reboot)) => Ok(None),
            Ok(frozen) => {
                paused
                    .inspect_err(|error| tracing::debug!(sandbox = self.id, "frozen but not paused: {error}"))
                    .ok();
                Ok(Some(frozen))
            }
            Err(error) => Err(error),
        }
    }
}
