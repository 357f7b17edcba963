//! What the API reads and writes. A request with a field that is not here is refused.

mod command_log;
mod commands;
mod daemon;
mod dashboard;
pub(crate) mod data_retention;
mod disks;
mod environments;
pub mod exec;
mod files;
mod health;
mod hosts;
mod images;
mod named;
mod network;
mod sandboxes;
mod snapshots;
pub mod teams;

pub use command_log::*;
pub use commands::*;
pub use daemon::*;
pub use dashboard::*;
pub use disks::*;
pub use environments::*;
pub use files::*;
pub use health::*;
pub use hosts::*;
pub use images::*;
pub use named::*;
pub use network::*;
pub use sandboxes::*;
use serde::{Deserialize, Deserializer, Serialize};
pub use snapshots::*;
use utoipa::ToSchema;

/// A delete repeats its target here.
pub const CONFIRM_HEADER: &str = "X-Ascii-Confirm-Delete";

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Success<T> {
    pub ok: bool,
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(flatten)]
    pub body: T,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub code: String,
    pub message: String,
    pub status: u16,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ErrorBody {
    pub ok: bool,
    #[serde(rename = "type")]
    pub kind: String,
    pub status: u16,
    pub code: String,
    pub message: String,
    pub request_id: String,
    pub retryable: bool,
    pub error: Problem,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PageInfo {
    pub next_cursor: Option<String>,
    pub has_more: bool,
    pub limit: u32,
}

impl PageInfo {
    pub(crate) fn new(next_cursor: Option<String>, limit: u32) -> Self {
        Self { has_more: next_cursor.is_some(), next_cursor, limit }
    }
}

/// One line of a long operation's stream: any number of `progress`, then `done` or `error`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Update<T> {
    Progress { message: String, percent: u8 },
    Done { result: T },
    Error { error: Problem },
}

/// For a field where null is not the same as absent.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}
