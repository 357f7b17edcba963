//! The stack's end of the link. It never blocks: requests wait in a bounded queue while the daemon is slow
//! or away, and are written only when the socket has just reported room for them.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use slipway_ipc::{Error, NO_DESCRIPTORS, Received, Receiver, Sender};

use crate::MAX_FLOWS;
use crate::link::{FlowId, Reply, Request, VERSION};

pub(super) const TOKEN: u64 = u64::MAX;

const MAX_QUEUED_BYTES: usize = 1 << 20;
/// A Unix socket reports room when three quarters of its buffer are free: 156 KiB by default. A burst
/// ends at this size, which its last message can pass by 64 KiB.
const BURST_BYTES: usize = 32 << 10;
/// What the kernel charges for a message besides its bytes, roughly.
const OVERHEAD: usize = 1024;

#[derive(Debug)]
struct Channel {
    sender: Sender,
    receiver: Receiver,
    greeted: bool,
    awaiting_room: bool,
}

#[derive(Debug, Default)]
pub(super) struct Uplink {
    channel: Option<Channel>,
    queue: VecDeque<Request>,
    queued_bytes: usize,
}

fn payload_len(request: &Request) -> usize {
    if let Request::Datagram { payload, .. } = request { payload.len() } else { 0 }
}

impl Uplink {
    /// Starts afresh on a new socket. Of what is queued, only datagrams mean anything to a new daemon.
    pub(super) fn connect(&mut self, epoll: BorrowedFd<'_>, socket: OwnedFd) -> io::Result<()> {
        self.disconnect(epoll);
        let (mut sender, receiver) = slipway_ipc::split(socket);
        sender.send(&VERSION, NO_DESCRIPTORS).map_err(io::Error::other)?;
        epoll::add(epoll, &receiver, EventData::new_u64(TOKEN), EventFlags::IN)?;
        self.channel = Some(Channel { sender, receiver, greeted: false, awaiting_room: false });
        self.queue.retain(|request| matches!(request, Request::Datagram { .. }));
        Ok(())
    }

    fn disconnect(&mut self, epoll: BorrowedFd<'_>) {
        if let Some(channel) = self.channel.take() {
            let _ = epoll::delete(epoll, &channel.receiver);
        }
    }

    fn fail(&mut self, epoll: BorrowedFd<'_>, error: &Error) {
        if !matches!(error, Error::Closed) {
            tracing::warn!(%error, "the network's link to the daemon failed");
        }
        self.disconnect(epoll);
    }

    /// Whether new flows and datagrams must be turned down. A `Close` is always taken.
    pub(super) fn is_full(&self) -> bool {
        self.queue.len() >= 2 * MAX_FLOWS || self.queued_bytes >= MAX_QUEUED_BYTES
    }

    pub(super) fn push(&mut self, request: Request) {
        self.queued_bytes += payload_len(&request);
        self.queue.push_back(request);
    }

    /// Asks to hear of room in the socket for exactly as long as requests wait.
    pub(super) fn watch(&mut self, epoll: BorrowedFd<'_>) {
        let waiting = !self.queue.is_empty();
        let Some(channel) = self.channel.as_mut().filter(|channel| channel.awaiting_room != waiting) else {
            return;
        };
        channel.awaiting_room = waiting;
        let flags = if waiting { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        if let Err(errno) = epoll::modify(epoll, &channel.receiver, EventData::new_u64(TOKEN), flags) {
            self.fail(epoll, &Error::Io(errno.into()));
        }
    }

    /// Writes one burst, on a socket that has just reported room.
    pub(super) fn send<'a>(
        &mut self,
        epoll: BorrowedFd<'_>,
        socket_of: impl Fn(FlowId) -> Option<BorrowedFd<'a>>,
    ) {
        let mut burst = 0;
        while burst < BURST_BYTES
            && let Some(channel) = &mut self.channel
            && let Some(request) = self.queue.pop_front()
        {
            self.queued_bytes -= payload_len(&request);
            burst += OVERHEAD + payload_len(&request);
            let socket = match request {
                Request::Keep { id, .. } => match socket_of(id) {
                    None => continue,
                    socket => socket,
                },
                _ => None,
            };
            if let Err(error) = channel.sender.send(&request, socket.as_slice()) {
                self.fail(epoll, &error);
            }
        }
    }

    pub(super) fn receive(&mut self, epoll: BorrowedFd<'_>) -> Option<Received<Reply>> {
        self.channel.as_mut()?.receive().unwrap_or_else(|error| {
            self.fail(epoll.as_fd(), &error);
            None
        })
    }
}

impl Channel {
    fn receive(&mut self) -> Result<Option<Received<Reply>>, Error> {
        if !self.greeted {
            match self.receiver.try_recv::<u32>()? {
                None => return Ok(None),
                Some((VERSION, _)) => self.greeted = true,
                Some((theirs, _)) => {
                    let message = format!("the daemon speaks version {theirs}, and this VMM {VERSION}");
                    return Err(io::Error::other(message).into());
                }
            }
        }
        self.receiver.try_recv()
    }
}
