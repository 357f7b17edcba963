//! Moves bytes between sockets and scattered guest memory, without ever holding a reference into it.

#![allow(unsafe_code, reason = "the kernel copies to and from guest memory through raw iovecs")]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use vm_memory::VolatileSlice;

/// One less than the kernel's `UIO_MAXIOV`.
const MAX_PARTS: usize = 1023;

pub(super) fn len(slices: &[VolatileSlice<'_>]) -> usize {
    slices.iter().map(VolatileSlice::len).sum()
}

/// The pieces of `slices` that hold the bytes in `range`.
pub(super) fn parts<'a>(
    slices: &[VolatileSlice<'a>],
    range: Range<usize>,
) -> impl Iterator<Item = VolatileSlice<'a>> {
    let mut next = 0;
    slices.iter().filter_map(move |slice| {
        let at = next;
        next += slice.len();
        let (start, end) = (range.start.max(at), range.end.min(next));
        (start < end).then(|| slice.subslice(start - at, end - start).ok())?
    })
}

/// Copies out the bytes from `offset` on, and returns how many there were.
pub(super) fn read(slices: &[VolatileSlice<'_>], offset: usize, into: &mut [u8]) -> usize {
    parts(slices, offset..offset + into.len()).fold(0, |done, part| done + part.copy_to(&mut into[done..]))
}

pub(super) fn to_vec(slices: &[VolatileSlice<'_>], range: Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; range.len()];
    read(slices, range.start, &mut bytes);
    bytes
}

pub(super) fn write(slices: &[VolatileSlice<'_>], mut bytes: &[u8]) {
    for part in parts(slices, 0..bytes.len()) {
        part.copy_from(bytes);
        bytes = &bytes[part.len()..];
    }
}

fn iovecs(slices: &[VolatileSlice<'_>], range: Range<usize>) -> impl Iterator<Item = libc::iovec> {
    parts(slices, range)
        .take(MAX_PARTS)
        .map(|part| libc::iovec { iov_base: part.ptr_guard_mut().as_ptr().cast(), iov_len: part.len() })
}

fn message(iovecs: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: a `msghdr` is pointers and integers, and all zeros means no address and no control data.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = iovecs.as_mut_ptr();
    message.msg_iovlen = iovecs.len() as _;
    message
}

fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Sends as much of `range` as the socket takes at once.
pub(super) fn send(
    socket: BorrowedFd<'_>,
    slices: &[VolatileSlice<'_>],
    range: Range<usize>,
) -> io::Result<usize> {
    let mut iovecs: Vec<_> = iovecs(slices, range).collect();
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: every iovec lies inside one of `slices`, which stay mapped while they are borrowed.
    count(unsafe { libc::sendmsg(socket.as_raw_fd(), &message(&mut iovecs), flags) })
}

/// Copies waiting bytes into `skipped` and then into `range`, leaving them in the socket.
pub(super) fn peek(
    socket: BorrowedFd<'_>,
    skipped: &mut [u8],
    slices: &[VolatileSlice<'_>],
    range: Range<usize>,
) -> io::Result<usize> {
    let first = libc::iovec { iov_base: skipped.as_mut_ptr().cast(), iov_len: skipped.len() };
    let mut iovecs: Vec<_> = std::iter::once(first).chain(iovecs(slices, range)).collect();
    let flags = libc::MSG_DONTWAIT | libc::MSG_PEEK;
    // SAFETY: the kernel writes only to `skipped`, which is borrowed mutably, and inside `slices`, which
    // stay mapped while they are borrowed and are only ever accessed as volatile memory.
    count(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message(&mut iovecs), flags) })
}

/// Makes the next peek start at the first unread byte, and each later one where the last ended.
/// TCP sockets can do this from Linux 6.9.
pub(super) fn rewind_peek(socket: BorrowedFd<'_>) -> bool {
    let offset: libc::c_int = 0;
    let (value, size) = ((&raw const offset).cast(), size_of_val(&offset) as libc::socklen_t);
    // SAFETY: `value` points at an integer of `size` bytes that outlives the call.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEEK_OFF, value, size) == 0 }
}
