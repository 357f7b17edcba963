//! `exec`: joins an upgraded connection to a command. Each direction has its own back-pressure, and a
//! connection that closes hangs the command up.

use std::io;
use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocketUpgrade};
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::{Bytes, BytesMut};
use futures::{Sink, SinkExt, Stream, StreamExt, TryStreamExt, future};
use hyper_util::rt::TokioIo;
use slipway_control::Commanded;
use slipway_guest_agent::client::{self, Event, Input, Output};
use slipway_guest_agent::protocol::{Command, Program, Stdin, WindowSize};
use tokio_util::codec::{Decoder, Encoder, FramedRead, FramedWrite};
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

/// For a WebSocket to say what it wants run.
const FIRST_MESSAGE: Duration = Duration::from_secs(60);
const MAX_MESSAGE: usize = 8 << 20;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(exec, exec_in_browser))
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
    let (process, running) = start(control, caller, &id, request).await?;
    tokio::spawn(async move {
        if let Ok(connection) = upgrade.await {
            let (from, to) = tokio::io::split(TokioIo::new(connection));
            running
                .join(FramedRead::new(from, Frames::default()), FramedWrite::new(to, Frames::default()))
                .await;
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers, [(PROCESS_HEADER, process)]).into_response())
}

/// The same for a browser, as a WebSocket with the subprotocols `slipway-exec` and `bearer.TOKEN`. The first message
/// is the request's JSON, and each one after it is one frame.
#[utoipa::path(get, path = "/sandboxes/{sandboxId}/exec", params(("sandboxId" = String, Path)),
    responses((status = 101)))]
async fn exec_in_browser(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let upgrade = upgrade.map_err(|refusal| {
        ApiError::new(StatusCode::UPGRADE_REQUIRED, "upgrade_required", refusal.body_text())
    })?;
    let upgrade = upgrade.protocols([PROTOCOL]).max_message_size(MAX_MESSAGE).max_frame_size(MAX_MESSAGE);
    Ok(upgrade.on_upgrade(async move |socket| {
        let (to, from) = socket.split();
        let mut to = to.sink_map_err(io::Error::other).with(|frame: Frame| {
            let mut bytes = BytesMut::new();
            future::ready(
                Frames::default().encode(frame, &mut bytes).map(|()| Message::Binary(bytes.freeze())),
            )
        });
        let mut from = from.map_err(io::Error::other).try_filter_map(|message| {
            let is_data = matches!(message, Message::Text(_) | Message::Binary(_));
            future::ok(is_data.then(|| message.into_data()))
        });
        let Ok(Some(Ok(first))) = tokio::time::timeout(FIRST_MESSAGE, from.next()).await else { return };
        let started = match serde_json::from_slice(&first) {
            Ok(request) => start(control, caller, &id, request).await,
            Err(error) => Err(ApiError::invalid("invalid_json", error.to_string())),
        };
        let decode = |bytes: io::Result<Bytes>| {
            Frames::default()
                .decode(&mut bytes?.into())?
                .ok_or_else(|| io::Error::other("a frame was cut short"))
        };
        match started {
            Ok((_, running)) => running.join(from.map(decode), to).await,
            // A page cannot read why an upgrade was refused, so this comes as a frame.
            Err(error) => drop(to.send(Frame::Error(error.problem())).await),
        }
    }))
}

/// A command that has started, and whose streams lead nowhere yet.
struct Running {
    control: Api,
    caller: Who,
    input: Input,
    output: Output,
    _commanded: Commanded,
}

/// Gives the command's number too.
async fn start(control: Api, caller: Who, id: &str, request: ExecRequest) -> Result<(String, Running)> {
    let program = if request.argv.is_empty() { Program::Login } else { Program::Argv(request.argv) };
    let command = Command {
        timeout: request.kill_after_milliseconds.map(Duration::from_millis),
        stdin: Stdin::Stream,
        terminal: request.terminal.map(Into::into),
        ..super::commands::checked(program, request.user, request.cwd, request.env)?
    };
    let (guest, _commanded) = control.guest_for_command(&caller, id).await?;
    let (started, input, output) = guest.agent()?.exec(command).await?;
    Ok((started.id.to_string(), Running { control, caller, input, output, _commanded }))
}

impl Running {
    async fn join(self, from: impl Stream<Item = io::Result<Frame>> + Unpin, to: impl Sink<Frame> + Unpin) {
        tokio::select! {
            () = relay(from, to, self.input, self.output) => {}
            () = self.control.0.lapsed(self.caller.0) => {}
        }
    }
}

async fn relay(
    mut from: impl Stream<Item = io::Result<Frame>> + Unpin,
    mut to: impl Sink<Frame> + Unpin,
    mut input: Input,
    mut output: Output,
) {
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
            if to.send(frame).await.is_err() {
                return;
            } else if last {
                return tokio::time::sleep(FAREWELL).await;
            }
        }
    };
    tokio::select! {
        () = inward => {}
        () = outward => {}
    }
}
