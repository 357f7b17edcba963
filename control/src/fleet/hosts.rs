//! The `hosts` table: reading it, and what an operator may change in it.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Row};

use super::News;
use crate::database::{now, timestamp};
use crate::upkeep::Garbage;
use crate::{Caller, Control, Error, Result, StopRequest};

/// Leases are timed by the database, so hosts' clocks need not agree.
pub(super) const NOW: &str = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum HostState {
    Up,
    /// Its daemon ended while it held nothing.
    Stopped,
    /// Its lease ran out.
    Lost,
}

impl HostState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Stopped => "stopped",
            Self::Lost => "lost",
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostInfo {
    pub id: String,
    pub name: String,
    /// Where other hosts reach it.
    pub address: Option<String>,
    pub state: HostState,
    /// Nothing new starts on it.
    pub draining: bool,
    /// It is the one that answered.
    pub current: bool,
    pub hypervisor: String,
    pub version: String,
    /// How many it holds.
    pub sandboxes: u64,
    pub disks: u64,
    pub memory_total_bytes: u64,
    /// What starts could use, beyond its reserve.
    pub memory_free_bytes: u64,
    pub joined_at: Timestamp,
    pub seen_at: Timestamp,
    /// Its lease has run out, which does not make it lost until a host that has been listening says so.
    #[serde(skip)]
    pub(super) overdue: bool,
    #[serde(skip)]
    pub(super) bucket: String,
    #[serde(skip)]
    pub(super) key_check: String,
}

impl HostInfo {
    pub(super) fn is_live(&self) -> bool {
        self.state == HostState::Up && !self.overdue
    }

    fn from_row(row: &AnyRow) -> Result<Self> {
        let number = |column: &str| row.try_get::<i64, _>(column);
        let state: String = row.try_get("state")?;
        Ok(Self {
            id: row.try_get("id")?,
            name: row.try_get("name")?,
            address: row.try_get("address")?,
            state: serde_json::from_value(state.into())?,
            draining: number("draining")? != 0,
            current: false,
            hypervisor: row.try_get("hypervisor")?,
            version: row.try_get("version")?,
            sandboxes: 0,
            disks: 0,
            memory_total_bytes: number("memory_total")? as u64,
            memory_free_bytes: number("memory_free")? as u64,
            joined_at: timestamp(number("joined_at")?),
            seen_at: timestamp(number("seen_at")?),
            overdue: number("silent_for")? > number("lease")?,
            bucket: row.try_get("bucket")?,
            key_check: row.try_get("key_check")?,
        })
    }
}

pub(super) async fn read(database: &mut AnyConnection) -> Result<Vec<HostInfo>> {
    let select = format!("SELECT *, {NOW} - seen_at AS silent_for FROM hosts ORDER BY joined_at, id");
    sqlx::query(AssertSqlSafe(select)).fetch_all(database).await?.iter().map(HostInfo::from_row).collect()
}

/// The live host that joined first.
pub(super) fn steward(hosts: &[HostInfo]) -> Option<&str> {
    hosts.iter().find(|host| host.is_live()).map(|host| host.id.as_str())
}

pub(super) fn own_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

impl Control {
    /// Brings this host's view of the others up to date. A steward takes over from whoever has gone.
    pub(super) async fn read_hosts(&self) -> Result<Vec<HostInfo>> {
        let began = Instant::now();
        let hosts = read(&mut *self.database.acquire().await?).await?;
        self.learn_hosts(&hosts, began);
        Ok(hosts)
    }

    /// A slow read never replaces one that began after it.
    fn learn_hosts(&self, hosts: &[HostInfo], as_of: Instant) {
        let fleet = self.member_of();
        let mut known_as_of = fleet.hosts_as_of.lock();
        if as_of < *known_as_of {
            return;
        }
        *known_as_of = as_of;
        let before = fleet.hosts.send_replace(hosts.into());
        let is_up = |id: &str| hosts.iter().any(|host| host.id == id && host.state == HostState::Up);
        let one_left = before.iter().any(|host| host.state == HostState::Up && !is_up(&host.id));
        if steward(hosts) == Some(&self.host) && (one_left || steward(&before) != Some(&self.host)) {
            self.hear(News::TakeOver);
        }
    }

    pub(super) fn known_host<T>(&self, id: &str, read: impl FnOnce(&HostInfo) -> T) -> Option<T> {
        self.fleet.as_ref()?.hosts.borrow().iter().find(|host| host.id == id).map(read)
    }

    /// As far as this host knows.
    pub fn is_up(&self, host: &str) -> bool {
        self.known_host(host, |host| host.state) == Some(HostState::Up)
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.known_host(&self.host, |host| host.draining) == Some(true)
    }

    /// Ends once a host is known to be lost, so that nothing waits for it for ever.
    pub fn host_lost(&self, id: &str) -> impl Future<Output = ()> + use<> {
        let (mut hosts, id) = (self.member_of().hosts.subscribe(), id.to_owned());
        // What is known now may be out of date, since the host has just been reached.
        hosts.mark_unchanged();
        async move {
            let is_there = |host: &HostInfo| host.id == id && host.state != HostState::Lost;
            while hosts.changed().await.is_ok() && hosts.borrow_and_update().iter().any(is_there) {}
        }
    }

