//! Public URLs. They have a listener of their own, which serves nothing of the API.
//!
//! TLS and HTTP are apart because an emulated host has them in two processes: encryption stays outside,
//! where it runs at full speed.

mod certificate;
mod proxy;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
pub use certificate::{acceptor, api_acceptor};
pub(crate) use proxy::Visit;
pub use proxy::serve;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
pub use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

/// Visitors need no token to connect, and must not take all of the daemon's descriptors.
const MAX_VISITORS: usize = 4096;
const HANDSHAKE: Duration = Duration::from_secs(20);

/// Hands each visitor to `visit` in a task of its own, once its handshake is done. It never returns.
pub async fn accept<F>(
    mut listener: TcpListener,
    tls: TlsAcceptor,
    visit: impl Fn(TlsStream<TcpStream>, IpAddr) -> F + Clone + Send + 'static,
) where
    F: Future<Output = ()> + Send,
{
    let places = Arc::new(Semaphore::new(MAX_VISITORS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let (connection, from) = Listener::accept(&mut listener).await;
        let _ = connection.set_nodelay(true);
        let (handshake, visit) = (tokio::time::timeout(HANDSHAKE, tls.accept(connection)), visit.clone());
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = handshake.await {
                visit(stream, from.ip()).await;
            }
            drop(place);
        });
    }
}
