//! Messages about the machine as a whole: starting it, its identity, environment and processes.

use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Everything that turns a booted or restored machine into one particular sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub identity: Identity,
    /// The size of the attached disk. The agent waits until the device shows it.
    pub disk_bytes: u64,
    pub environment: Environment,
    /// Written to the disk before ready, once for each sandbox id.
    pub files: Vec<File>,
}

/// What two copies of one machine must not share, and what goes stale while a machine is saved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// The sandbox's id. A disk that last ran under another loses its SSH host keys.
    pub sandbox: String,
    pub hostname: String,
    /// Must be the same at each start of one sandbox, and differ between sandboxes.
    pub machine_id: [u8; 16],
    /// Fresh random bytes for the kernel's generator.
    pub entropy: [u8; 32],
    pub now: SystemTime,
    pub network: Option<Network>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    pub address: Ipv4Addr,
    pub prefix: u8,
    pub gateway: Ipv4Addr,
    pub dns: Ipv4Addr,
}

/// What commands get unless they ask otherwise. None of its values reach the disk.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    /// `NAME`, `UID`, or either with `:GROUP`. The default is root.
    pub user: Option<String>,
    /// The default is the user's home, or `/` if there is none.
    pub cwd: Option<String>,
    /// Of two variables with one name, the later wins.
    pub variables: Vec<(String, String)>,
    /// Kept in memory; the disk gets a symbolic link at each path that is not in `/run`.
    pub secret_files: Vec<File>,
}

impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Environment")
            .field("user", &self.user)
            .field("cwd", &self.cwd)
            .finish_non_exhaustive()
    }
}

/// A small file that belongs to the default user. A relative path starts at that user's home.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    pub path: String,
    #[serde(with = "serde_bytes")]
    pub contents: Vec<u8>,
    pub mode: u32,
}

impl std::fmt::Debug for File {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("File").field("path", &self.path).finish_non_exhaustive()
    }
}

/// The answer to [`Start`]: commands work.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ready {
    /// Whether the image has an init, which is now starting its services.
    pub has_init: bool,
    pub phases: Vec<(Phase, Duration)>,
    /// Files that could not be written, and why. They do not fail a start: a full disk must not lock its
    /// owner out.
    pub warnings: Vec<String>,
    /// The same for the first of [`Start::files`] that could not.
    pub unwritten: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// Entropy, clock, host name and address.
    Kernel,
    /// Waiting for the disk to appear.
    Disk,
    Mount,
    Grow,
    Identity,
    Environment,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Disk => "disk",
            Self::Mount => "mount",
            Self::Grow => "grow",
            Self::Identity => "identity",
            Self::Environment => "environment",
        }
    }
}

/// One process of the guest. Kernel threads are left out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub user: String,
    pub command: String,
    pub resident_bytes: u64,
    pub cpu_time: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Processes {
    pub total: u32,
    /// The largest in memory first, at most [`MAX_PROCESSES`](super::MAX_PROCESSES).
    #[serde(deserialize_with = "super::bounded")]
    pub processes: Vec<Process>,
}
