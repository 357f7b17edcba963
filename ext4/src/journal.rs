//! The journal (jbd2): which blocks have a newer copy in it. Only descriptors are read here; a copy is read, and
//! verified, when its block is wanted.
//!
//! The log is a ring. A transaction is descriptor blocks, each followed by the copies that it lists, and revoke
//! blocks, and counts only if a commit block ends it.

use std::collections::BTreeMap;
use std::ops::Range;

use crc_fast::{CrcAlgorithm, Digest};

use crate::error::{Part, limit};
use crate::extents::Extents;
use crate::fields::{be16, be32, join};
use crate::{Error, FileSystem, Result};

const MAGIC: u32 = 0xC03B_3998;
const HEADER: usize = 12;
const DESCRIPTOR: u32 = 1;
const COMMIT: u32 = 2;
const SUPERBLOCK_V1: u32 = 3;
const SUPERBLOCK_V2: u32 = 4;
const REVOKE: u32 = 5;

const HAS_REVOKES: u32 = 0x1;
const WIDE: u32 = 0x2;
const CHECKSUM_V2: u32 = 0x8;
const CHECKSUM_V3: u32 = 0x10;

const TAG_ESCAPED: u16 = 0x1;
const TAG_SAME_UUID: u16 = 0x2;
const TAG_LAST: u16 = 0x8;

/// Four times the blocks of the largest journal that mke2fs makes by itself.
const MAX_RECORDS: usize = 1 << 20;

/// CRC-32C as the kernel chains it, with no inversion at either end.
fn crc(state: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, state.into());
    digest.update(bytes);
    digest.get_state() as u32
}

/// A block's copy in the log.
pub(crate) struct Logged {
    /// On the disk.
    pub(crate) at: u64,
    /// It began with the journal's magic number, which was zeroed.
    escaped: bool,
    checksum: Option<Checksum>,
}

struct Checksum {
    seed: u32,
    mask: u32,
    value: u32,
}

impl Logged {
    pub(crate) fn restore(&self, mut copy: Vec<u8>) -> Result<Vec<u8>> {
        let intact = self.checksum.as_ref().is_none_or(|sum| crc(sum.seed, &copy) & sum.mask == sum.value);
        Part::Journal.ensure(intact, "holds a block with a wrong checksum")?;
        if self.escaped {
            copy[..4].copy_from_slice(&MAGIC.to_be_bytes());
        }
        Ok(copy)
    }
}

pub(crate) struct Journal {
    /// By the block that each replaces.
    pub(crate) copies: BTreeMap<u64, Logged>,
    /// The blocks of the disk that hold the rest of the log.
    pub(crate) stale: Vec<Range<u64>>,
}

struct Log<'a> {
    files: &'a FileSystem,
    extents: Extents,
    ring: Range<u64>,
    start: u64,
    features: u32,
    /// If the journal has checksums.
    seed: Option<u32>,
}

pub(crate) fn read(files: &FileSystem) -> Result<Option<Journal>> {
    let inode = match files.superblock.journal_inode {
        None => return Ok(None),
        Some(0) => return Err(Error::Unsupported("a journal on another disk")),
        Some(number) => files.inode(number)?,
    };
    let (extents, block_size) = (files.extents(&inode)?, files.device.block_size);
    let head = &files.device.block(extents.find(0).0.ok_or(Part::Journal.damaged("has no superblock"))?)?;
    let is_journal = be32(head, 0) == MAGIC && [SUPERBLOCK_V1, SUPERBLOCK_V2].contains(&be32(head, 4));
    Part::Journal.ensure(is_journal && u64::from(be32(head, 0xC)) == block_size, "has no superblock")?;
    let [end, first, start] = [0x10, 0x14, 0x1C].map(|at| u64::from(be32(head, at)));
    Part::Journal
        .ensure(0 < first && first < end && end <= inode.size / block_size, "has an impossible size")?;
    let features = if be32(head, 4) == SUPERBLOCK_V2 { be32(head, 0x28) } else { 0 };
    let seed = (features & (CHECKSUM_V2 | CHECKSUM_V3) != 0).then(|| crc(!0, &head[0x30..0x40]));
    let log = Log { files, extents, ring: first..end, start, features, seed };

    // A mount wipes the log of a file system that is not marked as needing it.
    if start == 0 || !files.superblock.needs_replay {
        return Ok(Some(Journal { copies: BTreeMap::new(), stale: log.on_disk(first..end) }));
    }
    if features & !(HAS_REVOKES | WIDE | CHECKSUM_V2 | CHECKSUM_V3) != 0 {
        return Err(Error::Unsupported("fast or asynchronous commits that are still to replay"));
    }
    Part::Journal.ensure(log.ring.contains(&start), "starts outside itself")?;
    let (copies, live) = log.scan(be32(head, 0x18))?;
    let wrapped = (start + live).saturating_sub(end);
    let stale =
        [first + wrapped..start, start + live..end].into_iter().flat_map(|blocks| log.on_disk(blocks));
    Ok(Some(Journal { copies, stale: stale.collect() }))
}

