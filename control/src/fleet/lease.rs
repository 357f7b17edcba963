//! This host's lease, and its line to the others: one connection of its own, so that a busy pool cannot cost the
//! lease, and so that a renewal shows that no news has been missed.
//!
//! A host that loses its lease does nothing about it. Its guests run on, and its commits are judged by their rows.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sqlx::AssertSqlSafe;
use sqlx::postgres::PgListener;
use tokio::time::{MissedTickBehavior, timeout};

use super::hosts::NOW;
use super::news::EVERYONE;
use super::{HostState, News};
use crate::{Control, Error, Result, describe};

/// How many times a lease is renewed in its length.
const RENEWALS: u32 = 4;
const RECONNECT: Duration = Duration::from_millis(500);
const FAREWELL: Duration = Duration::from_secs(3);

impl Control {
    pub(super) async fn keep_lease(self: Arc<Self>) {
        loop {
            let Err(error) = self.hold_lease().await;
            if self.member_of().steady_since.lock().take().is_some() {
                tracing::warn!(
                    "this host's lease is not being renewed. Its guests run on: {}",
                    describe(&error)
                );
            }
            tokio::time::sleep(RECONNECT).await;
        }
    }

    /// A connection that has been cut off may never say so.
    async fn in_time<T>(&self, call: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        let outcome = timeout(self.member_of().member.lease / 2, call).await;
        Ok(outcome.map_err(|late| sqlx::Error::Io(late.into()))??)
    }

    async fn hold_lease(&self) -> Result<Infallible> {
        let (fleet, url) = (self.member_of(), self.config.database.as_ref().expect("a fleet has one"));
        let mut line = self.in_time(PgListener::connect(url.expose())).await?;
        line.eager_reconnect(false);
        self.in_time(line.listen_all([EVERYONE, &self.host])).await?;
        let mut renewals = tokio::time::interval(fleet.member.lease / RENEWALS);
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        renewals.reset();
        self.renew(&mut line).await?;
        *fleet.steady_since.lock() = Some(Instant::now());
        self.tell_all(News::Hosts);
        self.catch_up_on_news();
        loop {
            tokio::select! {
                biased;
                _ = renewals.tick() => {
                    self.renew(&mut line).await?;
                    self.hear(News::Hosts);
                }
                (channel, news) = fleet.outgoing.next() => {
                    let notify = sqlx::query("SELECT pg_notify($1, $2)").bind(&channel).bind(news.encode());
                    let sent = self.in_time(notify.execute(&mut line)).await;
                    sent.inspect_err(|_| fleet.outgoing.add((channel, news)))?;
                }
                heard = line.try_recv() => {
                    let closed = || Error::from(sqlx::Error::Io(io::ErrorKind::ConnectionReset.into()));
                    // A later release may know of more kinds.
                    if let Ok(news) = serde_json::from_str(heard?.ok_or_else(closed)?.payload()) {
                        self.hear(news);
                    }
                }
            }
        }
    }

    async fn renew(&self, line: &mut PgListener) -> Result<()> {
        let fleet = self.member_of();
        let state = if fleet.leaving.load(Ordering::SeqCst) { HostState::Stopped } else { HostState::Up };
        let renew = format!("UPDATE hosts SET state = $2, memory_free = $3, seen_at = {NOW} WHERE id = $1");
        let renew = sqlx::query(AssertSqlSafe(renew)).bind(&self.host).bind(state.name());
        if self.in_time(renew.bind(self.free_memory() as i64).execute(line)).await?.rows_affected() == 0 {
            // It was removed while it was away.
            fleet.member.enrol(&self.database).await?;
        }
        *fleet.renewed_at.lock() = Instant::now();
        Ok(())
    }

    /// `None` for a host that is in no fleet.
    pub(crate) fn holds_lease(&self) -> Option<bool> {
        self.fleet.as_ref().map(|fleet| fleet.renewed_at.lock().elapsed() <= fleet.member.lease)
    }

    /// Whether this host has been able to see renewals for a whole lease. After an outage of the database
    /// nobody has, so nobody is taken for lost.
    pub(super) fn is_steady(&self) -> bool {
        let fleet = self.member_of();
        fleet.steady_since.lock().is_some_and(|since| since.elapsed() > fleet.member.lease)
    }

    /// For a daemon that is ending. One whose guests run on keeps its lease, for the next to renew.
    pub(crate) async fn end_lease(&self) {
        let Some(fleet) = self.fleet.as_ref().filter(|_| self.slots.all().is_empty()) else { return };
        fleet.leaving.store(true, Ordering::SeqCst);
        let leave = sqlx::query(
            "WITH gone AS (UPDATE hosts SET state = 'stopped' WHERE id = $1 RETURNING id) \
             SELECT 1 FROM gone, pg_notify($2, $3)",
        );
        let leave = leave.bind(&self.host).bind(EVERYONE).bind(News::Hosts.encode());
        if !matches!(timeout(FAREWELL, leave.execute(&self.database)).await, Ok(Ok(_))) {
            tracing::warn!("the database was not told that this host has stopped, so it will show as lost");
        }
    }
}

#[cfg(test)]
mod tests {
    use sqlx::Executor;

    use super::*;
    use crate::database::Dialect;
    use crate::testing::Site;

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    async fn a_host_is_not_ready_while_its_lease_has_lapsed() {
        Site::run(Dialect::Postgres, async |site| {
            let control = Control::open(site.config("fleet.lease = '4s'")).await.unwrap();
            let until_failing = async |names: &[&str]| loop {
                let checks = control.readiness().await.into_iter();
                if checks.filter(|check| check.problem.is_some()).map(|check| check.name).eq(names.to_vec()) {
                    break;
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            };
            let mut in_the_way = control.database.begin().await.unwrap();
            in_the_way.execute("SELECT 1 FROM hosts FOR UPDATE").await.unwrap();
            until_failing(&["lease"]).await;
            drop(in_the_way);
            until_failing(&[]).await;
        })
        .await;
    }
}
