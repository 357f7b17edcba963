//! From the kernel's `/init` to a listening agent, and what stays behind as PID 1.
//!
//! Everything that does not depend on the sandbox is done here, before any template is saved. The agent is
//! a child of PID 1, which leaves PID 1 free to become the image's init later.

use std::fs::{self, File, Permissions};
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit};
use rustix::system::RebootCommand;

use super::{CGROUP, INITRAMFS, Machine, RUNTIME_FOLDER, USUAL_UID, power, secrets, services};
use crate::agent::commands::{Cgroup, Cgroups, Commands};
use crate::agent::failure::{Context, Result, log};
use crate::agent::files::doing;
use crate::agent::server::{IDLE_WORKERS, Server};
use crate::agent::sys;
use crate::protocol::{DOORBELL_PORT, PORT};

/// What the agent asks of PID 1.
#[derive(Clone, Copy)]
pub(super) enum Order {
    /// The kernel's threads share PID 1's root, and look there for `modprobe`.
    EnterRoot,
    BecomeInit,
}

pub(super) struct FirstProcess(PipeWriter);

impl FirstProcess {
    pub(super) fn order(&self, order: Order) -> Result {
        (&self.0).write_all(&[order as u8]).context("writing to PID 1")
    }
}

/// Returns only after a failure, which the kernel then reports with a panic.
pub(in crate::agent) fn boot() -> ExitCode {
    log(set_up_system().and_then(|()| {
        let (reader, writer) = std::io::pipe().context("making a pipe")?;
        if sys::fork().context("starting the agent")? {
            drop(reader);
            run_agent(FirstProcess(writer))
        } else {
            drop(writer);
            stand_in_for_init(reader)
        }
    }));
    ExitCode::FAILURE
}

fn mount(kind: &str, target: &str, flags: MountFlags, options: &str) -> Result {
    let options = std::ffi::CString::new(options).unwrap_or_default();
    fs::create_dir_all(target)
        .and_then(|()| Ok(rustix::mount::mount(kind, target, kind, flags, options.as_c_str())?))
        .context(format_args!("mounting {target}"))
}

pub(super) fn set(path: &str, value: &str) -> Result {
    fs::write(path, value).context(format_args!("writing {path}"))
}

fn set_up_system() -> Result {
    let data = MountFlags::NOSUID | MountFlags::NODEV;
    let kernel = data | MountFlags::NOEXEC;
    mount("devtmpfs", "/dev", MountFlags::NOSUID, "mode=755")?;
    mount("proc", "/proc", kernel, "")?;
    mount("sysfs", "/sys", kernel, "")?;
    mount("cgroup2", "/sys/fs/cgroup", kernel, "nsdelegate,memory_recursiveprot")?;
    mount("devpts", "/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, "gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", data, "mode=1777")?;
    mount("mqueue", "/dev/mqueue", kernel, "")?;
    // An init would mount these over whatever the first commands had put there.
    mount("tmpfs", "/run", data, "mode=755,size=20%")?;
    mount("tmpfs", "/run/lock", kernel, "mode=1777,size=5m")?;
    mount("tmpfs", RUNTIME_FOLDER, data, &format!("mode=700,size=10%,uid={USUAL_UID},gid={USUAL_UID}"))?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}")).context("linking /dev/fd")?;
    }
    log(fs::set_permissions("/dev/fuse", Permissions::from_mode(0o666)).context("opening up /dev/fuse"));
    load_modules()?;
    for folder in [INITRAMFS, secrets::FOLDER] {
        fs::create_dir_all(folder).context(format_args!("making {folder}"))?;
    }
    fs::set_permissions("/", Permissions::from_mode(0o755)).context("closing the initramfs to users")?;
    rustix::mount::mount_bind("/", INITRAMFS).context("keeping the initramfs in sight")?;
    services::write_overrides()
}

fn load_modules() -> Result {
    let entries = fs::read_dir("/early").into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        let load = |module| Ok(rustix::system::finit_module(module, c"", 0)?);
        log(File::open(&path).and_then(load).context(doing("loading", &path)));
        fs::remove_file(&path).context(doing("deleting", &path))?;
    }
    Ok(())
}

fn stand_in_for_init(mut orders: PipeReader) -> Result {
    sys::set_automatic_reaping(true);
    let mut order = [0];
    while orders.read_exact(&mut order).is_ok() {
        if order == [Order::EnterRoot as u8] {
            // Going up from the root crosses into what has been mounted on top of it.
            log(rustix::process::chdir("/..")
                .and_then(|()| rustix::process::chroot("."))
                .context("entering the disk"));
        } else {
            sys::set_automatic_reaping(false);
            let mut init = std::process::Command::new(services::INIT);
            let error = init.arg("--show-status=no").env("NOTIFY_SOCKET", services::NOTIFY_SOCKET).exec();
            log(Err::<(), _>(error).context(doing("running", Path::new(services::INIT))));
            sys::set_automatic_reaping(true);
            services::report_that_none_will_start();
        }
    }
    // Somebody has killed the agent, and without one the machine is of no use.
    rustix::fs::sync();
    rustix::system::reboot(RebootCommand::Restart).context("restarting")
}

fn run_agent(first_process: FirstProcess) -> Result {
    sys::tune_allocator();
    sys::map_own_program();
    let signals = power::take_over_signals()?;
    rustix::thread::set_name(c"slipway-agent").context("naming the agent")?;
    rustix::process::setsid().context("leaving PID 1's session")?;
    set("/proc/self/oom_score_adj", "-1000")?;
    let files = Rlimit { current: Some(65_536), maximum: Some(1 << 20) };
    rustix::process::setrlimit(Resource::Nofile, files).context("raising the limit on open files")?;
    let commands = Commands::new(Some(make_cgroups()?));
    let machine = Machine::new(first_process)?;
    let buttons = power::listen()?;
    let server = sys::listen_on_vsock(PORT)
        .and_then(|listener| Server::new(listener, commands, Some(machine)))
        .context("listening on vsock")?;
    for _ in 0..IDLE_WORKERS {
        server.add_worker().context("starting a thread")?;
    }
    // The attempt is the message, and the host refuses it.
    let _ = sys::connect_to_host(DOORBELL_PORT);
    power::watch(server, &signals, &buttons)
}

fn make_cgroups() -> Result<Cgroups> {
    let commands = format!("{CGROUP}/commands");
    for folder in [&format!("{CGROUP}/agent"), &commands] {
        fs::create_dir_all(folder).context(format_args!("making {folder}"))?;
    }
    // With the cpu controller in use below it, an init cannot switch it off at the root.
    set("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +pids")?;
    set(&format!("{CGROUP}/cgroup.subtree_control"), "+cpu +pids")?;
    set(&format!("{commands}/cgroup.subtree_control"), "+pids")?;
    set(&format!("{CGROUP}/agent/cgroup.procs"), "0")?;
    set(&format!("{CGROUP}/agent/cpu.weight"), "1000")?;
    let limit =
        |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse::<u64>().ok();
    let tasks = ["threads-max", "pid_max"].into_iter().filter_map(limit).min().unwrap_or(32_768);
    // The kernel lets one user have half of them.
    Ok(Cgroups::new(Cgroup::open(commands)?, tasks * 2 / 5))
}
