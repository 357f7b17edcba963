//! Safe calls that wait for their result, for tools and tests.

#![expect(unsafe_code, reason = "borrowed slices are lent to the ring")]

use libc::iovec;

use super::{Disk, IoError, Op};

/// Each of these panics if another request is in flight.
impl Disk {
    pub fn read_at(&mut self, offset: u64, bytes: &mut [u8]) -> Result<(), IoError> {
        let buffers = &[iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() }];
        self.run(Op::Read { offset, buffers })
    }

    pub fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<(), IoError> {
        let buffers = &[iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() }];
        self.run(Op::Write { offset, buffers })
    }

    pub fn flush(&mut self) -> Result<(), IoError> {
        self.run(Op::Flush)
    }

    pub fn discard(&mut self, offset: u64, len: u64) -> Result<(), IoError> {
        self.run(Op::Discard { offset, len })
    }

    pub fn write_zeroes(&mut self, offset: u64, len: u64) -> Result<(), IoError> {
        self.run(Op::WriteZeroes { offset, len })
    }

    fn run(&mut self, op: Op<'_>) -> Result<(), IoError> {
        assert_eq!(self.in_flight(), 0, "a blocking call would swallow the results of other requests");
        let mut outcome = Ok(());
        // SAFETY: the callers above hold their borrows until `drain` has reported the request.
        unsafe { self.submit(0, op) };
        self.drain(|_, result| outcome = result);
        outcome
    }
}
