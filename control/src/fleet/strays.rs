//! What a host still has of sandboxes and disks that went on without it.
//!
//! The transaction that takes one from its host adds a row to `strays`, which keeps what the overlay lies over from
//! collection. The host, whenever it hears of that, saves the overlay as a snapshot that is in the history but never
//! the present disk. Only then is the overlay erased.

use std::sync::Arc;
use std::time::Duration;

use slipway_blockstore::{Domain, Root, SaveOptions, Saved};

use super::News;
use crate::database::{Transaction, now};
use crate::machines::Launched;
use crate::retention::Tier;
use crate::upkeep::Garbage;
use crate::{Control, Error, Guest, Result, Sandbox, Snapshot, State, catalog, describe, home, ids};

/// The reason of such a snapshot.
pub const STRANDED: &str = "stranded";
const SYNC_LIMIT: Duration = Duration::from_secs(60);

/// What a host has of a sandbox or a disk.
pub(crate) struct Holding {
    host: String,
    volume: String,
    subject: String,
    owner: String,
    /// `None` if its overlay has nothing worth keeping.
    root: Option<String>,
}

impl Holding {
    async fn leave_behind(&self, transaction: &mut Transaction) -> Result<()> {
        let add = "INSERT INTO strays (host, volume, subject, owner, root) VALUES ($1, $2, $3, $4, $5) \
                   ON CONFLICT DO NOTHING";
        let add = sqlx::query(add).bind(&self.host).bind(&self.volume).bind(&self.subject).bind(&self.owner);
        add.bind(self.root.as_deref()).execute(&mut **transaction).await?;
        News::Strays.send_with(transaction, &self.host).await
    }
}

impl Control {
    /// What another host has of a sandbox that this one is about to change.
    pub(crate) fn held_elsewhere(&self, sandbox: &Sandbox) -> Option<Holding> {
        let host = sandbox.host.as_ref().filter(|&host| self.fleet.is_some() && *host != self.host)?;
        let worth_keeping = sandbox.is_held() && sandbox.state != State::Deleted && !sandbox.ephemeral;
        Some(Holding {
            host: host.clone(),
            volume: sandbox.incarnation(),
            subject: sandbox.id.clone(),
            owner: sandbox.owner.clone(),
            root: sandbox.root.filter(|_| worth_keeping).map(|root| root.to_string()),
        })
    }

    /// The fleet's part of a record's commit. Says whether a running sandbox was taken from its host.
    pub(crate) async fn tell_holder(
        &self,
        transaction: &mut Transaction,
        before: Option<&Holding>,
        sandbox: &mut Sandbox,
    ) -> Result<bool> {
        if self.fleet.is_none() {
            return Ok(false);
        }
        if sandbox.host.is_some() && sandbox.state != State::Deleted {
            sandbox.last_host = sandbox.host.clone();
        }
        if let Some(before) = before {
            News::Sandbox(sandbox.id.clone()).send_with(transaction, &before.host).await?;
            if sandbox.host.as_ref() == Some(&before.host) {
                return Ok(false);
            }
            before.leave_behind(transaction).await?;
        }
        let volume = self.slot(&sandbox.id).and_then(|slot| slot.read(|held| held.volume.clone()));
        let volume = volume.filter(|(_, epoch)| *epoch == sandbox.epoch && sandbox.host.is_some());
        sandbox.base = volume.map(|(volume, _)| volume.base()).filter(|&base| Some(base) != sandbox.root);
        Ok(before.is_some_and(|before| before.root.is_some()))
    }

    /// Frees a disk from a host that is not up, as of its last save. Any other disk is left as it is.
    pub(crate) async fn take_disk_from_lost_host(&self, id: &str) -> Result<()> {
        if self.fleet.is_none() {
            return Ok(());
        }
        let mut transaction = self.database.begin().await?;
        let hold = sqlx::query_as(
            "UPDATE disks SET epoch = epoch + 1 WHERE id = $1 AND host <> $2 \
             AND host NOT IN (SELECT id FROM hosts WHERE state = 'up') RETURNING host, epoch - 1, owner, root",
        );
        let held: Option<(String, i64, String, String)> =
            hold.bind(id).bind(&self.host).fetch_optional(&mut *transaction).await?;
        let Some((host, epoch, owner, root)) = held else { return Ok(()) };
        let holding =
            Holding { host, volume: format!("{id}.{epoch}"), subject: id.into(), owner, root: Some(root) };
        holding.leave_behind(&mut transaction).await?;
        sqlx::query("UPDATE disks SET host = NULL, base_root = NULL WHERE id = $1")
            .bind(id)
            .execute(&mut *transaction)
            .await?;
        Ok(transaction.commit().await?)
    }

    pub(crate) async fn is_stray(&self, volume: &str) -> Result<bool> {
        let find = sqlx::query("SELECT volume FROM strays WHERE host = $1 AND volume = $2");
        Ok(find.bind(&self.host).bind(volume).fetch_optional(&self.database).await?.is_some())
    }

    /// Ends a machine whose sandbox has gone on without it, with what it had in memory written to its overlay.
    pub(crate) async fn end_stray(&self, launched: Launched) -> Result<()> {
        let guest = Guest { machine: launched.machine.clone() };
        drop(guest.machine.resume());
        if let Err(error) = guest.ask("sync", SYNC_LIMIT, |agent| agent.sync()).await {
            tracing::warn!("ending a stray machine without a sync: {}", describe(&error));
        }
        launched.end().await
    }

