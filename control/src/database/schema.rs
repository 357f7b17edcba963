//! The schema, and bringing a database up to it. Any number of daemons may do that at once.

use sqlx::{AnyConnection, AnyPool, AssertSqlSafe, Executor};

use super::{Dialect, lock};
use crate::{Error, Result};

/// The lock of whoever changes the schema, or replaces all that it holds.
pub(super) const LOCK: &str = "schema";

/// Each is applied once, in this order, and known by its name ever after. Columns are `TEXT` or `BIGINT`.
const MIGRATIONS: &[(&str, &str)] = &[
    ("sandboxes", include_str!("../../migrations/sandboxes.sql")),
    ("packs", include_str!("../../migrations/packs.sql")),
    ("images", include_str!("../../migrations/images.sql")),
    ("disks", include_str!("../../migrations/disks.sql")),
    ("commands", include_str!("../../migrations/commands.sql")),
    ("requests", include_str!("../../migrations/requests.sql")),
    ("recovery", include_str!("../../migrations/recovery.sql")),
    ("teams", include_str!("../../migrations/teams.sql")),
    ("named", include_str!("../../migrations/named.sql")),
    ("environments", include_str!("../../migrations/environments.sql")),
    ("sign_ins", include_str!("../../migrations/sign_ins.sql")),
    ("fleet", include_str!("../../migrations/fleet.sql")),
];

/// Each comes after those that it refers to.
pub(super) fn tables() -> impl Iterator<Item = &'static str> {
    let lines = MIGRATIONS.iter().flat_map(|(_, statements)| statements.lines());
    lines.filter_map(|line| line.strip_prefix("CREATE TABLE ")?.split(' ').next())
}

pub(super) async fn migrate(pool: &AnyPool) -> Result<()> {
    let mut transaction = pool.begin().await?;
    lock(&mut transaction, LOCK).await?;
    apply(&mut transaction).await?;
    Ok(transaction.commit().await?)
}

/// The caller has [`LOCK`]. A database that is up to date has none of its tables locked.
pub(super) async fn apply(transaction: &mut AnyConnection) -> Result<()> {
    transaction.execute("CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY)").await?;
    let applied: Vec<String> =
        sqlx::query_scalar("SELECT name FROM migrations").fetch_all(&mut *transaction).await?;
    if let Some(unknown) = applied.iter().find(|name| MIGRATIONS.iter().all(|(known, _)| known != name)) {
        return Err(Error::NewerDatabase { migration: unknown.clone() });
    } else if applied.len() == MIGRATIONS.len() {
        return Ok(());
    }
    // Text is ordered by its bytes, as SQLite orders it, whatever the server's locale.
    let text = Dialect::on(transaction).pick(" TEXT", " TEXT COLLATE \"C\"");
    for &(name, statements) in MIGRATIONS.iter().filter(|(name, _)| !applied.iter().any(|done| done == name))
    {
        transaction.execute(AssertSqlSafe(statements.replace(" TEXT", text))).await?;
        sqlx::query("INSERT INTO migrations (name) VALUES ($1)")
            .bind(name)
            .execute(&mut *transaction)
            .await?;
    }
    crate::recovery::make_triggers(transaction).await
}
