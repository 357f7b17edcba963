//! Where an inode's blocks are, from its extent tree or from the older map of single blocks.

use std::ops::Range;

use crate::error::limit;
use crate::fields::{join, le16, le32};
use crate::{FileSystem, Inode, Result};

const MAGIC: u16 = 0xF30A;
const MAX_DEPTH: u16 = 5;
/// A length above this marks an extent that is allocated but reads as zeros.
const MAX_WRITTEN: u16 = 1 << 15;
const MAX_EXTENTS: usize = 1 << 21;
const DIRECT_BLOCKS: usize = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Extent {
    /// Its first block in the file, and on the disk.
    pub(crate) logical: u64,
    pub(crate) physical: u64,
    pub(crate) count: u64,
    pub(crate) written: bool,
}

impl Extent {
    pub(crate) fn on_disk(&self) -> Range<u64> {
        self.physical..self.physical + self.count
    }
}

/// In the file's order, without overlap, and all within the file system.
#[derive(Default)]
pub(crate) struct Extents(pub(crate) Vec<Extent>);

impl Extents {
    /// Where a block of the file is, unless it reads as zeros, and for how many blocks that goes on.
    pub(crate) fn find(&self, block: u64) -> (Option<u64>, u64) {
        match self.0.get(self.0.partition_point(|extent| extent.logical + extent.count <= block)) {
            None => (None, u64::MAX),
            Some(next) if next.logical > block => (None, next.logical - block),
            Some(extent) => {
                let skipped = block - extent.logical;
                (extent.written.then_some(extent.physical + skipped), extent.count - skipped)
            }
        }
    }
}

struct Gathering<'a> {
    files: &'a FileSystem,
    inode: &'a Inode,
    found: Vec<Extent>,
}

impl FileSystem {
    pub(crate) fn extents(&self, inode: &Inode) -> Result<Extents> {
        inode.ensure_readable()?;
        let mut gathering = Gathering { files: self, inode, found: Vec::new() };
        if inode.has_extents() {
            gathering.tree(&inode.map, le16(&inode.map, 6))?;
        } else {
            let (direct, indirect) = inode.map.split_at(4 * DIRECT_BLOCKS);
            let mut next = gathering.map(direct, 0, 0)?;
            for (pointer, depth) in indirect.chunks(4).zip(1..) {
                next = gathering.map(pointer, depth, next)?;
            }
        }
        Ok(Extents(gathering.found))
    }
}

impl Gathering<'_> {
    /// Each level must be one lower than its parent, so a tree cannot lead back to itself.
    fn tree(&mut self, node: &[u8], depth: u16) -> Result<()> {
        let entries = node[12..].get(..12 * usize::from(le16(node, 2)));
        let is_node = le16(node, 0) == MAGIC && le16(node, 6) == depth && depth <= MAX_DEPTH;
        let entries =
            entries.filter(|_| is_node).ok_or(self.inode.part().damaged("has a broken extent tree"))?;
        for entry in entries.chunks(12) {
            if depth > 0 {
                self.tree(&self.files.device.block(join(le16(entry, 8), le32(entry, 4)))?, depth - 1)?;
                continue;
            }
            let (length, physical) = (le16(entry, 4), join(le16(entry, 6), le32(entry, 8)));
            let written = length <= MAX_WRITTEN;
            let count = if written { length } else { length - MAX_WRITTEN }.into();
            self.push(Extent { logical: le32(entry, 0).into(), physical, count, written })?;
        }
        Ok(())
    }

    /// Takes pointers that cover the file from block `logical` on, and gives the block after them.
    fn map(&mut self, pointers: &[u8], depth: u32, mut logical: u64) -> Result<u64> {
        let reach = (self.files.device.block_size / 4).pow(depth);
        self.files.device.spend(pointers.len() as u64 / 16)?;
        for pointer in pointers.chunks(4) {
            match (u64::from(le32(pointer, 0)), depth) {
                (0, _) => {}
                (physical, 0) => self.push(Extent { logical, physical, count: 1, written: true })?,
                (block, _) => drop(self.map(&self.files.device.block(block)?, depth - 1, logical)?),
            }
            logical += reach;
        }
        Ok(logical)
    }

    fn push(&mut self, extent: Extent) -> Result<()> {
        self.files.device.spend(1)?;
        let part = self.inode.part();
        let inside = extent.count > 0 && extent.on_disk().end <= self.files.superblock.blocks;
        part.ensure(inside, "has blocks outside the file system")?;
        if let Some(last) = self.found.last_mut() {
            let end = last.logical + last.count;
            part.ensure(end <= extent.logical, "has extents out of order")?;
            if (end, last.on_disk().end, last.written) == (extent.logical, extent.physical, extent.written) {
                last.count += extent.count;
                return Ok(());
            }
        }
        self.found.push(extent);
        limit(self.found.len() <= MAX_EXTENTS, "a file is in more than two million pieces")
    }
}
