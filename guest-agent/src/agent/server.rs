//! Accepts streams and hands each request to its owner.
//!
//! Idle workers wait on one epoll, so a request wakes one thread and passes through no other. It is the
//! thread that was busy last, whose pages are at hand; a vsock `accept` would wake them all.

use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::SocketFlags;

use super::channel::{Buffers, Channel};
use super::commands::{Commands, Delivery};
use super::failure::{Result, invalid};
use super::machine::Machine;
use super::{files, processes, relay};
use crate::protocol::Request;

/// How many workers stay when there is nothing to do. They are what answers when no thread can be made.
pub(super) const IDLE_WORKERS: usize = 4;

const ONE_CONNECTION: EventFlags = EventFlags::IN.union(EventFlags::ONESHOT);

pub(super) struct Server {
    listener: OwnedFd,
    epoll: OwnedFd,
    idle: AtomicUsize,
    pub(super) commands: Commands,
    /// `None` outside a guest.
    pub(super) machine: Option<Machine>,
}

impl Server {
    pub(super) fn new(
        listener: OwnedFd,
        commands: Commands,
        machine: Option<Machine>,
    ) -> std::io::Result<&'static Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &listener, EventData::new_u64(0), ONE_CONNECTION)?;
        Ok(Box::leak(Box::new(Self { listener, epoll, idle: AtomicUsize::new(0), commands, machine })))
    }

    pub(super) fn add_worker(&'static self) -> std::io::Result<()> {
        self.idle.fetch_add(1, SeqCst);
        let worker = std::thread::Builder::new().spawn(|| self.work());
        worker.map(drop).inspect_err(|_| _ = self.idle.fetch_sub(1, SeqCst))
    }

    fn accept(&self) -> rustix::io::Result<OwnedFd> {
        let mut event = [std::mem::MaybeUninit::uninit()];
        rustix::io::retry_on_intr(|| epoll::wait(&self.epoll, &mut event, None).map(drop))?;
        let socket = rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC);
        epoll::modify(&self.epoll, &self.listener, EventData::new_u64(0), ONE_CONNECTION)?;
        socket
    }

    fn work(&'static self) {
        let mut buffers = Buffers::new();
        touch_stack();
        loop {
            let Ok(socket) = self.accept() else {
                // Out of memory or descriptors; nothing announces their return.
                std::thread::sleep(Duration::from_millis(20));
                continue;
            };
            if self.idle.fetch_sub(1, SeqCst) == 1 {
                // Without a new worker, later requests wait for this one.
                let _ = self.add_worker();
            }
            let _ = catch_unwind(AssertUnwindSafe(|| self.answer(Channel::new(socket, &mut buffers))));
            if self
                .idle
                .fetch_update(SeqCst, SeqCst, |idle| (idle < IDLE_WORKERS).then_some(idle + 1))
                .is_err()
            {
                return;
            }
        }
    }

    fn answer(&self, mut channel: Channel) {
        match channel.request().and_then(|request| self.dispatch(request, &mut channel)) {
            Ok(None) => {}
            Ok(Some(rest)) => {
                drop(channel);
                rest();
            }
            Err(failure) => {
                channel.fail(failure);
                channel.discard_input();
            }
        }
    }

    /// Returns the work, if any, that goes on after the stream has closed.
    fn dispatch(&self, request: Request, channel: &mut Channel) -> Result<Option<Box<dyn FnOnce() + '_>>> {
        let commands = &self.commands;
        let machine = || self.machine.as_ref().ok_or_else(|| invalid("this agent does not run a machine"));
        match request {
            Request::Ping => channel.reply(&()),
            Request::Warm => channel.reply(&machine()?.warm(commands)?),
            Request::Prepare { disk_bytes, user } => {
                channel.reply(&machine()?.prepare(commands, disk_bytes, user)?)
            }
            Request::Start(start) => {
                let machine = machine()?;
                let ready = machine.start(commands, start)?;
                machine.reply_and_follow_clock(channel, &ready);
                return Ok(Some(Box::new(|| machine.finish_start(commands))));
            }
            Request::Refresh(identity, environment) => {
                let machine = machine()?;
                let is_copy = machine.refresh(identity)?;
                let warnings = machine.set_environment(commands, environment)?;
                machine.reply_and_follow_clock(channel, &warnings);
                return Ok(is_copy.then(|| Box::new(|| machine.finish_refresh(commands)) as _));
            }
            Request::SetEnvironment(environment) => {
                channel.reply(&machine()?.set_environment(commands, environment)?)
            }
            Request::WaitServices => machine()?.wait_services(channel),
            Request::SshHostKey => channel.reply(&machine()?.ssh_host_key(commands)?),
            Request::Hold => machine()?.hold(channel),
            Request::Sync => channel.reply(&machine()?.sync()?),
            Request::Freeze => machine()?.freeze(channel),
            Request::Shutdown { grace } => channel.reply(&machine()?.shutdown(commands, grace)?),
            Request::Processes => channel.reply(&processes::list()?),
            Request::Connect { port, loopback_only } => {
                let address = self.machine.as_ref().and_then(Machine::address).filter(|_| !loopback_only);
                relay::connect(channel, address, port)
            }
            Request::Exec(command) => commands.exec(command, channel, Delivery::Prompt),
            Request::Run(command) => commands.exec(command, channel, Delivery::Gathered),
            Request::Spawn(command) => return Ok(Some(Box::new(commands.spawn(command, channel)?))),
            Request::Status { id } => channel.reply(&commands.status(id)?),
            Request::Attach { id, from, follow } => commands.attach(id, from, follow, channel),
            Request::Signal { id, signal } => channel.reply(&commands.signal(id, signal)?),
            Request::Stop { id } => return Ok(Some(Box::new(commands.stop(id, channel)?))),
            Request::Files(access, request) => {
                let user = commands.user(access.user.as_deref())?;
                files::answer(&user, access.confined, request, channel)
            }
        }?;
        Ok(None)
    }
}

/// Takes a worker's page faults before a template is saved, and not in every sandbox restored from it.
#[inline(never)]
fn touch_stack() {
    std::hint::black_box(&mut [0u8; 16 << 10]);
}
