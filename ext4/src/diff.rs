//! The files that differ between two file systems.

use std::cmp::Ordering;
use std::ops::{ControlFlow, Range};

use crate::contents::CHUNK;
use crate::{Entry, Error, FileSystem, Inode, Kind, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Added,
    /// Its contents, kind, permissions or owner. Its times do not count.
    Changed,
    Removed,
}

#[derive(Debug)]
pub struct Difference {
    pub change: Change,
    /// As it is afterwards, or as it was if it is removed.
    pub entry: Entry,
}

struct Pair<'a> {
    before: &'a FileSystem,
    after: &'a FileSystem,
    differing: &'a [Range<u64>],
}

/// The order of a walk.
fn order(a: &Entry, b: &Entry) -> Ordering {
    a.path.split(|&byte| byte == b'/').cmp(b.path.split(|&byte| byte == b'/'))
}

impl FileSystem {
    /// Reports, in the order of a walk, how `after` differs from this file system. `differing` gives in order the
    /// bytes of the two disks that may differ; a file that lies outside them in both is not read.
    pub fn diff(
        &self,
        after: &Self,
        differing: &[Range<u64>],
        mut report: impl FnMut(Difference) -> ControlFlow<()>,
    ) -> Result<()> {
        if self.device.block_size != after.device.block_size {
            return Err(Error::Unsupported("another block size than the one it is compared with"));
        }
        let pair = Pair { before: self, after, differing };
        let (mut olds, mut news) =
            (self.walk(&self.lookup(b"/")?, true)?, after.walk(&after.lookup(b"/")?, true)?);
        let (mut old, mut new) = (olds.next().transpose()?, news.next().transpose()?);
        loop {
            let first = match (&old, &new) {
                (Some(old), Some(new)) => order(old, new),
                (Some(_), None) => Ordering::Less,
                (None, _) => Ordering::Greater,
            };
            let was =
                if first.is_le() { std::mem::replace(&mut old, olds.next().transpose()?) } else { None };
            let is = if first.is_ge() { std::mem::replace(&mut new, news.next().transpose()?) } else { None };
            let (change, entry) = match (was, is) {
                (None, None) => return Ok(()),
                (Some(was), Some(is)) if pair.same(&was.inode, &is.inode)? => continue,
                (Some(_), Some(is)) => (Change::Changed, is),
                (Some(was), None) => (Change::Removed, was),
                (None, Some(is)) => (Change::Added, is),
            };
            if report(Difference { change, entry }).is_break() {
                return Ok(());
            }
        }
    }
}

impl Pair<'_> {
    fn same(&self, was: &Inode, is: &Inode) -> Result<bool> {
        if (was.kind, was.mode, was.uid, was.gid) != (is.kind, is.mode, is.uid, is.gid) {
            return Ok(false);
        }
        Ok(match was.kind {
            Kind::Folder => true,
            Kind::Special => was.map == is.map,
            Kind::Symlink => self.before.target(was)? == self.after.target(is)?,
            Kind::File => was.size == is.size && self.same_bytes(was, is)?,
        })
    }

    fn same_bytes(&self, was: &Inode, is: &Inode) -> Result<bool> {
        let block_size = self.before.device.block_size;
        let (olds, news) = (self.before.extents(was)?, self.after.extents(is)?);
        let (mut block, end) = (0, was.size.div_ceil(block_size));
        while block < end {
            self.before.device.spend(1)?;
            let ((old, old_count), (new, new_count)) = (olds.find(block), news.find(block));
            let mut count = old_count.min(new_count).min(end - block);
            if old.is_some() || new.is_some() {
                count = count.min(CHUNK / block_size);
            }
            if old != new || old.is_some_and(|start| self.may_differ(start..start + count)) {
                self.before.device.spend(count)?;
                let len = (count * block_size).min(was.size - block * block_size) as usize;
                if self.before.run(old, count)?[..len] != self.after.run(new, count)?[..len] {
                    return Ok(false);
                }
            }
            block += count;
        }
        Ok(true)
    }

    fn may_differ(&self, blocks: Range<u64>) -> bool {
        let block_size = self.before.device.block_size;
        let next = self.differing.partition_point(|range| range.end <= blocks.start * block_size);
        self.differing.get(next).is_some_and(|range| range.start < blocks.end * block_size)
            || [self.before, self.after].iter().any(|files| files.device.is_replayed(blocks.clone()))
    }
}
