//! The bytes of a file, and the target of a link.

use std::io::{self, BufRead, Read};

use crate::error::limit;
use crate::extents::Extents;
use crate::{Error, FileSystem, Inode, Kind, Result};

/// How much of a file is read at once.
pub(crate) const CHUNK: u64 = 1 << 20;
pub(crate) const LARGER_THAN_DISK: &str = "with its holes, what was asked for is larger than the whole disk";

/// A file's bytes. An error from [`Read`] wraps an [`Error`].
pub struct Contents<'a> {
    files: &'a FileSystem,
    extents: Extents,
    size: u64,
    next_block: u64,
    buffer: io::Cursor<Vec<u8>>,
}

impl FileSystem {
    /// Refuses a sparse file that is larger than the disk.
    pub fn contents(&self, file: &Inode) -> Result<Contents<'_>> {
        if file.kind != Kind::File {
            return Err(Error::Path {
                path: format!("inode {}", file.number),
                problem: "Not a regular file",
            });
        }
        limit(file.size <= self.disk_bytes(), LARGER_THAN_DISK)?;
        let extents = self.extents(file)?;
        Ok(Contents { files: self, extents, size: file.size, next_block: 0, buffer: Default::default() })
    }

    /// Where a symbolic link leads.
    pub fn target(&self, link: &Inode) -> Result<Vec<u8>> {
        link.ensure_readable()?;
        let (part, size) = (link.part(), link.size as usize);
        part.ensure((1..self.device.block_size).contains(&link.size), "is a link of an impossible length")?;
        let mut target = match size < link.map.len() {
            true => link.map.to_vec(),
            false => self.run(self.extents(link)?.find(0).0, 1)?,
        };
        target.truncate(size);
        part.ensure(!target.contains(&0), "is a link with a NUL in it")?;
        Ok(target)
    }

    pub(crate) fn disk_bytes(&self) -> u64 {
        self.device.blocks * self.device.block_size
    }

    /// Blocks of a file that lie together on the disk, or that are a hole.
    pub(crate) fn run(&self, start: Option<u64>, count: u64) -> Result<Vec<u8>> {
        match start {
            Some(start) => self.device.read(start..start + count),
            None => Ok(vec![0; (count * self.device.block_size) as usize]),
        }
    }
}

impl Contents<'_> {
    /// Goes on from a byte of the file.
    pub fn seek_to(&mut self, offset: u64) -> Result<()> {
        let block_size = self.files.device.block_size;
        self.next_block = offset / block_size;
        self.refill()?;
        self.buffer.set_position(offset % block_size);
        Ok(())
    }

    fn refill(&mut self) -> Result<()> {
        let block_size = self.files.device.block_size;
        let left = self.size.saturating_sub(self.next_block * block_size);
        let (start, count) = self.extents.find(self.next_block);
        let count = count.min(left.min(CHUNK).div_ceil(block_size));
        let mut bytes = self.files.run(start.filter(|_| count > 0), count)?;
        bytes.truncate(left as usize);
        self.buffer = io::Cursor::new(bytes);
        self.next_block += count;
        Ok(())
    }
}

impl BufRead for Contents<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.buffer.fill_buf()?.is_empty() {
            self.refill().map_err(io::Error::other)?;
        }
        self.buffer.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.buffer.consume(count);
    }
}

impl Read for Contents<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.buffer.read(into)
    }
}
