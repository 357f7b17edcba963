//! Reduces every failure to a status, a code and a message, in Boat's envelope.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use slipway_blockstore::ErrorKind;
use slipway_control::{Error, Refusal, describe};
use slipway_guest_agent::client;
use slipway_guest_agent::protocol::FailureKind;

use crate::wire::{ErrorBody, Problem};

tokio::task_local! {
    pub(crate) static REQUEST_ID: String;
}

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into() }
    }

    pub(crate) fn invalid(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    /// Also for a failure that comes after the status has been sent, inside a stream.
    pub(crate) fn problem(self) -> Problem {
        Problem { code: self.code.into(), message: self.message, status: self.status.as_u16() }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        if self.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("{}", self.message);
        }
        let status = self.status;
        let body = ErrorBody {
            ok: false,
            kind: "sandbox.error".into(),
            request_id: REQUEST_ID.try_with(String::clone).unwrap_or_default(),
            retryable: self.code == "boat_starting",
            status: status.as_u16(),
            code: self.code.into(),
            message: self.message.clone(),
            error: self.problem(),
        };
        (status, axum::Json(body)).into_response()
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::Agent(error) => return error.into(),
            Error::Refused { refusal, code, .. } => (status_of(refusal), code),
            Error::Store(ref error) => match error.kind() {
                ErrorKind::Invalid => (StatusCode::BAD_REQUEST, "invalid_request"),
                ErrorKind::NotFound => (StatusCode::NOT_FOUND, "not_found"),
                ErrorKind::Conflict | ErrorKind::Refused => (StatusCode::CONFLICT, "store_refused"),
                ErrorKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
                ErrorKind::NoSpace => (StatusCode::INSUFFICIENT_STORAGE, "out_of_space"),
                ErrorKind::Damaged => (StatusCode::CONFLICT, "store_damaged"),
                ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
            },
            _ if error.is_database_away() => (StatusCode::SERVICE_UNAVAILABLE, "database_unavailable"),
            Error::Files(_) => (StatusCode::CONFLICT, "snapshot_unreadable"),
            Error::Fenced { .. } => (StatusCode::CONFLICT, "sandbox_moved"),
            Error::Ended(_) | Error::Silent { .. } | Error::Machine(slipway_vmm::Error::Gone) => {
                (StatusCode::CONFLICT, "machine_not_running")
            }
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
        };
        Self::new(status, code, describe(&error))
    }
}

fn status_of(refusal: Refusal) -> StatusCode {
    match refusal {
        Refusal::Invalid => StatusCode::BAD_REQUEST,
        Refusal::Unauthorized => StatusCode::UNAUTHORIZED,
        Refusal::Unpaid => StatusCode::PAYMENT_REQUIRED,
        Refusal::TooMany => StatusCode::TOO_MANY_REQUESTS,
        Refusal::Forbidden => StatusCode::FORBIDDEN,
        Refusal::NotFound => StatusCode::NOT_FOUND,
        Refusal::Conflict => StatusCode::CONFLICT,
        Refusal::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
    }
}

impl From<client::Error> for ApiError {
    fn from(error: client::Error) -> Self {
        let Some(kind) = error.kind() else {
            let message = format!(
                "the sandbox stopped answering, so it may have stopped or restarted: {}",
                describe(&error)
            );
            return Self::new(StatusCode::CONFLICT, "machine_not_running", message);
        };
        let code = match kind {
            FailureKind::UnknownCommand => {
                return Self::new(StatusCode::NOT_FOUND, "not_found", describe(&error));
            }
            FailureKind::ProgramNotFound => "program_not_found",
            FailureKind::CannotRun => "cannot_run",
            FailureKind::BadCwd => "invalid_cwd",
            FailureKind::UnknownUser => "unknown_user",
            FailureKind::OutsideConfinement => "invalid_path",
            _ => "sandbox_direct_failed",
        };
        Self::invalid(code, describe(&error))
    }
}
