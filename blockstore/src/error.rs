//! What can go wrong in the store, and the few kinds that a caller acts on.

use std::io;
use std::path::{Path, PathBuf};

use crate::PackId;
use crate::format::Malformed;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{action} {}", path.display())]
    File { action: &'static str, path: PathBuf, source: io::Error },
    #[error("{action}")]
    System { action: &'static str, source: io::Error },
    #[error("{action} {object} in the bucket")]
    Bucket { action: &'static str, object: String, source: Box<object_store::Error> },
    #[error("{object} is missing from the bucket")]
    Missing { object: String },
    #[error("pack {0} is not in the database: its snapshot was deleted, or belongs to another store")]
    UnknownPack(PackId),
    #[error("using the list of packs in the database")]
    Catalog(#[source] BoxError),
    #[error("{what} is damaged: {problem}")]
    Damaged { what: String, problem: &'static str },
    #[error("{what} has format version {found}, and this release reads version {supported}")]
    Version { what: String, found: u16, supported: u16 },
    #[error("the key in {} is not the one that this bucket was encrypted with", .0.display())]
    WrongKey(PathBuf),
    #[error("the bucket is encrypted and its key file {} is missing: put the exported key there", .0.display())]
    MissingKey(PathBuf),
    #[error("the bucket is not this home's: {0}")]
    NotOwner(String),
    #[error("disk {0} is in use")]
    InUse(String),
    #[error("disk {0} was discarded")]
    Discarded(String),
    #[error("disk {0} stopped before its last writes were sealed; what it had flushed can still be saved")]
    Interrupted(String),
    #[error("disk {0} keeps overlays open that it was told to close, and gets no more")]
    Hoarding(String),
    #[error("disk {id} has {queued} saves waiting for the bucket, which is the limit: stop it, then save it")]
    Backlog { id: String, queued: usize },
    #[error("the save took so long that its packs were released for collection: save again")]
    Expired,
}

/// What the caller should do about an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// Fix the request.
    Invalid,
    NotFound,
    /// Something else has it, or got there first.
    Conflict,
    /// The bucket or the database did not answer. Try again.
    Unavailable,
    /// The host's disk is full. Nothing was lost.
    NoSpace,
    /// Stored bytes are missing or wrong.
    Damaged,
    /// Going on would be unsafe: another version, key or owner. An operator must act.
    Refused,
    Internal,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            _ if self.is_out_of_space() => ErrorKind::NoSpace,
            Self::Invalid(_) => ErrorKind::Invalid,
            Self::Discarded(_) => ErrorKind::NotFound,
            Self::InUse(_)
            | Self::Interrupted(_)
            | Self::Hoarding(_)
            | Self::Backlog { .. }
            | Self::Expired => ErrorKind::Conflict,
            Self::Bucket { .. } | Self::Catalog(_) => ErrorKind::Unavailable,
            Self::Missing { .. } | Self::UnknownPack(_) | Self::Damaged { .. } => ErrorKind::Damaged,
            Self::Version { .. } | Self::WrongKey(_) | Self::MissingKey(_) | Self::NotOwner(_) => {
                ErrorKind::Refused
            }
            Self::File { .. } | Self::System { .. } => ErrorKind::Internal,
        }
    }

    fn causes(&self) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
        std::iter::successors(Some(self as &dyn std::error::Error), |error| error.source())
    }

    fn is_out_of_space(&self) -> bool {
        self.causes()
            .filter_map(|cause| cause.downcast_ref::<io::Error>())
            .any(|cause| matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
    }

    /// This error and its causes, on one line.
    pub fn report(&self) -> String {
        self.causes().map(ToString::to_string).fold(String::new(), |line, cause| match line.as_str() {
            "" => cause,
            _ if line.contains(&cause) => line,
            _ => format!("{line}: {cause}"),
        })
    }

    pub(crate) fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::File { action, path: path.into(), source }
    }

    pub(crate) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::System { action, source }
    }

    pub(crate) fn malformed(what: impl ToString, problem: Malformed) -> Self {
        let what = what.to_string();
        match problem {
            Malformed::Damaged(problem) => Self::Damaged { what, problem },
            Malformed::Version(found) => Self::Version { what, found, supported: crate::format::VERSION },
        }
    }
}
