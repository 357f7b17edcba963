//! Running commands and reading their output.

use bytes::Bytes;

use super::wire::{self, Reader, Writer};
use super::{Agent, Error};
use crate::protocol::frame::{self, Kind};
use crate::protocol::{Command, Control, Exit, Offsets, Progress, Request, Started, Status, WindowSize};

impl Agent {
    /// Starts a command. Dropping both halves before it ends hangs it up.
    pub async fn exec(self, command: Command) -> Result<(Started, Input, Output), Error> {
        let (mut reader, writer) = wire::open(self.0, &Request::Exec(command)).await?;
        let started = reader.message().await?;
        Ok((started, Input(writer), Output::new(reader, Offsets::default())))
    }

    /// Runs a command to its end, keeping the first `limit` bytes of each output. The cheapest way: a short
    /// command costs one packet in each direction.
    pub async fn run(self, command: Command, limit: usize) -> Result<Finished, Error> {
        let (reader, _) = wire::open(self.0, &Request::Run(command)).await?;
        let mut output = Output::new(reader, Offsets::default());
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        loop {
            let (kept, bytes) = match output.next().await?.ok_or(Error::Closed)? {
                Event::Stdout(bytes) => (&mut stdout, bytes),
                Event::Stderr(bytes) => (&mut stderr, bytes),
                Event::Exit(exit) => return Ok(Finished { exit, stdout, stderr, written: output.offsets }),
            };
            kept.extend_from_slice(&bytes[..bytes.len().min(limit - kept.len())]);
        }
    }

    /// Starts a command that outlives the connection. The agent keeps the end of its output.
    pub async fn spawn(self, command: Command) -> Result<Started, Error> {
        self.call(Request::Spawn(command)).await
    }

    pub async fn status(self, id: u64) -> Result<Status, Error> {
        self.call(Request::Status { id }).await
    }

    /// Reads a detached command's output: what is kept now or, with `follow`, up to its exit.
    pub async fn attach(self, id: u64, from: Offsets, follow: bool) -> Result<(Status, Output), Error> {
        let (mut reader, _) = wire::open(self.0, &Request::Attach { id, from, follow }).await?;
        Ok((reader.message().await?, Output::new(reader, from)))
    }

    /// Signals a running command's process group, without queueing behind its input.
    pub async fn signal(self, id: u64, signal: i32) -> Result<(), Error> {
        self.call(Request::Signal { id, signal }).await
    }

    /// Sends SIGTERM to a command and all its descendants, and has the agent kill them after
    /// [`STOP_GRACE`](crate::protocol::STOP_GRACE). Says whether any of them was still there.
    pub async fn stop(self, id: u64) -> Result<bool, Error> {
        self.call(Request::Stop { id }).await
    }
}

#[derive(Clone, Debug)]
pub struct Finished {
    pub exit: Exit,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// More than was kept if an output was cut.
    pub written: Offsets,
}

/// The way to a running command. Dropping it does not close standard input.
#[derive(Debug)]
pub struct Input(Writer);

impl Input {
    /// Waits while the command is not reading.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.0.data(bytes).await
    }

    pub async fn close_stdin(&mut self) -> Result<(), Error> {
        self.0.message(&Control::CloseStdin).await
    }

    /// Takes effect after the input written before it has been read.
    pub async fn signal(&mut self, signal: i32) -> Result<(), Error> {
        self.0.message(&Control::Signal(signal)).await
    }

    pub async fn resize(&mut self, size: WindowSize) -> Result<(), Error> {
        self.0.message(&Control::Resize(size)).await
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Stdout(Bytes),
    Stderr(Bytes),
    Exit(Exit),
}

/// A command's output. The command waits while this is not being read, unless it is detached.
#[derive(Debug)]
pub struct Output {
    reader: Reader,
    offsets: Offsets,
    ended: bool,
}

impl Output {
    fn new(reader: Reader, offsets: Offsets) -> Self {
        Self { reader, offsets, ended: false }
    }

    /// The next event, or `None` after the last. Cancel safe.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        while !self.ended {
            match self.reader.frame().await? {
                (Kind::Data, bytes) => {
                    self.offsets.stdout = self.offsets.stdout.saturating_add(bytes.len() as u64);
                    return Ok(Some(Event::Stdout(bytes)));
                }
                (Kind::Stderr, bytes) => {
                    self.offsets.stderr = self.offsets.stderr.saturating_add(bytes.len() as u64);
                    return Ok(Some(Event::Stderr(bytes)));
                }
                (Kind::Message, payload) => match frame::decode(&payload)? {
                    Progress::Skipped(offsets) => self.offsets = offsets,
                    Progress::End(exit) => {
                        self.ended = true;
                        return Ok(exit.map(Event::Exit));
                    }
                },
                (kind, _) => return Err(frame::Error::Unexpected(kind).into()),
            }
        }
        Ok(None)
    }

    /// The position just past the last event.
    pub fn offsets(&self) -> Offsets {
        self.offsets
    }
}
