//! Rebuilding a home from a bucket and its key, with no daemon.
//!
//! Nothing changes until the key is known to fit. The rows go in by one transaction, and until it commits the
//! database counts as older than the bucket, so a restore that is cut short can only be run again.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;
use slipway_blockstore::{ErrorKind, PackId, Root, Store};
use sqlx::{Acquire, AnyPool, AssertSqlSafe, Executor};

use super::kinds::{KINDS, Kind, Record, Row};
use super::{AT_ONCE, SERIAL, bucket_serial};
use crate::catalog::SqlCatalog;
use crate::database::{self, Exclusive, now};
use crate::{Config, Error, Result, Sandbox, State, describe, home};

/// How often a read that finds damage is tried, since the damage may be the network's.
const TRIES: usize = 3;
const ROOTS_AT_ONCE: usize = 4;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Restored {
    /// How many came back, by table.
    pub recovered: BTreeMap<&'static str, u64>,
    /// Sandboxes that had not stopped, each with the instant of its last save, if it had one.
    pub were_running: BTreeMap<String, Option<Timestamp>>,
    pub lost: Vec<Loss>,
    /// Where the home's former database and local store were put.
    pub set_aside: Option<PathBuf>,
    /// The schema in which the former tables of a PostgreSQL database were put.
    pub set_aside_schema: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Loss {
    pub what: String,
    pub why: String,
}

/// Takes the bucket over and brings back what it records. `key` defaults to the home's. With `replace`, a home
/// or a database that has disks is set aside first. With `forget_lost`, records that cannot be read are deleted.
pub async fn restore(
    config: &Config,
    key: Option<&Path>,
    replace: bool,
    forget_lost: bool,
) -> Result<Restored> {
    let mut settings = config.store()?;
    if let Some(key) = key {
        std::fs::metadata(key).map_err(Error::file("reading the key from", key))?;
        settings.key_file = key.into();
    }
    Store::restorable(&settings).await?;
    let name = now().strftime("before-restore-%Y%m%dT%H%M%S%.3f").to_string();
    let mut restored = Restored::default();
    let mut postgres = None;
    if let Some(url) = &config.database {
        let target = postgres.insert(Exclusive::take(config, url).await?);
        target.migrate().await?;
        if !replace && holds_disks(&target.pool).await? {
            let message = format!(
                "{url} has sandboxes or disks: restore into an empty database, or pass --replace to set them aside"
            );
            return Err(Error::conflict("database_in_use", message));
        }
    } else if !replace {
        config.check_database()?;
    }
    restored.set_aside = make_room(config, replace, &name).await?;
    if let Some(key) = key {
        config.install_key(key)?;
    }
    let database = match &postgres {
        Some(target) => {
            if target.identity().await?.is_some() {
                target.set_aside(restored.set_aside_schema.insert(name)).await?;
            }
            target.adopt(config)?;
            target.pool.clone()
        }
        None => database::open(config).await?,
    };
    let store = Store::restore(settings, Arc::new(SqlCatalog::new(database.clone()))).await?;
    restored.take_in(&store, &database, forget_lost).await?;
    store.close().await;
    database.close().await;
    Ok(restored)
}

/// Moves the home's database and local store into a folder of their own.
async fn make_room(config: &Config, replace: bool, name: &str) -> Result<Option<PathBuf>> {
    let home = &config.home;
    if !home.database().exists() && !home.store().exists() && !home.postgres_mark().exists() {
        return Ok(None);
    }
    let in_use = async {
        let database = database::open_sqlite(&home.database()).await?;
        let found = holds_disks(&database).await;
        database.close().await;
        found
    };
    if !replace && home.database().exists() && in_use.await.unwrap_or(true) {
        let message = format!(
            "{} may have sandboxes or disks: restore into an empty home, or pass --replace to set them aside",
            home.path().display()
        );
        return Err(Error::conflict("home_in_use", message));
    }
    let aside = home.path().join(name);
    home::private_folder(&aside)?;
    let [log, index] = ["db-wal", "db-shm"].map(|extension| home.database().with_extension(extension));
    // The overlays go first, as they fit only the old database.
    for path in [home.store(), home.database(), log, index, home.postgres_mark()] {
        let moved = std::fs::rename(&path, aside.join(path.file_name().unwrap_or_default()));
        home::if_present(moved).map_err(Error::file("setting aside", &path))?;
    }
    Ok(Some(aside))
}

async fn holds_disks(database: &AnyPool) -> Result<bool> {
    let mut found = false;
    for Kind { table, .. } in KINDS.iter().filter(|kind| !["accounts", "tokens"].contains(&kind.table)) {
        found |=
            database.fetch_optional(AssertSqlSafe(format!("SELECT 1 FROM {table} LIMIT 1"))).await?.is_some();
    }
    Ok(found)
}

fn is_passing(error: &Error) -> bool {
    error.is_database_away() || matches!(error, Error::Store(error) if error.kind() == ErrorKind::Unavailable)
}

async fn tried<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    for _ in 1..TRIES {
        if let Ok(value) = attempt().await {
            return Ok(value);
        }
    }
    attempt().await
}

