//! Requests and replies as they are sent. Names and numbers are those of NBD's `proto.md`; all is big-endian.

use super::pool::Buffer;
use crate::{Extent, IoError};

pub(super) const REQUEST_BYTES: usize = 28;
/// The most that one request reads or writes, which is what clients assume when they do not ask.
pub(super) const MAX_PAYLOAD: u32 = 32 << 20;
/// The id of `base:allocation`, the only metadata context.
pub(super) const ALLOCATION: u32 = 1;

const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_REPLY_MAGIC: u32 = 0x668e_33ef;

pub(super) const FLAG_FUA: u16 = 1 << 0;
const FLAG_NO_HOLE: u16 = 1 << 1;
const FLAG_DF: u16 = 1 << 2;
pub(super) const FLAG_REQ_ONE: u16 = 1 << 3;
const FLAG_FAST_ZERO: u16 = 1 << 4;

const REPLY_FLAG_DONE: u16 = 1;
const REPLY_TYPE_NONE: u16 = 0;
const REPLY_TYPE_OFFSET_DATA: u16 = 1;
const REPLY_TYPE_BLOCK_STATUS: u16 = 5;
const REPLY_TYPE_ERROR: u16 = 1 << 15 | 1;
const STATE_HOLE_AND_ZERO: u32 = 0b11;

const EIO: u32 = 5;
const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;

/// Takes fields from the front of a message.
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

impl<'a> Fields<'a> {
    pub(super) fn next<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    pub(super) fn u16(&mut self) -> Option<u16> {
        self.next().map(u16::from_be_bytes)
    }

    pub(super) fn u32(&mut self) -> Option<u32> {
        self.next().map(u32::from_be_bytes)
    }

    pub(super) fn u64(&mut self) -> Option<u64> {
        self.next().map(u64::from_be_bytes)
    }

    /// A length, and that many bytes.
    pub(super) fn string(&mut self) -> Option<&'a [u8]> {
        let len = self.u32()? as usize;
        self.0.split_off(..len)
    }
}

