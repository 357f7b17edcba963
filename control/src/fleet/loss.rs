//! A host that has lost its lease, and one that comes back.
//!
//! Its sandboxes are *stranded*: they show as `error`, and keep their host and epoch. If the host is the next to
//! touch such a record, it is put back as it was. If a resume or a stop is, it is taken from the host, whose
//! commits fail from then on, and whose overlay becomes a stray.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use super::hosts::{self, NOW};
use super::{HostState, News};
use crate::database::{now, timestamp};
use crate::{Control, Error, Result, Sandbox, State, StopStatus};

/// What a record was before its host was lost.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Stranded {
    /// When the host was last seen.
    pub(crate) since: Timestamp,
    state: State,
    error: Option<String>,
    stop_at: Option<Timestamp>,
    stopped_at: Option<Timestamp>,
}

impl Sandbox {
    /// `heir` erases it if it was deleted.
    fn lose_host(&mut self, since: Timestamp, heir: &str) {
        match self.state {
            State::Archived => self.released(),
            State::Deleted => self.host = Some(heir.into()),
            state => {
                let (host, seen) = (self.host.as_deref().unwrap_or_default(), since.strftime("%F %T UTC"));
                let why = format!(
                    "its host, {host}, has not been heard from since {seen}. It carries on if that comes back, and \
                     a resume starts it elsewhere from its last save"
                );
                let (error, stop_at) = (self.error.replace(why), self.stop_at.take());
                let stopped_at = self.stopped_at.replace(now());
                self.stranded = Some(Stranded { since, state, error, stop_at, stopped_at });
                self.state = State::Error;
            }
        }
    }

    /// For whatever would pass the last save off as the disk.
    pub(crate) fn ensure_not_stranded(&self) -> Result<()> {
        if self.stranded.is_none() {
            return Ok(());
        }
        let message = format!(
            "the host of {} is lost, and has its last writes. Wait for that, or resume it or force the stop to go \
             on from the last save",
            self.id
        );
        Err(Error::conflict("host_lost", message))
    }

    /// Its host is back, and nobody has moved it.
    pub(crate) fn carry_on(&mut self) {
        if let Some(Stranded { state, error, stop_at, stopped_at, .. }) = self.stranded.take() {
            (self.state, self.error, self.stop_at, self.stopped_at) = (state, error, stop_at, stopped_at);
        }
    }

    /// Goes on from the last save, without the host that was lost. False if none was.
    pub(crate) fn leave_lost_host(&mut self) -> bool {
        let Some(stranded) = self.stranded.take() else { return false };
        if let Some(stop) = self.stops.last_mut().filter(|_| stranded.state == State::Archiving) {
            (stop.status, stop.ended_at) = (StopStatus::Superseded, Some(now()));
        }
        self.host = None;
        true
    }
}

impl Control {
    /// Marks the hosts whose lease has run out, and strands what they hold.
    pub(super) async fn mind_hosts(self: &Arc<Self>) -> Result<()> {
        let hosts = self.read_hosts().await?;
        let mut to_strand = hosts::steward(&hosts) == Some(&self.host)
            && hosts.iter().any(|host| host.state != HostState::Up);
        if hosts.iter().any(|host| host.state == HostState::Up && host.overdue) && self.is_steady() {
            let mark = format!(
                "UPDATE hosts SET state = 'lost' WHERE state = 'up' AND {NOW} - seen_at > lease AND id <> $1 RETURNING id"
            );
            let mark = sqlx::query_scalar::<_, String>(AssertSqlSafe(mark)).bind(&self.host);
            for host in mark.fetch_all(&self.database).await? {
                tracing::warn!(host, "it has lost its lease");
                self.tell_all(News::Hosts);
                to_strand = true;
            }
        }
        if to_strand { self.strand_lost().await } else { Ok(()) }
    }