impl Log<'_> {
    /// The newest copy of each block in whole transactions, and how many blocks of the log those take.
    fn scan(&self, mut sequence: u32) -> Result<(BTreeMap<u64, Logged>, u64)> {
        let (mut copies, mut written, mut revoked) = (BTreeMap::new(), Vec::new(), Vec::new());
        let (mut position, mut live) = (0, 0);
        while position < self.ring.end - self.ring.start {
            let mut block = self.files.device.block(self.locate(position)?)?;
            position += 1;
            let kind = be32(&block, 4);
            if be32(&block, 0) != MAGIC || be32(&block, 8) != sequence || !self.is_whole(kind, &mut block) {
                break;
            }
            let body = &block[..block.len() - if self.seed.is_some() { 4 } else { 0 }];
            match kind {
                DESCRIPTOR => self.read_tags(&body[HEADER..], sequence, &mut position, &mut written)?,
                REVOKE => revoked.extend(self.revoked(body)?),
                COMMIT => {
                    copies.extend(written.drain(..));
                    // A revoke cancels the copies in its own transaction and in those before it.
                    for block in revoked.drain(..) {
                        copies.remove(&block);
                    }
                    (live, sequence) = (position, sequence.wrapping_add(1));
                }
                _ => break,
            }
            let records = copies.len() + written.len() + revoked.len();
            limit(records <= MAX_RECORDS, "its journal has more than a million blocks to replay")?;
        }
        Ok((copies, live))
    }

    /// Where on the disk the block is that comes `position` blocks after the log's start.
    fn locate(&self, position: u64) -> Result<u64> {
        let block =
            self.ring.start + (self.start - self.ring.start + position) % (self.ring.end - self.ring.start);
        self.extents.find(block).0.ok_or(Part::Journal.damaged("has a hole"))
    }

    fn on_disk(&self, blocks: Range<u64>) -> Vec<Range<u64>> {
        let clipped = self.extents.0.iter().map(|extent| {
            let place = |block: u64| extent.physical + block.saturating_sub(extent.logical).min(extent.count);
            place(blocks.start)..place(blocks.end)
        });
        clipped.filter(|range| !range.is_empty()).collect()
    }

    /// Verifies a block's checksum, and zeroes it.
    fn is_whole(&self, kind: u32, block: &mut [u8]) -> bool {
        let at = if kind == COMMIT { 0x10 } else { block.len() - 4 };
        self.seed.is_none_or(|seed| {
            let stored = be32(block, at);
            block[at..at + 4].fill(0);
            crc(seed, block) == stored
        })
    }

    fn has(&self, feature: u32) -> bool {
        self.features & feature != 0
    }

    fn read_tags(
        &self,
        mut tags: &[u8],
        sequence: u32,
        position: &mut u64,
        written: &mut Vec<(u64, Logged)>,
    ) -> Result<()> {
        let length = match self.has(CHECKSUM_V3) {
            true => 16,
            false => 8 + 4 * usize::from(self.has(WIDE)) + 2 * usize::from(self.has(CHECKSUM_V2)),
        };
        let seed = self.seed.map(|seed| crc(seed, &sequence.to_be_bytes()));
        while let Some(tag) = tags.get(..length) {
            let flags = be16(tag, 6);
            let checksum = seed.map(|seed| match self.has(CHECKSUM_V3) {
                true => Checksum { seed, mask: u32::MAX, value: be32(tag, 12) },
                false => Checksum { seed, mask: u16::MAX.into(), value: be16(tag, 4).into() },
            });
            let block = join(if self.has(WIDE) { be32(tag, 8) } else { 0 }, be32(tag, 0));
            written.push((
                block,
                Logged { at: self.locate(*position)?, escaped: flags & TAG_ESCAPED != 0, checksum },
            ));
            *position += 1;
            if flags & TAG_LAST != 0 {
                break;
            }
            tags = tags.get(length + if flags & TAG_SAME_UUID == 0 { 16 } else { 0 }..).unwrap_or_default();
        }
        Ok(())
    }

    fn revoked(&self, body: &[u8]) -> Result<impl Iterator<Item = u64>> {
        let records = body.get(HEADER + 4..be32(body, HEADER) as usize);
        let records = records.ok_or(Part::Journal.damaged("has a broken list of revoked blocks"))?;
        let number = |record: &[u8]| record.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
        Ok(records.chunks_exact(if self.has(WIDE) { 8 } else { 4 }).map(number))
    }
}
