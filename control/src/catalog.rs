//! The block store's catalog in SQL, and the check that goes with recording a new root.
//!
//! Everything here is right under PostgreSQL's default isolation: a listing is one statement, and each decision
//! is an `UPDATE` of the pack's row, which waits for any other and then tests its condition again.

use std::time::Duration;

use async_trait::async_trait;
use slipway_blockstore::{BoxError, Catalog, Domain, HostId, ListedPack, PackId, PackInfo, SaveId, Ticket};
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AnyPool, Row};

/// Ends a save, in the transaction that first records its root. It fails if the save had lost its pins, since a
/// pack that it relies on may then have been condemned.
pub(crate) async fn commit(
    transaction: &mut AnyConnection,
    ticket: &Ticket,
) -> slipway_blockstore::Result<()> {
    if ticket.pins() == 0 {
        return Ok(());
    }
    let released =
        sqlx::query("DELETE FROM pins WHERE save = $1").bind(ticket.save().0).execute(transaction).await;
    match released.map_err(|error| slipway_blockstore::Error::Catalog(error.into()))?.rows_affected() {
        pins if pins == ticket.pins() => Ok(()),
        _ => Err(slipway_blockstore::Error::Expired),
    }
}

pub(crate) struct SqlCatalog(AnyPool);

impl SqlCatalog {
    pub(crate) fn new(database: AnyPool) -> Self {
        Self(database)
    }

    async fn unpin(&self, statement: &'static str, value: i64) -> Result<(), BoxError> {
        sqlx::query(statement).bind(value).execute(&self.0).await?;
        Ok(())
    }
}

fn number(row: &AnyRow, column: &str) -> Result<u64, BoxError> {
    Ok(row.try_get::<i64, _>(column)?.try_into()?)
}

fn info(row: &AnyRow) -> Result<PackInfo, BoxError> {
    Ok(PackInfo {
        id: row.try_get::<String, _>("id")?.parse()?,
        domain: row.try_get::<String, _>("domain")?.parse()?,
        generation: number(row, "generation")?,
        bytes: number(row, "bytes")?,
        blocks: number(row, "blocks")?.try_into()?,
    })
}

fn listed(row: &AnyRow) -> Result<ListedPack, BoxError> {
    Ok(ListedPack {
        info: info(row)?,
        stamp: number(row, "stamp")?,
        pinned: number(row, "pinned")? != 0,
        condemned: number(row, "condemned")? != 0,
    })
}

/// The store gives up its reserve for an error that it knows to be a full disk.
fn spell_out_full(error: sqlx::Error) -> BoxError {
    const SQLITE_FULL: &str = "13";
    match error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == SQLITE_FULL) {
        true => std::io::Error::from(rustix::io::Errno::NOSPC).into(),
        false => error.into(),
    }
}

fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

#[async_trait]
impl Catalog for SqlCatalog {
    async fn identity(&self, candidate: &str) -> Result<String, BoxError> {
        // Read first: this is asked often, and has to work on a full disk.
        if let Some(known) = sqlx::query_scalar("SELECT identity FROM catalog").fetch_one(&self.0).await? {
            return Ok(known);
        }
        sqlx::query("UPDATE catalog SET identity = $1 WHERE identity IS NULL")
            .bind(candidate)
            .execute(&self.0)
            .await?;
        Ok(sqlx::query_scalar("SELECT identity FROM catalog").fetch_one(&self.0).await?)
    }

    async fn next_generation(&self, above: u64) -> Result<u64, BoxError> {
        const RAISE: &str =
            "UPDATE catalog SET generation = 1 + CASE WHEN generation > $1 THEN generation ELSE $1 END
            RETURNING generation";
        // SQLite gives the row before it commits, so the commit is made, and checked, apart.
        let mut transaction = self.0.begin().await?;
        let row = sqlx::query(RAISE).bind(i64::try_from(above)?).fetch_one(&mut *transaction).await?;
        transaction.commit().await.map_err(spell_out_full)?;
        number(&row, "generation")
    }

    async fn pack(&self, id: PackId) -> Result<Option<PackInfo>, BoxError> {
        let query = sqlx::query("SELECT * FROM packs WHERE id = $1 AND condemned = 0").bind(id.to_string());
        query.fetch_optional(&self.0).await?.as_ref().map(info).transpose()
    }

    async fn packs(&self, domain: Option<Domain>) -> Result<Vec<ListedPack>, BoxError> {
        const LIST: &str =
            "SELECT packs.*, CAST(CASE WHEN id IN (SELECT pack FROM pins) THEN 1 ELSE 0 END AS BIGINT)
            AS pinned FROM packs WHERE domain BETWEEN $1 AND $2";
        let (first, last) = match domain {
            Some(domain) => (domain.to_string(), domain.to_string()),
            None => ("0".repeat(32), "f".repeat(32)),
        };
        sqlx::query(LIST).bind(first).bind(last).fetch_all(&self.0).await?.iter().map(listed).collect()
    }

