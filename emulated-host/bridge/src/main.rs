//! One program for three processes: the keeper outside, PID 1 inside, and that one's child, which serves.

mod commands;
mod init;
mod inside;
mod keeper;
mod link;
mod uplink;

use std::fmt::Display;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use serde::Serialize;
use slipway_bridge::{Address, Reply};

fn main() -> ExitCode {
    let result = match std::env::args().nth(1).as_deref() {
        Some("keeper") => keeper::run(),
        Some("init") if std::process::id() == 1 => init::run(),
        Some("inside") => inside::run(),
        _ => Err(io::Error::other("only slipway starts this program")),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("slipway-bridge: {error}");
            ExitCode::FAILURE
        }
    }
}

trait Context<T> {
    fn context(self, doing: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, doing: impl Display) -> io::Result<T> {
        self.map_err(Into::into).map_err(|error| io::Error::new(error.kind(), format!("{doing}: {error}")))
    }
}

/// Starts to connect. A failure that comes later shows when the socket is used.
fn connect(address: &Address) -> io::Result<OwnedFd> {
    let socket = |family| {
        rustix::net::socket_with(
            family,
            SocketType::STREAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )
    };
    match address {
        Address::Tcp(address) => {
            let socket = socket(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
            sockopt::set_tcp_nodelay(&socket, true)?;
            match rustix::net::connect(&socket, address) {
                Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Ok(socket),
                Err(errno) => Err(errno.into()),
            }
        }
        Address::Unix(path) => {
            let socket = socket(AddressFamily::UNIX)?;
            rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
            Ok(socket)
        }
    }
}

/// Runs `work` on a thread of its own and sends its result. Returns the stream's other end.
fn serve<T: Serialize>(
    work: impl FnOnce(&UnixStream) -> io::Result<T> + Send + 'static,
) -> io::Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair()?;
    std::thread::Builder::new().spawn(move || {
        let reply: Reply<T> = work(&ours).map_err(|error| error.to_string());
        slipway_bridge::send(&ours, &reply)
    })?;
    Ok(theirs.into())
}