/// Each root in a record, with what people call it.
fn roots(name: &str, record: &Record) -> Result<Vec<(String, Root)>> {
    let own = [("root", "part of the disk"), ("memory_root", "the saved memory")]
        .map(|(column, what)| (format!("{what} of {name}"), record.row.get(column)));
    let snapshots = record.children.get("snapshots").into_iter().flatten().map(|row| {
        let id = row.get("id").and_then(Value::as_str).unwrap_or_default();
        (format!("part of snapshot {id} of {name}"), row.get("root"))
    });
    let held = own.into_iter().chain(snapshots).filter_map(|(what, root)| Some((what, root?.as_str()?)));
    held.map(|(what, root)| Ok((what, root.parse()?))).collect()
}

/// A record, and those of its roots that are not whole.
async fn fetch(store: &Store, packs: &HashSet<PackId>, name: &str) -> Result<(Record, Vec<Loss>)> {
    let record: Record = tried(async || {
        let bytes = store.get_record(name).await?.ok_or_else(|| Error::not_found("record", name))?;
        Ok(serde_json::from_slice(&bytes)?)
    })
    .await?;
    let verify = async |(what, root): (String, Root)| {
        (what, tried(async || Ok(store.verify_present(root, packs).await?)).await)
    };
    let mut verdicts = stream::iter(roots(name, &record)?).map(verify).buffered(ROOTS_AT_ONCE);
    let mut lost = Vec::new();
    while let Some((what, verdict)) = verdicts.next().await {
        match verdict {
            Err(error) if is_passing(&error) => return Err(error),
            verdict => lost.extend(verdict.err().map(|error| Loss { what, why: describe(&error) })),
        }
    }
    Ok((record, lost))
}

