//! Framing, for threads that block or run an event loop of their own.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, MAX_DESCRIPTORS, MAX_MESSAGE, Received};

const HEADER: usize = 8;
const ANCILLARY: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// Splits a socket in blocking mode into its two directions. It closes when both are dropped.
pub fn split(socket: OwnedFd) -> (Sender, Receiver) {
    let socket = Arc::new(socket);
    (Sender { socket: socket.clone() }, Receiver::new(socket))
}

#[derive(Debug)]
pub struct Sender {
    socket: Arc<OwnedFd>,
}

impl Sender {
    /// Sends one message, waiting for room in the socket.
    pub fn send<T: Serialize>(&mut self, message: &T, descriptors: &[BorrowedFd<'_>]) -> Result<(), Error> {
        let frame = encode(message, descriptors)?;
        let mut sent = 0;
        while sent < frame.len() {
            sent +=
                write(self.socket.as_fd(), &frame, sent, descriptors, SendFlags::empty()).map_err(lost)?;
        }
        Ok(())
    }
}

#[derive(Debug)]
pub struct Receiver {
    socket: Arc<OwnedFd>,
    frame: Vec<u8>,
    filled: usize,
    descriptors: Vec<OwnedFd>,
}

impl Receiver {
    pub(crate) fn new(socket: Arc<OwnedFd>) -> Self {
        Self { socket, frame: vec![0; HEADER], filled: 0, descriptors: Vec::new() }
    }

    /// Waits for the next message.
    pub fn recv<T: DeserializeOwned>(&mut self) -> Result<Received<T>, Error> {
        self.next(RecvFlags::empty())?.ok_or_else(|| Error::Io(io::ErrorKind::TimedOut.into()))
    }

    /// The next message, if all of it has arrived. Nothing is read ahead, so the socket stays readable for
    /// as long as another message waits.
    pub fn try_recv<T: DeserializeOwned>(&mut self) -> Result<Option<Received<T>>, Error> {
        self.next(RecvFlags::DONTWAIT)
    }

    fn next<T: DeserializeOwned>(&mut self, flags: RecvFlags) -> Result<Option<Received<T>>, Error> {
        if !self.fill(HEADER, flags)? {
            return Ok(None);
        }
        let field = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| self.frame[at + i])) as usize;
        let (bytes, expected) = (field(0), field(4));
        check_limits(bytes, expected)?;
        self.frame.resize(HEADER + bytes, 0);
        if !self.fill(HEADER + bytes, flags)? {
            return Ok(None);
        }
        self.filled = 0;
        let frame = mem::replace(&mut self.frame, vec![0; HEADER]);
        let descriptors = mem::take(&mut self.descriptors);
        if descriptors.len() != expected {
            return Err(Error::Descriptors { expected, found: descriptors.len() });
        }
        Ok(Some((postcard::from_bytes(&frame[HEADER..]).map_err(Error::Decode)?, descriptors)))
    }

    /// Reads the frame up to `end`. False if the socket ran dry first.
    fn fill(&mut self, end: usize, flags: RecvFlags) -> Result<bool, Error> {
        while self.filled < end {
            let mut space = [MaybeUninit::uninit(); ANCILLARY];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let buffer = &mut [IoSliceMut::new(&mut self.frame[self.filled..end])];
            match rustix::net::recvmsg(&*self.socket, buffer, &mut ancillary, flags | RecvFlags::CMSG_CLOEXEC)
            {
                Ok(read) if read.bytes == 0 => return Err(Error::Closed),
                Ok(read) => self.filled += read.bytes,
                Err(Errno::INTR) => continue,
                Err(Errno::AGAIN) => return Ok(false),
                Err(errno) => return Err(lost(errno.into())),
            }
            for message in ancillary.drain() {
                if let RecvAncillaryMessage::ScmRights(rights) = message {
                    self.descriptors.extend(rights);
                }
            }
            check_limits(0, self.descriptors.len())?;
        }
        Ok(true)
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn check_limits(bytes: usize, descriptors: usize) -> Result<(), Error> {
    if bytes > MAX_MESSAGE || descriptors > MAX_DESCRIPTORS {
        return Err(Error::TooLarge { bytes, descriptors });
    }
    Ok(())
}

pub(crate) fn encode<T: Serialize>(message: &T, descriptors: &[BorrowedFd<'_>]) -> Result<Vec<u8>, Error> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER]).map_err(Error::Encode)?;
    let bytes = frame.len() - HEADER;
    check_limits(bytes, descriptors.len())?;
    frame[..4].copy_from_slice(&(bytes as u32).to_le_bytes());
    frame[4..HEADER].copy_from_slice(&(descriptors.len() as u32).to_le_bytes());
    Ok(frame)
}

/// Writes some of `frame[sent..]`, with the descriptors if this is its start.
pub(crate) fn write(
    socket: BorrowedFd<'_>,
    frame: &[u8],
    sent: usize,
    descriptors: &[BorrowedFd<'_>],
    flags: SendFlags,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if sent == 0 && !descriptors.is_empty() {
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let rest = &[IoSlice::new(&frame[sent..])];
    let flags = flags | SendFlags::NOSIGNAL;
    Ok(rustix::io::retry_on_intr(|| rustix::net::sendmsg(socket, rest, &mut ancillary, flags))?)
}

pub(crate) fn lost(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Error::Closed,
        _ => Error::Io(error),
    }
}
