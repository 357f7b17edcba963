//! One client's socket: bytes in, requests out, and replies back, with a bound on what it holds meanwhile.
//!
//! Small requests arrive many to a receive, and are copied out. A large write goes from the socket straight to
//! the buffer that the Disk is given, and a read is sent from the buffer that the Disk filled.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

use super::handshake::{Export, GREETING, Handshake, MAX_OPTION, Next};
use super::pool::{Buffer, Pool};
use super::wire::{Body, Command, MAX_PAYLOAD, REQUEST_BYTES, Reply, Request, Terms};
use crate::IoError;

const INPUT_BYTES: usize = 4 * MAX_OPTION;
/// After a write this large only a header is read ahead, since another is likely to follow.
const LARGE_WRITE: usize = 64 << 10;
/// What a turn starts, so that it is still in the CPU's cache when it is sent or written.
const TURN_BYTES: usize = 512 << 10;
/// No request is taken while the Disk has this many, or this much, of a connection's.
const MAX_OPEN: usize = 512;
const MAX_OPEN_BYTES: usize = 32 << 20;
/// Nor while this many replies, or this much, wait for the client to read.
const MAX_UNSENT: usize = 4096;
const MAX_UNSENT_BYTES: usize = 1 << 20;
/// Two parts each, within the kernel's limit of 1024.
const REPLIES_PER_SEND: usize = 64;
/// The kernel cuts this down to `net.core.wmem_max`.
const SEND_BUFFER: usize = 1 << 20;

enum Stage {
    Handshake(Handshake),
    Transmission(Terms),
    /// Nothing more is read. What was asked is still done and answered.
    Closing,
}

/// A write whose data is on its way.
struct Arriving {
    request: Request,
    data: Buffer,
    filled: usize,
}

pub(super) struct Connection {
    socket: OwnedFd,
    stage: Stage,
    input: Box<[u8]>,
    unread: Range<usize>,
    /// What is unread is less than a message.
    starved: bool,
    read_ahead: usize,
    arriving: Option<Arriving>,
    /// Requests that the Disk has, and their bytes.
    open: usize,
    open_bytes: usize,
    replies: VecDeque<Reply>,
    /// How much of the first reply is sent, and how much of all is not.
    sent: usize,
    unsent: usize,
    readable: bool,
    writable: bool,
    /// The client can be told nothing more. A receive no longer waits, and what it had sent is still served.
    gone: bool,
    watched: Option<EventFlags>,
    pub(super) wrote: bool,
}

