//! A control group for each machine, which gives it an equal share of CPU and disk however many threads it
//! has, and bounds those.
//!
//! Groups are reused, since making one is slow. A machine holds a lock on its own, which ends when it does.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, FlockOperation, Mode, OFlags};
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
        let root = open_folder(rustix::fs::CWD, ROOT)?;
        // Only the true root has no type. Controllers enabled in a container's would turn it into a group of threads.
        if rustix::fs::statat(&root, "cgroup.type", AtFlags::empty()).is_err() {
            write(&root, "cgroup.subtree_control", "+cpu +pids")?;
            let _ = write(&root, "cgroup.subtree_control", "+io");
        }
        let parent = make_folder(&root, PARENT)?;
        write(&parent, "cgroup.subtree_control", "+cpu +pids")?;
        // Only some disks' schedulers know shares.
        let _ = write(&parent, "cgroup.subtree_control", "+io");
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

fn open_folder(parent: impl std::os::fd::AsFd, name: &str) -> rustix::io::Result<OwnedFd> {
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