    pub(super) async fn strand_lost(self: &Arc<Self>) -> Result<()> {
        let held = sqlx::query_as(
            "SELECT sandboxes.id, host, seen_at FROM hosts JOIN sandboxes ON host = hosts.id \
             WHERE hosts.state <> 'up' AND hosts.id <> $1 AND stranded = 0",
        );
        let held: Vec<(String, String, i64)> = held.bind(&self.host).fetch_all(&self.database).await?;
        for (id, host, seen_at) in held {
            let mut change = match self.edit(&id).await {
                Err(Error::Refused { code: "not_found", .. }) => continue,
                change => change?,
            };
            // A host that has just come back hears of this, and undoes it.
            if change.host.as_ref() == Some(&host) && change.stranded.is_none() {
                change.lose_host(timestamp(seen_at), &self.host);
                change.commit().await?;
            }
        }
        Ok(())
    }

    /// Reads a sandbox's row again if this host has been out of touch lately, since it may have been moved.
    pub async fn confirm_slot(self: &Arc<Self>, id: &str) -> Result<()> {
        match self.fleet.is_some() && self.holds(id) && !self.is_steady() {
            true => self.read_again(id).await,
            false => Ok(()),
        }
    }

    /// Brings a sandbox's slot, or its lack of one, in line with its row.
    pub(super) async fn read_again(self: &Arc<Self>, id: &str) -> Result<()> {
        match self.edit(id).await {
            Ok(_) | Err(Error::Refused { code: "not_found", .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn read_all_again(self: &Arc<Self>) -> Result<()> {
        let version =
            |slot: &crate::slot::Slot| slot.read(|held| (held.record.id.clone(), held.record.updated_at));
        let mut unmatched: HashMap<_, _> = self.slots.all().iter().map(version).collect();
        let own = sqlx::query_scalar::<_, String>("SELECT record FROM sandboxes WHERE host = $1");
        for record in own.bind(&self.host).fetch_all(&self.database).await? {
            let record: Sandbox = serde_json::from_str(&record)?;
            if unmatched.remove(&record.id) != Some(record.updated_at) || record.stranded.is_some() {
                self.hear(News::Sandbox(record.id));
            }
        }
        unmatched.into_keys().for_each(|id| self.hear(News::Sandbox(id)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Launch, SandboxType, StopRequest};

    fn stranded(prepare: impl FnOnce(&mut Sandbox)) -> Sandbox {
        let new = Sandbox::new("owner", "lost", "base", SandboxType::Small.size());
        let mut sandbox = Sandbox { state: State::Ready, stop_at: Some(now()), ..new };
        prepare(&mut sandbox);
        sandbox.lose_host(now(), "heir");
        sandbox
    }

    fn stop(sandbox: &mut Sandbox) {
        sandbox.request_stop(StopRequest::default(), "test");
    }

    #[test]
    fn only_a_resume_raises_the_epoch_of_a_stranded_sandbox() {
        let place =
            |sandbox: &Sandbox| (sandbox.state, sandbox.host.clone().unwrap_or_default(), sandbox.epoch);
        let mut sandbox = stranded(|_| {});
        assert_eq!(place(&sandbox), (State::Error, "lost".into(), 1));
        sandbox.carry_on();
        assert_eq!(place(&sandbox), (State::Ready, "lost".into(), 1));
        assert!(sandbox.stop_at.is_some() && sandbox.error.is_none());

        let mut sandbox = stranded(|_| {});
        sandbox.resume("other", &Launch::default()).unwrap();
        sandbox.carry_on();
        assert_eq!(place(&sandbox), (State::Provisioning, "other".into(), 2));

        let mut sandbox = stranded(|_| {});
        stop(&mut sandbox);
        assert_eq!(place(&sandbox), (State::Archived, String::new(), 1));
        assert!(sandbox.stops[0].error.is_some());

        assert_eq!(place(&stranded(|sandbox| sandbox.delete("any"))), (State::Deleted, "heir".into(), 1));
    }

    #[test]
    fn a_stop_that_was_under_way_goes_on_with_its_host_and_never_completes_without() {
        let mut sandbox = stranded(stop);
        sandbox.carry_on();
        assert_eq!(sandbox.stop().unwrap().status, StopStatus::Pending);

        let mut sandbox = stranded(stop);
        stop(&mut sandbox);
        assert_eq!(sandbox.stops[0].status, StopStatus::Superseded);
    }
}
