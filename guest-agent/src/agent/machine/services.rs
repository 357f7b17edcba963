//! Running systemd beside commands that started before it.
//!
//! Ready does not wait for the init. So nothing that a command has done by then may be undone by it, and
//! the two programs that would fail or mislead without it are held until it has finished starting.

use std::ffi::CStr;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{EventfdFlags, PollFd, PollFlags};

use super::boot::set;
use super::{CGROUP, USUAL_UID};
use crate::agent::channel::poll;
use crate::agent::commands::{Cgroup, Commands};
use crate::agent::failure::{Context, Result, log};
use crate::agent::sys::ExecGate;
use crate::protocol::Command;

pub(super) const INIT: &str = "/sbin/init";
pub(super) const NOTIFY_SOCKET: &str = "/run/slipway/notify";
/// Units here are in memory, and outrank those on the disk.
const UNITS: &str = "/run/systemd/system.control";
const HELD: [&CStr; 4] =
    [c"/usr/bin/systemctl", c"/usr/bin/systemd-run", c"/usr/bin/docker", c"/usr/local/bin/docker"];
/// After this they run anyway: a service that never finishes starting is repaired with `systemctl`.
pub(super) const LONGEST_HOLD: Duration = Duration::from_secs(180);
const STOP_TARGET: &str = "slipway-stop.target";

static IS_HOLDING: AtomicBool = AtomicBool::new(false);

/// Whether running `program` now might wait for services.
pub(in crate::agent) fn waits_for_services(program: &str) -> bool {
    let name = |path: &'static CStr| path.to_str().ok().and_then(|path| path.rsplit('/').next());
    IS_HOLDING.load(Relaxed) && HELD.into_iter().any(|held| name(held) == program.rsplit('/').next())
}

/// Other inits are not started: in a container image, `/sbin/init` is most often a stray link to BusyBox.
pub(super) fn image_has_init() -> bool {
    fs::read_link(INIT).is_ok_and(|target| target.ends_with("systemd")) && Path::new(INIT).exists()
}

pub(super) fn write_unit(name: &str, text: &str) -> Result {
    let path = Path::new(UNITS).join(name);
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(&path, text))
        .context(format_args!("writing {name}"))
}

pub(super) fn write_overrides() -> Result {
    // Without `--remove`, which would empty `/tmp` and parts of `/run` under the first commands.
    let create_only =
        "[Service]\nExecStart=\nExecStart=systemd-tmpfiles --create --boot --exclude-prefix=/dev\n";
    write_unit("systemd-tmpfiles-setup.service.d/slipway.conf", create_only)?;
    // The end of the last login would remove the folder, which commands use too.
    write_unit(&format!("user-runtime-dir@{USUAL_UID}.service.d/slipway.conf"), "[Service]\nExecStop=\n")?;
    // Every ordinary service conflicts with `shutdown.target`, which by itself powers nothing off.
    write_unit(
        STOP_TARGET,
        "[Unit]\nDefaultDependencies=no\nRequires=shutdown.target\nAfter=shutdown.target\n",
    )?;
    // `/tmp` stays on the disk and is kept however long the sandbox was stopped. Nobody logs in on a console.
    for unit in ["tmp.mount", "systemd-tmpfiles-clean.timer", "getty.target", "serial-getty@ttyS0.service"] {
        symlink("/dev/null", format!("{UNITS}/{unit}")).context(format_args!("masking {unit}"))?;
    }
    Ok(())
}

/// Removes the locks that the init would have removed, unless they were made after `started`.
pub(super) fn remove_stale_locks(started: SystemTime) {
    let is_stale = |path: &Path| {
        fs::symlink_metadata(path).and_then(|file| file.modified()).is_ok_and(|time| time < started)
    };
    let temporary =
        ["/tmp", "/var/tmp", "/tmp/.X11-unix"].into_iter().flat_map(fs::read_dir).flatten().flatten();
    let leftovers = temporary.map(|entry| entry.path()).filter(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("systemd-private-")
            || name.starts_with(".X") && name.ends_with("-lock")
            || path.parent() == Some(Path::new("/tmp/.X11-unix"))
    });
    let accounts = ["passwd", "shadow", "group", "gshadow", "subuid", "subgid"]
        .map(|name| format!("/etc/{name}.lock").into());
    for path in leftovers.chain(accounts).filter(|path| is_stale(path)) {
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    }
}

