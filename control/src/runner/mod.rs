//! The task that makes one sandbox what its record says. It alone owns the machine and the open disk, so a
//! sandbox never has two, and it keeps nothing that a later daemon could not learn from the record.

mod start;
mod stop;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use slipway_blockstore::{Root, Volume};
use slipway_net::Policy;
use slipway_vmm::{Exit, Machine};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::start::start_of;
use crate::database::now;
use crate::fleet::News;
use crate::guest::Guest;
use crate::machines::Launched;
use crate::save::Reason;
use crate::slot::Slot;
use crate::{Control, Error, Result, Sandbox, State, StopRequest, describe, home};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);

pub(crate) struct Runner {
    control: Arc<Control>,
    slot: Slot,
    id: String,
    /// The epoch that the machine and the overlay belong to, and their name in it.
    epoch: u32,
    incarnation: String,
    machine: Option<Launched>,
    saver: Option<AbortOnDropHandle<()>>,
    /// Its services have been shut down, so the machine cannot go back to work.
    spent: bool,
    /// Its machine came from an earlier daemon, and has not been given its links yet.
    unlinked: bool,
    /// Why this start cannot use the saved memory.
    lost_memory: Option<String>,
    /// The record's, as of the machine's start. A later one asks for another machine.
    reset_at: Option<Timestamp>,
}

impl Runner {
    pub(crate) fn new(control: Arc<Control>, slot: Slot) -> Self {
        let record = slot.record();
        Self {
            control,
            slot,
            incarnation: record.incarnation(),
            id: record.id,
            epoch: record.epoch,
            machine: None,
            saver: None,
            spent: false,
            unlinked: false,
            lost_memory: None,
            reset_at: record.reset_at,
        }
    }

    pub(crate) async fn run(mut self) {
        let slot = self.slot.clone();
        tokio::select! {
            biased;
            () = slot.until(|held| held.evicted.then_some(())) => {}
            () = self.work() => {}
        }
        if slot.read(|held| held.evicted) {
            self.abandon().await;
        }
    }

    /// Ends the machine of a sandbox that has gone on elsewhere, and leaves its overlay to be saved apart.
    async fn abandon(&mut self) {
        self.saver = None;
        self.slot.set(|held| (held.guest, held.gateway) = (None, None));
        if let Some(launched) = self.machine.take()
            && let Err(error) = self.control.end_stray(launched).await
        {
            tracing::error!(sandbox = self.id, "ending its old machine: {}", describe(&error));
        }
        self.slot.set(|held| held.volume = None);
        self.control.hear(News::Strays);
    }

    async fn apply(&self, event: impl FnOnce(&mut Sandbox)) -> Result<Sandbox> {
        self.control.apply_held(&self.id, self.epoch, event).await
    }

    async fn work(&mut self) {
        let mut retry = FIRST_RETRY;
        while !self.slot.read(|held| held.closed) {
            let error = match self.step().await {
                Err(Error::Fenced { .. }) if self.slot.read(|held| held.record.epoch != self.epoch) => {
                    // It was resumed while this was letting go of it.
                    continue;
                }
                Err(error) => error,
                Ok(()) => {
                    retry = FIRST_RETRY;
                    continue;
                }
            };
            tracing::error!(sandbox = self.id, "trying again in {retry:?}: {}", describe(&error));
            let seen = self.slot.read(|held| held.record.updated_at);
            let _ =
                tokio::time::timeout(retry, self.slot.until_record(|record| record.updated_at != seen)).await;
            retry = LAST_RETRY.min(retry * 2);
        }
    }

    async fn step(&mut self) -> Result<()> {
        let record = self.slot.record();
        if record.epoch != self.epoch {
            self.let_go().await?;
            (self.epoch, self.incarnation) = (record.epoch, record.incarnation());
        }
        if record.state.is_active()
            && let Err(error) = self.relink(&record).await
        {
            self.control.note_failed_save(&self.id, &error).await;
            return Err(error);
        }
        match record.state {
            State::Provisioning | State::Cloning => self.start(record).await,
            State::Ready => self.serve(&record).await,
            State::Archiving => self.stop(&record).await,
            State::Archived => self.leave(State::Archived).await,
            State::Error => self.salvage(&record).await,
            State::Deleted => self.erase().await,
        }
    }

