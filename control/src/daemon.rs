//! The beginning and the end of a daemon: taking up what an earlier one left, and saving everything first.

use std::collections::HashSet;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::{join_all, try_join_all};
use slipway_blockstore::Store;

use slipway_vmm::Launcher;

use crate::catalog::SqlCatalog;

use crate::fleet::Joining;
use crate::machines::UNCLAIMED;
use crate::recovery::Recorder;
use crate::spares::Spares;
use crate::templates::Templates;
use crate::{
    Config, Control, Error, Goal, HostMemory, Hypervisor, Result, Sandbox, State, StopRequest, StopStatus,
};
use crate::{database, describe, home};

#[derive(Debug)]
pub struct Status {
    pub host: String,
    pub hypervisor: Hypervisor,
    pub running: usize,
    pub spares: usize,
    pub spares_per_template: usize,
    pub memory_available: u64,
    pub memory_reserve: u64,
}

impl Control {
    /// Opens a home. Its sandboxes are in their true state when this returns.
    pub async fn open(config: Config) -> Result<Arc<Self>> {
        let home = &config.home;
        for folder in [home.path().to_owned(), home.templates(), home.machines(), home.consoles()] {
            home::private_folder(&folder)?;
        }
        // A daemon that was just killed may not have let go yet.
        let lock = home.lock(home::CONTROL_LOCK)?;
        let launcher =
            (config.hypervisor != Hypervisor::None).then(|| Launcher::new("/proc/self/exe")).transpose()?;
        let headroom = crate::headroom::Headroom::open(&home.path().join("headroom"))?;
        let store = config.store()?;
        let database = database::open(&config).await?;
        let joining = Joining::begin(&config, &home.host_id()?, &database).await?;
        let store = Store::open(store, Arc::new(SqlCatalog::new(database.clone()))).await?;
        let images = config.editions().current()?;
        let fleet = match joining {
            Some(joining) => Some(joining.finish(&config, &database).await?),
            None => None,
        };
        let control = Arc::new(Self {
            fleet,
            host: home.host_id()?,
            recorder: Recorder::new(store.clone(), database.clone(), home.host_id()?),
            store,
            database,
            edition: crate::edition::Current::new(images.clone()),
            metrics: Default::default(),
            probes: Default::default(),
            launcher,
            network: crate::network::open(&config)?,
            ssh_endpoints: Default::default(),
            memory: HostMemory::find()?,
            templates: Templates::open_folder(home.templates(), images.edition())?,
            memories: Default::default(),
            origins: Default::default(),
            spares: Spares::new(config.settings.spares),
            starts: Default::default(),
            slots: Default::default(),

            locks: Default::default(),
            commands: Default::default(),
            disks: Default::default(),
            upkeep: Default::default(),
            alarm: Default::default(),
            named_uses: Default::default(),
            headroom,
            teams: Default::default(),
            closing: AtomicBool::new(false),
            config,
            _lock: lock,
        });
        control.begin_recording().await?;
        control.begin_lease().await?;
        control.admit_operator().await?;
        control.prune_origins().await?;
        control.recover_named().await?;
        crate::images::clear_imports(&control.config.home.imports())?;
        control.note_outage();
        control.recover().await?;
        control.begin_teams();
        control.begin_fleet();
        control.take_up_commands().await?;
        tokio::spawn(control.clone().keep_writing_commands());
        control.recover_disks().await?;
        tokio::spawn(control.clone().keep_collecting());
        tokio::spawn(control.clone().keep_spares());
        tokio::spawn(control.clone().guard_memory());
        tokio::spawn(control.clone().keep_retention());
        Ok(control)
    }

    /// Gives each sandbox on this host its runner, and ends whatever belongs to none.
    async fn recover(self: &Arc<Self>) -> Result<()> {
        let records: Vec<String> = sqlx::query_scalar("SELECT record FROM sandboxes WHERE host = $1")
            .bind(&self.host)
            .fetch_all(&self.database)
            .await?;
        let mut sandboxes =
            records.iter().map(|record| serde_json::from_str(record)).collect::<Result<Vec<Sandbox>, _>>()?;
        // Their rows follow, once they have their runners.
        sandboxes.iter_mut().for_each(Sandbox::carry_on);
        let wanted: HashSet<String> = sandboxes.iter().map(Sandbox::incarnation).collect();
        let machines = home::names(&self.config.home.machines())?;
        let unwanted = machines.iter().filter(|name| !wanted.contains(*name));
        try_join_all(unwanted.map(|name| self.end_unwanted(name))).await?;
        for name in
            home::names(&self.config.home.consoles())?.iter().filter(|name| name.starts_with(UNCLAIMED))
        {
            home::remove_if_present(&self.console_of(name))?;
        }
        for volume in self.store.volumes().iter().filter(|volume| !wanted.contains(*volume)) {
            if self.is_outworn(volume).await? && !self.is_stray(volume).await? {
                self.store.discard(volume).await?;
            }
        }
        join_all(sandboxes.iter().map(|sandbox| self.take_up(sandbox)))
            .await
            .into_iter()
            .collect::<Result<()>>()?;
        for slot in self.slots.all() {
            // A sandbox whose machine is gone is about to be recorded as lost.
            slot.until(|held| (held.record.state != State::Ready || held.guest.is_some()).then_some(()))
                .await;
        }
        for sandbox in sandboxes.iter().filter(|sandbox| sandbox.state == State::Ready) {
            let has_guest = self.slot(&sandbox.id).is_some_and(|slot| slot.read(|held| held.guest.is_some()));
            if let Some(comeback) = sandbox.comeback_at_boot(&self.host).filter(|_| !has_guest) {
                let owe =
                    |now: &mut Sandbox| now.comeback = Some(comeback).filter(|_| now.state == State::Error);
                self.apply(&sandbox.id, owe).await?;
            }
        }
        Ok(())
    }

