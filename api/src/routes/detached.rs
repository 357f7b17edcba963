//! A command that outlives its request. The agent answers for it; once the agent has forgotten it, its history does.

use std::time::Duration;

use axum::response::Response;
use serde::Deserialize;
use slipway_control::Excerpt;
use slipway_guest_agent::client::{self, Event, Output};
use slipway_guest_agent::protocol::{Exit, FailureKind, MAX_KEPT_OUTPUT, Offsets, Status};
use tokio::sync::mpsc;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use super::commands::{Text, unfinished};
use crate::error::Result;
use crate::extract::{Api, Path, Query, Who, within};
use crate::reply::{Reply, lines, reply};
use crate::wire::*;

const HEARTBEAT: Duration = Duration::from_secs(15);
const STREAMS: [OutputStream; 2] = [OutputStream::Stdout, OutputStream::Stderr];

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(command_status, stop_command)).routes(routes!(attach_command))
}

/// Where to read from.
#[derive(Clone, Copy)]
enum Start {
    Offsets([u64; 2]),
    Tail(u64),
}

impl Start {
    fn offsets(self, written: [u64; 2]) -> [u64; 2] {
        match self {
            Self::Offsets(offsets) => offsets,
            Self::Tail(bytes) => written.map(|written| written.saturating_sub(bytes)),
        }
    }
}

/// A command at one moment.
struct Seen {
    state: ProcessState,
    exit: Option<Exit>,
    written: [u64; 2],
    outputs: [Excerpt; 2],
}

enum Source {
    Agent(Status, Output),
    History(Seen),
}

fn pair(offsets: Offsets) -> [u64; 2] {
    [offsets.stdout, offsets.stderr]
}

fn state_of(status: Status) -> ProcessState {
    if status.exit.is_some() { ProcessState::Exited } else { ProcessState::Running }
}

async fn open(
    control: &Api,
    caller: &Who,
    id: &str,
    process: u64,
    from: Start,
    follow: bool,
) -> Result<Source> {
    let id = control.find(caller, id).await?.id;
    let guest = control.guest(caller, &id).await?;
    let written = match from {
        Start::Tail(bytes) if bytes < MAX_KEPT_OUTPUT as u64 => {
            guest.agent()?.status(process).await.map_or([0; 2], |status| pair(status.written))
        }
        _ => [0; 2],
    };
    let [stdout, stderr] = from.offsets(written);
    let unknown = match guest.agent()?.attach(process, Offsets { stdout, stderr }, follow).await {
        Ok((status, output)) => return Ok(Source::Agent(status, output)),
        Err(error) if error.kind() == Some(FailureKind::UnknownCommand) => error,
        Err(error) => return Err(error.into()),
    };
    let logged = control.logged_process(&id, process).await?.ok_or(unknown)?;
    let written = logged.outputs.map(|count| count.written);
    let mut outputs: [Excerpt; 2] = Default::default();
    for (stream, offset) in STREAMS.into_iter().zip(from.offsets(written)) {
        outputs[stream as usize] = control.logged_output(&logged, stream, offset, MAX_KEPT_OUTPUT).await?;
    }
    let state = if logged.exit.is_some() { ProcessState::Exited } else { ProcessState::Lost };
    Ok(Source::History(Seen { state, exit: logged.exit, written, outputs }))
}

/// Reads what the agent keeps now. Where it drops output while this reads, what follows the gap is the result.
async fn gather(status: Status, mut output: Output) -> Result<Seen> {
    let (mut outputs, mut room): ([Excerpt; 2], _) = (Default::default(), 2 * MAX_KEPT_OUTPUT);
    while let Some(event) = output.next().await? {
        let (index, bytes) = match event {
            Event::Stdout(bytes) => (0, bytes),
            Event::Stderr(bytes) => (1, bytes),
            Event::Exit(_) => break,
        };
        room = room.checked_sub(bytes.len().max(1)).ok_or(client::Error::Closed)?;
        let offset = pair(output.offsets())[index].saturating_sub(bytes.len() as u64);
        if outputs[index].end() != offset {
            outputs[index] = Excerpt { offset, bytes: Vec::new() };
        }
        outputs[index].bytes.extend_from_slice(&bytes);
    }
    for (excerpt, offset) in outputs.iter_mut().zip(pair(output.offsets())) {
        if excerpt.bytes.is_empty() {
            excerpt.offset = offset;
        } else if status.exit.is_none() {
            excerpt.bytes.truncate(excerpt.bytes.len() - unfinished(&excerpt.bytes));
        }
    }
    Ok(Seen { state: state_of(status), exit: status.exit, written: pair(status.written), outputs })
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct StatusQuery {
    /// How much of the end of each output, without offsets. Up to 8 MiB, which is the default.
    tail_bytes: Option<u64>,
    stdout_offset: Option<u64>,
    stderr_offset: Option<u64>,
}

/// A detached command's state, and the end of its output or what it has written since two offsets.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/commands/{processId}",
    params(("sandboxId" = String, Path), ("processId" = u64, Path), StatusQuery),
    responses((status = 200, body = Success<CommandStatus>)))]
