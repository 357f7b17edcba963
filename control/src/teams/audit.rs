//! The audit log, and how much each key is used.
//!
//! Both are gathered in memory and written together between starts, so that a request waits for no commit of
//! theirs. A daemon that is killed loses the last few seconds, except of requests that were flushed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sqlx::Row;
use tokio::sync::Notify;

use super::keys::{DAY_MILLISECONDS, USAGE_DAYS};
use super::{Caller, Role};
use crate::database::{Dialect, now};
use crate::lookup::Select;
use crate::{Control, Page, Paging, Result, describe};

const GATHER: Duration = Duration::from_secs(2);
const LULL_LIMIT: Duration = Duration::from_secs(10);
const KEPT_DAYS: i64 = 90;
/// While the database cannot be written, entries beyond this many are dropped.
const MAX_WAITING: usize = 100_000;
const MAX_PATH: usize = 300;

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditEntry {
    /// The request's id, as in its reply and the daemon's log.
    pub id: String,
    pub created_at: Timestamp,
    pub account_id: String,
    pub login: String,
    pub key_id: String,
    /// The account or organization that was acted on.
    pub owner_id: String,
    pub method: String,
    /// Without its query. A body is never kept.
    pub path: String,
    pub status: u16,
    pub detail: Option<String>,
}

#[derive(Default)]
struct Waiting {
    entries: Vec<AuditEntry>,
    /// By key, which is the order in which every host holds their rows: how many requests, and when the last was.
    uses: BTreeMap<String, (i64, i64)>,
}

#[derive(Default)]
pub(super) struct Journal {
    waiting: Mutex<Waiting>,
    wake: Notify,
    writing: tokio::sync::Mutex<()>,
}

impl Control {
    pub fn count_request(&self, caller: &Caller) {
        let journal = &self.teams.journal;
        let mut waiting = journal.waiting.lock();
        let uses = waiting.uses.entry(caller.identity.key.clone()).or_default();
        *uses = (uses.0 + 1, now().as_millisecond());
        journal.wake.notify_one();
    }

    /// Adds a request that has been answered to the log.
    pub fn audit(&self, caller: &Caller, request: &str, method: &str, path: &str, status: u16) {
        let (owner, detail) = caller.noted.lock().take().unzip();
        let entry = AuditEntry {
            id: request.into(),
            created_at: now(),
            account_id: caller.person().id.clone(),
            login: caller.person().login.clone(),
            key_id: caller.identity.key.clone(),
            owner_id: owner.unwrap_or_else(|| caller.account.clone()),
            method: method.into(),
            path: path.chars().take(MAX_PATH).collect(),
            status,
            detail,
        };
        let mut waiting = self.teams.journal.waiting.lock();
        if waiting.entries.len() < MAX_WAITING {
            waiting.entries.push(entry);
        }
        self.teams.journal.wake.notify_one();
    }

    pub(super) async fn keep_journal(self: Arc<Self>) {
        loop {
            self.teams.journal.wake.notified().await;
            tokio::time::sleep(GATHER).await;
            let _ = tokio::time::timeout(LULL_LIMIT, self.starts.lull(GATHER)).await;
            self.flush_journal().await;
        }
    }

    /// Writes what is waiting. Entries that cannot be written wait for the next time.
    pub async fn flush_journal(&self) {
        let journal = &self.teams.journal;
        let _turn = journal.writing.lock().await;
        let waiting = std::mem::take(&mut *journal.waiting.lock());
        if waiting.entries.is_empty() && waiting.uses.is_empty() {
            return;
        }
        if let Err(error) = self.write_journal(&waiting).await {
            tracing::warn!("the audit log is behind: {}", describe(&error));
            journal.waiting.lock().entries.extend(waiting.entries);
        }
    }

    async fn write_journal(&self, waiting: &Waiting) -> Result<()> {
        /// So that a start never queues behind a long transaction.
        const BATCH: usize = 64;
        for entries in waiting.entries.chunks(BATCH) {
            let mut insert =
                Select::new("INSERT INTO audit (id, account, owner, created_at, record) VALUES ");
            for (at, entry) in entries.iter().enumerate() {
                insert
                    .sql(if at == 0 { "(" } else { ", (" })
                    .text(&entry.id)
                    .sql(", ")
                    .text(&entry.account_id);
                insert.sql(", ").text(&entry.owner_id).sql(", ").number(entry.created_at.as_millisecond());
                insert.sql(", ").text(&serde_json::to_string(entry)?).sql(")");
            }
            insert.sql(" ON CONFLICT DO NOTHING");
            insert.all(&self.database).await?;
        }
        let mut transaction = self.database.begin().await?;
        for (key, &(requests, at)) in &waiting.uses {
            let day = at / DAY_MILLISECONDS;
            let add = "INSERT INTO token_days (token, day, requests, last_used_at) VALUES ($1, $2, $3, $4) \
                       ON CONFLICT (token, day) DO UPDATE SET requests = token_days.requests + $3, last_used_at = $4";
            sqlx::query(add).bind(key).bind(day).bind(requests).bind(at).execute(&mut *transaction).await?;
            let forget = sqlx::query("DELETE FROM token_days WHERE token = $1 AND day <= $2").bind(key);
            forget.bind(day - USAGE_DAYS).execute(&mut *transaction).await?;
        }
        let forget = sqlx::query(Dialect::on(&transaction).sweep("audit", "created_at < $1"));
        forget.bind(now().as_millisecond() - KEPT_DAYS * DAY_MILLISECONDS).execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// What was done to the caller's owner, or for the operator to `everyone`. A plain member of an organization
    /// is shown their own part.
    pub async fn audit_log(
        &self,
        caller: &Caller,
        everyone: bool,
        paging: &Paging,
    ) -> Result<Page<AuditEntry>> {
        self.flush_journal().await;
        let mut select = Select::new("SELECT record FROM audit WHERE TRUE");
        if everyone {
            caller.require_operator()?;
        } else {
            select.sql(" AND owner = ").text(&caller.account);
            if caller.org().is_some_and(|org| org.role != Role::Owner) {
                select.sql(" AND account = ").text(&caller.person().id);
            }
        }
        let read = |row: &sqlx::any::AnyRow| Ok(serde_json::from_str(&row.try_get::<String, _>(0)?)?);
        select.page(&self.database, paging, read, |entry: &AuditEntry| (entry.created_at, &entry.id)).await
    }
}
