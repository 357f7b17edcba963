//! The io_uring, restricted to reading, writing, syncing and polling descriptors that the process holds.
//!
//! An operation owns its file and its list of buffers until it completes, and dropping the ring waits for all.
//!
//! On ext4 and FUSE the kernel hands every buffered write to a worker thread, which costs more than a small write
//! does. So those are made here and now, for as long as they return promptly.
//!
//! A device serves requests about in the order in which they came, so whoever queues most gets most. Each disk
//! therefore has only a window of reads in the kernel. Writes need none: the kernel makes a file's one at a time.

#![expect(unsafe_code, reason = "the kernel is given pointers")]

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use io_uring::register::Restriction;
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, opcode, squeue};
use slab::Slab;

use super::buffers::{Buffers, MAX_PARTS};

const ENTRIES: u32 = 256;
/// Marks the `user_data` of a poll, which has no slot.
const POLL: u64 = 1 << 63;
const POLL_REMOVE: u64 = 1 << 62;
/// The largest write that is made without the ring.
const DIRECT_BYTES: u64 = 256 << 10;
/// One that takes this long has been throttled, or has met a busy journal. Writes then go to the ring for `REST`
/// times as long as it took, so that this thread is seldom held up.
const SLOW: Duration = Duration::from_millis(2);
const REST: u32 = 16;
/// The bytes of reads that the kernel may have before the next one waits. A small read counts as a 32nd.
const READ_WINDOW: u64 = 2 << 20;

#[derive(Clone, Copy)]
pub(super) enum Action {
    Read,
    Write,
    /// A write that is on stable storage when it completes.
    WriteDurably,
    Sync,
}

pub(super) struct Operation<T> {
    pub(super) action: Action,
    pub(super) file: Arc<File>,
    pub(super) offset: u64,
    pub(super) buffers: Buffers,
    pub(super) job: T,
}

impl<T> Operation<T> {
    /// How much of the window it takes.
    fn weight(&self) -> u64 {
        if matches!(self.action, Action::Read) { self.buffers.len().max(READ_WINDOW / 32) } else { 0 }
    }
}

/// What the kernel has been given.
#[derive(Default)]
struct InKernel {
    entries: usize,
    weight: u64,
}

impl InKernel {
    /// It never has more than its completion queue holds.
    fn has_room(&self, weight: u64) -> bool {
        self.entries < 2 * ENTRIES as usize && (weight == 0 || self.weight < READ_WINDOW)
    }
}

pub(super) enum Completion<T> {
    /// With the bytes moved, or an errno.
    Done(Operation<T>, Result<u64, i32>),
    /// The polled descriptor may be readable.
    Polled,
}

pub(super) struct Ring<T> {
    ring: IoUring,
    operations: Slab<Operation<T>>,
    /// Entries that the kernel has not been given, with their weights.
    backlog: VecDeque<(squeue::Entry, u64)>,
    in_kernel: InKernel,
    /// Writes that were made directly, with their lengths.
    written: VecDeque<(Operation<T>, u64)>,
    direct_from: Instant,
    /// The `user_data` of the poll that is waiting.
    poll: Option<u64>,
    polls: u64,
}

impl<T> Ring<T> {
    pub(super) fn new() -> io::Result<Self> {
        let ring = IoUring::builder().setup_r_disabled().setup_submit_all().build(ENTRIES)?;
        let mut allowed = [
            opcode::Read::CODE,
            opcode::Readv::CODE,
            opcode::Write::CODE,
            opcode::Writev::CODE,
            opcode::Fsync::CODE,
            opcode::PollAdd::CODE,
            opcode::PollRemove::CODE,
        ]
        .map(Restriction::sqe_op);
        ring.submitter().register_restrictions(&mut allowed)?;
        ring.submitter().register_enable_rings()?;
        Ok(Self {
            ring,
            operations: Slab::new(),
            backlog: VecDeque::new(),
            in_kernel: InKernel::default(),
            written: VecDeque::new(),
            direct_from: Instant::now(),
            poll: None,
            polls: 0,
        })
    }

