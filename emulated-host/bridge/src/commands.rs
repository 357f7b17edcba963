//! Commands run inside for a process outside. Each has one stream for control and one for each pipe.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use slipway_bridge::{Command, Reply};

use crate::Context;

/// The commands' ends of pipes, by token and descriptor number. Streams may arrive in any order.
static PIPES: Mutex<BTreeMap<(u128, u8), OwnedFd>> = Mutex::new(BTreeMap::new());
static PIPE_ARRIVED: Condvar = Condvar::new();

/// Returns the link's end.
pub(crate) fn pipe(token: u128, descriptor: u8) -> io::Result<OwnedFd> {
    let (reader, writer) = io::pipe()?;
    let (commands, links) =
        if descriptor == 0 { (reader.into(), writer.into()) } else { (writer.into(), reader.into()) };
    PIPES.lock().expect("no holder panics").insert((token, descriptor), commands);
    PIPE_ARRIVED.notify_all();
    Ok(links)
}

fn take_pipe(token: u128, descriptor: u8) -> io::Result<OwnedFd> {
    let key = (token, descriptor);
    let pipes = PIPES.lock().expect("no holder panics");
    let waited =
        PIPE_ARRIVED.wait_timeout_while(pipes, Duration::from_secs(60), |all| !all.contains_key(&key));
    waited.expect("no holder panics").0.remove(&key).ok_or_else(|| io::ErrorKind::TimedOut.into())
}

/// Returns the wait status.
pub(crate) fn run(token: u128, command: Command, mut control: &UnixStream) -> io::Result<i32> {
    // This thread has the link's priority, which the command would inherit.
    rustix::process::setpriority_process(None, 0)?;
    let mut child = std::process::Command::new(&command.program)
        .arg0(&command.name)
        .args(command.arguments)
        .env_clear()
        .envs(command.environment)
        .current_dir(command.folder.unwrap_or("/".into()))
        .process_group(0)
        .stdin(take_pipe(token, 0)?)
        .stdout(take_pipe(token, 1)?)
        .stderr(take_pipe(token, 2)?)
        .spawn()
        .context(format_args!("starting {}", command.name.display()))?;
    let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    // If the client has gone, the read below says so.
    let _ = slipway_bridge::send(control, &Reply::Ok(child.id()));
    loop {
        let mut sources = [PollFd::new(&process, PollFlags::IN), PollFd::new(control, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
        let mut signal = [0];
        if !sources[0].revents().is_empty() || control.read_exact(&mut signal).is_err() {
            child.kill()?;
            return Ok(child.wait()?.into_raw());
        }
        if let Some(signal) = Signal::from_named_raw(signal[0].into()) {
            pidfd_send_signal(&process, signal)?;
        }
    }
}
