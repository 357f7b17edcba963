//! Idempotency keys. A key is stored by the commit that adds its sandbox, so a request that is sent again, at any
//! moment and to any daemon, makes no second one.

use std::time::Duration;

use crate::change::Change;
use crate::database::{Dialect, now};
use crate::{Caller, Control, Error, NewSandbox, Result, Sandbox, ids};

const KEPT: Duration = Duration::from_secs(24 * 3600);
const MAX_KEY: usize = 255;

/// A key, as one attempt at a request holds it.
#[derive(Clone)]
pub struct Idempotency {
    account: String,
    key: String,
    fingerprint: String,
    attempt: String,
    /// Which of the request's sandboxes this is.
    number: i64,
}

fn oldest_kept() -> i64 {
    (now() - KEPT).as_millisecond()
}

fn in_progress() -> Error {
    Error::conflict(
        "idempotency_in_progress",
        "a request with this Idempotency-Key is under way: send it again",
    )
}

impl Idempotency {
    /// `request` is all that makes two requests the same.
    pub fn new(caller: &Caller, key: &[u8], request: &[u8]) -> Result<Self> {
        let key = str::from_utf8(key).ok().filter(|key| (1..=MAX_KEY).contains(&key.len()));
        let key = key.ok_or_else(|| {
            Error::invalid(
                "invalid_idempotency_key",
                format!("an Idempotency-Key is 1 to {MAX_KEY} bytes of text"),
            )
        })?;
        Ok(Self {
            account: caller.account.clone(),
            key: key.into(),
            fingerprint: blake3::hash(request).to_hex().to_string(),
            attempt: ids::hex::<8>(""),
            number: 0,
        })
    }

    /// Fails if another attempt has the key.
    pub(crate) async fn claim(&self, change: &mut Change) -> Result<()> {
        let sandbox = change.id.clone();

        let added = sqlx::query(
            "INSERT INTO idempotency (account, name, number, fingerprint, attempt, sandbox, created_at) \
             VALUES ($1, $2, $3, $4, $5, $6, $7) \
             ON CONFLICT (account, name, number) DO UPDATE SET fingerprint = $4, attempt = $5, sandbox = $6, \
             created_at = $7 WHERE idempotency.created_at < $8",
        )
        .bind(&self.account)
        .bind(&self.key)
        .bind(self.number)
        .bind(&self.fingerprint)
        .bind(&self.attempt)
        .bind(sandbox)
        .bind(now().as_millisecond())
        .bind(oldest_kept())
        .execute(&mut *change.transaction)
        .await?;
        if added.rows_affected() == 0 {
            return Err(in_progress());
        }
        let expire = sqlx::query(Dialect::on(&change.transaction).sweep("idempotency", "created_at < $1"));
        Ok(expire.bind(oldest_kept()).execute(&mut *change.transaction).await.map(drop)?)
    }
}

impl Control {
    /// Has `make` add these sandboxes, unless an earlier request with the key did: then they are the result.
    pub async fn once<F: Future<Output = Result<Vec<Sandbox>>>>(
        &self,
        caller: &Caller,
        key: Option<Idempotency>,
        mut wanted: Vec<NewSandbox>,
        make: impl FnOnce(Vec<NewSandbox>) -> F,
    ) -> Result<Vec<Sandbox>> {
        let Some(key) = key else { return make(wanted).await };
        let earlier = sqlx::query_as(
            "SELECT fingerprint, sandbox FROM idempotency WHERE account = $1 AND name = $2 AND created_at >= $3 ORDER BY number",
        );
        let earlier: Vec<(String, String)> =
            earlier.bind(&key.account).bind(&key.key).bind(oldest_kept()).fetch_all(&self.database).await?;
        if earlier.iter().any(|(fingerprint, _)| *fingerprint != key.fingerprint) {
            let message = "this Idempotency-Key was used for a different request";
            return Err(Error::conflict("idempotency_key_reused", message));
        } else if earlier.len() == wanted.len() {
            return futures::future::try_join_all(earlier.iter().map(|(_, id)| self.find(caller, id))).await;
        } else if !earlier.is_empty() {
            return Err(in_progress());
        }
        let several = wanted.len() > 1;
        for (number, new) in (0..).zip(&mut wanted) {
            new.idempotency = Some(Idempotency { number, ..key.clone() });
        }
        let made = make(wanted).await;
        if several && made.is_err() {
            // Those that were made have been deleted again.
            let release =
                sqlx::query("DELETE FROM idempotency WHERE account = $1 AND name = $2 AND attempt = $3");
            release.bind(&key.account).bind(&key.key).bind(&key.attempt).execute(&self.database).await?;
        }
        made
    }
}