    async fn end_unwanted(&self, name: &str) -> Result<()> {
        match self.reconnect_machine(name).await? {
            Some(machine) if self.is_stray(name).await? => self.end_stray(machine).await,
            Some(machine) => machine.end().await,
            None => Ok(()),
        }
    }

    /// Whether an overlay is known to hold nothing of worth. One that the database knows nothing of is kept:
    /// the database may be the one that is out of date.
    async fn is_outworn(&self, volume: &str) -> Result<bool> {
        Ok(match volume.split_once('.') {
            Some(("origin", _)) => true,
            Some((id, epoch)) => self
                .record(id)
                .await?
                .is_some_and(|record| epoch.parse().is_ok_and(|epoch: u32| epoch < record.epoch)),
            None => false,
        })
    }

    pub fn status(&self) -> Result<Status> {
        Ok(Status {
            host: self.host.clone(),
            hypervisor: self.config.hypervisor,
            running: self
                .slots
                .all()
                .iter()
                .filter(|slot| slot.read(|held| held.record.state.is_active()))
                .count(),
            spares: self.spares.count(),
            spares_per_template: self.config.settings.spares,
            memory_available: self.memory.available()?,
            memory_reserve: self.memory_reserve(),
        })
    }

    /// Saves and stops every sandbox, and refuses starts from then on. The next daemon starts the always-on ones
    /// again. If a disk cannot be saved, its sandbox runs on and so should the daemon.
    pub async fn stop_all(self: &Arc<Self>) -> Result<()> {
        self.closing.store(true, Ordering::SeqCst);
        self.spares.clear().await;
        self.stop_all_disks().await.inspect_err(|_| self.closing.store(false, Ordering::SeqCst))?;
        while let slots = self.slots.all()
            && !slots.is_empty()
        {
            let stops = slots.iter().map(|slot| async {
                let record = slot.record();
                if record.state == State::Deleted {
                    slot.closed().await;
                    return Ok(());
                }
                let stop = |sandbox: &mut Sandbox| {
                    let pauses =
                        sandbox.stop().is_some_and(|stop| stop.memory && stop.status != StopStatus::Failing);
                    if !pauses && sandbox.state != State::Archived {
                        let comeback = sandbox.comeback_at_boot(&self.host);
                        sandbox.request_stop(StopRequest::default(), "the daemon stopped");
                        sandbox.comeback = comeback;
                    }
                };
                self.wait(self.apply_held(&record.id, record.epoch, stop).await?, Goal::Stopped, None, drop)
                    .await
                    .map(drop)
            });
            let settled = |error: &Error| {
                matches!(
                    error,
                    Error::Refused { code: "not_found" | "stop_superseded", .. } | Error::Fenced { .. }
                )
            };
            let outcomes = join_all(stops).await;
            let problems: Vec<String> = outcomes
                .iter()
                .filter_map(|outcome| outcome.as_ref().err())
                .filter(|error| !settled(error))
                .map(|error| describe(error))
                .collect();
            if !problems.is_empty() {
                self.closing.store(false, Ordering::SeqCst);
                return Err(Error::conflict("stop_failing", problems.join("; ")));
            }
        }
        Ok(())
    }

    /// Call it last. Sandboxes that still run carry on, for the next daemon to take up.
    pub async fn close(&self) {
        self.closing.store(true, Ordering::SeqCst);
        self.spares.clear().await;
        if let Err(error) = self.stop_all_disks().await {
            tracing::error!("{}", describe(&error));
        }
        self.finish_commands().await;
        self.flush_journal().await;
        self.finish_recording().await;
        self.store.close().await;
        self.end_lease().await;
        self.database.close().await;
    }
}