/// What the handshake settled.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Terms {
    pub(super) structured: bool,
    pub(super) allocation: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Command {
    Read,
    Write,
    Disconnect,
    Flush,
    Trim,
    WriteZeroes,
    BlockStatus,
    Unknown,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Request {
    pub(super) command: Command,
    pub(super) flags: u16,
    pub(super) offset: u64,
    pub(super) len: u32,
    cookie: u64,
    terms: Terms,
}

impl Request {
    /// `None` if it is no request, so that nothing after it can be trusted to be one.
    pub(super) fn parse(bytes: &[u8], terms: Terms) -> Option<Self> {
        let mut fields = Fields(bytes);
        fields.u32().filter(|&magic| magic == REQUEST_MAGIC)?;
        let flags = fields.u16()?;
        let command = match fields.u16()? {
            0 => Command::Read,
            1 => Command::Write,
            2 => Command::Disconnect,
            3 => Command::Flush,
            4 => Command::Trim,
            6 => Command::WriteZeroes,
            7 => Command::BlockStatus,
            _ => Command::Unknown,
        };
        Some(Self { command, flags, cookie: fields.u64()?, offset: fields.u64()?, len: fields.u32()?, terms })
    }

    /// The memory that serving it takes.
    pub(super) fn payload(&self) -> usize {
        let moves_data = matches!(self.command, Command::Read | Command::Write) && self.len <= MAX_PAYLOAD;
        if moves_data { self.len as usize } else { 0 }
    }

    pub(super) fn changes_disk(&self) -> bool {
        matches!(self.command, Command::Write | Command::Trim | Command::WriteZeroes)
    }

    /// The error for a request that is not to be served.
    pub(super) fn refusal(&self, size: u64) -> Option<Reply> {
        let allowed = FLAG_FUA
            | match self.command {
                Command::Read if self.terms.structured => FLAG_DF,
                Command::WriteZeroes => FLAG_NO_HOLE | FLAG_FAST_ZERO,
                Command::BlockStatus => FLAG_REQ_ONE,
                _ => 0,
            };
        let outside = self.offset.checked_add(self.len.into()).is_none_or(|end| end > size);
        let (errno, why) = match self.command {
            Command::Unknown => (EINVAL, "the command is not supported"),
            _ if self.flags & !allowed != 0 => (EINVAL, "a flag does not suit the command"),
            Command::Flush => return None,
            Command::Read if self.len > MAX_PAYLOAD => (EINVAL, "a read is at most 32 MiB"),
            Command::BlockStatus if !self.terms.allocation => (EINVAL, "no metadata context was selected"),
            Command::BlockStatus if self.len == 0 => (EINVAL, "the range is empty"),
            Command::Write | Command::WriteZeroes if outside => {
                (ENOSPC, "it reaches past the end of the disk")
            }
            _ if outside => (EINVAL, "it reaches past the end of the disk"),
            _ => return None,
        };
        Some(self.error(errno, why))
    }

    pub(super) fn failed(&self, error: IoError) -> Reply {
        let errno = match error {
            IoError::OutOfRange => EINVAL,
            IoError::NoSpace => ENOSPC,
            IoError::Unavailable | IoError::Failed(_) => EIO,
        };
        self.error(errno, &error.to_string())
    }

    fn error(&self, errno: u32, why: &str) -> Reply {
        if !self.terms.structured {
            return self.simple(errno, Body::None);
        }
        let body = [&errno.to_be_bytes()[..], &(why.len() as u16).to_be_bytes(), why.as_bytes()].concat();
        self.chunk(REPLY_TYPE_ERROR, &[], Body::Bytes(body))
    }

    /// With the data, if it is a read of any.
    pub(super) fn done(&self, data: Option<Buffer>) -> Reply {
        match (data, self.terms.structured && self.command == Command::Read) {
            (Some(data), true) => {
                self.chunk(REPLY_TYPE_OFFSET_DATA, &self.offset.to_be_bytes(), Body::Data(data))
            }
            (None, true) => self.chunk(REPLY_TYPE_NONE, &[], Body::None),
            (data, false) => self.simple(0, data.map_or(Body::None, Body::Data)),
        }
    }

    pub(super) fn status(&self, extents: &[Extent]) -> Reply {
        let fields = |extent: &Extent| [extent.len as u32, if extent.hole { STATE_HOLE_AND_ZERO } else { 0 }];
        let body = extents.iter().flat_map(fields).flat_map(u32::to_be_bytes).collect();
        self.chunk(REPLY_TYPE_BLOCK_STATUS, &ALLOCATION.to_be_bytes(), Body::Bytes(body))
    }

    fn simple(&self, errno: u32, body: Body) -> Reply {
        Reply::new(
            &[&SIMPLE_REPLY_MAGIC.to_be_bytes(), &errno.to_be_bytes(), &self.cookie.to_be_bytes()],
            body,
        )
    }

    /// Every structured reply is one chunk, so a read is never fragmented.
    fn chunk(&self, kind: u16, first: &[u8], body: Body) -> Reply {
        let len = (first.len() + body.bytes().len()) as u32;
        let head = [
            &STRUCTURED_REPLY_MAGIC.to_be_bytes()[..],
            &REPLY_FLAG_DONE.to_be_bytes(),
            &kind.to_be_bytes(),
            &self.cookie.to_be_bytes(),
            &len.to_be_bytes(),
            first,
        ];
        Reply::new(&head, body)
    }
}

pub(super) enum Body {
    None,
    Data(Buffer),
    Bytes(Vec<u8>),
}

impl Body {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::None => &[],
            Self::Data(data) => data,
            Self::Bytes(bytes) => bytes,
        }
    }
}

pub(super) struct Reply {
    head: [u8; 28],
    head_len: usize,
    pub(super) body: Body,
}

impl Reply {
    pub(super) fn new(fields: &[&[u8]], body: Body) -> Self {
        let (mut head, mut head_len) = ([0; 28], 0);
        for field in fields {
            head[head_len..][..field.len()].copy_from_slice(field);
            head_len += field.len();
        }
        Self { head, head_len, body }
    }

    pub(super) fn parts(&self) -> [&[u8]; 2] {
        [&self.head[..self.head_len], self.body.bytes()]
    }

    pub(super) fn len(&self) -> usize {
        self.head_len + self.body.bytes().len()
    }
}
