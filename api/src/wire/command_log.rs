//! The history of commands, and the processes of a sandbox.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_control::LoggedCommand;
pub use slipway_control::{CommandMode, CommandState, OutputStream};
use utoipa::ToSchema;

use super::{ContentEncoding, signal_of};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandRecord {
    pub command_id: String,
    pub sandbox_id: String,
    /// Its first 64 KiB.
    pub command: String,
    pub cwd: Option<String>,
    pub mode: CommandMode,
    pub process_id: Option<u64>,
    pub status: CommandState,
    pub exit_code: Option<u8>,
    pub signal: Option<String>,
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
    /// Whether some of its output was not kept.
    pub output_truncated: bool,
    /// Always 0: each run has a record of its own.
    pub repeat_count: u32,
    pub started_at: Timestamp,
    pub finished_at: Option<Timestamp>,
}

impl From<LoggedCommand> for CommandRecord {
    fn from(logged: LoggedCommand) -> Self {
        Self {
            command_id: logged.id,
            sandbox_id: logged.sandbox,
            command: logged.command,
            cwd: logged.cwd,
            mode: logged.mode,
            process_id: logged.process,
            status: logged.state,
            exit_code: logged.exit.map(|exit| exit.shell_status()),
            signal: logged.exit.and_then(signal_of),
            stdout_bytes: logged.outputs[0].written,
            stderr_bytes: logged.outputs[1].written,
            output_truncated: logged.outputs.iter().any(|count| count.kept < count.written),
            repeat_count: 0,
            started_at: logged.started_at,
            finished_at: logged.finished_at,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandList {
    pub commands: Vec<CommandRecord>,
    pub next_cursor: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OneCommand {
    pub command: CommandRecord,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandLogs {
    pub command_id: String,
    pub stream: OutputStream,
    /// Past the one that was asked for where output was not kept.
    pub offset: u64,
    pub next_offset: u64,
    pub size: u64,
    pub encoding: ContentEncoding,
    pub data: String,
    pub done: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandStopped {
    pub process_id: u64,
    pub running: bool,
    /// False if it had ended already.
    pub signaled: bool,
    pub command: Option<CommandRecord>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct GuestProcess {
    pub pid: u32,
    pub parent_pid: u32,
    pub user: String,
    pub command: String,
    #[serde(rename = "memoryMB")]
    pub memory_mb: f64,
    pub cpu_seconds: f64,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProcessList {
    /// False, with no processes, if the sandbox is not running.
    pub live: bool,
    pub sampled_at: Option<Timestamp>,
    pub total: u32,
    /// The 500 largest in memory.
    pub processes: Vec<GuestProcess>,
}