    async fn pin(
        &self,
        save: SaveId,
        host: HostId,
        new: &[PackInfo],
        old: &[PackId],
    ) -> Result<Vec<PackInfo>, BoxError> {
        const ADD: &str = "INSERT INTO packs (id, domain, generation, bytes, blocks, stamp, condemned)
            VALUES ($1, $2, $3, $4, $5, 1, 0)
            ON CONFLICT (id) DO UPDATE SET stamp = packs.stamp + 1 WHERE packs.condemned = 0 RETURNING *";
        const STAMP: &str = "UPDATE packs SET stamp = stamp + 1 WHERE id = $1 AND condemned = 0 RETURNING *";
        const PIN: &str = "INSERT INTO pins (save, pack, host, pinned_at) VALUES ($1, $2, $3, $4)";
        let mut packs: Vec<_> =
            new.iter().map(|info| (info.id, Some(info))).chain(old.iter().map(|&id| (id, None))).collect();
        // Rows are locked in one order everywhere, so two saves cannot deadlock.
        packs.sort_by_key(|(id, _)| *id);
        let mut transaction = self.0.begin().await?;
        let mut pinned = Vec::new();
        for (id, new) in packs {
            let id = id.to_string();
            let stamp = match new {
                Some(new) => sqlx::query(ADD)
                    .bind(&id)
                    .bind(new.domain.to_string())
                    .bind(i64::try_from(new.generation)?)
                    .bind(i64::try_from(new.bytes)?)
                    .bind(i64::from(new.blocks)),
                None => sqlx::query(STAMP).bind(&id),
            };
            if let Some(row) = stamp.fetch_optional(&mut *transaction).await? {
                pinned.push(info(&row)?);
                sqlx::query(PIN)
                    .bind(save.0)
                    .bind(&id)
                    .bind(host.0)
                    .bind(now())
                    .execute(&mut *transaction)
                    .await?;
            }
        }
        transaction.commit().await.map_err(spell_out_full)?;
        Ok(pinned)
    }

    async fn release(&self, save: SaveId) -> Result<(), BoxError> {
        self.unpin("DELETE FROM pins WHERE save = $1", save.0).await
    }

    async fn release_host(&self, host: HostId) -> Result<(), BoxError> {
        self.unpin("DELETE FROM pins WHERE host = $1", host.0).await
    }

    async fn expire(&self, age: Duration) -> Result<(), BoxError> {
        let age = i64::try_from(age.as_millis()).unwrap_or(i64::MAX);
        self.unpin("DELETE FROM pins WHERE pinned_at <= $1", now().saturating_sub(age)).await
    }

    async fn condemn(&self, id: PackId, stamp: u64) -> Result<bool, BoxError> {
        let query =
            sqlx::query("UPDATE packs SET condemned = 1, stamp = stamp + 1 WHERE id = $1 AND stamp = $2");
        Ok(query.bind(id.to_string()).bind(i64::try_from(stamp)?).execute(&self.0).await?.rows_affected()
            == 1)
    }

    async fn switch(&self, to: PackInfo, stamp: u64) -> Result<bool, BoxError> {
        const SWITCH: &str =
            "UPDATE packs SET generation = $1, bytes = $2, stamp = stamp + 1 WHERE id = $3 AND stamp = $4";
        let query = sqlx::query(SWITCH).bind(i64::try_from(to.generation)?).bind(i64::try_from(to.bytes)?);
        Ok(query.bind(to.id.to_string()).bind(i64::try_from(stamp)?).execute(&self.0).await?.rows_affected()
            == 1)
    }

    async fn damaged(&self) -> Result<Vec<PackId>, BoxError> {
        let ids: Vec<String> =
            sqlx::query_scalar("SELECT id FROM packs WHERE damaged = 1").fetch_all(&self.0).await?;
        Ok(ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?)
    }

    async fn set_damaged(&self, id: PackId, damaged: bool) -> Result<(), BoxError> {
        let query = sqlx::query("UPDATE packs SET damaged = $1 WHERE id = $2 AND damaged <> $1");
        query.bind(i64::from(damaged)).bind(id.to_string()).execute(&self.0).await?;
        Ok(())
    }

    async fn remove(&self, id: PackId, generation: u64) -> Result<(), BoxError> {
        let query = sqlx::query("DELETE FROM packs WHERE id = $1 AND generation = $2 AND condemned = 1");
        query.bind(id.to_string()).bind(i64::try_from(generation)?).execute(&self.0).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests;
