//! Confines a machine's process before it sees a guest or a saved state.
//!
//! Without seccomp no machine runs. The other layers need root or a recent kernel, and are reported.
//! What all machines can share, such as a network with nothing in it, is made once in the warm parent.
#![allow(unsafe_code, reason = "forks into namespaces and a control group")]

mod cgroup;
mod seccomp;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};

use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetStatus, Scope};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Gid, Resource, Rlimit, Uid};
use rustix::thread::UnshareFlags;

use self::cgroup::Groups;
use self::seccomp::Filter;
use crate::error::{During, Error, Result};
use crate::protocol::{JailLayer, Shape};

/// A machine's user and group are this plus its process id: past the ranges given to users and containers.
const FIRST_ID: u32 = 0x7000_0000;
/// Address space for all but the guest's memory: the program, stacks and every stream's buffer.
const OWN_MEMORY: u64 = 2 << 30;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// The warm parent's part.
pub(crate) struct Jail {
    /// None only in [`Jail::absent`].
    filter: Option<Filter>,
    proc: OwnedFd,
    namespaces: Result<()>,
    groups: Result<Groups>,
}

pub(crate) enum Forked {
    Parent { pid: u32, pidfd: OwnedFd },
    Child(Cell),
}

/// A new process's part, still open.
pub(crate) struct Cell {
    jail: Jail,
    group: Result<()>,
}

impl Jail {
    /// Moves this process, which must have one thread, to where its children start from.
    pub(crate) fn new() -> Result<Self> {
        let filter = Filter::new().during("compiling the seccomp filter")?;
        let proc = open_proc()?;
        let none = Rlimit { current: Some(0), maximum: Some(0) };
        rustix::process::setrlimit(Resource::Core, none).during("turning off core dumps")?;
        let groups = Groups::new().during("setting up control groups");
        let namespaces = as_root(|| leave_the_host().during("entering namespaces"));
        Ok(Self { filter: Some(filter), proc, namespaces, groups })
    }

    /// One that confines nothing, against which to measure the real one.
    pub(crate) fn absent() -> Result<Self> {
        let off = || Error::failed("not used", "there is no jail");
        Ok(Self { filter: None, proc: open_proc()?, namespaces: Err(off()), groups: Err(off()) })
    }

    /// Forks. The parent, which must have one thread, keeps the jail; the child takes it out of `slot`.
    pub(crate) fn fork(slot: &mut Option<Self>) -> Result<Forked> {
        let jail = slot.as_mut().ok_or(Error::Gone)?;
        let groups = jail.groups.as_mut().map_err(|error| error.clone());
        let group = groups.and_then(|groups| groups.take().during("choosing a control group"));
        let mut pidfd: libc::c_int = -1;
        // SAFETY: zeros are the default of every argument.
        let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
        arguments.flags = libc::CLONE_PIDFD as u64;
        arguments.pidfd = (&raw mut pidfd).expose_provenance() as u64;
        arguments.exit_signal = libc::SIGCHLD as u64;
        if jail.namespaces.is_ok() {
            arguments.flags |= libc::CLONE_NEWPID as u64;
        }
        // Moving a process into a group later would wait for a grace period of RCU.
        if let Ok(group) = &group {
            arguments.flags |= CLONE_INTO_CGROUP;
            arguments.cgroup = group.as_raw_fd() as u64;
        }
        // SAFETY: this is a fork with its own stack and memory. With one thread no lock can be held, so
        // libc's handlers for a fork have nothing to do.
        match unsafe { libc::syscall(libc::SYS_clone3, &raw mut arguments, size_of_val(&arguments)) } {
            -1 => Err(io::Error::last_os_error()).during("forking a machine's process"),
            0 => {
                // The descriptor stays open, to hold the group's lock.
                let group = group.map(|group| _ = group.into_raw_fd());
                Ok(Forked::Child(Cell { jail: slot.take().ok_or(Error::Gone)?, group }))
            }
            // SAFETY: the kernel has just made this descriptor for us.
            pid => Ok(Forked::Parent { pid: pid as u32, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } }),
        }
    }
}

impl Cell {
    pub(crate) fn page_map(&self) -> Result<File> {
        let opened = rustix::fs::openat(&self.jail.proc, "self/pagemap", OFlags::CLOEXEC, Mode::empty());
        opened.map(File::from).during("opening /proc/self/pagemap")
    }

