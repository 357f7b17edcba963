//! The guest as a whole: from a booted kernel with no disk to a running sandbox, and to its end.
//!
//! A machine only moves forward: booted, mounted, started. Each step can be asked for again and then does
//! only what is left. This code changes mounts, the clock and the network, and runs only under [`boot`].

mod balloon;
mod boot;
mod containers;
mod disk;
mod halt;
mod identity;
mod power;
mod secrets;
mod services;

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{PollFd, PollFlags};
use serde::Serialize;

pub(super) use boot::boot;
pub(super) use power::ask_for_power;
pub(super) use services::waits_for_services;

use super::channel::{Channel, poll};
use super::commands::{Commands, check_variables};
use super::failure::{Context, Result, invalid, log};
use super::lock;
use crate::protocol::{Command, Environment, Failure, FailureKind, Identity, Phase, Ready, Start, frame};
use balloon::Balloon;
use boot::{FirstProcess, Order};
use disk::Disk;
use identity::Kernel;
use services::{Startup, Up};

/// The user of the built-in images.
pub(super) const USUAL_UID: u32 = 1000;
pub(super) const RUNTIME_FOLDER: &str = "/run/user/1000";
/// Where the agent's binary and the kernel's modules stay in sight after the root has changed.
const INITRAMFS: &str = "/run/slipway/boot";
const CGROUP: &str = "/sys/fs/cgroup/slipway";
/// How long killed processes are waited for. One that is stuck in the kernel may never go.
const KILL_TIME: Duration = Duration::from_secs(2);
const LONGEST_HEAD_START: Duration = Duration::from_secs(1);
/// The shells and the small programs that first commands most often are. Their pages are shared by every
/// sandbox of the template, and each that is missing is a read from the disk.
const REHEARSAL: &str = "sh -c :; env true; env echo; cat </dev/null; ls; uname";
const MAX_WARNINGS: usize = 8;

pub(super) struct Machine {
    first_process: FirstProcess,
    kernel: Kernel,
    disk: Disk,
    balloon: Balloon,
    /// Set when the disk has become the root.
    has_init: OnceLock<bool>,
    services_up: Up,
    /// Held while the disk is written, so `Ping`, commands and freezes never take it.
    state: Mutex<State>,
    /// The id that the SSH host key must belong to, held while that key is deleted or made.
    key_owner: Mutex<String>,
}

#[derive(Default)]
struct State {
    /// The size that the file system is known to fill.
    disk_bytes: u64,
    /// Present from the mount of an image with an init until that init is started.
    startup: Option<Startup>,
    started_at: Option<SystemTime>,
    /// The init waits for the first command to end, but not past this time.
    head_start: Option<(mpsc::Receiver<()>, Instant)>,
    is_finished: bool,
}

struct Stopwatch {
    last: Instant,
    phases: Vec<(Phase, Duration)>,
}

impl Stopwatch {
    fn new() -> Self {
        Self { last: Instant::now(), phases: Vec::new() }
    }

    fn lap(&mut self, phase: Phase) {
        let now = Instant::now();
        self.phases.push((phase, now - std::mem::replace(&mut self.last, now)));
    }
}

fn warnings(results: impl IntoIterator<Item = Result>) -> Vec<String> {
    let messages = results.into_iter().filter_map(Result::err).map(|failure| failure.message);
    messages.take(MAX_WARNINGS).map(|message| message.chars().take(1000).collect()).collect()
}

impl Machine {
    fn new(first_process: FirstProcess) -> Result<Self> {
        Ok(Self {
            first_process,
            kernel: Kernel::new()?,
            disk: Disk::new()?,
            balloon: Balloon::hold_back()?,
            has_init: OnceLock::new(),
            services_up: Up::new()?,
            state: Mutex::default(),
            key_owner: Mutex::default(),
        })
    }

    fn has_init(&self) -> bool {
        self.has_init.get() == Some(&true)
    }

    fn require_disk(&self) -> Result {
        self.has_init.get().map(drop).ok_or_else(|| invalid("the sandbox has not been started"))
    }

    pub(super) fn address(&self) -> Option<Ipv4Addr> {
        self.kernel.address()
    }

    /// Fills the kernel's caches and the agent's page tables with what a start and a command use.
    pub(super) fn warm(&self, commands: &Commands) -> Result {
        commands.cgroups.as_ref().map_or(Ok(()), |cgroups| cgroups.stock_up())?;
        self.disk.size()?;
        // A prepared machine has its shell in memory, and so can run it before its disk is back.
        let command = match self.has_init.get() {
            Some(_) => Command::shell(REHEARSAL),
            None => Command::argv([format!("{INITRAMFS}/init")]),
        };
        let env = vec![("LANG".into(), "C.UTF-8".into())];
        commands.run_quietly(Command { user: Some(USUAL_UID.to_string()), env, ..command }).map(drop)
    }

