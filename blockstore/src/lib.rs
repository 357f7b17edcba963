//! A content-addressed, copy-on-write block store on a folder or an S3 bucket.
//!
//! A [`Root`] names a whole disk at one instant. Copying one is a fork. The library has two halves, joined by
//! a socket called the link:
//!
//! - A [`Disk`] is the data path. It runs on one thread, perhaps in a jailed process, works only from the
//!   descriptors that it is sent, and writes to a local overlay through io_uring.
//! - The [`Store`] runs on tokio. It fills the Disk's cache misses, turns overlays into new roots, and owns
//!   the bucket, the keys and the cache. It trusts nothing that a Disk sends or writes.
//!
//! ```no_run
#![doc = include_str!("../examples/fork.rs")]
//! ```

mod cache_file;
mod disk;
mod error;
mod extent_map;
mod files;
mod format;
pub mod nbd;
mod store;

pub use disk::{Disk, IoError, LinkError, Op};
pub use error::{BoxError, Error, ErrorKind, Result};
pub use extent_map::Extent;
pub use files::{Event, Witness};
pub use format::ids::{Domain, PackId};
pub use format::link::Stall;
pub use format::root::{MAX_DISK_SIZE, Root};
pub use store::*;

/// The unit of deduplication. Requests aligned to it take the fast path.
pub const BLOCK_SIZE: u64 = 4096;
const BLOCK: usize = BLOCK_SIZE as usize;
