//! The data path: reads and writes on one thread, from descriptors that the store sends.
//!
//! A read takes each block from the newest overlay that has it, or else from the base tree through the cache
//! files. A write goes to the newest overlay. Nothing here opens a file or waits for the store, except that a
//! read of something uncached is parked until the store answers.

mod base;
mod blocking;
mod buffers;
mod flush;
mod layer;
mod link;
mod read;
mod ring;
mod verify;
mod write;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use slab::Slab;

use self::base::Base;
use self::buffers::Buffers;
use self::flush::{Flushes, Waiter};
use self::layer::Layer;
use self::link::Link;
use self::read::Misses;
use self::ring::{Completion, Ring};
use self::verify::Verifier;
use self::write::{CopyUp, Placed, Writes};
use crate::files::Files;
use crate::format::ids::Blocks;
use crate::format::link::Usage;
use crate::{BLOCK_SIZE, Witness};

const MAX_TRANSFER: u64 = 1 << 30;

/// A request. Any alignment works, and whole blocks are fastest.
#[derive(Debug, Clone, Copy)]
pub enum Op<'a> {
    /// At most 1 GiB. The list of buffers is copied.
    Read {
        offset: u64,
        buffers: &'a [libc::iovec],
    },
    /// At most 1 GiB. The list of buffers is copied.
    Write {
        offset: u64,
        buffers: &'a [libc::iovec],
    },
    /// Puts every write that has completed on stable storage.
    Flush,
    /// The whole blocks inside the range become zeros.
    Discard {
        offset: u64,
        len: u64,
    },
    WriteZeroes {
        offset: u64,
        len: u64,
    },
    /// Fetches what [`Disk::extents`] needs to be exact about the range.
    LoadMap {
        offset: u64,
        len: u64,
    },
}

/// Why a request failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum IoError {
    #[error("the request is too large, or reaches past the end of the disk")]
    OutOfRange,
    #[error("the host's disk is full")]
    NoSpace,
    #[error("the data could not be fetched or verified")]
    Unavailable,
    #[error("the host's disk failed: {}", io::Error::from_raw_os_error(*.0))]
    Failed(i32),
}

impl IoError {
    fn from_errno(errno: i32) -> Self {
        if matches!(errno, libc::ENOSPC | libc::EDQUOT) { Self::NoSpace } else { Self::Failed(errno) }
    }
}