    pub(super) async fn settle_strays(self: &Arc<Self>) -> Result<()> {
        let own = sqlx::query_as("SELECT volume, subject, owner, root FROM strays WHERE host = $1");
        let own: Vec<(String, String, String, Option<String>)> =
            own.bind(&self.host).fetch_all(&self.database).await?;
        let mut outcome = Ok(());
        for (volume, subject, owner, root) in own {
            let stray = Holding { host: self.host.clone(), volume, subject, owner, root };
            outcome = outcome.and(self.settle_stray(&stray).await);
        }
        outcome
    }

    async fn settle_stray(self: &Arc<Self>, stray: &Holding) -> Result<()> {
        let wanted = if ids::is_sandbox(&stray.subject) {
            self.read_again(&stray.subject).await?;
            self.record(&stray.subject).await?.is_some_and(|sandbox| has_history(&sandbox))
        } else {
            self.end_session_on(&stray.subject, &stray.volume).await;
            let find = sqlx::query("SELECT id FROM disks WHERE id = $1").bind(&stray.subject);
            find.fetch_optional(&self.database).await?.is_some()
        };
        if let Some(root) =
            stray.root.as_ref().filter(|_| wanted && self.store.volumes().contains(&stray.volume))
        {
            // This fails for as long as the machine is still being ended.
            let volume =
                self.store.volume(&stray.volume, Domain::named(&stray.owner), root.parse::<Root>()?).await?;
            let saved = volume.save(SaveOptions::NOW).await?;
            if saved.changed() {
                self.keep_stray(stray, &saved).await?;
            }
        }
        self.store.discard(&stray.volume).await?;
        let settled = sqlx::query("DELETE FROM strays WHERE host = $1 AND volume = $2");
        settled.bind(&self.host).bind(&stray.volume).execute(&self.database).await?;
        self.upkeep.expect(Garbage::Aged);
        Ok(())
    }

    async fn keep_stray(self: &Arc<Self>, stray: &Holding, saved: &Saved) -> Result<()> {
        let add = async |transaction: &mut Transaction, generation: u32| {
            let kept = sqlx::query(
                "UPDATE strays SET root = NULL WHERE host = $1 AND volume = $2 AND root IS NOT NULL",
            );
            // Its base was a root only for as long as the row named it.
            if kept.bind(&self.host).bind(&stray.volume).execute(&mut **transaction).await?.rows_affected()
                == 0
            {
                return Err(Error::Fenced { id: stray.subject.clone() });
            }
            catalog::commit(transaction, saved.ticket()).await?;
            let snapshot = Snapshot::new(&stray.owner, &stray.subject, generation, saved.root(), STRANDED);
            let snapshot = Snapshot { stored_bytes: saved.figures().stored_bytes, ..snapshot };
            tracing::info!(of = stray.subject, snapshot.id, "keeping what this host had not saved");
            self.insert_snapshot(transaction, &snapshot, Some(Tier::Daily)).await
        };
        if ids::is_sandbox(&stray.subject) {
            let mut change = self.edit(&stray.subject).await?;
            if !has_history(&change) {
                return Ok(());
            }
            change.generation += 1;
            let generation = change.generation;
            add(&mut change.transaction, generation).await?;
            change.commit().await?;
        } else {
            let mut transaction = self.database.begin().await?;
            let raise = "UPDATE disks SET generation = generation + 1 WHERE id = $1 RETURNING generation";
            let generation: i64 =
                sqlx::query_scalar(raise).bind(&stray.subject).fetch_one(&mut *transaction).await?;
            add(&mut transaction, generation as u32).await?;
            transaction.commit().await?;
            self.record_soon();
        }
        self.alarm.no_later_than(self.retention().of(Tier::Daily).until(now()));
        Ok(())
    }

    /// Drops what this host has of snapshots, images and sandboxes that were erased, or have moved, elsewhere.
    pub(super) async fn forget_erased(&self) -> Result<()> {
        self.forget_derived().await?;
        let orphans = sqlx::query_scalar::<_, String>(
            "SELECT DISTINCT split_part(name, ' ', 1) FROM origins WHERE host = $1 \
             AND split_part(name, ' ', 1) NOT IN (SELECT id FROM images UNION VALUES ('image'), ('named'))",
        );
        for image in orphans.bind(&self.host).fetch_all(&self.database).await? {
            self.forget_origins_of(&image).await?;
            self.upkeep.expect(Garbage::Erased);
        }
        let mut consoles = home::names(&self.config.home.consoles())?;
        consoles.retain(|id| ids::is_sandbox(id) && self.slot(id).is_none());
        let outworn = sqlx::query_scalar::<_, String>(
            "SELECT console FROM unnest(string_to_array($2, ' ')) AS console WHERE NOT EXISTS (SELECT 1 FROM sandboxes \
             WHERE id = console AND expired_at IS NULL AND strpos(record, '\"last_host\":\"' || $1 || '\"') > 0)",
        );
        for id in outworn.bind(&self.host).bind(consoles.join(" ")).fetch_all(&self.database).await? {
            if self.slot(&id).is_none() {
                self.memories.forget(&id);
                home::remove_if_present(&self.console_of(&id))?;
            }
        }
        Ok(())
    }
}

fn has_history(sandbox: &Sandbox) -> bool {
    sandbox.state != State::Deleted && sandbox.data_expired_at.is_none()
}
