//! Keeps a small record in the bucket of everything that a lost database must get back.
//!
//! The transaction that changes a row also puts its record's name in the `outbox`, by a trigger, and the name
//! leaves only once the bucket has that change. So a crash or an outage delays a record and never loses it.
//! Records are written in the background, between starts, or at once for a caller that waits.
//!
//! A host writes the records of its own changes, so one that is cut off from the bucket holds up no other. It locks
//! a record from reading it until the bucket has it, so that two hosts' writes land in order.
//!
//! Each batch also writes the database's serial number to the bucket. A database with a lower one is an old
//! backup, and may neither write records nor collect.

mod kinds;
mod restore;
mod triggers;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use slipway_blockstore::{ErrorKind, Store};
use sqlx::AnyPool;
use tokio::sync::{Mutex, Notify};

use self::kinds::KINDS;
pub(crate) use self::kinds::to_json;
pub use self::restore::{Loss, Restored, restore};
pub(crate) use self::triggers::make_triggers;
use crate::database::{Dialect, lock};
use crate::{Control, Error, Refusal, Result, describe};

const SERIAL: &str = "serial";
/// PostgreSQL has room for 64 locks for each connection.
const BATCH: i64 = 64;
const AT_ONCE: usize = 32;
/// Changes that nobody waits for are gathered for this long, and then wait for a lull in starts, up to a limit.
const GATHER: Duration = Duration::from_secs(1);
const LULL_LIMIT: Duration = Duration::from_secs(10);
const LAST_RETRY: Duration = Duration::from_secs(16);
const CLOSE_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Recorder {
    store: Store,
    database: AnyPool,
    host: String,
    wake: Notify,
    /// Held while records are written.
    turn: Mutex<Turn>,
}

/// A kind, an id and a version.
type Entry = (String, String, i64);

#[derive(Default)]
struct Turn {
    /// Whether the database has been compared with the bucket.
    compared: bool,
    /// The batch that failed. Its locks may have gone before its writes landed, and another host may have cleared it.
    doubtful: Vec<Entry>,
}