    /// Finds the machine that an earlier daemon left running.
    pub(crate) async fn reconnect(&mut self) -> Result<()> {
        let record = self.slot.record();
        self.machine = self.control.reconnect_machine(&self.incarnation).await?;
        self.unlinked = true;
        if record.state.is_active() {
            // Its first step tries again.
            let _ = self.relink(&record).await;
        }
        if record.state == State::Ready {
            self.slot.set(|held| held.guest = self.guest());
        }
        Ok(())
    }

    /// Gives a machine that was taken up its disk and its network again.
    async fn relink(&mut self, record: &Sandbox) -> Result<()> {
        let alive = |guest: &Guest| guest.machine.exited().now_or_never() != Some(Exit::Killed);
        if let (true, Some(Guest { machine }), Some(root)) =
            (self.unlinked, self.guest().filter(alive), record.root)
        {
            let (_, disk) = self.link_disk(record, root).await?;
            self.plug(&machine, disk).await?;
            // The daemon may have died in the middle of a stop, with the guest paused.
            match machine.resume().await {
                Ok(()) | Err(slipway_vmm::Error::Ended) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.unlinked = false;
        Ok(())
    }

    fn guest(&self) -> Option<Guest> {
        self.machine.as_ref().map(|launched| Guest { machine: launched.machine.clone() })
    }

    /// Opens the disk, with whatever overlay it has here, for a machine to use.
    async fn link_disk(&mut self, record: &Sandbox, root: Root) -> Result<(Volume, OwnedFd)> {
        let (volume, link) = match self.slot.read(|held| held.volume.clone()) {
            Some((volume, _)) => (volume.clone(), volume.link().await?),
            None => self.control.store.attach(&self.incarnation, record.domain(), root).await?,
        };
        self.slot.set(|held| held.volume = Some((volume.clone(), self.epoch)));
        let saving = || self.control.clone().tend(self.slot.clone(), volume.clone(), self.epoch);
        self.saver.get_or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(saving())));
        Ok((volume, link))
    }

    /// Opens the disk only to save it. A sandbox that never got one has nothing to save.
    async fn open_disk(&mut self, record: &Sandbox) -> Result<Option<Volume>> {
        let Some(root) = record.root else { return Ok(None) };
        if let Some((volume, _)) = self.slot.read(|held| held.volume.clone()) {
            return Ok(Some(volume));
        }
        let volume = self.control.store.volume(&self.incarnation, record.domain(), root).await?;
        self.slot.set(|held| held.volume = Some((volume.clone(), self.epoch)));
        Ok(Some(volume))
    }

    /// Hands the machine its disk and network. The requests are on their way before this is awaited.
    fn plug(&mut self, machine: &Machine, disk: OwnedFd) -> impl Future<Output = Result<()>> + use<> {
        let disk = machine.attach_disk(disk);
        let network =
            self.control.network.gateway(Policy::Deny).map_err(Error::Network).map(|(gateway, link)| {
                // In one step, so that no change of policy falls in between.
                self.slot.set(|held| {
                    held.gateway.insert(Arc::new(gateway)).set_policy(held.record.network.outbound.clone())
                });
                machine.attach_net(link)
            });
        async {
            disk.await?;
            Ok(network?.await?)
        }
    }