async fn command_status(
    control: Api,
    caller: Who,
    Path((id, process_id)): Path<(String, u64)>,
    Query(query): Query<StatusQuery>,
) -> Result<Reply<CommandStatus>> {
    let (most, offsets) = (MAX_KEPT_OUTPUT as u64, [query.stdout_offset, query.stderr_offset]);
    let tail = within("tailBytes", query.tail_bytes.unwrap_or(most), most)?;
    let asked = offsets.map(Option::unwrap_or_default);
    let from = if offsets == [None; 2] { Start::Tail(tail) } else { Start::Offsets(asked) };
    let (pid, seen) = match open(&control, &caller, &id, process_id, from, false).await? {
        Source::Agent(status, output) => (Some(status.pid), gather(status, output).await?),
        Source::History(seen) => (None, seen),
    };
    let [stdout, stderr] = &seen.outputs;
    let running = seen.state == ProcessState::Running;
    let status = CommandStatus {
        success: true,
        process_id,
        pid,
        status: seen.state,
        running,
        exit_code: seen.exit.map(Exit::shell_status),
        signal: seen.exit.and_then(signal_of),
        stdout: String::from_utf8_lossy(&stdout.bytes).into(),
        stderr: String::from_utf8_lossy(&stderr.bytes).into(),
        stdout_truncated: stdout.offset > asked[0],
        stderr_truncated: stderr.offset > asked[1],
        stdout_offset: stdout.offset,
        stderr_offset: stderr.offset,
        stdout_next_offset: stdout.end(),
        stderr_next_offset: stderr.end(),
        more: !running && (stdout.end() < seen.written[0] || stderr.end() < seen.written[1]),
    };
    Ok(reply("command.status", status))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct AttachQuery {
    stdout_offset: Option<u64>,
    stderr_offset: Option<u64>,
}

/// Streams a detached command's output up to its exit. Hanging up does not affect it.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/commands/{processId}/stream",
    params(("sandboxId" = String, Path), ("processId" = u64, Path), AttachQuery),
    responses((status = 200, content_type = "application/x-ndjson", body = AttachFrame)))]
async fn attach_command(
    control: Api,
    caller: Who,
    Path((id, process_id)): Path<(String, u64)>,
    Query(query): Query<AttachQuery>,
) -> Result<Response> {
    let offsets = [query.stdout_offset, query.stderr_offset].map(Option::unwrap_or_default);
    let source = open(&control, &caller, &id, process_id, Start::Offsets(offsets), true).await?;
    Ok(lines(async move |frames| {
        let [stdout_offset, stderr_offset] = offsets;
        let _ = frames.send(AttachFrame::Attached { process_id, stdout_offset, stderr_offset }).await;
        let exit = match source {
            Source::Agent(_, output) => follow(output, &frames).await.map(Some),
            Source::History(seen) => {
                for (index, excerpt) in seen.outputs.iter().enumerate() {
                    send(&frames, index, String::from_utf8_lossy(&excerpt.bytes).into(), excerpt.end()).await;
                }
                Ok(seen.exit)
            }
        };
        let last = match exit {
            Ok(exit) => AttachFrame::Exit {
                status: if exit.is_some() { ProcessState::Exited } else { ProcessState::Lost },
                exit_code: exit.map(Exit::shell_status),
                signal: exit.and_then(signal_of),
            },
            Err(error) => {
                let Problem { code, message, .. } = error.problem();
                AttachFrame::Error { error: code, message }
            }
        };
        let _ = frames.send(last).await;
    }))
}

async fn send(frames: &mpsc::Sender<AttachFrame>, index: usize, data: String, next_offset: u64) {
    let frame = match STREAMS[index] {
        _ if data.is_empty() => return,
        OutputStream::Stdout => AttachFrame::Stdout { data, next_offset },
        OutputStream::Stderr => AttachFrame::Stderr { data, next_offset },
    };
    let _ = frames.send(frame).await;
}

async fn follow(mut output: Output, frames: &mpsc::Sender<AttachFrame>) -> Result<Exit> {
    let mut texts: [Text; 2] = Default::default();
    let exit = loop {
        let Ok(event) = tokio::time::timeout(HEARTBEAT, output.next()).await else {
            let _ = frames.send(AttachFrame::Heartbeat).await;
            continue;
        };
        let (index, bytes) = match event?.ok_or(client::Error::Closed)? {
            Event::Stdout(bytes) => (0, bytes),
            Event::Stderr(bytes) => (1, bytes),
            Event::Exit(exit) => break exit,
        };
        let data = texts[index].push(&bytes);
        send(frames, index, data, pair(output.offsets())[index].saturating_sub(texts[index].held())).await;
    };
    for (index, text) in texts.into_iter().enumerate() {
        send(frames, index, text.finish().unwrap_or_default(), pair(output.offsets())[index]).await;
    }
    Ok(exit)
}

/// Sends SIGTERM to a detached command and all that it started, and SIGKILL 5 s later. Answers when it has ended.
#[utoipa::path(delete, path = "/sandboxes/{sandboxId}/commands/{processId}",
    params(("sandboxId" = String, Path), ("processId" = u64, Path)), responses((status = 200, body = Success<CommandStopped>)))]
async fn stop_command(
    control: Api,
    caller: Who,
    Path((id, process_id)): Path<(String, u64)>,
) -> Result<Reply<CommandStopped>> {
    let (signaled, logged) = control.stop_command(&caller, &id, process_id).await?;
    let command = logged.map(CommandRecord::from);
    Ok(reply("command.stopped", CommandStopped { process_id, running: false, signaled, command }))
}