    /// The bytes written. A write that fails is left for the ring to try and to report.
    fn write_directly(&mut self, operation: &Operation<T>) -> Option<u64> {
        let small = matches!(operation.action, Action::Write) && operation.buffers.len() <= DIRECT_BYTES;
        let began = small.then(Instant::now).filter(|now| *now >= self.direct_from)?;
        let (fd, parts) = (operation.file.as_raw_fd(), operation.buffers.parts());
        let count = parts.len().min(MAX_PARTS) as i32;
        // SAFETY: `Buffers` keeps the memory of its parts valid, and the kernel only reads it.
        let written = unsafe { libc::pwritev(fd, parts.as_ptr(), count, operation.offset as i64) };
        let took = began.elapsed();
        if took > SLOW {
            self.direct_from = began + took * REST;
        }
        written.try_into().ok()
    }

    pub(super) fn push(&mut self, operation: Operation<T>) {
        if let Some(len) = self.write_directly(&operation) {
            return self.written.push_back((operation, len));
        }
        let (fd, offset) = (Fd(operation.file.as_raw_fd()), operation.offset);
        let flags = if matches!(operation.action, Action::WriteDurably) { libc::RWF_DSYNC } else { 0 };
        // A list of several parts is on the heap, so it stays put when the operation moves into its slot.
        // One that is too long is cut, and its caller carries on as after any short transfer.
        let entry = match (operation.action, operation.buffers.parts()) {
            (Action::Sync, _) => opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build(),
            (Action::Read, [one]) => {
                opcode::Read::new(fd, one.iov_base.cast(), one.iov_len as u32).offset(offset).build()
            }
            (Action::Read, many) => {
                opcode::Readv::new(fd, many.as_ptr(), many.len().min(MAX_PARTS) as u32).offset(offset).build()
            }
            (_, [one]) => opcode::Write::new(fd, one.iov_base.cast(), one.iov_len as u32)
                .offset(offset)
                .rw_flags(flags)
                .build(),
            (_, many) => opcode::Writev::new(fd, many.as_ptr(), many.len().min(MAX_PARTS) as u32)
                .offset(offset)
                .rw_flags(flags)
                .build(),
        };
        let weight = operation.weight();
        self.backlog.push_back((entry.user_data(self.operations.insert(operation) as u64), weight));
    }

    /// Asks for one [`Completion::Polled`] when `fd` is readable. It goes ahead of any backlog.
    pub(super) fn poll(&mut self, fd: BorrowedFd<'_>) {
        self.stop_polling();
        self.polls += 1;
        self.poll = Some(POLL | self.polls);
        let entry = opcode::PollAdd::new(Fd(fd.as_raw_fd()), libc::POLLIN as u32).build();
        self.backlog.push_front((entry.user_data(POLL | self.polls), 0));
    }

    /// Lets go of the polled descriptor, which the kernel would otherwise hold open.
    pub(super) fn stop_polling(&mut self) {
        let Some(poll) = self.poll.take() else { return };
        match self.backlog.iter().position(|(entry, _)| entry.get_user_data() == poll) {
            Some(unsent) => drop(self.backlog.remove(unsent)),
            None => {
                self.backlog.push_front((opcode::PollRemove::new(poll).build().user_data(POLL_REMOVE), 0))
            }
        }
    }

