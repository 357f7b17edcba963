//! A control group for each machine, which gives it an equal share of CPU and disk however many threads it
//! has, and bounds those. They lie under the highest group that this user may change: the root for root, and
//! otherwise one that was delegated to it.
//!
//! Groups are reused, since making one is slow. A machine holds a lock on its own, which ends when it does.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

const ROOT: &str = "/sys/fs/cgroup";
const PARENT: &str = "slipway-machines";
/// vCPUs, and the kernel's workers for the disk's ring.
const MAX_THREADS: &str = "512";
/// How many groups to try before making another.
const PROBES: u32 = 8;

pub(super) struct Groups {
    parent: OwnedFd,
    known: u32,
    cursor: u32,
}

impl Groups {
    pub(super) fn new() -> io::Result<Self> {
        let top = highest_own()?;
        let is_empty = std::fs::read(top.join("cgroup.procs"))?.is_empty();
        let top = open_folder(rustix::fs::CWD, &top)?;
        // Only the true root has no type. Controllers enabled in any other group that holds processes would
        // turn it into a group of threads.
        if is_empty || rustix::fs::statat(&top, "cgroup.type", AtFlags::empty()).is_err() {
            enable_controllers(&top)?;
        }
        let parent = make_folder(&top, PARENT)?;
        enable_controllers(&parent)?;
        Ok(Self { parent, known: 0, cursor: 0 })
    }

    /// A group that no machine is in, locked for as long as this descriptor or a copy is open.
    pub(super) fn take(&mut self) -> io::Result<OwnedFd> {
        for _ in 0..PROBES.min(self.known) {
            self.cursor = (self.cursor + 1) % self.known;
            if let Some(group) = self.lock(self.cursor)? {
                return Ok(group);
            }
        }
        loop {
            self.known += 1;
            if let Some(group) = self.lock(self.known - 1)? {
                return Ok(group);
            }
        }
    }

    fn lock(&self, number: u32) -> io::Result<Option<OwnedFd>> {
        let group = make_folder(&self.parent, &number.to_string())?;
        match rustix::fs::flock(&group, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => return Ok(None),
            locked => locked?,
        }
        write(&group, "pids.max", MAX_THREADS)?;
        Ok(Some(group))
    }
}

/// Of this process's group and those above it.
fn highest_own() -> io::Result<PathBuf> {
    let membership = std::fs::read_to_string("/proc/self/cgroup")?;
    let own =
        Path::new(ROOT).join(membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
    let is_own =
        |group: &&Path| rustix::fs::access(group.join("cgroup.subtree_control"), Access::WRITE_OK).is_ok();
    let highest = own.ancestors().take_while(|group| group.starts_with(ROOT)).filter(is_own).last();
    highest
        .map(Into::into)
        .ok_or_else(|| io::Error::other("it needs cgroup v2, and root or a delegated group"))
}

fn enable_controllers(group: &OwnedFd) -> io::Result<()> {
    write(group, "cgroup.subtree_control", "+cpu +pids").map_err(|errno| {
        io::Error::other(format!("the cpu and pids controllers are not available to this process: {errno}"))
    })?;
    // It takes both for the kernel to charge buffered writes to the group that made them.
    let _ = write(group, "cgroup.subtree_control", "+io +memory");
    Ok(())
}

fn open_folder(parent: impl std::os::fd::AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(parent, name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

fn make_folder(parent: &OwnedFd, name: &str) -> rustix::io::Result<OwnedFd> {
    match rustix::fs::mkdirat(parent, name, Mode::from(0o755)) {
        Ok(()) | Err(Errno::EXIST) => open_folder(parent, name),
        Err(error) => Err(error),
    }
}

fn write(group: &OwnedFd, name: &str, value: &str) -> rustix::io::Result<()> {
    let file = rustix::fs::openat(group, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, value.as_bytes()).map(drop)
}
