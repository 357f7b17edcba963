//! A machine's socket file, at a path of any length.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// Creates the file, for its owner alone. The machine listens, so that peers learn its process id.
pub(super) fn bind(path: &Path) -> io::Result<OwnedFd> {
    with_address(path, |socket, address| {
        rustix::fs::fchmod(socket, Mode::RUSR | Mode::WUSR)?;
        rustix::net::bind(socket, address)
    })
}

/// A socket with no name.
pub(super) fn new() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

pub(super) fn connect(path: &Path) -> io::Result<OwnedFd> {
    with_address(path, |socket, address| rustix::net::connect(socket, address))
}

fn with_address(
    path: &Path,
    apply: impl FnOnce(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>,
) -> io::Result<OwnedFd> {
    let socket = new()?;
    match (SocketAddrUnix::new(path), path.parent().zip(path.file_name())) {
        (Err(_), Some((folder, name))) => {
            let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let short = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name);
            apply(&socket, &SocketAddrUnix::new(short)?)?;
        }
        (address, _) => apply(&socket, &address?)?,
    }
    Ok(socket)
}
