//! The daemon's listener for public URLs. With an emulated host, the outer process keeps the port and the
//! certificate, and passes plain HTTP to the daemon inside.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use axum::serve::Listener;
use slipway_api::hosting::{self, TlsAcceptor};
use slipway_control::{Config, Control};
use slipway_emulated_host::EmulatedHost;
use tokio::net::TcpListener;

use crate::serve::bind;
use crate::{Error, Result};

const FROM_VISITOR: usize = 16 << 10;
const FROM_GUEST: usize = 64 << 10;

pub(crate) struct Visitors {
    listener: TcpListener,
    /// Inside an emulated host there is none.
    tls: Option<TlsAcceptor>,
    pub(crate) address: SocketAddr,
}

/// Nothing else uses this address in an emulated host, so the outer port's number is free on it.
fn inner_address(outer: SocketAddr) -> SocketAddr {
    (Ipv4Addr::new(127, 0, 0, 2), outer.port()).into()
}

impl Visitors {
    /// Both ways to make one note the address in `config`, where URLs get their port.
    pub(crate) fn new(config: &mut Config, listener: TcpListener) -> Result<Self> {
        let address = listener.local_addr().map_err(Error::io("reading the address of public URLs"))?;
        config.settings.hosting.listen = Some(address);
        Ok(Self { listener, tls: Some(hosting::acceptor(config)?), address })
    }

    pub(crate) async fn inside(config: &mut Config, address: SocketAddr) -> Result<Self> {
        config.settings.hosting.listen = Some(address);
        Ok(Self { listener: bind(inner_address(address)).await?, tls: None, address })
    }

    /// It never returns, and nor does `relay`.
    pub(crate) async fn serve(mut self, control: Arc<Control>) {
        if let Some(tls) = self.tls {
            let visit = move |stream, from| hosting::serve(control.clone(), stream, Some(from));
            return hosting::accept(self.listener, tls, visit).await;
        }
        loop {
            let (stream, _) = Listener::accept(&mut self.listener).await;
            let _ = stream.set_nodelay(true);
            tokio::spawn(hosting::serve(control.clone(), stream, None));
        }
    }

    pub(crate) async fn relay(self, host: EmulatedHost) {
        let (tls, inner) = (self.tls.expect("this is the outer process"), inner_address(self.address));
        let visit = move |mut visitor, _| {
            let host = host.clone();
            async move {
                if let Ok(mut daemon) = host.connect(inner).await {
                    let copy = tokio::io::copy_bidirectional_with_sizes(
                        &mut visitor,
                        &mut daemon,
                        FROM_VISITOR,
                        FROM_GUEST,
                    );
                    let _ = copy.await;
                }
            }
        };
        hosting::accept(self.listener, tls, visit).await;
    }
}
