//! What time does: it thins histories, stops sandboxes that stay in error, and erases the disks of those that
//! stay stopped. One task sleeps until the next of these is due.
//!
//! A snapshot's tier is settled when the next one supersedes it, and its time counts from then: the disk of a
//! sandbox that was idle for a month can still be had back an hour after its first change.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, de};
use tokio::sync::watch;

use crate::database::{Dialect, Transaction, now, timestamp};
use crate::save::Reason;
use crate::upkeep::Garbage;
use crate::{Control, Error, Result, Sandbox, Snapshot, State, StopRequest, describe, home, units};

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
const RETRY: Duration = Duration::from_secs(60);

/// How long something is kept. `None` is for ever.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Keep(Option<Duration>);

impl<'de> Deserialize<'de> for Keep {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = String::deserialize(from)?;
        if text.trim().eq_ignore_ascii_case("forever") {
            return Ok(Self(None));
        }
        // A bare 14 would be read as seconds, and erase disks that were meant to be kept for days.
        let time = units::parse_duration(&text).ok().filter(|_| text.trim().parse::<u64>().is_err());
        let refuse = || {
            de::Error::custom(format!(
                "{text:?} is not a time to keep things: write it like 1h, 14d or forever"
            ))
        };
        time.map(|time| Self(Some(time))).ok_or_else(refuse)
    }
}

impl Keep {
    pub(crate) fn until(self, from: Timestamp) -> Option<Timestamp> {
        from.checked_add(self.0?).ok()
    }

    fn milliseconds(self) -> Option<i64> {
        self.until(now())?;
        self.0?.as_millis().try_into().ok()
    }

    fn or_longer(self, other: Self) -> Self {
        Self(self.0.zip(other.0).map(|(ours, theirs)| ours.max(theirs)))
    }
}

/// The `[keep]` table of `config.toml`.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    /// Every snapshot.
    all: Keep,
    /// The last snapshot of each hour, and of each day, in UTC.
    hourly: Keep,
    daily: Keep,
    /// The disk of a stopped sandbox.
    stopped: Keep,
    /// How long a sandbox stays in `error` before it counts as stopped.
    error: Keep,
    /// The history of commands.
    pub(crate) commands: Keep,
}

impl Default for Retention {
    fn default() -> Self {
        let [all, hourly, daily, stopped, error, commands] =
            [HOUR, DAY, 14 * DAY, 14 * DAY, 3 * DAY, 7 * DAY].map(|time| Keep(Some(time)));
        Self { all, hourly, daily, stopped, error, commands }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tier {
    All,
    Hourly,
    Daily,
}

impl Tier {
    const ALL: [Self; 3] = [Self::All, Self::Hourly, Self::Daily];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Hourly => "hourly",
            Self::Daily => "daily",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|tier| tier.name() == name)
    }

    /// Of a snapshot taken `at`, when the next is taken at `next`.
    fn between(at: Timestamp, next: Timestamp) -> Self {
        let same = |period: Duration| {
            let [at, next] = [at, next].map(|time| time.as_second().div_euclid(period.as_secs() as i64));
            at == next
        };
        match (same(DAY), same(HOUR)) {
            (false, _) => Self::Daily,
            (true, false) => Self::Hourly,
            (true, true) => Self::All,
        }
    }
}

impl Retention {
    pub(crate) fn of(&self, tier: Tier) -> Keep {
        match tier {
            Tier::All => self.all,
            Tier::Hourly => self.hourly.or_longer(self.all),
            Tier::Daily => self.daily.or_longer(self.of(Tier::Hourly)),
        }
    }

    /// When time alone next changes a sandbox.
    pub(crate) fn due(&self, sandbox: &Sandbox) -> Option<Timestamp> {
        match sandbox.state {
            State::Archived if sandbox.data_expired_at.is_some() => None,
            State::Archived if sandbox.erase_now => sandbox.stopped_at,
            // Its owner may be unable to resume it in time.
            State::Archived if sandbox.was_stopped_by_its_wallet() => None,
            State::Archived => self.stopped.until(sandbox.stopped_at?),
            State::Error => self.error.until(sandbox.stopped_at?),
            _ => None,
        }
    }
}

