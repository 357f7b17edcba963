//! Moving a home's state from SQLite into PostgreSQL, with no daemon.
//!
//! The rows go in by one transaction. Just before it commits the home is marked, and from then on no daemon opens
//! its SQLite file, so the two never both change. A move that is cut short is run again.

use futures::TryStreamExt;
use sqlx::{AnyPool, AssertSqlSafe, Executor};

use super::{DatabaseUrl, Exclusive, Transaction, open_sqlite, schema};
use crate::recovery::to_json;
use crate::{Config, Error, Result, home};

/// About how much one statement carries.
const BATCH_BYTES: usize = 4 << 20;

impl Config {
    /// Where [`Config::move_database`] would move to. It makes no connection.
    pub fn database_destination(&self) -> Result<&DatabaseUrl> {
        let Some(url) = &self.database else {
            return Err(Error::invalid(
                "no_database",
                "set SLIPWAY_DATABASE to the PostgreSQL database to move to",
            ));
        };
        if !self.home.database().exists() {
            let message = format!("{} has no SQLite database to move", self.home.path().display());
            return Err(Error::invalid("no_database", message));
        }
        Ok(url)
    }

    /// Fails if the destination does not answer, or belongs to another store. A daemon may run meanwhile.
    pub async fn check_database_destination(&self) -> Result<()> {
        self.claim_destination().await?.0.pool.close().await;
        Ok(())
    }

    /// Also gives its identity, if a move that was cut short may have filled it.
    async fn claim_destination(&self) -> Result<(Exclusive, Option<String>)> {
        let target = Exclusive::take(self, self.database_destination()?).await?;
        target.migrate().await?;
        match target.identity().await? {
            Some(_) if !self.home.postgres_mark().exists() => Err(self.destination_taken()?),
            identity => Ok((target, identity)),
        }
    }

    fn destination_taken(&self) -> Result<Error> {
        let message =
            format!("{} holds a store already: give an empty database", self.database_destination()?);
        Ok(Error::conflict("database_in_use", message))
    }

    /// Copies every row into the database that `SLIPWAY_DATABASE` names, and retires the SQLite file.
    pub async fn move_database(&self) -> Result<()> {
        let _lock = self.home.lock(home::CONTROL_LOCK)?;
        let (target, identity) = self.claim_destination().await?;
        let source = open_sqlite(&self.home.database()).await?;
        let own: Option<String> =
            sqlx::query_scalar("SELECT identity FROM catalog").fetch_one(&source).await?;
        if identity.is_none() {
            let mut transaction = target.pool.begin().await?;
            // The outbox comes last, since copying the others fills it.
            for table in schema::tables().filter(|&table| table != "outbox").chain(["outbox"]) {
                copy(&source, &mut transaction, table).await?;
            }
            transaction
                .execute(AssertSqlSafe(format!("ANALYZE {}", Vec::from_iter(schema::tables()).join(", "))))
                .await?;
            target.adopt(self)?;
            transaction.commit().await?;
        } else if identity != own {
            return Err(self.destination_taken()?);
        }
        target.pool.close().await;
        // Closing it folds its log into the file.
        source.close().await;
        let file = self.home.database();
        std::fs::rename(&file, file.with_extension("db.moved")).map_err(Error::file("renaming", &file))
    }
}

async fn copy(source: &AnyPool, target: &mut Transaction, table: &'static str) -> Result<()> {
    // A migration may have put a first row there.
    target.execute(AssertSqlSafe(format!("DELETE FROM {table}"))).await?;
    let insert =
        format!("INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, $1::json)");
    let mut rows = source.fetch(AssertSqlSafe(format!("SELECT * FROM {table}")));
    let (mut batch, mut bytes) = (Vec::new(), 0);
    loop {
        let row = rows.try_next().await?;
        if let Some(row) = &row {
            let text = serde_json::to_string(&to_json(row)?)?;
            bytes += text.len();
            batch.push(text);
        }
        if row.is_none() || bytes > BATCH_BYTES {
            let json = format!("[{}]", std::mem::take(&mut batch).join(","));
            sqlx::query(AssertSqlSafe(insert.clone())).bind(json).execute(&mut **target).await?;
            bytes = 0;
        }
        if row.is_none() {
            return Ok(());
        }
    }
}