    async fn serve(&mut self, record: &Sandbox) -> Result<()> {
        let Some(guest) = self.guest() else { return self.fail("its machine was lost".into()).await };
        let deadline = async {
            let Some(stop_at) = record.stop_at else { return std::future::pending().await };
            tokio::time::sleep(Timestamp::now().duration_until(stop_at).try_into().unwrap_or_default()).await;
        };
        let exit = tokio::select! {
            biased;
            () = self.slot.until_record(|now| now.state != State::Ready || now.stop_at != record.stop_at) => return Ok(()),
            exit = guest.machine.exited() => exit,
            never = self.control.see_to_setup(record, &guest) => match never {},
            () = deadline => {
                let expire = |sandbox: &mut Sandbox| if sandbox.stop_at.is_some_and(|at| at <= now()) {
                    sandbox.request_stop(StopRequest::default(), "auto-stop");
                };
                return self.apply(expire).await.map(drop);
            }
        };
        self.slot.set(|held| held.guest = None);
        match exit {
            Exit::Reboot => drop(self.apply(Sandbox::rebooted).await?),
            Exit::PowerOff => {
                let stop =
                    |sandbox: &mut Sandbox| sandbox.request_stop(StopRequest::default(), "powered off");
                self.apply(stop).await?;
                return Ok(());
            }
            lost => self.fail(format!("its machine was lost: {lost}")).await?,
        }
        self.end_machine().await
    }

    async fn fail(&self, why: String) -> Result<()> {
        tracing::warn!(sandbox = self.id, "{why}");
        self.control
            .metrics
            .lost_machines
            .inc_by(self.slot.read(|held| held.record.state == State::Ready).into());
        self.apply(|sandbox| sandbox.failed(why)).await.map(drop)
    }

    /// Saves what a lost machine had flushed, so that this host need not keep it.
    async fn salvage(&mut self, record: &Sandbox) -> Result<()> {
        self.end_machine().await?;
        if let Some(volume) = self.open_disk(record).await? {
            let saved = tokio::select! {
                biased;
                () = self.slot.until_record(|now| now.state != State::Error) => return Ok(()),
                saved = self.control.store_volume(&self.id, &volume, self.epoch, Reason::Salvage, |_| {}) => saved,
            };
            if let Err(error) = &saved {
                self.control.note_failed_save(&self.id, error).await;
            }
            saved?;
        }
        self.leave(State::Error).await
    }

    /// Gives up a sandbox whose disk is saved, unless it has left `state` meanwhile.
    async fn leave(&mut self, state: State) -> Result<()> {
        self.let_go().await?;
        if self.slot.read(|held| held.record.saved_memory().is_some()) {
            // A pause ends in the commit of its save, and is waited for until the host lets go.
            self.control.recorded().await?;
        }
        let release = |sandbox: &mut Sandbox| {
            if sandbox.state == state {
                sandbox.released();
            }
        };
        self.apply(release).await.map(drop)
    }

    async fn erase(&mut self) -> Result<()> {
        self.let_go().await?;
        home::remove_if_present(&self.control.console_of(&self.id))?;
        self.control.erase_history(&self.id).await?;
        self.control.headroom.make_room();
        let mut transaction = self.control.database.begin().await?;
        for statement in [
            "DELETE FROM sandboxes WHERE id = $1",
            "DELETE FROM snapshots WHERE sandbox = $1",
            "DELETE FROM labels WHERE sandbox = $1",
        ] {
            sqlx::query(statement).bind(&self.id).execute(&mut *transaction).await?;
        }
        sqlx::query("UPDATE deletions SET completed_at = $2 WHERE target = $1")
            .bind(&self.id)
            .bind(now().as_millisecond())
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await?;
        self.control.upkeep.expect(crate::upkeep::Garbage::Erased);
        self.control.slots.close(&self.id);
        Ok(())
    }

    async fn end_machine(&mut self) -> Result<()> {
        self.slot.set(|held| (held.guest, held.gateway) = (None, None));
        (self.spent, self.unlinked) = (false, false);
        match self.machine.take() {
            Some(launched) => launched.end().await,
            None => Ok(()),
        }
    }

    /// Ends the machine and erases the overlay, saved or not.
    async fn let_go(&mut self) -> Result<()> {
        if self.slot.read(|held| held.evicted) {
            return Err(Error::Fenced { id: self.id.clone() });
        }
        self.saver = None;
        self.end_machine().await?;
        self.slot.set(|held| held.volume = None);
        Ok(self.control.store.discard(&self.incarnation).await?)
    }
}