/// Why a Disk could not be made or linked.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("setting up io_uring, which needs Linux 5.18 and must not be disabled")]
    Ring(#[source] io::Error),
    #[error("reading the store's first message")]
    Channel(#[from] slipway_ipc::Error),
    #[error("the store speaks version {theirs} of the disk protocol, and this disk version {ours}")]
    Version { theirs: u32, ours: u32 },
    #[error("the store's first message is malformed")]
    Malformed,
    #[error("the link is for disk {theirs}, and this is disk {ours}")]
    OtherDisk { theirs: String, ours: String },
    #[error("recovering unsaved writes")]
    Recovery(#[source] crate::Error),
}

/// A request in progress. It ends when the last of its pieces does.
struct Request {
    pieces: u32,
    result: Result<(), IoError>,
    origin: Origin,
}

enum Origin {
    Caller(u64),
    CopyUp(Box<CopyUp>),
}

/// Part of a request: the memory for the disk's bytes from `offset`. It counts once in `Request::pieces`.
struct Piece {
    request: usize,
    offset: u64,
    buffers: Buffers,
}

/// What an operation on the ring is for.
enum Job {
    /// A piece that lies in these blocks of a pack, or else in an overlay.
    Read {
        piece: Piece,
        cached: Option<Blocks>,
    },
    Write(Vec<Placed>),
    CopyUp {
        copy: Box<CopyUp>,
        slot: u64,
    },
    Sync {
        began: u64,
    },
    Journal {
        bytes: Vec<u8>,
    },
}

/// An open disk. Its owner polls [`AsFd::as_fd`], and calls [`Disk::drive`] when that is readable and after
/// each batch of submits. It must do so while idle too, because a save needs the Disk's answer.
pub struct Disk {
    // First, so that it has waited for the kernel before any memory that an operation uses is freed.
    ring: Ring<Job>,
    link: Option<Link>,
    volume: String,
    size: u64,
    base: Base,
    verifier: Verifier,
    /// Oldest first. The last takes the writes.
    layers: Vec<Layer>,
    /// Layers to switch to once no write is in flight.
    next_layers: VecDeque<Layer>,
    requests: Slab<Request>,
    in_flight: usize,
    finished: Vec<(u64, Result<(), IoError>)>,
    misses: Misses,
    writes: Writes,
    flushes: Flushes,
    reported: Usage,
    files: Files,
}

impl Disk {
    /// A disk of no size, waiting for [`Disk::relink`]. Only this call sets up or registers a ring.
    pub fn new() -> Result<Self, LinkError> {
        Ok(Self {
            ring: Ring::new().map_err(LinkError::Ring)?,
            link: None,
            volume: String::new(),
            size: 0,
            base: Base::default(),
            verifier: Verifier::default(),
            layers: Vec::new(),
            next_layers: VecDeque::new(),
            requests: Slab::new(),
            in_flight: 0,
            finished: Vec::new(),
            misses: Misses::default(),
            writes: Writes::default(),
            flushes: Flushes::default(),
            reported: Usage::default(),
            files: Files::default(),
        })
    }

    /// Opens the disk at the other end of `link`, from [`Store::attach`](crate::Store::attach).
    pub fn attach(link: OwnedFd) -> Result<Self, LinkError> {
        let mut disk = Self::new()?;
        disk.relink(link)?;
        Ok(disk)
    }

    /// Reports this disk's writes and syncs from now on.
    pub fn set_witness(&mut self, witness: Arc<dyn Witness>) {
        self.files = Files(Some(witness));
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// How long an overlay file can get. It never rises once the Disk is linked, so a jail can hold it to this.
    pub fn largest_file(&self) -> u64 {
        // The write that crosses the bound is still made.
        crate::format::journal::slot_offset(0) + self.writes.bound() + MAX_TRANSFER + BLOCK_SIZE
    }

    /// Requests that were submitted and have not been reported.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Without a link, cached reads, writes and flushes go on, and misses wait for [`Disk::relink`].
    pub fn is_linked(&self) -> bool {
        self.link.is_some()
    }

    /// Queues a request. A later [`Disk::drive`] reports its result with `token`.
    ///
    /// # Safety
    /// The buffers must stay valid, and writable for a read, until then or until the Disk is dropped.
    #[expect(unsafe_code, reason = "the caller lends raw memory")]
    pub unsafe fn submit(&mut self, token: u64, op: Op<'_>) {
        self.in_flight += 1;
        let request = self.begin(Origin::Caller(token));
        let (offset, buffers, len) = match op {
            Op::Flush => return self.flush_for(Waiter::Request(request)),
            Op::Read { offset, buffers } | Op::Write { offset, buffers } => {
                // SAFETY: the caller's promise. Pieces end before their request is reported.
                let buffers = unsafe { Buffers::new(buffers) };
                let len = buffers.len();
                (offset, buffers, len)
            }
            Op::Discard { offset, len } | Op::WriteZeroes { offset, len } | Op::LoadMap { offset, len } => {
                (offset, Buffers::empty(), len)
            }
        };
        let end = offset.checked_add(len).filter(|&end| end <= self.size && buffers.len() <= MAX_TRANSFER);
        let Some(end) = end else { return self.end_piece(request, Err(IoError::OutOfRange)) };
        let blocks = offset / BLOCK_SIZE..end.div_ceil(BLOCK_SIZE);
        match op {
            _ if len == 0 => self.end_piece(request, Ok(())),
            Op::Read { .. } => {
                self.misses.record(blocks);
                self.read(Piece { request, offset, buffers });
            }
            Op::Write { .. } => self.write(Piece { request, offset, buffers }),
            Op::LoadMap { .. } => self.load_map(request, blocks),
            _ => self.zero_bytes(request, offset..end, matches!(op, Op::WriteZeroes { .. })),
        }
    }

    /// Starts what was submitted, serves the link, and reports what has finished. It waits for nothing but the
    /// page cache.
    pub fn drive(&mut self, done: impl FnMut(u64, Result<(), IoError>)) {
        self.turn(false);
        self.report(done);
    }

    /// Like [`Disk::drive`], but if no request has finished it first sleeps until something happens.
    /// With no link and no I/O under way nothing can, and it returns at once.
    pub fn wait(&mut self, done: impl FnMut(u64, Result<(), IoError>)) {
        self.turn(self.finished.is_empty());
        self.report(done);
    }

    /// Sleeps until every request has been reported. A miss can make that as long as an outage. With no link,
    /// requests that need the store fail.
    pub fn drain(&mut self, mut done: impl FnMut(u64, Result<(), IoError>)) {
        while self.in_flight > 0 {
            self.wait(&mut done);
            if self.in_flight > 0 && self.link.is_none() && self.ring.is_idle() {
                // Only a new link could end the rest, and none can come while this thread is here.
                self.abandon_waiting();
            }
        }
    }

    fn report(&mut self, mut done: impl FnMut(u64, Result<(), IoError>)) {
        self.in_flight -= self.finished.len();
        self.finished.drain(..).for_each(|(token, result)| done(token, result));
    }

    fn turn(&mut self, mut wait: bool) {
        loop {
            self.start_appends();
            self.ring.submit(std::mem::take(&mut wait));
            while let Some(completion) = self.ring.reap() {
                match completion {
                    Completion::Polled => self.serve_link(),
                    Completion::Done(operation, result) => match operation.job {
                        Job::Read { .. } => self.read_done(operation, result),
                        Job::Write(_) | Job::CopyUp { .. } => self.write_done(operation, result),
                        Job::Sync { .. } | Job::Journal { .. } => self.flush_step_done(operation, result),
                    },
                }
            }
            self.switch_layers();
            self.report_usage();
            self.start_appends();
            if !self.ring.has_backlog() {
                return;
            }
        }
    }

    fn abandon_waiting(&mut self) {
        self.abandon_misses();
        self.abandon_writes();
        self.abandon_flushes();
    }

    fn begin(&mut self, origin: Origin) -> usize {
        self.requests.insert(Request { pieces: 1, result: Ok(()), origin })
    }

    /// Cuts a new piece from the front of `piece`.
    fn cut(&mut self, piece: &mut Piece, len: u64) -> Piece {
        self.requests[piece.request].pieces += 1;
        let head = Piece { request: piece.request, offset: piece.offset, buffers: piece.buffers.take(len) };
        piece.offset += head.buffers.len();
        head
    }

    fn end_piece(&mut self, key: usize, result: Result<(), IoError>) {
        let request = &mut self.requests[key];
        request.pieces -= 1;
        request.result = request.result.and(result);
        if request.pieces == 0 {
            let Request { result, origin, .. } = self.requests.remove(key);
            match origin {
                Origin::Caller(token) => self.finished.push((token, result)),
                Origin::CopyUp(copy) => self.copy_up_read(copy, result),
            }
        }
    }
}

impl AsFd for Disk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

impl std::fmt::Debug for Disk {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Disk").field("volume", &self.volume).field("size", &self.size).finish_non_exhaustive()
    }
}
