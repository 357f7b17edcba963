//! Checks what was read from a cache file, before its request is reported.
//!
//! The bytes go straight to the caller's memory and are checked there. A guest may be changing that memory, so a
//! mismatch proves nothing: the block is then read again in private, and that copy decides.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashMap;

use super::buffers::Buffers;
use crate::cache_file::{self, Sum};
use crate::format::ids::Blocks;
use crate::{BLOCK, BLOCK_SIZE, PackId};

/// Checksums are read and kept for this many blocks at once: 1 MiB.
const GROUP: u32 = 256;
/// 2 MiB of memory, for 2 GiB of data. Beyond that a read may cost one more system call.
const MAX_GROUPS: usize = 2048;

#[derive(Default)]
pub(super) struct Verifier {
    /// A block never changes, so these outlive its file. One that was not cached yet is out of date.
    groups: FxHashMap<(PackId, u32), Box<[Sum; GROUP as usize]>>,
    block: Vec<u8>,
}

impl Verifier {
    fn stored_sum(&mut self, file: &File, pack: PackId, ordinal: u32) -> Option<Sum> {
        if self.groups.len() > MAX_GROUPS {
            self.groups.clear();
        }
        let group = match self.groups.entry((pack, ordinal / GROUP)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let mut sums = Box::new([Sum::default(); GROUP as usize]);
                let offset = cache_file::sum_offset(ordinal / GROUP * GROUP);
                file.read_exact_at(sums.as_flattened_mut(), offset).ok()?;
                unknown.insert(sums)
            }
        };
        Some(group[(ordinal % GROUP) as usize])
    }

    /// Whether `buffers`, which start `skip` bytes into `blocks`, now hold the right bytes.
    pub(super) fn confirm(
        &mut self,
        file: &File,
        blocks: Blocks,
        mut skip: u64,
        mut buffers: Buffers,
    ) -> bool {
        let pack = blocks.pack;
        self.block.resize(BLOCK, 0);
        for ordinal in blocks.ordinals() {
            let part = buffers.take(BLOCK_SIZE - skip);
            if part.len() == BLOCK_SIZE {
                part.copy_to(&mut self.block);
                if self.stored_sum(file, pack, ordinal) == Some(cache_file::sum(pack, ordinal, &self.block)) {
                    continue;
                }
                self.groups.remove(&(pack, ordinal / GROUP));
            }
            if cache_file::read(file, pack, ordinal, &mut self.block).is_err() {
                return false;
            }
            part.fill_from(&self.block[std::mem::take(&mut skip) as usize..]);
        }
        true
    }
}