/// The earliest time at which there may be something to do.
#[derive(Default)]
pub(crate) struct Alarm(watch::Sender<Option<Timestamp>>);

impl Alarm {
    pub(crate) fn no_later_than(&self, time: Option<Timestamp>) {
        let Some(time) = time else { return };
        self.0.send_if_modified(|set| set.is_none_or(|set| time < set) && set.replace(time) != Some(time));
    }

    async fn rung(&self) {
        let mut set = self.0.subscribe();
        loop {
            let left =
                set.borrow_and_update().map(|time| now().duration_until(time).try_into().unwrap_or_default());
            if tokio::time::timeout(left.unwrap_or(Duration::MAX), set.changed()).await.is_err() {
                self.0.send_replace(None);
                return;
            }
        }
    }
}

impl Control {
    pub(crate) fn retention(&self) -> &Retention {
        &self.config.settings.keep
    }

    /// Starts the time of the snapshot that was the newest until `next`.
    pub(crate) async fn supersede(&self, transaction: &mut Transaction, next: &Snapshot) -> Result<()> {
        let newest = "SELECT id, created_at FROM snapshots WHERE sandbox = $1 AND tier IS NULL ORDER BY generation DESC LIMIT 1";
        let newest: Option<(String, i64)> =
            sqlx::query_as(newest).bind(&next.of).fetch_optional(&mut **transaction).await?;
        let Some((id, at)) = newest else { return Ok(()) };
        // What a rollback leaves behind is in no later snapshot.
        let abandoned = next.reason == Reason::Rollback.name();
        let tier = if abandoned { Tier::Daily } else { Tier::between(timestamp(at), next.created_at) };
        sqlx::query("UPDATE snapshots SET tier = $2, superseded_at = $3 WHERE id = $1")
            .bind(id)
            .bind(tier.name())
            .bind(next.created_at.as_millisecond())
            .execute(&mut **transaction)
            .await?;
        self.alarm.no_later_than(self.retention().of(tier).until(next.created_at));
        Ok(())
    }

    pub(crate) async fn keep_retention(self: Arc<Self>) {
        let mut outcome = self.redate().await;
        loop {
            if !self.leave_to_steward(crate::fleet::News::Retention)
                && let Err(error) = outcome
                    .and(self.thin().await)
                    .and(self.expire_due().await)
                    .and(self.forget_commands().await)
            {
                tracing::error!("dropping what is past its time: {}", describe(&error));
                self.alarm.no_later_than(Some(now() + RETRY));
            }
            self.alarm.rung().await;
            outcome = Ok(());
        }
    }

    async fn thin(&self) -> Result<()> {
        for tier in Tier::ALL {
            let keep = self.retention().of(tier);
            let Some(milliseconds) = keep.milliseconds() else { continue };
            let past = Dialect::of(&self.database).sweep("snapshots", "tier = $1 AND superseded_at <= $2");
            let dropped = sqlx::query(past)
                .bind(tier.name())
                .bind(now().as_millisecond() - milliseconds)
                .execute(&self.database)
                .await?;
            if dropped.rows_affected() > 0 {
                self.upkeep.expect(Garbage::Aged);
            }
            let oldest = sqlx::query_scalar("SELECT MIN(superseded_at) FROM snapshots WHERE tier = $1");
            let oldest: Option<i64> = oldest.bind(tier.name()).fetch_one(&self.database).await?;
            self.alarm.no_later_than(oldest.and_then(|at| keep.until(timestamp(at))));
        }
        Ok(())
    }

    /// Once an hour at most, since commands come by the thousand. One that still runs is kept.
    async fn forget_commands(&self) -> Result<()> {
        let keep = self.retention().commands;
        let Some(milliseconds) = keep.milliseconds() else { return Ok(()) };
        self.erase_commands_until(now().as_millisecond() - milliseconds).await?;
        let oldest: Option<i64> =
            sqlx::query_scalar("SELECT MIN(created_at) FROM commands").fetch_one(&self.database).await?;
        self.alarm
            .no_later_than(oldest.and_then(|at| keep.until(timestamp(at))).map(|due| due.max(now() + HOUR)));
        Ok(())
    }

