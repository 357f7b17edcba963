//! Reads, and the misses that wait for the store.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use slab::Slab;

use super::base::Mapping;
use super::ring::{Action, Operation};
use super::{Disk, IoError, Job, Piece};
use crate::cache_file::block_offset;
use crate::format::ids::Blocks;
use crate::format::journal::slot_offset;
use crate::format::link::{MAX_MISSES, MISS_BLOCKS, RECORDED_BLOCKS, SERVED_BLOCKS, ToStore};
use crate::{BLOCK_SIZE, Extent};

enum Parked {
    Read(Piece),
    Map { request: usize, blocks: Range<u64> },
}

#[derive(Default)]
pub(super) struct Misses {
    /// By the number that the store was told.
    asked: Slab<Parked>,
    waiting: VecDeque<Parked>,
    /// Blocks read from cache files that the store has not heard of.
    served: u64,
    /// The first reads, and how many blocks they cover.
    pub(super) recording: Option<(Vec<(u64, u32)>, u64)>,
}

impl Misses {
    pub(super) fn record(&mut self, blocks: Range<u64>) {
        let Some((reads, total @ ..RECORDED_BLOCKS)) = &mut self.recording else { return };
        let count = (blocks.end - blocks.start).min(RECORDED_BLOCKS - *total);
        *total += count;
        reads.push((blocks.start, count as u32));
    }
}

/// What lies at the start of a range of blocks.
enum Source {
    Overlay { layer: usize, slot: u64, count: u64 },
    Base(Mapping),
}

impl Disk {
    fn locate(&mut self, mut blocks: Range<u64>) -> Source {
        for (layer, overlay) in self.layers.iter().enumerate().rev() {
            match overlay.map.lookup(blocks.clone()) {
                Ok(span) => {
                    let zeros = Source::Base(Mapping::Zeros(span.count));
                    return span.place.map_or(zeros, |slot| Source::Overlay {
                        layer,
                        slot,
                        count: span.count,
                    });
                }
                Err(unmapped) => blocks.end = blocks.start + unmapped,
            }
        }
        Source::Base(self.base.lookup(blocks))
    }

    pub(super) fn read(&mut self, mut piece: Piece) {
        while piece.buffers.len() > 0 {
            let (block, skip) = (piece.offset / BLOCK_SIZE, piece.offset % BLOCK_SIZE);
            let end = (piece.offset + piece.buffers.len()).div_ceil(BLOCK_SIZE);
            let found = match self.locate(block..end) {
                Source::Overlay { layer, slot, count } => {
                    Some((self.layers[layer].file.clone(), slot_offset(slot), count, None))
                }
                Source::Base(Mapping::Data(blocks)) => self.base.cached(blocks).map(|(file, count)| {
                    (file, block_offset(blocks.first), count.into(), Some(Blocks { count, ..blocks }))
                }),
                Source::Base(Mapping::Unknown(_)) => None,
                Source::Base(Mapping::Zeros(count)) => {
                    let zeros = piece.buffers.take(count * BLOCK_SIZE - skip);
                    piece.offset += zeros.len();
                    zeros.fill_with_zeros();
                    continue;
                }
            };
            let Some((file, offset, count, cached)) = found else {
                let missed = self.cut(&mut piece, MISS_BLOCKS * BLOCK_SIZE - skip);
                self.park(Parked::Read(missed));
                continue;
            };
            let head = self.cut(&mut piece, count * BLOCK_SIZE - skip);
            let (buffers, job) = (head.buffers.clone(), Job::Read { piece: head, cached });
            if cached.is_some() {
                self.misses.served += buffers.len().div_ceil(BLOCK_SIZE);
                self.report_served(SERVED_BLOCKS);
            }
            self.ring.push(Operation { action: Action::Read, file, offset: offset + skip, buffers, job });
        }
        self.end_piece(piece.request, Ok(()));
    }

    pub(super) fn report_served(&mut self, at_least: u64) {
        if self.misses.served >= at_least {
            let blocks = mem::take(&mut self.misses.served);
            self.send(&ToStore::Served(blocks));
        }
    }

