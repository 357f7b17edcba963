//! Messages and descriptors between slipway's processes, over a Unix stream socket.
//!
//! A frame is a little-endian `u32` length, a `u32` count of descriptors, then the message in postcard.
//! The descriptors ride on the frame's first byte. Postcard does not describe itself, so a protocol whose
//! ends can be of different builds opens with a version.
//!
//! The peer may be hostile: sizes are checked before anything is allocated, and any error but
//! [`Error::Encode`] and a refused send leaves the channel unusable.

mod asynchronous;
mod frame;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

pub use asynchronous::{AsyncReceiver, AsyncSender, asynchronous, watched};
pub use frame::{Receiver, Sender, split};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

/// The largest message, in bytes.
pub const MAX_MESSAGE: usize = 16 << 20;
/// The most descriptors on one message: the kernel's `SCM_MAX_FD`.
pub const MAX_DESCRIPTORS: usize = 253;

/// A message with the descriptors that came with it.
pub type Received<T> = (T, Vec<OwnedFd>);
/// For a message that carries no descriptors.
pub const NO_DESCRIPTORS: &[BorrowedFd<'static>] = &[];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the other process closed the channel")]
    Closed,
    #[error("a message of {bytes} bytes and {descriptors} descriptors is over the limit")]
    TooLarge { bytes: usize, descriptors: usize },
    #[error("a message announced {expected} descriptors and came with {found}")]
    Descriptors { expected: usize, found: usize },
    #[error("encoding a message")]
    Encode(#[source] postcard::Error),
    #[error("decoding a message")]
    Decode(#[source] postcard::Error),
    #[error("using the channel's socket")]
    Io(#[from] io::Error),
}

/// Two connected ends, to be given to [`split`] or [`asynchronous`], or sent to another process.
pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?)
}
