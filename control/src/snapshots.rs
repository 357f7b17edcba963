//! The history of a sandbox or a disk: one row for each save that changed it. `retention` thins it.

use std::sync::Arc;

use jiff::Timestamp;
use slipway_blockstore::{Domain, Root};
use sqlx::Row;
use sqlx::any::AnyRow;

use crate::change::Change;
use crate::database::{Transaction, now, timestamp};
use crate::lookup::Select;
use crate::retention::Tier;
use crate::save::Reason;
use crate::{Caller, Control, Deletion, Error, Page, Paging, Result, ids};

#[derive(Debug, Clone)]
pub struct Snapshot {
    pub id: String,
    pub owner: String,
    /// The id of its sandbox or disk.
    pub of: String,
    /// Counts from 1 within that history.
    pub generation: u32,
    pub root: Root,
    /// What made it.
    pub reason: String,
    /// What it added to the store.
    pub stored_bytes: u64,
    /// The instant that it holds.
    pub created_at: Timestamp,
    /// When retention drops it. The newest has no such time.
    pub expires_at: Option<Timestamp>,
}

impl Snapshot {
    pub(crate) fn new(owner: &str, of: &str, generation: u32, root: Root, reason: &str) -> Self {
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            owner: owner.into(),
            of: of.into(),
            generation,
            root,
            reason: reason.into(),
            stored_bytes: 0,
            created_at: now(),
            expires_at: None,
        }
    }

    pub fn domain(&self) -> Domain {
        Domain::named(&self.owner)
    }

    /// Holds its row until the transaction ends, so that its root may be copied to another.
    pub(crate) async fn hold(&self, transaction: &mut Transaction) -> Result<()> {
        for statement in [
            "UPDATE snapshots SET id = id WHERE id = $1",
            "UPDATE named_snapshots SET id = id WHERE snapshot = $1",
        ] {
            if sqlx::query(statement).bind(&self.id).execute(&mut **transaction).await?.rows_affected() == 1 {
                return Ok(());
            }
        }
        Err(Error::not_found("snapshot", &self.id))
    }
}

impl Change {
    /// Makes `root` the sandbox's disk and its newest snapshot.
    pub(crate) fn next_snapshot(&mut self, root: Root, reason: Reason) -> Snapshot {
        let snapshot = Snapshot::new(&self.owner, &self.id, self.generation + 1, root, reason.name());
        (self.root, self.snapshot) = (Some(root), Some(snapshot.id.clone()));
        self.generation = snapshot.generation;
        snapshot
    }
}

impl Control {
    /// Adds the newest snapshot of a history, in a transaction that holds the row of its sandbox or disk.
    pub(crate) async fn add_snapshot(
        &self,
        transaction: &mut Transaction,
        snapshot: &Snapshot,
    ) -> Result<()> {
        self.supersede(transaction, snapshot).await?;
        self.insert_snapshot(transaction, snapshot, None).await
    }

    /// One that has a `tier` from the start is never the newest.
    pub(crate) async fn insert_snapshot(
        &self,
        transaction: &mut Transaction,
        snapshot: &Snapshot,
        tier: Option<Tier>,
    ) -> Result<()> {
        sqlx::query(
            "INSERT INTO snapshots (id, owner, sandbox, generation, root, reason, stored_bytes, created_at, \
             tier, superseded_at) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
        )
        .bind(&snapshot.id)
        .bind(&snapshot.owner)
        .bind(&snapshot.of)
        .bind(i64::from(snapshot.generation))
        .bind(snapshot.root.to_string())
        .bind(&snapshot.reason)
        .bind(snapshot.stored_bytes as i64)
        .bind(snapshot.created_at.as_millisecond())
        .bind(tier.map(Tier::name))
        .bind(tier.map(|_| snapshot.created_at.as_millisecond()))
        .execute(&mut **transaction)
        .await?;
        Ok(())
    }

    fn read_snapshot(&self, row: &AnyRow) -> Result<Snapshot> {
        let tier = row.try_get::<Option<String>, _>("tier")?.and_then(|name| Tier::named(&name));
        let superseded = tier.zip(row.try_get::<Option<i64>, _>("superseded_at")?);
        Ok(Snapshot {
            id: row.try_get("id")?,
            owner: row.try_get("owner")?,
            of: row.try_get("sandbox")?,
            generation: row.try_get::<i64, _>("generation")? as u32,
            root: row.try_get::<String, _>("root")?.parse()?,
            reason: row.try_get("reason")?,
            stored_bytes: row.try_get::<i64, _>("stored_bytes")? as u64,
            created_at: timestamp(row.try_get("created_at")?),
            expires_at: superseded.and_then(|(tier, at)| self.retention().of(tier).until(timestamp(at))),
        })
    }

    /// One of a caller's snapshots by its id, or a named snapshot by its id or name.
    pub async fn snapshot(&self, caller: &Caller, id: &str) -> Result<Snapshot> {
        let query = sqlx::query("SELECT * FROM snapshots WHERE id = $1 AND owner = $2");
        match query.bind(id).bind(&caller.account).fetch_optional(&self.database).await? {
            Some(row) => self.visible(caller, self.read_snapshot(&row)?).await,
            None => self.named(caller, id).await?.snapshot(),
        }
    }

    /// A sandbox's snapshot is shown to those who see the sandbox.
    async fn visible(&self, caller: &Caller, snapshot: Snapshot) -> Result<Snapshot> {
        let hidden = ids::is_sandbox(&snapshot.of)
            && !self.record(&snapshot.of).await?.is_some_and(|sandbox| caller.sees(&sandbox));
        if hidden { Err(Error::not_found("snapshot", &snapshot.id)) } else { Ok(snapshot) }
    }

