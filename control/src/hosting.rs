//! Public URLs: which ports have one, what it is, and who may use it.
//!
//! A URL is made of the sandbox's subdomain and the port, so it is the same across resumes.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use crate::subdomain::is_subdomain;
use crate::{Caller, Control, Error, Home, Result, Sandbox, State, ids};

/// The query parameter that opens a private URL.
pub const TOKEN_PARAMETER: &str = "_token";

const MAX_PORTS: usize = 50;
const MAX_TITLE: usize = 200;

/// `[hosting]` in `config.toml`.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hosting {
    /// URLs are one label under this. Clients refuse a wildcard certificate for `localhost` itself.
    #[serde(deserialize_with = "domain")]
    pub domain: String,
    /// The default is a free loopback port, which the home then keeps.
    pub listen: Option<SocketAddr>,
    /// The port in URLs, where something in between changes it.
    pub public_port: Option<u16>,
    /// A chain for `*.domain` and its key, in PEM. Without them a local authority signs.
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl Default for Hosting {
    fn default() -> Self {
        Self {
            domain: "slipway.localhost".into(),
            listen: None,
            public_port: None,
            certificate: None,
            key: None,
        }
    }
}

fn domain<'de, D: serde::Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let text = String::deserialize(from)?.to_ascii_lowercase();
    let is_label = |label| crate::request::is_word(label, 63, |first| first.is_ascii_alphanumeric(), "-");
    if text.contains('.') && text.split('.').all(is_label) {
        return Ok(text);
    }
    Err(serde::de::Error::custom("write a domain of two labels or more, like sandboxes.example.com"))
}

impl Hosting {
    pub(crate) fn host_name(&self, sandbox: &str, port: u16) -> String {
        format!("{}-{port}.{}", sandbox.replace('_', "-"), self.domain)
    }

    /// The subdomain and port that a `Host` header names.
    pub fn parse_host(&self, host: &str) -> Option<(String, u16)> {
        let name = host.split(':').next()?.to_ascii_lowercase();
        let (sandbox, port) = name.split_once('.')?.0.rsplit_once('-')?;
        let port = port.parse().ok()?;
        (is_subdomain(sandbox) && self.host_name(sandbox, port) == name).then(|| (sandbox.into(), port))
    }
}

impl Home {
    /// The certificate of the local authority for a domain.
    pub fn authority(&self, domain: &str) -> PathBuf {
        self.path().join(format!("authority-{domain}.pem"))
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct HostRequest {
    pub port: u16,
    pub public: bool,
    /// Connects to the guest's loopback only.
    pub localhost: bool,
    pub title: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct HostedPort {
    pub request: HostRequest,
    pub(crate) token: String,
}

impl HostedPort {
    pub fn accepts(&self, token: &str) -> bool {
        // Hashes compare in constant time.
        blake3::hash(token.as_bytes()) == blake3::hash(self.token.as_bytes())
    }
}

impl Sandbox {
    /// Hosting a port again changes how, and keeps its token.
    pub(crate) fn host_port(&mut self, request: HostRequest) -> Result<()> {
        let problem = if request.port == 0 {
            "a port is 1 to 65535".into()
        } else if request.title.as_ref().is_some_and(|title| title.chars().count() > MAX_TITLE) {
            format!("a title has at most {MAX_TITLE} characters")
        } else if self.hosted.len() >= MAX_PORTS && !self.hosted.contains_key(&request.port) {
            format!("a sandbox hosts at most {MAX_PORTS} ports")
        } else {
            let token = self.hosted.remove(&request.port).map_or_else(|| ids::hex::<24>(""), |old| old.token);
            self.hosted.insert(request.port, HostedPort { request, token });
            return Ok(());
        };
        Err(Error::invalid("invalid_hosted_ports", problem))
    }
}

impl Control {
    pub fn hosting(&self) -> &Hosting {
        &self.config.settings.hosting
    }

    /// With its token, unless it is public.
    pub fn url_of(&self, sandbox: &Sandbox, hosted: &HostedPort) -> String {
        let hosting = self.hosting();
        let port =
            hosting.public_port.or(hosting.listen.map(|address| address.port())).filter(|&port| port != 443);
        let port = port.map(|port| format!(":{port}")).unwrap_or_default();
        let query = if hosted.request.public {
            String::new()
        } else {
            format!("/?{TOKEN_PARAMETER}={}", hosted.token)
        };
        format!("https://{}{port}{query}", hosting.host_name(&sandbox.subdomain(), hosted.request.port))
    }

    pub async fn host_port(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        request: HostRequest,
    ) -> Result<Sandbox> {
        let mut change = self.edit_for(caller, id).await?;
        change.host_port(request)?;
        change.commit().await
    }

    /// Its token is never valid again.
    pub async fn unhost_port(self: &Arc<Self>, caller: &Caller, id: &str, port: u16) -> Result<Sandbox> {
        let mut change = self.edit_for(caller, id).await?;
        change.hosted.remove(&port).ok_or_else(|| Error::not_found("hosted port", &port.to_string()))?;
        change.commit().await
    }

    /// For a visitor, who has no account.
    pub async fn hosted_port(&self, sandbox: &str, port: u16) -> Result<Option<HostedPort>> {
        let record = self.record(sandbox).await?.filter(|record| record.state != State::Deleted);
        Ok(record.and_then(|mut record| record.hosted.remove(&port)))
    }

    /// For a visitor who has been let in.
    pub async fn connect_hosted(&self, sandbox: &str, hosted: &HostedPort) -> Result<UnixStream> {
        let record = self.record(sandbox).await?.ok_or_else(|| Error::not_found("sandbox", sandbox))?;
        self.guest_of(&record).await?.connect(hosted.request.port, hosted.request.localhost).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_port_has_exactly_one_name() {
        let hosting = Hosting::default();
        assert_eq!(
            hosting.parse_host("BX-abcdefgh-80.slipway.localhost:8443"),
            Some(("bx-abcdefgh".into(), 80))
        );
        for label in
            ["bx-abcdefgh-080", "bx_abcdefgh-80", "bx-abcdefgh-+80", "bx-abcdefgh-80.x", "bx-abcdefgh", ""]
        {
            assert_eq!(hosting.parse_host(&format!("{label}.slipway.localhost")), None, "{label}");
        }
        assert_eq!(hosting.parse_host("bx-abcdefgh-80.example.test"), None);
    }
}
