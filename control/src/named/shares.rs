//! Share codes, with which any account can start from a named snapshot. Only a code's hash is stored.

use jiff::Timestamp;
use sqlx::Row;
use sqlx::any::AnyRow;

use super::{Named, parse};
use crate::database::{Transaction, now, timestamp};
use crate::{Caller, Control, Error, Refusal, Result, ids};

pub(super) const CODE_PREFIX: &str = "bsh_";
/// How much of a code is kept, for its owner to know it by.
const SHOWN: usize = 10;
const MAX_ACTIVE: i64 = 1000;

#[derive(Debug, Clone)]
pub struct Share {
    pub id: String,
    pub code_prefix: String,
    pub uses: u64,
    pub last_used_at: Option<Timestamp>,
    pub revoked_at: Option<Timestamp>,
    pub created_at: Timestamp,
}

fn read(row: &AnyRow) -> Result<Share> {
    let time = |column| row.try_get::<Option<i64>, _>(column).map(|at| at.map(timestamp));
    Ok(Share {
        id: row.try_get("id")?,
        code_prefix: row.try_get("prefix")?,
        uses: row.try_get::<i64, _>("uses")? as u64,
        last_used_at: time("last_used_at")?,
        revoked_at: time("revoked_at")?,
        created_at: timestamp(row.try_get("created_at")?),
    })
}

/// Says neither the code nor whether it ever worked.
fn bad_code() -> Error {
    Error::refused(Refusal::NotFound, "snapshot_not_found", "this share code is wrong, or has been revoked")
}

/// Counts a use, in the transaction that makes the sandbox, unless the code has been revoked by then.
pub(super) async fn redeem(transaction: &mut Transaction, named: &Named, code: &str) -> Result<()> {
    let hold = sqlx::query("UPDATE named_snapshots SET id = id WHERE id = $1");
    hold.bind(&named.id).execute(&mut **transaction).await?;
    let count = sqlx::query(
        "UPDATE shares SET uses = uses + 1, last_used_at = $2 WHERE hash = $1 AND revoked_at IS NULL",
    );
    let counted =
        count.bind(ids::digest(code)).bind(now().as_millisecond()).execute(&mut **transaction).await?;
    if counted.rows_affected() == 1 { Ok(()) } else { Err(bad_code()) }
}

impl Control {
    /// A new share and its code, which cannot be read again.
    pub async fn share_named(&self, caller: &Caller, name: &str) -> Result<(Share, String)> {
        let mut transaction = self.database.begin().await?;
        let named = Named::lock(&mut transaction, &caller.account, name).await?;
        named.whole()?;
        let active =
            sqlx::query_scalar("SELECT COUNT(*) FROM shares WHERE named = $1 AND revoked_at IS NULL");
        let active: i64 = active.bind(&named.id).fetch_one(&mut *transaction).await?;
        if active >= MAX_ACTIVE {
            return Err(Error::conflict(
                "limit_reached",
                format!("{name} has {MAX_ACTIVE} share codes: revoke one"),
            ));
        }
        let code = ids::hex::<24>(CODE_PREFIX);
        let row = sqlx::query(
            "INSERT INTO shares (id, named, hash, prefix, uses, created_at) VALUES ($1, $2, $3, $4, 0, $5) RETURNING *",
        )
        .bind(ids::hex::<12>("shr_"))
        .bind(&named.id)
        .bind(ids::digest(&code))
        .bind(&code[..SHOWN])
        .bind(now().as_millisecond())
        .fetch_one(&mut *transaction)
        .await?;
        transaction.commit().await?;
        self.acknowledge("a share code was made").await?;
        Ok((read(&row)?, code))
    }

    /// Oldest first, with those that were revoked.
    pub async fn shares(&self, caller: &Caller, name: &str) -> Result<Vec<Share>> {
        let all = sqlx::query("SELECT * FROM shares WHERE named = $1 ORDER BY created_at, id");
        all.bind(self.named(caller, name).await?.id)
            .fetch_all(&self.database)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    /// Sandboxes that have started from the code are not touched.
    pub async fn revoke_share(&self, caller: &Caller, name: &str, share: &str) -> Result<Share> {
        let mut transaction = self.database.begin().await?;
        let named = Named::lock(&mut transaction, &caller.account, name).await?;
        let row = sqlx::query("UPDATE shares SET revoked_at = COALESCE(revoked_at, $3) WHERE id = $1 AND named = $2 RETURNING *")
            .bind(share)
            .bind(&named.id)
            .bind(now().as_millisecond())
            .fetch_optional(&mut *transaction)
            .await?;
        transaction.commit().await?;
        self.acknowledge("the share code was revoked").await?;
        read(&row.ok_or_else(|| Error::not_found("share", share))?)
    }

    pub(super) async fn shared_with(&self, code: &str) -> Result<Named> {
        let find = sqlx::query_scalar(
            "SELECT record FROM named_snapshots JOIN shares ON named = named_snapshots.id WHERE hash = $1 AND revoked_at IS NULL",
        );
        parse(find.bind(ids::digest(code)).fetch_optional(&self.database).await?)?.ok_or_else(bad_code)
    }
}
