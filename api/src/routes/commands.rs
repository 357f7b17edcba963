//! Boat's commands: blocking, streamed and detached, with output as text.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use slipway_control::{Pairs, Recording, check_variables};
use slipway_guest_agent::client::{Event, Output};
use slipway_guest_agent::protocol::{Command, Program, Stdin};
use tokio::sync::mpsc;
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Who};
use crate::reply::{Reply, lines, reply};
use crate::wire::*;

const DEFAULT_TIMEOUT: i64 = 30;
const MAX_TIMEOUT: i64 = 600;
const MAX_STDIN: usize = 5 << 20;
const MAX_OUTPUT: usize = 8 << 20;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(command)).routes(routes!(signal))
}

/// What every way of running a command shares.
pub(super) fn checked(
    program: Program,
    user: Option<String>,
    cwd: Option<String>,
    env: Pairs,
) -> Result<Command> {
    check_variables(&env, 1000, 32 << 10)?;
    Ok(Command { user, cwd, env: env.into_iter().collect(), ..Command::new(program) })
}

impl CommandRequest {
    fn into_command(self) -> Result<Command> {
        let program = match (self.command, self.argv) {
            (Some(line), None) => Program::Shell(line),
            (None, Some(argv)) if !argv.is_empty() => Program::Argv(argv),
            _ => return Err(ApiError::invalid("invalid_command", "send either command or argv")),
        };
        let seconds = self.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT);
        if !(1..=MAX_TIMEOUT).contains(&seconds) {
            return Err(ApiError::invalid(
                "invalid_timeout",
                format!("timeoutSeconds is 1 to {MAX_TIMEOUT}, not {seconds}"),
            ));
        }
        if self.stdin.as_ref().is_some_and(|stdin| stdin.len() > MAX_STDIN) {
            return Err(ApiError::invalid(
                "invalid_stdin",
                format!("stdin has at most {} MiB", MAX_STDIN >> 20),
            ));
        }
        let usual = (self.detached != Some(true)).then(|| Duration::from_secs(seconds.unsigned_abs()));
        Ok(Command {
            timeout: self.kill_after_milliseconds.map(Duration::from_millis).or(usual),
            stdin: self.stdin.map_or(Stdin::Null, |text| Stdin::Bytes(text.into_bytes())),
            ..checked(program, self.user, self.cwd, self.env.unwrap_or_default())?
        })
    }
}

/// Runs a command. A blocking one keeps 8 MiB of each output, and says when it left some out.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/commands", params(("sandboxId" = String, Path)),
    request_body = CommandRequest, responses((status = 200, content(
        (Success<CommandReply> = "application/json"), (CommandFrame = "application/x-ndjson")))))]
async fn command(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Body(request): Body<CommandRequest>,
) -> Result<Response> {
    let (detached, streamed) = (request.detached == Some(true), request.stream == Some(true));
    let shown =
        request.command.clone().or_else(|| Some(request.argv.as_ref()?.join(" "))).unwrap_or_default();
    let command = request.into_command()?;
    let (guest, commanded) = control.guest_for_command(&caller, &id).await?;
    let agent = guest.agent()?;
    let mode = match (detached, streamed) {
        (true, _) => CommandMode::Detached,
        (_, true) => CommandMode::Stream,
        _ => CommandMode::Sync,
    };
    let mut recording = control.record_command(&commanded, mode, &shown, command.cwd.as_deref());
    let command_id = recording.id();
    if detached {
        let started_at = jiff::Timestamp::now();
        let started = agent.spawn(command).await?;
        recording.detach(started.id);
        let started = CommandStarted {
            success: true,
            command_id,
            process_id: started.id,
            pid: started.pid,
            command: shown,
            started_at,
        };
        return Ok(reply("command.started", CommandReply::Started(started)).into_response());
    }
    if streamed {
        let (_, _, output) = agent.exec(command).await?;
        return Ok(lines(async move |frames| {
            let _ = frames.send(CommandFrame::Started { command_id }).await;
            let last = stream(output, recording, &frames).await.unwrap_or_else(|error| {
                let Problem { code, message, .. } = error.problem();
                CommandFrame::Error { error: code, message, retryable: false }
            });
            let _ = frames.send(last).await;
            drop(commanded);
        }));
    }
    let finished = agent.run(command, MAX_OUTPUT).await?;
    recording.output(OutputStream::Stdout, &finished.stdout, finished.stdout.len() as u64);
    recording.output(OutputStream::Stderr, &finished.stderr, finished.stderr.len() as u64);
    recording.finish(finished.exit, finished.written);
    let finished = CommandFinished {
        command_id,
        signal: signal_of(finished.exit),
        ending: finished.exit.into(),
        stdout_truncated: finished.written.stdout > finished.stdout.len() as u64,
        stderr_truncated: finished.written.stderr > finished.stderr.len() as u64,
        stdout: String::from_utf8_lossy(&finished.stdout).into(),
        stderr: String::from_utf8_lossy(&finished.stderr).into(),
    };
    Ok(reply("command.finished", CommandReply::Finished(finished)).into_response())
}

