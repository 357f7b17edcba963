//! The meter: a stretch for each time that a sandbox ran, from when it had its machine until its stop began.
//!
//! A stretch opens and closes in the transaction that changes the state, so a crash can neither lose nor repeat
//! one. A guest that outlives its daemon is metered on. One that the next daemon finds gone is metered up to the
//! last time that a daemon was there to see it.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::Caller;
use crate::database::{Transaction, now};
use crate::lookup::Select;
use crate::{Control, Error, Result, Sandbox, SandboxType, State, describe};

/// The end of a stretch that has not ended.
pub(super) const OPEN: i64 = i64::MAX;
/// The weight of the default size. It makes the others whole numbers.
pub(super) const UNIT_WEIGHT: i64 = 18;
/// A file in the home, touched this often while a sandbox runs.
const PULSE_FILE: &str = "last-seen";
const PULSE: Duration = Duration::from_secs(5);
/// Wallets are looked at this long after a start or a stop, and not in its way.
const GATHER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Meter {
    /// A stretch began or ended, or a wallet changed.
    pub(super) changed: Notify,
    /// Until what an earlier daemon left has been taken up: when that daemon was last there.
    unwatched_since: Mutex<Option<i64>>,
}

/// What one sandbox used at one size.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UsageRow {
    /// The account or organization that paid.
    pub owner: String,
    pub owner_id: String,
    pub created_by: String,
    pub sandbox_id: String,
    pub name: String,
    #[serde(rename = "type")]
    pub sandbox_type: SandboxType,
    pub running_seconds: f64,
    /// Times the size's multiplier.
    pub billable_seconds: f64,
    /// At list price, whether or not a plan included it.
    pub dollars: f64,
}

pub(super) fn weight(size: SandboxType) -> i64 {
    match size {
        SandboxType::Small => 9,
        SandboxType::Default => UNIT_WEIGHT,
        SandboxType::Large => 36,
        SandboxType::Xlarge => 100,
    }
}

pub fn multiplier(size: SandboxType) -> f64 {
    weight(size) as f64 / UNIT_WEIGHT as f64
}

pub(super) fn size_named(name: &str) -> SandboxType {
    SandboxType::ALL.into_iter().find(|size| size.name() == name).unwrap_or(SandboxType::Default)
}

/// How long the start that just ended had its machine. Building an image or booting a template is not paid for.
fn milliseconds_with_machine(sandbox: &Sandbox) -> i64 {
    let phases = sandbox.last_start.iter().flat_map(|report| &report.phases);
    let after = phases.skip_while(|phase| phase.name != "machine").skip(1);
    // Most of these are the guest's word, and it cannot have had a machine for longer than a start may take.
    (after.map(|phase| phase.milliseconds).sum::<f64>() as i64)
        .min(crate::guest::START_LIMIT.as_millis() as i64)
}

impl Control {
    /// Says whether a stretch began or ended.
    pub(super) async fn meter(
        &self,
        transaction: &mut Transaction,
        before: super::Before,
        sandbox: &Sandbox,
    ) -> Result<bool> {
        let at = now().as_millisecond();
        let query = match (before.state == State::Ready, sandbox.state == State::Ready) {
            (false, true) => sqlx::query(
                "INSERT INTO stretches (began_at, owner, creator, token, size, name, sandbox, ended_at) \
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
            )
            .bind(match before.stranded_since {
                Some(lost) => {
                    self.ran_on_since(transaction, sandbox, lost).await?.map_or(at, |since| since.min(at))
                }
                None => at - milliseconds_with_machine(sandbox),
            })
            .bind(&sandbox.owner)
            .bind(&sandbox.sharing.creator_login)
            .bind(&sandbox.sharing.key)
            .bind(sandbox.size.sandbox_type().name()),
            (true, false) => {
                let last_seen =
                    self.teams.meter.unwatched_since.lock().filter(|_| sandbox.state == State::Error);
                let last_seen =
                    sandbox.stranded.as_ref().map(|lost| lost.since.as_millisecond()).or(last_seen);
                sqlx::query(
                    "UPDATE stretches SET ended_at = CASE WHEN began_at > $1 THEN began_at ELSE $1 END, name = $2 \
                     WHERE sandbox = $3 AND ended_at = $4",
                )
                .bind(last_seen.map_or(at, |seen| seen.min(at)))
            }
            _ => return Ok(false),
        };
        query.bind(&sandbox.name).bind(&sandbox.id).bind(OPEN).execute(&mut **transaction).await?;
        Ok(true)
    }

    /// For a host that has come back: where the meter stopped, if the guest is still running. Nobody knows when one
    /// that is not came to its end.
    async fn ran_on_since(
        &self,
        transaction: &mut Transaction,
        sandbox: &Sandbox,
        lost: Timestamp,
    ) -> Result<Option<i64>> {
        let guest = self.slot(&sandbox.id).and_then(|slot| slot.read(|held| held.guest.clone()));
        if guest.is_none_or(|guest| guest.machine.exited().now_or_never().is_some()) {
            return Ok(None);
        }
        let last = sqlx::query_scalar("SELECT MAX(ended_at) FROM stretches WHERE sandbox = $1");
        let last: Option<i64> = last.bind(&sandbox.id).fetch_one(&mut **transaction).await?;
        Ok(last.max(Some(lost.as_millisecond())))
    }