    /// Locks this process in. It must have one thread.
    pub(crate) fn close(self) -> Result<Layers> {
        let Jail { filter, proc, namespaces, groups } = self.jail;
        // Where there is no control group, the scheduler can share a CPU between sessions.
        rustix::process::setsid().during("starting a session")?;
        let Some(filter) = filter else {
            let off = || namespaces.clone();
            return Ok(Layers { landlock: off(), user: off(), namespaces: off(), group: off() });
        };
        let user = as_root(|| become_nobody(&proc).during("changing user"));
        drop((proc, groups));
        let landlock = forbid_paths();
        filter.apply().during("applying the seccomp filter")?;
        Ok(Layers { landlock, user, namespaces, group: self.group })
    }
}

/// How each optional layer fared.
pub(crate) struct Layers {
    landlock: Result<()>,
    user: Result<()>,
    namespaces: Result<()>,
    group: Result<()>,
}

impl Layers {
    pub(crate) fn report(&self) -> Vec<JailLayer> {
        let file = rustix::fs::open("/", OFlags::PATH, Mode::empty());
        let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None);
        let seccomp = match (file, socket) {
            (Err(_), Err(_)) => Ok(()),
            _ => Err(Error::failed("testing the filter", "a file or a socket was opened")),
        };
        let layers = [
            ("seccomp", &seccomp, "cannot open a file or a socket, or start a program"),
            ("no new privileges", &seccomp, "cannot gain any"),
            ("restricted io_uring", &seccomp, "one ring, limited to the disk's operations"),
            ("Landlock", &self.landlock, "no access to any path"),
            ("unprivileged user", &self.user, "a user and a group for each machine"),
            ("namespaces", &self.namespaces, "an empty root, and no network, IPC or other process in sight"),
            (
                "cgroup limits",
                &self.group,
                "equal shares of CPU, equal weights on disks, and a bound on threads",
            ),
        ];
        let describe = |(name, outcome, effect): (&str, &Result<()>, &str)| JailLayer {
            name: name.into(),
            in_force: outcome.is_ok(),
            detail: outcome.as_ref().map_or_else(Error::to_string, |()| effect.into()),
        };
        layers.map(describe).into()
    }
}

/// Bounds this process's memory for good, once the guest's size is known.
pub(crate) fn limit_memory(shape: Shape) -> Result<()> {
    lower_limit(Resource::As, shape.memory_bytes() + OWN_MEMORY).during("limiting memory")
}

/// Bounds the size of any file that this process writes, for good: an `overlay`, or the guest's saved memory.
pub(crate) fn limit_files(shape: Shape, overlay: u64) -> Result<()> {
    lower_limit(Resource::Fsize, overlay.max(shape.memory_bytes())).during("limiting the size of files")
}

fn lower_limit(resource: Resource, ours: u64) -> rustix::io::Result<()> {
    let limit = Some(rustix::process::getrlimit(resource).maximum.map_or(ours, |set| set.min(ours)));
    rustix::process::setrlimit(resource, Rlimit { current: limit, maximum: limit })
}

fn open_proc() -> Result<OwnedFd> {
    rustix::fs::open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).during("opening /proc")
}

fn as_root<T>(step: impl FnOnce() -> Result<T>) -> Result<T> {
    if rustix::process::geteuid().is_root() {
        step()
    } else {
        Err(Error::failed("not used", "it needs root"))
    }
}

fn leave_the_host() -> io::Result<()> {
    // SAFETY: the table of descriptors is not among what is unshared.
    unsafe {
        rustix::thread::unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)
    }?;
    // A file system that is mounted nowhere, so nothing lies above it. A mount namespace would add nothing,
    // and would keep the host's file systems from being unmounted.
    let empty = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&empty)?;
    let root =
        rustix::mount::fsmount(&empty, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
    rustix::process::fchdir(root)?;
    Ok(rustix::process::chroot(".")?)
}

fn become_nobody(proc: &OwnedFd) -> io::Result<()> {
    // In its own namespace the process is number 1.
    let pid = rustix::fs::readlinkat(proc, "self", Vec::new())?;
    let id = FIRST_ID + pid.to_string_lossy().parse::<u32>().map_err(io::Error::other)?;
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_gid(group, group, group)?;
    Ok(rustix::thread::set_thread_res_uid(user, user, user)?)
}

/// An empty Landlock domain: no path, no TCP port, and no signal or abstract socket outside it.
fn forbid_paths() -> Result<()> {
    let restrict = || {
        let ruleset = Ruleset::default().handle_access(AccessFs::from_all(ABI::V6))?;
        ruleset
            .handle_access(AccessNet::from_all(ABI::V6))?
            .scope(Scope::from_all(ABI::V6))?
            .create()?
            .restrict_self()
    };
    match restrict().during("applying Landlock")?.ruleset {
        RulesetStatus::NotEnforced => Err(Error::failed("not used", "the host's kernel does not enable it")),
        _ => Ok(()),
    }
}
