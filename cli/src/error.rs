//! Why a verb failed, and the exit status for it.

use std::io;
use std::process::ExitCode;

use slipway_api::wire::Problem;
use slipway_control::describe;

use crate::{OWN_FAILURE, output};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}")]
    Usage(String),
    /// The daemon's own words.
    #[error("{}", .0.message)]
    Api(Problem),
    #[error("talking to the daemon")]
    Http(#[from] reqwest::Error),
    #[error("the daemon's reply could not be read")]
    Reply(#[from] serde_json::Error),
    #[error("the connection to the daemon broke off")]
    BrokeOff,
    #[error("{0}")]
    Daemon(String),
    #[error("{action}")]
    Io { action: String, source: io::Error },
    /// Whoever read standard output has gone.
    #[error("standard output was closed")]
    OutputClosed,
    #[error("interrupted by signal {0}")]
    Interrupted(u8),
    #[error("the setup of {id} failed: {why}")]
    Setup { id: String, why: String, exit: Option<u8> },
    #[error("{failed} of {of} failed")]
    Some { failed: usize, of: usize },
    #[error(transparent)]
    Control(#[from] slipway_control::Error),
    #[error(transparent)]
    Images(#[from] slipway_images::Error),
    #[error(transparent)]
    EmulatedHost(#[from] slipway_emulated_host::Error),
}

impl Error {
    /// For `map_err`: `action` reads like "reading notes.txt".
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Io { action: action.into(), source }
    }

    /// The API's code for it.
    pub(crate) fn code(&self) -> Option<&str> {
        if let Self::Api(problem) = self { Some(&problem.code) } else { None }
    }

    pub(crate) fn print(&self) {
        let hint = match self.code() {
            Some("not_found") if self.to_string().starts_with("there is no sandbox") => {
                ": see `slipway ls --all`"
            }
            Some("unauthorized" | "api_key_expired") => ": check SLIPWAY_TOKEN",
            _ => "",
        };
        output::notice(&format!("{}{hint}", describe(self)));
    }

    /// Prints it. `passes_status` is for a verb that otherwise exits as a guest's command did.
    pub(crate) fn report(&self, passes_status: bool) -> ExitCode {
        let status = match (self, self.code()) {
            (Self::OutputClosed, _) => return (128 + libc::SIGPIPE as u8).into(),
            (Self::Interrupted(signal), _) => return (128 + signal).into(),
            (_, Some("program_not_found")) if passes_status => 127,
            (_, Some("cannot_run")) if passes_status => 126,
            _ if passes_status => OWN_FAILURE,
            (Self::Usage(_), _) => 2,
            (Self::Setup { exit: Some(exit), .. }, _) => *exit,
            _ => 1,
        };
        self.print();
        status.into()
    }
}

/// Prints each failure among several outcomes, and fails if there was one. A lone failure is passed on.
pub(crate) fn all(outcomes: Vec<Result<()>>) -> Result<()> {
    let of = outcomes.len();
    let mut failures: Vec<Error> = outcomes.into_iter().filter_map(Result::err).collect();
    if of == 1 || failures.is_empty() {
        return failures.pop().map_or(Ok(()), Err);
    }
    failures.iter().for_each(Error::print);
    Err(Error::Some { failed: failures.len(), of })
}