    /// One of a sandbox's own snapshots.
    pub(crate) async fn snapshot_of(&self, caller: &Caller, sandbox: &str, id: &str) -> Result<Snapshot> {
        let snapshot = self.snapshot(caller, id).await?;
        if snapshot.of != sandbox {
            let message = format!("{id} is a snapshot of {}, not of {sandbox}", snapshot.of);
            return Err(Error::invalid("wrong_snapshot", message));
        }
        Ok(snapshot)
    }

    /// The snapshots of one sandbox or disk, which the caller has been found to see.
    pub async fn history_of(&self, of: &str, paging: &Paging) -> Result<Page<Snapshot>> {
        let mut select = Select::new("SELECT * FROM snapshots WHERE sandbox = ");
        select.text(of);
        self.page_of_snapshots(select, paging).await
    }

    /// The snapshots of all a caller's sandboxes.
    pub async fn snapshots(&self, caller: &Caller, paging: &Paging) -> Result<Page<Snapshot>> {
        let mut select = Select::new(
            "SELECT * FROM snapshots WHERE EXISTS \
             (SELECT 1 FROM sandboxes WHERE sandboxes.id = snapshots.sandbox AND state <> 'deleted') AND owner = ",
        );
        select.text(&caller.account);
        self.page_of_snapshots(select, paging).await
    }

    async fn page_of_snapshots(&self, select: Select, paging: &Paging) -> Result<Page<Snapshot>> {
        let read = |row: &AnyRow| self.read_snapshot(row);
        select.page(&self.database, paging, read, |found: &Snapshot| (found.created_at, &found.id)).await
    }

    /// Saves a sandbox's disk now. If nothing has changed since its newest snapshot, that one is the result.
    pub async fn take_snapshot(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<Snapshot> {
        let sandbox = self.find(caller, id).await?;
        sandbox.ensure_snapshots()?;
        sandbox.ensure_not_stranded()?;
        let id = sandbox.id;
        if let Some(slot) = self.slot(&id) {
            self.save(&slot, Reason::Taken).await?;
        }
        let mut change = self.edit_for(caller, &id).await?;
        let snapshot = self.present_snapshot(&mut change).await?;
        change.commit().await?;
        self.acknowledge(&format!("snapshot {snapshot} was taken")).await?;
        self.snapshot(caller, &snapshot).await
    }

    /// The id of the snapshot that holds a sandbox's saved disk. A disk that was only given gets one now.
    pub(crate) async fn present_snapshot(&self, change: &mut Change) -> Result<String> {
        if let Some(id) = &change.snapshot {
            return Ok(id.clone());
        }
        let root = change.saved_disk()?;
        let snapshot = change.next_snapshot(root, Reason::Taken);
        self.add_snapshot(&mut change.transaction, &snapshot).await?;
        Ok(snapshot.id)
    }

    /// Deletes one of a sandbox's snapshots, or all. A stopped sandbox that loses its newest goes back to the
    /// one before, and with none left its disk is gone.
    pub async fn delete_snapshots(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &str,
        only: Option<&str>,
    ) -> Result<Vec<Deletion>> {
        let mut change = self.edit_for(caller, sandbox).await?;
        let id = change.id.clone();
        // Thinning must not take the one that this falls back to.
        let hold = sqlx::query("UPDATE snapshots SET id = id WHERE sandbox = $1");
        hold.bind(&id).execute(&mut *change.transaction).await?;
        let query = match only {
            Some(only) => {
                sqlx::query_scalar("DELETE FROM snapshots WHERE id = $1 AND sandbox = $2 RETURNING id")
                    .bind(only)
            }
            None => sqlx::query_scalar("DELETE FROM snapshots WHERE sandbox = $1 RETURNING id"),
        };
        let deleted: Vec<String> = query.bind(&id).fetch_all(&mut *change.transaction).await?;
        if change.snapshot.take_if(|newest| deleted.contains(newest)).is_some() && !change.is_held() {
            self.fall_back(&mut change).await?;
        }
        let mut deletions = Vec::new();
        for target in deleted {
            let at = now();
            let deletion =
                Deletion { id: ids::hex::<16>("bdop_"), target, requested_at: at, completed_at: Some(at) };
            sqlx::query("INSERT INTO deletions (id, owner, target, requested_at, completed_at) VALUES ($1, $2, $3, $4, $4)")
                .bind(&deletion.id)
                .bind(&caller.account)
                .bind(&deletion.target)
                .bind(at.as_millisecond())
                .execute(&mut *change.transaction)
                .await?;
            deletions.push(deletion);
        }
        change.commit().await?;
        self.upkeep.expect(crate::upkeep::Garbage::Erased);
        self.acknowledge("the snapshots were deleted").await?;
        Ok(deletions)
    }

    async fn fall_back(&self, change: &mut Change) -> Result<()> {
        let newest = sqlx::query(
            "UPDATE snapshots SET tier = NULL, superseded_at = NULL \
             WHERE sandbox = $1 AND generation = (SELECT MAX(generation) FROM snapshots \
             WHERE sandbox = $1 AND reason <> $2) RETURNING *",
        );
        let Some(row) = newest
            .bind(change.id.clone())
            .bind(crate::STRANDED)
            .fetch_optional(&mut *change.transaction)
            .await?
        else {
            change.lose_disk();
            return Ok(());
        };
        let newest = self.read_snapshot(&row)?;
        change.root = Some(newest.root.grown(change.size.disk_bytes())?);
        (change.snapshot, change.saved_at) = (Some(newest.id), Some(newest.created_at));
        change.memory = None;
        Ok(())
    }
}
