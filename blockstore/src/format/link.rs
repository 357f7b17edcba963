//! The messages between a [`Disk`](crate::Disk) and its store.
//!
//! Overlays are called layers here, and are numbered upward from 1. The newest takes the writes.

use serde::{Deserialize, Serialize};

use super::block_set::BlockSet;
use super::node::NodeRef;
use crate::PackId;

/// A Disk outlives an upgrade of the daemon, so any change to these messages needs a new version.
pub(crate) const LINK_VERSION: u32 = 1;
/// The most misses that a Disk has open at once.
pub(crate) const MAX_MISSES: usize = 64;
/// The most blocks that a miss asks for. With their nodes, their packs fit on one message.
pub(crate) const MISS_BLOCKS: u64 = 128;
/// The most blocks in the record of a start's reads: 48 MiB.
pub(crate) const RECORDED_BLOCKS: u64 = 12288;
/// A Disk says how much it has read of its base each time that comes to this: 16 MiB.
pub(crate) const SERVED_BLOCKS: u64 = 4096;

/// Why a disk's writes are waiting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stall {
    /// The host's disk is full. Writes go on once there is room.
    NoSpace,
    /// The bound on unsaved writes is reached. Writes go on after the next save.
    Unsaved,
}

/// The first message, with a descriptor for each layer and then for each grant.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Open {
    pub(crate) version: u32,
    /// The postcard of an [`Opening`], apart so that any release can read the version.
    pub(crate) body: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Opening {
    pub(crate) volume: String,
    pub(crate) size: u64,
    pub(crate) top: Option<NodeRef>,
    /// Oldest first. The last is new and empty.
    pub(crate) layers: Vec<u64>,
    pub(crate) grants: Vec<Grant>,
    pub(crate) max_unsaved_bytes: u64,
    pub(crate) record_reads: bool,
}

/// A read-only cache file, and the blocks that may be read from it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) pack: PackId,
    /// `None` if the whole pack is there.
    pub(crate) present: Option<BlockSet>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToDisk {
    /// The answer to a miss, with a descriptor for each grant. `None` if it could not be filled.
    Filled { miss: u32, grants: Option<Vec<Grant>> },
    /// Close this pack's cache file.
    Evict(PackId),
    /// Write to the layer that comes with this from now on, and seal the older ones.
    Switch { layer: u64 },
    /// The names of the layers up to this one are on stable storage, or could not be put there.
    Named { layer: u64, errno: Option<i32> },
    /// The layers up to `through` are part of this tree.
    Rebase { top: Option<NodeRef>, through: u64, grants: Vec<Grant> },
    /// There may be room now: for the journal, and perhaps for writes too.
    Retry { writes: bool },
    /// Stop recording reads, and send them.
    Report,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToStore {
    /// Cache these blocks of the base and the nodes that lead to them, or only the nodes.
    Miss {
        miss: u32,
        block: u64,
        count: u64,
        data: bool,
    },
    /// This pack's cache file could not be read, or does not match its checksums.
    Damaged(PackId),
    Switched {
        layer: u64,
    },
    /// The layers before this one are synced and their journals complete, unless this went wrong.
    Sealed {
        layer: u64,
        errno: Option<i32>,
    },
    Usage(Usage),
    /// First block and count of the first reads, in order.
    Reads(Vec<(u64, u32)>),
    /// This many more blocks were read from cache files.
    Served(u64),
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Usage {
    /// The newest layer that holds a change, or 0.
    pub(crate) changed: u64,
    pub(crate) unsaved_bytes: u64,
    pub(crate) wants_save: bool,
    pub(crate) stall: Option<Stall>,
}
