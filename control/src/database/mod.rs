//! The connection to SQLite or PostgreSQL. Every statement in this crate suits both.
//!
//! SQLite gets one connection, so the pool is its queue: never ask the pool for more while holding a
//! transaction.
//!
//! PostgreSQL runs transactions side by side, and each statement sees what was committed when it began. So a
//! transaction that decides by what it reads first holds the row, with an `UPDATE`, or takes a [`lock`] if the
//! row may not exist. Rows are held in one order: a sandbox or disk, its snapshots, a named snapshot, its share
//! codes, an origin or image, an environment, a wallet. A statement that clears out many rows is a
//! [`Dialect::sweep`], which waits for none.

mod keepalive;
mod moving;
mod postgres;
mod probe;
mod schema;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use sqlx::any::AnyPoolOptions;
use sqlx::{Any, AnyConnection, AnyPool, AssertSqlSafe, Executor};

pub use self::postgres::DatabaseUrl;
pub(crate) use self::postgres::Exclusive;
use crate::{Config, Error, Home, Result, home};

pub(crate) type Transaction = sqlx::Transaction<'static, Any>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    Sqlite,
    Postgres,
}

impl Dialect {
    pub(crate) fn of(pool: &AnyPool) -> Self {
        if pool.connect_options().database_url.scheme() == "sqlite" { Self::Sqlite } else { Self::Postgres }
    }

    pub(crate) fn on(connection: &AnyConnection) -> Self {
        if connection.backend_name() == "SQLite" { Self::Sqlite } else { Self::Postgres }
    }

    pub(crate) fn pick<T>(self, sqlite: T, postgres: T) -> T {
        if self == Self::Sqlite { sqlite } else { postgres }
    }

    /// Ends a `SELECT` whose rows must not be deleted before the transaction ends.
    pub(crate) fn keeping(self) -> &'static str {
        self.pick("", " FOR KEY SHARE")
    }

    /// A `DELETE` that leaves the rows which another transaction holds, and so cannot deadlock with it.
    pub(crate) fn sweep(self, table: &'static str, condition: &'static str) -> AssertSqlSafe<String> {
        AssertSqlSafe(match self {
            Self::Sqlite => format!("DELETE FROM {table} WHERE {condition}"),
            Self::Postgres => format!(
                "DELETE FROM {table} WHERE ctid = ANY (ARRAY (SELECT ctid FROM {table} WHERE {condition} FOR UPDATE SKIP LOCKED))"
            ),
        })
    }
}

/// Waits until no other transaction has `name`, and keeps it until this one ends.
pub(crate) async fn lock(transaction: &mut AnyConnection, name: &str) -> Result<()> {
    if Dialect::on(transaction) == Dialect::Postgres {
        let hash = blake3::hash(name.as_bytes());
        let key = i64::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]));
        sqlx::query("SELECT 1 FROM pg_advisory_xact_lock($1)").bind(key).execute(transaction).await?;
    }
    Ok(())
}

/// A transaction that reads everything as of one instant.
pub(crate) async fn instant(pool: &AnyPool) -> Result<Transaction> {
    Ok(pool.begin_with(Dialect::of(pool).pick("BEGIN", "BEGIN ISOLATION LEVEL REPEATABLE READ")).await?)
}

/// The database that a home is set up to use, with its schema up to date.
pub(crate) async fn open(config: &Config) -> Result<AnyPool> {
    config.check_database()?;
    let Some(url) = &config.database else { return open_sqlite(&config.home.database()).await };
    let pool = postgres::connect(url, &config.home.host_id()?).await?;
    schema::migrate(&pool).await?;
    config.home.mark_postgres(url)?;
    Ok(pool)
}

pub(crate) async fn open_sqlite(file: &Path) -> Result<AnyPool> {
    sqlx::any::install_default_drivers();
    let path = url::Url::from_file_path(file).expect("the home is an absolute path");
    // A commit lets a saved overlay be dropped, so it has to survive a power cut.
    const PRAGMAS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON";
    let pool = AnyPoolOptions::new()
        .max_connections(1)
        .test_before_acquire(false)
        .idle_timeout(None)
        .max_lifetime(None)
        .acquire_timeout(Duration::from_secs(300))
        .after_connect(|connection, _| Box::pin(async { connection.execute(PRAGMAS).await.map(drop) }))
        .connect(&format!("sqlite://{}?mode=rwc", path.path()))
        .await?;
    schema::migrate(&pool).await?;
    Ok(pool)
}

impl Home {
    fn mark_postgres(&self, url: &DatabaseUrl) -> Result<()> {
        match home::read_if_present(&self.postgres_mark())? {
            Some(known) if known == url.to_string() => Ok(()),
            _ => home::write_private(&self.postgres_mark(), url.to_string().as_bytes()),
        }
    }
}

impl Config {
    /// Refuses the other kind of database than the one that has this home's state: a daemon on it would take the
    /// home's machines for strays, and end them. It makes no connection.
    pub fn check_database(&self) -> Result<()> {
        let has_sqlite = self.home.database().exists();
        let problem = match (home::read_if_present(&self.home.postgres_mark())?, &self.database) {
            (Some(url), _) if has_sqlite => {
                format!("this home's move to {url} was cut short: run `slipway store move-database` again")
            }
            (Some(url), None) => format!("this home keeps its state in {url}: set it to that"),
            (None, Some(_)) if has_sqlite => {
                "this home keeps its state in SQLite: unset it, or run `slipway store move-database`".into()
            }
            _ => return Ok(()),
        };
        Err(Error::Settings { path: "SLIPWAY_DATABASE".into(), problem })
    }
}

/// The present, to the millisecond, which is what the database keeps.
pub(crate) fn now() -> Timestamp {
    timestamp(Timestamp::now().as_millisecond())
}

pub(crate) fn timestamp(milliseconds: i64) -> Timestamp {
    Timestamp::from_millisecond(milliseconds).unwrap_or(Timestamp::MAX)
}
