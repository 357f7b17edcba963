//! API keys. Only their hashes are stored, and no key can make, rotate or revoke one that outranks it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::authenticate::hash;
use super::{Caller, Target, forbidden};
use crate::database::{Transaction, lock, now, timestamp};
use crate::{Control, Error, Refusal, Result, Sandbox, ids};

pub const EVERYTHING: &str = "*";
pub(super) const MONITOR: &str = "monitor";
/// Boat's names, the two for disks and images, and one for an operator's metrics.
pub const ACTIONS: &[&str] = &[
    "sandbox.create",
    "sandbox.read",
    "sandbox.update",
    "sandbox.stop",
    "sandbox.resume",
    "sandbox.fork",
    "sandbox.delete",
    "sandbox.delete-own",
    "exec",
    "file.read",
    "file.write",
    "ssh",
    "host",
    "snapshot.read",
    "snapshot.write",
    "environment.read",
    "environment.write",
    "disk.read",
    "disk.write",
    "account.read",
    "account.admin",
    MONITOR,
    EVERYTHING,
];
/// Each with its actions, between spaces.
pub const PRESETS: &[(&str, &str)] = &[
    ("admin", EVERYTHING),
    (
        "ci",
        "sandbox.create sandbox.read sandbox.update sandbox.stop sandbox.resume sandbox.fork sandbox.delete-own \
         exec file.read file.write snapshot.read snapshot.write account.read",
    ),
    (
        "full-sandbox",
        "sandbox.read sandbox.update sandbox.stop sandbox.resume exec file.read file.write ssh host \
         snapshot.read snapshot.write account.read",
    ),
    ("read-only", "sandbox.read file.read snapshot.read disk.read account.read"),
];
pub const DEFAULT_KEY_DAYS: u64 = 30;
pub const MAX_KEY_DAYS: u64 = 3650;
pub(super) const DAY_MILLISECONDS: i64 = 86_400_000;
pub(super) const USAGE_DAYS: i64 = 30;
const MAX_KEYS: i64 = 1000;
const MAX_NAMED: usize = 100;
const PREFIX: usize = "boat_".len() + 4;

/// What a key may do, and where.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Scope {
    pub actions: Vec<String>,
    /// With this or `environments` set, it works only on what they name.
    pub sandboxes: Option<Vec<String>>,
    /// It reaches the sandboxes that are on these too, and may create them.
    pub environments: Option<Vec<String>>,
}

pub enum Lifetime {
    /// Thirty days, or what is left to the key that makes it.
    Default,
    For(Duration),
    Endless,
}

pub struct Key {
    pub id: String,
    pub account: String,
    pub name: String,
    pub prefix: String,
    pub last_four: String,
    pub scope: Scope,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub revoked_at: Option<Timestamp>,
    pub last_used_at: Option<Timestamp>,
    /// In the last thirty days.
    pub requests: u64,
    /// How many of those that it created have run and still exist.
    pub sandboxes: u64,
    hash: String,
}

impl Scope {
    pub(super) fn everything() -> Self {
        Self { actions: vec![EVERYTHING.into()], sandboxes: None, environments: None }
    }

    pub fn is_everything(&self) -> bool {
        self.allows(EVERYTHING) && !self.is_limited()
    }

    pub fn is_limited(&self) -> bool {
        self.sandboxes.is_some() || self.environments.is_some()
    }

    /// `None` for a key that is not limited.
    pub fn only_environments(&self) -> Option<Vec<String>> {
        self.is_limited().then(|| self.environments.clone().unwrap_or_default())
    }

    pub fn allows(&self, action: &str) -> bool {
        self.actions.iter().any(|own| own == EVERYTHING || own == action)
    }

    pub(crate) fn reaches(&self, sandbox: &Sandbox) -> bool {
        !self.is_limited()
            || self.sandboxes.iter().flatten().any(|id| *id == sandbox.id)
            || sandbox.environment.as_ref().is_some_and(|pin| self.reaches_environment(&pin.id))
    }

    pub(crate) fn reaches_environment(&self, environment: &str) -> bool {
        !self.is_limited() || self.environments.iter().flatten().any(|id| id == environment)
    }

    /// A limited key manages no keys.
    fn covers(&self, other: &Self) -> bool {
        !self.is_limited() && other.actions.iter().all(|action| self.allows(action))
    }
}

impl Caller {
    fn check_could_create(&self, scope: &Scope, expires_at: Option<Timestamp>) -> Result<()> {
        let end = |at: Option<Timestamp>| at.unwrap_or(Timestamp::MAX);
        if self.scope().covers(scope) && end(expires_at) <= end(self.identity.expires_at) {
            return Ok(());
        }
        Err(forbidden("a key may manage only keys that can do no more, and last no longer, than itself"))
    }
}

