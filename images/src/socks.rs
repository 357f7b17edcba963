//! A SOCKS 5 proxy (RFC 1928) on loopback, for the length of one build. It is how apt comes to use the
//! operator's name servers: by itself it knows only the system's.
//!
//! It makes no connection that another user of this machine could not make without it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use slipway_net::Resolver;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

const VERSION: u8 = 5;
const NO_LOGIN: u8 = 0;
const CONNECT: u8 = 1;
const BY_ADDRESS: u8 = 1;
const BY_NAME: u8 = 3;
const SUCCEEDED: u8 = 0;
const HOST_UNREACHABLE: u8 = 4;

/// Stops listening when it is dropped.
pub(crate) struct Socks {
    pub(crate) address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

impl Socks {
    pub(crate) async fn start(resolver: Resolver) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serve(client, resolver.clone()));
            }
        });
        Ok(Self { address, _task: AbortOnDropHandle::new(task) })
    }
}

async fn serve(mut client: TcpStream, resolver: Resolver) -> io::Result<()> {
    client.read_u8().await?;
    counted(&mut client).await?;
    client.write_all(&[VERSION, NO_LOGIN]).await?;
    // apt sends an address as a name too.
    if client.read_u32().await?.to_be_bytes() != [VERSION, CONNECT, 0, BY_NAME] {
        return Ok(());
    }
    let host = String::from_utf8_lossy(&counted(&mut client).await?).into_owned();
    let server = resolver.connect(&host, client.read_u16().await?).await;
    let outcome = if server.is_ok() { SUCCEEDED } else { HOST_UNREACHABLE };
    client.write_all(&[VERSION, outcome, 0, BY_ADDRESS, 0, 0, 0, 0, 0, 0]).await?;
    let mut server =
        server.inspect_err(|error| tracing::warn!("a build could not reach {host:?}: {error}"))?;
    client.set_nodelay(true)?;
    tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, 8 << 10, 256 << 10).await.map(drop)
}

/// Bytes that follow their count.
async fn counted(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}
