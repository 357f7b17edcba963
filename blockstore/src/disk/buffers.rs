//! The caller's memory for one request, which can be cut into pieces.

#![expect(unsafe_code, reason = "guest memory is reached through raw pointers, never references")]

use libc::iovec;

/// Memory that stays valid while this exists.
#[derive(Clone)]
pub(super) struct Buffers {
    parts: Parts,
    len: u64,
}

#[derive(Clone)]
enum Parts {
    /// The usual case, which needs no allocation.
    One(iovec),
    Many(Vec<iovec>),
}

// SAFETY: these are only addresses, and whoever made them keeps the memory valid for any thread.
unsafe impl Send for Buffers {}

/// The kernel's limit on the parts of one read or write.
pub(super) const MAX_PARTS: usize = 1024;

impl Buffers {
    /// # Safety
    /// The memory must stay valid for as long as the result, or any piece of it, is in use. It must be
    /// writable if it is read into or zeroed.
    pub(super) unsafe fn new(parts: &[iovec]) -> Self {
        let len = parts.iter().fold(0u64, |len, part| len.saturating_add(part.iov_len as u64));
        let parts = match parts {
            [one] => Parts::One(*one),
            _ => Parts::Many(parts.iter().filter(|part| part.iov_len > 0).copied().collect()),
        };
        Self { parts, len }
    }

    /// Up to a block of zeros, to be written from.
    pub(super) fn zeros(len: u64) -> Self {
        static ZEROS: [u8; crate::BLOCK] = [0; crate::BLOCK];
        let part = iovec { iov_base: ZEROS.as_ptr().cast_mut().cast(), iov_len: ZEROS[..len as usize].len() };
        Self { parts: Parts::One(part), len }
    }

    pub(super) fn empty() -> Self {
        Self { parts: Parts::Many(Vec::new()), len: 0 }
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn parts(&self) -> &[iovec] {
        match &self.parts {
            Parts::One(one) => std::slice::from_ref(one),
            Parts::Many(many) => many,
        }
    }

    /// Cuts off the first `len` bytes, or all that there are.
    pub(super) fn take(&mut self, len: u64) -> Self {
        if len >= self.len {
            return std::mem::replace(self, Self::empty());
        }
        let cut = |part: &mut iovec, len: usize| {
            let head = iovec { iov_base: part.iov_base, iov_len: len };
            *part = iovec { iov_base: part.iov_base.wrapping_byte_add(len), iov_len: part.iov_len - len };
            head
        };
        self.len -= len;
        let parts = match &mut self.parts {
            Parts::One(one) => Parts::One(cut(one, len as usize)),
            Parts::Many(many) if many[0].iov_len as u64 == len => Parts::One(many.remove(0)),
            Parts::Many(many) if many[0].iov_len as u64 > len => Parts::One(cut(&mut many[0], len as usize)),
            Parts::Many(many) => {
                let (mut whole, mut left) = (0, len as usize);
                while many[whole].iov_len <= left {
                    left -= many[whole].iov_len;
                    whole += 1;
                }
                let mut head: Vec<_> = many.drain(..whole).collect();
                head.extend((left > 0).then(|| cut(&mut many[0], left)));
                Parts::Many(head)
            }
        };
        Self { parts, len }
    }

    /// One list that covers the memory of all these, which must outlive it.
    pub(super) fn join<'a>(all: impl Iterator<Item = &'a Self>) -> Self {
        let parts: Vec<_> = all.flat_map(Self::parts).copied().collect();
        Self { len: parts.iter().map(|part| part.iov_len as u64).sum(), parts: Parts::Many(parts) }
    }

    /// Copies this to the start of `bytes`, which must be long enough.
    pub(super) fn copy_to(&self, mut bytes: &mut [u8]) {
        for part in self.parts() {
            let to = bytes.split_off_mut(..part.iov_len).expect("it has room");
            // SAFETY: `new` was promised that the part is valid, and `to` is as long and is borrowed apart.
            unsafe { to.as_mut_ptr().copy_from_nonoverlapping(part.iov_base.cast(), to.len()) };
        }
    }

    /// Fills this from the start of `bytes`, which must be long enough.
    pub(super) fn fill_from(self, mut bytes: &[u8]) {
        for part in self.parts() {
            let from = bytes.split_off(..part.iov_len).expect("it has enough");
            // SAFETY: only the buffers of reads come here, and `new` was promised that those are writable.
            unsafe { part.iov_base.cast::<u8>().copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        }
    }

    pub(super) fn fill_with_zeros(self) {
        for part in self.parts() {
            // SAFETY: only the buffers of reads come here, and `new` was promised that those are writable.
            unsafe { part.iov_base.cast::<u8>().write_bytes(0, part.iov_len) };
        }
    }
}
