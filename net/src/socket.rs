//! The one place where outward sockets are made.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::net::{TcpSocket, TcpStream, UdpSocket};

const KEEPALIVE: Duration = Duration::from_secs(120);

/// The interface that a socket is bound to, if one must be.
pub(crate) type Device = Option<&'static str>;

pub(crate) async fn udp(device: Device, to: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    if let Some(device) = device {
        socket.bind_device(Some(device.as_bytes()))?;
    }
    socket.connect(to).await?;
    Ok(socket)
}

pub(crate) async fn tcp(device: Device, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if let Some(device) = device {
        socket.bind_device(Some(device.as_bytes()))?;
    }
    // A guest has applied Nagle's rule already, and its own keep-alives go no further than the stack.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    rustix::net::sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
    socket.connect(to).await
}