/// A secret, and what is stored of it in the clear.
fn new_secret() -> (String, String) {
    let secret = ids::hex::<32>("boat_");
    let hint = format!("{} {}", &secret[..PREFIX], &secret[secret.len() - 4..]);
    (secret, hint)
}

impl Control {
    /// The caller's account, or for the operator the one that is named.
    async fn key_holder(&self, caller: &Caller, account: Option<&str>) -> Result<String> {
        let Some(name) = account else { return Ok(caller.person().id.clone()) };
        caller.require_operator()?;
        Ok(self.account(name).await?.id)
    }

    /// A key and its secret, which cannot be read again.
    pub async fn create_key(
        &self,
        caller: &Caller,
        account: Option<&str>,
        name: &str,
        mut scope: Scope,
        lifetime: Lifetime,
    ) -> Result<(Key, String)> {
        let account = self.key_holder(caller, account).await?;
        crate::request::check_name(name)?;
        scope.actions.sort();
        scope.actions.dedup();
        if scope.actions.is_empty() || !scope.actions.iter().all(|action| ACTIONS.contains(&action.as_str()))
        {
            let message = format!("a key has one or more of these actions: {}", ACTIONS.join(", "));
            return Err(Error::invalid("invalid_scope", message));
        }
        if scope.sandboxes.iter().chain(&scope.environments).any(|ids| !(1..=MAX_NAMED).contains(&ids.len()))
        {
            let message = format!("a list of a key's sandboxes or environments has 1 to {MAX_NAMED}");
            return Err(Error::invalid("invalid_scope", message));
        }
        for id in scope.environments.iter_mut().flatten() {
            *id = self.environment_id(caller, id).await?;
        }
        for id in scope.sandboxes.iter_mut().flatten() {
            let aimed = self.aim(caller.clone(), Target::Sandbox(id)).await?;
            *id = self.find(&aimed, id).await?.id;
        }
        let after = |seconds: u64| now() + SignedDuration::from_secs(seconds as i64);
        let expires_at = match lifetime {
            Lifetime::Default => {
                caller.identity.expires_at.into_iter().chain([after(DEFAULT_KEY_DAYS * 86_400)]).min()
            }
            Lifetime::For(time) if (1..=MAX_KEY_DAYS * 86_400).contains(&time.as_secs()) => {
                Some(after(time.as_secs()))
            }
            Lifetime::For(_) => {
                return Err(Error::invalid("invalid_ttl", format!("a key lasts 1 s to {MAX_KEY_DAYS} days")));
            }
            Lifetime::Endless => None,
        };
        caller.check_could_create(&scope, expires_at)?;
        let mut transaction = self.database.begin().await?;
        lock(&mut transaction, &format!("keys {account}")).await?;
        let live = "SELECT COUNT(*) FROM tokens WHERE account = $1 AND revoked_at IS NULL \
                    AND (expires_at IS NULL OR expires_at > $2)";
        let live = sqlx::query_scalar::<_, i64>(live).bind(&account).bind(now().as_millisecond());
        if live.fetch_one(&mut *transaction).await? >= MAX_KEYS {
            let message = format!("an account has at most {MAX_KEYS} keys: revoke some");
            return Err(Error::refused(Refusal::TooMany, "limit_reached", message));
        }
        let (id, secret) = Self::add_key(transaction, &account, name, &scope, expires_at).await?;
        caller.note(&account, format!("{id} for {}", scope.actions.join(" ")));
        Ok((self.read_key(&id).await?, secret))
    }

    /// Ends the transaction that makes a key, and gives its id and its secret.
    pub(super) async fn add_key(
        mut transaction: Transaction,
        account: &str,
        name: &str,
        scope: &Scope,
        expires_at: Option<Timestamp>,
    ) -> Result<(String, String)> {
        let (id, (secret, hint)) = (ids::hex::<12>("key_"), new_secret());
        let add = "INSERT INTO tokens (id, account, name, hash, hint, scope, created_at, expires_at) \
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8)";
        sqlx::query(add)
            .bind(&id)
            .bind(account)
            .bind(name)
            .bind(hash(&secret))
            .bind(hint)
            .bind(serde_json::to_string(scope)?)
            .bind(now().as_millisecond())
            .bind(expires_at.map(|at| at.as_millisecond()))
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await?;
        Ok((id, secret))
    }

    /// An account's keys that have not been revoked. A key that may not do everything is shown none.
    pub async fn keys(&self, caller: &Caller, account: Option<&str>) -> Result<Vec<Key>> {
        let account = self.key_holder(caller, account).await?;
        if caller.scope().is_everything() { self.read_keys("", &account).await } else { Ok(Vec::new()) }
    }

    async fn read_key(&self, id: &str) -> Result<Key> {
        self.read_keys(id, "").await?.pop().ok_or_else(|| Error::not_found("key", id))
    }

