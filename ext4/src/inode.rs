//! Inodes.

use crate::error::Part;
use crate::fields::{join, le16, le32};
use crate::{Error, FileSystem, Result};

pub(crate) const ROOT: u32 = 2;
const STEPS: u64 = 4;
const ENCRYPTED: u32 = 0x800;
const EXTENTS: u32 = 0x8_0000;
const INLINE_DATA: u32 = 0x1000_0000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    Symlink,
    /// A device, a pipe or a socket.
    Special,
}

#[derive(Debug, Clone)]
pub struct Inode {
    pub number: u32,
    pub kind: Kind,
    /// The permission bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub links: u16,
    /// Seconds since 1970.
    pub modified: i64,
    flags: u32,
    /// The top of its extent tree or block map, a short link's target, or a device's number.
    pub(crate) map: [u8; 60],
}

impl Inode {
    pub(crate) fn part(&self) -> Part {
        Part::Inode(self.number)
    }

    pub(crate) fn has_extents(&self) -> bool {
        self.flags & EXTENTS != 0
    }

    pub(crate) fn ensure_readable(&self) -> Result<()> {
        match (self.flags & ENCRYPTED, self.flags & INLINE_DATA) {
            (0, 0) => Ok(()),
            (0, _) => Err(Error::Unsupported("inline data")),
            _ => Err(Error::Unsupported("encryption")),
        }
    }
}

impl FileSystem {
    pub(crate) fn inode(&self, number: u32) -> Result<Inode> {
        self.device.spend(STEPS)?;
        let (superblock, part) = (&self.superblock, Part::Inode(number));
        let index = u64::from(number).wrapping_sub(1);
        part.ensure(index / superblock.inodes_per_group < superblock.groups, "is named but does not exist")?;
        let table = self.group(index / superblock.inodes_per_group)?.inode_table;
        let bytes = &self.device.record(table, index % superblock.inodes_per_group, superblock.inode_size)?;

        let (mode, links) = (le16(bytes, 0x0), le16(bytes, 0x1A));
        part.ensure(links > 0, "is named but was deleted")?;
        let kind = match mode >> 12 {
            0x8 => Kind::File,
            0x4 => Kind::Folder,
            0xA => Kind::Symlink,
            0x1 | 0x2 | 0x6 | 0xC => Kind::Special,
            _ => return Err(part.damaged("is of no known kind")),
        };
        let size = join(le32(bytes, 0x6C), le32(bytes, 0x4));
        part.ensure(size <= self.device.block_size << 32, "is larger than any file can be")?;
        let epochs = if bytes.len() > 128 && le16(bytes, 0x80) >= 12 { le32(bytes, 0x88) & 3 } else { 0 };
        let id = |high, low| u32::from(le16(bytes, high)) << 16 | u32::from(le16(bytes, low));
        Ok(Inode {
            number,
            kind,
            mode: mode & 0o7777,
            uid: id(0x78, 0x2),
            gid: id(0x7A, 0x18),
            size,
            links,
            modified: i64::from(le32(bytes, 0x10).cast_signed()) + (i64::from(epochs) << 32),
            flags: le32(bytes, 0x20),
            map: std::array::from_fn(|at| bytes[0x28 + at]),
        })
    }
}