    pub(super) fn read_done(&mut self, mut operation: Operation<Job>, result: Result<u64, i32>) {
        let result = match result {
            Ok(read) if read == operation.buffers.len() => Ok(()),
            Ok(read @ 1..) => {
                operation.buffers.take(read);
                operation.offset += read;
                return self.ring.push(operation);
            }
            ended_or_failed => Err(IoError::Failed(ended_or_failed.err().unwrap_or(libc::EIO))),
        };
        let Operation { file, job: Job::Read { piece, cached }, .. } = operation else { return };
        // A bad buffer is the caller's fault, and fetching again would not mend it.
        let Some(blocks) = cached.filter(|_| result != Err(IoError::Failed(libc::EFAULT))) else {
            return self.end_piece(piece.request, result);
        };
        if self.verifier.confirm(&file, blocks, piece.offset % BLOCK_SIZE, piece.buffers.clone()) {
            return self.end_piece(piece.request, Ok(()));
        }
        // The store hears of the damage first, and so answers the miss with a new file.
        self.base.distrust(blocks.pack, &file);
        self.ask();
        self.read(piece);
    }

    pub(super) fn load_map(&mut self, request: usize, mut blocks: Range<u64>) {
        while !blocks.is_empty() {
            blocks.start += match self.base.lookup(blocks.clone()) {
                Mapping::Unknown(_) => return self.park(Parked::Map { request, blocks }),
                Mapping::Zeros(count) => count,
                Mapping::Data(found) => found.count.into(),
            };
        }
        self.end_piece(request, Ok(()));
    }

    /// The data and the holes in a range. What is not known without the store counts as data.
    pub fn extents(&mut self, mut offset: u64, len: u64) -> Vec<Extent> {
        let end = offset.saturating_add(len).min(self.size);
        let mut extents = Vec::new();
        while offset < end {
            let block = offset / BLOCK_SIZE;
            let (count, hole) = match self.locate(block..end.div_ceil(BLOCK_SIZE)) {
                Source::Overlay { count, .. } | Source::Base(Mapping::Unknown(count)) => (count, false),
                Source::Base(Mapping::Data(found)) => (found.count.into(), false),
                Source::Base(Mapping::Zeros(count)) => (count, true),
            };
            let len = ((block + count) * BLOCK_SIZE).min(end) - offset;
            Extent { offset, len, hole }.append_to(&mut extents);
            offset += len;
        }
        extents
    }

    fn park(&mut self, parked: Parked) {
        self.misses.waiting.push_back(parked);
        self.ask();
    }

    /// Sends as many waiting misses as the store takes.
    fn ask(&mut self) {
        for pack in mem::take(&mut self.base.damaged) {
            self.send(&ToStore::Damaged(pack));
        }
        while self.link.is_some()
            && self.misses.asked.len() < MAX_MISSES
            && let Some(parked) = self.misses.waiting.pop_front()
        {
            let (block, end, data) = match &parked {
                Parked::Read(Piece { offset, buffers, .. }) => {
                    (offset / BLOCK_SIZE, (offset + buffers.len()).div_ceil(BLOCK_SIZE), true)
                }
                Parked::Map { blocks, .. } => (blocks.start, blocks.start + 1, false),
            };
            let miss = self.misses.asked.insert(parked) as u32;
            self.send(&ToStore::Miss { miss, block, count: end - block, data });
        }
    }

    pub(super) fn miss_answered(&mut self, miss: u32, filled: bool) {
        if let Some(parked) = self.misses.asked.try_remove(miss as usize) {
            self.resume(parked, filled);
        }
        self.ask();
    }

    fn resume(&mut self, parked: Parked, retry: bool) {
        match parked {
            Parked::Read(piece) if retry => self.read(piece),
            Parked::Map { request, blocks } if retry => self.load_map(request, blocks),
            Parked::Read(Piece { request, .. }) | Parked::Map { request, .. } => {
                self.end_piece(request, Err(IoError::Unavailable));
            }
        }
    }

    fn resume_all(&mut self, retry: bool) {
        let all: Vec<_> = self.misses.asked.drain().chain(self.misses.waiting.drain(..)).collect();
        all.into_iter().for_each(|parked| self.resume(parked, retry));
    }

    /// Asks a new link for what the old one never answered.
    pub(super) fn retry_misses(&mut self) {
        self.resume_all(true);
    }

    pub(super) fn abandon_misses(&mut self) {
        self.resume_all(false);
    }
}
