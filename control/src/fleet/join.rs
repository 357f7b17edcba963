//! Joining a fleet. A host that would not work with the others is refused before it has written anything, to the
//! bucket or to the database.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use slipway_blockstore::{ErrorKind, Store};
use sqlx::{AnyPool, AssertSqlSafe};
use tokio::net::UdpSocket;
use url::Url;

use super::Fleet;
use super::hosts::{self, HostInfo, NOW};
use super::link::{Door, Links};
use crate::home::read_if_present;
use crate::{Config, Error, HostMemory, Hypervisor, Result, database, describe};

const SHORTEST_LEASE: Duration = Duration::from_secs(2);

/// What a host says of itself.
pub(super) struct Member {
    id: String,
    pub(super) address: SocketAddr,
    hypervisor: Hypervisor,
    bucket: String,
    /// Tells master keys apart, and nothing of them.
    key_check: Option<String>,
    memory_total: u64,
    pub(super) lease: Duration,
}

/// A host that has been found fit to open the fleet's store.
pub(crate) struct Joining {
    member: Member,
    door: Door,
}

fn refuse(why: impl std::fmt::Display) -> Error {
    Error::conflict("join_refused", format!("this host cannot join the others on its database: {why}"))
}

fn read_key(config: &Config) -> Result<Option<String>> {
    Ok(read_if_present(&config.key_file)?.map(|key| key.trim().to_ascii_lowercase()))
}

fn key_check(key: &str) -> String {
    hex::encode(&blake3::derive_key("slipway 1 check of the master key", key.as_bytes())[..16])
}

