//! The host's side of the protocol.
//!
//! The guest is hostile: no reply can make this code panic or hold more than a bounded amount of memory.
//! It can still stay silent for ever, so callers set timeouts. Paths, names and output are the guest's
//! own words; only failures and warnings are made printable.

mod command;
mod files;
mod wire;

use std::io;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

pub use command::{Event, Finished, Input, Output};
pub use files::{Download, Files, Upload};

use crate::protocol::{
    Access, Environment, Failure, FailureKind, Identity, MAX_PROCESSES, Processes, Ready, Request, Start,
    frame,
};
use wire::{Reader, Writer, printable};

/// A request that took longer than this may have carried a stale time, as when it waited for a boot.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Failed(#[from] Failure),
    #[error("talking to the guest's agent")]
    Io(#[source] io::Error),
    #[error("the guest's agent closed the connection")]
    Closed,
    #[error("the guest's agent broke the protocol")]
    Protocol(#[from] frame::Error),
    #[error("the request is {length} bytes, above the limit of {limit}")]
    TooLarge { length: usize, limit: usize },
}

impl Error {
    /// The reason that the agent gave, if it gave one.
    pub fn kind(&self) -> Option<FailureKind> {
        match self {
            Self::Failed(failure) => Some(failure.kind),
            _ => None,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

/// A connection to the agent, good for one operation.
#[derive(Debug)]
pub struct Agent(UnixStream);

impl Agent {
    pub fn new(stream: UnixStream) -> Self {
        Self(stream)
    }

    pub async fn ping(self) -> Result<(), Error> {
        self.call(Request::Ping).await
    }

    /// Does ahead of time what a start would otherwise do first. For a machine with no disk yet.
    pub async fn warm(self) -> Result<(), Error> {
        self.call(Request::Warm).await
    }

    /// Mounts and grows the disk, and runs the shell once as `user`. Until [`start`](Self::start), the file
    /// system has nothing in its journal and nothing to write, so disk and memory can be saved as a pair.
    pub async fn prepare(self, disk_bytes: u64, user: Option<String>) -> Result<(), Error> {
        self.call(Request::Prepare { disk_bytes, user }).await
    }

    /// Makes the machine a sandbox in which commands work. Safe to repeat.
    pub async fn start(self, start: Start) -> Result<Ready, Error> {
        let mut ready: Ready = self.call_with_clock(start.identity.now, Request::Start(start)).await?;
        ready.phases.truncate(16);
        ready.phases.iter_mut().for_each(|(_, time)| *time = Duration::from_secs(3600).min(*time));
        ready.warnings = printable_warnings(&ready.warnings);
        ready.unwritten = ready.unwritten.as_deref().map(printable);
        Ok(ready)
    }

    /// Repairs the clock, entropy, address, identity and environment of a guest restored with its processes
    /// alive. Returns warnings.
    pub async fn refresh(self, identity: Identity, environment: Environment) -> Result<Vec<String>, Error> {
        let refreshed =
            self.call_with_clock::<Vec<String>>(identity.now, Request::Refresh(identity, environment));
        Ok(printable_warnings(&refreshed.await?))
    }

    /// Replaces the environment of later commands, and the secret files. Returns warnings.
    pub async fn set_environment(self, environment: Environment) -> Result<Vec<String>, Error> {
        Ok(printable_warnings(&self.call::<Vec<String>>(Request::SetEnvironment(environment)).await?))
    }

    /// Returns when the init has finished starting, or at once if there is none.
    pub async fn wait_services(self) -> Result<(), Error> {
        self.call(Request::WaitServices).await
    }

    /// The sandbox's public SSH host key, as `ssh-ed25519 BASE64`.
    pub async fn ssh_host_key(self) -> Result<String, Error> {
        Ok(printable(&self.call::<String>(Request::SshHostKey).await?))
    }

    /// Returns when all that was written has reached the disk.
    pub async fn sync(self) -> Result<(), Error> {
        self.call(Request::Sync).await
    }

    /// Flushes the file system and holds all writes for as long as the result lives.
    pub async fn freeze(self) -> Result<Frozen, Error> {
        self.until_thawed(Request::Freeze).await
    }

    /// Keeps commands and services still until the result is thawed, or until a refresh.
    pub async fn hold(self) -> Result<Frozen, Error> {
        self.until_thawed(Request::Hold).await
    }

    async fn until_thawed(self, request: Request) -> Result<Frozen, Error> {
        let (mut reader, writer) = wire::open(self.0, &request).await?;
        reader.message::<()>().await?;
        Ok(Frozen { reader, writer })
    }

    /// Ends commands and services, killing what outlasts `grace`, and syncs. The agent goes on answering.
    pub async fn shutdown(self, grace: Duration) -> Result<(), Error> {
        self.call(Request::Shutdown { grace }).await
    }

    pub async fn processes(self) -> Result<Processes, Error> {
        let mut processes: Processes = self.call_for_list(Request::Processes).await?;
        processes.processes.truncate(MAX_PROCESSES);
        Ok(processes)
    }

    /// Joins the stream to a TCP port in the guest: at its own address unless `loopback_only`, and failing
    /// that at `127.0.0.1` or `::1`.
    pub async fn connect(self, port: u16, loopback_only: bool) -> Result<UnixStream, Error> {
        let (mut reader, writer) = wire::open(self.0, &Request::Connect { port, loopback_only }).await?;
        reader.reads_ahead = false;
        reader.message::<()>().await?;
        Ok(reader.into_stream(writer))
    }

    pub fn files(self, access: Access) -> Files {
        Files { agent: self, access }
    }

    async fn call<T: DeserializeOwned>(self, request: Request) -> Result<T, Error> {
        wire::open(self.0, &request).await?.0.message().await
    }

    async fn call_for_list<T: DeserializeOwned>(self, request: Request) -> Result<T, Error> {
        let (mut reader, _) = wire::open(self.0, &request).await?;
        reader.message_limit = frame::MAX_MESSAGE;
        reader.message().await
    }

    async fn call_with_clock<T: DeserializeOwned>(
        self,
        sent: SystemTime,
        request: Request,
    ) -> Result<T, Error> {
        let (mut reader, mut writer) = wire::open(self.0, &request).await?;
        let reply = reader.message().await?;
        if sent.elapsed().is_ok_and(|elapsed| elapsed > CLOCK_TOLERANCE) {
            writer.message(&SystemTime::now()).await?;
            reader.message::<()>().await?;
        }
        Ok(reply)
    }
}

fn printable_warnings(warnings: &[String]) -> Vec<String> {
    warnings.iter().take(16).map(|warning| printable(warning)).collect()
}

/// A frozen file system. It thaws when this is dropped, or when this process dies.
#[derive(Debug)]
pub struct Frozen {
    reader: Reader,
    writer: Writer,
}

impl Frozen {
    /// Returns when writes work again, unless another freeze is held.
    pub async fn thaw(mut self) -> Result<(), Error> {
        self.writer.end().await?;
        self.reader.message().await
    }
}
