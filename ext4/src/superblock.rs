//! The superblock. What it says is checked once, here, so that arithmetic on it elsewhere cannot overflow.

use crate::device::Device;
use crate::error::{Part, limit};
use crate::fields::{join, le16, le32};
use crate::{Error, Result};

pub(crate) const OFFSET: u64 = 1024;
pub(crate) const LENGTH: usize = 1024;
const MAGIC: u16 = 0xEF53;
/// Twice what a disk of 16 TiB has.
const MAX_GROUPS: u64 = 1 << 18;

const COMPAT_HAS_JOURNAL: u32 = 0x4;
const COMPAT_SPARSE_SUPER2: u32 = 0x200;
const INCOMPAT_RECOVER: u32 = 0x4;
const INCOMPAT_META_BG: u32 = 0x10;
const INCOMPAT_64BIT: u32 = 0x80;
/// Those three, and filetype, extents, mmp, flex_bg, ea_inode, csum_seed, largedir, inline_data, encrypt and
/// casefold. An inode that is inline or encrypted is refused when it is read.
const INCOMPAT_KNOWN: u32 = 0x3_E7D6;
const RO_SPARSE_SUPER: u32 = 0x1;
const RO_GROUP_CHECKSUMS: u32 = 0x10 | 0x400;
const RO_BIGALLOC: u32 = 0x200;

/// Which groups start with a copy of the superblock, beside the first.
pub(crate) enum Backups {
    All,
    /// Powers of 3, 5 and 7.
    Sparse,
    Listed([u32; 2]),
}

pub(crate) struct Superblock {
    pub(crate) blocks: u64,
    pub(crate) first_block: u64,
    pub(crate) groups: u64,
    pub(crate) blocks_per_group: u64,
    pub(crate) inodes_per_group: u64,
    pub(crate) inode_size: u64,
    pub(crate) descriptor_size: u64,
    pub(crate) reserved_descriptor_blocks: u64,
    /// With meta_bg, the first block of descriptors that lies among the groups it describes.
    pub(crate) first_meta_group: Option<u64>,
    pub(crate) backups: Backups,
    /// Whether a descriptor's flags may be believed.
    pub(crate) has_group_flags: bool,
    pub(crate) journal_inode: Option<u32>,
    pub(crate) needs_replay: bool,
}

pub(crate) fn block_size(bytes: &[u8]) -> Result<u64> {
    match (le16(bytes, 0x38), le32(bytes, 0x18)) {
        (MAGIC, shift @ 0..=2) => Ok(1024 << shift),
        (MAGIC, _) => Err(Error::Unsupported("blocks larger than 4 KiB")),
        _ => Err(Error::NotExt4),
    }
}

impl Superblock {
    pub(crate) fn read(device: &Device) -> Result<Self> {
        let bytes = &device.record(0, 1, OFFSET)?;
        let ensure = |holds, problem| Part::Superblock.ensure(holds, problem);
        let block_size = block_size(bytes)?;
        ensure(block_size == device.block_size, "has another block size in the journal")?;
        let [compat, incompat, read_only] = [0x5C, 0x60, 0x64].map(|at| le32(bytes, at));
        if incompat & !INCOMPAT_KNOWN != 0 {
            return Err(Error::Unsupported("a feature that slipway does not know"));
        }
        if read_only & RO_BIGALLOC != 0 {
            return Err(Error::Unsupported("bigalloc"));
        }

        let wide = incompat & INCOMPAT_64BIT != 0;
        let blocks = join(if wide { le32(bytes, 0x150) } else { 0 }, le32(bytes, 0x4));
        let [first_block, blocks_per_group, inodes_per_group] =
            [0x14, 0x20, 0x28].map(|at| le32(bytes, at).into());
        let inode_size: u64 = if le32(bytes, 0x4C) == 0 { 128 } else { le16(bytes, 0x58).into() };
        let descriptor_size: u64 = if wide { le16(bytes, 0xFE).into() } else { 32 };
        let fits = |size: u64, least| size.is_power_of_two() && (least..=block_size).contains(&size);
        ensure(blocks <= device.blocks, "gives a size larger than the disk")?;
        ensure(
            first_block == OFFSET / block_size && first_block < blocks,
            "gives an impossible first block",
        )?;
        let in_a_bitmap = 1..=8 * block_size;
        let sized = in_a_bitmap.contains(&blocks_per_group) && in_a_bitmap.contains(&inodes_per_group);
        ensure(sized, "gives an impossible size of group")?;
        ensure(fits(inode_size, 128), "gives an impossible size of inode")?;
        ensure(fits(descriptor_size, 32), "gives an impossible size of descriptor")?;
        let groups = (blocks - first_block).div_ceil(blocks_per_group);
        limit(groups <= MAX_GROUPS, "it has more than 262,144 groups")?;

        Ok(Self {
            blocks,
            first_block,
            groups,
            blocks_per_group,
            inodes_per_group,
            inode_size,
            descriptor_size,
            reserved_descriptor_blocks: le16(bytes, 0xCE).into(),
            first_meta_group: (incompat & INCOMPAT_META_BG != 0).then(|| le32(bytes, 0x104).into()),
            backups: match (compat & COMPAT_SPARSE_SUPER2, read_only & RO_SPARSE_SUPER) {
                (0, 0) => Backups::All,
                (0, _) => Backups::Sparse,
                _ => Backups::Listed([le32(bytes, 0x24C), le32(bytes, 0x250)]),
            },
            has_group_flags: read_only & RO_GROUP_CHECKSUMS != 0,
            journal_inode: (compat & COMPAT_HAS_JOURNAL != 0).then(|| le32(bytes, 0xE0)),
            needs_replay: incompat & INCOMPAT_RECOVER != 0,
        })
    }
}
