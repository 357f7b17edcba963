//! A listening port of the real machine, wherever this process runs.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;

use slipway_bridge::{INSIDE_SOCKET, Reply, Request};

pub struct Exposed {
    /// It does not block.
    pub listener: TcpListener,
    /// Where clients connect.
    pub address: SocketAddr,
    /// Inside, the outer port stays open for as long as this does.
    pub lease: Option<UnixStream>,
}

/// Listens on a free port at `ip`. Blocks briefly.
pub fn expose(ip: IpAddr) -> io::Result<Exposed> {
    let inside = crate::is_inside();
    let listener = TcpListener::bind((if inside { Ipv4Addr::LOCALHOST.into() } else { ip }, 0))?;
    listener.set_nonblocking(true)?;
    let own = listener.local_addr()?;
    if !inside {
        return Ok(Exposed { listener, address: own, lease: None });
    }
    let lease = UnixStream::connect(INSIDE_SOCKET)?;
    slipway_bridge::send(&lease, &Request::Expose { outside: ip, inside: own })?;
    let address = slipway_bridge::receive::<Reply<SocketAddr>>(&lease)?.map_err(io::Error::other)?;
    Ok(Exposed { listener, address, lease: Some(lease) })
}
