//! Saving a disk, while it is served and afterwards: store the instant, commit the row, then drop the overlay.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use slipway_blockstore::{Root, SaveOptions, Saved, Volume};
use sqlx::AssertSqlSafe;

use super::Disk;
use crate::database::{Dialect, now};
use crate::upkeep::Garbage;
use crate::{Caller, Control, Error, Page, Paging, Result, Snapshot, catalog, describe};

/// Before a failed save is tried again.
pub(super) const RETRY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reason {
    Minute,
    /// It is a snapshot of its own even if nothing has changed.
    Taken,
    Fork,
    Stop,
    /// What was flushed before the daemon died, or what could not be saved when serving ended.
    Salvage,
}

impl Reason {
    fn terms(self) -> (&'static str, SaveOptions) {
        // A disk may never be served for as long as a minute, and still needs compacting.
        let last = SaveOptions { compact: true, ..SaveOptions::LAST };
        match self {
            Self::Minute => ("minute", SaveOptions::ROUTINE),
            // Hashing on every core kept the disk's own writes waiting for a CPU: 4 ms at p99, against 0.13.
            Self::Taken => ("taken", SaveOptions { background: true, ..SaveOptions::NOW }),
            Self::Fork => ("fork", SaveOptions::NOW),
            Self::Stop => ("stop", last),
            Self::Salvage => ("salvage", last),
        }
    }
}

impl Control {
    /// Gives the snapshot, if it made one.
    pub(super) async fn save_disk(
        &self,
        disk: &Disk,
        volume: &Volume,
        reason: Reason,
    ) -> Result<Option<Snapshot>> {
        let asked_at = now();
        self.headroom.make_room();
        let saved = volume.save(reason.terms().1).await.inspect_err(|_| self.upkeep.expect(Garbage::Aged))?;
        let is_news =
            saved.changed() || reason == Reason::Taken || self.has_other_root(disk, saved.root()).await?;
        let snapshot = match is_news {
            true => Some(self.record_snapshot(disk, Some((&saved, volume.base())), reason, asked_at).await?),
            false => None,
        };
        saved.committed().await?;
        Ok(snapshot)
    }

    /// A commit whose answer was lost leaves the row ahead of the volume's base, and later writes may undo it.
    async fn has_other_root(&self, disk: &Disk, root: Root) -> Result<bool> {
        let after_commits = Dialect::of(&self.database).pick("", " FOR SHARE");
        let find = format!("SELECT root FROM disks WHERE id = $1 AND epoch = $2{after_commits}");
        let find = sqlx::query_scalar::<_, String>(AssertSqlSafe(find)).bind(&disk.id).bind(disk.epoch);
        Ok(find.fetch_optional(&self.database).await?.is_some_and(|known| known != root.to_string()))
    }

    /// Commits a save with the root that it lies over, or else the root that the disk has, as its newest snapshot.
    async fn record_snapshot(
        &self,
        disk: &Disk,
        saved: Option<(&Saved, Root)>,
        reason: Reason,
        at: Timestamp,
    ) -> Result<Snapshot> {
        let (saved, base) = saved.unzip();
        let root = saved.map_or(disk.root, Saved::root);
        self.headroom.make_room();
        let mut transaction = self.database.begin().await?;
        let generation: Option<i64> = sqlx::query_scalar(
            "UPDATE disks SET root = $3, saved_at = $4, generation = generation + 1, base_root = $5 \
             WHERE id = $1 AND epoch = $2 RETURNING generation",
        )
        .bind(&disk.id)
        .bind(disk.epoch)
        .bind(root.to_string())
        .bind(at.as_millisecond())
        .bind(base.filter(|_| self.fleet.is_some()).map(|base| base.to_string()))
        .fetch_optional(&mut *transaction)
        .await?;
        let moved = || {
            Error::conflict("disk_moved", format!("the disk {:?} was deleted or opened elsewhere", disk.name))
        };
        let generation = generation.ok_or_else(moved)?;
        if let Some(saved) = saved {
            catalog::commit(&mut transaction, saved.ticket()).await?;
        }
        let snapshot = Snapshot {
            stored_bytes: saved.map_or(0, |saved| saved.figures().stored_bytes),
            created_at: at,
            ..Snapshot::new(&disk.owner, &disk.id, generation as u32, root, reason.terms().0)
        };
        self.add_snapshot(&mut transaction, &snapshot).await?;
        transaction.commit().await?;
        self.record_soon();
        Ok(snapshot)
    }

