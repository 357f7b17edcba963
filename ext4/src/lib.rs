//! Reads an ext4 file system from a disk's bytes, with no kernel and no mount.
//!
//! The disk is never written: a journal that is still to replay is replayed in memory. Nothing on it is trusted.
//! Whatever it holds, an operation ends, in bounded memory, with a result or with an error that names the cause.
//! Checksums are verified only in the journal, where they tell a whole transaction from a torn one.
//!
//! Every call blocks.
//!
//! ```no_run
//! let files = slipway_ext4::FileSystem::open(std::fs::File::open("disk.ext4")?)?;
//! let hosts = files.lookup(b"/etc/hosts")?;
//! std::io::copy(&mut files.contents(&hosts)?, &mut std::io::stdout())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod archive;
mod contents;
mod device;
mod diff;
mod error;
mod extents;
mod fields;
mod folder;
mod groups;
mod in_use;
mod inode;
mod journal;
mod superblock;
mod walk;

use std::ops::Range;

pub use contents::Contents;
pub use device::Source;
pub use diff::{Change, Difference};
pub use error::{Error, Result};
pub use inode::{Inode, Kind};
pub use walk::{Entry, Walk};

use crate::device::Device;
use crate::superblock::Superblock;

/// A file system as the kernel would show it after mounting it.
pub struct FileSystem {
    device: Device,
    superblock: Superblock,
    /// The journal's blocks that a mount would not read.
    stale_log: Vec<Range<u64>>,
}

impl FileSystem {
    pub fn open(source: impl Source + 'static) -> Result<Self> {
        let device = Device::new(Box::new(source))?;
        let superblock = Superblock::read(&device)?;
        let mut files = Self { device, superblock, stale_log: Vec::new() };
        if let Some(journal) = journal::read(&files)? {
            files.stale_log = journal.stale;
            files.device.replay(journal.copies);
            // A file system that was growing has its new size in the journal.
            files.superblock = Superblock::read(&files.device)?;
        }
        Ok(files)
    }
}
