//! What has run in a sandbox, which can be read while it is stopped, and what runs in it now.

use jiff::Timestamp;
use serde::Deserialize;
use slipway_control::{CommandFilter, Paging};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
use crate::extract::{Api, Path, Query, Who, bad_query, within};
use crate::reply::{Reply, reply};
use crate::wire::*;

const DEFAULT_PAGE: u64 = 50;
const MAX_PAGE: u64 = 100;
const MAX_SEARCH: usize = 200;
const MAX_READ: u64 = 1 << 20;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(command_history))
        .routes(routes!(get_command))
        .routes(routes!(command_logs))
        .routes(routes!(processes))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct HistoryQuery {
    /// Some of `sync`, `stream` and `detached`, with commas.
    mode: Option<String>,
    /// Part of the command's text, in any case.
    q: Option<String>,
    /// `repeatCount`, which is there anyway.
    include: Option<String>,
    /// 1 to 100.
    limit: Option<u64>,
    cursor: Option<String>,
    started_after: Option<Timestamp>,
}

impl HistoryQuery {
    fn parse(self) -> Result<(CommandFilter, Paging)> {
        let mut modes = Vec::new();
        for word in self.mode.as_deref().unwrap_or("commands").split(',') {
            match (word, CommandMode::ALL.into_iter().find(|mode| mode.name() == word)) {
                (_, Some(mode)) => modes.push(mode),
                ("commands", _) => modes.extend(CommandMode::ALL),
                // Only commands are recorded, so no record has this mode.
                ("process", _) => {}
                _ => return Err(bad_query("mode", word, "sync, stream, detached, commands or process")),
            }
        }
        if let Some(include) = self.include.filter(|include| include != "repeatCount") {
            return Err(bad_query("include", &include, "repeatCount"));
        }
        if let Some(text) = self.q.as_ref().filter(|text| text.chars().count() > MAX_SEARCH) {
            return Err(bad_query("q", text, &format!("at most {MAX_SEARCH} characters")));
        }
        let limit = within("limit", self.limit.unwrap_or(DEFAULT_PAGE), MAX_PAGE)? as u32;
        let filter = CommandFilter { modes, text: self.q, started_after: self.started_after };
        Ok((filter, Paging { limit, cursor: self.cursor, oldest_first: false }))
    }
}

/// The commands that were run through `commands`, newest first.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/command-history", params(("sandboxId" = String, Path), HistoryQuery),
    responses((status = 200, body = Success<CommandList>)))]
async fn command_history(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(query): Query<HistoryQuery>,
) -> Result<Reply<CommandList>> {
    let (filter, paging) = query.parse()?;
    let page = control.command_history(&caller, &id, &filter, &paging).await?;
    let commands = page.items.into_iter().map(CommandRecord::from).collect();
    Ok(reply("command.list", CommandList { commands, next_cursor: page.next }))
}

#[utoipa::path(get, path = "/sandboxes/{sandboxId}/command-history/{commandId}",
    params(("sandboxId" = String, Path), ("commandId" = String, Path)), responses((status = 200, body = Success<OneCommand>)))]
async fn get_command(
    control: Api,
    caller: Who,
    Path((id, command)): Path<(String, String)>,
) -> Result<Reply<OneCommand>> {
    let command = control.logged_command(&caller, &id, &command).await?.into();
    Ok(reply("command.info", OneCommand { command }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct LogsQuery {
    #[param(inline)]
    stream: Option<OutputStream>,
    offset: Option<u64>,
    /// In bytes, up to 1 MiB.
    limit: Option<u64>,
    #[param(inline)]
    encoding: Option<ContentEncoding>,
}

/// A part of a command's stored output. Read on from `nextOffset` until `done`.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/command-history/{commandId}/logs",
    params(("sandboxId" = String, Path), ("commandId" = String, Path), LogsQuery),
    responses((status = 200, body = Success<CommandLogs>)))]
async fn command_logs(
    control: Api,
    caller: Who,
    Path((id, command)): Path<(String, String)>,
    Query(query): Query<LogsQuery>,
) -> Result<Reply<CommandLogs>> {
    let limit = within("limit", query.limit.unwrap_or(MAX_READ), MAX_READ)? as usize;
    let (stream, encoding) = (query.stream.unwrap_or_default(), query.encoding.unwrap_or_default());
    let command = control.logged_command(&caller, &id, &command).await?;
    let excerpt = control.logged_output(&command, stream, query.offset.unwrap_or(0), limit).await?;
    let size = command.outputs[stream as usize].written.max(excerpt.end());
    let logs = CommandLogs {
        done: command.state != CommandState::Running && excerpt.end() == size,
        command_id: command.id,
        stream,
        offset: excerpt.offset,
        next_offset: excerpt.end(),
        size,
        encoding,
        data: encoding.encode(&excerpt.bytes),
    };
    Ok(reply("command.logs", logs))
}

#[utoipa::path(get, path = "/sandboxes/{sandboxId}/processes", params(("sandboxId" = String, Path)),
    responses((status = 200, body = Success<ProcessList>)))]
async fn processes(control: Api, caller: Who, Path(id): Path<String>) -> Result<Reply<ProcessList>> {
    let sandbox = control.find(&caller, &id).await?;
    sandbox.ensure_monitored()?;
    if !sandbox.state.is_active() {
        return Ok(reply("process.list", ProcessList::default()));
    }
    let found = control.guest(&caller, &sandbox.id).await?.agent()?.processes().await?;
    let processes = found.processes.into_iter().map(|process| GuestProcess {
        pid: process.pid,
        parent_pid: process.parent,
        user: process.user,
        command: process.command,
        memory_mb: process.resident_bytes as f64 / f64::from(1 << 20),
        cpu_seconds: process.cpu_time.as_secs_f64(),
    });
    let sampled_at = Some(Timestamp::now());
    Ok(reply(
        "process.list",
        ProcessList { live: true, sampled_at, total: found.total, processes: processes.collect() },
    ))
}
