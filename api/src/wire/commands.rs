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

/// The name of the signal that ended a command. The numbers are the guest's, which is Linux.
pub(crate) fn signal_of(exit: Exit) -> Option<String> {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
                         TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    let Exit::Signal(number) = exit else { return None };
    let name = usize::from(number).checked_sub(1).and_then(|index| NAMES.split(' ').nth(index));
    Some(name.map_or(format!("SIG{number}"), |name| format!("SIG{name}")))
}

#[derive(Debug, Serialize, ToSchema)]
#[serde(untagged)]
pub enum CommandReply {
    Finished(CommandFinished),
    Started(CommandStarted),
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandFinished {
    /// Its record in the history, unless monitoring is off.
    pub command_id: Option<String>,
    pub signal: Option<String>,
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
    pub command_id: Option<String>,
    pub process_id: u64,
    pub pid: u32,
    pub command: String,
    pub started_at: Timestamp,
}

/// One line of a streamed command.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum CommandFrame {
    #[serde(rename_all = "camelCase")]
    Started {
        command_id: Option<String>,
    },
    Stdout {
        data: String,
    },
    Stderr {
        data: String,
    },
    Exit(Ending),
    Error {
        error: String,
        message: String,
        retryable: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProcessState {
    Running,
    Exited,
    /// Its machine ended before it did.
    Lost,
}

/// One line of an attached command.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum AttachFrame {
    #[serde(rename_all = "camelCase")]
    Attached {
        process_id: u64,
        stdout_offset: u64,
        stderr_offset: u64,
    },
    #[serde(rename_all = "camelCase")]
    Stdout {
        data: String,
        next_offset: u64,
    },
    #[serde(rename_all = "camelCase")]
    Stderr {
        data: String,
        next_offset: u64,
    },
    Heartbeat,
    #[serde(rename_all = "camelCase")]
    Exit {
        status: ProcessState,
        exit_code: Option<u8>,
        signal: Option<String>,
    },
    Error {
        error: String,
        message: String,
    },
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandStatus {
    pub success: bool,
    pub process_id: u64,
    pub pid: Option<u32>,
    pub status: ProcessState,
    pub signal: Option<String>,
    pub running: bool,
    pub exit_code: Option<u8>,
    pub stdout: String,
    pub stderr: String,
    /// Whether earlier output is left out.
    pub stdout_truncated: bool,
    pub stderr_truncated: bool,
    /// Where `stdout` starts, in bytes.
    pub stdout_offset: u64,
    pub stderr_offset: u64,
    /// The `stdoutOffset` of the next read.
    pub stdout_next_offset: u64,
    pub stderr_next_offset: u64,
    /// Whether another read would give more at once.
    pub more: bool,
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
