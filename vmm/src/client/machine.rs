//! A handle on one machine's process. Requests reach it in the order of the calls that made them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{PidfdFlags, Signal};
use slipway_ipc::{AsyncReceiver, AsyncSender};

use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot, watch};

use super::{check_version, heard, socket};
use crate::error::{During, Error, Result};
use crate::protocol::{Event, Exit, JailLayer, Pages, Reply, Request, Shape, WorkingSet};

const GREETING_LIMIT: std::time::Duration = std::time::Duration::from_secs(60);

type Answer = oneshot::Sender<Result<Reply>>;

struct Outgoing {
    request: Request,
    descriptors: Vec<OwnedFd>,
    answer: Option<Answer>,
}

/// One machine. Clones share a connection.
///
/// Dropping the last one leaves the process running if a disk is attached to it. Otherwise
/// it holds nothing worth keeping, and ends.
#[derive(Clone, Debug)]
pub struct Machine {
    requests: mpsc::UnboundedSender<Outgoing>,
    exit: watch::Receiver<Option<Exit>>,
    pid: u32,
    pidfd: Arc<AsyncFd<Arc<OwnedFd>>>,
}

impl Machine {
    pub(super) fn new(channel: (AsyncSender, AsyncReceiver), pid: u32, pidfd: OwnedFd) -> Result<Self> {
        let pidfd = slipway_ipc::watched(Arc::new(pidfd)).during("watching a machine")?;
        let (requests, queue) = mpsc::unbounded_channel();
        let (ended, exit) = watch::channel(None);
        tokio::spawn(converse(channel, queue, ended));
        Ok(Self { requests, exit, pid, pidfd: Arc::new(pidfd) })
    }

    /// Takes over the machine that listens at `socket`. [`Error::Gone`] if there is none.
    pub async fn reconnect(socket: &Path) -> Result<Self> {
        let step = format!("connecting to {}", socket.display());
        let socket = match socket::connect(socket) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                return Err(Error::Gone);
            }
            socket => socket.during(&step)?,
        };
        // The kernel names the process: a machine could name another, to have it killed.
        let pid = rustix::net::sockopt::socket_peercred(&socket).during(&step)?.pid;
        let pidfd = match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
            Err(rustix::io::Errno::SRCH) => return Err(Error::Gone),
            pidfd => pidfd.during(&step)?,
        };
        let pid = pid.as_raw_pid().cast_unsigned();
        let mut channel = slipway_ipc::asynchronous(socket).during(&step)?;
        match tokio::time::timeout(GREETING_LIMIT, check_version(&mut channel.1, pid)).await {
            Ok(greeted) => greeted?,
            // It serves nobody, and would keep its disk from everybody.
            Err(_) => {
                Self::new(channel, pid, pidfd)?.kill().await;
                return Err(Error::Gone);
            }
        }
        Self::new(channel, pid, pidfd)
    }

    /// Loads an ELF kernel that has a PVH entry point, and runs it.
    pub fn boot(&self, kernel: File, initramfs: File, shape: Shape) -> Pending<()> {
        self.command(Request::Boot(shape), vec![kernel.into(), initramfs.into()])
    }

    /// Runs a saved machine. `memory` is mapped, never written, and must not change while the machine lives.
    ///
    /// Connections that were open are reset. If a disk was attached, requests wait for the next one.
    pub fn restore(&self, state: File, memory: File) -> Pending<()> {
        self.command(Request::Restore, vec![state.into(), memory.into()])
    }

    /// As [`Machine::restore`], but it copies the `changed` ranges from `memory` and maps the rest from `base`.
    pub fn restore_over(
        &self,
        state: File,
        base: File,
        memory: File,
        changed: Vec<Range<u64>>,
    ) -> Pending<()> {
        self.command(Request::RestoreOver(changed), vec![state.into(), base.into(), memory.into()])
    }

    /// Serves the guest's disk from a block store's link, or gives the attached disk a new link.
    pub fn attach_disk(&self, link: OwnedFd) -> Pending<()> {
        self.command(Request::AttachDisk, vec![link])
    }

    /// Puts the empty placeholder back in the disk's place.
    pub fn detach_disk(&self) -> Pending<()> {
        self.command(Request::DetachDisk, Vec::new())
    }

    /// Serves the guest's network from a link, or gives the attached network a new link.
    pub fn attach_net(&self, link: OwnedFd) -> Pending<()> {
        self.command(Request::AttachNet, vec![link])
    }

    /// Stops vCPUs and devices. The disk still answers on its link, and any snapshot of it that is taken
    /// before the next `resume` belongs with any `save` from the same pause.
    pub fn pause(&self) -> Pending<()> {
        self.command(Request::Pause, Vec::new())
    }

    pub fn resume(&self) -> Pending<()> {
        self.command(Request::Resume, Vec::new())
    }

    /// Pauses the machine and writes it to two empty files, without syncing them. `memory` ends up sparse.
    pub fn save(&self, state: File, memory: File) -> Pending<()> {
        self.command(Request::Save(Pages::All), vec![state.into(), memory.into()])
    }

    /// Like [`save`](Self::save), but writes only what may differ from the memory file that the machine was
    /// restored from, or from zeros if it was booted.
    ///
    /// Returns the byte ranges of `memory` that, laid over that file, make the one to restore `state` with.
    pub fn save_changes(&self, state: File, memory: File) -> Pending<Vec<Range<u64>>> {
        self.ask(Request::Save(Pages::Changed), vec![state.into(), memory.into()], |reply| match reply {
            Reply::Changed(ranges) => Some(ranges),
            _ => None,
        })
    }

    /// Queued right behind a restore, makes [`working_set`](Self::working_set) exact: the host otherwise maps
    /// a page's neighbours along with it. It slows the machine, which should be one that is thrown away.
    pub fn record_working_set(&self) -> Pending<()> {
        self.command(Request::RecordWorkingSet, Vec::new())
    }

    /// The memory that the machine has used since it was restored.
    pub fn working_set(&self) -> Pending<WorkingSet> {
        self.ask(Request::WorkingSet, Vec::new(), |reply| match reply {
            Reply::WorkingSet(pages) => Some(pages),
            _ => None,
        })
    }

    /// Maps in one go the pages that an earlier restore of the same files went on to use.
    pub fn prefault(&self, pages: WorkingSet) -> Pending<()> {
        self.command(Request::Prefault(pages), Vec::new())
    }

    /// Opens a stream to a vsock port of the guest. It can be written to at once.
    ///
    /// It is held until the guest has rung [`DOORBELL_PORT`](crate::DOORBELL_PORT). A refusal closes it.
    pub fn connect(&self, port: u32) -> Result<UnixStream> {
        let step = "creating a stream to the guest";
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None).during(step)?;
        let connect =
            Outgoing { request: Request::Connect { port }, descriptors: vec![theirs], answer: None };
        self.requests.send(connect).map_err(|_| Error::Gone)?;
        UnixStream::from_std(ours.into()).during(step)
    }

    /// Waits for the guest to end. Unless it was killed the process stays, serving its disk's link.
    pub async fn exited(&self) -> Exit {
        let told = self.exit.clone().wait_for(Option::is_some).await.ok().and_then(|exit| exit.clone());
        if told.is_none() {
            self.gone().await;
        }
        told.unwrap_or(Exit::Killed)
    }

    /// Ends the process and waits until it has gone. Its socket file stays.
    pub async fn kill(&self) {
        // This fails only if the process has gone already.
        let _ = rustix::process::pidfd_send_signal(self.pidfd.get_ref(), Signal::KILL);
        self.gone().await;
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub(super) fn jail(&self) -> Pending<Vec<JailLayer>> {
        self.ask(Request::Jail, Vec::new(), |reply| match reply {
            Reply::Jail(layers) => Some(layers),
            _ => None,
        })
    }

    async fn gone(&self) {
        // This fails only while the runtime shuts down.
        let _ = self.pidfd.readable().await;
    }

    fn command(&self, request: Request, descriptors: Vec<OwnedFd>) -> Pending<()> {
        self.ask(request, descriptors, |_| Some(()))
    }

    fn ask<T>(
        &self,
        request: Request,
        descriptors: Vec<OwnedFd>,
        read: fn(Reply) -> Option<T>,
    ) -> Pending<T> {
        let (answer, reply) = oneshot::channel();
        // A request that cannot be queued drops its answer, which reads as `Gone`.
        let _ = self.requests.send(Outgoing { request, descriptors, answer: Some(answer) });
        Pending { reply, read }
    }
}