    pub(super) fn prepare(&self, commands: &Commands, disk_bytes: u64, user: Option<String>) -> Result {
        let mut state = lock(&self.state);
        if state.started_at.is_some() {
            return Err(invalid("a sandbox that has started cannot become a template"));
        }
        self.warm(commands)?;
        self.mount(&mut state, disk_bytes, &mut Stopwatch::new())?.into_iter().collect::<Result>()?;
        // These only cache what a start reads, and give its files their blocks. An image may have no shell.
        let _ = identity::write_files("sandbox", None, None);
        let _ = identity::drop_foreign_host_keys("");
        let _ = commands.user(user.as_deref()).map(|user| secrets::rehearse(&user));
        let (env, timeout) = (vec![("LANG".into(), "C.UTF-8".into())], Some(Duration::from_secs(60)));
        let _ = commands.run_quietly(Command { user, env, timeout, ..Command::shell(REHEARSAL) });
        // A freeze empties the journal. Thawing now spares each start a synchronous write, and with nothing
        // running, nothing more is written.
        self.disk.freeze().map(drop)
    }

    /// Returns the results that must not fail a start.
    fn mount(&self, state: &mut State, disk_bytes: u64, stopwatch: &mut Stopwatch) -> Result<Vec<Result>> {
        let mut results = Vec::new();
        if state.disk_bytes >= disk_bytes && self.has_init.get().is_some() {
            return Ok(results);
        }
        self.disk.wait_for(disk_bytes)?;
        stopwatch.lap(Phase::Disk);
        if self.has_init.get().is_none() {
            disk::enter()?;
            let has_init = *self.has_init.get_or_init(services::image_has_init);
            self.first_process.order(Order::EnterRoot)?;
            results.push(identity::adopt_image());
            // The first comes before the init's own programs in `PATH`. The second is in every `PATH`.
            results.push(power::link_programs(if has_init { "/usr/local/sbin" } else { "/sbin" }));
            state.startup = has_init.then(Startup::begin).transpose()?;
            stopwatch.lap(Phase::Mount);
        }
        results.push(disk::grow(disk_bytes));
        state.disk_bytes = disk_bytes;
        stopwatch.lap(Phase::Grow);
        Ok(results)
    }

    pub(super) fn start(&self, commands: &Commands, start: Start) -> Result<Ready> {
        let mut stopwatch = Stopwatch::new();
        let Start { identity, disk_bytes, environment, files } = start;
        check_variables(&environment.variables)?;
        let mut state = lock(&self.state);
        self.kernel.apply(&identity)?;
        if state.started_at.is_some() {
            // A pause was called off.
            halt::release();
        }
        stopwatch.lap(Phase::Kernel);
        let mut results = self.mount(&mut state, disk_bytes, &mut stopwatch)?;
        results.extend(self.take_identity(&identity)?);
        stopwatch.lap(Phase::Identity);
        results.extend(install(commands, environment, state.is_finished));
        let written = (!files.is_empty())
            .then(|| secrets::write_given_files(&identity.sandbox, &*commands.user(None)?, &files));
        let unwritten = warnings(written).pop();
        stopwatch.lap(Phase::Environment);
        state.started_at.get_or_insert(identity.now);
        if state.startup.is_some() {
            // Measured in these two phases, the time suits both hardware and an emulator.
            let pace =
                stopwatch.phases.iter().filter(|(phase, _)| [Phase::Kernel, Phase::Identity].contains(phase));
            let time = (pace.map(|(_, time)| time).sum::<Duration>() * 20).min(LONGEST_HEAD_START);
            state.head_start = Some((commands.watch_next_end(), Instant::now() + time));
        }
        Ok(Ready {
            has_init: self.has_init(),
            phases: stopwatch.phases,
            warnings: warnings(results),
            unwritten,
        })
    }

    /// Keeping another sandbox's host key is the one failure that stops a start.
    fn take_identity(&self, identity: &Identity) -> Result<[Result; 4]> {
        let mut key_owner = lock(&self.key_owner);
        if *key_owner != identity.sandbox {
            identity::drop_foreign_host_keys(&identity.sandbox)?;
            key_owner.clone_from(&identity.sandbox);
        }
        let dns = identity.network.map(|network| network.dns);
        Ok(identity::write_files(&identity.hostname, Some(identity.machine_id), dns))
    }

    /// The time in a request that waited long is stale, and the host then sends a fresh one.
    pub(super) fn reply_and_follow_clock(&self, channel: &mut Channel, reply: &impl Serialize) {
        let mut follow = || {
            channel.reply(reply)?;
            if poll(
                &mut [PollFd::new(channel, PollFlags::IN)],
                Some(Instant::now() + Duration::from_secs(30)),
            )? {
                let (_, payload) = channel.receive()?;
                identity::set_clock(frame::decode(channel.payload(payload))?)?;
                channel.reply(&())?;
            }
            Result::Ok(())
        };
        // Most often the host has simply closed the stream.
        let _ = follow();
    }