    /// Gives the kernel what it has room for, then with `wait` sleeps until something completes.
    pub(super) fn submit(&mut self, wait: bool) {
        loop {
            let mut queue = self.ring.submission();
            while let Some((entry, weight)) = self.backlog.front()
                && self.in_kernel.has_room(*weight)
                // SAFETY: the entry's slot in `operations` owns its file and its list of buffers until it is
                // reaped, `Buffers` keeps the memory valid meanwhile, and `Drop` reaps everything.
                && unsafe { queue.push(entry) }.is_ok()
            {
                self.in_kernel.entries += 1;
                self.in_kernel.weight += weight;
                self.backlog.pop_front();
            }
            let queued = queue.len();
            drop(queue);
            let last = !self.can_submit();
            let wait = wait && last && self.in_kernel.entries > 0 && self.written.is_empty();
            if queued == 0 && !wait {
                return;
            }
            match self.ring.submit_and_wait(wait.into()) {
                Ok(taken) if taken >= queued && last => return,
                Ok(_) => {}
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::ENOMEM)) => {}
                // The kernel may still write to buffers, so nothing may unwind or carry on.
                Err(error) => {
                    eprintln!("the disk's io_uring failed: {error}");
                    std::process::abort();
                }
            }
        }
    }

    pub(super) fn reap(&mut self) -> Option<Completion<T>> {
        loop {
            if let Some((operation, len)) = self.written.pop_front() {
                return Some(Completion::Done(operation, Ok(len)));
            }
            let entry = self.ring.completion().next()?;
            self.in_kernel.entries -= 1;
            let key = entry.user_data();
            if self.poll.take_if(|poll| *poll == key).is_some() {
                return Some(Completion::Polled);
            } else if key & (POLL | POLL_REMOVE) != 0 {
                continue;
            }
            let operation = self.operations.remove(key as usize);
            self.in_kernel.weight -= operation.weight();
            match entry.result() {
                // Work is cancelled when the thread that submitted it ends, and a Disk may change threads.
                errno if errno == -libc::ECANCELED || errno == -libc::EINTR => self.push(operation),
                result => {
                    return Some(Completion::Done(operation, u64::try_from(result).map_err(|_| -result)));
                }
            }
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.operations.is_empty() && self.written.is_empty()
    }

    /// Whether [`Ring::submit`] would give the kernel anything, or a direct write is yet to be reaped.
    pub(super) fn has_backlog(&self) -> bool {
        !self.written.is_empty() || self.can_submit()
    }

    fn can_submit(&self) -> bool {
        self.backlog.front().is_some_and(|(_, weight)| self.in_kernel.has_room(*weight))
    }
}

impl<T> AsFd for Ring<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns this descriptor, and outlives the borrow.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        self.stop_polling();
        self.written.clear();
        self.backlog.retain(|(entry, _)| entry.get_user_data() == POLL_REMOVE);
        while self.in_kernel.entries > 0 {
            self.submit(true);
            self.in_kernel.entries -= self.ring.completion().count();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::OwnedFd;

    use super::*;

    /// An empty pipe stands for a busy device.
    #[test]
    fn a_deep_queue_of_reads_gets_no_more_of_the_device_than_the_window() {
        const QUEUED: usize = 100;
        for (len, allowed) in [(4096, 32), (512 << 10, 4), (8 << 20, 1)] {
            let (mut memory, mut ring) = (vec![0_u8; len], Ring::new().unwrap());
            let (reader, mut writer) = std::io::pipe().unwrap();
            let file = Arc::new(File::from(OwnedFd::from(reader)));
            let part = libc::iovec { iov_base: memory.as_mut_ptr().cast(), iov_len: len };
            for _ in 0..QUEUED {
                // SAFETY: the memory outlives the ring.
                let buffers = unsafe { Buffers::new(&[part]) };
                ring.push(Operation {
                    action: Action::Read,
                    file: file.clone(),
                    offset: 0,
                    buffers,
                    job: (),
                });
            }
            ring.submit(false);
            let (given, wants_more) = (ring.in_kernel.entries, ring.has_backlog());
            for _ in 0..QUEUED {
                writer.write_all(b"!").unwrap();
                let done = loop {
                    ring.submit(true);
                    if let Some(done) = ring.reap() {
                        break done;
                    }
                };
                assert!(matches!(done, Completion::Done(_, Ok(1))));
            }
            assert_eq!((given, wants_more, ring.is_idle()), (allowed, false, true));
        }
    }
}
