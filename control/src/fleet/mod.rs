//! Many hosts on one PostgreSQL database and one bucket. A host on SQLite has no [`Fleet`], and runs none of this
//! but `comeback`.
//!
//! Nothing here needs hosts to agree. Who may write a disk is settled by its row, in the transaction of each
//! commit. Leases and the steward only decide who gets to work, and two that disagree repeat some of it.

mod comeback;
mod drain;
mod hosts;
mod join;
mod lease;
mod link;
mod loss;
mod news;
mod placement;
mod strays;
mod tasks;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::watch;

pub(crate) use self::comeback::Comeback;
pub use self::drain::{Drained, Left};
pub use self::hosts::{HostInfo, HostState};
pub(crate) use self::join::Joining;
pub use self::link::Link;
pub(crate) use self::loss::Stranded;
pub(crate) use self::news::News;
pub use self::placement::Whereabouts;
pub(crate) use self::strays::Holding;
pub use self::strays::STRANDED;
pub(crate) use self::tasks::Task;
use crate::{Control, units};

/// `[fleet]` in `config.toml`.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FleetSettings {
    /// Where other hosts' links are taken. The default is a free port, at the address that leads to the database.
    listen: Option<SocketAddr>,
    /// Where other hosts reach that, if something in between changes it.
    address: Option<SocketAddr>,
    /// How long this host may be silent before it counts as lost.
    #[serde(deserialize_with = "units::duration")]
    lease: Duration,
}

impl Default for FleetSettings {
    fn default() -> Self {
        Self { listen: None, address: None, lease: Duration::from_secs(30) }
    }
}

pub(crate) struct Fleet {
    member: join::Member,
    links: link::Links,
    /// Every host, by id, as last read.
    hosts: watch::Sender<Vec<HostInfo>>,
    /// When that read began.
    hosts_as_of: Mutex<Instant>,
    renewed_at: Mutex<Instant>,
    /// Since when this host has renewed its lease without a break.
    steady_since: Mutex<Option<Instant>>,
    /// The daemon is ending, and holds nothing.
    leaving: AtomicBool,
    /// The owners whose sandboxes somebody is watching, on any host, and until when.
    watched: Mutex<HashMap<String, Instant>>,
    /// What other hosts are to be told, each with its channel.
    outgoing: news::Queue<(String, News)>,
    /// What this host has to act on. Whatever waits for the bucket is apart, so that it holds nothing else up.
    urgent: news::Queue<News>,
    chores: news::Queue<News>,
}

impl Control {
    pub fn is_in_fleet(&self) -> bool {
        self.fleet.is_some()
    }

    pub fn host_id(&self) -> &str {
        &self.host
    }

    /// The host that does what one is enough for: collecting, retention, wallets and minding lost hosts.
    pub fn steward(&self) -> Option<String> {
        hosts::steward(&self.fleet.as_ref()?.hosts.borrow()).map(Into::into)
    }

    /// Call it before taking up what an earlier daemon left, which can take longer than a lease.
    pub(crate) async fn begin_lease(self: &Arc<Self>) -> crate::Result<()> {
        if self.fleet.is_some() {
            self.read_hosts().await?;
            tokio::spawn(self.clone().keep_lease());
        }
        Ok(())
    }

    /// Call it once every sandbox here has its runner.
    pub(crate) fn begin_fleet(self: &Arc<Self>) {
        if self.fleet.is_some() {
            tokio::spawn(self.clone().keep_acting(|fleet| &fleet.urgent));
            tokio::spawn(self.clone().keep_acting(|fleet| &fleet.chores));
        }
        tokio::spawn(self.clone().bring_all_back());
    }

    fn member_of(&self) -> &Fleet {
        self.fleet.as_ref().expect("only a host in a fleet gets here")
    }
}