    /// What ready does not wait for.
    pub(super) fn finish_start(&self, commands: &Commands) {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.is_finished, true) {
            return;
        }
        let (startup, started_at, head_start) =
            (state.startup.take(), state.started_at, state.head_start.take());
        log(write_exports(commands));
        drop(state);
        if let Some((first_end, deadline)) = head_start {
            let _ = first_end.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
        let Some(startup) = startup else {
            self.services_up.announce();
            return log(self.balloon.begin_soon());
        };
        std::thread::scope(|scope| {
            // Services may never finish starting.
            let balloon = std::thread::Builder::new().spawn_scoped(scope, || log(self.balloon.begin_soon()));
            log(balloon.context("starting a thread"));
            // A file's time comes from a clock that lags by up to a tick.
            services::remove_stale_locks(
                started_at.unwrap_or(SystemTime::UNIX_EPOCH) - Duration::from_millis(20),
            );
            log(identity::ensure_host_key(commands, &lock(&self.key_owner)));
            log(containers::arrange_return());
            log(self.first_process.order(Order::BecomeInit).and_then(|()| startup.follow()));
            self.services_up.announce();
        });
    }

    /// Says whether this is a copy, for which [`finish_refresh`](Self::finish_refresh) remains to be done.
    pub(super) fn refresh(&self, identity: Identity) -> Result<bool> {
        self.require_disk()?;
        self.kernel.apply(&identity)?;
        // Whoever held a freeze when the memory was saved is not there any more.
        self.disk.thaw();
        let _state = lock(&self.state);
        // The sandbox that saved this memory has its files already.
        let is_copy = *lock(&self.key_owner) != identity.sandbox;
        if is_copy {
            self.take_identity(&identity)?.into_iter().for_each(log);
            // It has the source's key in memory, so it is held until there is a new one to read.
            services::signal_ssh_server(libc::SIGSTOP);
        }
        halt::release();
        Ok(is_copy)
    }

    pub(super) fn finish_refresh(&self, commands: &Commands) {
        log(identity::ensure_host_key(commands, &lock(&self.key_owner)));
        services::signal_ssh_server(libc::SIGHUP);
        services::signal_ssh_server(libc::SIGCONT);
    }

    pub(super) fn set_environment(
        &self,
        commands: &Commands,
        environment: Environment,
    ) -> Result<Vec<String>> {
        self.require_disk()?;
        check_variables(&environment.variables)?;
        let _state = lock(&self.state);
        Ok(warnings(install(commands, environment, true)))
    }

    pub(super) fn wait_services(&self, channel: &mut Channel) -> Result {
        channel.wait_for(self.services_up.as_fd())?;
        channel.reply(&())
    }

    pub(super) fn ssh_host_key(&self, commands: &Commands) -> Result<String> {
        self.require_disk()?;
        let key = identity::ensure_host_key(commands, &lock(&self.key_owner))?;
        key.ok_or_else(|| Failure::new(FailureKind::NotFound, "the sandbox's image has no OpenSSH"))
    }

    pub(super) fn sync(&self) -> Result {
        self.require_disk()?;
        disk::sync()
    }

    /// The freeze lasts until the host says so or the stream ends, so a daemon that dies leaves none behind.
    pub(super) fn freeze(&self, channel: &mut Channel) -> Result {
        self.require_disk()?;
        let halt = halt::Halt::all();
        let freeze = self.disk.freeze()?;
        channel.reply(&())?;
        channel.receive()?;
        drop((freeze, halt));
        channel.reply(&())
    }

    /// In a copy of this memory the stream is reset before the refresh arrives, and no process may run until then.
    pub(super) fn hold(&self, channel: &mut Channel) -> Result {
        let halt = halt::Halt::all();
        channel.reply(&())?;
        if channel.receive().is_err() {
            halt.keep_for(Duration::from_secs(30));
            return Ok(());
        }
        drop(halt);
        channel.reply(&())
    }

    pub(super) fn shutdown(&self, commands: &Commands, grace: Duration) -> Result {
        self.require_disk()?;
        let deadline = Instant::now() + grace.min(Duration::from_secs(3600));
        self.disk.thaw();
        log(containers::mark_running());
        // Commands go first, since they may be using services, but leave those half of the time.
        end_commands(
            commands,
            if self.has_init() { deadline - grace.min(Duration::from_secs(3600)) / 2 } else { deadline },
        );
        if self.has_init() {
            services::stop(commands, deadline);
        }
        disk::sync()
    }
}

/// An image whose default user is missing still starts, so that root can repair it.
fn install(commands: &Commands, mut environment: Environment, with_exports: bool) -> Vec<Result> {
    let secret_files = std::mem::take(&mut environment.secret_files);
    let with_exports = with_exports && *commands.environment() != environment;
    commands.set_environment(environment);
    let mut results = match commands.user(None) {
        Ok(user) => secrets::replace(&user, &secret_files),
        Err(failure) => return vec![Err(failure)],
    };
    results.extend(with_exports.then(|| write_exports(commands)));
    results
}

fn write_exports(commands: &Commands) -> Result {
    secrets::write_exports(&*commands.user(None)?, &commands.environment().variables)
}

fn end_commands(commands: &Commands, deadline: Instant) {
    let Some(cgroups) = &commands.cgroups else { return };
    cgroups.parent.terminate();
    if !cgroups.parent.wait_until_empty(deadline) {
        cgroups.kill_all();
        cgroups.parent.wait_until_empty(Instant::now() + KILL_TIME);
    }
}