    /// Call it before taking up what an earlier daemon left.
    pub(crate) fn note_outage(&self) {
        let touched = self.config.home.path().join(PULSE_FILE).metadata().and_then(|about| about.modified());
        let at = touched.ok().and_then(|at| Timestamp::try_from(at).ok());
        *self.teams.meter.unwatched_since.lock() = Some(at.map_or(0, |at| at.as_millisecond()));
    }

    /// Sleeps while nothing runs.
    pub(super) async fn keep_metering(self: Arc<Self>) {
        let meter = &self.teams.meter;
        meter.unwatched_since.lock().take();
        let mut wallets_due = Some(Instant::now());
        loop {
            let running =
                self.slots.all().iter().any(|slot| slot.read(|held| held.record.state == State::Ready));
            if running {
                let file = self.config.home.path().join(PULSE_FILE);
                let touch = move || File::create(file)?.set_modified(SystemTime::now());
                // Without it a lost machine is metered for less, which harms nobody's disk.
                let _ = tokio::task::spawn_blocking(touch).await;
            }
            let is_due = wallets_due.take_if(|due| *due <= Instant::now()).is_some();
            if is_due && !self.leave_to_steward(crate::fleet::News::Wallets) {
                let next = self.enforce_wallets().await.unwrap_or_else(|error| {
                    tracing::error!("settling wallets: {}", describe(&error));
                    Some(PULSE)
                });
                wallets_due = next.map(|next| Instant::now() + next);
            }
            let wake = wallets_due.into_iter().chain(running.then(|| Instant::now() + PULSE)).min();
            let left = wake.map_or(Duration::MAX, |wake| wake.saturating_duration_since(Instant::now()));
            if tokio::time::timeout(left, meter.changed.notified()).await.is_ok() {
                tokio::time::sleep(GATHER).await;
                wallets_due = Some(Instant::now());
            }
        }
    }

    pub fn seconds_per_dollar(&self) -> u32 {
        self.config.settings.billing.seconds_per_dollar.get()
    }

    /// What the caller's owner used between two times, or for the operator what `everyone` did.
    pub async fn usage(
        &self,
        caller: &Caller,
        everyone: bool,
        since: Timestamp,
        until: Timestamp,
    ) -> Result<Vec<UsageRow>> {
        if everyone {
            caller.require_operator()?;
        }
        self.usage_where((!everyone).then_some((" AND owner = ", caller.account.as_str())), since, until)
            .await
    }

    /// What a sandbox, which the caller has been found to see, used between two times.
    pub async fn usage_of(&self, sandbox: &str, since: Timestamp, until: Timestamp) -> Result<Vec<UsageRow>> {
        self.usage_where(Some((" AND sandbox = ", sandbox)), since, until).await
    }

    /// What the owner's sandboxes that have been deleted used since a time.
    pub async fn usage_of_deleted(&self, caller: &Caller, since: Timestamp) -> Result<Vec<UsageRow>> {
        let gone = " AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = sandbox AND state <> 'deleted') AND owner = ";
        self.usage_where(Some((gone, &caller.account)), since, Timestamp::MAX).await
    }

    async fn usage_where(
        &self,
        condition: Option<(&'static str, &str)>,
        since: Timestamp,
        until: Timestamp,
    ) -> Result<Vec<UsageRow>> {
        if since > until {
            return Err(Error::invalid("invalid_query", "since is later than until"));
        }
        let (since, until) = (since.as_millisecond(), until.min(now()).as_millisecond());
        let mut select = Select::new(
            "SELECT COALESCE((SELECT login FROM accounts WHERE id = owner), \
                (SELECT orgs.name FROM orgs WHERE id = owner), owner), owner, creator, sandbox, MAX(name), size, \
             CAST(SUM(CASE WHEN ended_at < $2 THEN ended_at ELSE $2 END \
                - CASE WHEN began_at > $1 THEN began_at ELSE $1 END) AS BIGINT) \
             FROM stretches WHERE $1 <= $2 AND ended_at > ",
        );
        select.number(since).sql(" AND began_at < ").number(until);
        if let Some((column, value)) = condition {
            select.sql(column).text(value);
        }
        select.sql(" GROUP BY owner, creator, sandbox, size ORDER BY 1, MIN(began_at)");
        let read = |row: &sqlx::any::AnyRow| {
            let (owner, owner_id, created_by, sandbox_id, name, size, milliseconds): (
                _,
                _,
                _,
                _,
                _,
                String,
                i64,
            ) = sqlx::FromRow::from_row(row)?;
            let sandbox_type = size_named(&size);
            let billable_seconds = (milliseconds * weight(sandbox_type) / UNIT_WEIGHT) as f64 / 1e3;
            Ok(UsageRow {
                owner,
                owner_id,
                created_by,
                sandbox_id,
                name,
                sandbox_type,
                running_seconds: milliseconds as f64 / 1e3,
                billable_seconds,
                dollars: (billable_seconds * 1e6 / f64::from(self.seconds_per_dollar())).round() / 1e6,
            })
        };
        select.all(&self.database).await?.iter().map(read).collect()
    }
}
