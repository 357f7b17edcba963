//! What can go wrong while building an image.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{doing} {}", path.display())]
    Io { doing: &'static str, path: PathBuf, source: io::Error },
    #[error("there is no folder for the cache: set SLIPWAY_CACHE or HOME")]
    NoCache,
    #[error(
        "mmdebstrap is not installed, and slipway needs it to fetch Debian: run `sudo apt-get install mmdebstrap \
         uidmap`, or take a bundle with `slipway image update --from FILE`"
    )]
    NoMmdebstrap,
    #[error(
        "building an image without root needs user namespaces, the `uidmap` package, and a range for this \
         user in /etc/subuid and /etc/subgid: {0}"
    )]
    NoUserNamespace(String),
    #[error("{program} failed: {output}")]
    Program { program: &'static str, output: String },
    #[error("Debian's kernel package is not as expected: {0}")]
    Kernel(String),
    /// The fault is in what the user gave.
    #[error("{0}")]
    BadImage(String),
    #[error("packing an image")]
    Pack(#[source] slipway_blockstore::Error),
    /// The registry could not be reached, or refused.
    #[error("{0}")]
    Registry(String),
    /// The process that builds for the emulated host failed, or went away.
    #[error("{0}")]
    Builder(String),
    #[error("{0} is not in the cache")]
    NotCached(String),
}

impl Error {
    /// This error and its sources, on one line.
    pub(crate) fn chain(error: &dyn std::error::Error) -> String {
        let causes = std::iter::successors(Some(error), |error| error.source());
        causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
    }
}

pub(crate) trait At<T> {
    fn at(self, doing: &'static str, path: impl AsRef<Path>) -> Result<T, Error>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, doing: &'static str, path: impl AsRef<Path>) -> Result<T, Error> {
        self.map_err(|source| Error::Io { doing, path: path.as_ref().to_owned(), source })
    }
}

pub(crate) fn bad(why: impl Into<String>) -> Error {
    Error::BadImage(why.into())
}

/// The start of a name that came from an image or a registry.
pub(crate) fn shown(name: &[u8]) -> String {
    String::from_utf8_lossy(&name[..name.len().min(200)]).into_owned()
}
