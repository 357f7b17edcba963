//! Links between hosts: TLS 1.3, with a certificate on both sides.
//!
//! The authority's key is derived from the master key, so every host can sign for itself and nobody else can.
//! A certificate names its host, so an address that has passed to another is not mistaken for it.

use std::error::Error as StdError;
use std::io;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519};
use rustix::net::sockopt;
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::{Control, Error, Refusal, Result, describe};

pub type Link = TlsStream<TcpStream>;

/// A link starts with the version of what hosts say to each other, and then with what it is for.
const VERSION: u8 = 1;
const HANDSHAKE: Duration = Duration::from_secs(20);
/// Anyone can begin a handshake, and must not take all of the daemon's descriptors.
const MAX_HANDSHAKES: usize = 1024;
/// After this much silence a link is probed, so that one to a dead machine ends.
const PROBE_AFTER: Duration = Duration::from_secs(30);
/// What comes before an Ed25519 seed in PKCS #8 (RFC 8410, section 10.3).
const SEED_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Http = 1,
    Task = 2,
}

/// Where links come in.
pub(super) struct Door {
    listener: TcpListener,
    pub(super) port: u16,
    /// Keeps the outer machine's port open, in an emulated host.
    _exposed: Option<UnixStream>,
}

impl Door {
    pub(super) async fn open(address: SocketAddr) -> io::Result<Self> {
        if address.port() != 0 && !slipway_emulated_host::is_inside() {
            return Ok(Self {
                listener: TcpListener::bind(address).await?,
                port: address.port(),
                _exposed: None,
            });
        }
        let exposed =
            tokio::task::spawn_blocking(move || slipway_emulated_host::expose(address.ip())).await??;
        let listener = TcpListener::from_std(exposed.listener)?;
        Ok(Self { listener, port: exposed.address.port(), _exposed: exposed.lease })
    }
}

pub(super) struct Links {
    door: Door,
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

fn name_of(host: &str) -> String {
    host.replace('_', "-")
}

fn configure(host: &str, master_key: &str) -> Result<(ServerConfig, ClientConfig), Box<dyn StdError>> {
    let seed = blake3::derive_key("slipway 1 authority of hosts", master_key.as_bytes());
    let seed = PrivatePkcs8KeyDer::from([SEED_PREFIX, &seed].concat());
    let authority_key = KeyPair::from_pkcs8_der_and_sign_algo(&seed, &PKCS_ED25519)?;
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "slipway hosts");
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let mut roots = RootCertStore::empty();
    roots.add(authority.self_signed(&authority_key)?.into())?;

    let key = KeyPair::generate_for(&PKCS_ED25519)?;
    let own =
        CertificateParams::new([name_of(host)])?.signed_by(&key, &Issuer::new(authority, authority_key))?;
    let (chain, key) = (vec![own.der().clone()], PrivateKeyDer::Pkcs8(key.serialize_der().into()));
    let (provider, roots) = (Arc::new(rustls::crypto::aws_lc_rs::default_provider()), Arc::new(roots));
    let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(clients)
        .with_single_cert(chain.clone(), key.clone_key())?;
    let client = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, key)?;
    Ok((server, client))
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, PROBE_AFTER)?;
    Ok(sockopt::set_tcp_keepintvl(stream, PROBE_AFTER / 6)?)
}