/// This machine's address on its way to the database, which other hosts reach too. Nothing is sent.
async fn address_towards(database: &str) -> std::io::Result<IpAddr> {
    let url = Url::parse(database).ok();
    // The rest are Unix sockets.
    let server =
        url.as_ref().and_then(Url::host_str).filter(|host| !host.is_empty() && !host.starts_with('%'));
    let server = server.unwrap_or("localhost").trim_matches(['[', ']']);
    match tokio::net::lookup_host((server, 5432)).await?.next().filter(|server| !server.ip().is_loopback()) {
        Some(server) => {
            let any = if server.is_ipv4() {
                IpAddr::from(Ipv4Addr::UNSPECIFIED)
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let socket = UdpSocket::bind((any, 0)).await?;
            socket.connect(server).await?;
            Ok(socket.local_addr()?.ip())
        }
        None => Ok(Ipv4Addr::LOCALHOST.into()),
    }
}

impl Joining {
    /// `None` for a host on SQLite.
    pub(crate) async fn begin(config: &Config, id: &str, database: &AnyPool) -> Result<Option<Self>> {
        let Some(url) = &config.database else { return Ok(None) };
        let settings = &config.settings.fleet;
        let unusable = |problem: String| Error::Settings {
            path: format!("[fleet] in {}", config.home.settings().display()),
            problem,
        };
        if settings.lease < SHORTEST_LEASE {
            return Err(unusable(format!("lease must be at least {SHORTEST_LEASE:?}")));
        }
        let ip = match settings.listen.map(|address| address.ip()).filter(|ip| !ip.is_unspecified()) {
            Some(ip) => ip,
            None => (address_towards(url.expose()).await).map_err(|error| {
                unusable(format!("set listen, since this host's address is not clear: {error}"))
            })?,
        };
        let listen = settings.listen.unwrap_or((ip, 0).into());
        let door =
            Door::open(listen).await.map_err(|error| unusable(format!("listening on {listen}: {error}")))?;
        let member = Member {
            id: id.into(),
            address: settings.address.unwrap_or((ip, door.port).into()),
            hypervisor: config.hypervisor,
            bucket: config.bucket.trim_end_matches('/').into(),
            key_check: read_key(config)?.as_deref().map(key_check),
            memory_total: HostMemory::find()?.total(),
            lease: settings.lease,
        };
        let hosts = hosts::read(&mut *database.acquire().await?).await?;
        let is_known = hosts.iter().any(|host| host.id == id && host.bucket == member.bucket);
        let other = hosts.iter().find(|host| host.id != id).filter(|_| !is_known);
        if let Some(other) = other.filter(|_| Path::new(&member.bucket).starts_with(config.home.path())) {
            return Err(refuse(format!(
                "it would keep disks in a bucket of its own, where no other host finds them. Set SLIPWAY_BUCKET to \
                 the fleet's, which {} has as {}",
                other.id, other.bucket
            )));
        }
        member.check(&hosts)?;
        // Opening the store would claim an empty bucket, though it only has the same name as the fleet's.
        if other.is_some()
            && let Err(error) = Store::restorable(&config.store()?).await
        {
            return Err(match error.kind() {
                ErrorKind::Invalid => {
                    refuse(format!("{} is not their bucket: {}", member.bucket, describe(&error)))
                }
                _ => error.into(),
            });
        }
        Ok(Some(Self { member, door }))
    }

    /// Call it once the store is open, which shows that the bucket is this database's.
    pub(crate) async fn finish(self, config: &Config, database: &AnyPool) -> Result<Fleet> {
        let Self { mut member, door } = self;
        // From the file if it can be, so that a host comes back while the bucket is away.
        let key = match read_key(config)? {
            Some(key) => key,
            None => config.master_key().await?,
        };
        member.key_check = Some(key_check(&key));
        let links = Links::new(door, &member.id, &key)?;
        member.enrol(database).await?;
        Ok(Fleet {
            member,
            links,
            hosts: Default::default(),
            hosts_as_of: Instant::now().into(),
            renewed_at: Instant::now().into(),
            steady_since: Default::default(),
            leaving: Default::default(),
            watched: Default::default(),
            outgoing: Default::default(),
            urgent: Default::default(),
            chores: Default::default(),
        })
    }
}

impl Member {
    fn check(&self, hosts: &[HostInfo]) -> Result<()> {
        hosts.iter().find_map(|host| self.objection_of(host)).map_or(Ok(()), |why| Err(refuse(why)))
    }

    fn objection_of(&self, host: &HostInfo) -> Option<String> {
        let HostInfo { id, bucket, hypervisor, .. } = host;
        let ip = host.address.as_deref()?.parse::<SocketAddr>().ok()?.ip();
        if *id == self.id {
            return (host.is_live() && ip != self.address.ip()).then(|| {
                format!(
                    "{id} is up at {ip}, so this home may be a copy of that one: begin with an empty home. If the \
                     host has only moved, try again once its lease has run out"
                )
            });
        }
        let runs_guests = |name: &str| name != Hypervisor::None.name();
        let own = self.hypervisor.name();
        if self.key_check.as_ref() != Some(&host.key_check) {
            let has =
                if self.key_check.is_some() { "another master key than theirs" } else { "no master key" };
            Some(format!(
                "it has {has}. Save the output of `slipway store key export` on {id}, and name that file in \
                 SLIPWAY_KEY_FILE"
            ))
        } else if runs_guests(own) && runs_guests(hypervisor) && own != hypervisor {
            Some(format!(
                "its hypervisor is {own} and that of {id} is {hypervisor}, and a sandbox would be 15 times slower on \
                 one than on the other. `slipway doctor` says why a host has no KVM"
            ))
        } else if host.is_live() && *bucket != self.bucket {
            Some(format!(
                "its bucket is {}, and that of {id} is {bucket}: set SLIPWAY_BUCKET to that",
                self.bucket
            ))
        } else if host.is_live() && ip.is_loopback() != self.address.ip().is_loopback() {
            Some(format!(
                "it is at {} and {id} is at {ip}, so one could not reach the other: set listen in [fleet] on the one \
                 with a loopback address",
                self.address.ip()
            ))
        } else {
            None
        }
    }

    /// Writes its row, with a new lease. A host that was draining still is.
    pub(super) async fn enrol(&self, database: &AnyPool) -> Result<()> {
        let mut transaction = database.begin().await?;
        // Of two that come together, the second sees the first.
        database::lock(&mut transaction, "hosts").await?;
        self.check(&hosts::read(&mut transaction).await?)?;
        let enrol = format!(
            "INSERT INTO hosts (id, name, address, hypervisor, version, bucket, key_check, memory_total, lease, \
             state, draining, memory_free, joined_at, seen_at) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, 'up', 0, 0, {NOW}, {NOW}) \
             ON CONFLICT (id) DO UPDATE SET name = $2, address = $3, hypervisor = $4, version = $5, bucket = $6, \
             key_check = $7, memory_total = $8, lease = $9, state = 'up', seen_at = {NOW}"
        );
        sqlx::query(AssertSqlSafe(enrol))
            .bind(&self.id)
            .bind(hosts::own_name())
            .bind(self.address.to_string())
            .bind(self.hypervisor.name())
            .bind(env!("CARGO_PKG_VERSION"))
            .bind(&self.bucket)
            .bind(self.key_check.as_deref())
            .bind(self.memory_total as i64)
            .bind(self.lease.as_millis() as i64)
            .execute(&mut *transaction)
            .await?;
        Ok(transaction.commit().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::database::Dialect;
    use crate::testing::Site;

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    async fn a_host_that_others_could_not_reach_is_objected_to() {
        let site = Site::new(Dialect::Postgres);
        let [first, second] = site.pair("").await;
        let hosts = first.read_hosts().await.unwrap();
        let member = &second.member_of().member;
        assert_eq!(member.objection_of(&hosts[0]), None);
        let afar = HostInfo { address: Some("192.0.2.1:7420".into()), ..hosts[0].clone() };
        assert!(member.objection_of(&afar).unwrap().contains("could not reach"));
    }
}
