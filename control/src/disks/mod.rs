//! Disks without a machine: making, finding, forking and deleting them.
//!
//! A disk is a row that holds a root. While its `host` is set, that host may have writes that the root lacks,
//! and only that host may change the root. Whatever reads or replaces a disk first takes its turn, then saves
//! those writes.

mod saving;
mod serving;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use jiff::Timestamp;
use parking_lot::Mutex;
use slipway_blockstore::{Domain, Reader, Root, Stored, Volume, Writer};
use sqlx::Row;
use sqlx::any::AnyRow;
use tokio::sync::OwnedMutexGuard;

pub use self::serving::{Serving, Session};
use crate::database::{Transaction, now, timestamp};
use crate::lookup::Select;
use crate::request::check_name;
use crate::upkeep::Garbage;
use crate::{Caller, Control, Error, Page, Paging, Result, catalog, ids};

const PREFIX: &str = "dk_";

#[derive(Debug, Clone)]
pub struct Disk {
    pub id: String,
    pub name: String,
    pub created_at: Timestamp,
    /// Every write before this is stored.
    pub saved_at: Timestamp,
    /// A host serves it, or has yet to save its last writes.
    pub host: Option<String>,
    pub served: bool,
    /// How much of it this host has, while it serves it.
    pub hydration_percent: Option<u8>,
    owner: String,
    domain: Domain,
    root: Root,
    epoch: i64,
}

impl Disk {
    pub fn size(&self) -> u64 {
        self.root.size()
    }

    /// The name of its overlays.
    fn volume(&self) -> String {
        format!("{}.{}", self.id, self.epoch)
    }
}

#[derive(Default)]
pub(crate) struct Disks {
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    served: Mutex<HashMap<String, (Arc<Session>, Volume)>>,
}

impl Disks {
    async fn turn(&self, id: &str) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(id).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(id.into(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    fn session(&self, id: &str) -> Option<Arc<Session>> {
        self.served.lock().get(id).map(|(session, _)| session.clone())
    }

    fn volume(&self, id: &str) -> Option<Volume> {
        self.served.lock().get(id).map(|(_, volume)| volume.clone())
    }

    fn read(&self, row: &AnyRow) -> Result<Disk> {
        let id: String = row.try_get("id")?;
        Ok(Disk {
            name: row.try_get("name")?,
            created_at: timestamp(row.try_get("created_at")?),
            saved_at: timestamp(row.try_get("saved_at")?),
            host: row.try_get("host")?,
            served: self.session(&id).is_some(),
            hydration_percent: self.volume(&id).map(|volume| volume.hydration().borrow().percent()),
            owner: row.try_get("owner")?,
            domain: row.try_get::<String, _>("domain")?.parse()?,
            root: row.try_get::<String, _>("root")?.parse()?,
            epoch: row.try_get("epoch")?,
            id,
        })
    }
}

/// A disk that is being imported. Dropping it leaves no disk, and what it had stored is collected.
pub struct Import {
    pub writer: Writer,
    name: String,
    unfinished: Unfinished,
}

struct Unfinished(Option<Arc<Control>>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.take().inspect(|control| control.upkeep.expect(Garbage::Erased));
    }
}

fn name_taken(name: &str) -> Error {
    Error::conflict(
        "name_taken",
        format!("there is already a disk {name:?}: remove it, or choose another name"),
    )
}

fn empty(size: u64) -> Result<Root> {
    match size {
        0 => Err(Error::invalid("invalid_size", "a disk cannot have a size of 0")),
        _ => Ok(Root::empty(size)?),
    }
}

impl Control {
    async fn try_find_disk(&self, caller: &Caller, name: &str) -> Result<Option<Disk>> {
        let query = sqlx::query("SELECT * FROM disks WHERE owner = $1 AND (name = $2 OR id = $2)");
        let row = query.bind(&caller.account).bind(name).fetch_optional(&self.database).await?;
        row.map(|row| self.disks.read(&row)).transpose()
    }

    /// A disk by its name or id.
    pub async fn find_disk(&self, caller: &Caller, name: &str) -> Result<Disk> {
        self.try_find_disk(caller, name).await?.ok_or_else(|| Error::not_found("disk", name))
    }

    /// A disk as it is once nothing else on this host is at work on it.
    async fn hold_disk(&self, id: &str) -> Result<(Disk, OwnedMutexGuard<()>)> {
        let turn = self.disks.turn(id).await;
        let row =
            sqlx::query("SELECT * FROM disks WHERE id = $1").bind(id).fetch_optional(&self.database).await?;
        let disk = self.disks.read(&row.ok_or_else(|| Error::not_found("disk", id))?)?;
        match &disk.host {
            Some(host) if *host != self.host => {
                let advice =
                    ", which is not up: wait for it, or go on from the last save with `slipway disk stop`";
                let advice = if self.is_up(host) { "" } else { advice };
                Err(Error::conflict(
                    "disk_in_use",
                    format!("the disk {:?} is open on {host}{advice}", disk.name),
                ))
            }
            _ => Ok((disk, turn)),
        }
    }

    pub async fn list_disks(&self, caller: &Caller, paging: &Paging) -> Result<Page<Disk>> {
        let mut select = Select::new("SELECT * FROM disks WHERE owner = ");
        select.text(&caller.account);
        select
            .page(&self.database, paging, |row| self.disks.read(row), |disk| (disk.created_at, &disk.id))
            .await
    }