    /// Saves what this host has of a held disk, and gives its root.
    pub(super) async fn catch_up(&self, disk: &Disk) -> Result<Root> {
        match self.disks.volume(&disk.id) {
            Some(volume) => self.save_disk(disk, &volume, Reason::Fork).await.map(|_| volume.base()),
            None if disk.host.is_some() => {
                let volume = self.store.volume(&disk.volume(), disk.domain, disk.root).await?;
                self.save_disk(disk, &volume, Reason::Salvage).await?;
                self.release_disk(disk).await.map(|()| volume.base())
            }
            None => Ok(disk.root),
        }
    }

    /// Ends this host's claim on a held disk, all of which is saved.
    pub(super) async fn release_disk(&self, disk: &Disk) -> Result<()> {
        self.store.discard(&disk.volume()).await?;
        self.headroom.make_room();
        let release =
            sqlx::query("UPDATE disks SET host = NULL, base_root = NULL WHERE id = $1 AND epoch = $2");
        release.bind(&disk.id).bind(disk.epoch).execute(&self.database).await?;
        self.acknowledge(&format!("the disk {:?} was saved", disk.name)).await
    }

    /// Saves the writes that are left of a disk that is no longer served, however many tries it takes.
    pub(super) async fn salvage_disk(self: Arc<Self>, id: String) {
        let salvage = || async {
            let (disk, _turn) = self.hold_disk(&id).await?;
            if disk.served { Ok(()) } else { self.catch_up(&disk).await.map(drop) }
        };
        let mut pause = RETRY;
        while let Err(error) = salvage().await
            && !matches!(error, Error::Refused { .. })
        {
            tracing::error!(disk = id, "its last writes are on this host only: {}", describe(&error));
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(RETRY * 12);
        }
    }

    /// Takes up the disks that an earlier daemon was serving.
    pub(crate) async fn recover_disks(self: &Arc<Self>) -> Result<()> {
        let query = sqlx::query_scalar("SELECT id FROM disks WHERE host = $1");
        for id in query.bind(&self.host).fetch_all(&self.database).await? {
            tokio::spawn(self.clone().salvage_disk(id));
        }
        Ok(())
    }

    /// Takes a snapshot now. It has every write that has been answered.
    pub async fn snapshot_disk(&self, caller: &Caller, name: &str) -> Result<Snapshot> {
        let snapshot = self.take_disk_snapshot(caller, name).await?;
        self.acknowledge(&format!("snapshot {} was taken", snapshot.id)).await.map(|()| snapshot)
    }

    async fn take_disk_snapshot(&self, caller: &Caller, name: &str) -> Result<Snapshot> {
        let (disk, _turn) = self.hold_disk(&self.find_disk(caller, name).await?.id).await?;
        if let Some(volume) = self.disks.volume(&disk.id) {
            let snapshot = self.save_disk(&disk, &volume, Reason::Taken).await?;
            return Ok(snapshot.expect("one that is asked for is always made"));
        }
        let disk = Disk { root: self.catch_up(&disk).await?, ..disk };
        self.record_snapshot(&disk, None, Reason::Taken, now()).await
    }

    pub async fn disk_snapshots(
        &self,
        caller: &Caller,
        name: &str,
        paging: &Paging,
    ) -> Result<Page<Snapshot>> {
        self.history_of(&self.find_disk(caller, name).await?.id, paging).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Site, on_both};

    on_both!(a_save_that_changes_nothing_undoes_a_commit_whose_answer_was_lost);

    async fn a_save_that_changes_nothing_undoes_a_commit_whose_answer_was_lost(site: Site) {
        let control = Control::open(site.config("")).await.unwrap();
        let caller = control.operator().await;
        let disk = control.create_disk(&caller, "d", 4096).await.unwrap();
        let volume = control.store.volume(&disk.volume(), disk.domain, disk.root).await.unwrap();
        assert!(control.save_disk(&disk, &volume, Reason::Minute).await.unwrap().is_none());

        let unheard = sqlx::query("UPDATE disks SET root = $1").bind(Root::empty(8192).unwrap().to_string());
        unheard.execute(&control.database).await.unwrap();
        control.save_disk(&disk, &volume, Reason::Minute).await.unwrap();
        assert_eq!(control.find_disk(&caller, "d").await.unwrap().root, disk.root);
    }
}
