//! What can go wrong, and the few kinds that a client can tell apart.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request was turned down. Nothing changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// The request has to change.
    Invalid,
    Unauthorized,
    /// The wallet does not cover it.
    Unpaid,
    Forbidden,
    NotFound,
    /// Its target is in a state that does not allow it.
    Conflict,
    /// A limit on how many, or how fast, has been reached.
    TooMany,
    /// The same request may work later.
    Unavailable,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `code` is the API's stable name for the case.
    #[error("{message}")]
    Refused { refusal: Refusal, code: &'static str, message: String },
    #[error("{path}: {problem}")]
    Settings { path: String, problem: String },
    #[error("{action} {path}")]
    File { action: &'static str, path: PathBuf, source: io::Error },
    #[error("using the database")]
    Database(#[source] sqlx::Error),
    #[error("connecting to {url}")]
    Connecting { url: String, source: sqlx::Error },
    #[error(
        "the database was changed by a later slipway (it has the migration `{migration}`): upgrade this one"
    )]
    NewerDatabase { migration: String },
    #[error("reading a record from the database")]
    Record(#[from] serde_json::Error),
    #[error("sandbox {id} has been deleted or has moved on, so this copy of its disk is not saved")]
    Fenced { id: String },
    #[error("the guest did not {task} within {seconds} s")]
    Silent { task: &'static str, seconds: u64 },
    #[error("the guest's last writes do not fit on the host: No space left on device")]
    HostFull,
    #[error("the guest went on taking memory, and the host had none left")]
    Insatiable,
    #[error("the machine ended: {0}")]
    Ended(slipway_vmm::Exit),
    #[error("using saved memory")]
    Memory(#[source] io::Error),
    #[error("starting an NBD server")]
    Serving(#[source] io::Error),
    #[error("connecting the guest's network")]
    Network(#[source] io::Error),
    #[error(transparent)]
    Store(#[from] slipway_blockstore::Error),
    #[error(transparent)]
    Machine(#[from] slipway_vmm::Error),
    #[error(transparent)]
    Agent(#[from] slipway_guest_agent::client::Error),
    #[error(transparent)]
    Image(#[from] slipway_images::Error),
    #[error(transparent)]
    Files(slipway_ext4::Error),
    #[error("a background task failed")]
    Task(#[from] tokio::task::JoinError),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        const NOT_TEXT: &str = "22021";
        match error.as_database_error().and_then(|error| error.code()) {
            Some(code) if code == NOT_TEXT => Self::invalid("invalid_request", "a name or an id holds a NUL"),
            _ => Self::Database(error),
        }
    }
}

impl Error {
    /// Whether the database is away or busy, so that the same request may work later.
    pub fn is_database_away(&self) -> bool {
        // PostgreSQL's classes: connection, transaction rolled back, resources, operator intervention.
        const PASSING: [&str; 5] = ["08", "25P03", "40", "53", "57"];
        match self {
            Self::Database(sqlx::Error::Database(error)) => error
                .code()
                .is_some_and(|code| code.len() == 5 && PASSING.iter().any(|class| code.starts_with(class))),
            Self::Database(error) => matches!(error, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut),
            _ => false,
        }
    }

    pub fn refused(refusal: Refusal, code: &'static str, message: impl Into<String>) -> Self {
        Self::Refused { refusal, code, message: message.into() }
    }

    pub fn invalid(code: &'static str, message: impl Into<String>) -> Self {
        Self::refused(Refusal::Invalid, code, message)
    }

    pub fn conflict(code: &'static str, message: impl Into<String>) -> Self {
        Self::refused(Refusal::Conflict, code, message)
    }

    pub fn not_found(what: &str, name: &str) -> Self {
        Self::refused(Refusal::NotFound, "not_found", format!("there is no {what} {name:?}"))
    }

    /// For `map_err`: `action` reads like "reading".
    pub fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::File { action, path: path.to_owned(), source }
    }
}

/// An error and its causes, on one line.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.ends_with(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
