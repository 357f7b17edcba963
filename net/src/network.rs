//! The operator's side of the network: the settings, and which destinations they permit by which route.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Deserializer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use url::Url;

use crate::ranges::{Class, classify};
use crate::socket::{self, Device};
use crate::{Gateway, Policy, Range, Resolver};

const HOST_ADDRESSES_AGE: Duration = Duration::from_secs(1);
const SERVICE_ADDRESSES_AGE: Duration = Duration::from_secs(10);
const MAX_PROXY_REPLY: usize = 8192;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where lookups go. With none, to the servers in the host's `/etc/resolv.conf`.
    #[serde(deserialize_with = "name_servers")]
    pub dns: Vec<SocketAddr>,
    /// An HTTP proxy through which guests reach public addresses.
    #[serde(skip)]
    pub proxy: Option<Url>,
    /// What guests may reach besides the public internet.
    pub open: Vec<Range>,
    /// What they may not, whatever else says so.
    pub closed: Vec<Range>,
    /// New connections and lookups per second for each sandbox. More are delayed.
    pub flows_per_second: NonZeroU32,
}

impl Default for Settings {
    fn default() -> Self {
        let flows_per_second = const { NonZeroU32::new(2000).unwrap() };
        Self { dns: Vec::new(), proxy: None, open: Vec::new(), closed: Vec::new(), flows_per_second }
    }
}

fn name_server(text: &str) -> Option<SocketAddr> {
    text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, 53))).ok()
}

fn name_servers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<SocketAddr>, D::Error> {
    let invalid = |text| serde::de::Error::custom(format!("{text:?} is not an IP address or ADDRESS:PORT"));
    Vec::<String>::deserialize(deserializer)?
        .into_iter()
        .map(|text| name_server(&text).ok_or_else(|| invalid(text)))
        .collect()
}

/// What the network has to know of the machine that it runs on.
#[derive(Clone, Debug)]
pub struct Outside {
    /// The interface that every socket is bound to, if one must be.
    pub device: Option<&'static str>,
    /// Lists the host's own addresses. It may block.
    pub host_addresses: fn() -> io::Result<Vec<IpAddr>>,
    /// The host and port of each service that guests must never reach: the database and the bucket.
    pub services: Vec<(String, u16)>,
}

/// How a permitted destination is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Direct,
    Proxy,
}

/// Addresses that are looked up again when they are needed and old.
#[derive(Debug, Default)]
struct Cached(Mutex<Option<(Instant, Arc<[IpAddr]>)>>);

impl Cached {
    async fn get(
        &self,
        age: Duration,
        fetch: impl Future<Output = io::Result<Vec<IpAddr>>>,
    ) -> io::Result<Arc<[IpAddr]>> {
        let mut cached = self.0.lock().await;
        match &*cached {
            Some((at, addresses)) if at.elapsed() < age => Ok(addresses.clone()),
            _ => {
                let addresses = fetch.await?.into();
                Ok(cached.insert((Instant::now(), addresses)).1.clone())
            }
        }
    }
}

/// One for the daemon, shared by all its gateways.
#[derive(Clone, Debug)]
pub struct Network(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    settings: Settings,
    outside: Outside,
    resolver: Resolver,
    host: Cached,
    services: Vec<Cached>,
}

impl Network {
    pub fn new(settings: Settings, outside: Outside) -> Self {
        let services = outside.services.iter().map(|_| Cached::default()).collect();
        let resolver = Resolver { servers: settings.dns.clone(), device: outside.device };
        Self(Arc::new(Inner { settings, outside, resolver, host: Cached::default(), services }))
    }

