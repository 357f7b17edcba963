//! Why a file system could not be read.

use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the disk holds no ext4 file system")]
    NotExt4,
    #[error("the file system uses {0}, which can be read only from inside a sandbox")]
    Unsupported(&'static str),
    #[error("the file system is damaged: {part} {problem}")]
    Damaged { part: Part, problem: &'static str },
    #[error("the file system is past a limit: {0}")]
    TooLarge(&'static str),
    #[error("{path}: {problem}")]
    Path { path: String, problem: &'static str },
    #[error("{0}: No such file or directory")]
    NotFound(String),
    #[error("reading the disk")]
    Read(#[source] io::Error),
    #[error("writing the archive")]
    Write(#[source] io::Error),
    #[error("nobody is waiting for the result any more")]
    Cancelled,
}

/// Where damage was found.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub enum Part {
    #[error("its superblock")]
    Superblock,
    #[error("its journal")]
    Journal,
    #[error("block {0}")]
    Block(u64),
    #[error("inode {0}")]
    Inode(u32),
}

impl Part {
    pub(crate) fn damaged(self, problem: &'static str) -> Error {
        Error::Damaged { part: self, problem }
    }

    pub(crate) fn ensure(self, holds: bool, problem: &'static str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.damaged(problem)) }
    }
}

pub(crate) fn limit(holds: bool, what: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::TooLarge(what)) }
}
