//! The layout of a cache file: a header, a checksum for each block of the pack, then the blocks.
//!
//! The host's disk may alter or lose what was verified on the way in, so every read is compared with its checksums.
//! Only the store can write these files, so the checksum has to find accidents and no more.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::{BLOCK, BLOCK_SIZE, PackId};

pub(crate) type Sum = [u8; 4];

pub(crate) fn sum_offset(ordinal: u32) -> u64 {
    BLOCK_SIZE + u64::from(ordinal) * size_of::<Sum>() as u64
}

/// The blocks start at a round offset, which lets the page cache hold them in large pieces.
pub(crate) fn block_offset(ordinal: u32) -> u64 {
    (32 + u64::from(ordinal)) * BLOCK_SIZE
}

/// It covers the address, so a block counts only where it belongs. A CRC would be as fast on hardware, but its
/// instructions are slow in the emulated host.
pub(crate) fn sum(pack: PackId, ordinal: u32, block: &[u8]) -> Sum {
    let seed = (u128::from_le_bytes(pack.0) as u64) ^ u64::from(ordinal);
    (xxhash_rust::xxh64::xxh64(block, seed) as u32).to_le_bytes()
}

/// Reads whole blocks, and fails unless each matches its checksum.
pub(crate) fn read(file: &File, pack: PackId, first: u32, into: &mut [u8]) -> io::Result<()> {
    let mut sums = vec![Sum::default(); into.len() / BLOCK];
    file.read_exact_at(sums.as_flattened_mut(), sum_offset(first))?;
    file.read_exact_at(into, block_offset(first))?;
    let mut blocks = (first..).zip(into.chunks(BLOCK)).zip(sums);
    if blocks.all(|((ordinal, block), stored)| sum(pack, ordinal, block) == stored) {
        Ok(())
    } else {
        Err(io::Error::new(io::ErrorKind::InvalidData, "a block does not match its checksum"))
    }
}