/// Sends the output, and returns the last frame.
async fn stream(
    mut output: Output,
    mut recording: Recording,
    frames: &mpsc::Sender<CommandFrame>,
) -> Result<CommandFrame> {
    let (mut stdout, mut stderr) = (Text::default(), Text::default());
    let exit = loop {
        let event = output.next().await?.ok_or(slipway_guest_agent::client::Error::Closed)?;
        recording.event(&event, output.offsets());
        let frame = match event {
            Event::Stdout(bytes) => CommandFrame::Stdout { data: stdout.push(&bytes) },
            Event::Stderr(bytes) => CommandFrame::Stderr { data: stderr.push(&bytes) },
            Event::Exit(exit) => break exit,
        };
        let _ = frames.send(frame).await;
    };
    if let Some(data) = stdout.finish() {
        let _ = frames.send(CommandFrame::Stdout { data }).await;
    }
    if let Some(data) = stderr.finish() {
        let _ = frames.send(CommandFrame::Stderr { data }).await;
    }
    Ok(CommandFrame::Exit(exit.into()))
}

/// How many bytes at the end may be the start of a character.
pub(super) fn unfinished(bytes: &[u8]) -> usize {
    let end = &bytes[bytes.len().saturating_sub(3)..];
    let invalid = end.utf8_chunks().last().map(|chunk| chunk.invalid()).unwrap_or_default();
    if str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none()) { invalid.len() } else { 0 }
}

/// Holds back the start of a character that a piece of output cut in two.
#[derive(Default)]
pub(super) struct Text(Vec<u8>);

impl Text {
    pub(super) fn held(&self) -> u64 {
        self.0.len() as u64
    }

    pub(super) fn push(&mut self, bytes: &[u8]) -> String {
        self.0.extend_from_slice(bytes);
        let rest = self.0.split_off(self.0.len() - unfinished(&self.0));
        // This checks a word at a time and copies nothing, where the lossy one goes by bytes.
        String::from_utf8(std::mem::replace(&mut self.0, rest))
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into())
    }

    pub(super) fn finish(self) -> Option<String> {
        (!self.0.is_empty()).then(|| String::from_utf8_lossy(&self.0).into())
    }
}

/// Signals a running command's process group.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/commands/{processId}/signal",
    params(("sandboxId" = String, Path), ("processId" = u64, Path)), request_body = SignalRequest,
    responses((status = 200, body = Success<Signalled>)))]
async fn signal(
    control: Api,
    caller: Who,
    Path((id, process_id)): Path<(String, u64)>,
    Body(request): Body<SignalRequest>,
) -> Result<Reply<Signalled>> {
    control.guest(&caller, &id).await?.agent()?.signal(process_id, request.signal).await?;
    Ok(reply("command.signalled", Signalled { process_id }))
}

#[cfg(test)]
mod tests {
    use super::Text;

    #[test]
    fn a_character_cut_in_two_arrives_whole() {
        let (mut text, bytes) = (Text::default(), "a\u{1f600}".as_bytes());
        assert_eq!(
            [text.push(&bytes[..2]), text.push(&bytes[2..4]), text.push(&bytes[4..])],
            ["a", "", "\u{1f600}"]
        );
        assert_eq!(text.push(b"\xffb\xe2"), "\u{fffd}b");
        assert_eq!(text.finish().as_deref(), Some("\u{fffd}"));
    }
}
