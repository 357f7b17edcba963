//! From a secret to a caller, and how fast a caller may ask.
//!
//! A key is taken on trust for a few seconds, which keeps the database off the path of a command. A change to a
//! key, an account or a member ends that trust on this host at once, and on others as soon as they hear of it.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::watch;

use super::Caller;
use super::caller::Identity;
use super::keys::MONITOR;
use crate::database::{now, timestamp};
use crate::{Control, Error, Refusal, Result};

const TRUSTED_FOR: Duration = Duration::from_secs(10);
const MONITOR_PATIENCE: Duration = Duration::from_secs(2);
/// An account that has been quiet may spend this much of its rate at once.
const BURST: Duration = Duration::from_secs(5);

/// `[api]` in `config.toml`.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApiSettings {
    /// With both of these, in PEM, `listen` speaks TLS. A relative path starts at the home.
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// For each account but the operator's.
    requests_per_second: NonZeroU32,
}

impl Default for ApiSettings {
    fn default() -> Self {
        Self { certificate: None, key: None, requests_per_second: const { NonZeroU32::new(500).unwrap() } }
    }
}

#[derive(Default)]
pub(super) struct Known {
    /// By the hash of their secret. Only keys that exist get here, which bounds it.
    keys: Mutex<HashMap<String, (Arc<Identity>, Instant)>>,
    generation: watch::Sender<u64>,
    /// By account: the time up to which its rate is spent.
    spent: Mutex<HashMap<String, Instant>>,
}

/// A secret is 256 random bits, so a fast hash without salt is enough.
pub(super) fn hash(secret: &str) -> String {
    blake3::hash(secret.as_bytes()).to_hex().to_string()
}

fn unauthorized(code: &'static str, message: impl Into<String>) -> Error {
    Error::refused(Refusal::Unauthorized, code, message)
}

impl Control {
    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        let caller = Caller::new(self.identify(&hash(secret)).await?);
        self.pace(&caller)?;
        Ok(caller)
    }

    pub(super) async fn identify(&self, hash: &str) -> Result<Arc<Identity>> {
        let known = &self.teams.known;
        let generation = *known.generation.borrow();
        let cached = known.keys.lock().get(hash).cloned();
        let identity = match cached {
            Some((identity, at)) if identity.generation == generation && at.elapsed() < TRUSTED_FOR => {
                identity
            }
            Some((identity, _))
                if identity.generation == generation && identity.scope.actions == [MONITOR] =>
            {
                self.identify_monitor(identity).await?
            }
            _ => {
                let identity = Arc::new(self.read_identity(hash, generation).await?);
                known.keys.lock().insert(hash.into(), (identity.clone(), Instant::now()));
                identity
            }
        };
        if let Some(at) = identity.expires_at.filter(|&at| at <= now()) {
            let message = format!("this token expired on {}", at.strftime("%Y-%m-%d %H:%M UTC"));
            return Err(unauthorized("api_key_expired", message));
        }
        if identity.person.suspended {
            let message = format!("the operator has suspended {}", identity.person.login);
            return Err(Error::refused(Refusal::Forbidden, "account_suspended", message));
        }
        Ok(identity)
    }

    /// Metrics matter most while the database is away, so a key that can only read those is then still trusted.
    async fn identify_monitor(&self, last: Arc<Identity>) -> Result<Arc<Identity>> {
        let read =
            tokio::time::timeout(MONITOR_PATIENCE, self.read_identity(&last.hash, last.generation)).await;
        let mut keys = self.teams.known.keys.lock();
        let identity = match read {
            Ok(Ok(identity)) => Arc::new(identity),
            Ok(Err(error @ Error::Refused { .. })) => {
                keys.remove(&last.hash);
                return Err(error);
            }
            _ => last,
        };
        keys.insert(identity.hash.clone(), (identity.clone(), Instant::now()));
        Ok(identity)
    }

    async fn read_identity(&self, hash: &str, generation: u64) -> Result<Identity> {
        let find = "SELECT id, account, scope, expires_at FROM tokens WHERE hash = $1 AND revoked_at IS NULL \
            UNION ALL SELECT id, account, scope, sign_ins.expires_at FROM sign_ins JOIN tokens ON tokens.hash = key_hash \
            WHERE sign_ins.hash = $1 AND ticket_expires_at IS NULL AND revoked_at IS NULL";
        let found: Option<(String, String, String, Option<i64>)> =
            sqlx::query_as(find).bind(hash).fetch_optional(&self.database).await?;
        let (key, account, scope, expires_at) =
            found.ok_or_else(|| unauthorized("unauthorized", "this token is not known"))?;
        Ok(Identity {
            person: self.account(&account).await?,
            orgs: self.memberships(&account).await?,
            key,
            hash: hash.into(),
            scope: serde_json::from_str(&scope)?,
            expires_at: expires_at.map(timestamp),
            generation,
        })
    }

    /// Call it after a commit that changes what somebody may do.
    pub(super) fn rights_changed(&self) {
        self.forget_rights();
        self.tell_all(crate::fleet::News::Rights);
    }

    pub(crate) fn forget_rights(&self) {
        self.teams.known.generation.send_modify(|generation| *generation += 1);
        self.teams.known.keys.lock().clear();
    }

    /// Whether a request with this `Host` came by TLS, which is ended before the API sees it. The plain port is
    /// only ever given out as 127.0.0.1.
    pub fn came_by_tls(&self, host: &str) -> bool {
        let crate::Settings { api, listen, .. } = &self.config.settings;
        let plain = |port: &str| listen.is_none_or(|tls| port != tls.port().to_string());
        api.certificate.is_some() && !host.strip_prefix("127.0.0.1:").is_some_and(plain)
    }

    fn pace(&self, caller: &Caller) -> Result<()> {
        if caller.person().operator {
            return Ok(());
        }
        let (rate, now) = (self.config.settings.api.requests_per_second.get(), Instant::now());
        let mut spent = self.teams.known.spent.lock();
        let until = spent.entry(caller.person().id.clone()).or_insert(now);
        if *until >= now + BURST {
            let message = format!("an account may make {rate} requests a second: try again in a moment");
            return Err(Error::refused(Refusal::TooMany, "rate_limited", message));
        }
        *until = now.max(*until) + Duration::from_secs(1) / rate;
        Ok(())
    }

    /// Ends when a request that was let in no longer would be, so that its stream can be cut.
    pub async fn lapsed(self: Arc<Self>, mut caller: Caller) {
        let mut generations = self.teams.known.generation.subscribe();
        loop {
            let Identity { expires_at, generation, .. } = *caller.identity;
            let left = expires_at.map(|at| now().duration_until(at).try_into().unwrap_or_default());
            let changed = async { generations.wait_for(|&seen| seen != generation).await.is_ok() };
            let _ = tokio::time::timeout(left.unwrap_or(Duration::MAX), changed).await;
            let Ok(identity) = self.identify(&caller.identity.hash).await else { return };
            caller.identity = identity;
            let sandbox = match &caller.sandbox {
                Some(id) => self.record(id).await.ok().flatten(),
                None => None,
            };
            if !caller.belongs_to(&caller.account)
                || sandbox.is_some_and(|sandbox| !caller.meets_need(&sandbox))
            {
                return;
            }
        }
    }
}
