//! Scattered guest memory that a request points at, as a run of bytes to be taken from either end.
//!
//! The guest can change these bytes at any time, so they are only copied, or handed to the kernel.
#![allow(unsafe_code, reason = "the kernel reads and writes guest memory in place")]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use serde::{Deserialize, Serialize};
use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileSlice};
use zerocopy::{FromBytes, IntoBytes};

use super::Fault;
use crate::memory::Ram;

/// The most pieces in one request, which is also the most that a system call takes.
pub(super) const MAX_SEGMENTS: usize = 1024;

/// Addresses and lengths, each checked to lie within RAM when it was added.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Buffers {
    segments: VecDeque<(u64, u32)>,
}

impl Buffers {
    pub(super) fn push(&mut self, ram: Ram, address: GuestAddress, len: u32) -> Result<(), Fault> {
        if len == 0 {
            return Ok(());
        }
        if self.segments.len() == MAX_SEGMENTS || ram.get_slice(address, len as usize).is_err() {
            return Err(Fault);
        }
        self.segments.push_back((address.0, len));
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.segments.iter().map(|&(_, len)| len as usize).sum()
    }

    pub(super) fn first(&self) -> Option<(GuestAddress, usize)> {
        self.segments.front().map(|&(address, len)| (GuestAddress(address), len as usize))
    }

    pub(super) fn slices(&self, ram: Ram) -> impl Iterator<Item = VolatileSlice<'static>> {
        self.segments
            .iter()
            .filter_map(|&(address, len)| ram.get_slice(GuestAddress(address), len as usize).ok())
    }

    pub(super) fn iovecs(&self, ram: Ram) -> impl Iterator<Item = libc::iovec> {
        let iovec = |slice: VolatileSlice<'_>| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        self.slices(ram).map(iovec)
    }

    /// Splits off the first `len` bytes, or all if there are fewer.
    pub(super) fn take(&mut self, mut len: usize) -> Self {
        let mut front = Self::default();
        while len > 0
            && let Some((address, size)) = self.segments.pop_front()
        {
            let taken = len.min(size as usize) as u32;
            front.segments.push_back((address, taken));
            if taken < size {
                self.segments.push_front((address + u64::from(taken), size - taken));
            }
            len -= taken as usize;
        }
        front
    }

    /// Takes a value off the front.
    pub(super) fn read<T: FromBytes + IntoBytes>(&mut self, ram: Ram) -> Option<T> {
        let mut value = T::new_zeroed();
        (self.take(size_of::<T>()).copy_to(ram, value.as_mut_bytes()) == size_of::<T>()).then_some(value)
    }

    /// Copies as much as fits, and says how much that was.
    pub(super) fn copy_to(&self, ram: Ram, bytes: &mut [u8]) -> usize {
        self.slices(ram).fold(0, |done, slice| done + slice.copy_to(&mut bytes[done..]))
    }

    /// Copies as much as fits, and says how much that was.
    pub(super) fn copy_from(&self, ram: Ram, bytes: &[u8]) -> usize {
        self.slices(ram).fold(0, |done, slice| {
            slice.copy_from(&bytes[done..]);
            bytes.len().min(done + slice.len())
        })
    }

    /// Sends what a socket will take at once.
    pub(super) fn send(&self, ram: Ram, socket: BorrowedFd<'_>) -> io::Result<usize> {
        let mut iovecs: Vec<_> = self.iovecs(ram).collect();
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: the message points only at guest memory, which is never unmapped.
        let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &message(&mut iovecs), flags) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    /// Fills several buffers in turn with what a socket has at once.
    pub(super) fn receive<'a>(
        buffers: impl Iterator<Item = &'a Self>,
        ram: Ram,
        socket: BorrowedFd<'_>,
    ) -> io::Result<usize> {
        let mut iovecs: Vec<_> = buffers.flat_map(|buffers| buffers.iovecs(ram)).take(MAX_SEGMENTS).collect();
        // SAFETY: the message points only at guest memory, which is never unmapped or borrowed.
        let read =
            unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message(&mut iovecs), libc::MSG_DONTWAIT) };
        usize::try_from(read).map_err(|_| io::Error::last_os_error())
    }
}

fn message(iovecs: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: zeros make a message with no address, data or control.
    let empty: libc::msghdr = unsafe { std::mem::zeroed() };
    libc::msghdr { msg_iov: iovecs.as_mut_ptr(), msg_iovlen: iovecs.len(), ..empty }
}
