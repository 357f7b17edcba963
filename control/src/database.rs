//! The connection to SQLite or PostgreSQL, and the schema. Every statement in this crate suits both.
//!
//! SQLite gets one connection, so the pool is its queue: never ask the pool for more while holding a
//! transaction.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use sqlx::any::AnyPoolOptions;
use sqlx::{Any, AnyPool, Executor};

use crate::{Error, Result};

pub(crate) type Transaction = sqlx::Transaction<'static, Any>;

/// Each is applied once, in this order, and known by its name ever after.
const MIGRATIONS: &[(&str, &str)] = &[
    ("sandboxes", include_str!("../migrations/sandboxes.sql")),
    ("packs", include_str!("../migrations/packs.sql")),
    ("images", include_str!("../migrations/images.sql")),
    ("disks", include_str!("../migrations/disks.sql")),
    ("commands", include_str!("../migrations/commands.sql")),
    ("requests", include_str!("../migrations/requests.sql")),
    ("recovery", include_str!("../migrations/recovery.sql")),
    ("teams", include_str!("../migrations/teams.sql")),
    ("named", include_str!("../migrations/named.sql")),
    ("environments", include_str!("../migrations/environments.sql")),
];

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
    migrate(&pool).await?;
    crate::recovery::make_triggers(&pool).await?;
    Ok(pool)
}

async fn migrate(pool: &AnyPool) -> Result<()> {
    let mut transaction = pool.begin().await?;
    transaction.execute("CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY)").await?;
    let applied: Vec<String> =
        sqlx::query_scalar("SELECT name FROM migrations").fetch_all(&mut *transaction).await?;
    if let Some(unknown) = applied.iter().find(|name| MIGRATIONS.iter().all(|(known, _)| known != name)) {
        return Err(Error::NewerDatabase { migration: unknown.clone() });
    }
    for &(name, statements) in MIGRATIONS.iter().filter(|(name, _)| !applied.iter().any(|done| done == name))
    {
        transaction.execute(statements).await?;
        sqlx::query("INSERT INTO migrations (name) VALUES ($1)")
            .bind(name)
            .execute(&mut *transaction)
            .await?;
    }
    Ok(transaction.commit().await?)
}

/// The present, to the millisecond, which is what the database keeps.
pub(crate) fn now() -> Timestamp {
    timestamp(Timestamp::now().as_millisecond())
}

pub(crate) fn timestamp(milliseconds: i64) -> Timestamp {
    Timestamp::from_millisecond(milliseconds).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_database_from_a_later_release_is_refused_by_name() {
        let folder = tempfile::Builder::new().prefix("odd ?#% name").tempdir().unwrap();
        let file = folder.path().join("slipway.db");
        let pool = open_sqlite(&file).await.unwrap();
        pool.execute("INSERT INTO migrations (name) VALUES ('from-the-future')").await.unwrap();
        pool.close().await;

        assert!(file.exists());
        let error = open_sqlite(&file).await.unwrap_err();
        assert!(error.to_string().contains("from-the-future"), "{error}");
    }
}
