//! Requests on their way through the Disk.

#![expect(unsafe_code, reason = "a request's buffer is lent to the Disk")]

use slab::Slab;

use super::pool::{Buffer, Pool};
use super::wire::{Command, FLAG_FUA, FLAG_REQ_ONE, Reply, Request};
use crate::{Disk, IoError, Op};

/// Block status looks this far, then eight times as far, until it has enough extents. So a client that asks
/// for one at a time, of a range that it hardly shortens, does not have the whole range walked each time.
const FIRST_WINDOW: u64 = 64 << 10;
const MAX_EXTENTS: usize = 1024;
/// The token of a flush that no client waits for.
const UNASKED: u64 = u64::MAX;

struct Open {
    connection: usize,
    request: Request,
    data: Option<Buffer>,
    /// A flush has to follow.
    durable: bool,
    window: u64,
}

pub(super) struct Commands {
    // First, so that it has let go of every buffer before they are freed.
    disk: Disk,
    open: Slab<Open>,
    finished: Vec<(u64, Result<(), IoError>)>,
}

impl Commands {
    pub(super) fn new(disk: Disk) -> Self {
        Self { disk, open: Slab::new(), finished: Vec::new() }
    }

    /// Takes a request that was not refused, with the memory for it if it reads or writes any.
    pub(super) fn start(&mut self, connection: usize, request: Request, mut data: Option<Buffer>) {
        let (offset, len) = (request.offset, u64::from(request.len));
        let window = len.min(FIRST_WINDOW);
        let part =
            data.as_mut().map(|data| libc::iovec { iov_base: data.as_mut_ptr().cast(), iov_len: data.len() });
        let buffers = part.as_slice();
        let op = match request.command {
            Command::Read => Op::Read { offset, buffers },
            Command::Write => Op::Write { offset, buffers },
            Command::Trim => Op::Discard { offset, len },
            Command::WriteZeroes => Op::WriteZeroes { offset, len },
            Command::BlockStatus => Op::LoadMap { offset, len: window },
            Command::Flush | Command::Disconnect | Command::Unknown => Op::Flush,
        };
        let durable = request.flags & FLAG_FUA != 0 && request.changes_disk();
        let token = self.open.insert(Open { connection, request, data, durable, window });
        // SAFETY: the buffer is a mapping, which stays put, and `open` keeps it untouched until the Disk has
        // reported this token or has been dropped.
        unsafe { self.disk.submit(token as u64, op) };
    }

    pub(super) fn flush(&mut self) {
        // SAFETY: it has no buffers.
        unsafe { self.disk.submit(UNASKED, Op::Flush) };
    }

    /// Gives `answer` the reply to each request that has ended, with its connection.
    pub(super) fn drive(&mut self, pool: &mut Pool, mut answer: impl FnMut(usize, &Request, Reply)) {
        let (mut finished, mut again) = (std::mem::take(&mut self.finished), true);
        while std::mem::take(&mut again) {
            self.disk.drive(|token, result| finished.push((token, result)));
            for (token, result) in finished.drain(..).filter(|(token, _)| *token != UNASKED) {
                match self.advance(token, result, pool) {
                    Some(reply) => {
                        let open = self.open.remove(token as usize);
                        answer(open.connection, &open.request, reply);
                    }
                    None => again = true,
                }
            }
        }
        self.finished = finished;
    }

    /// Gives a request's reply, or submits its next step.
    fn advance(&mut self, token: u64, result: Result<(), IoError>, pool: &mut Pool) -> Option<Reply> {
        let open = &mut self.open[token as usize];
        let request = open.request;
        if let Some(buffer) = open.data.take_if(|_| request.command != Command::Read || result.is_err()) {
            pool.give(buffer);
        }
        let next = match result {
            Err(error) => return Some(request.failed(error)),
            Ok(()) if std::mem::take(&mut open.durable) => Op::Flush,
            Ok(()) if request.command != Command::BlockStatus => return Some(request.done(open.data.take())),
            Ok(()) => {
                let wanted = if request.flags & FLAG_REQ_ONE == 0 { MAX_EXTENTS } else { 1 };
                let extents = self.disk.extents(request.offset, open.window);
                if extents.len() > wanted || open.window == u64::from(request.len) {
                    return Some(request.status(&extents[..extents.len().min(wanted)]));
                }
                open.window = (open.window * 8).min(request.len.into());
                Op::LoadMap { offset: request.offset, len: open.window }
            }
        };
        // SAFETY: neither has buffers.
        unsafe { self.disk.submit(token, next) };
        None
    }
}