/// For PID 1, when it could not become the init.
pub(super) fn report_that_none_will_start() {
    log(UnixDatagram::unbound()
        .and_then(|socket| socket.send_to(b"READY=1", NOTIFY_SOCKET))
        .context("telling the agent"));
}

/// An event that stays readable once services are up.
pub(super) struct Up(OwnedFd);

impl Up {
    pub(super) fn new() -> Result<Self> {
        rustix::event::eventfd(0, EventfdFlags::CLOEXEC).map(Self).context("making an event")
    }

    pub(super) fn announce(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(super) fn wait_until(&self, deadline: Instant) {
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(deadline));
    }
}

impl AsFd for Up {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The time between ready and services.
pub(super) struct Startup {
    notifications: UnixDatagram,
    gate: ExecGate,
}

impl Startup {
    pub(super) fn begin() -> Result<Self> {
        let notifications = UnixDatagram::bind(NOTIFY_SOCKET).context("listening to the init")?;
        let gate = ExecGate::new().context("holding programs until services are up")?;
        // An image need not have them all.
        HELD.into_iter().for_each(|path| _ = gate.add(path));
        IS_HOLDING.store(true, Relaxed);
        Ok(Self { notifications, gate })
    }

    /// Returns when the init has finished starting.
    pub(super) fn follow(self) -> Result {
        let Self { notifications, gate } = self;
        // Commands come first during the boot. With more weight, or for longer, a busy one would starve the
        // kernel's own threads, which carry the host's requests and write to the disk.
        let weight = format!("{CGROUP}/cpu.weight");
        log(set(&weight, "500"));
        let deadline = Instant::now() + LONGEST_HOLD;
        let (mut held, mut is_up) = (Vec::new(), false);
        while !is_up {
            let mut fds = [PollFd::new(&notifications, PollFlags::IN), PollFd::new(&gate.0, PollFlags::IN)];
            if !poll(&mut fds, Some(deadline))? {
                break;
            }
            if !fds[1].revents().is_empty() {
                match gate.next() {
                    Ok(exec) if is_command(exec.pid) => held.push(exec),
                    // Services run these programs too, and the start depends on them.
                    other => log(other.and_then(|exec| gate.allow(exec)).context("letting a program run")),
                }
            }
            is_up = !fds[0].revents().is_empty() && says_ready(&notifications)?;
        }
        IS_HOLDING.store(false, Relaxed);
        // Closing it lets every held program run.
        drop(gate);
        log(set(&weight, "100"));
        while !is_up {
            is_up = says_ready(&notifications)?;
        }
        Ok(())
    }
}

fn says_ready(notifications: &UnixDatagram) -> Result<bool> {
    let mut message = [0; 1024];
    let length = notifications.recv(&mut message).context("listening to the init")?;
    Ok(message[..length].split(|&byte| byte == b'\n').any(|line| line == b"READY=1"))
}

fn is_command(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|cgroup| cgroup.contains("::/slipway/"))
}

/// Stops services in their proper order, and kills those that outlast `deadline`.
pub(super) fn stop(commands: &Commands, deadline: Instant) {
    let mut stop = Command::argv(["systemctl", "start", "--job-mode=replace-irreversibly", STOP_TARGET]);
    stop.timeout = Some(deadline.saturating_duration_since(Instant::now()));
    log(commands.run_quietly(stop));
    for slice in ["system", "user", "machine"]
        .into_iter()
        .flat_map(|name| Cgroup::open(format!("/sys/fs/cgroup/{name}.slice")))
    {
        slice.kill();
        slice.wait_until_empty(Instant::now() + super::KILL_TIME);
    }
}

/// Signals the SSH server that listens, if one does, and none of its sessions.
pub(super) fn signal_ssh_server(signal: i32) {
    let pid = fs::read_to_string("/run/sshd.pid").ok().and_then(|pid| pid.trim().parse::<i32>().ok());
    if let Some(pid) =
        pid.filter(|pid| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"sshd\n"))
    {
        log(crate::agent::sys::kill(pid, signal).context("signalling the SSH server"));
    }
}