/// The outcome of a request that is already on its way. Dropping it does not cancel the request.
#[derive(Debug)]
#[must_use = "the request may fail"]
pub struct Pending<T> {
    reply: oneshot::Receiver<Result<Reply>>,
    read: fn(Reply) -> Option<T>,
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.reply).poll(context).map(|reply| {
            (self.read)(reply.map_err(|_| Error::Gone)??)
                .ok_or_else(|| Error::failed("reading a machine's reply", "it answers another request"))
        })
    }
}

/// Carries requests and events until the process goes, or every handle has and nothing is unanswered.
async fn converse(
    (mut sender, mut receiver): (AsyncSender, AsyncReceiver),
    mut queue: mpsc::UnboundedReceiver<Outgoing>,
    ended: watch::Sender<Option<Exit>>,
) {
    let unanswered = Mutex::new(VecDeque::<Answer>::new());
    let write = async {
        while let Some(Outgoing { request, descriptors, answer }) = queue.recv().await {
            unanswered.lock().extend(answer);
            let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
            match heard(sender.send(&request, &descriptors).await) {
                // The reader may yet find how the guest ended, and then finds the channel closed.
                Ok(()) | Err(Error::Gone) => {}
                Err(error) => return tracing::warn!(%error, "dropping the connection to a machine"),
            }
        }
        let (last, answered) = oneshot::channel();
        let Some(answer) = unanswered.lock().back_mut().map(|answer| std::mem::replace(answer, last)) else {
            return;
        };
        if let Ok(reply) = answered.await {
            let _ = answer.send(reply);
        }
    };
    let read = async {
        while let Ok((event, _)) = receiver.recv().await {
            match event {
                Event::Exited(exit) => drop(ended.send_replace(Some(exit))),
                Event::Done(reply) => match unanswered.lock().pop_front() {
                    Some(answer) => drop(answer.send(reply)),
                    None => return,
                },
            }
        }
    };
    tokio::select! {
        () = write => {}
        () = read => {}
    }
}
