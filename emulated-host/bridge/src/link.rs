//! Many byte streams over the one virtio serial port between the keeper and the init, on one thread.
//!
//! A stream joins a descriptor on each side. Each direction ends by itself, and has a window, so that a
//! slow reader holds up only its own stream. A frame is a `u32` stream, a `u32` kind, a `u32` count, and for
//! data that many bytes; all little-endian.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::Shutdown;
use slipway_bridge::{HEADER, Request};

const WINDOW: usize = 2 << 20;
const CHUNK: usize = 256 << 10;
const FRAME_HEADER: usize = 12;

const OPEN: u32 = 0;
const DATA: u32 = 1;
/// The sender of this frame has passed on `count` more bytes.
const CREDIT: u32 = 2;
/// The sender of this frame has no more data.
const END: u32 = 3;
/// The sender of this frame can take no more data.
const REFUSE: u32 = 4;

const PORT: u64 = u64::MAX;
const OPENER: u64 = u64::MAX - 1;

/// The first stream number that a side uses. It then takes every other one.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Keeper = 0,
    Init = 1,
}

/// Starts streams from any thread.
#[derive(Clone)]
pub(crate) struct Opener {
    queue: mpsc::Sender<(OwnedFd, Vec<u8>)>,
    wake: Arc<OwnedFd>,
}

impl Opener {
    /// Sends `opening`, then whatever the socket brings. Together they must start with a request.
    pub(crate) fn open(&self, socket: OwnedFd, opening: Vec<u8>) {
        // Both fail only once the link has ended, and then the socket closes.
        let _ = self.queue.send((socket, opening));
        let _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }
}

struct Stream {
    /// `None` until the request has arrived.
    descriptor: Option<OwnedFd>,
    interest: EventFlags,
    reading: bool,
    writing: bool,
    /// How much more the other side will take.
    credit: usize,
    /// What has arrived and is not written yet.
    pending: VecDeque<u8>,
    ended: bool,
    uncredited: usize,
}

impl Stream {
    fn new(descriptor: Option<OwnedFd>, credit: usize) -> Self {
        Self {
            descriptor,
            interest: EventFlags::empty(),
            reading: true,
            writing: true,
            credit,
            pending: VecDeque::new(),
            ended: false,
            uncredited: 0,
        }
    }

    /// Takes the request that the stream opens with, once all of it is here.
    fn request(&mut self) -> io::Result<Option<Request>> {
        let arrived = self.pending.make_contiguous();
        let Some((header, rest)) = arrived.split_first_chunk() else { return Ok(None) };
        let Some(body) = rest.get(..slipway_bridge::body_length(header)?) else { return Ok(None) };
        let (request, length) = (slipway_bridge::decode(body)?, HEADER + body.len());
        self.pending.drain(..length);
        Ok(Some(request))
    }
}

#[derive(Default)]
struct Outbox(VecDeque<u8>);

impl Outbox {
    fn signal(&mut self, stream: u32, kind: u32, count: usize) {
        self.0.extend([stream, kind, count as u32].map(u32::to_le_bytes).as_flattened());
    }

    fn data(&mut self, stream: u32, bytes: &[u8]) {
        self.signal(stream, DATA, bytes.len());
        self.0.extend(bytes);
    }
}

pub(crate) struct Link {
    port: OwnedFd,
    port_interest: EventFlags,
    epoll: OwnedFd,
    outbox: Outbox,
    streams: HashMap<u32, Stream>,
    next_stream: u32,
    opened: mpsc::Receiver<(OwnedFd, Vec<u8>)>,
    wake: Arc<OwnedFd>,
    buffer: Vec<u8>,
}

