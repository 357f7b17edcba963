//! The system calls that have no safe wrapper.
#![expect(unsafe_code, reason = "vsock addresses, fork and two ioctls")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

const FIFREEZE: libc::c_ulong = 0xc004_5877;
const EXT4_IOC_RESIZE_FS: libc::c_ulong = 0x4008_6610;

type Attach = unsafe extern "C" fn(libc::c_int, *const libc::sockaddr, libc::socklen_t) -> libc::c_int;

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// `attach` is `bind` or `connect`.
fn vsock(cid: u32, port: u32, attach: Attach) -> io::Result<OwnedFd> {
    let socket =
        rustix::net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: cid,
        svm_zero: [0; 4],
    };
    // SAFETY: the address outlives the call, which is given its true size.
    checked(unsafe { attach(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as _) })?;
    Ok(socket)
}

pub(crate) fn listen(port: u32) -> io::Result<OwnedFd> {
    let socket = vsock(libc::VMADDR_CID_ANY, port, libc::bind)?;
    rustix::net::listen(&socket, 8)?;
    Ok(socket)
}

pub(crate) fn ring_host(port: u32) -> io::Result<()> {
    vsock(libc::VMADDR_CID_HOST, port, libc::connect).map(drop)
}

/// True in the parent.
pub(crate) fn fork() -> io::Result<bool> {
    // SAFETY: this program has one thread whenever it is PID 1.
    Ok(checked(unsafe { libc::fork() })? != 0)
}

pub(crate) fn freeze(folder: &File) -> io::Result<()> {
    // SAFETY: this ioctl ignores its argument.
    checked(unsafe { libc::ioctl(folder.as_raw_fd(), FIFREEZE, 0) }).map(drop)
}

pub(crate) fn grow(folder: &File, blocks: u64) -> io::Result<()> {
    // SAFETY: this ioctl reads one u64, which outlives the call.
    checked(unsafe { libc::ioctl(folder.as_raw_fd(), EXT4_IOC_RESIZE_FS, &raw const blocks) }).map(drop)
}
