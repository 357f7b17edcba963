//! The history of a sandbox's commands, and their output.
//!
//! A command never waits for it: `recording` notes what happens in memory, and `writer` stores that a moment
//! later. A reader has it stored first, so it sees everything that has happened.

mod erasing;
mod recording;
mod writer;

use std::collections::HashMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use slipway_guest_agent::protocol::Exit;
use sqlx::Row;
use tokio_util::sync::CancellationToken;

pub use self::recording::Recording;
use crate::lookup::Select;
use crate::{Caller, Control, Error, Page, Paging, Result, Sandbox};

/// How much of the beginning of each output is kept.
const MAX_OUTPUT: u64 = 8 << 20;

#[derive(Default)]
pub(crate) struct CommandLog {
    unwritten: writer::Unwritten,
    /// The detached commands that are being recorded. Each token is cancelled when that ends.
    followed: Mutex<HashMap<String, CancellationToken>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum CommandMode {
    Sync,
    Stream,
    Detached,
}

impl CommandMode {
    pub const ALL: [Self; 3] = [Self::Sync, Self::Stream, Self::Detached];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sync => "sync",
            Self::Stream => "stream",
            Self::Detached => "detached",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CommandState {
    Running,
    Exited,
    TimedOut,
    /// It did not start, or its caller never got its result.
    Failed,
    Killed,
    /// It was detached, and the machine ended before it did.
    Lost,
}

impl CommandState {
    fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Exited => "exited",
            Self::TimedOut => "timed_out",
            Self::Failed => "failed",
            Self::Killed => "killed",
            Self::Lost => "lost",
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum OutputStream {
    #[default]
    Stdout,
    Stderr,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct OutputCount {
    pub written: u64,
    pub kept: u64,
    /// The offset just past the last byte that was kept.
    kept_to: u64,
}

/// Its variables and its input are never recorded.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LoggedCommand {
    pub id: String,
    pub sandbox: String,
    pub command: String,
    pub cwd: Option<String>,
    pub mode: CommandMode,
    /// The agent's number for it, if it is detached.
    pub process: Option<u64>,
    pub state: CommandState,
    pub exit: Option<Exit>,
    /// By [`OutputStream`].
    pub outputs: [OutputCount; 2],
    pub started_at: Timestamp,
    pub finished_at: Option<Timestamp>,
}

#[derive(Default)]
pub struct CommandFilter {
    pub modes: Vec<CommandMode>,
    /// Part of its text, in any case.
    pub text: Option<String>,
    pub started_after: Option<Timestamp>,
}

/// Consecutive bytes of an output.
#[derive(Default)]
pub struct Excerpt {
    pub offset: u64,
    pub bytes: Vec<u8>,
}

impl Excerpt {
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.bytes.len() as u64)
    }
}

impl Sandbox {
    pub fn ensure_monitored(&self) -> Result<()> {
        match self.unmonitored {
            true => Err(Error::conflict("monitoring_off", format!("{} has monitoring off", self.id))),
            false => Ok(()),
        }
    }
}

impl Control {
    /// The id of a sandbox whose history is then up to date in the database.
    async fn with_history(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<String> {
        let sandbox = self.find(caller, id).await?;
        sandbox.ensure_monitored()?;
        self.write_commands().await?;
        Ok(sandbox.id)
    }

    pub async fn command_history(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &str,
        filter: &CommandFilter,
        paging: &Paging,
    ) -> Result<Page<LoggedCommand>> {
        let mut select = Select::new("SELECT record FROM commands WHERE sandbox = ");
        select.text(&self.with_history(caller, sandbox).await?);
        for mode in CommandMode::ALL.into_iter().filter(|mode| !filter.modes.contains(mode)) {
            select.sql(" AND mode <> ").text(mode.name());
        }
        if let Some(text) = &filter.text {
            let literal = searchable(text).replace('!', "!!").replace('%', "!%").replace('_', "!_");
            select.sql(" AND search LIKE ").text(&format!("%{literal}%")).sql(" ESCAPE '!'");
        }
        if let Some(after) = filter.started_after {
            select.sql(" AND created_at >= ").number(after.as_millisecond());
        }
        let read = |row: &sqlx::any::AnyRow| Ok(serde_json::from_str(&row.try_get::<String, _>(0)?)?);
        select.page(&self.database, paging, read, |found: &LoggedCommand| (found.started_at, &found.id)).await
    }

    pub async fn logged_command(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &str,
        id: &str,
    ) -> Result<LoggedCommand> {
        let query = sqlx::query_scalar("SELECT record FROM commands WHERE sandbox = $1 AND id = $2");
        let query = query.bind(self.with_history(caller, sandbox).await?).bind(id);
        let record: Option<String> = query.fetch_optional(&self.database).await?;
        Ok(serde_json::from_str(&record.ok_or_else(|| Error::not_found("command", id))?)?)
    }

    /// A detached command, by the agent's number for it. A sandbox with monitoring off has none.
    pub async fn logged_process(
        self: &Arc<Self>,
        sandbox: &str,
        process: u64,
    ) -> Result<Option<LoggedCommand>> {
        self.write_commands().await?;
        let query = sqlx::query_scalar(
            "SELECT record FROM commands WHERE sandbox = $1 AND process = $2 ORDER BY created_at DESC LIMIT 1",
        );
        let query = query.bind(sandbox).bind(process.cast_signed());
        let record: Option<String> = query.fetch_optional(&self.database).await?;
        Ok(record.map(|record| serde_json::from_str(&record)).transpose()?)
    }

    /// Up to `limit` bytes from `offset`, or from the next byte that was kept. With none, it lies at the end.
    pub async fn logged_output(
        &self,
        command: &LoggedCommand,
        stream: OutputStream,
        offset: u64,
        limit: usize,
    ) -> Result<Excerpt> {
        let pieces = sqlx::query_as(
            "SELECT starts, data FROM command_output WHERE command = $1 AND stream = $2 AND ends > $3 \
             AND starts < $4 + (SELECT MIN(ends) FROM command_output WHERE command = $1 AND stream = $2 AND ends > $3) \
             ORDER BY starts",
        );
        let pieces = pieces.bind(&command.id).bind(stream as i64).bind(offset.min(MAX_OUTPUT).cast_signed());
        let pieces: Vec<(i64, String)> = pieces.bind(limit as i64).fetch_all(&self.database).await?;
        let written = command.outputs[stream as usize].written;
        let first = pieces.first().map_or(written, |(starts, _)| starts.cast_unsigned().max(offset));
        let mut excerpt = Excerpt { offset: first, bytes: Vec::new() };
        for (starts, data) in pieces {
            let Some(known) = excerpt.end().checked_sub(starts.cast_unsigned()) else { break };
            let bytes = BASE64_STANDARD.decode(data).map_err(|error| sqlx::Error::Decode(error.into()))?;
            excerpt.bytes.extend(bytes.get(known as usize..).unwrap_or_default());
        }
        excerpt.bytes.truncate(limit);
        Ok(excerpt)
    }
}

/// PostgreSQL's text holds no NUL.
fn searchable(text: &str) -> String {
    text.to_lowercase().replace('\0', " ")
}