impl Link {
    pub(crate) fn new(port: OwnedFd, side: Side) -> io::Result<(Self, Opener)> {
        rustix::io::ioctl_fionbio(&port, true)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let wake = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        epoll::add(&epoll, &wake, EventData::new_u64(OPENER), EventFlags::IN)?;
        let (queue, opened) = mpsc::channel();
        let link = Self {
            port,
            port_interest: EventFlags::empty(),
            epoll,
            outbox: Outbox::default(),
            streams: HashMap::new(),
            next_stream: side as u32,
            opened,
            wake: wake.clone(),
            buffer: vec![0; CHUNK],
        };
        Ok((link, Opener { queue, wake }))
    }

    /// Runs until the other side goes away. `accept` gives a descriptor for each stream that it opens.
    pub(crate) fn run(mut self, mut accept: impl FnMut(Request) -> io::Result<OwnedFd>) -> io::Result<()> {
        let mut events = Vec::with_capacity(64);
        let mut inbox = Vec::new();
        loop {
            write_some(&self.port, &mut self.outbox.0)?;
            let interest = interest(true, !self.outbox.0.is_empty());
            watch(&self.epoll, &self.port, PORT, &mut self.port_interest, interest)?;
            rustix::io::retry_on_intr(|| epoll::wait(&self.epoll, spare_capacity(&mut events), None))?;
            for event in events.drain(..) {
                let readable = { event.flags } != EventFlags::OUT;
                match event.data.u64() {
                    PORT if readable => {
                        if !self.read_port(&mut inbox)? {
                            return Ok(());
                        }
                        let used = self.take_frames(&inbox, &mut accept)?;
                        inbox.drain(..used);
                    }
                    PORT => {}
                    OPENER => self.open_streams()?,
                    stream => self.advance(stream as u32, readable)?,
                }
            }
        }
    }

