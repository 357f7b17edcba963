//! One operation's stream, as frames.
//!
//! A worker lends the same buffers to each of its streams, so a small operation maps no memory.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags};
use serde::Serialize;

use super::failure::{Context, Result, invalid};
use crate::protocol::frame::{self, HEADER, Kind, MAX_DATA, MAX_MESSAGE};
use crate::protocol::{Failure, FailureKind, PREAMBLE, Request, VERSION};

const BUFFER: usize = HEADER + MAX_DATA;

pub(super) struct Buffers {
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl Buffers {
    /// Only the first page of each is touched.
    pub(super) fn new() -> Self {
        Self { incoming: Vec::with_capacity(BUFFER), outgoing: Vec::with_capacity(BUFFER) }
    }
}

pub(super) struct Channel<'a> {
    socket: OwnedFd,
    incoming: &'a mut Vec<u8>,
    consumed: usize,
    outgoing: &'a mut Vec<u8>,
    sent: usize,
}

impl AsFd for Channel<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<'a> Channel<'a> {
    pub(super) fn new(socket: OwnedFd, Buffers { incoming, outgoing }: &'a mut Buffers) -> Self {
        for buffer in [&mut *incoming, &mut *outgoing] {
            buffer.clear();
            buffer.shrink_to(BUFFER);
            buffer.reserve_exact(BUFFER);
        }
        Self { socket, incoming, consumed: 0, outgoing, sent: 0 }
    }

    pub(super) fn request(&mut self) -> Result<Request> {
        while self.incoming.len() < PREAMBLE.len() {
            self.fill()?;
        }
        if !self.incoming.starts_with(&PREAMBLE) {
            let message = format!("the agent speaks protocol {VERSION} and the host {}", self.incoming[3]);
            return Err(Failure::new(FailureKind::Version, message));
        }
        self.consumed = PREAMBLE.len();
        let (_, payload) = self.receive()?;
        let request = frame::decode(self.payload(payload.clone()));
        // It may hold secrets, and this buffer lives on.
        self.incoming[payload].fill(0);
        Ok(request?)
    }

    /// Waits for more bytes. Ranges that were handed out before no longer hold.
    pub(super) fn fill(&mut self) -> Result {
        self.incoming.drain(..std::mem::take(&mut self.consumed));
        if self.incoming.len() == self.incoming.capacity() {
            self.incoming.reserve(BUFFER);
        }
        let receive = || rustix::net::recv(&self.socket, spare_capacity(self.incoming), RecvFlags::empty());
        match retry_on_intr(receive).context("reading from the host")? {
            (0, _) => Err(invalid("the host closed the stream")),
            _ => Ok(()),
        }
    }

    /// The next frame, if all of it has arrived.
    pub(super) fn buffered(&mut self) -> Result<Option<(Kind, Range<usize>)>> {
        let Some((kind, length)) = frame::parse(&self.incoming[self.consumed..], MAX_MESSAGE)? else {
            return Ok(None);
        };
        let payload = self.consumed + HEADER..self.consumed + HEADER + length;
        if payload.end > self.incoming.len() {
            return Ok(None);
        }
        self.consumed = payload.end;
        Ok(Some((kind, payload)))
    }

    pub(super) fn receive(&mut self) -> Result<(Kind, Range<usize>)> {
        loop {
            match self.buffered()? {
                Some(frame) => return Ok(frame),
                None => self.fill()?,
            }
        }
    }

    pub(super) fn payload(&self, range: Range<usize>) -> &[u8] {
        &self.incoming[range]
    }

    /// Reads until the host closes, so that it sees the last frame and not a reset.
    pub(super) fn discard_input(&mut self) {
        loop {
            self.consumed = self.incoming.len();
            if self.fill().is_err() {
                return;
            }
        }
    }

    pub(super) fn queue(&mut self, message: &impl Serialize) -> Result {
        Ok(frame::encode(self.outgoing, Kind::Message, message)?)
    }

    /// Queues at most [`MAX_DATA`] bytes.
    pub(super) fn queue_bytes(&mut self, kind: Kind, bytes: &[u8]) {
        self.outgoing.extend(frame::header(kind, bytes.len()));
        self.outgoing.extend_from_slice(bytes);
    }

