//! One cgroup for each command, so that its descendants can be found wherever they have wandered.
//!
//! Making and removing a cgroup costs more than starting a small process, so empty ones are used again.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};

use crate::agent::channel::poll;
use crate::agent::failure::{Context, Result};
use crate::agent::{lock, sys};

const SPARE: usize = 8;

pub(in crate::agent) struct Cgroup {
    path: String,
    folder: File,
    events: File,
    /// Some kernels kill every process that is later born into a cgroup that was once killed.
    killed: AtomicBool,
}

impl Cgroup {
    pub(in crate::agent) fn open(path: String) -> Result<Self> {
        let open =
            |name| File::open(format!("{path}/{name}")).context(format_args!("opening the cgroup {path}"));
        Ok(Self { folder: open(".")?, events: open("cgroup.events")?, killed: AtomicBool::new(false), path })
    }

    pub(super) fn folder(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }

    pub(super) fn is_empty(&self) -> bool {
        let mut events = [0; 32];
        self.events.read_at(&mut events, 0).is_err() || events.starts_with(b"populated 0")
    }

    /// Says whether it became empty before `deadline`.
    pub(in crate::agent) fn wait_until_empty(&self, deadline: Instant) -> bool {
        while !self.is_empty() {
            if poll(&mut [PollFd::new(&self.events, PollFlags::PRI)], Some(deadline)) != Ok(true) {
                return false;
            }
        }
        true
    }

    /// Asks every process in it, or below it, to end. A stopped one is woken to hear that.
    pub(in crate::agent) fn terminate(&self) {
        let mut folders = vec![std::path::PathBuf::from(&self.path)];
        while let Some(folder) = folders.pop() {
            let pids = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
            for pid in pids.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid > 1) {
                let _ = sys::kill(pid, libc::SIGTERM).and_then(|()| sys::kill(pid, libc::SIGCONT));
            }
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            folders.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .map(|entry| entry.path()),
            );
        }
    }

    pub(in crate::agent) fn kill(&self) {
        self.killed.store(true, Relaxed);
        let _ = fs::write(format!("{}/cgroup.kill", self.path), "1");
    }
}

pub(in crate::agent) struct Cgroups {
    pub(in crate::agent) parent: Cgroup,
    /// For each command, so that one fork bomb leaves room for the agent and for the command that ends it.
    max_tasks: u64,
    made: AtomicU64,
    spare: Mutex<Vec<Arc<Cgroup>>>,
    /// Those whose command has ended, but which still hold processes or are still being watched.
    lingering: Mutex<VecDeque<Arc<Cgroup>>>,
}

impl Cgroups {
    pub(in crate::agent) fn new(parent: Cgroup, max_tasks: u64) -> Self {
        Self {
            parent,
            max_tasks,
            made: AtomicU64::new(0),
            spare: Mutex::default(),
            lingering: Mutex::default(),
        }
    }

    pub(super) fn take(&self) -> Result<Arc<Cgroup>> {
        let spare = lock(&self.spare).pop();
        spare.map_or_else(|| self.make(), Ok)
    }

    fn make(&self) -> Result<Arc<Cgroup>> {
        let path = format!("{}/{}", self.parent.path, self.made.fetch_add(1, Relaxed));
        fs::create_dir(&path)
            .and_then(|()| fs::write(format!("{path}/pids.max"), self.max_tasks.to_string()))
            .context(format_args!("making the cgroup {path}"))?;
        Cgroup::open(path).map(Arc::new)
    }

    pub(in crate::agent) fn stock_up(&self) -> Result {
        while lock(&self.spare).len() < SPARE / 2 {
            let cgroup = self.make()?;
            lock(&self.spare).push(cgroup);
        }
        Ok(())
    }

    /// Also looks again at two that linger, which keeps their number in step with what is really running.
    pub(super) fn give_back(&self, cgroup: Arc<Cgroup>) {
        let older = {
            let mut lingering = lock(&self.lingering);
            [lingering.pop_front(), lingering.pop_front()]
        };
        for cgroup in older.into_iter().flatten().chain([cgroup]) {
            if Arc::strong_count(&cgroup) > 1 || !cgroup.is_empty() {
                lock(&self.lingering).push_back(cgroup);
            } else if cgroup.killed.load(Relaxed)
                || self.parent.killed.load(Relaxed)
                || lock(&self.spare).len() >= SPARE
            {
                let _ = fs::remove_dir(&cgroup.path);
            } else {
                lock(&self.spare).push(cgroup);
            }
        }
    }

    /// Kills every command, after which no cgroup is used twice.
    pub(in crate::agent) fn kill_all(&self) {
        self.parent.kill();
        for cgroup in lock(&self.spare).drain(..) {
            let _ = fs::remove_dir(&cgroup.path);
        }
    }
}
