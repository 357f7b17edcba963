//! Block groups: where each one's descriptor is, and what it says.

use std::ops::Range;

use crate::fields::{join, le16, le32};
use crate::superblock::Backups;
use crate::{FileSystem, Result};

const BLOCK_UNINIT: u16 = 0x2;

pub(crate) struct Group {
    pub(crate) block_bitmap: u64,
    pub(crate) inode_bitmap: u64,
    pub(crate) inode_table: u64,
    /// Its block bitmap was never written, since the group holds no file's data.
    pub(crate) untouched: bool,
}

impl FileSystem {
    pub(crate) fn group(&self, number: u64) -> Result<Group> {
        let (superblock, per_block) = (&self.superblock, self.descriptors_per_block());
        let block = match self.is_in_meta_group(number) {
            true => {
                let first = number - number % per_block;
                self.blocks_of(first).start + u64::from(self.has_superblock(first))
            }
            false => superblock.first_block + 1 + number / per_block,
        };
        let bytes = self.device.record(block, number % per_block, superblock.descriptor_size)?;
        let address =
            |at| join(if bytes.len() >= 64 { le32(&bytes, at + 0x20) } else { 0 }, le32(&bytes, at));
        Ok(Group {
            block_bitmap: address(0x0),
            inode_bitmap: address(0x4),
            inode_table: address(0x8),
            untouched: superblock.has_group_flags && le16(&bytes, 0x12) & BLOCK_UNINIT != 0,
        })
    }

    pub(crate) fn blocks_of(&self, group: u64) -> Range<u64> {
        let superblock = &self.superblock;
        let start = superblock.first_block + group * superblock.blocks_per_group;
        start..superblock.blocks.min(start + superblock.blocks_per_group)
    }

    /// How many blocks at the start of a group are copies of the superblock and of descriptors.
    pub(crate) fn header_blocks(&self, group: u64) -> u64 {
        let (superblock, per_block) = (&self.superblock, self.descriptors_per_block());
        let copy = u64::from(self.has_superblock(group));
        if self.is_in_meta_group(group) {
            return copy + u64::from([0, 1, per_block - 1].contains(&(group % per_block)));
        }
        let descriptors = superblock.first_meta_group.unwrap_or(superblock.groups.div_ceil(per_block));
        copy * (1 + descriptors + superblock.reserved_descriptor_blocks)
    }

    fn descriptors_per_block(&self) -> u64 {
        self.device.block_size / self.superblock.descriptor_size
    }

    fn is_in_meta_group(&self, group: u64) -> bool {
        self.superblock.first_meta_group.is_some_and(|first| group / self.descriptors_per_block() >= first)
    }

    fn has_superblock(&self, group: u64) -> bool {
        group == 0
            || match self.superblock.backups {
                Backups::All => true,
                Backups::Sparse => [3_u64, 5, 7].iter().any(|&base| base.pow(group.ilog(base)) == group),
                Backups::Listed(groups) => groups.map(u64::from).contains(&group),
            }
    }
}