    /// Dates again the sandboxes that were dated under other settings.
    async fn redate(self: &Arc<Self>) -> Result<()> {
        for (state, keep) in
            [(State::Archived, self.retention().stopped), (State::Error, self.retention().error)]
        {
            let misdated = sqlx::query_scalar(
                "SELECT id FROM sandboxes WHERE state = $1 AND expired_at IS NULL AND COALESCE(due_at - stopped_at, -1) <> $2",
            );
            let misdated = misdated.bind(state.name()).bind(keep.milliseconds().unwrap_or(-1));
            self.advance_all(misdated.fetch_all(&self.database).await?).await?;
        }
        Ok(())
    }

    async fn expire_due(self: &Arc<Self>) -> Result<()> {
        let began = now().as_millisecond();
        let next = sqlx::query_scalar("SELECT MIN(due_at) FROM sandboxes WHERE due_at > $1").bind(began);
        let next: Option<i64> = next.fetch_one(&self.database).await?;
        self.alarm.no_later_than(next.map(timestamp));
        let due = sqlx::query_scalar("SELECT id FROM sandboxes WHERE due_at <= $1").bind(began);
        self.advance_all(due.fetch_all(&self.database).await?).await
    }

    /// One that fails does not hold up the others.
    async fn advance_all(self: &Arc<Self>, ids: Vec<String>) -> Result<()> {
        let mut outcome = Ok(());
        for id in ids {
            match self.advance(&id).await {
                Ok(()) | Err(Error::Refused { code: "not_found", .. }) => {}
                failure => outcome = failure,
            }
        }
        outcome
    }

    /// Goes by the record and the present settings, never by a date that was stored.
    async fn advance(self: &Arc<Self>, id: &str) -> Result<()> {
        let mut change = self.edit(id).await?;
        match (self.retention().due(&change).is_some_and(|due| due <= now()), change.state) {
            (false, _) => {}
            (true, State::Error) => change.request_stop(StopRequest::default(), "it was left in error"),
            (true, _) => {
                tracing::info!(sandbox = id, "erasing its disk, which is kept no longer");
                sqlx::query("DELETE FROM snapshots WHERE sandbox = $1")
                    .bind(id)
                    .execute(&mut *change.transaction)
                    .await?;
                change.lose_disk();
                home::remove_if_present(&self.console_of(id))?;
                return change.commit().await.map(|_| self.upkeep.expect(Garbage::Erased));
            }
        }
        change.commit().await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_of_minutes_thins_to_an_hour_a_day_and_two_weeks() {
        let (retention, minute) = (Retention::default(), Duration::from_secs(60));
        let first: Timestamp = "2027-03-01T00:00:10Z".parse().unwrap();
        let present = first + 30 * DAY + 12 * HOUR + 30 * minute;
        let taken = (0..).map(|count| first + count * minute).take_while(|&at| at < present);
        let expiry =
            |&at: &Timestamp| retention.of(Tier::between(at, at + minute)).until(at + minute).unwrap();
        let kept: Vec<String> =
            taken.filter(|at| expiry(at) > present).map(|at| at.strftime("%d %H:%M").to_string()).collect();

        let days = (17..=29).map(|day| format!("{day} 23:59"));
        let hours = (12..35).map(|hour| format!("{} {:02}:59", 30 + hour / 24, hour % 24));
        let minutes = (690..750).map(|minute| format!("31 {}:{:02}", minute / 60, minute % 60));
        assert_eq!(kept, days.chain(hours).chain(minutes).collect::<Vec<_>>());
    }

    #[test]
    fn a_tier_keeps_at_least_what_the_finer_ones_do_and_a_time_needs_its_unit() {
        let retention: Retention = toml::from_str("all = '30d'\nstopped = 'Forever'").unwrap();
        assert_eq!((retention.of(Tier::Daily), retention.stopped), (Keep(Some(30 * DAY)), Keep(None)));
        for text in ["stopped = 14", "stopped = '14'", "stopped = 'soon'", "weekly = '1d'"] {
            assert!(toml::from_str::<Retention>(text).is_err(), "{text}");
        }
    }
}
