//! Writes and discards.
//!
//! A block's first write in a layer goes to the next free slot, so a batch of scattered writes is one append.
//! Later writes go to that slot in place. A write of part of a block first copies the block up into the layer.

#![expect(unsafe_code, reason = "a copy-up lends its own buffer to the ring")]

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use super::buffers::{Buffers, MAX_PARTS};
use super::layer::Layer;
use super::ring::{Action, Operation};
use super::{Disk, IoError, Job, Origin, Piece};
use crate::extent_map::Span;
use crate::format::journal::{JOURNAL_BYTES, MAX_SLOTS, slot_offset};
use crate::format::link::{ToStore, Usage};
use crate::{BLOCK, BLOCK_SIZE, Event, Stall};

/// An append is cut here, so that a batch of large writes completes in steps.
const APPEND_BYTES: u64 = 1 << 20;
/// Room for the entries of writes that are in flight when the journal fills.
const JOURNAL_SLACK: u64 = 4 << 20;
/// The store hears of unsaved bytes in steps of this much.
const REPORT_BYTES: u64 = 4 << 20;

/// A piece on its way to the newest layer.
pub(super) struct Placed {
    piece: Piece,
    /// What to enter in the map when it is written, if its slots are new.
    span: Option<Span>,
}

/// A write that waits for one of its edge blocks to be copied into the newest layer.
pub(super) struct CopyUp {
    piece: Piece,
    block: u64,
    /// The newest layer and its entry for the block when the read began. If either changes, the copy is stale.
    seen: (u64, Option<Span>),
    bytes: Vec<u8>,
}

impl CopyUp {
    fn buffers(&mut self) -> Buffers {
        let part = libc::iovec { iov_base: self.bytes.as_mut_ptr().cast(), iov_len: BLOCK };
        // SAFETY: the request or the job that uses the buffer owns this copy-up, and so the bytes.
        unsafe { Buffers::new(&[part]) }
    }
}

enum Held {
    Write(Piece),
    Zero { request: usize, blocks: Range<u64> },
}

#[derive(Default)]
pub(super) struct Writes {
    /// Waiting for a switch of layers, for room, or for a save.
    held: VecDeque<Held>,
    /// Pieces for consecutive new slots, with their total bytes and parts.
    appends: (Vec<Placed>, u64, usize),
    /// Operations on the ring.
    in_flight: usize,
    pub(super) out_of_space: bool,
    pub(super) max_unsaved_bytes: u64,
}

impl Writes {
    pub(super) fn bound(&self) -> u64 {
        self.max_unsaved_bytes.clamp(2, MAX_SLOTS / 2 * BLOCK_SIZE)
    }
}

impl Disk {
    fn newest(&mut self) -> &mut Layer {
        self.layers.last_mut().expect("a disk that has a size has a layer")
    }

