//! The daemon's own lookups, which go to the operator's name servers as guests' do.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use tokio::net::TcpStream;

use crate::dns::{self, NO_ERROR, NO_SUCH_NAME, Query, Transport};
use crate::socket;

/// With no servers it is the system's resolver. With some, it reads `/etc/hosts` and then asks only them, for
/// the IPv4 addresses of the name as it is written.
#[derive(Clone, Debug, Default)]
pub struct Resolver {
    pub servers: Vec<SocketAddr>,
    /// The interface that every socket is bound to, if one must be.
    pub device: Option<&'static str>,
}

impl Resolver {
    /// At least one address. `host` may be an address itself.
    pub async fn look_up(&self, host: &str) -> io::Result<Vec<IpAddr>> {
        if let Ok(address) = host.trim_matches(['[', ']']).parse() {
            return Ok(vec![address]);
        } else if self.servers.is_empty() {
            return Ok(tokio::net::lookup_host((host, 0)).await?.map(|found| found.ip()).collect());
        }
        let listed = listed(&tokio::fs::read_to_string("/etc/hosts").await.unwrap_or_default(), host);
        if !listed.is_empty() {
            return Ok(listed);
        }
        let message = dns::address_query(host).unwrap_or_default();
        let query = Query::parse(&message).ok_or_else(|| io::Error::other("it is not a valid name"))?;
        let mut last = ErrorKind::NotFound.into();
        // Twice, since a datagram may be lost.
        for &server in self.servers.iter().chain(&self.servers) {
            match self.ask(&query, server).await {
                Ok(found) if found.is_empty() => {
                    return Err(io::Error::other(format!(
                        "the name server {server} knows no address for it"
                    )));
                }
                Ok(found) => return Ok(found),
                Err(error) => last = io::Error::other(format!("asking the name server {server}: {error}")),
            }
        }
        Err(last)
    }

    /// To the first of the host's addresses that answers.
    pub async fn connect(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        let mut stream = Err(ErrorKind::NotFound.into());
        for address in self.look_up(host).await? {
            if stream.is_err() {
                stream = socket::tcp(self.device, (address, port).into()).await;
            }
        }
        stream
    }

    async fn ask(&self, query: &Query<'_>, server: SocketAddr) -> io::Result<Vec<IpAddr>> {
        let mut reply = query.ask(self.device, server, Transport::Udp).await?;
        if dns::is_truncated(&reply) {
            reply = query.ask(self.device, server, Transport::Tcp).await?;
        }
        match (dns::code(&reply), query.addresses(&reply)) {
            (NO_ERROR | NO_SUCH_NAME, Some(found)) => {
                Ok(found.into_iter().map(|(ip, _)| ip.into()).collect())
            }
            (_, None) => Err(io::Error::other("its answer is malformed")),
            (code, _) => Err(io::Error::other(format!("it failed with code {code}"))),
        }
    }
}

/// What a hosts file gives for a name.
fn listed(file: &str, host: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        words.any(|name| name.eq_ignore_ascii_case(host)).then_some(address)
    };
    file.lines().filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_file_is_read_by_whole_names() {
        let file = "127.0.0.2 one Two # three\n#127.0.0.3 two\n::1\ttwo\nnonsense two\n127.0.0.4 twofold";
        assert_eq!(listed(file, "two"), ["127.0.0.2", "::1"].map(|ip| ip.parse::<IpAddr>().unwrap()));
        assert!(listed(file, "three").is_empty());
    }
}
