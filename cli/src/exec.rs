//! `exec` and `shell`: a command's streams, signals and exit status, passed through as they are.

use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Duration;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use reqwest::header;
use slipway_api::wire::exec::{ExecRequest, Frame, Frames, PROCESS_HEADER, PROTOCOL};
use slipway_api::wire::{CommandRequest, CommandStarted, SignalRequest};
use slipway_control::units::parse_duration;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::codec::{FramedRead, FramedWrite};
use tokio_util::io::ReaderStream;

use crate::client::{Call, Client};
use crate::create::pair;
use crate::output::{self, Format};
use crate::terminal::{self, Raw, Signals};
use crate::{Error, Result};

const CHUNK: usize = 256 << 10;

/// How to run a command, for `exec`, `run` and `shell`.
#[derive(clap::Args)]
pub(crate) struct Manner {
    /// Run as this user [default: the image's]
    #[arg(long, short)]
    user: Option<String>,
    /// Run in this folder [default: the image's]
    #[arg(long, value_name = "FOLDER")]
    cwd: Option<String>,
    /// Kill the command and all it started after this long, and exit 124
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

impl Manner {
    pub(crate) fn request(
        self,
        argv: Vec<String>,
        env: Vec<(String, String)>,
        terminal: bool,
    ) -> ExecRequest {
        ExecRequest {
            argv,
            user: self.user,
            cwd: self.cwd,
            env: env.into_iter().collect(),
            kill_after_milliseconds: self.timeout.map(|limit| limit.as_millis() as u64),
            terminal: terminal.then(terminal::window),
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Exec {
    id: String,
    #[command(flatten)]
    manner: Manner,
    /// Set a variable for this command
    #[arg(long, short, value_name = "K=V", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Run on a terminal
    #[arg(long, short, conflicts_with = "detach")]
    tty: bool,
    /// Leave it running, and print its number for `logs --command`
    #[arg(long, short)]
    detach: bool,
    /// With --detach: print JSON
    #[arg(long, requires = "detach")]
    json: bool,
    /// The program and its arguments. No shell reads them
    #[arg(last = true, required = true, value_name = "CMD")]
    argv: Vec<String>,
}

impl Exec {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let client = Client::connect().await?;
        let request = self.manner.request(self.argv, self.env, self.tty);
        if !self.detach {
            return attach(&client, &self.id, &request, &mut Signals::new()?).await;
        }
        let request = CommandRequest {
            argv: Some(request.argv),
            user: request.user,
            cwd: request.cwd,
            env: Some(request.env),
            kill_after_milliseconds: request.kill_after_milliseconds,
            detached: Some(true),
            ..CommandRequest::default()
        };
        let started: CommandStarted =
            client.post(&["sandboxes", &self.id, "commands"]).json(&request).read().await?;
        Format { json: self.json }.print(&started, |started| started.process_id.to_string())?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub(crate) struct Shell {
    id: String,
    #[command(flatten)]
    manner: Manner,
}

impl Shell {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        // With a script on its input it is a plain shell, which ends where the script does.
        let request = self.manner.request(Vec::new(), Vec::new(), std::io::stdin().is_terminal());
        attach(&Client::connect().await?, &self.id, &request, &mut Signals::new()?).await
    }
}

/// Runs a command on this process's streams.
pub(crate) async fn attach(
    client: &Client,
    id: &str,
    request: &ExecRequest,
    signals: &mut Signals,
) -> Result<ExitCode> {
    let mut request = serde_json::to_value(request)?;
    let on_terminal = !request["terminal"].is_null();
    if on_terminal && request["env"]["TERM"].is_null() {
        request["env"]["TERM"] = std::env::var("TERM").unwrap_or_else(|_| "xterm".into()).into();
    }
    let call = client
        .post(&["sandboxes", id, "exec"])
        .header(header::CONNECTION, "upgrade")
        .header(header::UPGRADE, PROTOCOL);
    let response = signals.or(call.json(&request).call()).await?;
    let process = response
        .headers()
        .get(PROCESS_HEADER)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
        .to_owned();
    let (from, to) = tokio::io::split(response.upgrade().await?);
    let _raw = on_terminal.then(Raw::enter);
    // Signals go by a call of their own, so that none waits behind input that the command is not reading.
    let forward_signals = async {
        loop {
            let signal = signals.next().await;
            let call = client.post(&["sandboxes", id, "commands", &process, "signal"]);
            match signals.or(call.json(&SignalRequest { signal: signal.into() }).call()).await {
                // A terminal's shell ignores these, but whoever sent one wants the session over.
                Ok(_) if on_terminal => return Error::Interrupted(signal),
                Err(error) if error.code() != Some("not_found") => return error,
                _ => {}
            }
        }
    };
    tokio::select! {
        biased;
        error = forward_signals => Err(error),
        status = receive(from) => status,
        error = send(to, on_terminal) => Err(error),
    }
}

/// Ends only if standard input cannot be read.
async fn send(to: impl AsyncWrite + Unpin, on_terminal: bool) -> Error {
    let stdin = ReaderStream::with_capacity(tokio::io::stdin(), CHUNK)
        .chain(futures::stream::iter([Ok(Bytes::new())]));
    let mut resized = on_terminal.then(|| terminal::listen_for(libc::SIGWINCH).ok()).flatten();
    let resizes = futures::stream::poll_fn(|context| {
        resized.as_mut().map_or(None.into(), |signal| signal.poll_recv(context))
    });
    let mut frames = futures::stream::select(
        stdin.map(|read| read.map(Frame::Stdin)),
        resizes.map(|()| Ok(Frame::Resize(terminal::window()))),
    );
    let mut to = FramedWrite::new(to, Frames::default());
    while let Some(frame) = frames.next().await {
        match frame {
            Ok(frame) => drop(to.send(frame).await),
            Err(error) => return Error::io("reading standard input")(error),
        }
    }
    std::future::pending().await
}

async fn receive(from: impl AsyncRead + Unpin) -> Result<ExitCode> {
    let unbuffered = |stream: &dyn AsFd| {
        stream
            .as_fd()
            .try_clone_to_owned()
            .map(|fd| tokio::fs::File::from_std(fd.into()))
            .map_err(output::unwritable)
    };
    let (mut stdout, mut stderr) = (unbuffered(&std::io::stdout())?, unbuffered(&std::io::stderr())?);
    let mut frames = FramedRead::with_capacity(from, Frames::default(), CHUNK);
    while let Some(Ok(frame)) = frames.next().await {
        let (stream, bytes) = match frame {
            Frame::Stdout(bytes) => (&mut stdout, bytes),
            Frame::Stderr(bytes) => (&mut stderr, bytes),
            Frame::Exit(ending) => return Ok(ending.exit_code.into()),
            Frame::Error(problem) => return Err(Error::Api(problem)),
            Frame::Stdin(_) | Frame::Resize(_) => break,
        };
        stream.write_all(&bytes).await.map_err(output::unwritable)?;
        stream.flush().await.map_err(output::unwritable)?;
    }
    Err(Error::BrokeOff)
}