    fn unsaved_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.slots).sum::<u64>() * BLOCK_SIZE
    }

    /// Whether `1 / share` of the bound on unsaved writes, or of the journal, is used.
    fn has_used(&self, share: u64) -> bool {
        let journal = self.layers.last().map_or(0, Layer::journal_bytes);
        self.unsaved_bytes() >= self.writes.bound() / share
            || journal >= (JOURNAL_BYTES - JOURNAL_SLACK) / share
    }

    fn must_hold(&self) -> bool {
        !self.next_layers.is_empty() || self.writes.out_of_space || self.has_used(1)
    }

    pub(super) fn write(&mut self, mut piece: Piece) {
        if let Some(error) = self.flushes.failure() {
            return self.end_piece(piece.request, Err(error));
        } else if self.must_hold() {
            return self.writes.held.push_back(Held::Write(piece));
        }
        let end = piece.offset + piece.buffers.len();
        for edge in [piece.offset, end] {
            let block = edge / BLOCK_SIZE;
            if edge % BLOCK_SIZE != 0 && self.entry(block).1.is_none_or(|span| span.place.is_none()) {
                return self.copy_up(piece, block);
            }
        }
        while piece.buffers.len() > 0 {
            let (block, skip) = (piece.offset / BLOCK_SIZE, piece.offset % BLOCK_SIZE);
            match self.newest().map.lookup(block..end.div_ceil(BLOCK_SIZE)) {
                Ok(Span { place: Some(slot), count, .. }) => {
                    let piece = self.cut(&mut piece, count * BLOCK_SIZE - skip);
                    self.start_write(slot_offset(slot) + skip, vec![Placed { piece, span: None }]);
                }
                Ok(Span { count, .. }) | Err(count) => {
                    let piece = self.cut(&mut piece, count * BLOCK_SIZE);
                    self.append(piece);
                }
            }
        }
        self.end_piece(piece.request, Ok(()));
    }

    fn append(&mut self, piece: Piece) {
        let (len, parts) = (piece.buffers.len(), piece.buffers.parts().len());
        if self.writes.appends.1 + len > APPEND_BYTES || self.writes.appends.2 + parts > MAX_PARTS {
            self.start_appends();
        }
        let (block, count) = (piece.offset / BLOCK_SIZE, len / BLOCK_SIZE);
        let span = Span { block, count, place: Some(self.newest().allocate(count)) };
        let appends = &mut self.writes.appends;
        appends.0.push(Placed { piece, span: Some(span) });
        (appends.1, appends.2) = (appends.1 + len, appends.2 + parts);
    }

    pub(super) fn start_appends(&mut self) {
        if let Some(slot) = self.writes.appends.0.first().and_then(|first| first.span?.place) {
            let (placed, ..) = mem::take(&mut self.writes.appends);
            self.start_write(slot_offset(slot), placed);
        }
    }

    fn start_write(&mut self, offset: u64, placed: Vec<Placed>) {
        let buffers = Buffers::join(placed.iter().map(|placed| &placed.piece.buffers));
        self.push_write(offset, buffers, Job::Write(placed));
    }

    fn push_write(&mut self, offset: u64, buffers: Buffers, job: Job) {
        self.writes.in_flight += 1;
        let file = self.newest().file.clone();
        self.ring.push(Operation { action: Action::Write, file, offset, buffers, job });
    }

    pub(super) fn write_done(&mut self, mut operation: Operation<Job>, result: Result<u64, i32>) {
        self.writes.in_flight -= 1;
        if let Ok(len @ 1..) = result {
            self.files.saw(Event::Wrote {
                file: &operation.file,
                offset: operation.offset,
                len,
                durable: false,
            });
            self.newest().dirty = true;
            if len < operation.buffers.len() {
                operation.buffers.take(len);
                return self.push_write(operation.offset + len, operation.buffers, operation.job);
            }
        }
        let result = match result {
            Ok(0) => Err(IoError::Failed(libc::EIO)),
            result => result.map(drop).map_err(IoError::from_errno),
        };
        match (operation.job, result) {
            (Job::Write(placed), Ok(())) => {
                for Placed { piece, span } in placed {
                    span.into_iter().for_each(|span| self.newest().enter(span));
                    self.end_piece(piece.request, Ok(()));
                }
            }
            (Job::CopyUp { copy, slot }, Ok(())) => {
                if self.entry(copy.block) == copy.seen {
                    self.newest().enter(Span { block: copy.block, count: 1, place: Some(slot) });
                }
                self.write(copy.piece);
            }
            (Job::Write(placed), Err(error)) => {
                placed.into_iter().for_each(|placed| self.write_failed(placed.piece, error));
            }
            (Job::CopyUp { copy, .. }, Err(error)) => self.write_failed(copy.piece, error),
            _ => {}
        }
    }

    fn write_failed(&mut self, piece: Piece, error: IoError) {
        if error == IoError::NoSpace {
            self.writes.out_of_space = true;
            self.writes.held.push_back(Held::Write(piece));
        } else {
            self.end_piece(piece.request, Err(error));
        }
    }

    /// The newest layer's number, and its entry for `block`.
    fn entry(&mut self, block: u64) -> (u64, Option<Span>) {
        let layer = self.newest();
        (layer.number, layer.map.lookup(block..block + 1).ok())
    }

    fn copy_up(&mut self, piece: Piece, block: u64) {
        let mut copy = Box::new(CopyUp { piece, block, seen: self.entry(block), bytes: vec![0; BLOCK] });
        let buffers = copy.buffers();
        let request = self.begin(Origin::CopyUp(copy));
        self.read(Piece { request, offset: block * BLOCK_SIZE, buffers });
    }

    pub(super) fn copy_up_read(&mut self, mut copy: Box<CopyUp>, result: Result<(), IoError>) {
        if result.is_err() {
            self.end_piece(copy.piece.request, result);
        } else if self.must_hold() || self.entry(copy.block) != copy.seen {
            self.write(copy.piece);
        } else {
            self.start_appends();
            let slot = self.newest().allocate(1);
            self.push_write(slot_offset(slot), copy.buffers(), Job::CopyUp { copy, slot });
        }
    }

    /// Zeros the whole blocks among `bytes`, and with `edges` the rest too.
    pub(super) fn zero_bytes(&mut self, request: usize, bytes: Range<u64>, edges: bool) {
        // What lies past the end of the disk is zeros already.
        let end = if bytes.end == self.size { bytes.end.next_multiple_of(BLOCK_SIZE) } else { bytes.end };
        let blocks = bytes.start.div_ceil(BLOCK_SIZE)..end / BLOCK_SIZE;
        let head = bytes.start..(blocks.start * BLOCK_SIZE).min(bytes.end);
        let tail = (blocks.end * BLOCK_SIZE).max(head.end)..bytes.end;
        for edge in [head, tail].into_iter().filter(|edge| edges && !edge.is_empty()) {
            self.requests[request].pieces += 1;
            self.write(Piece { request, offset: edge.start, buffers: Buffers::zeros(edge.end - edge.start) });
        }
        self.zero(request, blocks);
    }

    fn zero(&mut self, request: usize, blocks: Range<u64>) {
        if let Some(error) = self.flushes.failure() {
            return self.end_piece(request, Err(error));
        } else if self.must_hold() {
            return self.writes.held.push_back(Held::Zero { request, blocks });
        } else if !blocks.is_empty() {
            self.newest().enter(Span { block: blocks.start, count: blocks.end - blocks.start, place: None });
        }
        self.end_piece(request, Ok(()));
    }

    pub(super) fn release_writes(&mut self) {
        for held in mem::take(&mut self.writes.held) {
            match held {
                Held::Write(piece) => self.write(piece),
                Held::Zero { request, blocks } => self.zero(request, blocks),
            }
        }
    }

    pub(super) fn abandon_writes(&mut self) {
        let error = if self.writes.out_of_space { IoError::NoSpace } else { IoError::Unavailable };
        for Held::Write(Piece { request, .. }) | Held::Zero { request, .. } in
            mem::take(&mut self.writes.held)
        {
            self.end_piece(request, Err(error));
        }
    }

    /// Takes the instant of a save, once no write is under way.
    pub(super) fn switch_layers(&mut self) {
        if self.next_layers.is_empty() || self.writes.in_flight > 0 || !self.writes.appends.0.is_empty() {
            return;
        }
        self.layers.extend(self.next_layers.drain(..));
        let layer = self.newest().number;
        self.send(&ToStore::Switched { layer });
        self.flush_for(super::Waiter::Seal(layer));
        self.release_writes();
    }

    pub(super) fn report_usage(&mut self) {
        let stall = if self.writes.out_of_space || self.flushes.out_of_space {
            Some(Stall::NoSpace)
        } else {
            (!self.writes.held.is_empty() && self.has_used(1)).then_some(Stall::Unsaved)
        };
        let usage = Usage {
            changed: self.layers.iter().rfind(|layer| !layer.map.is_empty()).map_or(0, |layer| layer.number),
            unsaved_bytes: self.unsaved_bytes(),
            wants_save: self.has_used(2),
            stall,
        };
        let coarse =
            |usage: Usage| Usage { unsaved_bytes: usage.unsaved_bytes.div_ceil(REPORT_BYTES), ..usage };
        if coarse(usage) != coarse(self.reported) {
            self.reported = usage;
            self.send(&ToStore::Usage(usage));
        }
    }
}
