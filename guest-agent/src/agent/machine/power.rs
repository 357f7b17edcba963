//! `reboot` and `poweroff` from inside the guest, with an init or without one.
//!
//! The agent's binary is also those programs. They ask the agent over a socket, so the default user needs
//! no `sudo`, which a small image does not have. The agent's main thread answers.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::mount::MountFlags;
use rustix::system::RebootCommand;

use super::{INITRAMFS, Machine, services};
use crate::agent::channel::poll;
use crate::agent::commands::Commands;
use crate::agent::failure::{Context, Result, log};
use crate::agent::server::Server;
use crate::agent::sys::{self, Signals};

const SOCKET: &str = "/run/slipway/power";
const GRACE: Duration = Duration::from_secs(3);
/// How long the command that asked has to end by itself, so that its caller sees it succeed.
const FAREWELL: Duration = Duration::from_millis(500);

/// Gives `folder` whichever of the programs it lacks.
pub(super) fn link_programs(folder: &str) -> Result {
    for path in ["reboot", "poweroff", "halt"].map(|name| format!("{folder}/{name}")) {
        if fs::symlink_metadata(&path).is_err() {
            fs::create_dir_all(folder)
                .and_then(|()| symlink(format!("{INITRAMFS}/init"), &path))
                .context(format_args!("linking {path}"))?;
        }
    }
    Ok(())
}

/// The whole of the programs `reboot`, `poweroff` and `halt`.
pub(in crate::agent) fn ask_for_power(program: &str) -> ExitCode {
    if std::env::args_os()
        .skip(1)
        .any(|argument| !["-f", "--force", "now"].iter().any(|known| argument == *known))
    {
        if services::image_has_init() {
            let _ = Command::new(format!("/sbin/{program}")).args(std::env::args_os().skip(1)).exec();
        }
        eprintln!("usage: {program}");
        return ExitCode::from(2);
    }
    let ask = |mut agent: UnixStream| {
        agent.write_all(&[u8::from(program == "reboot")]).and_then(|()| agent.read_exact(&mut [0]))
    };
    if UnixStream::connect(SOCKET).and_then(ask).is_err() {
        eprintln!("{program}: only root and the sandbox's default user may do that");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

pub(super) fn listen() -> Result<UnixListener> {
    UnixListener::bind(SOCKET)
        .and_then(|listener| fs::set_permissions(SOCKET, Permissions::from_mode(0o666)).map(|()| listener))
        .context(format_args!("listening on {SOCKET}"))
}

/// So that a broad `pkill` or `kill -1` in the guest does not end the agent.
pub(super) fn take_over_signals() -> Result<Signals> {
    Signals::take_over(&[
        libc::SIGTERM,
        libc::SIGINT,
        libc::SIGHUP,
        libc::SIGQUIT,
        libc::SIGUSR1,
        libc::SIGUSR2,
    ])
    .context("taking over signals")
}

/// Returns when the init is about to end the machine.
pub(super) fn watch(server: &Server, signals: &Signals, requests: &UnixListener) -> Result {
    let (commands, Some(machine)) = (&server.commands, &server.machine) else { return Ok(()) };
    loop {
        let mut fds = [PollFd::new(&signals.0, PollFlags::IN), PollFd::new(requests, PollFlags::IN)];
        log(poll(&mut fds, None));
        if !fds[0].revents().is_empty() && matches!(signals.next(), Ok((libc::SIGTERM, 1))) {
            // The init would wait a long time for a command that ignores its signal.
            super::end_commands(commands, Instant::now() + GRACE);
            return Ok(());
        }
        if !fds[1].revents().is_empty()
            && let Some(restart) = accept(requests, commands)
        {
            log(end_machine(machine, commands, restart));
        }
    }
}

/// Whether a caller that has the right asks for a restart, as against a power-off.
fn accept(requests: &UnixListener, commands: &Commands) -> Option<bool> {
    let (mut caller, _) = requests.accept().ok()?;
    let uid = rustix::net::sockopt::socket_peercred(&caller).ok()?.uid;
    if !uid.is_root() && commands.user(None).ok()?.uid != uid {
        return None;
    }
    let mut restart = [0];
    caller.set_read_timeout(Some(GRACE)).and_then(|()| caller.read_exact(&mut restart)).ok()?;
    caller.write_all(&[0]).ok()?;
    Some(restart == [1])
}

fn end_machine(machine: &Machine, commands: &Commands, restart: bool) -> Result {
    if let Some(cgroups) = &commands.cgroups {
        cgroups.parent.wait_until_empty(Instant::now() + FAREWELL);
    }
    if machine.has_init() {
        // Until it has started, systemd may not be listening. The numbers are in systemd(1).
        machine.services_up.wait_until(Instant::now() + services::LONGEST_HOLD);
        if fs::exists("/run/systemd/system").unwrap_or(false) {
            return sys::kill(1, libc::SIGRTMIN() + if restart { 5 } else { 4 })
                .context("signalling the init");
        }
    }
    super::end_commands(commands, Instant::now() + GRACE);
    rustix::fs::sync();
    // This leaves no journal to replay. It fails while a file is open for writing, and the sync is enough.
    let _ = rustix::mount::mount_remount("/", MountFlags::RDONLY, "");
    rustix::system::reboot(if restart { RebootCommand::Restart } else { RebootCommand::PowerOff })
        .context("ending the machine")
}