impl Links {
    pub(super) fn new(door: Door, host: &str, master_key: &str) -> Result<Self> {
        let (server, client) = configure(host, master_key).map_err(|error| Error::Settings {
            path: "the certificate for other hosts".into(),
            problem: describe(&*error),
        })?;
        Ok(Self { door, acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }

    async fn connect(&self, host: &str, address: &str, purpose: Purpose) -> io::Result<Link> {
        let address: SocketAddr = address.parse().map_err(io::Error::other)?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        if let Some(device) = slipway_emulated_host::uplink() {
            socket.bind_device(Some(device.as_bytes()))?;
        }
        let stream = socket.connect(address).await?;
        tune(&stream)?;
        let name = ServerName::try_from(name_of(host)).map_err(io::Error::other)?;
        let mut link = self.connector.connect(name, stream).await?;
        link.write_all(&[VERSION, purpose as u8]).await?;
        link.flush().await?;
        Ok(link.into())
    }

    async fn accept(&self, stream: TcpStream) -> io::Result<(Link, Purpose)> {
        tune(&stream)?;
        let mut link = self.acceptor.accept(stream).await?;
        match link.read_u16().await?.to_be_bytes() {
            [VERSION, 1] => Ok((link.into(), Purpose::Http)),
            [VERSION, 2] => Ok((link.into(), Purpose::Task)),
            [version, _] => {
                Err(io::Error::other(format!("it speaks version {version}, and this host {VERSION}")))
            }
        }
    }
}

impl Error {
    pub fn host_unreachable(host: &str, why: &(dyn StdError + 'static)) -> Self {
        let message = format!(
            "the host {host} does not answer: {}. If it stays away, its sandboxes show as error, and can then be \
             resumed elsewhere",
            describe(why)
        );
        Self::refused(Refusal::Unavailable, "host_unreachable", message)
    }
}

impl Control {
    /// A new link on which another host serves HTTP.
    pub async fn link_to(&self, host: &str) -> Result<Link> {
        self.dial(host, Purpose::Http).await
    }

    pub(super) async fn dial(&self, host: &str, purpose: Purpose) -> Result<Link> {
        let address = || self.known_host(host, |host| host.address.clone()).flatten();
        let attempt = async |address: Option<String>| {
            let address = address.ok_or_else(|| io::Error::other("it is not in the fleet"))?;
            timeout(HANDSHAKE, self.member_of().links.connect(host, &address, purpose)).await?
        };
        let tried = address();
        let mut outcome = attempt(tried.clone()).await;
        // It may have just joined, or have restarted on another port.
        if outcome.is_err() && self.read_hosts().await.is_ok() && address() != tried {
            outcome = attempt(address()).await;
        }
        outcome.map_err(|error| Error::host_unreachable(host, &error))
    }

    /// Hands `serve` each link that is for HTTP, in a task of its own. It never returns.
    pub async fn take_links<F: Future<Output = ()> + Send>(
        self: Arc<Self>,
        serve: impl FnOnce(Link) -> F + Clone + Send + 'static,
    ) {
        let Some(fleet) = &self.fleet else { return std::future::pending().await };
        let places = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((stream, from)) = fleet.links.door.listener.accept().await else {
                // Out of descriptors, until others are closed.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (control, serve) = (self.clone(), serve.clone());
            tokio::spawn(async move {
                let accepted = timeout(HANDSHAKE, control.member_of().links.accept(stream)).await;
                drop(place);
                match accepted.map_err(io::Error::from).flatten() {
                    Ok((link, Purpose::Http)) => serve(link).await,
                    Ok((link, Purpose::Task)) => control.answer_task(link).await,
                    Err(error) => tracing::debug!("no link with {from}: {error}"),
                }
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn links(host: &str, key: &str) -> Links {
        Links::new(Door::open(([127, 0, 0, 1], 0).into()).await.unwrap(), host, key).unwrap()
    }

    /// Whether the server lets the client in.
    async fn admits(server: &Links, client: &Links, asked_for: &str) -> bool {
        let address = format!("127.0.0.1:{}", server.door.port);
        let accept = async { server.accept(server.door.listener.accept().await.unwrap().0).await };
        tokio::join!(accept, client.connect(asked_for, &address, Purpose::Task)).0.is_ok()
    }

    #[tokio::test]
    async fn a_link_takes_the_master_key_on_both_sides_and_leads_to_the_host_that_was_asked_for() {
        let (server, client) = (links("host_1", "key").await, links("host_2", "key").await);
        assert!(admits(&server, &client, "host_1").await);
        assert!(!admits(&server, &client, "host_3").await);
        assert!(!admits(&server, &links("host_2", "other").await, "host_1").await);

        // This one trusts the server, so only the server can be the one to refuse.
        let mut config = configure("host_2", "key").unwrap().1;
        config.client_auth_cert_resolver = configure("host_2", "other").unwrap().1.client_auth_cert_resolver;
        assert!(!admits(&server, &Links { connector: Arc::new(config).into(), ..client }, "host_1").await);
    }
}
