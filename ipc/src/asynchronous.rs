//! The same frames on the tokio runtime.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::net::SendFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::frame::{self, Receiver};
use crate::{Error, Received};

type Socket = Arc<AsyncFd<Arc<OwnedFd>>>;

/// Has the runtime watch a descriptor.
#[expect(unsafe_code, reason = "tokio cannot tell that a descriptor stays open")]
pub fn watched(descriptor: Arc<OwnedFd>) -> io::Result<AsyncFd<Arc<OwnedFd>>> {
    // SAFETY: the `AsyncFd` owns a share of the descriptor, which therefore can be neither closed nor replaced.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

/// Splits a socket into its two directions. It closes when both are dropped.
pub fn asynchronous(socket: OwnedFd) -> io::Result<(AsyncSender, AsyncReceiver)> {
    let socket = Arc::new(socket);
    let frames = Receiver::new(socket.clone());
    let socket = Arc::new(watched(socket)?);
    Ok((AsyncSender { socket: socket.clone() }, AsyncReceiver { socket, frames }))
}

#[derive(Debug)]
pub struct AsyncSender {
    socket: Socket,
}

impl AsyncSender {
    /// Sends one message. Cancelled while the socket is full, it can leave half a frame behind.
    pub async fn send<T: Serialize>(
        &mut self,
        message: &T,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), Error> {
        let frame = frame::encode(message, descriptors)?;
        let mut sent = 0;
        while sent < frame.len() {
            let write = |socket: &Arc<OwnedFd>| {
                frame::write(socket.as_fd(), &frame, sent, descriptors, SendFlags::DONTWAIT)
            };
            // The runtime learns that a new socket is writable only on its next turn.
            let written = match write(self.socket.get_ref()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.socket.async_io(Interest::WRITABLE, write).await
                }
                written => written,
            };
            sent += written.map_err(frame::lost)?;
        }
        Ok(())
    }
}

#[derive(Debug)]
pub struct AsyncReceiver {
    socket: Socket,
    frames: Receiver,
}

impl AsyncReceiver {
    /// Waits for the next message. Cancelling this loses nothing.
    pub async fn recv<T: DeserializeOwned>(&mut self) -> Result<Received<T>, Error> {
        loop {
            let mut ready = self.socket.readable().await?;
            match self.frames.try_recv()? {
                Some(received) => return Ok(received),
                None => ready.clear_ready(),
            }
        }
    }
}
