//! Flushes. One round runs at a time, for all who asked before it began.
//!
//! For each layer, oldest first, a round syncs the slots and only then appends the record that names them.
//! A failed sync may have dropped pages, so it fails every later write and flush too.

#![expect(unsafe_code, reason = "a record is lent to the ring")]

use std::collections::VecDeque;
use std::fs::File;
use std::mem;
use std::sync::Arc;

use super::buffers::Buffers;
use super::ring::{Action, Operation};
use super::{Disk, IoError, Job};
use crate::Event;
use crate::format::journal::{self, JOURNAL_BYTES};
use crate::format::link::ToStore;

pub(super) enum Waiter {
    Request(usize),
    /// The store, which waits for the layers before this one.
    Seal(u64),
}

enum Step {
    Sync(Arc<File>),
    Record { file: Arc<File>, offset: u64, bytes: Vec<u8> },
}

#[derive(Default)]
pub(super) struct Flushes {
    /// Those that the running round serves.
    served: Vec<Waiter>,
    waiting: Vec<Waiter>,
    steps: VecDeque<Step>,
    /// The running round waits for room for a record.
    pub(super) out_of_space: bool,
    /// The newest layer whose name is on stable storage.
    pub(super) named: u64,
    pub(super) errno: Option<i32>,
}

impl Flushes {
    pub(super) fn failure(&self) -> Option<IoError> {
        self.errno.map(IoError::from_errno)
    }
}

impl Disk {
    pub(super) fn flush_for(&mut self, waiter: Waiter) {
        self.flushes.waiting.push(waiter);
        self.start_round();
    }

    pub(super) fn start_round(&mut self) {
        let flushes = &mut self.flushes;
        if !flushes.served.is_empty() || flushes.waiting.is_empty() {
            return;
        }
        let unnamed = self.layers.iter().any(|layer| layer.number > flushes.named && !layer.map.is_empty());
        if unnamed && flushes.errno.is_none() {
            return;
        }
        flushes.served = mem::take(&mut flushes.waiting);
        // A seal alone leaves the layer that is being written in peace.
        let all = flushes.served.iter().any(|waiter| matches!(waiter, Waiter::Request(_)));
        let count = self.layers.len().saturating_sub(usize::from(!all));
        for layer in &mut self.layers[..count] {
            if mem::take(&mut layer.dirty) {
                flushes.steps.push_back(Step::Sync(layer.file.clone()));
            }
            if !layer.unrecorded.is_empty() {
                let offset = layer.journal_end;
                let bytes = journal::encode(offset, &mem::take(&mut layer.unrecorded));
                layer.journal_end += bytes.len() as u64;
                if layer.journal_end > JOURNAL_BYTES {
                    flushes.errno = Some(libc::EFBIG);
                }
                flushes.steps.push_back(Step::Record { file: layer.file.clone(), offset, bytes });
            }
        }
        self.next_step();
    }

    fn next_step(&mut self) {
        let step = self.flushes.steps.pop_front().filter(|_| self.flushes.errno.is_none());
        let operation = match step {
            Some(Step::Sync(file)) => {
                let job = Job::Sync { began: self.files.now() };
                Operation { action: Action::Sync, file, offset: 0, buffers: Buffers::empty(), job }
            }
            Some(Step::Record { file, offset, bytes }) => {
                let part = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
                // SAFETY: the job owns the bytes, which are only read.
                let buffers = unsafe { Buffers::new(&[part]) };
                Operation { action: Action::WriteDurably, file, offset, buffers, job: Job::Journal { bytes } }
            }
            None => return self.end_round(),
        };
        self.ring.push(operation);
    }

    pub(super) fn flush_step_done(&mut self, operation: Operation<Job>, result: Result<u64, i32>) {
        let Operation { file, offset, job, .. } = operation;
        match (job, result) {
            (Job::Sync { began }, Ok(_)) => self.files.saw(Event::Synced { file: &file, began }),
            (Job::Journal { mut bytes }, Ok(len @ 1..)) => {
                self.files.saw(Event::Wrote { file: &file, offset, len, durable: true });
                let bytes = bytes.split_off(len as usize);
                if !bytes.is_empty() {
                    self.flushes.steps.push_front(Step::Record { file, offset: offset + len, bytes });
                }
            }
            (Job::Journal { bytes }, Err(libc::ENOSPC | libc::EDQUOT)) => {
                self.flushes.steps.push_front(Step::Record { file, offset, bytes });
                self.flushes.out_of_space = true;
                return;
            }
            (_, result) => self.flushes.errno = Some(result.err().unwrap_or(libc::EIO)),
        }
        self.next_step();
    }

    pub(super) fn retry_flush(&mut self) {
        if mem::take(&mut self.flushes.out_of_space) {
            self.next_step();
        }
    }

    fn end_round(&mut self) {
        self.flushes.steps.clear();
        for waiter in mem::take(&mut self.flushes.served) {
            match waiter {
                Waiter::Request(request) => {
                    self.end_piece(request, self.flushes.failure().map_or(Ok(()), Err))
                }
                Waiter::Seal(layer) => self.send(&ToStore::Sealed { layer, errno: self.flushes.errno }),
            }
        }
        self.start_round();
    }

    /// Fails the callers' flushes. A round that has begun keeps its steps, to go on when it can.
    pub(super) fn abandon_flushes(&mut self) {
        let error = if self.flushes.out_of_space { IoError::NoSpace } else { IoError::Unavailable };
        let flushes = &mut self.flushes;
        let waiters = flushes.served.iter_mut().chain(&mut flushes.waiting);
        let abandoned: Vec<_> = waiters.map(|waiter| mem::replace(waiter, Waiter::Seal(0))).collect();
        for waiter in abandoned {
            if let Waiter::Request(request) = waiter {
                self.end_piece(request, Err(error));
            }
        }
    }
}
