//! Commands: the base environment, and the table of those that run or are remembered.

mod cgroup;
mod clone;
mod job;
mod launch;
mod orphans;
mod supervisor;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Instant, SystemTime};

pub(super) use cgroup::{Cgroup, Cgroups};
pub(super) use launch::check_variables;
pub(super) use supervisor::Delivery;

use super::channel::Channel;
use super::failure::{Context, Result, invalid};
use super::lock;
use super::users::{User, Users};
use crate::protocol::{Command, Environment, Exit, Failure, FailureKind, Offsets, Started, Status, Stdin};
use job::Job;
use launch::Launched;
use supervisor::{Sink, Supervisor};

/// How many detached commands are remembered after their end, and how much of their output in all.
const REMEMBERED: usize = 1000;
const REMEMBERED_OUTPUT: usize = 64 << 20;

pub(super) struct Commands {
    pub(super) cgroups: Option<Cgroups>,
    environment: Mutex<Arc<Environment>>,
    users: Users,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// `None` holds the id of a command that is being started.
    jobs: BTreeMap<u64, Option<Arc<Job>>>,
    /// The detached commands that have ended, oldest first.
    ended: VecDeque<(u64, Arc<Job>)>,
    last_id: u64,
    /// Dropped when a command ends.
    next_end: Option<mpsc::Sender<()>>,
}

/// A command that has started, and now needs a thread to see it through.
struct Running {
    id: u64,
    job: Arc<Job>,
    process: Launched,
    cgroup: Option<Arc<Cgroup>>,
    stdin: Stdin,
    deadline: Option<Instant>,
}

impl Running {
    fn started(&self) -> Started {
        Started { id: self.id, pid: self.job.pid.cast_unsigned() }
    }
}

impl Commands {
    pub(super) fn new(cgroups: Option<Cgroups>) -> Self {
        Self { cgroups, environment: Mutex::default(), users: Users::default(), table: Mutex::default() }
    }

    pub(super) fn environment(&self) -> Arc<Environment> {
        lock(&self.environment).clone()
    }

    pub(super) fn set_environment(&self, environment: Environment) {
        *lock(&self.environment) = Arc::new(environment);
    }

    /// The named user, or else the default one.
    pub(super) fn user(&self, name: Option<&str>) -> Result<Arc<User>> {
        self.users.find(name.or(self.environment().user.as_deref()).unwrap_or("root"))
    }

    pub(super) fn exec(&self, command: Command, channel: &mut Channel, delivery: Delivery) -> Result {
        let running = self.start(command, &self.environment())?;
        if delivery == Delivery::Prompt {
            // Only a message that is too large can fail to be queued.
            let _ = channel.queue(&running.started());
        }
        self.see_through(running, Sink::Host(channel, delivery));
        Ok(())
    }

    /// Returns the rest of the work, which lasts as long as the command.
    pub(super) fn spawn(&self, command: Command, channel: &mut Channel) -> Result<impl FnOnce() + use<'_>> {
        let running = self.start(command, &self.environment())?;
        let _ = channel.reply(&running.started());
        Ok(move || _ = self.see_through(running, Sink::Kept))
    }

    /// Runs a command of the agent's own: as root unless it says otherwise, and with no variables of the user's.
    pub(super) fn run_quietly(&self, mut command: Command) -> Result<Exit> {
        command.user.get_or_insert_with(|| "root".into());
        Ok(self.see_through(self.start(command, &Environment::default())?, Sink::Nowhere))
    }

    /// A channel that closes when a command next ends.
    pub(super) fn watch_next_end(&self) -> mpsc::Receiver<()> {
        let (sender, receiver) = mpsc::channel();
        lock(&self.table).next_end = Some(sender);
        receiver
    }

    pub(super) fn status(&self, id: u64) -> Result<Status> {
        Ok(self.job(id)?.status())
    }

    pub(super) fn attach(&self, id: u64, from: Offsets, follow: bool, channel: &mut Channel) -> Result {
        self.job(id)?.attach(from, follow, channel)
    }

    pub(super) fn signal(&self, id: u64, signal: i32) -> Result {
        self.job(id)?.signal(signal).context(format_args!("sending signal {signal}"))
    }

    /// Returns the rest of the work, which is to kill what does not end by itself.
    pub(super) fn stop(&self, id: u64, channel: &mut Channel) -> Result<impl FnOnce() + use<>> {
        let job = self.job(id)?;
        let _ = channel.reply(&job.ask_tree_to_end());
        Ok(move || job.kill_tree_after_grace())
    }

    fn job(&self, id: u64) -> Result<Arc<Job>> {
        let job = lock(&self.table).jobs.get(&id).cloned().flatten();
        job.ok_or_else(|| {
            Failure::new(FailureKind::UnknownCommand, format!("the sandbox knows no command {id}"))
        })
    }

    fn start(&self, command: Command, base: &Environment) -> Result<Running> {
        let deadline = command.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let user = self.user(command.user.as_deref())?;
        let cgroup = self.cgroups.as_ref().map(Cgroups::take).transpose()?;
        let reserved = lock(&self.table).reserve(command.id);
        let launched = reserved.and_then(|id| {
            let launched = launch::launch(&command, base, &user, cgroup.as_deref().map(Cgroup::folder));
            launched.map(|process| (id, process)).inspect_err(|_| _ = lock(&self.table).jobs.remove(&id))
        });
        match launched {
            Ok((id, process)) => {
                let job = Arc::new(Job::new(process.child.pid, cgroup.clone()));
                lock(&self.table).jobs.insert(id, Some(job.clone()));
                Ok(Running { id, job, process, cgroup, stdin: command.stdin, deadline })
            }
            Err(failure) => {
                self.give_back(cgroup);
                Err(failure)
            }
        }
    }

    fn see_through(
        &self,
        Running { id, job, process, cgroup, stdin, deadline }: Running,
        sink: Sink,
    ) -> Exit {
        let is_detached = matches!(sink, Sink::Kept);
        let exit = Supervisor::new(&job, process, stdin, deadline, sink).run();
        if is_detached {
            job.release_empty_cgroup();
            lock(&self.table).remember(id, job);
        } else {
            lock(&self.table).jobs.remove(&id);
            drop(job);
        }
        self.give_back(cgroup);
        lock(&self.table).next_end = None;
        exit
    }

    fn give_back(&self, cgroup: Option<Arc<Cgroup>>) {
        if let (Some(cgroups), Some(cgroup)) = (&self.cgroups, cgroup) {
            cgroups.give_back(cgroup);
        }
    }
}

impl Table {
    fn reserve(&mut self, wanted: Option<u64>) -> Result<u64> {
        let id = wanted.unwrap_or_else(|| {
            let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64);
            self.last_id = now.max(self.last_id + 1);
            self.last_id
        });
        if self.jobs.contains_key(&id) {
            return Err(Failure {
                kind: FailureKind::AlreadyExists,
                ..invalid(format!("command {id} exists already"))
            });
        }
        self.jobs.insert(id, None);
        Ok(id)
    }

    fn remember(&mut self, id: u64, job: Arc<Job>) {
        self.ended.push_back((id, job));
        if self.ended.len() > REMEMBERED
            && let Some((oldest, _)) = self.ended.pop_front()
        {
            self.jobs.remove(&oldest);
        }
        let mut kept = 0;
        for (_, job) in self.ended.iter().rev() {
            kept += job.kept_bytes();
            if kept > REMEMBERED_OUTPUT {
                job.forget_output();
            }
        }
    }
}