async fn bucket_serial(store: &Store) -> Result<Option<i64>> {
    Ok(store.get_record(SERIAL).await?.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
}

async fn own_serial(database: &AnyPool) -> Result<i64> {
    Ok(sqlx::query_scalar("SELECT serial FROM recovery").fetch_one(database).await?)
}

/// Fails if the bucket has seen a later state of this database. Says whether it has any records.
pub(crate) async fn refuse_old_database(store: &Store, database: &AnyPool) -> Result<bool> {
    // In this order, because another host may be raising both.
    let (theirs, ours) = (bucket_serial(store).await?, own_serial(database).await?);
    let is_old = match theirs {
        Some(theirs) => theirs > ours,
        None => ours == 0 && !store.list_records("").await?.is_empty(),
    };
    if is_old {
        let message = "the database is older than the bucket, as a backup or an unfinished restore would be, so using \
                       it could erase what it does not know: `slipway store restore --replace` rebuilds it";
        return Err(Error::conflict("database_outdated", message));
    }
    Ok(theirs.is_some())
}

impl Control {
    /// Refuses an old database, if the bucket answers, and takes up what an earlier daemon left unwritten.
    pub(crate) async fn begin_recording(self: &Arc<Self>) -> Result<()> {
        match self.recorder.compare_once(&mut self.recorder.turn.lock().await.compared).await {
            Err(Error::Store(error)) if error.kind() == ErrorKind::Unavailable => {}
            compared => compared?,
        }
        self.record_soon();
        tokio::spawn(self.clone().keep_recording());
        Ok(())
    }

    /// Has the bucket told of what was just committed, within seconds. Every API call that is not a read ends so.
    pub fn record_soon(&self) {
        self.recorder.wake.notify_one();
    }

    /// Returns once the bucket has every change that this host committed before the call.
    pub(crate) async fn recorded(&self) -> Result<()> {
        self.record_changes(false).await
    }

    /// As [`Control::recorded`], for every host, dead ones too.
    pub(crate) async fn recorded_all(&self) -> Result<()> {
        self.record_changes(true).await
    }

    async fn record_changes(&self, of_all: bool) -> Result<()> {
        let recorder = self.recorder.clone();
        // In a task of its own: a write that was abandoned could land after a later one.
        let written = tokio::spawn(async move { recorder.write_outbox(of_all).await }).await?;
        written.inspect_err(|_| self.record_soon())
    }

    /// As [`Control::recorded`], for a change that stands even if this fails. `done` reads like "x was deleted".
    pub(crate) async fn acknowledge(&self, done: &str) -> Result<()> {
        self.recorded().await.map_err(|error| {
            let message = format!(
                "{done}, but a restore from the bucket would not know it yet. The daemon keeps trying to record it: {}",
                describe(&error)
            );
            Error::refused(Refusal::Unavailable, "not_recorded", message)
        })
    }

    /// For a collection that has just read the roots: returns once no record names an older one.
    pub(crate) async fn clear_for_collection(&self) -> Result<()> {
        let unread: Vec<String> = sqlx::query_scalar("SELECT name FROM unrecovered ORDER BY name LIMIT 5")
            .fetch_all(&self.database)
            .await?;
        if !unread.is_empty() {
            let message = format!(
                "the restore could not read some records ({}), and their disks would be erased: mend them and run \
                 `slipway store restore --replace`, with --forget-lost to give them up",
                unread.join(", ")
            );
            return Err(Error::conflict("records_unread", message));
        }
        refuse_old_database(&self.store, &self.database).await?;
        self.recorded_all().await
    }

    pub(crate) async fn finish_recording(&self) {
        if !matches!(tokio::time::timeout(CLOSE_LIMIT, self.recorded()).await, Ok(Ok(()))) {
            tracing::warn!("the bucket's recovery records are behind, until the next daemon writes them");
        }
    }

    async fn keep_recording(self: Arc<Self>) {
        let mut pause = GATHER;
        loop {
            self.recorder.wake.notified().await;
            tokio::time::sleep(pause).await;
            let _ = tokio::time::timeout(LULL_LIMIT, self.starts.lull(GATHER)).await;
            match self.recorded().await {
                Ok(()) => pause = GATHER,
                Err(error) => {
                    tracing::warn!("the bucket's recovery records are behind: {}", describe(&error));
                    pause = LAST_RETRY.min(pause * 2);
                }
            }
        }
    }
}

impl Recorder {
    pub(crate) fn new(store: Store, database: AnyPool, host: String) -> Arc<Self> {
        Arc::new(Self { store, database, host, wake: Notify::new(), turn: Mutex::default() })
    }

    async fn compare_once(&self, compared: &mut bool) -> Result<()> {
        if !*compared && !refuse_old_database(&self.store, &self.database).await? {
            for kind in KINDS {
                kind.note_all(&self.database).await?;
            }
        }
        *compared = true;
        Ok(())
    }

    /// A failover can put an older PostgreSQL database under a daemon that runs on.
    async fn still_current(&self) -> Result<()> {
        if Dialect::of(&self.database) == Dialect::Postgres
            && let Some(theirs) = bucket_serial(&self.store).await?
            && theirs > own_serial(&self.database).await?
        {
            refuse_old_database(&self.store, &self.database).await?;
        }
        Ok(())
    }

    async fn write_outbox(&self, of_all: bool) -> Result<()> {
        let turn = &mut *self.turn.lock().await;
        // One pass in order, so that it ends however fast changes come.
        let mut after = (String::new(), String::new(), i64::MIN);
        loop {
            let next = "SELECT kind, id, version FROM outbox WHERE (kind, id, version) > ($1, $2, $3) \
                        AND ($4 = 1 OR writer IN ('', $5)) ORDER BY kind, id, version LIMIT $6";
            let next = sqlx::query_as(next).bind(&after.0).bind(&after.1).bind(after.2);
            let batch: Vec<Entry> =
                next.bind(i64::from(of_all)).bind(&self.host).bind(BATCH).fetch_all(&self.database).await?;
            if batch.is_empty() && turn.doubtful.is_empty() {
                return Ok(());
            } else if !turn.compared {
                self.compare_once(&mut turn.compared).await?;
                continue;
            }
            let last = batch.last().cloned().filter(|_| batch.len() == BATCH as usize);
            tokio::try_join!(async { Ok(self.store.still_owner().await?) }, self.still_current())?;
            turn.doubtful.extend(batch);
            turn.doubtful.sort();
            turn.doubtful.dedup();
            self.write_batch(&turn.doubtful).await?;
            turn.doubtful.clear();
            let Some(last) = last else { return Ok(()) };
            after = last;
        }
    }

    async fn write_batch(&self, batch: &[Entry]) -> Result<()> {
        let raise = sqlx::query_scalar("UPDATE recovery SET serial = serial + 1 RETURNING serial");
        let mut transaction = self.database.begin().await?;
        let serial: i64 = raise.fetch_one(&mut *transaction).await?;
        transaction.commit().await?;

        // In order, so that two hosts cannot deadlock. SQLite has one host, and no connection to spare.
        let records: BTreeSet<_> = batch.iter().map(|(kind, id, _)| (kind, id)).collect();
        let mut locks = None;
        if Dialect::of(&self.database) == Dialect::Postgres {
            let transaction = locks.insert(self.database.begin().await?);
            for (kind, id) in &records {
                lock(transaction, &format!("record {kind} {id}")).await?;
            }
        }
        let writes: Vec<_> = records.iter().map(|(kind, id)| self.write_record(kind, id)).collect();
        // Every write runs to its end, whichever fails.
        let writes = stream::iter(writes).buffer_unordered(AT_ONCE).collect::<Vec<_>>();
        let serial = serial.to_string();
        let (written, marked) = tokio::join!(writes, self.store.put_record(SERIAL, serial.as_bytes()));
        stream::iter(written).try_collect::<()>().await?;
        marked?;

        let mut transaction = match locks {
            Some(transaction) => transaction,
            None => self.database.begin().await?,
        };
        for (kind, id, version) in batch {
            let done = sqlx::query("DELETE FROM outbox WHERE kind = $1 AND id = $2 AND version = $3");
            done.bind(kind).bind(id).bind(version).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    async fn write_record(&self, table: &str, id: &str) -> Result<()> {
        let kind = KINDS
            .iter()
            .find(|kind| kind.table == table)
            .ok_or_else(|| Error::not_found("kind of record", table))?;
        let name = format!("{table}/{id}");
        match kind.read(&self.database, id).await? {
            Some(record) => self.store.put_record(&name, &serde_json::to_vec(&record)?).await?,
            None => self.store.delete_record(&name).await?,
        }
        Ok(())
    }
}
