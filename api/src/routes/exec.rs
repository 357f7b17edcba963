//! `exec`: joins an upgraded connection to a command. Each direction has its own back-pressure, and a
//! connection that closes hangs the command up.

use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::{SinkExt, StreamExt};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use slipway_guest_agent::client::{self, Event, Input, Output};
use slipway_guest_agent::protocol::{Command, Program, Stdin, WindowSize};
use tokio_util::codec::{FramedRead, FramedWrite};
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Who};
use crate::wire::exec::{ExecRequest, Frame, Frames, PROCESS_HEADER, PROTOCOL, Window};

/// For the client to read the last frame and hang up. Closing first, with its input unread, would reset the
/// connection and could lose that frame.
const FAREWELL: Duration = Duration::from_secs(60);

/// While a command leaves its input unread, only an empty frame can show that the client has gone.
const PROBE_EVERY: Duration = Duration::from_secs(5);

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(exec))
}

impl From<Window> for WindowSize {
    fn from(Window { rows, columns }: Window) -> Self {
        Self { rows, columns }
    }
}

/// Runs a command with its streams as bytes. Send `Upgrade: slipway-exec`.
#[utoipa::path(post, path = "/sandboxes/{sandboxId}/exec", params(("sandboxId" = String, Path)),
    request_body = ExecRequest, responses((status = 101)))]
async fn exec(control: Api, caller: Who, Path(id): Path<String>, mut request: Request) -> Result<Response> {
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != PROTOCOL) {
        let message = format!("send `Connection: upgrade` and `Upgrade: {PROTOCOL}`");
        return Err(ApiError::new(StatusCode::UPGRADE_REQUIRED, "upgrade_required", message));
    }
    let upgrade = hyper::upgrade::on(&mut request);
    let Body(request) = Body::<ExecRequest>::from_request(request, &()).await?;
    let program = if request.argv.is_empty() { Program::Login } else { Program::Argv(request.argv) };
    let command = Command {
        timeout: request.kill_after_milliseconds.map(Duration::from_millis),
        stdin: Stdin::Stream,
        terminal: request.terminal.map(Into::into),
        ..super::commands::checked(program, request.user, request.cwd, request.env)?
    };
    let (guest, commanded) = control.guest_for_command(&caller, &id).await?;
    let (started, input, output) = guest.agent()?.exec(command).await?;
    tokio::spawn(async move {
        if let Ok(connection) = upgrade.await {
            tokio::select! {
                () = relay(connection, input, output) => {}
                () = control.0.lapsed(caller.0) => {}
            }
        }
        drop(commanded);
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers, [(PROCESS_HEADER, started.id.to_string())]).into_response())
}

async fn relay(connection: Upgraded, mut input: Input, mut output: Output) {
    let (from, to) = tokio::io::split(TokioIo::new(connection));
    let (mut from, mut to) =
        (FramedRead::new(from, Frames::default()), FramedWrite::new(to, Frames::default()));
    let probe = tokio::sync::Notify::new();
    let inward = async {
        while let Some(Ok(frame)) = from.next().await {
            // A command may end without reading its input; its output says how it ended.
            let _ = match frame {
                Frame::Stdin(bytes) if bytes.is_empty() => input.close_stdin().await,
                Frame::Stdin(bytes) => {
                    let mut write = std::pin::pin!(input.write(&bytes));
                    loop {
                        match tokio::time::timeout(PROBE_EVERY, &mut write).await {
                            Ok(written) => break written,
                            Err(_) => probe.notify_one(),
                        }
                    }
                }
                Frame::Resize(window) => input.resize(window.into()).await,
                _ => break,
            };
        }
    };
    let outward = async {
        loop {
            let event = tokio::select! {
                event = output.next() => event,
                () = probe.notified() => Ok(Some(Event::Stdout(Default::default()))),
            };
            let frame = match event.and_then(|event| event.ok_or(client::Error::Closed)) {
                Ok(Event::Stdout(bytes)) => Frame::Stdout(bytes),
                Ok(Event::Stderr(bytes)) => Frame::Stderr(bytes),
                Ok(Event::Exit(exit)) => Frame::Exit(exit.into()),
                Err(error) => Frame::Error(ApiError::from(error).problem()),
            };
            let last = matches!(frame, Frame::Exit(_) | Frame::Error(_));
            match to.send(frame).await {
                Ok(()) if last => return tokio::time::sleep(FAREWELL).await,
                Ok(()) => {}
                Err(_) => return,
            }
        }
    };
    tokio::select! {
        () = inward => {}
        () = outward => {}
    }
}