    async fn check_new_name(&self, caller: &Caller, name: &str) -> Result<()> {
        check_name(name)?;
        if name.starts_with(PREFIX) || uuid::Uuid::try_parse(name).is_ok() {
            return Err(Error::invalid(
                "invalid_name",
                format!("a name cannot be {name:?}, which reads as an id"),
            ));
        }
        self.try_find_disk(caller, name).await?.map_or(Ok(()), |_| Err(name_taken(name)))
    }

    /// Ends the transaction that makes a disk.
    async fn add_disk(
        &self,
        mut transaction: Transaction,
        caller: &Caller,
        name: &str,
        (domain, root): (Domain, Root),
    ) -> Result<Disk> {
        let row = sqlx::query(
            "INSERT INTO disks (id, owner, name, domain, root, epoch, generation, created_at, saved_at) \
             VALUES ($1, $2, $3, $4, $5, 0, 0, $6, $6) ON CONFLICT (owner, name) DO NOTHING RETURNING *",
        )
        .bind(ids::hex::<8>(PREFIX))
        .bind(&caller.account)
        .bind(name)
        .bind(domain.to_string())
        .bind(root.to_string())
        .bind(now().as_millisecond())
        .fetch_optional(&mut *transaction)
        .await?;
        let disk = self.disks.read(&row.ok_or_else(|| name_taken(name))?)?;
        transaction.commit().await?;
        self.acknowledge(&format!("the disk {name:?} was made")).await?;
        Ok(disk)
    }

    pub async fn create_disk(&self, caller: &Caller, name: &str, size: u64) -> Result<Disk> {
        self.check_new_name(caller, name).await?;
        let contents = (Domain::named(&caller.account), empty(size)?);
        self.add_disk(self.database.begin().await?, caller, name, contents).await
    }

    pub async fn begin_import(self: &Arc<Self>, caller: &Caller, name: &str, size: u64) -> Result<Import> {
        self.check_new_name(caller, name).await?;
        let writer = self.store.writer(Domain::named(&caller.account), empty(size)?);
        Ok(Import { writer, name: name.into(), unfinished: Unfinished(Some(self.clone())) })
    }

    pub async fn finish_import(&self, caller: &Caller, import: Import) -> Result<Disk> {
        let Import { writer, name, mut unfinished } = import;
        let Stored { root, ticket, .. } = writer.finish().await?;
        let mut transaction = self.database.begin().await?;
        catalog::commit(&mut transaction, &ticket).await?;
        let disk = self.add_disk(transaction, caller, &name, (Domain::named(&caller.account), root)).await?;
        unfinished.0 = None;
        Ok(disk)
    }

    /// A snapshot to read, or a disk as it is now.
    pub async fn read_disk(&self, caller: &Caller, source: &str) -> Result<Reader> {
        let root = match self.try_find_disk(caller, source).await? {
            Some(disk) => {
                let (disk, _turn) = self.hold_disk(&disk.id).await?;
                self.catch_up(&disk).await?
            }
            None => self.snapshot(caller, source).await.map_err(neither(source))?.root,
        };
        Ok(self.store.reader(root))
    }

    /// A new disk from a snapshot, or from a disk as it is now.
    pub async fn fork_disk(&self, caller: &Caller, source: &str, name: &str) -> Result<Disk> {
        self.check_new_name(caller, name).await?;
        let Some(disk) = self.try_find_disk(caller, source).await? else {
            let snapshot = self.snapshot(caller, source).await.map_err(neither(source))?;
            let mut transaction = self.database.begin().await?;
            snapshot.hold(&mut transaction).await?;
            return self.add_disk(transaction, caller, name, (snapshot.domain(), snapshot.root)).await;
        };
        let (disk, _turn) = self.hold_disk(&disk.id).await?;
        self.catch_up(&disk).await?;
        // A root is copied only from a row that is held, or collection could miss it.
        let mut transaction = self.database.begin().await?;
        let hold = sqlx::query_scalar("UPDATE disks SET epoch = epoch WHERE id = $1 RETURNING root");
        let root: Option<String> = hold.bind(&disk.id).fetch_optional(&mut *transaction).await?;
        let root = root.ok_or_else(|| Error::not_found("disk", source))?.parse()?;
        self.add_disk(transaction, caller, name, (disk.domain, root)).await
    }

    /// Erases a disk with its snapshots. Its forks keep what they share with it.
    pub async fn delete_disk(&self, caller: &Caller, name: &str) -> Result<Disk> {
        let (disk, _turn) = self.hold_unserved(caller, name).await?;
        self.store.discard(&disk.volume()).await?;
        self.headroom.make_room();
        let mut transaction = self.database.begin().await?;
        for statement in ["DELETE FROM disks WHERE id = $1", "DELETE FROM snapshots WHERE sandbox = $1"] {
            sqlx::query(statement).bind(&disk.id).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        self.upkeep.expect(Garbage::Erased);
        self.acknowledge(&format!("the disk {name:?} was removed")).await?;
        Ok(disk)
    }
}

fn neither(source: &str) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::Refused { code: "not_found", .. } => Error::not_found("disk or snapshot", source),
        error => error,
    }
}
