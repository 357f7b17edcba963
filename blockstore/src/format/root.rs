//! The name of a whole disk at one instant.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::node::NodeRef;
use super::{Malformed, VERSION, ensure};
use crate::{BLOCK_SIZE, Error, PackId, Result};

/// The largest disk: 16 TiB.
pub const MAX_DISK_SIZE: u64 = 16 << 40;

/// A snapshot: a disk's size and the top of its tree. It serialises as its text, `v1-` and hex digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Root {
    pub(crate) size: u64,
    pub(crate) top: Option<NodeRef>,
    /// Packs with copies of what the last start read: one that lasts, and what has changed since.
    pub(crate) startup: [Option<PackId>; 2],
}

impl Root {
    /// A disk of zeros. It needs nothing stored.
    pub fn empty(size: u64) -> Result<Self> {
        Self { size: 0, top: None, startup: [None; 2] }.grown(size)
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The same disk with zeros added at its end. It needs nothing stored.
    pub fn grown(self, size: u64) -> Result<Self> {
        if size < self.size {
            Err(Error::Invalid(format!("a disk of {} bytes cannot shrink to {size}", self.size)))
        } else if size > MAX_DISK_SIZE {
            Err(Error::Invalid(format!("a disk of {size} bytes is over the limit of 16 TiB")))
        } else {
            Ok(Self { size, ..self })
        }
    }

    pub(crate) fn blocks(&self) -> u64 {
        self.size.div_ceil(BLOCK_SIZE)
    }

    fn parse(text: &str) -> Result<Self, Malformed> {
        const GARBLED: Malformed = Malformed::Damaged("it does not parse");
        let (version, digits) =
            text.strip_prefix('v').and_then(|text| text.split_once('-')).ok_or(GARBLED)?;
        match version.parse().map_err(|_| GARBLED)? {
            VERSION => {}
            other => return Err(Malformed::Version(other)),
        }
        let bytes = hex::decode(digits).map_err(|_| GARBLED)?;
        let (body, crc) = bytes.split_last_chunk().ok_or(GARBLED)?;
        ensure(crc32fast::hash(body) == u32::from_le_bytes(*crc), "its checksum is wrong")?;
        let (size, top, startup) = postcard::from_bytes(body).map_err(|_| GARBLED)?;
        let root = Self { size, top, startup };
        ensure(size <= MAX_DISK_SIZE && root.top.is_none_or(|top| top.is_valid()), "it is out of range")?;
        Ok(root)
    }
}

impl fmt::Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut body = postcard::to_stdvec(&(self.size, self.top, self.startup)).map_err(|_| fmt::Error)?;
        body.extend(crc32fast::hash(&body).to_le_bytes());
        write!(f, "v{VERSION}-{}", hex::encode(body))
    }
}

impl fmt::Debug for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Root {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).map_err(|problem| Error::malformed("the snapshot's root", problem))
    }
}

impl From<Root> for String {
    fn from(root: Root) -> Self {
        root.to_string()
    }
}

impl TryFrom<String> for Root {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
