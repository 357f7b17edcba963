//! Buffers for requests' data. They are used again newest first, while they are still in the CPU's cache.
//!
//! Each is a mapping of its own, so it is aligned to a page, and dropping it gives the memory back to the host.

use memmap2::MmapMut;

use super::wire::MAX_PAYLOAD;
use crate::BLOCK;

const SIZES: usize = (MAX_PAYLOAD as usize / BLOCK).ilog2() as usize + 1;
const MAX_SPARE: usize = 64 << 20;
/// This much is kept even while nothing happens.
const IDLE_SPARE: usize = 1 << 20;

pub(super) struct Buffer {
    memory: MmapMut,
    len: usize,
}

impl std::ops::Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[..self.len]
    }
}

impl std::ops::DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[..self.len]
    }
}

#[derive(Default)]
pub(super) struct Pool {
    /// By the power of two of their blocks.
    spare: [Vec<MmapMut>; SIZES],
    spare_bytes: usize,
}

fn power(len: usize) -> usize {
    len.div_ceil(BLOCK).next_power_of_two().ilog2() as usize
}

impl Pool {
    /// It holds old data of this same disk. `None` if the host has no memory.
    pub(super) fn take(&mut self, len: usize) -> Option<Buffer> {
        let spare = self.spare[power(len)].pop().inspect(|memory| self.spare_bytes -= memory.len());
        Some(Buffer { memory: spare.or_else(|| MmapMut::map_anon(BLOCK << power(len)).ok())?, len })
    }

    pub(super) fn give(&mut self, Buffer { memory, len }: Buffer) {
        if self.spare_bytes + memory.len() <= MAX_SPARE {
            self.spare_bytes += memory.len();
            self.spare[power(len)].push(memory);
        }
    }

    pub(super) fn is_large(&self) -> bool {
        self.spare_bytes > IDLE_SPARE
    }

    pub(super) fn clear(&mut self) {
        *self = Self::default();
    }
}
