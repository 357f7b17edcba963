//! Frames over one stream, with every length checked before anything is buffered for it.
//!
//! Both halves share the socket, and it closes when the last of them is dropped: the agent takes even a
//! half-close for a hang-up.

use std::io;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

use super::Error;
use crate::protocol::frame::{self, HEADER, Kind, MAX_DATA};
use crate::protocol::{Failure, PREAMBLE, Request};

/// The limit on any reply that is not a list.
const SMALL_MESSAGE: usize = 64 << 10;
const MAX_TEXT: usize = 1024;

/// Makes a guest's words fit for a log or a terminal.
pub(super) fn printable(text: &str) -> String {
    text.chars().take(MAX_TEXT).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Sends `request`, and returns the halves for whatever follows.
pub(super) async fn open(stream: UnixStream, request: &Request) -> Result<(Reader, Writer), Error> {
    let stream = Arc::new(stream);
    let mut writer = Writer { stream: stream.clone(), pending: PREAMBLE.to_vec(), sent: 0 };
    writer.message(request).await?;
    Ok((Reader { stream, buffer: BytesMut::new(), message_limit: SMALL_MESSAGE, reads_ahead: true }, writer))
}

#[derive(Debug)]
pub(super) struct Reader {
    stream: Arc<UnixStream>,
    buffer: BytesMut,
    pub(super) message_limit: usize,
    /// Off when raw bytes follow the frames.
    pub(super) reads_ahead: bool,
}

impl Reader {
    /// The next frame; a failure becomes the error. Cancel safe.
    pub(super) async fn frame(&mut self) -> Result<(Kind, Bytes), Error> {
        loop {
            let header = frame::parse(&self.buffer, self.message_limit)?;
            let whole = HEADER + header.map_or(0, |(_, length)| length);
            if let Some((kind, length)) = header.filter(|_| self.buffer.len() >= whole) {
                self.buffer.advance(HEADER);
                let payload = self.buffer.split_to(length).freeze();
                if kind == Kind::Failure {
                    let Failure { kind, message } = frame::decode(&payload)?;
                    return Err(Error::Failed(Failure::new(kind, printable(&message))));
                }
                return Ok((kind, payload));
            }
            let missing = (whole - self.buffer.len()).min(MAX_DATA);
            let wanted = if self.reads_ahead { missing + 4096 } else { missing };
            self.buffer.reserve(wanted);
            self.stream.readable().await?;
            match self.stream.try_read_buf(&mut (&mut self.buffer).limit(wanted)) {
                Ok(0) => return Err(Error::Closed),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                _ => {}
            }
        }
    }

    pub(super) async fn message<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        match self.frame().await? {
            (Kind::Message, payload) => Ok(frame::decode(&payload)?),
            (kind, _) => Err(frame::Error::Unexpected(kind).into()),
        }
    }

    pub(super) fn into_stream(self, writer: Writer) -> UnixStream {
        drop(writer);
        Arc::into_inner(self.stream).expect("only the two halves share the stream")
    }
}

/// A cancelled write leaves the rest of its frame here, and the next write sends that first.
#[derive(Debug)]
pub(super) struct Writer {
    stream: Arc<UnixStream>,
    pending: Vec<u8>,
    sent: usize,
}

impl Writer {
    pub(super) async fn message(&mut self, value: &impl Serialize) -> Result<(), Error> {
        frame::encode(&mut self.pending, Kind::Message, value).map_err(|error| match error {
            frame::Error::TooLarge { length, limit } => Error::TooLarge { length, limit },
            other => other.into(),
        })?;
        self.flush().await
    }

    pub(super) async fn data(&mut self, bytes: &[u8]) -> Result<(), Error> {
        for piece in bytes.chunks(MAX_DATA) {
            self.queue(Kind::Data, piece);
            self.flush().await?;
        }
        Ok(())
    }

    /// As `data`, but small pieces wait for more or for `end`, so that the guest is woken less often.
    pub(super) async fn gather(&mut self, bytes: &[u8]) -> Result<(), Error> {
        if self.pending.len() + bytes.len() >= MAX_DATA {
            return self.data(bytes).await;
        }
        self.queue(Kind::Data, bytes);
        Ok(())
    }

    pub(super) async fn end(&mut self) -> Result<(), Error> {
        self.queue(Kind::End, &[]);
        self.flush().await
    }

    fn queue(&mut self, kind: Kind, payload: &[u8]) {
        self.pending.extend(frame::header(kind, payload.len()));
        self.pending.extend_from_slice(payload);
    }

    async fn flush(&mut self) -> Result<(), Error> {
        while self.sent < self.pending.len() {
            // Not `try_write`, which on a new stream waits for a turn of the reactor before it tries.
            let flags = rustix::net::SendFlags::DONTWAIT | rustix::net::SendFlags::NOSIGNAL;
            let send = || Ok(rustix::net::send(&*self.stream, &self.pending[self.sent..], flags)?);
            self.sent += match send() {
                Err::<_, io::Error>(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.stream.async_io(tokio::io::Interest::WRITABLE, send).await?
                }
                sent => sent?,
            };
        }
        self.pending.clear();
        self.sent = 0;
        Ok(())
    }
}