    /// Queues what one read of `source` gives, and says how much that was.
    pub(super) fn queue_from(&mut self, kind: Kind, source: BorrowedFd) -> rustix::io::Result<usize> {
        if self.outgoing.capacity() - self.outgoing.len() < BUFFER / 2 {
            self.outgoing.reserve_exact(BUFFER);
        }
        let start = self.outgoing.len();
        self.outgoing.extend([0; HEADER]);
        let result = super::sys::read_onto(source, self.outgoing, MAX_DATA);
        match result {
            Ok(length @ 1..) => {
                self.outgoing[start..][..HEADER].copy_from_slice(&frame::header(kind, length))
            }
            _ => self.outgoing.truncate(start),
        }
        result
    }

    pub(super) fn queued(&self) -> usize {
        self.outgoing.len() - self.sent
    }

    pub(super) fn reply(&mut self, message: &impl Serialize) -> Result {
        self.queue(message)?;
        self.flush()
    }

    pub(super) fn fail(&mut self, mut failure: Failure) {
        failure.message.truncate(failure.message.floor_char_boundary(8192));
        if frame::encode(self.outgoing, Kind::Failure, &failure).is_ok() {
            let _ = self.flush();
        }
    }

    pub(super) fn flush(&mut self) -> Result {
        self.send(SendFlags::empty())
    }

    /// Sends as much as fits without waiting.
    pub(super) fn try_flush(&mut self) -> Result {
        self.send(SendFlags::DONTWAIT)
    }

    fn send(&mut self, flags: SendFlags) -> Result {
        while self.queued() > 0 {
            match rustix::net::send(&self.socket, &self.outgoing[self.sent..], flags | SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => return Ok(()),
                Err(Errno::INTR) => {}
                sent => self.sent += sent.context("writing to the host")?,
            }
        }
        self.outgoing.clear();
        self.sent = 0;
        Ok(())
    }

    /// Waits until `event` is readable. Fails if the host gives up first.
    pub(super) fn wait_for(&self, event: BorrowedFd) -> Result {
        let mut fds = [PollFd::new(&event, PollFlags::IN), PollFd::new(self, PollFlags::RDHUP)];
        poll(&mut fds, None)?;
        if fds[1].revents().is_empty() { Ok(()) } else { Err(invalid("the host closed the stream")) }
    }

    pub(super) fn upload(&mut self) -> Upload<'_, 'a> {
        Upload { channel: self, unread: 0..0, ended: false }
    }
}

/// Waits for any of `fds`, and says whether one was ready before `deadline`.
pub(super) fn poll(fds: &mut [PollFd], deadline: Option<Instant>) -> Result<bool> {
    let wait = || {
        let left = deadline.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
        rustix::event::poll(fds, left.as_ref())
    };
    Ok(retry_on_intr(wait).context("waiting for an event")? > 0)
}

/// Written bytes become data frames, which are sent when enough have gathered.
impl Write for Channel<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.queued() >= MAX_DATA / 2 {
            Write::flush(self)?;
        }
        let length = bytes.len().min(MAX_DATA / 2);
        self.queue_bytes(Kind::Data, &bytes[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Channel::flush(self).map_err(io::Error::other)
    }
}

/// The bytes of a file or archive from the host. A stream that is cut short is an error, not an end.
pub(super) struct Upload<'c, 'a> {
    channel: &'c mut Channel<'a>,
    unread: Range<usize>,
    ended: bool,
}

impl Upload<'_, '_> {
    /// Up to `limit` bytes, or none at the end.
    pub(super) fn next(&mut self, limit: usize) -> Result<&[u8]> {
        while self.unread.is_empty() && !self.ended {
            match self.channel.receive()? {
                (Kind::Data, payload) => self.unread = payload,
                (Kind::End, _) => (self.unread, self.ended) = (0..0, true),
                (kind, _) => return Err(frame::Error::Unexpected(kind).into()),
            }
        }
        let start = self.unread.start;
        self.unread.start += self.unread.len().min(limit);
        Ok(self.channel.payload(start..self.unread.start))
    }
}

impl Read for Upload<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.next(buffer.len()).map_err(io::Error::other)?;
        buffer[..bytes.len()].copy_from_slice(bytes);
        Ok(bytes.len())
    }
}