    /// Starts one sandbox's gateway on the current runtime. The descriptor is for its
    /// [`Stack`](crate::Stack).
    pub fn gateway(&self, policy: Policy) -> io::Result<(Gateway, OwnedFd)> {
        let (ours, theirs) = slipway_ipc::pair()?;
        Ok((Gateway::start(self.clone(), policy, ours)?, theirs))
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Whether the operator lets anything that a user controls reach `to`.
    pub async fn permits(&self, to: SocketAddr) -> bool {
        self.route(to).await.is_some()
    }

    pub(crate) async fn route(&self, to: SocketAddr) -> Option<Route> {
        self.try_route(SocketAddr::new(to.ip().to_canonical(), to.port())).await.unwrap_or_else(|error| {
            tracing::debug!(%error, %to, "refusing an address that could not be checked");
            None
        })
    }

    async fn try_route(&self, to: SocketAddr) -> io::Result<Option<Route>> {
        let Inner { settings, outside, host, services, .. } = &*self.0;
        let list = async { tokio::task::spawn_blocking(outside.host_addresses).await? };
        let host = host.get(HOST_ADDRESSES_AGE, list).await?;
        let on_host = |ip: &IpAddr| ip.is_loopback() || host.contains(ip);
        for (service, cached) in
            outside.services.iter().zip(services).filter(|(service, _)| service.1 == to.port())
        {
            let addresses = cached.get(SERVICE_ADDRESSES_AGE, self.addresses_of(&service.0)).await?;
            if addresses.iter().any(|ip| *ip == to.ip() || on_host(ip) && on_host(&to.ip())) {
                return Ok(None);
            }
        }
        let class = classify(to.ip(), &host);
        Ok(if to.port() == 0 || settings.closed.iter().any(|range| range.contains(to)) {
            None
        } else if settings.open.iter().any(|range| range.opens(to, class)) {
            Some(Route::Direct)
        } else if class == Class::Public {
            Some(if settings.proxy.is_some() { Route::Proxy } else { Route::Direct })
        } else {
            None
        })
    }

    /// Both by the operator's servers, as the bucket is found, and by the system's, as the database is.
    async fn addresses_of(&self, service: &str) -> io::Result<Vec<IpAddr>> {
        let system = Resolver::default();
        match tokio::join!(self.0.resolver.look_up(service), system.look_up(service)) {
            (Err(error), Err(_)) => Err(error),
            (own, system) => Ok([own, system].into_iter().flatten().flatten().collect()),
        }
    }

    pub(crate) fn device(&self) -> Device {
        self.0.outside.device
    }

    pub(crate) async fn name_servers(&self) -> io::Result<Vec<SocketAddr>> {
        if !self.0.settings.dns.is_empty() {
            return Ok(self.0.settings.dns.clone());
        }
        let text = tokio::fs::read_to_string("/etc/resolv.conf").await?;
        let listed = |line: &str| name_server(line.strip_prefix("nameserver")?.split_whitespace().next()?);
        Ok(text.lines().filter_map(listed).collect())
    }

    pub(crate) async fn tcp(&self, to: SocketAddr, route: Route) -> io::Result<TcpStream> {
        match &self.0.settings.proxy {
            Some(proxy) if route == Route::Proxy => self.tunnel(proxy, to).await,
            _ => socket::tcp(self.device(), to).await,
        }
    }

    /// Asks for the address that was checked, never for a name, which the proxy might resolve otherwise.
    async fn tunnel(&self, proxy: &Url, to: SocketAddr) -> io::Result<TcpStream> {
        let (host, port) = (proxy.host_str().unwrap_or_default(), proxy.port().unwrap_or(80));
        let mut stream = self.0.resolver.connect(host, port).await?;
        let mut request = format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n");
        if !proxy.username().is_empty() {
            let login = format!("{}:{}", proxy.username(), proxy.password().unwrap_or_default());
            let login =
                base64::prelude::BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<u8>>());
            request += &format!("Proxy-Authorization: Basic {login}\r\n");
        }
        stream.write_all((request + "\r\n").as_bytes()).await?;
        // Byte by byte, because what follows is the guest's.
        let mut reply = Vec::new();
        while !reply.ends_with(b"\r\n\r\n") && reply.len() < MAX_PROXY_REPLY {
            reply.push(stream.read_u8().await?);
        }
        let reply = String::from_utf8_lossy(&reply);
        let status = reply.lines().next().unwrap_or_default();
        match status.split(' ').nth(1) {
            Some(code) if code.starts_with('2') && reply.ends_with("\r\n\r\n") => Ok(stream),
            _ => Err(io::Error::other(format!("the proxy answered {status:?}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decides only: no socket is made.
    async fn check(open: &[&str], closed: &[&str], permitted: &[&str], refused: &[&str]) {
        let ranges = |list: &[&str]| list.iter().map(|range| range.parse().unwrap()).collect();
        let settings = Settings { open: ranges(open), closed: ranges(closed), ..Settings::default() };
        let outside = Outside {
            device: None,
            host_addresses: || Ok(vec![[11, 0, 0, 1].into(), [10, 0, 0, 1].into()]),
            services: vec![("11.0.0.2".into(), 9000), ("127.0.0.1".into(), 5432)],
        };
        let network = Network::new(settings, outside);
        for (list, expected) in [(permitted, true), (refused, false)] {
            for to in list {
                assert_eq!(network.permits(name_server(to).unwrap()).await, expected, "{to}");
            }
        }
    }

    #[tokio::test]
    async fn by_default_only_the_public_internet_is_reached() {
        let public = ["11.0.0.2", "9.255.255.255", "172.32.0.0", "100.128.0.0", "2600::1", "::ffff:11.0.0.2"];
        let special = "0.0.0.0 0.1.2.3 10.1.2.3 100.64.0.1 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16 \
            169.254.169.254 172.16.0.1 172.31.255.255 192.0.0.192 192.168.1.1 198.18.0.1 198.19.0.7 203.0.113.1 \
            224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::ffff:127.0.0.1 ::ffff:169.254.169.254 64:ff9b::a00:1 \
            2002:a00:1:: fd00:ec2::254 fe80::1 ff02::1 11.0.0.1 ::ffff:11.0.0.1 11.0.0.2:9000 11.0.0.3:0";
        check(&[], &[], &public, &special.split(' ').collect::<Vec<_>>()).await;
    }

    #[tokio::test]
    async fn a_wide_range_opens_neither_the_host_nor_metadata() {
        let refused = ["10.0.0.1", "11.0.0.1", "127.0.0.1", "169.254.169.254", "0.0.0.0", "198.19.0.7"];
        check(&["0.0.0.0/0"], &[], &["10.0.0.2", "192.168.1.1"], &refused).await;
    }

    #[tokio::test]
    async fn single_ports_open_and_closed_ranges_win() {
        let open = ["127.0.0.1:8080", "10.0.0.1", "192.168.0.0/16:443", "[fd00::1]:80"];
        let permitted = ["127.0.0.1:8080", "10.0.0.1:22", "192.168.1.1:443", "[fd00::1]:80"];
        let refused = ["127.0.0.1:8081", "192.168.1.1:80", "192.168.9.1:443", "12.0.0.1:25", "10.0.0.1:5432"];
        check(&open, &["192.168.9.0/24", "0.0.0.0/0:25"], &permitted, &refused).await;
    }
}
