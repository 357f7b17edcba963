//! Signing a browser in, without giving it a key.
//!
//! A key asks for a *ticket*, which is all that travels in a link. The page swaps it, once, for a token that can do
//! what the key can. That token ends with the key, at a sign-out, or after half a day.

use jiff::{SignedDuration, Timestamp};

use super::authenticate::hash;
use super::{Caller, forbidden};
use crate::database::{now, timestamp};
use crate::{Control, Error, Refusal, Result, ids};

const TICKET_LASTS: SignedDuration = SignedDuration::from_mins(2);
const TOKEN_LASTS: SignedDuration = SignedDuration::from_hours(12);
const MAX_PER_KEY: i64 = 1000;

/// A ticket or a token. It cannot be read again.
pub struct Secret {
    pub text: String,
    pub expires_at: Timestamp,
}

impl Control {
    pub async fn make_ticket(&self, caller: &Caller) -> Result<Secret> {
        let (key, began) = (&caller.identity, now());
        let sweep = sqlx::query("DELETE FROM sign_ins WHERE COALESCE(ticket_expires_at, expires_at) <= $1");
        sweep.bind(began.as_millisecond()).execute(&self.database).await?;
        let count = "SELECT (SELECT COUNT(*) FROM sign_ins WHERE hash = $1), \
                     (SELECT COUNT(*) FROM sign_ins WHERE key_hash = $1)";
        let (is_browser, live): (i64, i64) =
            sqlx::query_as(count).bind(&key.hash).fetch_one(&self.database).await?;
        if is_browser > 0 {
            return Err(forbidden("a ticket takes a key: a browser's token cannot renew itself"));
        } else if live >= MAX_PER_KEY {
            let message = format!("a key signs in at most {MAX_PER_KEY} browsers at a time");
            return Err(Error::refused(Refusal::TooMany, "limit_reached", message));
        }
        let after = |time| key.expires_at.unwrap_or(Timestamp::MAX).min(began + time);
        let ticket = Secret { text: ids::hex::<32>("ticket_"), expires_at: after(TICKET_LASTS) };
        sqlx::query(
            "INSERT INTO sign_ins (hash, key_hash, ticket_expires_at, expires_at) VALUES ($1, $2, $3, $4)",
        )
        .bind(hash(&ticket.text))
        .bind(&key.hash)
        .bind(ticket.expires_at.as_millisecond())
        .bind(after(TOKEN_LASTS).as_millisecond())
        .execute(&self.database)
        .await?;
        Ok(ticket)
    }

    /// Uses a ticket up, and gives the browser's token.
    pub async fn sign_in(&self, ticket: &str) -> Result<Secret> {
        let text = ids::hex::<32>("browser_");
        let swap = "UPDATE sign_ins SET hash = $2, ticket_expires_at = NULL \
                    WHERE hash = $1 AND ticket_expires_at > $3 RETURNING expires_at";
        let swap = sqlx::query_scalar(swap).bind(hash(ticket)).bind(hash(&text)).bind(now().as_millisecond());
        let expires_at: Option<i64> = swap.fetch_optional(&self.database).await?;
        let expires_at = expires_at.map(timestamp).ok_or_else(|| {
            Error::refused(Refusal::Unauthorized, "ticket_spent", "this link has been used, or has expired")
        })?;
        Ok(Secret { text, expires_at })
    }

    /// Ends the caller's token, with its terminals. A key is left as it is.
    pub async fn sign_out(&self, caller: &Caller) -> Result<()> {
        let end = sqlx::query("DELETE FROM sign_ins WHERE hash = $1").bind(&caller.identity.hash);
        if end.execute(&self.database).await?.rows_affected() > 0 {
            self.rights_changed();
        }
        Ok(())
    }
}
