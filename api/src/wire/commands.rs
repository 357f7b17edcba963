//! Commands as Boat runs them, with output as text.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_control::Pairs;
use slipway_guest_agent::protocol::Exit;
use utoipa::ToSchema;

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct CommandRequest {
    /// A line for the shell.
    pub command: Option<String>,
    /// In place of `command`: a program and its arguments, with no shell.
    pub argv: Option<Vec<String>>,
    pub cwd: Option<String>,
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
    pub env: Option<Pairs>,
    pub stdin: Option<String>,
    pub user: Option<String>,
    /// 1 to 600, and 30 by default. It does not apply to a detached command.
    pub timeout_seconds: Option<i64>,
    /// A limit of any length that applies to a detached command too.
    pub kill_after_milliseconds: Option<u64>,
    pub detached: Option<bool>,
    pub stream: Option<bool>,
}

/// How a command ended.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Ending {
    pub success: bool,
    /// As a shell reports it: 128 + N for signal N, and 124 for a timeout.
    pub exit_code: u8,
    pub timed_out: bool,
}

impl From<Exit> for Ending {
    fn from(exit: Exit) -> Self {
        let exit_code = exit.shell_status();
        Self { success: exit_code == 0, exit_code, timed_out: matches!(exit, Exit::TimedOut) }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandFinished {
    #[serde(flatten)]
    pub ending: Ending,
    pub stdout: String,
    pub stderr: String,
    pub stdout_truncated: bool,
    pub stderr_truncated: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandStarted {
    pub success: bool,
    pub process_id: u64,
    pub pid: u32,
    pub command: String,
    pub started_at: Timestamp,
}

/// One line of a streamed command.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum CommandFrame {
    Started,
    Stdout { data: String },
    Stderr { data: String },
    Exit(Ending),
    Error { error: String, message: String, retryable: bool },
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandStatus {
    pub success: bool,
    pub process_id: u64,
    pub status: String,
    pub running: bool,
    pub exit_code: Option<u8>,
    pub stdout: String,
    pub stderr: String,
    /// Whether earlier output is left out.
    pub stdout_truncated: bool,
    pub stderr_truncated: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalRequest {
    pub signal: i32,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Signalled {
    pub process_id: u64,
}
