//! Turns the system's errors into [`Failure`]s that say what was being done.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use crate::protocol::{Failure, FailureKind, frame};

pub(super) type Result<T = ()> = std::result::Result<T, Failure>;

pub(super) trait Context<T> {
    fn context(self, doing: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, doing: impl Display) -> Result<T> {
        self.map_err(|error| failure(doing, &error.into()))
    }
}

pub(super) fn failure(doing: impl Display, error: &io::Error) -> Failure {
    let kind = match error.kind() {
        ErrorKind::NotFound => FailureKind::NotFound,
        ErrorKind::PermissionDenied => FailureKind::PermissionDenied,
        ErrorKind::AlreadyExists => FailureKind::AlreadyExists,
        ErrorKind::ConnectionRefused => FailureKind::ConnectionRefused,
        ErrorKind::InvalidInput
        | ErrorKind::InvalidData
        | ErrorKind::InvalidFilename
        | ErrorKind::IsADirectory
        | ErrorKind::NotADirectory
        | ErrorKind::DirectoryNotEmpty => FailureKind::Invalid,
        ErrorKind::OutOfMemory | ErrorKind::StorageFull | ErrorKind::WouldBlock => FailureKind::Exhausted,
        _ if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => FailureKind::Exhausted,
        _ => FailureKind::Other,
    };
    let text = error.to_string();
    Failure::new(kind, format!("{doing}: {}", text.split(" (os error").next().unwrap_or_default()))
}

pub(super) fn invalid(message: impl Into<String>) -> Failure {
    Failure::new(FailureKind::Invalid, message)
}

impl From<frame::Error> for Failure {
    fn from(error: frame::Error) -> Self {
        invalid(format!("the host sent {error}"))
    }
}

/// Reports on the console a failure that nobody is waiting to hear of.
pub(super) fn log<T>(result: Result<T>) {
    if let Err(failure) = result {
        use io::Write;
        let _ = writeln!(io::stderr(), "slipway-agent: {failure}");
    }
}
