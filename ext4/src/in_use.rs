//! Which bytes of the disk the file system needs. The rest may still hold files that were deleted.

use std::ops::Range;

use crate::error::limit;
use crate::{FileSystem, Kind, Result};

const MAX_RANGES: usize = 1 << 22;

#[derive(Default)]
struct Ranges(Vec<Range<u64>>);

impl Ranges {
    fn add(&mut self, range: Range<u64>) -> Result<()> {
        match self.0.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.0.push(range),
        }
        limit(self.0.len() <= MAX_RANGES, "its space is in more than four million pieces")
    }

    /// In order, with none that touch.
    fn merged(mut self) -> Vec<Range<u64>> {
        self.0.sort_unstable_by_key(|range| range.start);
        self.0.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            kept.end = if touches { kept.end.max(next.end) } else { kept.end };
            touches
        });
        self.0
    }
}

impl FileSystem {
    /// The ranges of bytes, in order, that make a copy with zeros elsewhere mount as this does. They leave out
    /// free blocks, blocks that a file has reserved and not written, and transactions that the journal is done with.
    pub fn in_use(&self) -> Result<Vec<Range<u64>>> {
        let mut unread = Ranges(self.stale_log.clone());
        for entry in self.walk(&self.lookup(b"/")?, true)? {
            let inode = entry?.inode;
            if inode.kind == Kind::File && inode.has_extents() {
                let extents = self.extents(&inode)?;
                extents
                    .0
                    .iter()
                    .filter(|extent| !extent.written)
                    .try_for_each(|extent| unread.add(extent.on_disk()))?;
            }
        }
        let (unread, mut used, size) = (unread.merged(), Vec::new(), self.device.block_size);
        for Range { mut start, end } in self.allocated()? {
            let first = unread.partition_point(|gap| gap.end <= start);
            for gap in unread[first..].iter().take_while(|gap| gap.start < end) {
                used.push(start * size..gap.start * size);
                start = gap.end;
            }
            used.push(start * size..end * size);
        }
        used.retain(|range| !range.is_empty());
        Ok(used)
    }

    fn allocated(&self) -> Result<Vec<Range<u64>>> {
        let (superblock, mut used) = (&self.superblock, Ranges::default());
        let table_blocks =
            (superblock.inodes_per_group * superblock.inode_size).div_ceil(self.device.block_size);
        used.add(0..superblock.first_block)?;
        for number in 0..superblock.groups {
            let (group, blocks) = (self.group(number)?, self.blocks_of(number));
            let fixed = [
                (blocks.start, self.header_blocks(number)),
                (group.block_bitmap, 1),
                (group.inode_bitmap, 1),
                (group.inode_table, table_blocks),
            ];
            for (start, count) in fixed {
                used.add(start..superblock.blocks.min(start.saturating_add(count)))?;
            }
            if group.untouched {
                continue;
            }
            let bitmap = self.device.block(group.block_bitmap)?;
            self.device.spend(bitmap.len() as u64 / 8)?;
            for (&byte, first) in bitmap.iter().zip(blocks.clone().step_by(8)) {
                match byte {
                    0 => {}
                    u8::MAX => used.add(first..blocks.end.min(first + 8))?,
                    _ => (first..blocks.end.min(first + 8))
                        .filter(|block| byte >> (block - first) & 1 == 1)
                        .try_for_each(|block| used.add(block..block + 1))?,
                }
            }
        }
        Ok(used.merged())
    }
}
