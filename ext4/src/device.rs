//! The disk as blocks, with the journal's copies laid over it, and the meter that ends an operation which a
//! hostile disk would make endless.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use crate::error::{Part, limit};
use crate::journal::Logged;
use crate::{Error, Result, superblock};

/// Metadata is read in pieces of this size, since an inode's neighbours are mostly wanted next.
const PIECE: u64 = 32 << 10;
const CACHED_PIECES: usize = 1024;
/// What one operation may do. A name or an extent is one step, an inode four and a block of metadata sixteen, so
/// this is some ten million files.
const STEPS: u64 = 1 << 27;
const BLOCK_STEPS: u64 = 16;

/// A disk's bytes.
pub trait Source {
    fn size(&self) -> io::Result<u64>;

    /// Exactly `len` bytes.
    fn read(&self, offset: u64, len: usize) -> io::Result<Vec<u8>>;

    /// Asked often. Once it is true, the operation under way ends with [`Error::Cancelled`].
    fn is_cancelled(&self) -> bool {
        false
    }
}

impl Source for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_exact_at(&mut bytes, offset).map(|()| bytes)
    }
}

pub(crate) struct Device {
    source: Box<dyn Source>,
    pub(crate) block_size: u64,
    pub(crate) blocks: u64,
    replayed: BTreeMap<u64, Logged>,
    cache: RefCell<HashMap<u64, Rc<Vec<u8>>>>,
    steps: Cell<u64>,
}

impl Device {
    pub(crate) fn new(source: Box<dyn Source>) -> Result<Self> {
        let size = source.size().map_err(Error::Read)?;
        if size < PIECE {
            return Err(Error::NotExt4);
        }
        let head = source.read(superblock::OFFSET, superblock::LENGTH).map_err(Error::Read)?;
        let block_size = superblock::block_size(&head)?;
        let (replayed, cache, steps) = Default::default();
        Ok(Self { source, block_size, blocks: size / block_size, replayed, cache, steps })
    }

    pub(crate) fn replay(&mut self, copies: BTreeMap<u64, Logged>) {
        self.replayed = copies;
        self.cache.get_mut().clear();
    }

    pub(crate) fn is_replayed(&self, blocks: Range<u64>) -> bool {
        self.replayed.range(blocks).next().is_some()
    }

    /// Starts the meter again, for another operation.
    pub(crate) fn begin(&self) {
        self.steps.set(0);
    }

    pub(crate) fn spend(&self, steps: u64) -> Result<()> {
        self.steps.set(self.steps.get() + steps);
        limit(self.steps.get() <= STEPS, "reading it takes more work than ten million files would")
    }

    /// Whole blocks, past the cache.
    pub(crate) fn read(&self, blocks: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = self.read_in_place(blocks.clone())?;
        for (block, logged) in self.replayed.range(blocks.clone()) {
            let copy = logged.restore(self.read_in_place(logged.at..logged.at + 1)?)?;
            bytes[((block - blocks.start) * self.block_size) as usize..][..copy.len()].copy_from_slice(&copy);
        }
        Ok(bytes)
    }

    fn read_in_place(&self, blocks: Range<u64>) -> Result<Vec<u8>> {
        Part::Block(blocks.start).ensure(blocks.end <= self.blocks, "is past the end of the disk")?;
        if self.source.is_cancelled() {
            return Err(Error::Cancelled);
        }
        let len = (blocks.end - blocks.start) * self.block_size;
        self.source.read(blocks.start * self.block_size, len as usize).map_err(Error::Read)
    }

    /// One block of metadata.
    pub(crate) fn block(&self, block: u64) -> Result<Vec<u8>> {
        self.spend(BLOCK_STEPS)?;
        self.record(block, 0, self.block_size)
    }

    /// A structure of `len` bytes in a table that starts at block `table`. `len` divides the block size.
    pub(crate) fn record(&self, table: u64, index: u64, len: u64) -> Result<Vec<u8>> {
        let block = table.saturating_add(index * len / self.block_size);
        Part::Block(block).ensure(block < self.blocks, "is past the end of the disk")?;
        if self.source.is_cancelled() {
            return Err(Error::Cancelled);
        }
        let offset = table * self.block_size + index * len;
        Ok(self.piece(offset / PIECE)?[(offset % PIECE) as usize..][..len as usize].to_vec())
    }

    fn piece(&self, number: u64) -> Result<Rc<Vec<u8>>> {
        if let Some(piece) = self.cache.borrow().get(&number) {
            return Ok(piece.clone());
        }
        self.spend(BLOCK_STEPS)?;
        let blocks = PIECE / self.block_size;
        let piece = Rc::new(self.read(number * blocks..self.blocks.min((number + 1) * blocks))?);
        let mut cache = self.cache.borrow_mut();
        if cache.len() >= CACHED_PIECES {
            cache.clear();
        }
        cache.insert(number, piece.clone());
        Ok(piece)
    }
}
