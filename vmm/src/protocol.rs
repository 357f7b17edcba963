//! The messages between a client, the warm parent and a machine's process.
//!
//! The warm parent, and a machine that accepts a connection, first send [`VERSION`] as a bare `u32`.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

pub(crate) const VERSION: u32 = 1;

pub const MAX_VCPUS: u8 = 16;
pub const MIN_MEMORY_MIB: u32 = 128;
pub const MAX_MEMORY_MIB: u32 = 32 << 10;

/// The size of a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u8,
    pub memory_mib: u32,
}

impl Shape {
    /// Refuses a size outside the limits.
    pub fn check(self) -> Result<()> {
        let fits = (1..=MAX_VCPUS).contains(&self.vcpus)
            && (MIN_MEMORY_MIB..=MAX_MEMORY_MIB).contains(&self.memory_mib);
        if fits { Ok(()) } else { Err(Error::Shape(self)) }
    }

    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }
}

/// How a guest ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    PowerOff,
    Reboot,
    Crashed(String),
    /// The process went away while the guest still ran.
    Killed,
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PowerOff => f.write_str("the guest powered off"),
            Self::Reboot => f.write_str("the guest asked to restart"),
            Self::Crashed(reason) => write!(f, "the guest crashed: {reason}"),
            Self::Killed => f.write_str("the machine's process was killed"),
        }
    }
}

/// The memory that a machine has used since it was restored, as byte ranges of its memory file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkingSet {
    pub read: Vec<Range<u64>>,
    pub written: Vec<Range<u64>>,
}

/// One of the ways in which a machine's process is confined.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JailLayer {
    pub name: String,
    pub in_force: bool,
    /// What it does, or why it is not in force.
    pub detail: String,
}

/// To the warm parent. It comes with `/dev/kvm` the first time, unanswered, and from then on with a
/// connection, a bound socket and the console's file, answered by a [`Launched`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Fork;

/// The new process's id. It comes with a pidfd.
pub(crate) type Launched = Result<u32>;

/// To a machine. Each but `Connect` gets one [`Event::Done`], in order.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// With the kernel and the initramfs.
    Boot(Shape),
    /// With the state and memory files.
    Restore,
    /// With the link.
    AttachDisk,
    DetachDisk,
    /// With the link.
    AttachNet,
    Pause,
    Resume,
    /// With the state and memory files.
    Save(Pages),
    /// With one end of the stream.
    Connect {
        port: u32,
    },
    RecordWorkingSet,
    WorkingSet,
    Prefault(WorkingSet),
    Jail,
    /// With the state, an earlier memory file, and the file that has these ranges as they now are.
    RestoreOver(Vec<Range<u64>>),
}

/// Which pages a save writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Pages {
    All,
    Changed,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Done(Result<Reply>),
    Exited(Exit),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Nothing,
    Changed(Vec<Range<u64>>),
    WorkingSet(WorkingSet),
    Jail(Vec<JailLayer>),
}
