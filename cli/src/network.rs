//! `network`, `forward` and `host`.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use reqwest::{Method, Upgraded, Url, header};
use slipway_api::wire::{
    Goal, HostRequest, HostedPort, HostedPorts, Inbound, NetworkMode, NetworkRequest, OneNetwork,
    TCP_PROTOCOL,
};
use slipway_control::Home;
use tokio::net::TcpListener;

use crate::client::{Call, Client};
use crate::output::{self, Format, table};
use crate::{Error, Result};

const BUFFER: usize = 256 << 10;

/// What a sandbox may reach.
#[derive(clap::Args)]
pub(crate) struct Egress {
    /// open (the public internet) or deny [default: open, or as the source of a fork]
    #[arg(long, value_name = "MODE", value_parser = ["open", "deny"], hide_possible_values = true)]
    network: Option<String>,
    /// Reach only this domain, *.domain, address or range, and others given so
    #[arg(long, value_name = "HOST|CIDR", value_delimiter = ',')]
    allow: Vec<String>,
}

impl Egress {
    /// For a verb that also takes the mode as an argument.
    pub(crate) fn with_mode(self, mode: Option<String>) -> Self {
        Self { network: mode.or(self.network), ..self }
    }

    pub(crate) fn request(&self) -> Result<Option<NetworkRequest>> {
        let mode = match (self.network.as_deref(), self.allow.is_empty()) {
            (Some("open"), false) => {
                return Err(Error::Usage("--allow closes all else, so it cannot go with open".into()));
            }
            (_, false) => Some("allow"),
            (mode, true) => mode,
        };
        let allow = Some(self.allow.clone());
        Ok(mode.map(|mode| NetworkRequest { mode: Some(mode.into()), allow, ..NetworkRequest::default() }))
    }
}

#[derive(clap::Args)]
pub(crate) struct Network {
    id: String,
    #[arg(value_parser = ["open", "deny"], conflicts_with = "network")]
    mode: Option<String>,
    #[command(flatten)]
    egress: Egress,
    #[command(flatten)]
    format: Format,
}

impl Network {
    pub(crate) async fn run(self) -> Result<()> {
        let request = self.egress.with_mode(self.mode).request()?;
        let (client, path) = (Client::connect().await?, ["sandboxes", &self.id, "network"]);
        let call = match request {
            Some(request) => client.request(Method::PUT, &path).json(&request),
            None => client.get(&path),
        };
        self.format.print(&call.read::<OneNetwork>().await?.network, |network| {
            let outbound = match network.mode {
                NetworkMode::Open => "open".into(),
                NetworkMode::Deny => "deny".into(),
                NetworkMode::Allow => format!("allow {}", network.allow.join(" ")),
            };
            outbound + if network.inbound == Inbound::Open { "" } else { "\nno SSH or forwarded ports" }
        })
    }
}

/// A raw stream to a port in a sandbox.
pub(crate) async fn connect(client: &Client, id: &str, port: u16) -> Result<Upgraded> {
    let call = client.post(&["sandboxes", id, "ports", &port.to_string(), "connect"]);
    let call = call.header(header::CONNECTION, "upgrade").header(header::UPGRADE, TCP_PROTOCOL);
    Ok(call.call().await?.upgrade().await?)
}

fn ports(text: &str) -> Result<(SocketAddr, u16), &'static str> {
    let (local, remote) = text.rsplit_once(':').unwrap_or((text, text));
    let local = local.parse().or_else(|_| local.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into()));
    (local.ok().zip(remote.parse().ok().filter(|&port| port != 0)))
        .ok_or("write it as PORT, LOCAL:REMOTE or ADDRESS:LOCAL:REMOTE, with ports up to 65535")
}

#[derive(clap::Args)]
pub(crate) struct Forward {
    id: String,
    /// A port here and one in the sandbox. A LOCAL of 0 takes a free one; ADDRESS:LOCAL listens beyond loopback
    #[arg(required = true, value_name = "LOCAL:REMOTE", value_parser = ports)]
    ports: Vec<(SocketAddr, u16)>,
}

impl Forward {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let id = client.wait(&self.id, Goal::Ready).await?.id;
        let mut forwards = Vec::new();
        for (local, remote) in self.ports {
            let bind =
                TcpListener::bind(local).await.and_then(|listener| Ok((listener.local_addr()?, listener)));
            let (local, listener) = bind.map_err(Error::io(format!("listening on {local}")))?;
            output::bytes(format!("{local}\n").as_bytes())?;
            forwards.push(forward(listener, &client, &id, remote));
        }
        output::notice(&format!("forwarding to {id} until Ctrl-C"));
        futures::future::join_all(forwards).await;
        Ok(())
    }
}

async fn forward(listener: TcpListener, client: &Client, id: &str, port: u16) {
    loop {
        let Ok((mut local, _)) = listener.accept().await else {
            // Out of descriptors, until others are closed.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (client, id) = (client.clone(), id.to_owned());
        tokio::spawn(async move {
            local.set_nodelay(true).ok()?;
            let mut remote = connect(&client, &id, port).await.inspect_err(Error::print).ok()?;
            tokio::io::copy_bidirectional_with_sizes(&mut local, &mut remote, BUFFER, BUFFER).await.ok()
        });
    }
}

#[derive(clap::Args)]
pub(crate) struct Host {
    id: String,
    /// Without one, list the ports that have an address
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Let anybody use it, without its token
    #[arg(long, requires = "port")]
    public: bool,
    /// Take its address away. Hosting it again gives it a new token
    #[arg(long, requires = "port", conflicts_with = "public")]
    remove: bool,
    #[command(flatten)]
    format: Format,
}

impl Host {
    pub(crate) async fn run(self) -> Result<()> {
        let (client, path) = (Client::connect().await?, ["sandboxes", &self.id, "host"]);
        let Some(port) = self.port else {
            return self.format.print(&client.get(&path).read::<HostedPorts>().await?.hosted_ports, |all| {
                // Tokens are shown only on request.
                let bare = |url: &str| url.split("/?").next().unwrap_or_default().to_owned();
                table(all.iter().map(|one| [one.port.to_string(), one.access.clone(), bare(&one.url)]))
            });
        };
        if self.remove {
            let call = client.request(Method::DELETE, &["sandboxes", &self.id, "host", &port.to_string()]);
            return self.format.print(&call.read::<HostedPorts>().await?.hosted_ports, |_| String::new());
        }
        let request = HostRequest { port, public: Some(self.public), localhost: None, title: None };
        let hosted: HostedPort = client.post(&path).json(&request).read().await?;
        let authority = || {
            let url = Url::parse(&hosted.url).ok()?;
            Some(Home::from_environment().ok()?.authority(url.domain()?.split_once('.')?.1))
        };
        if let Some(file) = authority().filter(|file| file.exists() && !self.format.json) {
            output::notice(&format!("clients must trust the local authority, {}", file.display()));
        }
        self.format.print(&hosted, |hosted| hosted.url.clone())
    }
}