    pub async fn hosts(&self, caller: &Caller) -> Result<Vec<HostInfo>> {
        caller.require_operator()?;
        let mut hosts = if self.fleet.is_some() { self.read_hosts().await? } else { vec![self.only_host()] };
        let count = "SELECT host, CAST(SUM(sandbox) AS BIGINT), COUNT(*) FROM \
                     (SELECT host, 1 AS sandbox FROM sandboxes WHERE host IS NOT NULL \
                      UNION ALL SELECT host, 0 FROM disks WHERE host IS NOT NULL) AS held GROUP BY host";
        let counts: Vec<(String, i64, i64)> = sqlx::query_as(count).fetch_all(&self.database).await?;
        for host in &mut hosts {
            if let Some((_, sandboxes, all)) = counts.iter().find(|(id, ..)| *id == host.id) {
                (host.sandboxes, host.disks) = (*sandboxes as u64, (all - sandboxes) as u64);
            }
            host.current = host.id == self.host;
            if host.current {
                host.memory_free_bytes = self.free_memory();
            }
        }
        Ok(hosts)
    }

    fn only_host(&self) -> HostInfo {
        let made = self.config.home.path().metadata().and_then(|home| home.created());
        HostInfo {
            id: self.host.clone(),
            name: own_name(),
            address: None,
            state: HostState::Up,
            draining: false,
            current: true,
            hypervisor: self.config.hypervisor.name().into(),
            version: env!("CARGO_PKG_VERSION").into(),
            sandboxes: 0,
            disks: 0,
            memory_total_bytes: self.memory.total(),
            memory_free_bytes: 0,
            joined_at: made.ok().and_then(|at| at.try_into().ok()).unwrap_or_else(now),
            seen_at: now(),
            overdue: false,
            bucket: String::new(),
            key_check: String::new(),
        }
    }

    /// For an operator who is about to change it.
    async fn host_to_change(&self, caller: &Caller, id: &str) -> Result<HostInfo> {
        let found = self.hosts(caller).await?.into_iter().find(|host| host.id == id);
        let host = found.ok_or_else(|| Error::not_found("host", id))?;
        if self.fleet.is_none() {
            let message = "this host keeps its state in SQLite, so it is the only one: see SLIPWAY_DATABASE";
            return Err(Error::conflict("only_host", message));
        }
        Ok(host)
    }

    pub async fn set_draining(&self, caller: &Caller, id: &str, draining: bool) -> Result<HostInfo> {
        self.host_to_change(caller, id).await?;
        let set = sqlx::query("UPDATE hosts SET draining = $2 WHERE id = $1").bind(id);
        set.bind(i64::from(draining)).execute(&self.database).await?;
        self.tell_all(News::Hosts);
        self.host_to_change(caller, id).await
    }

    /// Forgets a host that is not up, and gives up whatever it had not saved.
    pub async fn remove_host(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<HostInfo> {
        let host = self.host_to_change(caller, id).await?;
        if host.state == HostState::Up {
            let message = format!("{id} is up: drain it, and stop its daemon");
            return Err(Error::conflict("host_is_up", message));
        }
        self.strand_lost().await?;
        let held =
            |table: &'static str| sqlx::query_scalar::<_, String>(table).bind(id).fetch_all(&self.database);
        for sandbox in held("SELECT id FROM sandboxes WHERE host = $1").await? {
            let stop = |sandbox: &mut crate::Sandbox| {
                if sandbox.stranded.is_some() {
                    sandbox.request_stop(StopRequest::default(), "its host was removed");
                }
            };
            self.apply(&sandbox, stop).await?;
        }
        for disk in held("SELECT id FROM disks WHERE host = $1").await? {
            self.take_disk_from_lost_host(&disk).await?;
        }
        let mut transaction = self.database.begin().await?;
        let remove = sqlx::query("DELETE FROM hosts WHERE id = $1 AND state <> 'up'").bind(id);
        if remove.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Err(Error::conflict("host_is_up", format!("{id} has just come back")));
        }
        for statement in
            ["UPDATE strays SET root = NULL WHERE host = $1", "DELETE FROM origins WHERE host = $1"]
        {
            sqlx::query(statement).bind(id).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        self.upkeep.expect(Garbage::Erased);
        self.tell_all(News::Hosts);
        Ok(host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::database::Dialect;
    use crate::testing::Site;

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    async fn a_slow_read_of_the_hosts_does_not_undo_a_later_one() {
        let site = Site::new(Dialect::Postgres);
        let [first, second] = site.pair("").await;
        let (began, earlier) = (Instant::now(), first.read_hosts().await.unwrap());
        first.set_draining(&first.operator().await, &second.host, true).await.unwrap();
        first.learn_hosts(&earlier, began);
        assert_eq!(first.known_host(&second.host, |host| host.draining), Some(true));
    }
}
