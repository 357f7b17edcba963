//! PID 1 of the emulated host: sets the machine up, reaps orphans, and powers off when the link ends.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::{env, io};

use rustix::mount::{MountFlags, mount, mount_bind, mount_move};
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::system::{RebootCommand, finit_module, reboot, sethostname};

use crate::{Context, uplink};

const MOUNTS: [(&str, &str, &CStr); 8] = [
    ("proc", "/proc", c""),
    ("sysfs", "/sys", c""),
    ("cgroup2", "/sys/fs/cgroup", c""),
    ("devtmpfs", "/dev", c""),
    ("devpts", "/dev/pts", c"ptmxmode=666"),
    ("tmpfs", "/dev/shm", c""),
    ("tmpfs", "/run", c"mode=755"),
    ("tmpfs", "/tmp", c"size=90%"),
];

pub(crate) fn run() -> io::Result<()> {
    set_up()?;
    let server = Pid::from_child(&Command::new("/init").arg("inside").spawn()?);
    while rustix::process::wait(WaitOptions::empty())?.is_none_or(|(pid, _)| pid != server) {}

    // Group 1 means every other process. There may be none.
    let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
    rustix::fs::sync();
    Ok(reboot(RebootCommand::PowerOff)?)
}

fn set_up() -> io::Result<()> {
    // A jail cannot `pivot_root` away from the initramfs itself, but can from a bind mount of it.
    fs::create_dir("/bound")?;
    mount_bind("/", "/bound")?;
    env::set_current_dir("/bound")?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    fs::set_permissions("/", fs::Permissions::from_mode(0o755))?;

    for (kind, path, options) in MOUNTS {
        fs::create_dir_all(path)?;
        mount(kind, path, kind, MountFlags::empty(), options).context(path)?;
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }

    let modules = fs::read_dir("/early")?.map(|entry| Ok(entry?.path()));
    let mut modules = modules.collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        finit_module(File::open(&module)?, c"", 0).context(module.display())?;
    }
    fs::remove_dir_all("/early")?;

    let descriptors = Some(1 << 20);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors })?;
    sethostname(b"localhost")?;
    uplink::configure().context("setting up the network")
}