    /// The key `id`, and the keys of `account` that have not been revoked.
    async fn read_keys(&self, id: &str, account: &str) -> Result<Vec<Key>> {
        type Moment = Option<i64>;
        type Row = (String, String, String, String, String, String, i64, Moment, Moment, Moment, i64, i64);
        self.flush_journal().await;
        let find = "SELECT id, account, name, hash, hint, scope, created_at, expires_at, revoked_at, \
            (SELECT MAX(last_used_at) FROM token_days WHERE token = tokens.id), \
            (SELECT CAST(COALESCE(SUM(requests), 0) AS BIGINT) FROM token_days WHERE token = tokens.id AND day > $3), \
            (SELECT COUNT(*) FROM sandboxes WHERE state <> 'deleted' \
                AND sandboxes.id IN (SELECT sandbox FROM stretches WHERE token = tokens.id)) \
            FROM tokens WHERE id = $1 OR (account = $2 AND revoked_at IS NULL) ORDER BY created_at, id";
        let since = now().as_millisecond() / DAY_MILLISECONDS - USAGE_DAYS;
        let rows: Vec<Row> =
            sqlx::query_as(find).bind(id).bind(account).bind(since).fetch_all(&self.database).await?;
        let read = |row: Row| {
            let (id, account, name, hash, hint, scope, created, expires, revoked, used, requests, sandboxes) =
                row;
            let (prefix, last_four) = hint.split_once(' ').unwrap_or_default();
            Ok(Key {
                id,
                account,
                name,
                prefix: prefix.into(),
                last_four: last_four.into(),
                scope: serde_json::from_str(&scope)?,
                created_at: timestamp(created),
                expires_at: expires.map(timestamp),
                revoked_at: revoked.map(timestamp),
                last_used_at: used.map(timestamp),
                requests: requests as u64,
                sandboxes: sandboxes as u64,
                hash,
            })
        };
        rows.into_iter().map(read).collect()
    }

    /// One of the caller's keys, or for the operator anybody's.
    async fn own_key(&self, caller: &Caller, id: &str) -> Result<Key> {
        let key = self.read_key(id).await?;
        if key.account != caller.person().id && !caller.operator {
            return Err(Error::not_found("key", id));
        }
        caller.check_could_create(&key.scope, key.expires_at)?;
        Ok(key)
    }

    /// A key, revoked or not, with the sandboxes that it created and that the caller can still see.
    pub async fn key_usage(&self, caller: &Caller, id: &str) -> Result<(Key, Vec<Sandbox>)> {
        let key = self.own_key(caller, id).await?;
        let find = "SELECT record FROM sandboxes WHERE state <> 'deleted' \
                    AND id IN (SELECT sandbox FROM stretches WHERE token = $1) ORDER BY created_at DESC LIMIT 1000";
        let records: Vec<String> = sqlx::query_scalar(find).bind(id).fetch_all(&self.database).await?;
        let mut made =
            records.iter().map(|record| serde_json::from_str(record)).collect::<Result<Vec<Sandbox>, _>>()?;
        made.retain(|sandbox| caller.belongs_to(&sandbox.owner));
        Ok((key, made))
    }

    async fn changeable_key(&self, caller: &Caller, id: &str) -> Result<Key> {
        let key = self.own_key(caller, id).await?;
        if key.revoked_at.is_some() {
            return Err(Error::not_found("key", id));
        }
        if self.local_key()?.as_ref() == Some(&key.hash) {
            let message =
                "this is the token in the daemon's home: remove that file and restart the daemon first";
            return Err(Error::conflict("key_in_use", message));
        }
        caller.note(&key.account, key.name.clone());
        Ok(key)
    }

    /// Gives a key a new secret, and keeps its scope and its expiry.
    pub async fn rotate_key(&self, caller: &Caller, id: &str) -> Result<(Key, String)> {
        if self.changeable_key(caller, id).await?.expires_at.is_some_and(|at| at <= now()) {
            return Err(Error::conflict("api_key_expired", format!("{id} has expired: create another key")));
        }
        let (secret, hint) = new_secret();
        let update = sqlx::query("UPDATE tokens SET hash = $2, hint = $3 WHERE id = $1").bind(id);
        update.bind(hash(&secret)).bind(hint).execute(&self.database).await?;
        self.rights_changed();
        // The old secret is gone, so the new one must reach the caller even while the bucket is down.
        if let Err(error) = self.recorded().await {
            tracing::warn!("a restore would bring back the old secret of {id}: {}", crate::describe(&error));
        }
        Ok((self.read_key(id).await?, secret))
    }

    pub async fn revoke_key(&self, caller: &Caller, id: &str) -> Result<()> {
        self.changeable_key(caller, id).await?;
        let update = sqlx::query("UPDATE tokens SET revoked_at = $2 WHERE id = $1").bind(id);
        update.bind(now().as_millisecond()).execute(&self.database).await?;
        self.rights_changed();
        self.acknowledge(&format!("{id} was revoked")).await
    }
}
