//! An overlay file: a journal at its start, then slots of one block each.
//!
//! The journal says which block each slot holds. A record is appended only once its slots are synced, and is
//! itself synced before the next, so only the last record can be torn. An empty file is an empty overlay.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::{Magic, Malformed, after_preamble, ensure, preamble, take_u32};
use crate::extent_map::{ExtentMap, Span};
use crate::{BLOCK_SIZE, MAX_DISK_SIZE};

const MAGIC: &Magic = b"SWJRNL";
/// The size of a record's header, and of each entry.
pub(crate) const UNIT: u64 = 16;
/// The room for the journal, which takes space only as it is written.
pub(crate) const JOURNAL_BYTES: u64 = 64 << 20;
pub(crate) const MAX_SLOTS: u64 = 1 << 31;
const ZEROS: u32 = u32::MAX;

pub(crate) fn slot_offset(slot: u64) -> u64 {
    JOURNAL_BYTES + slot * BLOCK_SIZE
}

/// The checksum covers the record's offset, so that it counts only where it was written.
fn checksum(offset: u64, entries: &[u8]) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    crc.update(&offset.to_le_bytes());
    crc.update(entries);
    crc.finalize()
}

pub(crate) fn encode(offset: u64, spans: &[Span]) -> Vec<u8> {
    let mut record = preamble(MAGIC);
    record.extend((spans.len() as u32).to_le_bytes());
    record.extend([0; 4]);
    for span in spans {
        record.extend((span.block as u32).to_le_bytes());
        record.extend(span.place.map_or(ZEROS, |slot| slot as u32).to_le_bytes());
        record.extend(span.count.to_le_bytes());
    }
    let crc = checksum(offset, &record[UNIT as usize..]);
    record[12..16].copy_from_slice(&crc.to_le_bytes());
    record
}

/// The entries of the record at `offset`.
fn record(journal: &[u8], offset: usize) -> Result<&[u8], Malformed> {
    let mut rest = after_preamble(MAGIC, &journal[offset..])?;
    let (count, crc) = (take_u32(&mut rest)?, take_u32(&mut rest)?);
    let entries = rest.get(..count as usize * UNIT as usize).ok_or(super::CUT_SHORT)?;
    ensure(checksum(offset as u64, entries) == crc, "its checksum is wrong")?;
    Ok(entries)
}

#[derive(Debug, Default)]
pub(crate) struct Replayed {
    /// From blocks to slots.
    pub(crate) map: ExtentMap,
    /// One past the last slot in use.
    pub(crate) slots: u64,
}

/// Replays the records up to a torn or missing one.
pub(crate) fn replay(journal: &[u8]) -> Result<Replayed, Malformed> {
    let mut replayed = Replayed::default();
    let mut offset = 0;
    loop {
        let mut entries = match record(journal, offset) {
            Ok(entries) => entries,
            Err(version @ Malformed::Version(_)) => return Err(version),
            Err(Malformed::Damaged(_)) => break,
        };
        offset += UNIT as usize + entries.len();
        while !entries.is_empty() {
            let mut field = || take_u32(&mut entries).map(u64::from);
            let (block, slot, count) = (field()?, field()?, field()? | field()? << 32);
            let place = (slot != u64::from(ZEROS)).then_some(slot);
            ensure((1..=MAX_DISK_SIZE / BLOCK_SIZE - block).contains(&count), "an entry is out of range")?;
            replayed.slots = replayed.slots.max(place.map_or(0, |slot| slot + count));
            replayed.map.insert(Span { block, count, place });
        }
    }
    ensure(replayed.slots <= MAX_SLOTS, "a slot is out of range")?;
    // A torn record holds one magic at most, so a few tries tell a tear from damage, in bounded time.
    let later = (offset..journal.len()).step_by(UNIT as usize).filter(|&at| journal[at..].starts_with(MAGIC));
    ensure(later.take(4).all(|at| record(journal, at).is_err()), "a record in its journal is unreadable")?;
    Ok(replayed)
}

/// Reads the written part of an overlay's journal. No record holds a block of zeros, but a torn one can.
pub(crate) fn read(file: &File) -> io::Result<Vec<u8>> {
    let mut journal = Vec::new();
    loop {
        let start = journal.len();
        let end = (start * 2).clamp(16 << 10, JOURNAL_BYTES as usize);
        journal.resize(end, 0);
        let mut filled = start;
        while filled < end {
            match file.read_at(&mut journal[filled..], filled as u64) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        if end == JOURNAL_BYTES as usize || journal[end - BLOCK_SIZE as usize..].iter().all(|&byte| byte == 0)
        {
            return Ok(journal);
        }
    }
}