impl Connection {
    pub(super) fn new(socket: OwnedFd) -> Self {
        // What is not a socket fails its first send.
        let _only_for_speed = net::sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER);
        Self {
            socket,
            stage: Stage::Handshake(Handshake::default()),
            input: vec![0; INPUT_BYTES].into(),
            unread: 0..0,
            starved: true,
            read_ahead: INPUT_BYTES,
            arriving: None,
            open: 0,
            open_bytes: 0,
            replies: [Reply::new(&[GREETING], Body::None)].into(),
            sent: 0,
            unsent: GREETING.len(),
            readable: false,
            writable: true,
            gone: false,
            watched: None,
            wrote: false,
        }
    }

    pub(super) fn notice(&mut self, events: EventFlags) {
        self.readable |= events.contains(EventFlags::IN);
        self.writable |= events.contains(EventFlags::OUT);
        if events.intersects(EventFlags::HUP | EventFlags::ERR) {
            self.hang_up();
        }
    }

    fn hang_up(&mut self) {
        let _may_be_already = net::shutdown(&self.socket, Shutdown::Both);
        self.gone = true;
    }

    /// Neither reads nor answers anything more.
    pub(super) fn abort(&mut self) {
        self.hang_up();
        self.stage = Stage::Closing;
    }

    fn has_room(&self) -> bool {
        !matches!(self.stage, Stage::Closing)
            && (self.open < MAX_OPEN && self.open_bytes < MAX_OPEN_BYTES)
            && (self.replies.len() < MAX_UNSENT && self.unsent < MAX_UNSENT_BYTES)
    }

    /// Whether another turn would do something, with no event.
    pub(super) fn has_work(&self) -> bool {
        self.has_room() && (!self.starved || self.gone)
    }

    /// Reads the socket at most once, and starts the requests that are whole.
    pub(super) fn receive(
        &mut self,
        export: &Export,
        pool: &mut Pool,
        mut start: impl FnMut(Request, Option<Buffer>),
    ) {
        if self.starved && (self.readable || self.gone) && self.has_room() {
            self.fill();
        }
        let enough = self.open_bytes + TURN_BYTES;
        while !self.starved && self.open_bytes < enough && self.has_room() {
            if let Some((request, data)) = self.next_request(export, pool) {
                match request.refusal(export.size) {
                    Some(refusal) => self.reply(refusal),
                    None => {
                        (self.open, self.open_bytes) = (self.open + 1, self.open_bytes + request.payload());
                        self.wrote |= request.changes_disk();
                        start(request, data);
                    }
                }
            }
            self.starved |= self.unread.is_empty();
        }
    }

    fn fill(&mut self) {
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let data = self.arriving.as_mut().map_or(&mut [][..], |write| &mut write.data[write.filled..]);
        let wanted = data.len();
        let ahead = &mut self.input[self.unread.end..self.read_ahead];
        let parts = &mut [IoSliceMut::new(data), IoSliceMut::new(ahead)];
        self.readable = false;
        match net::recvmsg(&self.socket, parts, &mut Default::default(), RecvFlags::DONTWAIT)
            .map(|got| got.bytes)
        {
            Ok(count @ 1..) => {
                self.arriving.iter_mut().for_each(|write| write.filled += count.min(wanted));
                self.unread.end += count.saturating_sub(wanted);
                self.starved = false;
            }
            Err(Errno::AGAIN | Errno::INTR) if !self.gone => {}
            Ok(0) => self.stage = Stage::Closing,
            Err(_) => self.abort(),
        }
    }

    /// Takes one message, or finds that it is starved of one.
    fn next_request(&mut self, export: &Export, pool: &mut Pool) -> Option<(Request, Option<Buffer>)> {
        let input = &self.input[self.unread.clone()];
        let terms = match &mut self.stage {
            Stage::Transmission(terms) => *terms,
            Stage::Closing => return None,
            Stage::Handshake(handshake) => {
                let mut output = Vec::new();
                let step = handshake.step(input, export, &mut output);
                self.starved = step.is_none();
                let (len, next) = step?;
                self.unread.start += len;
                self.reply(Reply::new(&[], Body::Bytes(output)));
                match next {
                    Next::Negotiate => {}
                    Next::Transmit(terms) => self.stage = Stage::Transmission(terms),
                    Next::Close => self.stage = Stage::Closing,
                }
                return None;
            }
        };
        if self.arriving.is_some() {
            let write = self.arriving.take_if(|write| write.filled == write.data.len());
            self.starved = write.is_none();
            return write.map(|write| (write.request, Some(write.data)));
        }
        let Some((header, rest)) = input.split_at_checked(REQUEST_BYTES) else {
            self.starved = true;
            return None;
        };
        self.unread.start += REQUEST_BYTES;
        // The specification lets a server hang up rather than take in a write that is over its limit.
        let ends = |request: &Request| match request.command {
            Command::Write => request.len > MAX_PAYLOAD,
            command => command == Command::Disconnect,
        };
        let Some(request) = Request::parse(header, terms).filter(|request| !ends(request)) else {
            self.stage = Stage::Closing;
            return None;
        };
        let large = request.command == Command::Write && request.payload() >= LARGE_WRITE;
        self.read_ahead = if large { REQUEST_BYTES } else { INPUT_BYTES };
        if request.payload() == 0 {
            return Some((request, None));
        }
        let Some(mut data) = pool.take(request.payload()) else {
            self.reply(request.failed(IoError::Failed(libc::ENOMEM)));
            self.stage = Stage::Closing;
            return None;
        };
        if request.command == Command::Write {
            let filled = rest.len().min(data.len());
            data[..filled].copy_from_slice(&rest[..filled]);
            self.unread.start += filled;
            if filled < data.len() {
                self.arriving = Some(Arriving { request, data, filled });
                return None;
            }
        }
        Some((request, Some(data)))
    }

    /// Ends a request that [`Connection::receive`] started.
    pub(super) fn answer(&mut self, request: &Request, reply: Reply) {
        (self.open, self.open_bytes) = (self.open - 1, self.open_bytes - request.payload());
        self.reply(reply);
    }

    fn reply(&mut self, reply: Reply) {
        self.unsent += reply.len();
        self.replies.push_back(reply);
    }

    pub(super) fn send(&mut self, pool: &mut Pool) {
        while !self.replies.is_empty() && (self.writable || self.gone) {
            let count = if self.gone { self.unsent } else { self.send_some() };
            (self.sent, self.unsent) = (self.sent + count, self.unsent - count);
            while let Some(reply) = self.replies.pop_front_if(|reply| reply.len() <= self.sent) {
                self.sent -= reply.len();
                if let Body::Data(buffer) = reply.body {
                    pool.give(buffer);
                }
            }
        }
    }

    fn send_some(&mut self) -> usize {
        let (mut parts, mut count, mut bytes) = ([IoSlice::new(&[]); 2 * REPLIES_PER_SEND], 0, 0);
        for part in
            self.replies.iter().take(REPLIES_PER_SEND).flat_map(Reply::parts).filter(|part| !part.is_empty())
        {
            parts[count] = IoSlice::new(part);
            (count, bytes) = (count + 1, bytes + part.len());
        }
        let mut parts = &mut parts[..count];
        IoSlice::advance_slices(&mut parts, self.sent);
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let sent = match net::sendmsg(&self.socket, parts, &mut Default::default(), flags) {
            Ok(sent) => sent,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Err(_) => {
                self.hang_up();
                0
            }
        };
        self.writable = self.sent + sent == bytes;
        sent
    }

    /// Has `poller` report what this now waits for. `None` once there is nothing left to do.
    pub(super) fn watch(&mut self, poller: &OwnedFd, key: usize) -> Option<()> {
        let over = matches!(self.stage, Stage::Closing) && self.open == 0 && self.replies.is_empty();
        if over {
            self.hang_up();
        }
        let mut events = EventFlags::empty();
        events.set(EventFlags::IN, self.has_room());
        events.set(EventFlags::OUT, !self.replies.is_empty());
        // A hang-up would be reported for ever. And closing the socket is not enough, if it has a copy.
        let (wanted, data) = ((!self.gone).then_some(events), EventData::new_u64(key as u64));
        let changed = match (std::mem::replace(&mut self.watched, wanted), wanted) {
            (before, _) if before == wanted => Ok(()),
            (None, _) => epoll::add(poller, &self.socket, data, events),
            (_, Some(_)) => epoll::modify(poller, &self.socket, data, events),
            (_, None) => epoll::delete(poller, &self.socket),
        };
        if changed.is_err() {
            self.hang_up();
        }
        (!over).then_some(())
    }
}