impl Restored {
    async fn take_in(&mut self, store: &Store, database: &AnyPool, forget_lost: bool) -> Result<()> {
        let serial = match tried(async || bucket_serial(store).await).await {
            Err(error) if is_passing(&error) => return Err(error),
            serial => serial.ok().flatten().unwrap_or(0) + 1,
        };
        let mut names = store.list_records("").await?;
        names.retain(|name| name != SERIAL);
        let kind_of = |name: &str| KINDS.iter().position(|kind| name.split('/').next() == Some(kind.table));
        names.sort_by_key(|name| kind_of(name));
        let packs = store.pack_ids().await?;
        // All are read first: the store asks the database about packs, which it cannot do beside a transaction.
        let fetched: Vec<_> =
            stream::iter(&names).map(|name| fetch(store, &packs, name)).buffered(AT_ONCE).collect().await;

        let (mut transaction, mut unread) = (database.begin().await?, Vec::new());
        for (name, fetched) in names.iter().zip(fetched) {
            let inserted = async {
                let (record, damage) = fetched?;
                let kind = kind_of(name)
                    .ok_or_else(|| Error::invalid("invalid_record", "a later slipway wrote it"))?;
                let mut savepoint = transaction.begin().await?;
                self.insert(&mut savepoint, &KINDS[kind], record).await?;
                savepoint.commit().await?;
                Ok(damage)
            };
            match inserted.await {
                Ok(damage) => self.lost.extend(damage),
                Err(error) if is_passing(&error) => return Err(error),
                Err(error) => {
                    self.lost.push(Loss { what: name.clone(), why: describe(&error) });
                    unread.push(name);
                }
            }
        }
        for name in unread {
            if forget_lost {
                store.delete_record(name).await?;
            } else {
                sqlx::query("INSERT INTO unrecovered VALUES ($1)")
                    .bind(name)
                    .execute(&mut *transaction)
                    .await?;
            }
        }
        // What was just read need not be written back, but for the sandboxes that this has stopped.
        transaction.execute("DELETE FROM outbox").await?;
        for id in self.were_running.keys().filter(|id| crate::ids::is_sandbox(id)) {
            sqlx::query("INSERT INTO outbox (kind, id, version) VALUES ('sandboxes', $1, 0)")
                .bind(id)
                .execute(&mut *transaction)
                .await?;
        }
        store.put_record(SERIAL, serial.to_string().as_bytes()).await?;
        sqlx::query("UPDATE recovery SET serial = $1").bind(serial).execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    async fn insert(
        &mut self,
        database: &mut sqlx::AnyConnection,
        kind: &Kind,
        mut record: Record,
    ) -> Result<()> {
        // As for a stopped sandbox, the time for which a snapshot is kept starts again.
        for snapshot in record.children.get_mut("snapshots").into_iter().flatten() {
            if let Some(at) = snapshot.get_mut("superseded_at").filter(|at| !at.is_null()) {
                *at = database::now().as_millisecond().into();
            }
        }
        let text = |column: &str| record.row.get(column).and_then(Value::as_str);
        let served = text("id").filter(|_| kind.table == "disks" && text("host").is_some()).map(|id| {
            (id.to_owned(), record.row.get("saved_at").and_then(Value::as_i64).map(database::timestamp))
        });
        // No host holds anything any more.
        if let Some(host) = record.row.get_mut("host") {
            *host = Value::Null;
        }
        let running = if kind.table == "sandboxes" { stop(&mut record.row)? } else { None };
        kind.insert(database, &record).await?;
        self.were_running.extend(running.or(served));
        *self.recovered.entry(kind.table).or_default() += 1;
        Ok(())
    }
}

/// Makes a sandbox's row that of a stopped one. Gives its id and last save if it may have had later writes.
fn stop(row: &mut Row) -> Result<Option<(String, Option<Timestamp>)>> {
    let mut sandbox: Sandbox =
        serde_json::from_str(row.get("record").and_then(Value::as_str).unwrap_or_default())?;
    let stopping = sandbox.stop().map(|stop| (stop.id.clone(), stop.requested_at));
    // A stop writes its record between its last save and its end.
    let whole = sandbox.state == State::Archived
        || stopping.as_ref().is_some_and(|(_, at)| sandbox.saved_at >= Some(*at));
    if sandbox.state != State::Archived {
        sandbox.request_stop(Default::default(), "restored from the bucket");
    }
    if let Some(id) = sandbox.stop().map(|stop| stop.id.clone()) {
        sandbox.stopped(&id, (!whole).then(|| "what was written after the last save is lost".into()));
    }
    sandbox.released();
    // How long the old home kept things is not known, so nothing may expire for having waited to be restored.
    sandbox.stopped_at = Some(database::now());
    row.insert("state".into(), sandbox.state.name().into());
    row.insert("stopped_at".into(), sandbox.stopped_at.map(|at| at.as_millisecond()).into());
    row.insert("record".into(), serde_json::to_string(&sandbox)?.into());
    Ok((!whole).then_some((sandbox.id, sandbox.saved_at)))
}
