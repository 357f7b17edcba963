//! What the host and the agent say to each other.
//!
//! Each operation has a stream of its own. The host writes [`PREAMBLE`] and one [`Request`]; the agent
//! answers in [`frame`]s, and may put a [`Failure`] in place of any of them. No state belongs to a
//! connection beyond its operation, so either side can go away at any moment.

mod command;
mod files;
pub mod frame;
mod machine;

use std::marker::PhantomData;
use std::time::Duration;

use serde::de::{Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

pub use command::*;
pub use files::*;
pub use machine::*;

/// Messages do not describe themselves, so any change to one of them raises this.
pub const VERSION: u8 = 1;
pub const PREAMBLE: [u8; 4] = [b'S', b'W', b'A', VERSION];

/// The vsock port on which the agent listens.
pub const PORT: u32 = 1024;
/// The host's port to which the agent connects once, to say that it listens.
pub const DOORBELL_PORT: u32 = 1;

pub const MAX_ENTRIES: usize = 10_000;
pub const MAX_MATCHES: usize = 1_000;
pub const MAX_PROCESSES: usize = 500;
/// How much of the end of each output of a detached command is kept.
pub const MAX_KEPT_OUTPUT: usize = 8 << 20;
/// How long a stopped command has between SIGTERM and SIGKILL.
pub const STOP_GRACE: Duration = Duration::from_secs(5);

/// The methods of the client's `Agent` describe each of these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    Ping,
    Warm,
    Prepare {
        disk_bytes: u64,
        user: Option<String>,
    },
    Start(Start),
    Refresh(Identity, Environment),
    SetEnvironment(Environment),
    WaitServices,
    SshHostKey,
    Sync,
    /// Keeps commands and services still while memory is saved.
    Hold,
    Freeze,
    Shutdown {
        grace: Duration,
    },
    Processes,
    Connect {
        port: u16,
        loopback_only: bool,
    },
    Exec(Command),
    Run(Command),
    Spawn(Command),
    Status {
        id: u64,
    },
    Attach {
        id: u64,
        from: Offsets,
        follow: bool,
    },
    Signal {
        id: u64,
        signal: i32,
    },
    Stop {
        id: u64,
    },
    Files(Access, FileRequest),
}

/// Why the agent could not do what was asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// The two sides speak different versions. Stays first, so that every version can read it.
    Version,
    ProgramNotFound,
    CannotRun,
    BadCwd,
    UnknownUser,
    /// No command has that id, or it is no longer remembered.
    UnknownCommand,
    NotFound,
    PermissionDenied,
    AlreadyExists,
    OutsideConfinement,
    Invalid,
    ConnectionRefused,
    /// The guest is out of memory, processes, descriptors or disk space.
    Exhausted,
    Other,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

/// Reads a list of at most [`MAX_ENTRIES`]: an empty item is one byte on the wire but dozens in memory.
fn bounded<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    struct Bounded<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Bounded<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            write!(f, "at most {MAX_ENTRIES} items")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Vec<T>, A::Error> {
            let mut items = Vec::new();
            while let Some(item) = sequence.next_element()? {
                if items.len() == MAX_ENTRIES {
                    return Err(A::Error::invalid_length(MAX_ENTRIES + 1, &self));
                }
                items.push(item);
            }
            Ok(items)
        }
    }

    deserializer.deserialize_seq(Bounded(PhantomData))
}