    /// False at the end of the link.
    fn read_port(&mut self, inbox: &mut Vec<u8>) -> io::Result<bool> {
        // The port's driver gives a page at a time, so a shorter read means that nothing more is waiting.
        for _ in 0..CHUNK / 4096 {
            inbox.reserve(CHUNK);
            match rustix::io::read(&self.port, spare_capacity(inbox)) {
                Ok(0) | Err(Errno::CONNRESET) => return Ok(false),
                Ok(4096) => {}
                Ok(_) | Err(Errno::AGAIN) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(true)
    }

    fn take_frames(
        &mut self,
        inbox: &[u8],
        accept: &mut impl FnMut(Request) -> io::Result<OwnedFd>,
    ) -> io::Result<usize> {
        let mut rest = inbox;
        while let Some((header, after)) = rest.split_first_chunk::<FRAME_HEADER>() {
            let [id, kind, count] = std::array::from_fn(|i| u32::from_le_bytes(header.as_chunks().0[i]));
            let length = if kind == DATA { count as usize } else { 0 };
            let Some((data, after)) = after.split_at_checked(length) else { break };
            rest = after;
            if kind == OPEN {
                self.streams.insert(id, Stream::new(None, WINDOW));
            }
            let Some(stream) = self.streams.get_mut(&id) else { continue };
            match kind {
                DATA if stream.writing => stream.pending.extend(data),
                CREDIT => stream.credit += count as usize,
                END => stream.ended = true,
                REFUSE => stream.reading = false,
                _ => {}
            }
            // A first read shows at once that a pipe's writing end has nothing to give.
            let opening = stream.descriptor.is_none();
            if opening {
                // A request may be larger than the window.
                let before = stream.pending.len();
                match stream.request().and_then(|request| request.map(&mut *accept).transpose()) {
                    Ok(Some(descriptor)) => {
                        rustix::io::ioctl_fionbio(&descriptor, true)?;
                        stream.descriptor = Some(descriptor);
                        stream.uncredited += (before - stream.pending.len()).saturating_sub(before - length);
                    }
                    Ok(None) if !stream.ended => stream.uncredited += length,
                    failed => {
                        if failed.is_err_and(|error| error.kind() == io::ErrorKind::Unsupported) {
                            // Any message tells the client which version this side speaks.
                            self.outbox.data(id, &slipway_bridge::encode(&())?);
                        }
                        self.outbox.signal(id, END, 0);
                        self.outbox.signal(id, REFUSE, 0);
                        self.streams.remove(&id);
                    }
                }
            }
            self.advance(id, opening)?;
        }
        Ok(inbox.len() - rest.len())
    }

    fn open_streams(&mut self) -> io::Result<()> {
        rustix::io::read(&self.wake, &mut [0; 8])?;
        while let Ok((socket, opening)) = self.opened.try_recv() {
            while self.streams.contains_key(&self.next_stream) {
                self.next_stream = self.next_stream.wrapping_add(2);
            }
            let id = self.next_stream;
            self.next_stream = id.wrapping_add(2);
            rustix::io::ioctl_fionbio(&socket, true)?;
            self.outbox.signal(id, OPEN, 0);
            self.outbox.data(id, &opening);
            self.streams.insert(id, Stream::new(Some(socket), WINDOW - opening.len()));
            self.advance(id, true)?;
        }
        Ok(())
    }

    /// Moves what it can in both directions, then waits for what the stream needs next, or drops it.
    fn advance(&mut self, id: u32, readable: bool) -> io::Result<()> {
        let Some(stream) = self.streams.get_mut(&id) else { return Ok(()) };
        if let Some(descriptor) = &stream.descriptor {
            if readable && stream.reading && stream.credit > 0 {
                match rustix::io::read(descriptor, &mut self.buffer[..stream.credit.min(CHUNK)]) {
                    Err(Errno::AGAIN) => {}
                    Ok(0) | Err(_) => {
                        stream.reading = false;
                        self.outbox.signal(id, END, 0);
                    }
                    Ok(read) => {
                        stream.credit -= read;
                        self.outbox.data(id, &self.buffer[..read]);
                    }
                }
            }
            if stream.writing {
                match write_some(descriptor, &mut stream.pending) {
                    Ok(written) => stream.uncredited += written,
                    Err(_) => {
                        stream.writing = false;
                        stream.pending = VecDeque::new();
                        self.outbox.signal(id, REFUSE, 0);
                    }
                }
                if stream.writing && stream.ended && stream.pending.is_empty() {
                    stream.writing = false;
                    // This fails for a pipe, which is closed instead.
                    let _ = rustix::net::shutdown(descriptor, Shutdown::Write);
                }
            }
            let interest = interest(stream.reading && stream.credit > 0, !stream.pending.is_empty());
            watch(&self.epoll, descriptor, id.into(), &mut stream.interest, interest)?;
        }
        if stream.uncredited >= WINDOW / 4 {
            self.outbox.signal(id, CREDIT, std::mem::take(&mut stream.uncredited));
        }
        if !stream.reading && !stream.writing {
            self.streams.remove(&id);
        }
        Ok(())
    }
}

fn interest(read: bool, write: bool) -> EventFlags {
    let mut flags = EventFlags::empty();
    flags.set(EventFlags::IN, read);
    flags.set(EventFlags::OUT, write);
    flags
}

/// With no interest a descriptor leaves the set, where a hang-up would be reported over and over.
fn watch(
    epoll: &OwnedFd,
    descriptor: impl AsFd,
    token: u64,
    current: &mut EventFlags,
    wanted: EventFlags,
) -> io::Result<()> {
    let token = EventData::new_u64(token);
    match std::mem::replace(current, wanted) {
        before if before == wanted => {}
        before if before.is_empty() => epoll::add(epoll, descriptor, token, wanted)?,
        _ if wanted.is_empty() => epoll::delete(epoll, descriptor)?,
        _ => epoll::modify(epoll, descriptor, token, wanted)?,
    }
    Ok(())
}

/// Writes as much as the descriptor takes now.
fn write_some(descriptor: impl AsFd, queue: &mut VecDeque<u8>) -> io::Result<usize> {
    let before = queue.len();
    while !queue.is_empty() {
        match rustix::io::write(&descriptor, queue.as_slices().0) {
            Ok(0) | Err(Errno::AGAIN) => break,
            Ok(written) => drop(queue.drain(..written)),
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(before - queue.len())
}
